"""Stored indexes give what indexing would, and only for as long as it would."""

import os
import shutil
import threading
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest

import datamodules as d
import kit
from datamodules.cache import indexes
from datamodules.storage import index_validity, parallel
from datamodules.tasks import data_lookup


@pytest.fixture(autouse=True)
def made(monkeypatch):
    """Every index counts as large. It lists the times that one was made."""
    calls, index = [], data_lookup._index
    monkeypatch.setattr(indexes, "LARGE_ROWS", 0)
    monkeypatch.setattr(data_lookup, "_index", lambda *arguments: calls.append(1) or index(*arguments))
    return calls


def seen(data, task=d.ClassificationDataModule, settle=0.06, **options):
    time.sleep(settle)
    dm = task(data, **{"batch_size": 4, "image_size": 16, "num_workers": 0, "cache_dir": "cache"} | options)
    splits = dm.read_catalog().splits()
    batches = [(kit.epoch(loader := dm.evaluation_loader(split)), repr(next(iter(loader)))) for split in splits]
    return dm.summary(), dm.state_dict(), [kit.listed(dm, split) for split in splits], batches


@pytest.fixture
def forms(images):
    files = sorted(Path(shutil.copytree(images, "in/data")).glob("*/*/*"))
    frame = pd.DataFrame({"path": [str(path)[3:] for path in files], "label": [path.parent.name for path in files]})
    frame.assign(age=range(40), tags="a|b").to_csv("in/list.csv", index=False)
    frame[["label"]].assign(image=[path.read_bytes() for path in files]).to_parquet("in/rows.parquet")
    for split, kind in (("train", "tar"), ("val", "zip")):
        shutil.make_archive(f"in/packed/{split}", kind, images / split)


@pytest.mark.parametrize(
    ("data", "options"),
    [
        ("in/data", {}),
        ("in/data/train", {"val_split": 0.3, "exclude": ["ant/0.jpg"]}),
        ("in/list.csv", {"extras": ["age"]}),
        ("in/list.csv", {"columns": {"label": "age"}, "target": "value"}),
        ("in/list.csv", {"columns": {"label": "tags"}, "label_separator": "|"}),
        ("in/rows.parquet", {"num_workers": 1}),
        ("in/packed", {"num_workers": 1}),
        ({"train": ["in/packed/*.tar", "in/data/val"]}, {}),
    ],
    ids=str,
)
def test_a_second_start_maps_the_first_ones_index(forms, made, monkeypatch, data, options):
    first = seen(data, **options)
    assert seen(data, **options) == first and len(made) == 1
    monkeypatch.setattr(indexes, "LARGE_ROWS", 1000)
    monkeypatch.setattr(indexes, "SLOW_SECONDS", 1000)
    assert seen(data, **options, cache_dir="other") == first and not indexes.stored_indexes(Path("other"))


def test_a_spawned_worker_maps_the_index_even_if_it_was_deleted(forms):
    expected, before = seen("in/list.csv")[3][0][0], set(psutil.Process().children())
    options = {"batch_size": 4, "image_size": 16, "num_workers": 1, "start_method": "spawn", "cache_dir": "cache"}
    loader = d.ClassificationDataModule("in/list.csv", **options).evaluation_loaders("train")
    shutil.rmtree("cache")
    assert kit.epoch(loader) == expected
    started = set(psutil.Process().children()) - before
    assert any(".index" in part.path for process in started for part in process.memory_maps())


def test_other_tasks(media, made):
    shutil.copytree(media, "scenes", ignore=shutil.ignore_patterns("videos", "bands", "captioned", "objects"))
    for task, data in ((d.VideoDataModule, media / "videos"), (d.SegmentationDataModule, "scenes")):
        assert seen(data, task) == seen(data, task)
    assert len(made) == 2


def relabel():
    status = os.stat("in/list.csv")
    Path("in/list.csv").write_text(Path("in/list.csv").read_text().replace(",ant,", ",elk,"))
    os.utime("in/list.csv", ns=(status.st_atime_ns, status.st_mtime_ns))


CHANGES = {
    "a new file": ("in/data", lambda: kit.save("in/data/train/ant/new.jpg")),
    "a new class": ("in/data", lambda: kit.save("in/data/train/elk/deep/0.jpg")),
    "a moved file": ("in/data", lambda: os.rename("in/data/val/ant/0.jpg", "in/data/val/bee/9.jpg")),
    "a link that now leads somewhere": ("in/data", lambda: kit.save("mounted/0.jpg")),
    "a list of the same size and date": ("in/list.csv", relabel),
    "a renamed listed file": ("in/list.csv", lambda: os.rename("in/data/val/ant/0.jpg", "in/data/val/ant/0.JPG")),
    "a repacked archive": ("in/packed", lambda: shutil.make_archive("in/packed/train", "tar", "in/data/val")),
    "a new shard": ("in/packed/train*", lambda: shutil.copy("in/packed/val.zip", "in/packed/train2.zip")),
}


@pytest.mark.filterwarnings("ignore:Not following the link")
@pytest.mark.parametrize("dated", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_an_index_is_never_stale(forms, made, monkeypatch, change, dated):
    monkeypatch.setattr(index_validity, "dates_its_folders", lambda device: dated)
    os.symlink(Path("mounted").absolute(), "in/data/train/ant/more")
    data, act = CHANGES[change]
    before = seen(data)
    assert seen(data) == before and len(made) == 1
    act()
    assert before != seen(data, settle=0) == seen(data, cache_dir="fresh")


def test_other_settings_and_working_folders_have_their_own(forms):
    cache = Path("cache").absolute()
    whole, fewer = seen("in/data"), seen("in/data", exclude=["train/ant/0.jpg"])
    shutil.copytree("in/data/val", "elsewhere/in/data")
    os.chdir("elsewhere")
    assert [len(found[2][0]) for found in (whole, fewer, seen("in/data", cache_dir=cache))] == [29, 28, 11]


def test_a_list_that_is_still_changing_is_not_stored(forms, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: os.stat("in/list.csv").st_ctime)
    seen("in/list.csv")
    assert not indexes.stored_indexes(Path("cache"))


def test_a_damaged_index_or_an_unusable_folder_only_costs_time(forms):
    expected, (path,) = seen("in/list.csv"), indexes.stored_indexes(Path("cache"))
    data = path.read_bytes()
    for damaged in (b"", data[:-1], data.replace(b"ant/0", b"ant/1")):
        path.unlink()
        path.write_bytes(damaged)
        assert seen("in/list.csv") == expected
    assert seen("in/list.csv", cache_dir="in/list.csv/below") == expected


def test_ranks_that_start_together_index_once(forms, monkeypatch):
    def slowly(*arguments, index=data_lookup._index):
        Path(f"indexed-by-{os.getpid()}").touch()
        time.sleep(0.5)
        return index(*arguments)

    monkeypatch.setattr(data_lookup, "_index", slowly)
    ranks = [kit.forked(lambda: seen("in/list.csv")) for _ in range(3)]
    assert [rank.join() or rank.exitcode for rank in ranks] == [0] * 3 and len(list(Path().glob("indexed-by-*"))) == 1


def test_work_goes_to_threads_once_it_waits():
    def thread(number):
        time.sleep(0.02)
        return number, threading.get_ident()

    numbers, threads = zip(*parallel.each(thread, range(40), "Waiting"))
    assert numbers == tuple(range(40)) and len(set(threads)) > 4 and threads[0] == threading.get_ident()
