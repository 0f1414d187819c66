"""Every format of boxes gives the scene that was written, from any storage, and damage is never a crash."""

import contextlib
import json
import random
import shutil
import tempfile
from pathlib import Path

import labelling as lab
import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from labelling import HEIGHT, IDS, NAMES, SCENE, WIDTH, module, put, read

import datamodules as d
from datamodules.cache import indexes
from datamodules.errors import DataError
from datamodules.tasks import data_lookup
from serving import Server

WRITERS = {
    "coco": lambda scene: put("set/all.json", lab.coco(scene)),
    "yolo": lambda scene: (lab.yolo("set/labels", scene), put("set/data.yaml", f"names: {NAMES}")),
    "voc": lambda scene: lab.voc("set/annotations", scene),
    "cvat": lambda scene: put("set/all.xml", lab.cvat((f'name="{file}"', own) for file, own in scene.items())),
    "label_studio": lambda scene: put("set/all.json", lab.label_studio(scene)),
    "labelme": lambda scene: lab.labelme("set/images", scene),
    "table": lambda scene: lab.table(
        "set/all.csv",
        "file,left,top,right,bottom,class",
        [*sorted(lab.rows(scene), key=lambda row: scene[row[0]].index(row[1:])), *([f] for f in scene if not scene[f])],
    ),
    "records": lambda scene: put(
        "set/all.jsonl",
        "\n".join(
            json.dumps({"file": file, "objects": [dict(zip(("x1", "y1", "x2", "y2", "name"), one)) for one in own]})
            for file, own in scene.items()
        ),
    ),
}


def write(kind, scene=SCENE):
    lab.photos("set/images", scene)
    WRITERS[kind](scene)


def sides(length):
    return st.lists(st.integers(0, length * 4), min_size=2, max_size=2, unique=True).map(sorted)


def scenes():
    one = st.builds(
        lambda x, y, name: (x[0] / 4, y[0] / 4, x[1] / 4, y[1] / 4, name),
        sides(WIDTH),
        sides(HEIGHT),
        st.sampled_from(NAMES),
    )
    names = st.sampled_from(["7.jpg", "a b.jpg", "é.x.JPG", "007.jpeg"])
    return st.dictionaries(names, st.lists(one, max_size=4, unique=True)).map(lambda more: SCENE | more)


@pytest.mark.parametrize("kind", WRITERS)
@settings(max_examples=6)
@given(scene=scenes())
@example(scene={"empty.jpg": []} | SCENE)
def test_any_scene_is_read_as_it_was_written(kind, scene):
    with contextlib.chdir(tempfile.mkdtemp(dir=".")):
        write(kind, scene)
        assert read(module("set")) == {"train": scene}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", WRITERS)
def test_a_damaged_file_is_read_or_refused(kind):
    write(kind)
    path = max(path for path in Path("set").rglob("*.*") if path.suffix not in (".jpg", ".yaml"))
    text, rng, refused = path.read_text(), random.Random(0), 0
    for _ in range(15):
        at = rng.randrange(len(text))
        put(path, text[:at] + rng.choice(["", "-", "1e999", "null", "[]", '"', "\n", "9" * 30]) + text[at + 2 :])
        try:
            found = [own.boxes for own in lab.objects(module("set")).values()]
        except DataError:
            refused += 1
        else:
            assert all(((own >= 0) & (own <= [WIDTH, HEIGHT] * 2)).all() for own in found)
            assert all((own[:, 2:] > own[:, :2]).all() for own in found)
    assert refused


@pytest.mark.parametrize("kind", WRITERS)
def test_files_as_windows_saves_them(kind):
    write(kind)
    for encoding in ("utf-8-sig", "utf-16"):
        WRITERS[kind](SCENE)
        for path in [path for path in Path("set").rglob("*.*") if path.suffix != ".jpg"]:
            put(path, f"{path.read_text()}\n\n".replace("\n", "\r\n").encode(encoding))
        assert read(module("set")) == {"train": SCENE}


@pytest.mark.parametrize("kind", ["coco", "yolo", "voc", "table"])
def test_archives_and_web_servers(kind):
    write(kind)
    with contextlib.closing(Server()) as server:
        for data in (
            *(shutil.make_archive("packed", form, ".", "set") for form in ("zip", "tar")),
            f"{server.url}/set/",
        ):
            assert read(module(data)) == {"train": SCENE}, data
        assert read(module(f"{server.url}/packed.zip")) == {"train": SCENE}


def test_a_web_server_that_lists_nothing():
    write("yolo", SCENE | {"p4.jpg": []})
    Path("set/labels/p4.txt").unlink()
    put("set/train.txt", "\n".join(f"./images/p{number}.jpg" for number in (1, 2, 3, 4)))
    put("set/data.yaml", f"train: train.txt\nnames: {NAMES}")
    with contextlib.closing(Server()) as server:
        server.lists = False
        assert read(module(f"{server.url}/set/data.yaml")) == {"train": SCENE | {"p4.jpg": []}}


