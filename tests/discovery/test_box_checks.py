"""Boxes are put on the upright image and tidied, and whatever suggests a misreading is refused."""

from pathlib import Path

import labelling as lab
import numpy as np
import pytest
from labelling import NAMES, SCENE, TRAIN, module, photos, put, read
from PIL import Image, ImageOps

from datamodules.errors import DataError


def turned_photos():
    """A white box under each orientation: where it is in the stored pixels, and where Pillow shows it."""
    stored, upright, image = {}, {}, Image.new("L", (80, 50))
    image.paste(255, box := (56, 8, 72, 32))
    Path("images").mkdir()
    for orientation in range(1, 9):
        image.getexif()[0x0112] = orientation
        image.save(f"images/{orientation}.jpg", exif=image.getexif())
        stored[f"{orientation}.jpg"] = [(*box, "fox")]
        upright[f"{orientation}.jpg"] = [(*ImageOps.exif_transpose(image).getbbox(), "fox")]
    return stored, upright


def test_boxes_that_were_drawn_upright_stay():
    _, upright = turned_photos()
    document = lab.coco(upright)
    for image in document["images"][4:]:
        image |= {"width": 50, "height": 80}
    put("all.json", document)
    assert read(module("all.json")) == {"train": upright}
    for size in ((0, 0), (80, 50)):  # none is stated, or a converter took those of the headers
        put("all.json", lab.coco(upright, size=size))
        assert read(module("all.json")) == {"train": upright}
    for file, own in upright.items():
        lab.yolo("labels", {file: own}, (80, 50) if file < "5" else (50, 80))
    assert read(module(layout="yolo", classes=NAMES)) == {"train": upright}


def test_boxes_and_outlines_of_the_stored_pixels_are_turned():
    stored, upright = turned_photos()
    document = lab.coco(stored)
    for one in document["annotations"]:
        one["segmentation"] = [[56, 8, 72, 8, 72, 32]]
    put("all.json", document)
    dm = module(instance_masks=True)
    for found in (dm, module(dm.samples("train"), instance_masks=True)):
        assert read(found) == {"train": upright}
        for own in lab.objects(found, shapes=True).values():
            points = np.reshape(own.shapes, (3, 2))
            assert [*points.min(0), *points.max(0)] == own.boxes[0].tolist()


def test_boxes_are_clipped_and_empty_or_repeated_ones_dropped():
    fine = TRAIN["p1.jpg"]
    written = {
        "over.jpg": [(-2, 30, 20, 53, "fox")],
        "flat.jpg": [(9, 9, 9, 30, "fox")],
        "away.jpg": [(90, 5, 99, 20, "fox"), *fine],
        "twice.jpg": [*fine, fine[0], (*fine[0][:4], "fox")],
    }
    photos("images", SCENE | written)
    put("all.json", lab.coco(SCENE | written))
    kept = {"over.jpg": [(0, 30, 20, 50, "fox")], "flat.jpg": [], "away.jpg": fine}
    with pytest.warns(match="Dropped 1 .* repeat .*twice.jpg"), pytest.warns(match="Dropped 2 .*flat.jpg, .*away.jpg"):
        assert read(module()) == {"train": SCENE | kept | {"twice.jpg": [*fine, (*fine[0][:4], "fox")]}}


def test_objects_with_one_box_and_two_outlines_are_two():
    photos("images", ["p1.jpg"])
    put("labels/p1.txt", "0 0.1 0.1 0.5 0.1 0.5 0.5\n0 0.1 0.1 0.1 0.5 0.5 0.5")
    assert read(module()) == {"train": {"p1.jpg": [(8, 5, 40, 25, "0")] * 2}}


def each_box(change):
    return lambda document: [one.update(bbox=change(*one["bbox"])) for one in document["annotations"]]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda document: document["images"][1].update(width=160, height=100),
            "p2.jpg is 160 x 100, but it is 80 x 50",
        ),
        (lambda document: document["images"][1].update(width=50, height=80), "p2.jpg is 50 x 80"),
        (lambda document: document["categories"].pop(), "annotation 2: category_id=20 is not listed"),
        (lambda document: document["images"].pop(), "annotation 4: image_id=94 is not listed"),
        (lambda document: document["images"][1].update(id=100), "lists the image_id 100 twice"),
        (lambda document: document["annotations"][2].pop("bbox"), "annotation 3: it has no bbox"),
        (each_box(lambda x, y, w, h: [x, y, x + w, y + h]), "box_format='xyxy'"),
        (each_box(lambda x, y, w, h: [x / 80, y / 50, w / 80, h / 50]), "looks like shares"),
        (each_box(lambda *box: [9 * each for each in box]), "mostly outside its image"),
        (each_box(lambda *box: [*box, 30]), "is not four numbers"),
    ],
)
def test_coco_that_would_be_misread(change, message):
    photos("images", SCENE)
    change(document := lab.coco(SCENE))
    put("all.json", document)
    with pytest.raises(DataError, match=message):
        read(module())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("0 20 15 10 8", "p1.txt: .* looks like pixels"),
        ("3 0.5 0.5 0.2 0.2", "p1.txt has the class 3, but the 3 classes"),
        ("0 0.5 0.5 0.2 0.2 0.93", "p1.txt, line 1: .* is not `class x y width height`"),
        ("\nfox 0.5 0.5 0.2 0.2", "p1.txt, line 2: .* is not numbers"),
        ("0 0.1 0.1 0.9 0.9", "box_format='xyxy'"),
        ("0 0.5 0.5 0.2 0.2 0.45 0.45 2 0 0 0", "keypoints"),
        ("0 0.5 0.5 0.2 0.2 0.45 0.45 0.55 0.5", "keypoints"),
    ],
)
def test_yolo_that_would_be_misread(line, message):
    photos("images", SCENE)
    put("classes.txt", "\n".join(NAMES))
    for file in SCENE:
        put(f"labels/{file[:-4]}.txt", line)
    with pytest.raises(DataError, match=message):
        read(module())
    if message == "keypoints":
        put("data.yaml", f"names: {NAMES}\nkpt_shape: [2, 3]")
        assert read(module())["train"]["p1.jpg"] == [(32, 20, 48, 30, "fox")]


