"""A column of splits, times or cameras is used or named, whatever its header."""

import numpy as np
import pytest
import torch

import datamodules as d
import kit
from datamodules.synthetic import write_video
from miniature import ANIMALS, PHOTOS, C, R, V, column, labels, sizes, table, touch, write

CLIPS = [f"clips/{number}.mp4" for number in range(2)]


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("data set", ["train", "valid", "test"], {"train": 2, "val": 2, "test": 2}),
        ("Usage", ["Training", "PublicTest", "PrivateTest"], {"train": 2, "test": 4}),
        ("is_test", [0, 0, 1], {"train": 4, "test": 2}),
        ("is_training_image", [0, 0, 1], {"train": 2, "test": 4}),
        ("vehicle", ["train", "bus", "car", "ship"], {"train": 6}),
    ],
)
def test_splits_are_found_by_their_values(header, cells, expected):
    name = table(f"path,label,{header}", [f"cat,{cell}" for cell in cells * 2])
    assert sizes(C(name)) == expected and sizes(C(name, columns={"split": None})) == {"train": 6}


def test_splits_that_are_not_understood_are_named():
    with pytest.raises(d.DataError, match=r"'phase'.*only some are splits"):
        sizes(C(table("path,label,phase", ["cat,train", "cat,holdout"])))
    with pytest.raises(d.DataError, match=r"'data_split'.*may hold splits"):
        sizes(C(table("path,label,data_split", ["cat,0", "cat,1"])))


def test_a_comma_at_the_end_hides_no_header():
    name = table("Image Index,Finding Labels,Patient ID,", [f"{name},7," for name in ANIMALS])
    with pytest.raises(d.DataError, match=r"columns={'label': 'Finding Labels'}"):
        sizes(C(name))
    assert labels(C(name, columns={"label": "Finding Labels"})) == ANIMALS


def test_a_table_to_predict_needs_no_label_column():
    data = {"train": table("file,site,animal", [f"north,{name}" for name in ANIMALS])}
    dm = C(data | {"predict": table("file,site", ["south"] * 3, "test.csv")}, columns={"label": "animal"})
    assert labels(dm) == ANIMALS and labels(dm, "predict") == [None] * 3


@pytest.mark.parametrize("other", ["mask,masks/m.png", "url,https://example.org/m.jpg"])
def test_an_id_names_the_sample_before_a_mask_or_a_link_does(other):
    touch(["photos/a1.jpg", "masks/m.png"])
    header, cell = other.split(",")
    assert kit.listed(C(write("l.csv", [f"id,{header},label", f"a1,{cell},x"])), "train") == [("photos/a1.jpg", "x")]


@pytest.mark.parametrize(
    ("cells", "separator"),
    [(["cat,4,0", "dog,3,1"], ","), (["0 5", "1 7"], " "), (["cat 0.9", "dog 0.7"], " "), (["0\t5", "1\t7"], "\t")],
)
def test_columns_without_a_header_must_be_explained(cells, separator):
    name = table(None, cells, "list.txt", separator)
    with pytest.raises(d.DataError, match="no header says what these columns are"):
        sizes(C(name))
    assert labels(C(name, columns={"path": 0, "label": 1})) == [cell.split(separator)[0] for cell in cells]


def test_columns_before_the_path():
    touch(PHOTOS)
    name = write("data.lst", [f"{n + 10}\t{n % 2}.000000\t{path}" for n, path in enumerate(PHOTOS)])
    with pytest.raises(d.DataError, match=r"columns={'path': 2, 'label': 1}"):
        sizes(C(name))
    assert labels(C(name, columns={"path": 2, "label": 1})) == ["0", "1"] * 3


@pytest.mark.parametrize(
    ("header", "cells", "columns"),
    [
        ("start_timestamp,stop_timestamp", "00:00:0{0}.10,00:00:0{0}.90", None),
        ("begin_ms,end_ms", "{0}100,{0}900", None),
        ("onset,duration", "{0}.1,0.8", None),
        ("start_frame,stop_frame", "{1},{2}", None),
        ("a,b", "{0}.1,{0}.9", {"start": "a", "end": "b"}),
        ("segment", '"[{0}.1, {0}.9]"', {"start": "segment", "end": "segment"}),
    ],
)
def test_a_row_is_its_part_of_the_video(header, cells, columns):
    colours = np.eye(3, dtype=np.uint8) * 200
    write_video("film.mp4", (np.tile(colour, (32, 32, 1)) for colour in colours.repeat(24, 0)))  # a second of each
    name = table(
        f"video,label,{header}",
        [f"{n},{cells.format(n, 24 * n + 2, 24 * n + 22)}" for n in range(3)],
        files=["film.mp4"] * 3,
    )
    dm = V({"val": name}, columns=columns, num_frames=4, image_size=16, normalize=False, num_workers=0)
    strongest = kit.inputs(dm.val_dataloader()).float().mean((3, 4)).argmax(1)
    assert strongest.tolist() == [[0] * 4, [1] * 4, [2] * 4]


