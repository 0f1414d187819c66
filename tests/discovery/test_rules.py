"""Rules that hold for every dataset: stated splits, folds, groups, tables of classes, members and people."""

import json

import numpy as np
import pytest

import datamodules as d
import kit
from miniature import IN_FOLDERS, PHOTOS, C, R, V, column, labels, shard, sizes, table, touch, write


def test_split_lists_count_in_every_task():
    for path in PHOTOS:
        kit.save(path, kit.picture(0, 4, 4))
        kit.save(path.replace("images", "masks").replace("jpg", "png"), np.eye(4, dtype=np.uint8))
    for name, rows in (("train", "0123"), ("val", "45"), ("trainval", "012345")):
        write(f"lists/{name}.txt", rows)
    assert sizes(d.SegmentationDataModule(".")) == sizes(C(".", target="none")) == {"train": 4, "val": 2}


def test_a_listed_folder_stands_for_its_images():
    touch(f"frames/{name}/{n}.jpg" for name in ("bear", "boat", "camel") for n in (2, 1))
    listed = kit.listed(C(write("list.csv", ["path,label", "camel,dry", "bear,wet"])), "train")
    assert listed == [
        (f"frames/{name}/{n}.jpg", label) for name, label in (("camel", "dry"), ("bear", "wet")) for n in (1, 2)
    ]


def test_splits_in_the_names_of_all_files():
    touch(
        f"{name}/{split}_{n}.jpg" for name in ("cat", "dog") for split, n in (("Train", 1), ("train", 2), ("test", 1))
    )
    assert sizes(C(".")) == {"train": 4, "test": 2}
    touch(["dog/rex.jpg"])
    assert sizes(C(".")) == {"train": 7}


def test_a_tables_own_folds():
    name = table("path,label,kfold", [f"{'ab'[n % 2]},{1 + n // 2}" for n in range(6)])
    assert [path for path, _ in kit.listed(C(name, folds=3, fold=2), "val")] == PHOTOS[4:]
    with pytest.raises(d.SettingError, match=r"has 3 folds\. Set folds=3"):
        sizes(C(name, folds=2))


@pytest.mark.parametrize(
    ("task", "name"),
    [
        (C, "IMG_{0}_jpg.rf.0a{1}f.jpg"),
        (C, "person{0}_virus_{1}.jpeg"),
        (C, "patient00{0}/study{1}/view.jpg"),
        (V, "v_Dive_g0{0}_c0{1}.avi"),
        (V, "Film_{0}_dive_f_cm_np1_le_goo_{1}.avi"),
        (V, "abc-DEF_hi{0}_00001{1}_00002{1}.mp4"),
    ],
)
def test_names_give_groups(task, name):
    touch(
        f"{label}/{name.format(first + n, part)}"
        for label, first in (("a", 0), ("b", 2))
        for n in (0, 1)
        for part in (1, 2)
    )
    groups = column(task("."), "group")
    assert groups[::2] == groups[1::2] and len(set(groups) - {0}) == 4


def test_a_patient_is_one_group_in_all_sources():
    first = table("path,label,Patient ID", ["a,7", "a,7", "b,8", "b,"], "first.csv")
    second = table("path,label,patient_id", ["b,8", "a,9", "a,9"], "second.csv", files=IN_FOLDERS)
    groups = column(C([first, second]), "group")
    assert groups[0] == groups[1] and groups[2] == groups[4] and groups[3] == 0 and len(set(groups)) == 4
    assert "group" not in C(first, columns={"group": None}).read_catalog().table("train").columns


def test_folders_of_patients_that_are_the_classes_are_no_groups():
    touch(f"patient{n}/{at}.jpg" for n in (1, 2) for at in (1, 2))
    assert "group" not in C(".").read_catalog().table("train").columns


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", ["1 big cat", "2 dog"]),
        ("a.txt", ["dog 2", "big cat 1"]),
        ("a.txt", ["1: big cat", "2: dog"]),
        ("a.csv", ["Class;Id;Images", "big cat;1;50", "dog;2;40"]),
        ("a.json", {"2": "dog", "1": "big cat"}),
        ("a.json", {"dog": 2, "big cat": 1}),
    ],
)
def test_a_table_of_classes_says_what_each_number_is(name, content):
    dm = C(table(None, [2, 1, 2], "list.lst", " "), classes=write(name, content))
    assert dm.classes == ["big cat", "dog"] and labels(dm) == ["dog", "big cat", "dog"]


@pytest.mark.parametrize(
    "names", [["Boeing 707", "Airbus 320"], ["class 1", "class 2"], ["1 dog", "2 cat"], ["a, b", "c"]]
)
def test_names_that_only_look_like_a_table(names):
    touch(f"data/{name}/1.jpg" for name in names)
    assert C("data", classes=write("classes.txt", names)).classes == names


