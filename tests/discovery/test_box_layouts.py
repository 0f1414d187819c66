"""Folders of boxes, as datasets publish them and as tools export them."""

import shutil
from pathlib import Path

import labelling as lab
import pytest
from labelling import IDS, NAMES, SCENE, SPLITS, TRAIN, VAL, module, photos, put, read

from datamodules.errors import DataError


def yolo_splits(images, labels):
    for split, scene in SPLITS.items():
        photos(images.format(split), scene)
        lab.yolo(labels.format(split), scene)


def test_coco_with_all_its_downloads():
    for split, scene in SPLITS.items():
        photos(f"{split}2017", scene)
        put(f"annotations/instances_{split}2017.json", lab.coco(scene, {"cow": 9} | IDS))
        put(f"annotations/person_keypoints_{split}2017.json", "is not opened")
    for name, files in {"test": ["t1.jpg", "t2.jpg"], "test-dev": ["t1.jpg"], "unlabeled": ["u1.jpg"]}.items():
        photos(f"{name.removesuffix('-dev')}2017", files)
        put(f"annotations/image_info_{name}2017.json", {"images": lab.coco(dict.fromkeys(files, ()))["images"]})
    assert read(dm := module()) == SPLITS | {"predict": dict.fromkeys(["t1.jpg", "t2.jpg", "u1.jpg"])}
    assert dm.classes == ["fox", "hen", "cow", "owl"]
    assert read(module({"val": "annotations/instances_val2017.json"})) == {"val": VAL}
    shutil.rmtree("train2017")
    with pytest.warns(match="instances_train2017.json .* whose images are not there"):
        assert read(module())["val"] == VAL


def test_classes_are_joined_by_name_and_keep_their_ids():
    photos("images", SCENE)
    put("train.json", lab.coco(TRAIN, {"owl": 0, "fox": 1, "hen": 2}))
    put("val.json", lab.coco(VAL, {"hen": 1, "fox": 5}))
    assert (read(dm := module()), dm.classes) == (SPLITS, ["owl", "fox", "hen"])
    assert [one["category_id"] for one in dm.samples("val")["objects"][0].as_py()] == [5, 1]


def test_paths_on_the_labellers_machine():
    photos("images", SCENE)
    put("all.json", lab.coco({f"C:\\work\\batch\\{file}": own for file, own in SCENE.items()}))
    assert read(module()) == {"train": SCENE}
    put("all.json", lab.coco({f"/work/val/{file}": own for file, own in SCENE.items()}))
    with pytest.raises(DataError, match="Set `root`"):  # these may be another split's files of the same names
        read(module())


def test_splits_whose_files_have_the_same_names():
    val = {"p1.jpg": VAL["p3.jpg"]}
    for split, scene in (("train", TRAIN), ("val", val)):
        photos(f"images/{split}", scene)
        put(f"annotations/{split}.json", lab.coco(scene))
    assert read(module()) == {"train": TRAIN, "val": val}
    named = [("train", *item) for item in TRAIN.items()] + [("val", *item) for item in val.items()]
    put("annotations.xml", lab.cvat((f'name="{file}" subset="{split}"', own) for split, file, own in named))
    with pytest.raises(DataError, match=r"several forms: .*layout='coco'"):
        read(module())
    assert read(module(layout="cvat")) == {"train": TRAIN, "val": val}


def test_another_splits_namesake_never_stands_in_for_a_missing_image():
    for split in ("train", "val"):
        photos(split, SCENE)
        put(f"annotations/{split}.json", lab.coco(SCENE))
    Path("train/p2.jpg").unlink()
    with pytest.raises(DataError, match=r"1 of the 3 files .* train/p2\.jpg"):
        read(module())
    assert read(module(exclude=["train/p2.jpg", "train/p1.jpg"])) == {"train": VAL, "val": SCENE}