@pytest.mark.parametrize(
    ("header", "cells"), [("a,b", ["1,2", "3,4.5"]), ("part", ["1.5-4", "2-3"]), ("timestamp", ["1.5", "3"])]
)
def test_times_that_are_not_used_are_named(header, cells):
    name = table(f"video,label,{header}", [f"run,{cell}" for cell in cells], files=CLIPS)
    with pytest.raises(d.DataError, match=f"may give a part of each video.*'start': '{header.split(',')[0]}'"):
        sizes(V(name))
    assert sizes(V(name, columns={"start": None})) == {"train": 2}


def test_actions_with_their_times():
    name = table("id,label", ["c092 1.10 2.20;c147 0.00 1.60", "c008 0.50 3.00"], files=CLIPS)
    with pytest.raises(d.DataError, match="holds actions with their times"):
        sizes(V(name))
    assert labels(V(name, target="multilabel")) == ["c092|c147", "c008"]
    each = V(name, target="class")
    assert labels(each) == ["c092", "c147", "c008"] and column(each, "end") == [2.2, 1.6, 3]


@pytest.mark.parametrize(
    "pattern",
    [
        "{split}/{person:04}/{person:04}_c{camera}s1_000003_00.jpg",
        "image_{split}/{person:04}_c{camera:03}_00030600_0.jpg",
        "{split}/{person:04}/{person:04}_008_{camera:02}_0101morning_0010_0.jpg",
        "{split}/{person:04}/cam{camera}/1.jpg",
    ],
)
def test_cameras_in_the_files_names_change_the_scores(pattern):
    for split, cameras in (("train", (1, 2)), ("query", (1,)), ("gallery", (1, 2))):
        touch(pattern.format(split=split, person=person, camera=camera) for person in (1, 2) for camera in cameras)
    dm = R(".")
    assert column(dm, "camera", "gallery") == [1, 2, 1, 2] and labels(dm, "query") == ["0001", "0002"]
    # The nearest image is the same person on the same camera, and the next is the other person.
    query, gallery = torch.tensor([[1.0, 0], [1, 0.1]]), torch.tensor([[1.0, 0], [0, 1], [1, 0.1], [0.1, 1]])
    assert dm.score(query, gallery)["recall@1"] == 0


def test_lists_of_people_take_cameras_from_the_names():
    for shot, (split, folder) in enumerate([("train", "train"), ("query", "test"), ("gallery", "test")]):
        names = [f"000{n}/000{n}_00{shot}_0{n + 1}_0101morning_0010_0.jpg" for n in (0, 1)]
        touch(f"{folder}/{name}" for name in names)
        write(f"list_{split}.txt", [f"{name} {n}" for n, name in enumerate(names)])
    for data in (".", {split: f"list_{split}.txt" for split in ("train", "query", "gallery")}):
        assert column(R(data), "camera", "gallery") == [1, 2] and len(R(data).paths("query")) == 2


def test_a_list_of_tracks_does_not_label_the_gallery():
    names = [f"000{person}_c00{camera}_0.jpg" for person in (1, 2) for camera in (1, 2)]
    touch(f"images_{split}/{name}" for split in ("train", "query", "test") for name in names)
    write("test_track.txt", [" ".join(names[:2]), " ".join(names[2:])])
    assert labels(R("."), "gallery") == ["0001", "0001", "0002", "0002"]


def test_cameras_in_a_column():
    for header, cells in (("camid", ["a,1.0", "a,2.0"]), ("view", ["a,cam1", "a,cam2"])):
        assert len(set(column(R(table(f"path,label,{header}", cells)), "camera", "query"))) == 2
    with pytest.raises(d.DataError, match=r"columns={'camera': 'source_cam'}"):
        sizes(R(table("path,label,source_cam", ["a,1", "a,2"])))


def test_names_that_may_be_cameras_are_refused():
    touch(f"{person}/c{camera}/1.jpg" for person in "ab" for camera in (1, 2))
    with pytest.raises(d.DataError, match="may give cameras"):
        sizes(R("."))
    sizes(R(".", columns={"camera": None}))


def test_the_summary_says_what_was_understood():
    name = table("file,species,age,note,use", [f"{name},{n},x,train" for n, name in enumerate(ANIMALS)])
    text = C(name, extras=["age"], batch_size=2).summary()
    for part in (
        "path from file, label from species; also kept: age",
        "one class for each",
        "images/5.jpg: fox, age=5",
    ):
        assert part in text
    assert "The columns note, use of" in text