def test_given_classes_say_which_folders_they_are():
    names = ["b/shop/inside", "a/field"]
    touch([f"places/{name}/1.jpg" for name in names], ["numbered/0/1.jpg", "numbered/1/1.jpg"])
    assert labels(C("places", classes=names)) == names[::-1] and labels(C("numbered", classes=names)) == names


def test_members_go_with_the_longest_common_stem():
    members = {"a.b.jpg": "", "a.c.jpg": "", "d.jpg": "", "a.b.cls": "0", "a.c.cls": "1", "d.more.cls": "2"}
    assert labels(C(shard("s.tar", members))) == ["0", "1", "2"]
    with pytest.raises(d.DataError, match=r"d\.cls and d\.more\.cls.*different 'cls'"):
        sizes(C(shard("s.tar", members | {"d.cls": "1"})))


def test_only_members_that_are_not_read_are_told_as_unused():
    summary = C(shard("s.tar", {"a.jpg": "", "a.cls": "0", "a.txt": "x", "b.jpg": "", "b.cls": "1"})).summary()
    assert "besides the images, 1 .txt file in" in summary


def test_an_archive_is_a_folder():
    for name in ("cat", "dog"):
        shard(f"packed/{name}.tar", {"1.jpg": "", "2.jpg": ""})
        touch([f"unpacked/{name}.jpg"])
        write(f"unpacked/{name}.json", json.loads(f'{{"label": "{name}"}}'))
    assert labels(C("packed")) == ["cat", "cat", "dog", "dog"] and labels(C("unpacked")) == ["cat", "dog"]


def test_each_dataset_has_its_own_people():
    for top in ("duke", "market"):
        touch(f"{top}/{part}/000{n}_c{n}s1_0.jpg" for part in ("bounding_box_train", "query") for n in (1, 2))
        touch(f"{top}/bounding_box_test/{person}_c3s1_0.jpg" for person in ("0001", "-1"))
    assert labels(R(".")) == ["duke/0001", "duke/0002", "market/0001", "market/0002"]
    assert labels(R("."), "gallery") == ["-1", "duke/0001", "-1", "market/0001"]
    with pytest.raises(d.DataError, match="both have a person 0001"):
        sizes(R({"train": ["duke/bounding_box_train", "market/bounding_box_train"]}))


def test_folders_of_cameras_are_not_the_people():
    touch(f"cam{camera}/{person}/1.jpg" for camera in (1, 2) for person in ("ann", "bob"))
    assert labels(R(".")) == ["ann", "bob"] * 2 and column(R("."), "camera") == [1, 1, 2, 2]


def test_cub200_for_classification():
    touch(f"images/{path}" for path in IN_FOLDERS)
    cells = {"images": IN_FOLDERS, "image_class_labels": "111222", "train_test_split": "110110"}
    for name, rows in (cells | {"classes": ["cat", "dog"]}).items():
        write(f"{name}.txt", [f"{at} {cell}" for at, cell in enumerate(rows, 1)])
    assert labels(C(".")) == ["cat", "cat", "dog", "dog"] and labels(C("."), "test") == ["cat", "dog"]


def beside_folders(header, cells):
    touch(IN_FOLDERS)
    write("info.csv", [f"file,{header}", *(f"{path},{cell}" for path, cell in zip(IN_FOLDERS, cells))])
    return C(".")


def test_a_table_without_labels_beside_class_folders():
    dm = beside_folders("age,split", [f"{n},{'test' if n % 3 else 'train'}" for n in range(6)])
    assert kit.listed(dm, "train") == [("cat/cat0.jpg", "cat"), ("dog/dog0.jpg", "dog")]
    dm = beside_folders("Patient Name,cv_fold", [f"{'aabbcc'[n]},fold_{n // 2}" for n in range(6)])
    assert labels(dm) == ["cat"] * 3 + ["dog"] * 3
    assert column(dm, "fold") == [0, 0, 1, 1, 2, 2] and len(set(column(dm, "group"))) == 3
    assert beside_folders("photographer", "ababab").classes == ["cat", "dog"]
    assert beside_folders("mood,kind", [f"{'ab'[n % 2]},{'xy'[n // 3]}" for n in range(6)]).classes == ["cat", "dog"]
    with pytest.raises(d.DataError, match=r"column mood .* could be the labels"):
        sizes(beside_folders("mood", "ababab"))