@pytest.mark.parametrize(
    ("images", "labels", "paths"),
    [
        ("images/{}", "labels/{}", "path: ../datasets/farm\ntrain: images/train\nval: [images/val]\ntest:"),
        ("{}/images", "{}/labels", "train: ../train/images\nval: ../val/images\nroboflow: {version: 2}"),
        ("{}/images", "{}/labels", "train: D:\\farm\\train\\images\nval: D:\\farm\\val\\images"),
        ("{}", "{}", "train: /content/farm/train\nval: /content/farm/val"),
        ("images/{}", "labels/{}", "Train: first.txt\nValidation: second.txt"),
        ("{}_images", "boxes/{}", ""),
    ],
)
def test_yolos_yaml(images, labels, paths):
    yolo_splits(images, labels)
    put("data.yaml", f"{paths}\nnames:\n  0: fox\n  2: owl\n  1: hen\ndownload: exit()")
    for name, (split, scene) in zip(("first.txt", "second.txt"), SPLITS.items()):
        if name in paths:
            put(name, "\n".join(f"data/images/{split}/{file}" for file in scene))
    assert read(module()) == read(module("data.yaml")) == SPLITS


def test_yolos_names_stay_text():
    yolo_splits("images/{}", "labels/{}")
    put("data.yaml", "names: [no, 007, 1.50]")
    assert module().classes == ["no", "007", "1.50"]


@pytest.mark.parametrize("test", ["images/test", "test.txt"])
def test_a_test_split_that_was_not_downloaded_is_left_out(test):
    yolo_splits("images/{}", "labels/{}")
    put("test.txt", "./images/test/t1.jpg")
    put("data.yaml", f"train: images/train\nval: images/val\ntest: {test}\nnames: {NAMES}")
    with pytest.warns(match="for test, but no such images are there"):
        assert read(module("data.yaml")) == SPLITS
    shutil.rmtree("images/val")
    with pytest.raises(DataError, match="'images/val' for val"):
        read(module("data.yaml"))


@pytest.mark.parametrize(
    ("images", "labels", "given"),
    [("images/{}", "labels/{}", "images/{}"), *(("{}/images", "{}/labels", each) for each in ("{}", "{}/images"))],
)
def test_yolos_folders_given_one_by_one(images, labels, given):
    yolo_splits(images, labels)
    put("data.yaml", f"train: elsewhere\nnames: {NAMES}")
    assert read(module({split: given.format(split) for split in SPLITS})) == SPLITS


def test_darknets_lists_and_names():
    photos("obj", SCENE)
    lab.yolo("obj", SCENE)
    put("obj.names", "\n".join(NAMES))
    for name, scene in (("train", TRAIN), ("valid", VAL)):
        put(f"{name}.txt", "\n".join(f"data/obj/{file}" for file in scene))
    assert read(module()) == SPLITS


def test_one_folder_for_training_and_validation_is_refused():
    yolo_splits("images/{}", "labels/{}")
    put("data.yaml", f"train: images/train\nval: images/train\nnames: {NAMES}")
    with pytest.raises(DataError, match="for both train and val"):
        read(module("data.yaml"))
    assert read(module({"train": "data.yaml"})) == {"train": TRAIN}


def test_the_devkit_of_voc():
    later = {"train": {"q1.jpg": VAL["p3.jpg"]}, "val": {"q2.jpg": TRAIN["p2.jpg"]}}
    for year, splits in (("VOCdevkit/VOC2007", SPLITS), ("VOCdevkit/VOC2012", later)):
        for split, scene in (*splits.items(), ("trainval", splits["train"] | splits["val"])):
            photos(f"{year}/JPEGImages", scene)
            photos(f"{year}/SegmentationClass", scene)
            lab.voc(f"{year}/Annotations", scene)
            put(f"{year}/ImageSets/Main/{split}.txt", "\n".join(file[:-4] for file in scene))
            put(f"{year}/ImageSets/Main/fox_{split}.txt", "\n".join(f"{file[:-4]} -1" for file in scene))
        put(f"{year}/ImageSets/Segmentation/val.txt", min(splits["train"])[:-4])
    path = Path("VOCdevkit/VOC2007/Annotations/p3.xml")
    part = "<part><name>ear</name><bndbox><xmin>1</xmin><ymin>1</ymin><xmax>2</xmax><ymax>2</ymax></bndbox></part>"
    put(path, path.read_text().replace("<bndbox>", f"<difficult>1</difficult>{part}<bndbox>", 1))
    assert read(dm := module("VOCdevkit/VOC2007")) == SPLITS
    assert lab.objects(dm, "val")["p3.jpg"].difficult.tolist() == [True, False]
    for data in ("VOCdevkit", shutil.make_archive("voc", "tar", ".", "VOCdevkit")):
        assert read(module(data)) == {split: SPLITS[split] | later[split] for split in SPLITS}