@pytest.mark.parametrize("kind", ["coco", "yolo"])
def test_the_stored_index_serves_until_a_label_or_an_image_changes(kind, monkeypatch):
    monkeypatch.setattr(indexes, "LARGE_ROWS", 0)
    monkeypatch.setattr(indexes.index_validity, "has_settled", lambda status: True)
    write(kind)
    first = module("set", cache_dir="cache").samples("train")
    with monkeypatch.context() as patch:
        patch.setattr(data_lookup, "discover", None)
        assert module("set", cache_dir="cache").samples("train") == first
    WRITERS[kind](scene := SCENE | {"p2.jpg": [(8, 5, 16, 25, "owl")]})
    assert read(module("set", cache_dir="cache")) == {"train": scene}
    lab.Image.new("RGB", (WIDTH * 2, HEIGHT)).save("set/images/p2.jpg")
    with pytest.raises(DataError, match="160 x 50") if kind == "coco" else contextlib.nullcontext():
        assert read(module("set", cache_dir="cache"))["train"]["p2.jpg"] == [(16, 5, 32, 25, "owl")]


def test_samples_are_a_table_that_data_takes_back():
    scene = SCENE | {"none.jpg": [], "over.jpg": [(70, 40, 84, 52, "hen")]}
    document = lab.coco(scene, {"unused": 2} | IDS)
    for one in document["annotations"]:
        x, y, width, height = one["bbox"]
        one |= {"segmentation": [[x, y, x + width, y, x, y + height]], "area": width * height / 2}
    document["annotations"][0] |= {"iscrowd": 1, "segmentation": {"size": [HEIGHT, WIDTH], "counts": [9, 3991]}}
    lab.photos("images", [*scene, "new.jpg"])
    put("train.json", document)
    put("new.json", {"images": [{"id": 31, "file_name": "new.jpg"}]})
    dm = module({"train": "train.json", "predict": "new.json"}, root="images", instance_masks=True)
    table = dm.samples("train")
    assert table["image_id"].to_pylist() == [100, 97, 94, 91, 88]
    assert table["objects"][4].as_py() == [
        {"xmin": 70, "ymin": 40, "xmax": 84, "ymax": 52, "label": "hen", "category_id": 7}
        | {"iscrowd": False, "difficult": False, "area": 84, "segmentation": "[[70,40,84,40,70,52]]"}
    ]
    pyarrow.parquet.write_table(table, "saved.parquet")
    for data in (table, "saved.parquet"):
        again = module({"train": data, "predict": dm.samples("predict")}, instance_masks=True)
        assert again.samples("train") == table and again.samples("predict")["image_id"].to_pylist() == [31]
        assert (read(again), again.class_codes()) == (read(dm), {2: "unused", 4: "fox", 7: "hen", 20: "owl"})
    assert module(table.to_pandas(), instance_masks=True).samples("train")["objects"] == table["objects"]


def test_hugging_faces_parquet_and_dataset():
    import datasets

    Path("data").mkdir()
    lab.hugging_face("data/train-00000-of-00001.parquet", train := lab.TRAIN | {"none.jpg": []})
    lab.hugging_face("data/validation-00000-of-00001.parquet", lab.VAL)
    assert read(dm := module()) == {"train": train, "val": lab.VAL}
    assert read(module(dm.samples("train"))) == {"train": train}
    features = {
        "image": datasets.Image(),
        "objects": {"bbox": [["int64"]], "category": [datasets.ClassLabel(names=NAMES)]},
    }
    features["objects"]["bbox"] = [[datasets.Value("int64")]]
    records = pyarrow.parquet.read_table("data/train-00000-of-00001.parquet").to_pylist()
    assert read(module(datasets.Dataset.from_list(records, datasets.Features(features)))) == {"train": train}


def test_outlines_of_each_format_are_in_pixels():
    lab.photos("images", ["p1.jpg"])
    points, shares = [8, 5, 40, 10, 16, 25], [0.1, 0.1, 0.5, 0.2, 0.2, 0.5]
    document = lab.coco({"p1.jpg": lab.TRAIN["p1.jpg"][:1]})
    document["annotations"][0] |= {"bbox": [], "segmentation": [points]}
    (task,) = lab.label_studio({"p1.jpg": lab.TRAIN["p1.jpg"][:1]})
    value = {"polygonlabels": ["hen"], "points": (np.reshape(shares, (3, 2)) * 100).tolist()}
    task["annotations"][0]["result"][0]["value"] = value
    files = {
        "coco.json": document,
        "tasks.json": [task],
        "labels/p1.txt": " ".join(map(str, [1, *shares])),
        "images/p1.json": {"shapes": [{"label": "hen", "points": np.reshape(points, (3, 2)).tolist()}]},
        "cvat.xml": lab.cvat([('name="p1.jpg"', [])]).replace(
            "</image>", '<polygon label="hen" points="8,5;40,10;16,25"/></image>'
        ),
    }
    for name, content in files.items():
        put(name, content)
        own = lab.objects(module(instance_masks=True), shapes=True)["p1.jpg"]
        assert np.allclose(own.shapes, [[points]]) and np.allclose(own.boxes, [[8, 5, 40, 25]]), name
        Path(name).unlink()


