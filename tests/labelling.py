"""Boxes as labelling tools write them, and as they are read. A scene has each file's (x1, y1, x2, y2, class)."""

import csv
import io
import json
import os
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
from PIL import Image

import datamodules as d
from datamodules.samples.objects import objects_of

WIDTH, HEIGHT = 80, 50
NAMES = ["fox", "hen", "owl"]
IDS = {"fox": 4, "hen": 7, "owl": 20}
TRAIN = {"p1.jpg": [(5, 8, 30, 20, "hen"), (44, 25, 60, 47, "owl")], "p2.jpg": [(62, 30, 80, 50, "fox")]}
VAL = {"p3.jpg": [(40, 3, 75, 18, "fox"), (2, 28, 14, 40, "hen")]}
SCENE, SPLITS = TRAIN | VAL, {"train": TRAIN, "val": VAL}


def put(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    content = content if isinstance(content, str | bytes) else json.dumps(content)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def jpeg():
    Image.new("RGB", (WIDTH, HEIGHT)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def photos(folder, names):
    for name in names:
        put(f"{folder}/{name}", jpeg())


def rows(scene):
    return [(file, *one) for file, objects in scene.items() for one in objects]


def table(path, header, lines):
    csv.writer(text := io.StringIO()).writerows([header.split(",")] * bool(header) + list(lines))
    put(path, text.getvalue())


def coco(scene, ids=IDS, size=(WIDTH, HEIGHT)):
    numbers = {file: 100 - 3 * at for at, file in enumerate(scene)}
    return {
        "images": [{"id": at, "file_name": file, "width": size[0], "height": size[1]} for file, at in numbers.items()],
        "categories": [{"id": at, "name": name} for name, at in ids.items()],
        "annotations": [
            {"id": at, "image_id": numbers[file], "category_id": ids[name], "bbox": [x1, y1, x2 - x1, y2 - y1]}
            for at, (file, x1, y1, x2, y2, name) in enumerate(rows(scene))
        ],
    }


def yolo(folder, scene, size=(WIDTH, HEIGHT)):
    for file, objects in scene.items():
        shares = (np.divide([(a + c) / 2, (b + e) / 2, c - a, e - b], size * 2) for a, b, c, e, _ in objects)
        lines = (" ".join(map(str, [NAMES.index(one[4]), *own.round(6)])) for one, own in zip(objects, shares))
        put(f"{folder}/{Path(file).stem}.txt", "\n".join(lines))


def voc(folder, scene, first=1):
    for file, objects in scene.items():
        inner = "".join(
            f"<object><name>{name}</name><bndbox><xmin>{x1 + first}</xmin><ymin>{y1 + first}</ymin><xmax>{x2}</xmax>"
            f"<ymax>{y2}</ymax></bndbox></object>"
            for x1, y1, x2, y2, name in objects
        )
        size = f"<size><width>{WIDTH}</width><height>{HEIGHT}</height></size>"
        put(f"{folder}/{Path(file).stem}.xml", f"<annotation><filename>old.png</filename>{size}{inner}</annotation>")


def cvat(images):
    """`images` are pairs of attributes and objects."""
    text = "".join(f"<label><name>{name}</name></label>" for name in NAMES)
    text = f"<meta><task><labels>{text}</labels></task></meta>"
    for at, (attributes, objects) in enumerate(images):
        boxes = "".join(f'<box label="{n}" xtl="{a}" ytl="{b}" xbr="{c}" ybr="{e}"/>' for a, b, c, e, n in objects)
        text += f'<image id="{at}" {attributes} width="{WIDTH}" height="{HEIGHT}">{boxes}</image>'
    return f'<?xml version="1.0" encoding="utf-8"?>\n<annotations>{text}</annotations>'


def regions(objects):
    """As Label Studio has them."""
    x, y, size = 100 / WIDTH, 100 / HEIGHT, {"original_width": WIDTH, "original_height": HEIGHT}
    return [
        {"x": a * x, "y": b * y, "width": (c - a) * x, "height": (e - b) * y, "rectanglelabels": [name]} | size
        for a, b, c, e, name in objects
    ]


def label_studio(scene, start="/data/local-files/?d=store/"):
    return [
        {
            "id": at,
            "data": {"image": start + file},
            "annotations": [{"result": [one | {"type": "rectanglelabels", "value": one} for one in regions(objects)]}],
        }
        for at, (file, objects) in enumerate(scene.items())
    ]


def labelme(folder, scene):
    for file, objects in scene.items():
        shapes = [{"label": n, "shape_type": "rectangle", "points": [[c, b], [a, e]]} for a, b, c, e, n in objects]
        put(f"{folder}/{Path(file).stem}.json", {"shapes": shapes, "imageWidth": WIDTH, "imageHeight": HEIGHT})


def hugging_face(path, scene):
    records = [
        {
            "image": {"bytes": jpeg(), "path": file},
            "objects": {
                "bbox": [[a, b, c - a, e - b] for a, b, c, e, _ in objects],
                "category": [NAMES.index(one[4]) for one in objects],
            },
        }
        for file, objects in scene.items()
    ]
    features = {"objects": {"_type": "Sequence", "feature": {"category": {"_type": "ClassLabel", "names": NAMES}}}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(pa.Table.from_pylist(records, metadata=metadata), path)


def module(data=".", **settings):
    return d.DetectionDataModule(data, style="plain", **settings)


def objects(dm, split="train", **options):
    samples = dm.read_catalog().table(split)
    return {os.path.basename(samples.key(row)): objects_of(samples, row, **options) for row in range(len(samples))}


def read(dm):
    """Each split's scene. An image that is not labelled has None."""

    def listed(own):
        return own and [(*box, dm.classes[at]) for box, at in zip(own.boxes.round(2).tolist(), own.labels)]

    splits = dm.read_catalog().splits()
    return {split: {file: listed(own) for file, own in objects(dm, split).items()} for split in splits}
