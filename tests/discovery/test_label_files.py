"""Lists that lie in the folder that is given."""

import pytest

import datamodules as d
import kit
from miniature import ANIMALS, IN_FOLDERS, PHOTOS, C, V, column, labels, sizes, table, touch, write


def test_a_table_in_each_split_folder():
    for split in ("train", "valid"):
        touch(f"{split}/{n}.jpg" for n in range(3))
        write(f"{split}/_classes.csv", ["filename, cat, dog", "0.jpg, 1, 0", "1.jpg, 0, 1", "2.jpg, 0, 1"])
    assert labels(C(".")) == labels(C("."), "val") == ["cat", "dog", "dog"]


def test_lists_that_only_give_the_splits():
    touch(f"images/{path}" for path in IN_FOLDERS)
    ids = [path.removesuffix(".jpg") for path in IN_FOLDERS]
    for split, rows in (("train", ids[1:5]), ("test", ids[::5])):
        write(f"meta/{split}.txt", rows)
        write(f"meta/{split}.json", {name: [row for row in rows if name in row] for name in ("cat", "dog")})
    write("meta/classes.txt", ["cat", "dog"])
    for dm in (C("."), C({"train": "meta/train.txt", "test": "meta/test.txt"}, root="images")):
        assert kit.listed(dm, "test") == [("images/cat/cat0.jpg", "cat"), ("images/dog/dog2.jpg", "dog")]
        assert labels(dm) == ["cat", "cat", "dog", "dog"]


@pytest.mark.parametrize("header", ["id,label", "id_code,diagnosis"])
def test_a_sample_submission_gives_no_labels(header):
    touch(f"{'train' if n < 6 else 'test'}_images/a{n}.jpg" for n in range(9))
    write("train.csv", [header, *(f"a{n},{name}" for n, name in enumerate(ANIMALS))])
    write("sample_submission.csv", [header, *(f"a{n},cat" for n in range(6, 9))])
    assert sizes(C(".")) == {"train": 6, "predict": 3}
    assert labels(C(".")) == ANIMALS and labels(C("."), "predict") == [None] * 3


def test_a_list_labels_the_split_that_has_no_class_folders():
    for name in ("n01", "n02"):
        touch([f"train/{name}/images/{name}_0.JPEG", f"val/images/val_{name}.JPEG", f"test/images/test_{name}.JPEG"])
        write(f"train/{name}/{name}_boxes.txt", [f"{name}_0.JPEG\t0\t2\t30\t31"])
    write("val/val_annotations.txt", ["val_n02.JPEG\tn02\t0\t1\t30\t31", "val_n01.JPEG\tn01\t0\t2\t30\t31"])
    assert sizes(C(".")) == {"train": 2, "val": 2, "predict": 2}
    for data in (".", {"train": "train", "val": "val/val_annotations.txt"}):
        assert labels(C(data), "val") == ["n02", "n01"]


def test_lists_of_frame_folders():
    touch(f"frames/{n}/00001.jpg" for n in range(1, 6))
    write("gestures-labels.csv", ["Swiping Left", "Thumb Up"])
    write("gestures-train.csv", ["1;Swiping Left", "2;Thumb Up", "3;Thumb Up"])
    write("gestures-validation.csv", ["4;Swiping Left", "5;Thumb Up"])
    for dm in (V("."), V({"train": "gestures-train.csv", "val": "gestures-validation.csv"}, root="frames")):
        assert kit.listed(dm, "val") == [("frames/4", "Swiping Left"), ("frames/5", "Thumb Up")]


@pytest.mark.parametrize("lists", [{"val.txt": PHOTOS[4:]}, {"val.txt": PHOTOS[4:], "train.txt": PHOTOS[:4]}])
def test_labels_in_one_file_and_splits_in_others(lists):
    table("path,label", ANIMALS)
    for name, rows in lists.items():
        write(name, rows)
    assert kit.listed(C("."), "train") + kit.listed(C("."), "val") == list(zip(PHOTOS, ANIMALS))


def test_one_list_is_divided_by_the_split_folders():
    name = table(
        "path,label", ANIMALS, files=[f"{split}/{split}{n}.jpg" for split in ("train", "val") for n in range(3)]
    )
    assert sizes(C(".")) == sizes(C(name)) == {"train": 3, "val": 3}
    assert sizes(C(name, columns={"split": None})) == sizes(C({"train": name})) == {"train": 6}


def test_a_list_holds_files_out_of_the_class_folders():
    touch(IN_FOLDERS)
    write("testing_list.txt", IN_FOLDERS[::3])
    assert sizes(C(".")) == {"train": 4, "test": 2} and sizes(C(".", layout="folders")) == {"train": 6}


def test_lists_that_overlap_are_refused():
    table("path,label", ANIMALS, "train.csv")
    table("path,label", ANIMALS[:2], "val.csv")
    with pytest.raises(d.DataError, match=r"2 files, such as .*images/0.jpg, are listed for both train and val"):
        sizes(C("."))


def test_rival_lists_are_named():
    table("path,label", ANIMALS, "first.csv")
    table("path,label", sorted(ANIMALS), "second.csv")
    with pytest.raises(d.DataError, match=r"several files.*first\.csv, second\.csv"):
        sizes(C("."))


def test_class_folders_keep_their_order_beside_a_list_that_adds_nothing():
    table("path,label,site", [f"{path[:3]},north" for path in IN_FOLDERS[::-1]], files=IN_FOLDERS[::-1])
    assert [path for path, _ in kit.listed(C("."), "train")] == IN_FOLDERS
    assert column(C(".", extras=["site"]), "site") == ["north"] * 6


def test_a_list_that_disagrees_with_the_class_folders_is_named():
    table("path,label", ["young", "old"] * 3, files=IN_FOLDERS)
    with pytest.raises(d.DataError, match=r"labels\.csv do not follow the folders"):
        sizes(C("."))
    assert C(".", layout="folders").classes == ["cat", "dog"]
    assert C(".", columns={"label": "label"}).classes == ["old", "young"]


def test_a_numbered_list_of_the_classes_is_no_list_of_numbered_files():
    touch(f"{name}/{n}.jpg" for name in ("cat", "dog") for n in (1, 2))
    assert C(".", classes=write("classes.txt", ["1 dog", "2 cat"])).classes == ["dog", "cat"]


def test_times_beside_class_folders_are_used():
    table("video,label,start,end", ["run,1,2", "sit,3,4"], files=["run/a.mp4", "sit/b.mp4"])
    assert column(V("."), "start") == [1, 3]


def test_a_list_of_partitions_is_not_taken_for_labels():
    table(None, [0, 1, 2] * 2, "list_partition.txt", " ")
    with pytest.raises(d.DataError, match=r"could be a class.*or.*a split"):
        sizes(C("."))


@pytest.mark.parametrize("name", ["imagelabels.mat", "labels.xlsx", "images/0.xml"])
def test_labels_that_cannot_be_read_are_named(name):
    touch(PHOTOS, [name])
    with pytest.raises(d.DataError, match=f"{name}.*may hold the labels"):
        sizes(C("."))


def test_splits_that_cannot_be_read_are_named():
    touch(IN_FOLDERS, ["train_test_split.mat", "cat/banana_split.xml", "README.txt"])
    with pytest.raises(d.DataError, match=r"^train_test_split\.mat in .*may hold the splits"):
        sizes(C("."))
