"""The time and memory to open annotations of COCO's size: at first, from the stored index, and in a worker."""

import argparse
import json
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

IMAGES, ANNOTATIONS, CLASSES = 118_000, 860_000, 80


def outline(random, *, crowd):
    """Run lengths for a crowd, and else a star-shaped polygon of 26 points on average."""
    if crowd:
        ends = np.sort(random.choice(480 * 640, 600, replace=False))
        return json.dumps({"counts": np.diff(ends, prepend=0, append=480 * 640).tolist(), "size": [480, 640]})
    angles = np.sort(random.uniform(0, 2 * np.pi, random.integers(4, 48)))
    points = random.uniform(40, 100, len(angles)) * np.exp(1j * angles) + complex(*random.uniform(100, 380, 2))
    return json.dumps([points.view(float).round(2).tolist()])


def image(number, name):
    sources = {f"{site}_url": f"http://images.{site}.invalid/train2017/{name}" for site in ("coco", "flickr")}
    taken = {"license": number % 8, "date_captured": f"2013-11-14 11:{number % 60:02}:45"}
    return {"id": number, "file_name": name, "width": 640, "height": 480} | sources | taken


def make_coco(root):
    """Hard links to a plain JPEG, and a file of about 500 MB with COCO's fields."""
    (images := root / "train2017").mkdir(parents=True)
    names = [f"{number:012}.jpg" for number in range(IMAGES)]
    for number, name in enumerate(names):
        if number % 1000:
            os.link(images / names[number - number % 1000], images / name)
        else:
            Image.new("RGB", (640, 480)).save(images / name)
    random = np.random.default_rng(0)
    shapes = [outline(random, crowd=not at % 100) for at in range(5000)]
    boxes = random.uniform([0, 0, 4, 4], [320, 240, 320, 240], (ANNOTATIONS, 4)).round(2).tolist()
    owners, classes = (random.integers(count, size=ANNOTATIONS).tolist() for count in (IMAGES, CLASSES))
    document = {
        "images": [image(at, name) for at, name in enumerate(names)],
        "categories": [{"id": at, "name": f"class {at}"} for at in range(CLASSES)],
    }
    (root / "annotations").mkdir()
    with open(root / "annotations/instances_train2017.json", "w") as file:
        file.write(json.dumps(document)[:-1] + ', "annotations": [')
        file.writelines(
            f'{"," * bool(at)}{{"segmentation": {shapes[at % 5000]}, "area": {box[2] * box[3] / 2}, '
            f'"iscrowd": {int(not at % 100)}, "image_id": {owners[at]}, "bbox": {box}, '
            f'"category_id": {classes[at]}, "id": {at}}}'
            for at, box in enumerate(boxes)
        )
        file.write("]}")
    time.sleep(0.1)  # an index of a file that is still changing is not kept


def private_bytes():
    """Pages of a mapped index are the system's, even while only one process has touched them."""
    return sum(part.private_dirty for part in psutil.Process().memory_maps())


def opened(data, cache, masks):
    """Peak memory is the whole process's, with PyTorch."""
    from datamodules import DetectionDataModule
    from datamodules.samples.objects import objects_of

    imported = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    began, worked = time.perf_counter(), time.process_time()
    dm = DetectionDataModule(data, cache_dir=cache, instance_masks=masks)
    len(dm.train_dataloader())
    cost = {"seconds": time.perf_counter() - began, "CPU seconds": time.process_time() - worked}
    cost["peak MB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    cost["of which imports"] = imported
    table = dm.read_catalog().table("train")
    if not os.fork():
        before = private_bytes()
        for row in range(0, len(table), 10):
            objects_of(table, row, shapes=masks)
        cost["a worker's own MB"] = (private_bytes() - before) / 1e6
        print(json.dumps({name: round(value, 1) for name, value in cost.items()}), flush=True)
        os._exit(0)
    os.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a COCO folder, which is generated if it does not exist")
    parser.add_argument("--open", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.open:
        return opened(arguments.data, arguments.open[0], arguments.open[1] == "masks")
    with tempfile.TemporaryDirectory() as scratch:
        data = arguments.data or Path(scratch, "coco")
        if not data.exists():
            make_coco(data)
        for kind in ("boxes", "masks"):
            for start in ("first start", "stored index"):
                command = [sys.executable, __file__, "--data", data, "--open", f"{scratch}/cache", kind]
                print(f"{kind}, {start}:", subprocess.check_output(command, text=True), end="", flush=True)
            shutil.rmtree(f"{scratch}/cache")
    return None


if __name__ == "__main__":
    main()