def test_label_files_that_have_lost_their_images_names():
    photos("images", SCENE)
    lab.yolo("labels", {"p1.jpg": TRAIN["p1.jpg"], "x2.jpg": [], "x3.jpg": []})
    with pytest.raises(DataError, match=r"2 label files .* have no image of their name"):
        read(module())


def test_one_label_file_for_two_images():
    photos("images", [*SCENE, "p1.jpeg"])
    lab.yolo("labels", SCENE)
    with pytest.raises(DataError, match=r"p1.txt could label images/p1.jpeg or images/p1.jpg"):
        read(module())
    assert read(module(exclude=["images/p1.jpeg"], classes=NAMES)) == {"train": SCENE}


@pytest.mark.parametrize(
    ("header", "cells", "message"),
    [
        ("x1,y1,x2,y2,x3,y3,x4,y4", [5, 5, 30, 7, 29, 20, 4, 18], "more points than two corners"),
        ("bbox", [[0.6, 0.7, 0.9, 0.95]], "corners with y first"),
    ],
)
def test_tables_that_would_be_misread(header, cells, message):
    photos(".", ["p1.jpg"])
    lab.table("boxes.csv", f"file,{header}", [("p1.jpg", *cells)])
    with pytest.raises(DataError, match=message):
        read(module())


def test_xml_with_entities_is_refused():
    photos(".", ["p1.jpg"])
    put("p1.xml", '<!DOCTYPE annotation [<!ENTITY name "fox">]><annotation>&name;</annotation>')
    with pytest.raises(DataError, match="DOCTYPE"):
        read(module())


def test_four_numbers_that_fit_in_two_ways_need_a_box_format():
    photos(".", ["p1.jpg"])
    lab.table("boxes.csv", "file,bbox", [("p1.jpg", [2, 3, 30, 20])])
    with pytest.raises(DataError, match=r"\(xyxy\) or .* \(xywh\)"):
        read(module())
    for form, box in (("xyxy", (2, 3, 30, 20)), ("xywh", (2, 3, 32, 23))):
        assert read(module(box_format=form)) == {"train": {"p1.jpg": [(*box, "object")]}}


def test_a_column_that_could_be_the_classes_must_be_named():
    photos(".", SCENE)
    lab.table("boxes.csv", "file,x1,y1,x2,y2,animal", lab.rows(SCENE))
    with pytest.raises(DataError, match=r"label in \['animal'\]"):
        read(module())
    assert read(module(columns={"label": "animal"})) == {"train": SCENE}


def test_columns_of_unusual_names():
    photos(".", SCENE)
    lab.table("boxes.csv", "file,west,north,east,south,class", lab.rows(SCENE))
    for data in (".", "boxes.csv"):
        assert read(module(data, columns={"box": ["west", "north", "east", "south"]})) == {"train": SCENE}


def test_slips_in_the_spelling_of_a_class():
    def spelt(*names, **settings):
        lab.voc(".", {"p1.jpg": [(2 + at, 2, 20, 20, name) for at, name in enumerate(names)]})
        return [one[4] for one in read(module(**settings))["train"]["p1.jpg"]]

    photos(".", ["p1.jpg"])
    assert spelt(*["café"] * 4, "Café", "cafe\u0301") == ["café"] * 6
    with pytest.raises(DataError, match=r"could be one class or two.* `classes`"):
        spelt("Fox", "fox")
    assert spelt("Fox", "fox", classes=["fox", "Fox"]) == ["Fox", "fox"]


def test_instance_masks_need_outlines():
    photos("images", SCENE)
    put("all.json", lab.coco(SCENE))
    with pytest.raises(DataError, match=r"5 objects .* have a box but no outline"):
        read(module(instance_masks=True))
