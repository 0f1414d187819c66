import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import datamodules as d
import kit
from datamodules.cache import indexes
from datamodules.samples.holding_out import contents
from datamodules.samples.holding_out.division import Division, Pool, held_out
from datamodules.samples.table import from_names
from datamodules.storage import index_validity
from datamodules.storage.stores import LocalFiles

pytestmark = pytest.mark.filterwarnings("ignore:Not validating")


def held(rows, share=0.0, folds=None, fold=0, *, grouped=False):
    """Which of these (number, label, group) are held out."""
    keys = [f"g{group}/{number}.jpg" for number, _, group in rows]
    table = from_names(LocalFiles("nowhere"), keys, [str(label) for _, label, _ in rows])
    pool = Pool({"train": table}, ["train"], lambda _, make: make())
    marks = held_out(pool, Division(share, folds, fold, r"/g(\d+)/" if grouped else None))
    return {row for row, mark in zip(rows, marks) if mark}


ROWS = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 14)), min_size=12, max_size=90).map(
    lambda rows: [(at, *row) for at, row in enumerate(rows)]
)


@settings(max_examples=25)
@given(ROWS, st.integers(2, 5), st.booleans())
def test_folds_keep_groups_whole_and_ignore_the_row_order(rows, count, grouped):
    count = min(count, len({group for *_, group in rows}))
    assume(count > 1)
    folds = [held(rows, 0, count, fold, grouped=grouped) for fold in range(count)]
    assert all(folds) and sorted(row for fold in folds for row in fold) == rows
    assert held(rows[::-1], 0, count, grouped=grouped) == folds[0]
    if grouped:
        assert sum(len({group for *_, group in fold}) for fold in folds) == len({group for *_, group in rows})
    elif max(Counter(label for _, label, _ in rows).values()) >= count:
        assert all(np.ptp([sum(row[1] == label for row in fold) for fold in folds]) <= 1 for label in range(5))


@given(ROWS, st.sampled_from([{"share": 0.1}, {"share": 0.5}, {"folds": 2}, {"folds": 3, "fold": 1}]))
def test_a_new_file_moves_at_most_one_other_at_each_cut(rows, how):
    assert len((held(rows, **how) ^ held(rows[1:], **how)) - {rows[0]}) <= 1 + how.get("fold", 0)


def test_a_group_keeps_its_side_as_it_grows_and_large_ones_are_not_favoured():
    rows = [(at, 0, group) for group in range(400) for at in range(1 if group % 2 else 20)]
    groups = {group for *_, group in held(rows, 0.25, grouped=True)}
    assert len(groups) == 100 and 35 < sum(group % 2 for group in groups) < 65
    assert {group for *_, group in held(rows + [(99, 0, g) for g in range(400)], 0.25, grouped=True)} == groups


def test_grouped_folds_share_each_class_out():
    rng = np.random.default_rng(0)
    groups = rng.integers(0, 600, 3000)
    labels = np.where(rng.random(3000) < 0.7, np.minimum(groups % 11, 4), rng.integers(0, 5, 3000))
    folds = [held(list(zip(range(3000), labels, groups)), 0, 5, fold, grouped=True) for fold in range(5)]
    shares = np.array([np.bincount([label for _, label, _ in fold]) / np.bincount(labels) for fold in folds])
    assert np.abs(shares - 0.2).mean() < 0.02


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("how", [{"val_split": 0.5}, {"folds": 2}])
def test_copies_stay_on_one_side_and_files_that_only_look_alike_need_not(packed, how):
    for at in range(24):
        (path := Path(f"data/a/{at}.jpg")).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(bytes([at % 8]) + bytes(20_000))  # equal in size and in their middles
    dm = d.ClassificationDataModule(shutil.make_archive("data", "zip", "data") if packed else "data", **how)
    train, val = ({int(Path(path).stem) % 8 for path in dm.paths(split)} for split in ("train", "val"))
    assert len(train) == len(val) == 4 and not train & val


