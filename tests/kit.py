"""Files and fingerprints that the tests share."""

import hashlib
import json
import multiprocessing
import os
import socket
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import tifffile
import torch
from PIL import Image

from datamodules.samplers.plan import Job, Shape
from datamodules.synthetic import write_video
from datamodules.world import World

REPOSITORY = Path(__file__).parent.parent
CLASSES = ["ant", "bee", "cat", "dog"]
COUNTS = {"train": (9, 8, 7, 5), "val": (3, 3, 3, 2)}


def picture(seed, height=48, width=64):
    """Smooth colour with some grain, like a photo."""
    rng = np.random.default_rng(seed)
    smooth = cv2.resize(rng.uniform(20, 235, (5, 6, 3)), (width, height), interpolation=cv2.INTER_CUBIC)
    return np.clip(smooth + rng.normal(0, 4, smooth.shape), 0, 255).astype(np.uint8)


def regions(seed, height, width, highest=3):
    """A mask of blocks with the values from 0 to `highest`."""
    blocks = np.random.default_rng(seed).permutation(np.arange(12) % (highest + 1)).astype(np.uint8).reshape(3, 4)
    return cv2.resize(blocks, (width, height), interpolation=cv2.INTER_NEAREST)


def save(path, pixels=None, **options):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    seed = int(hashlib.md5("/".join(path.parts[-2:]).encode()).hexdigest()[:8], 16)
    Image.fromarray(picture(seed) if pixels is None else pixels).save(path, **options)
    return path


def touch(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return root


def make_media(root):
    seed = 0
    for split, counts in COUNTS.items():
        images, objects = [], []
        for name, count in zip(CLASSES, counts):
            (root / "videos" / split / name).mkdir(parents=True)
            for number in range(count):
                seed += 1
                save(root / "images" / split / name / f"{number}.jpg", picture(seed, 40 + seed % 23, 70 - seed % 19))
                size = 40 + seed % 23, 70 - seed % 19
                captioned = save(root / "captioned" / split / name / f"{number}.jpg", picture(seed, *size))
                captioned.with_suffix(".txt").write_text(f"{name} {number}\nthis is {name} {number}")
                save(root / "masks" / split / name / f"{number}.png", regions(seed, *size, CLASSES.index(name)))
                save(root / "objects" / split / f"{seed}.jpg", picture(seed, *size))
                images.append({"id": seed, "file_name": f"{seed}.jpg", "height": size[0], "width": size[1]})
                objects += _triangles(seed, CLASSES.index(name))
                bands = np.dstack([picture(seed + more, *size) for more in (0, 100)])[..., :5].astype(np.uint16) * 16
                (root / "bands" / split / name).mkdir(parents=True, exist_ok=True)
                tifffile.imwrite(
                    root / "bands" / split / name / f"{number}.tif",
                    bands,
                    planarconfig="contig",
                    photometric="minisblack",
                )
                still = picture(seed, 32, 48)
                frames = (np.roll(still, time, 1) for time in range(8 + seed % 3))
                write_video(root / "videos" / split / name / f"{number}.mp4", frames)
        categories = [{"id": at + 1, "name": name} for at, name in enumerate(CLASSES)]
        content = {"images": images, "annotations": objects, "categories": categories}
        (root / "objects" / split / "_annotations.coco.json").write_text(json.dumps(content))


def _triangles(seed, label):
    """Up to three, as COCO's annotations."""
    boxes = np.random.default_rng(seed).integers((0, 0, 8, 8), (30, 20, 22, 20), (seed % 4, 4)).tolist()
    return [
        {"id": 4 * seed + at, "image_id": seed, "category_id": (label + at) % 4 + 1, "bbox": [x, y, w, h]}
        | {"segmentation": [[x, y, x + w, y, x, y + h]]}
        for at, (x, y, w, h) in enumerate(boxes)
    ]


def tokens(captions):
    """A tokenizer: the last 24 bytes of each caption."""
    return torch.tensor([list(caption.encode()[-24:].ljust(24, b"\0")) for caption in captions])


def rows(batch):
    """Each row as its index and a digest of its inputs and target."""
    views = batch.inputs if isinstance(batch.inputs, list) else [batch.inputs]

    def digest(row):
        target = batch.targets[row]
        parts = *(view[row] for view in views), *(target.values() if isinstance(target, dict) else [target])
        return hashlib.md5(b"".join(part.cpu().numpy().tobytes() for part in parts)).hexdigest()[:12]

    return [(index, digest(row)) for row, index in enumerate(batch.indices.tolist()) if batch.valid[row]]


def epoch(loader):
    return [rows(batch) for batch in loader]


def inputs(loader):
    return torch.cat([batch.inputs for batch in loader])


def listed(dm, split):
    """Each sample's path from the working directory, with its class names."""
    table = dm.read_catalog().table(split)
    labels = ("|".join(table.names[label] for label in np.ravel(row) if label >= 0) or None for row in table.labels)
    return list(zip(map(os.path.relpath, dm.paths(split)), labels))


def job(labels, batch_size, shape=None, seed=0, **more):
    """What a sampler is asked to plan, without any files."""
    labels = np.asarray(labels)
    return Job(labels, np.arange(len(labels)), batch_size, shape or Shape((20, 20)), seed, **more)


def as_rank(dm, rank, devices, nodes=1):
    """Plan as one rank of many, without the processes. `tests/lightning` runs real ones."""
    getattr(dm, "planner", dm).find_world = lambda: World(rank, devices, nodes)
    return dm


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(*arguments, **options):
    paths = os.pathsep.join(filter(None, [str(REPOSITORY / "tests"), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths} | options.pop("env", {})
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
    )


def workers():
    return {child.pid for child in multiprocessing.active_children()}


def forked(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    return process


def finish(process, code=0):
    try:
        output, _ = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == code, output[-6000:]
    return output


def python(*arguments, code=0, **options):
    return finish(start(*arguments, **options), code)