def test_one_corner_of_zero_shows_that_all_of_voc_counts_from_zero():
    splits = SPLITS | {"test": {"p4.jpg": [(0, 7, 9, 12, "fox")]}}
    for split, scene in splits.items():
        photos(split, scene)
        lab.voc(split, scene, first=0)
    assert read(module()) == splits


def test_open_images():
    codes = {name: f"/m/0{at}x" for name, at in IDS.items()}
    lab.table("class-descriptions-boxable.csv", "", [(code, name) for name, code in codes.items()])
    for split, scene in (("train", TRAIN), ("validation", VAL)):
        photos(split, scene)
        lines = [
            (f[:-4], "xclick", codes[n], a / 80, c / 80, b / 50, e / 50, {"fox": 1, "hen": -1}.get(n, 0))
            for f, a, b, c, e, n in lab.rows(scene)
        ]
        lab.table(f"{split}-annotations-bbox.csv", "ImageID,Source,LabelName,XMin,XMax,YMin,YMax,IsGroupOf", lines)
    assert read(dm := module()) == SPLITS
    assert lab.objects(dm, "val")["p3.jpg"].crowd.tolist() == [True, False]


def test_a_competition():
    photos("train", [*SCENE, "p4.jpg", "p5.jpg"])
    photos("test", ["t1.jpg"])
    lines = [(file[:-4], *box, "farm") for file, *box, _ in lab.rows(SCENE)]
    lab.table("train.csv", "image_id,x_min,y_min,x_max,y_max,source", [*lines, ("p4", "", "", "", "", "farm")])
    lab.table("sample_submission.csv", "image_id,PredictionString", [("t1", "1.0 0 0 5 5")])
    unnamed = {file: [(*one[:4], "object") for one in own] for file, own in SCENE.items()}
    with pytest.warns(match=r"train/p5.jpg.* give it a row with no box"):
        assert read(module()) == {"train": unnamed | {"p4.jpg": []}, "predict": {"t1.jpg": None}}


def test_one_images_boxes_in_two_splits_are_refused():
    photos("images", SCENE)
    lines = [(*row, ("train", "val")[at % 2]) for at, row in enumerate(lab.rows(SCENE))]
    lab.table("boxes.csv", "file,x1,y1,x2,y2,label,split", lines)
    with pytest.raises(DataError, match=r"p1.jpg.* both train and val"):
        read(module())


@pytest.mark.parametrize("kind", ["json", "csv"])
def test_lists_divide_one_file_of_boxes(kind):
    photos("images", SCENE)
    put("all.json", lab.coco(SCENE)) if kind == "json" else lab.table("all.csv", "", lab.rows(SCENE))
    for split, scene in SPLITS.items():
        put(f"{split}.txt", "\n".join(scene))
    assert read(module()) == SPLITS
    put("val.txt", "p2.jpg\np3.jpg")
    with pytest.raises(DataError, match=r"p2.jpg.* both train and val"):
        read(module())


def test_a_file_of_boxes_may_have_an_images_name():
    photos("images", SCENE)
    put("p1.json", lab.coco(SCENE))
    assert read(module()) == {"train": SCENE}


def test_images_without_boxes_are_only_for_prediction():
    photos("images", SCENE)
    assert read(module()) == {"predict": dict.fromkeys(SCENE)}
    for data in (".", {"train": "images"}):
        with pytest.raises(DataError, match="Found no boxes"):
            module(data).train_dataloader()