def test_the_search_for_copies_is_stored(images, monkeypatch):
    monkeypatch.setattr(indexes, "LARGE_ROWS", 1)
    monkeypatch.setattr(index_validity, "has_settled", lambda _: True)
    first = d.ClassificationDataModule(images / "train", val_split=0.3, cache_dir="cache").paths("val")
    monkeypatch.setattr(contents, "_compare", None)
    assert d.ClassificationDataModule(images / "train", val_split=0.3, cache_dir="cache").paths("val") == first


@pytest.fixture
def frame():
    rows = [{"path": f"p{at // 3}/{at}.jpg", "label": "abc"[at // 6 % 3], "patient": at // 3} for at in range(36)]
    kit.touch(Path(), [row["path"] for row in rows])
    return pd.DataFrame(rows)


@pytest.mark.parametrize("group_by", ["patient", r"/p(\d+)/", lambda path: Path(path).parent])
@pytest.mark.parametrize("task", [d.ClassificationDataModule, d.RetrievalDataModule])
def test_every_sample_is_validated_once_and_no_group_is_on_both_sides(frame, task, group_by):
    seen, more = [], {"val_split_by": "sample"} if task is d.RetrievalDataModule else {}
    for fold in range(4):
        dm = task(frame, folds=4, fold=fold, group_by=group_by, **more)
        other = task(frame[::-1], folds=4, fold=fold, group_by=group_by, seed=7, **more)
        train, val = ({Path(path).parent for path in dm.paths(split)} for split in ("train", "val"))
        assert not train & val and sorted(other.paths("val")) == sorted(dm.paths("val"))
        assert dm.class_counts == [9, 9, 9]
        seen += dm.paths("val")
    assert sorted(seen) == sorted(str(Path(path).absolute()) for path in frame.path)
    dm = task(frame, val_split=0.25, group_by=group_by, **more)
    assert set(Counter(Path(path).parent for path in dm.paths("val")).values()) == {3}


def test_a_rare_class_keeps_its_label_in_every_fold(frame):
    frame = frame.drop(columns="patient")
    frame.loc[0, "label"] = "Rare"
    for fold in range(3):
        dm = d.ClassificationDataModule(frame, folds=3, fold=fold)
        assert dm.classes == ["Rare", "a", "b", "c"] and abs(len(kit.listed(dm, "val")) - 12) <= 1


def test_values_and_rare_labels_are_stratified(frame):
    frame = frame.drop(columns="patient")
    values, several = frame.assign(label=np.arange(36) ** 2 / 7), frame.assign(label=[["a", "z"]] * 3 + [["a"]] * 33)
    for fold in range(3):
        found = d.ClassificationDataModule(values, folds=3, fold=fold).read_catalog().table("val").values
        assert np.histogram(found, [0, 32, 64, 96, 128, 256])[0] == pytest.approx([5, 2.3, 1.3, 1.3, 2], abs=1)
        assert d.ClassificationDataModule(several, folds=3, fold=fold).class_counts == [24, 2]


def test_retrieval_holds_out_whole_classes_and_video_whole_recordings(images):
    for fold in range(2):
        dm = d.RetrievalDataModule(images / "train", folds=2, fold=fold)
        train, val = ({label for _, label in kit.listed(dm, split)} for split in ("train", "val"))
        assert len(train) == len(val) == 2 and not train & val
    kit.touch(Path("clips"), [f"{c}/v_{c}_g0{g}_c0{n}.avi" for c in "AB" for g in range(3) for n in range(2)])
    names = [Path(path).name for path in d.VideoDataModule("clips", folds=3).paths("val")]
    assert len(names) == 4 and len({name[:7] for name in names}) == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 3, "fold": 3}, "count from 0"),
        ({"fold": 1}, "Set `folds`"),
        ({"folds": 3, "val_split": 0.1}, "Give one"),
        ({"folds": 13, "group_by": "patient"}, "there are 12"),
        ({"folds": 3, "group_by": "patients"}, "not a column"),
    ],
)
def test_mistakes_are_refused(frame, options, message):
    with pytest.raises(d.SettingError, match=message):
        d.ClassificationDataModule(frame, **options).summary()
