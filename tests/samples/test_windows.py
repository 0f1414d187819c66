"""Windows neither replaces nor deletes a file that is open, and spells paths with drives and backslashes.

Other systems are held to its rules here.
"""

import errno
import logging
import ntpath
import os
import sys
import time
import types
from pathlib import Path

import psutil
import pyarrow as pa
import pytest

import datamodules as d
import kit
from datamodules.cache import indexes
from datamodules.cli.main import main
from datamodules.samples.exclusions import as_exclusions
from datamodules.samples.matching import as_keys
from datamodules.samples.request import Request
from datamodules.storage import addresses
from datamodules.storage.opening import open_parent


@pytest.fixture
def open_files_stay(monkeypatch):
    def guarded(action):
        def act(*paths, **options):
            if os.path.realpath(paths[-1]) in {file.path for file in psutil.Process().open_files()}:
                raise PermissionError(errno.EACCES, "It is in use", os.fspath(paths[-1]))
            return action(*paths, **options)

        return act

    for name in ("replace", "unlink") if os.name != "nt" else ():
        monkeypatch.setattr(os, name, guarded(getattr(os, name)))


def make(**options):
    time.sleep(0.06)  # or the files are too new for their times to vouch for an index
    return d.ClassificationDataModule({"val": "data"}, image_size=8, num_workers=0, cache_dir="cache", **options)


def test_an_index_that_is_in_use_is_not_replaced_and_not_trusted(open_files_stay, monkeypatch):
    monkeypatch.setattr(indexes, "LARGE_ROWS", 0)
    monkeypatch.setattr("datamodules.cache.mapping.COPIED_BYTES", 0)  # Windows maps the file itself
    kit.save("data/ant/0.jpg")
    before = make().paths("val")
    (index,) = indexes.stored_indexes(Path("cache"))
    stored = index.read_bytes()
    kit.save("data/bee/0.jpg")
    assert (len(make().paths("val")), len(before)) == (2, 1)
    assert index.read_bytes() == stored and not list(index.parent.glob(".*"))


def test_a_cache_that_is_in_use_is_refreshed_in_place_and_cannot_be_cleared(open_files_stay, monkeypatch):
    kit.save("data/ant/0.jpg")
    kit.save("data/bee/0.jpg")
    batches = iter(make(cache="raw", batch_size=1).val_dataloader())
    next(batches)
    kit.save("data/ant/0.jpg", kit.picture(1))
    assert kit.epoch(make(cache="raw").val_dataloader()) == kit.epoch(make().val_dataloader())
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(sys, "argv", ["datamodules", "cache", "clear", "datamodule.cache_dir=cache"])
    with pytest.raises(SystemExit, match=r"Cannot delete \S+0.pack: .*End the jobs that use it"):
        main()
    assert next(batches).labels.tolist() == [1]


@pytest.mark.parametrize(
    ("location", "root", "name"),
    [
        (r"C:\data\list.csv", "C:/data", "list.csv"),
        (r"C:\list.csv", "C:/", "list.csv"),
        ("C://data//photos\\", "C:/data", "photos"),
        ("file:///C:/data/list.csv", "C:/data", "list.csv"),
        (r"\\host\share\list.csv", "//host/share/", "list.csv"),
    ],
)
def test_windows_paths(monkeypatch, location, root, name):
    monkeypatch.setattr(addresses, "os", types.SimpleNamespace(path=ntpath, sep="\\"))
    files, found = open_parent(location, {})
    assert (files.root, found) == (root, name)
    assert Request(excluded=as_exclusions([location])).excludes(files, name)
    keys = as_keys(pa.array([r"D:\ant\0.jpg", r"ant\0.jpg"], pa.large_string()), "inner").to_pylist()
    assert [files.locate(key.decode()) for key in keys] == ["D:/ant/0.jpg", f"{root.rstrip('/')}/inner/ant/0.jpg"]