def test_folds_in_folders_and_lists():
    touch(f"tree/Fold{n}/{name}/1.jpg" for n in (1, 2) for name in ("cat", "dog"))
    for dm in (C("tree"), C(["tree/Fold1", "tree/Fold2"])):
        assert (labels(dm), column(dm, "fold")) == (["cat", "dog"] * 2, [1, 1, 2, 2])
    touch(f"listed/{path}" for path in IN_FOLDERS)
    for n in range(3):
        write(f"listed/fold_{n}.txt", IN_FOLDERS[n::3])
    assert [path for path, _ in kit.listed(C("listed", folds=3, fold=1), "val")] == [
        f"listed/{p}" for p in IN_FOLDERS[1::3]
    ]


def test_classes_in_the_names_of_training_files():
    touch([f"pets/train/{name}.{n}.jpg" for name in ("cat", "dog") for n in (0, 1)], ["pets/test1/1.jpg"])
    assert labels(dm := C("pets")) == ["cat", "cat", "dog", "dog"] and sizes(dm) == {"train": 4, "predict": 1}
    assert sizes(C("pets/train")) == {"predict": 4}
    touch(f"camera/{name}_{n}.jpg" for name in ("IMG", "DSC") for n in (0, 1))
    assert not C({"train": "camera"}).classes


def test_a_lone_top_folder_is_not_the_one_class():
    touch([f"101_Things/{path}" for path in IN_FOLDERS], ["Outlines/cat/1.mat"])
    assert (C(".").classes, C(".", layout="folders").classes) == (["cat", "dog"], ["101_Things"])


def test_oxford_pets():
    names = [f"{breed}_{n}" for n in (1, 2) for breed in ("american_bulldog", "Bengal")]
    touch([f"images/{name}.jpg" for name in names], [f"annotations/trimaps/{name}.png" for name in names])
    rows = [f"{name} {at % 2 + 1} {2 - at % 2} 1" for at, name in enumerate(names)]
    for name, own in (("list", rows), ("trainval", rows[:2]), ("test", rows[2:])):
        write(f"annotations/{name}.txt", own)
    assert labels(dm := C("."), "test") == dm.classes == ["american_bulldog", "Bengal"]


def test_splits_that_cannot_be_used_are_refused():
    touch(f"{top}/{path}" for top in ("json", "yaml") for path in IN_FOLDERS)
    write("json/splits.json", [{"train": IN_FOLDERS[:n], "val": IN_FOLDERS[n:]} for n in (2, 4)])
    write("yaml/split.yaml", ["val: [cat0]"])
    shard("packed/images.tar", dict.fromkeys(IN_FOLDERS, "x"))
    write("packed/test.txt", IN_FOLDERS[::3])
    for top in ("json", "yaml", "packed"):
        with pytest.raises(d.DataError, match=r"may hold .*splits"):
            sizes(C(top))
        assert sizes(C(top, layout="folders")) == {"train": 6}


def test_numbered_people_without_cameras():
    touch(f"{top}/train/{person:04}/1.jpg" for top in "ab" for person in (1, 2))
    with pytest.raises(d.DataError, match="may be two people"):
        sizes(R({"train": ["a/train", "b/train"]}))


@pytest.mark.parametrize(
    "rule", ["files: [cat/**, dgo/**]", "rows: {folder: 1, is: [cat, dgo]}", "group: {pattern: dgo}"]
)
def test_a_rule_that_fits_nothing(rule):
    touch(IN_FOLDERS)
    with pytest.raises(d.DataError, match="dgo"):
        sizes(C(write("data.yaml", ["version: 1", "label: {folder: 1}", "splits:", "  train:", f"    {rule}"])))


def test_a_title_above_a_table_of_classes():
    data, rows = table("path,label", "010101"), ["id,name", "0,cat", "1,big dog"]
    for title in ("Classes of spring", "sep=,"):
        assert C(data, classes=write("classes.csv", [title, *rows])).classes == ["cat", "big dog"]
    with pytest.raises(d.DataError, match="do not all fit"):
        sizes(C(data, classes=write("classes.csv", [*rows, "Total"])))


def test_folds_in_a_table_of_their_own():
    table("image,label", "ababab", "train.csv")
    write("folds.csv", ["image,fold", *(f"{path},{n // 2}" for n, path in enumerate(PHOTOS[::-1]))])
    assert (labels(C(".")), column(C("."), "fold")) == (list("ababab"), [2, 2, 1, 1, 0, 0])
    write("folds.csv", ["image,fold", *(f"{path},{n // 2}" for n, path in enumerate(PHOTOS[:4]))])
    with pytest.raises(d.DataError, match="do not match the training files"):
        sizes(C("."))
    assert sizes(C(".", exclude=["folds.csv"])) == {"train": 6}
