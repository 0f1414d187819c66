"""Detection at 640 px beside ultralytics and torchvision, on real photos with generated annotations."""

import argparse
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, tv_tensors
from torchvision.transforms import v2

import harness
import loaders
import peers

SIZE, BATCH, IMAGES, CLASSES = 640, 16, 1024, 80
"""ultralytics keeps eight batches of decoded images, which must be a small part of the data."""
OBJECTS = 7
"""In the average image, as in COCO."""
TARGETS = {
    "mosaic": ("Detection: mosaic, scale, colour and flip", "ultralytics", 1.5),
    "crop": ("Detection: scale, crop and flip", "torchvision", 3),
}


def annotated(photos, folder):
    """Copies of the photos, with the same random boxes as a COCO file and as YOLO's text files."""
    rng, photos, images, boxes = np.random.default_rng(0), sorted(photos), [], []
    for name in ("images", "labels"):
        (folder / name).mkdir()
    for number in range(IMAGES):
        photo, name = photos[number % len(photos)], f"{number}.jpg"
        (folder / "images" / name).write_bytes(photo.read_bytes())
        width, height = Image.open(photo).size
        images.append({"id": number, "file_name": name, "width": width, "height": height})
        sides = rng.uniform(0.05, 0.6, (1 + rng.poisson(OBJECTS - 1), 2))
        corners, labels, lines = rng.uniform(0, 1 - sides), rng.integers(CLASSES, size=len(sides)).tolist(), []
        for corner, side, label in zip(corners, sides, labels):
            box = (np.r_[corner, side] * (width, height, width, height)).tolist()
            boxes.append({"id": len(boxes) + 1, "image_id": number, "category_id": label + 1, "bbox": box})
            lines.append(" ".join(map(str, [label, *(corner + side / 2), *side])))
        (folder / "labels" / f"{number}.txt").write_text("\n".join(lines))
    categories = [{"id": label + 1, "name": f"class {label}"} for label in range(CLASSES)]
    (folder / "boxes.json").write_text(json.dumps({"images": images, "annotations": boxes, "categories": categories}))


def _loader(dataset, collate):
    options = {"num_workers": peers.WORKERS, "persistent_workers": True, "collate_fn": collate}
    return torch.utils.data.DataLoader(dataset, BATCH, True, **options)


def ultralytics(folder):
    """Its default training data, less the optional Albumentations steps. It gives uint8, and is kept offline."""
    (config := folder / "config" / "Ultralytics").mkdir(parents=True)
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(config.parent))
    from ultralytics import settings

    settings.update(sync=False)
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    options, names = get_cfg(overrides={"imgsz": SIZE}), {label: str(label) for label in range(CLASSES)}
    options.augmentations = []
    dataset = build_yolo_dataset(options, str(folder / "images"), BATCH, {"names": names, "nc": CLASSES, "channels": 3})
    loader = _loader(dataset, dataset.collate_fn)
    return lambda: (batch["img"] for batch in loader)


def _stacked(items):
    images, targets = zip(*items)
    return torch.utils.data.default_collate(images), targets


def torchvision(folder):
    """The large-scale jitter of its reference training, on tensors, with the inputs as floats from 0 to 1."""
    steps = [
        v2.ToImage(),
        v2.ScaleJitter((SIZE, SIZE), (0.5, 2.0), v2.InterpolationMode.BICUBIC),
        v2.RandomCrop(SIZE, pad_if_needed=True, fill={tv_tensors.Image: 0, "others": 0}),
        v2.RandomHorizontalFlip(),
        v2.SanitizeBoundingBoxes(),
        v2.ToDtype(torch.float32, scale=True),
        v2.ToPureTensor(),
    ]
    dataset = datasets.CocoDetection(folder / "images", folder / "boxes.json", transforms=v2.Compose(steps))
    loader = _loader(datasets.wrap_dataset_for_transforms_v2(dataset, ["boxes", "labels"]), _stacked)
    return lambda: (inputs for inputs, _ in loader)


OURS = {
    # ultralytics' ranges of scale, brightness, saturation and hue.
    "mosaic": {
        "mosaic": 1,
        "normalize": False,
        "augment": {"rescale": (0.5, 1.5), "color_jitter": (0.4, 0, 0.7, 0.015)},
    },
    "crop": {"augment": {}},
}


def measure(row, folder, rounds):
    common = {"task": "DetectionDataModule", "root": folder / "images", "batch_size": BATCH, "image_size": SIZE}
    ours = loaders.Ours(folder / "boxes.json", cache_dir=folder / "cache", **common, **OURS[row])
    result = harness.compare(ours, ultralytics(folder) if row == "mosaic" else torchvision(folder), folder, rounds)
    ours.loader.close()
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has imagenet-sample/")
    parser.add_argument("--rows", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--rounds", type=int, default=harness.ROUNDS)
    arguments, lines = parser.parse_args(), []
    torch.set_num_threads(1)
    for row in arguments.rows:
        with tempfile.TemporaryDirectory() as scratch:
            annotated(arguments.data.glob("imagenet-sample/*.JPEG"), Path(scratch))
            result = measure(row, Path(scratch), arguments.rounds)
        work, peer, aim = TARGETS[row]
        pairs = ("{:,} / {:,}".format(*result[name]) for name in ("items_per_second", "cpu_ms"))
        cells = work, peer, f"**{result['ratio']}x**", "{} to {}".format(*result["range"]), *pairs, f"{aim}x"
        lines.append(f"| {' | '.join(cells)} |")
    print(f"\n{harness.machine()}. Pairs are ours / the peer's.\n")
    print(
        "| Work | Peer | Speed-up | Range | Items a second | CPU ms an item | Aim |", "|---" * 7 + "|", *lines, sep="\n"
    )


if __name__ == "__main__":
    main()
