"""Small generated datasets for the demo, the notebooks and the tests: `python -m datamodules.synthetic images DIR`."""

import argparse
import io
import itertools
import json
import os
import tarfile
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import av
import cv2
import numpy as np
from PIL import Image, ImageDraw

from datamodules.seeds import generator

__all__ = ["captioned", "images", "long_videos", "masks", "objects", "products", "videos"]

SHAPES = {"circle": 64, "hexagon": 6, "square": 4, "triangle": 3}
COLOURS = {"blue": (50, 90, 230), "green": (40, 190, 70), "red": (225, 50, 45)}
MOTIONS = {"down": (1, 0), "left": (0, -1), "right": (0, 1), "up": (-1, 0)}

PathLike = str | os.PathLike


def images(folder: PathLike, per_class: int = 100) -> Path:
    """JPEGs of coloured shapes in `train/` and `val/` class folders."""

    def fill(root: Path) -> None:
        for split, count in (("train", per_class), ("val", max(per_class // 4, 1))):
            for colour, rgb in COLOURS.items():
                for shape in ("circle", "triangle"):
                    for number in range(count):
                        rng = generator(split, colour, shape, number)
                        _save(_picture(rng, [(shape, rgb)]), root / split / f"{colour} {shape}" / f"{number:04}.jpg")

    return _made(folder, fill)


def masks(folder: PathLike, count: int = 400) -> Path:
    """JPEGs of scattered shapes in `images/`, with PNGs of the same names in `masks/`. 0 is the ground."""

    def fill(root: Path) -> None:
        for split, number in [("train", n) for n in range(count)] + [("val", n) for n in range(max(count // 5, 1))]:
            rng = generator("scene", split, number)
            picture = _picture(rng, [])
            mask = Image.new("L", picture.size)
            for index in rng.permutation(len(COLOURS))[: rng.integers(1, 4)].tolist():
                place = (
                    *(rng.uniform(0.15, 0.85, 2) * picture.size).tolist(),
                    min(picture.size) * rng.uniform(0.15, 0.3),
                )
                shape = place, list(SHAPES.values())[index], rng.uniform(0, 360)
                tint = np.clip(list(COLOURS.values())[index] + rng.integers(-25, 26, 3), 0, 255)
                ImageDraw.Draw(picture).regular_polygon(*shape, tuple(tint.tolist()))
                ImageDraw.Draw(mask).regular_polygon(*shape, index + 1)
            _save(picture, root / "images" / split / f"{number:04}.jpg")
            _save(mask, root / "masks" / split / f"{number:04}.png")

    return _made(folder, fill)


def objects(folder: PathLike, count: int = 400) -> Path:
    """JPEGs of up to four shapes in `train/` and `val/`, with their boxes and outlines in COCO's `annotations/`."""
    categories = [{"id": at, "name": name} for at, name in enumerate(("circle", "square", "triangle"), 1)]

    def fill(root: Path) -> None:
        (root / "annotations").mkdir(parents=True)
        for split, total in (("train", count), ("val", max(count // 5, 1))):
            coco: dict[str, list[dict]] = {"images": [], "annotations": [], "categories": categories}
            for number in range(total):
                picture = _picture(rng := generator("objects", split, number), [])
                for index, outline in _scatter(rng, picture, int(rng.integers(1, 5)) if number % 16 < 15 else 0):
                    own = {"id": len(coco["annotations"]) + 1, "image_id": number, "category_id": index + 1}
                    box = [*outline.min(0).tolist(), *np.ptp(outline, axis=0).round(2).tolist()]
                    area = round(cv2.contourArea(outline.astype(np.float32)), 2)
                    shape = {"bbox": box, "segmentation": [outline.ravel().tolist()], "area": area, "iscrowd": 0}
                    coco["annotations"].append(own | shape)
                _save(picture, root / split / (name := f"{number:04}.jpg"))
                size = {"width": picture.width, "height": picture.height}
                coco["images"].append({"id": number, "file_name": name} | size)
            (root / "annotations" / f"instances_{split}.json").write_text(json.dumps(coco))

    return _made(folder, fill)


def products(folder: PathLike, per_class: int = 12) -> Path:
    """JPEGs of 48 two-part emblems: 32 in `train/`, and the others in `query/` and `gallery/`."""

    def fill(root: Path) -> None:
        for item in range(48):
            design = generator("emblem", item)
            parts = [(str(design.choice(list(SHAPES))), design.integers(0, 256, 3)) for _ in range(2)]
            for number in range(per_class):
                split = "train" if item < 32 else "query" if number < per_class // 4 else "gallery"
                path = root / split / f"item{item:02}" / f"{number:03}.jpg"
                _save(_picture(generator("product", item, number), parts), path)

    return _made(folder, fill)


def captioned(folder: PathLike, shards: int = 8, per_shard: int = 128) -> Path:
    """Tar shards of two shapes side by side, each with a `.txt` caption, and a `val-000.tar` with two in a `.json`."""
    things = list(itertools.product(COLOURS, ("circle", "square", "triangle")))

    def scene(rng: np.random.Generator, parts: Iterable[tuple[str, str]]) -> tuple[bytes, list[str]]:
        picture, names = Image.fromarray(_texture(rng, 64, 64, 70)), []
        for x, (colour, shape) in zip((17, 47), parts):
            place = x + rng.uniform(-2, 2), rng.uniform(26, 38), rng.uniform(12, 14)
            ImageDraw.Draw(picture).regular_polygon(place, SHAPES[shape], rng.uniform(-10, 10), COLOURS[colour])
            names.append(f"a {colour} {shape}")
        picture.save(file := io.BytesIO(), "JPEG", quality=90)
        return file.getvalue(), [" to the left of ".join(names), " to the right of ".join(names[::-1])]

    def fill(root: Path) -> None:
        root.mkdir()
        pairs = list(itertools.product(things, things))
        for number in range(shards):
            rng, members = generator("captioned", number), {}
            for key in range(number * per_shard, (number + 1) * per_shard):
                members[f"{key:06}.jpg"], captions = scene(rng, pairs[rng.integers(len(pairs))])
                members[f"{key:06}.txt"] = captions[rng.integers(2)].encode()
            _pack(members, root / f"train-{number:03}.tar")
        rng, members = generator("captioned", "val"), {}
        for key, pair in enumerate(pairs):
            members[f"{key:06}.jpg"], captions = scene(rng, pair)
            members[f"{key:06}.json"] = json.dumps({"captions": captions}).encode()
        _pack(members, root / "val-000.tar")

    return _made(folder, fill)


def videos(folder: PathLike, per_class: int = 32) -> Path:
    """MP4s of a drifting texture. No single frame tells the classes apart, only the direction of the drift."""

    def fill(root: Path) -> None:
        for split, count in (("train", per_class), ("val", max(per_class // 2, 1))):
            for name, direction in MOTIONS.items():
                (root / split / name).mkdir(parents=True)
                for number in range(count):
                    rng = generator(split, name, number)
                    texture, step = _texture(rng, 64, 64, 255), np.array(direction) * rng.integers(1, 3)
                    frames = (np.roll(texture, time * step, (0, 1)) for time in range(24))
                    write_video(root / split / name / f"{number:04}.mp4", frames)

    return _made(folder, fill)


def long_videos(folder: PathLike, count: int = 4, seconds: int = 30) -> Path:
    """MP4s of a texture that now rests and now drifts as in `videos`, and `segments.csv`, which says when."""

    def fill(root: Path) -> None:
        root.mkdir()
        rows = ["video,label,start,end"]
        for number in range(count):
            rng, steps, start = generator("film", number), np.zeros((24 * seconds, 2), int), 0
            for name in itertools.cycle(rng.permutation(list(MOTIONS)).tolist()):
                if (start := start + int(rng.integers(24, 60))) >= len(steps) - 24:
                    break
                end = min(start + int(rng.integers(48, 96)), len(steps))
                steps[start:end] = np.array(MOTIONS[name]) * rng.integers(1, 3)
                rows.append(f"{number:02}.mp4,{name},{start / 24:.2f},{end / 24:.2f}")
                start = end
            texture = _texture(rng, 64, 64, 255)
            frames = (np.roll(texture, shift, (0, 1)) for shift in steps.cumsum(0))
            write_video(root / f"{number:02}.mp4", frames, g="12")  # a random window is decoded from a keyframe
        (root / "segments.csv").write_text("\n".join([*rows, ""]))

    return _made(folder, fill)


def write_video(path: PathLike, frames: Iterable[np.ndarray], **options: str) -> None:
    with av.open(os.fspath(path), "w") as container:
        stream = container.add_stream("libx264", rate=24, options={"crf": "18", "threads": "1"} | options)
        for number, frame in enumerate(frames):
            if not number:
                stream.codec_context.height, stream.codec_context.width = frame.shape[:2]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())


def _made(folder: PathLike, fill: Callable[[Path], None]) -> Path:
    """A folder that exists is left as it is. A new one appears only when it is complete."""
    target = Path(folder)
    if not target.exists() or not any(target.iterdir()):
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
            fill(Path(scratch, "data"))
            Path(scratch, "data").replace(target)
    return target


def _texture(rng: np.random.Generator, height: int, width: int, contrast: int) -> np.ndarray:
    coarse = (128 + contrast * rng.uniform(-0.5, 0.49, (8, 8, 3))).astype(np.uint8)
    return cv2.resize(coarse, (width, height), interpolation=cv2.INTER_CUBIC)


def _picture(rng: np.random.Generator, parts: Iterable[tuple[str, Iterable[int]]]) -> Image.Image:
    """Shapes inside one another, on a mottled ground."""
    height, width = rng.integers(96, 160, 2).tolist()
    picture = Image.fromarray(_texture(rng, height, width, 70))
    x, y, radius = (
        width * rng.uniform(0.4, 0.6),
        height * rng.uniform(0.4, 0.6),
        min(height, width) * rng.uniform(0.3, 0.4),
    )
    for shape, colour in parts:
        tint = np.clip(np.array(colour) + rng.integers(-25, 26, 3), 0, 255)
        ImageDraw.Draw(picture).regular_polygon(
            (x, y, radius), SHAPES[shape], rng.uniform(0, 360), tuple(tint.tolist())
        )
        radius /= 2
    return picture


def _scatter(rng: np.random.Generator, picture: Image.Image, count: int) -> Iterator[tuple[int, np.ndarray]]:
    """Paints a shape in each of so many quarters of the picture, and gives its kind and its `[N, 2]` corners."""
    half = np.array(picture.size) / 2
    for quarter in rng.permutation(4)[:count].tolist():
        index, radius = int(rng.integers(3)), half.min() * rng.uniform(0.33, 0.5)
        corners = (24, 4, 3)[index]
        angles = (np.arange(corners) + rng.uniform()) * 2 * np.pi / corners
        centre = half * divmod(quarter, 2) + rng.uniform(radius, half - radius)
        outline = (centre + radius * np.column_stack([np.cos(angles), np.sin(angles)])).round(2)
        tint = np.clip(list(COLOURS.values())[index] + rng.integers(-25, 26, 3), 0, 255)
        ImageDraw.Draw(picture).polygon(outline.ravel().tolist(), tuple(tint.tolist()))
        yield index, outline


def _pack(members: dict[str, bytes], path: Path) -> None:
    with tarfile.open(path, "w") as tar:
        for name, content in members.items():
            (info := tarfile.TarInfo(name)).size = len(content)
            tar.addfile(info, io.BytesIO(content))


def _save(picture: Image.Image, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, quality=90)


if __name__ == "__main__":
    kinds: dict[str, Callable[[str], Path]]
    kinds = {"images": images, "videos": videos, "long_videos": long_videos, "products": products, "masks": masks}
    kinds |= {"captioned": captioned, "objects": objects}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("folder")
    arguments = parser.parse_args()
    print(f"The data is in {kinds[arguments.kind](arguments.folder)}")