def test_a_turned_box_gives_the_box_around_it():
    lab.photos("images", scene := {"p1.jpg": [(30, 20, 50, 28, "fox")]})
    document, tasks = lab.coco(scene), lab.label_studio(scene)
    document["annotations"][0]["attributes"] = {"rotation": 90.0}
    tasks[0]["annotations"][0]["result"][0]["value"]["rotation"] = 90
    xml = lab.cvat([('name="p1.jpg"', scene["p1.jpg"])]).replace("<box", '<box rotation="90"')
    about_the_centre, about_the_corner = (36, 14, 44, 34, "fox"), (22, 20, 30, 40, "fox")
    for name, content, box in (
        ("coco.json", document, about_the_centre),
        ("cvat.xml", xml, about_the_centre),
        ("tasks.json", tasks, about_the_corner),
    ):
        put(name, content)
        assert read(module(name)) == {"train": {"p1.jpg": [box]}}


def test_labelmes_group_is_one_object():
    lab.photos(".", ["p1.jpg"])
    parts = [[[2, 2], [9, 2], [9, 9]], [[20, 4], [30, 4], [30, 20]], [[50, 30], [60, 30], [60, 40]]]
    shapes = [{"label": "fox", "points": own, "group_id": group} for own, group in zip(parts, (0, 0, None))]
    put("p1.json", {"shapes": [*shapes, {"label": "eye", "shape_type": "point", "points": [[3, 3]]}]})
    assert read(module()) == {"train": {"p1.jpg": [(2, 2, 30, 20, "fox"), (50, 30, 60, 40, "fox")]}}


def test_label_studios_other_exports():
    lab.photos("images", SCENE)
    tasks = lab.label_studio(SCENE, "/data/upload/3/0fa91c2e-")
    put("full.json", [*tasks, {"id": 9, "data": {"image": "/data/upload/3/0fa91c2e-later.jpg"}, "annotations": []}])
    put("min.json", minimal := [{"image": f"images/{file}", "label": lab.regions(own)} for file, own in SCENE.items()])
    for data in ("full.json", "min.json", pd.DataFrame(minimal)):
        assert read(module(data)) == {"train": SCENE}


@pytest.mark.parametrize(
    ("header", "cells"),
    [
        ("name,x,y,width,height,label", lambda a, b, c, e, n: (a, b, c - a, e - b, n)),
        (
            "image,cx,cy,w,h,species",
            lambda a, b, c, e, n: ((a + c) / 160, (b + e) / 100, (c - a) / 80, (e - b) / 50, n),
        ),
        ("file,width,height,bbox,class", lambda a, b, c, e, n: (80, 50, [a, b, c - a, e - b], n)),
        ("file,bbox_width,bbox_height,bbox_x,bbox_y,width,label", lambda a, b, c, e, n: (c - a, e - b, a, b, 80, n)),
        ("file,box,label", lambda a, b, c, e, n: (f"{a} {b} {c} {e}", n)),
        ("", lambda *one: one),
        ("", lambda *one: (*one, 80, 50)),
        ("", lambda *one: (NAMES.index(one[4]), *one[:4])),
        ("", lambda *one: (*one[:4], NAMES.index(one[4]))),
    ],
)
def test_tables_of_boxes(header, cells):
    lab.photos("images", SCENE)
    lab.table("boxes.csv", header, ((file, *cells(*one)) for file, *one in lab.rows(SCENE)))
    assert read(module(classes=NAMES)) == {"train": SCENE}


def test_the_empty_parent_of_roboflows_categories_is_no_class():
    for folder, scene in (("train", lab.TRAIN), ("valid", lab.VAL)):
        document = lab.coco(scene, {"fox": 1, "hen": 2, "owl": 3})
        own = [category | {"supercategory": "fox"} for category in document["categories"]]
        lab.photos(folder, scene)
        put(
            f"{folder}/_annotations.coco.json",
            document | {"categories": [{"id": 0, "name": "fox", "supercategory": "none"}, *own]},
        )
    assert (read(dm := module()), dm.class_codes()) == (lab.SPLITS, {1: "fox", 2: "hen", 3: "owl"})
    assert d.ClassificationDataModule(".").classes == NAMES
