"""A cache folder that other users, other jobs and earlier releases use too."""

import fcntl
import multiprocessing
import os
import shutil
import signal
import stat
import struct
import subprocess
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from omegaconf import OmegaConf

import datamodules as d
import kit
from datamodules.cache import indexes, locks, video_indexes, videos
from datamodules.cache.folder import stored_caches
from datamodules.cli import caching
from datamodules.storage import atomic_files, index_validity
from datamodules.storage.opening import open_files
from datamodules.synthetic import write_video

FILES = [f"top/data/{name}/{number}.bmp" for name in ("ant", "bee") for number in range(2)]
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it gives files to other groups")


@pytest.fixture(autouse=True)
def data(isolated, monkeypatch):
    before = os.umask(0o022)
    monkeypatch.setattr(indexes, "LARGE_ROWS", 0)
    monkeypatch.setattr(index_validity, "has_settled", lambda status: True)
    for seed, name in enumerate(FILES):
        kit.save(name, kit.picture(seed, 16, 16))
    yield
    os.umask(before)


def make(data="top/data", **options):
    settings = {"image_size": 8, "num_workers": 0, "cache": "raw", "cache_dir": "cache"} | options
    return d.ClassificationDataModule({"val": data}, **settings)


def epoch(data="top/data", **options):
    return kit.epoch(make(data, **options).val_dataloader())


def exposed(folder=Path("cache"), right=stat.S_IROTH):
    """The kinds of file with content that others, or the group, can reach and read."""
    if not folder.stat().st_mode & right >> 2:
        return set()
    found = [path for path in folder.iterdir() if path.is_file() and path.stat().st_size]
    inner = [exposed(path, right) for path in folder.iterdir() if path.is_dir()]
    return {path.suffix for path in found if path.stat().st_mode & right}.union(*inner)


def acl(*entries):
    return struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)


def share_with_one_user(path):
    """Its mode then reads 640, though its group may not read it."""
    try:
        os.setxattr(path, "system.posix_acl_access", acl((1, 6, -1), (2, 4, 7), (4, 0, -1), (16, 4, -1), (32, 0, -1)))
    except (OSError, AttributeError):
        pytest.skip("there are no access control lists here")


PIXELS = {"", ".json", ".pack"}


@pytest.mark.parametrize("already", [False, True], ids=["new", "filled"])
@pytest.mark.parametrize(
    ("closed", "left"),
    [(None, PIXELS | {".index"}), ("top", set()), ("top/data/bee", set()), (FILES[-1], {".index"})],
)
def test_what_is_stored_is_as_readable_as_its_source(closed, left, already):
    expected = epoch(cache="raw" if already else None, cache_dir="cache" if already else "other")
    closed and os.chmod(closed, 0o700)
    assert epoch() == expected and exposed() == exposed(right=stat.S_IRGRP) == left
    assert [about["entries"] for _, about in stored_caches(Path("cache"))] == [4]


@pytest.mark.parametrize("source", ["archive", "link", "memory", "acl"])
def test_other_private_sources(source):
    os.chmod("top", 0o755 if source == "acl" else 0o700)
    os.chmod(shutil.make_archive("packed", "tar", "top/data"), 0o600)
    os.symlink("top/data", "link")
    source == "acl" and share_with_one_user(FILES[0])
    pairs = [(Path(name).read_bytes(), at % 2) for at, name in enumerate(FILES)]
    epoch({"archive": "packed.tar", "link": "link", "memory": pairs, "acl": "top/data"}[source])
    assert list(Path("cache").glob("*/0.pack"))
    assert exposed() | exposed(right=stat.S_IRGRP) == ({".index"} if source == "acl" else set())


@needs_root
def test_a_groups_data_is_stored_for_that_group():
    os.chown("top", -1, 1234)
    os.chmod("top", 0o750)
    epoch()
    (folder,), (index,) = Path("cache").glob("v2-*"), indexes.stored_indexes(Path("cache"))
    assert not exposed() and exposed(right=stat.S_IRGRP) == PIXELS | {".index"}
    assert folder.stat().st_gid == index.stat().st_gid == 1234
    os.chown(FILES[0], -1, 99)
    os.chmod(FILES[0], 0o640)
    epoch()
    assert exposed(right=stat.S_IRGRP) == {".index"}


def test_a_folder_that_cannot_be_closed_is_not_filled(monkeypatch):
    os.chmod("top", 0o700)
    monkeypatch.setattr(os, "chmod", lambda *_: None)  # as on FAT
    with pytest.warns(d.DataWarning, match="cannot be closed"):
        assert epoch() == epoch(cache=None)
    assert not exposed()


def film(mode):
    """It has no index of its own."""
    write_video("a.ts", [kit.picture(seed, 32, 32) for seed in range(12)])
    os.chmod("a.ts", mode)


@pytest.mark.parametrize("mode", [0o600, 0o644])
def test_a_videos_index_follows_the_video(monkeypatch, mode):
    monkeypatch.setattr(video_indexes, "_LARGE_BYTES", 0)
    monkeypatch.setattr(videos, "SMALL_BYTES", 0)
    film(mode)
    videos.video_length(open_files("."), "a.ts", root=Path("cache"))
    assert [stat.S_IMODE(path.stat().st_mode) for path in indexes.stored_indexes(Path("cache"))] == [mode]


@pytest.mark.parametrize("mode", [0o600, 0o664, "acl"])
def test_a_replaced_file_has_its_permissions_from_the_first_byte(mode):
    (path := Path("answers.csv")).touch()
    share_with_one_user(path) if mode == "acl" else path.chmod(mode)
    before = path.stat().st_mode
    with atomic_files.replacing(path) as file:
        assert os.fstat(file.fileno()).st_mode == before
    assert path.stat().st_mode == before and (mode != "acl" or os.getxattr(path, "system.posix_acl_access"))


@pytest.mark.parametrize(
    ("cell", "stored"),
    [("https://host/a b.jpg?sig=hidden", 0), ("ftp://me:hidden@host/a", 0), ("https://host/a.jpg", 1), ("Why?", 1)],
)
def test_a_table_with_a_signature_is_not_indexed(cell, stored):
    pd.DataFrame({"path": FILES, "label": list("aabb"), "source": cell}).to_csv("list.csv", index=False)
    assert list(next(iter(make("list.csv", extras=["source"]).val_dataloader())).extras["source"]) == [cell] * 4
    assert len(indexes.stored_indexes(Path("cache"))) == stored
    assert not any(b"hidden" in path.read_bytes() for path in Path("cache").rglob("*") if path.is_file())


@pytest.mark.parametrize("damaged", [b"", b"[]", None])
def test_clearing_takes_all_of_ours_and_nothing_else(damaged):
    epoch()
    (about,), old = Path("cache").glob("*/about.json"), "a" * 32
    about.unlink() if damaged is None else about.write_bytes(damaged)
    kit.touch(Path("cache/indexes"), [f"{old}.index", f".{old}.index.{old}"])
    theirs = ["indexes/shop.index", "indexes/.shop.index.1", "v1-my-model/about.json", f"{about.parent.name}/notes"]
    kit.touch(Path("cache"), theirs)
    for name in theirs:
        os.utime(Path("cache", name), (0, 0))
    make("top/data/ant").read_catalog()  # which sweeps
    assert not Path(f"cache/indexes/.{old}.index.{old}").exists()
    assert not Path(f"cache/indexes/{old}.index").stat().st_mode & 0o077
    caching.clear(OmegaConf.create({"datamodule": {"data": "???", "cache": None, "cache_dir": "cache"}}))
    left = [path for path in Path("cache").rglob("*") if path.is_file() and path.suffix != ".lock"]
    assert sorted(left) == sorted(Path("cache", name) for name in theirs)


def test_only_what_a_dead_writer_left_is_swept():
    kit.touch(Path("out"), names := [f".{name}.{'0' * 32}{atomic_files.UNFINISHED}" for name in ("dead", "suspended")])
    for name in names:
        os.utime(Path("out", name), (0, 0))
    with open(Path("out", names[1])) as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        with atomic_files.replacing(Path("out", "n" * 250)):
            pass
    assert sorted(os.listdir("out")) == [names[1], "n" * 250]


def test_a_suspended_job_stalls_nobody(monkeypatch):
    monkeypatch.setattr(locks, "PATIENCE_SECONDS", 0.1)
    expected = epoch()
    held = [*Path("cache").glob("indexes/*.lock"), next(Path("cache").glob("v2-*")) / "lock"]
    for path in [*indexes.stored_indexes(Path("cache")), *Path("cache").glob("*/index")]:
        path.unlink()

    def hold():
        with locks.turn(held[0]), locks.turn(held[1]):
            os.kill(os.getpid(), signal.SIGSTOP)

    job = kit.forked(hold)
    try:
        os.waitpid(job.pid, os.WUNTRACED)
        assert len(held) == 2 and epoch() == expected and not list(Path("cache").glob("*/index"))
    finally:
        job.kill()
        job.join()
    assert epoch() == expected and [about["entries"] for _, about in stored_caches(Path("cache"))] == [4]


def test_a_job_that_works_is_waited_for(monkeypatch):
    monkeypatch.setattr(locks, "PATIENCE_SECONDS", 0.5)
    started = multiprocessing.get_context("fork").Event()

    def work():
        with locks.turn(Path("lock").absolute()):
            started.set()
            time.sleep(1.2)
            Path("result").touch()

    job = kit.forked(work)
    started.wait(30)
    with locks.turn(Path("lock").absolute()) as first:
        assert not first and Path("result").exists()
    job.join()


def test_an_index_that_is_cut_short_harms_no_running_job():
    def job():
        expected, dm = epoch(), make()
        dm.read_catalog()
        os.truncate(indexes.stored_indexes(Path("cache"))[0], 0)
        assert kit.epoch(dm.val_dataloader()) == expected

    (process := kit.forked(job)).join()
    assert process.exitcode == 0


def make_twins(one, other):
    """Two files with one size, modification time and change time, as unpacking leaves them."""
    for _ in range(1000):
        contents = {path: Path(path).read_bytes() for path in (one, other)}
        for path in contents:
            os.remove(path)
        for path, content in contents.items():
            os.write(descriptor := os.open(path, os.O_WRONLY | os.O_CREAT, 0o644), content)
            os.close(descriptor)
        if len({(os.stat(path).st_mtime_ns, os.stat(path).st_ctime_ns) for path in contents}) == 1:
            return
    pytest.skip("the clock is too fine here")


def swap(one, other):
    for old, new in (one, "spare"), (other, one), ("spare", other):
        os.rename(old, new)


def test_files_of_one_size_and_time_are_told_apart():
    make_twins(FILES[0], FILES[2])
    before = epoch()
    swap("top/data/ant", "top/data/bee")
    assert before != epoch() == epoch(cache=None)


RELEASED = """
import pathlib, datamodules as d
from datamodules.cache import video_indexes, videos
from datamodules.sources.opening import open_files
list(d.ClassificationDataModule({"val": "top/data"}, num_workers=0, cache="raw", cache_dir="cache").val_dataloader())
video_indexes._LARGE_BYTES = videos.SMALL_BYTES = 0
videos.video_length(open_files("."), "a.ts", root=pathlib.Path("cache"))
"""


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:An image has transparency")
def test_a_released_cache_is_used_as_far_as_it_can_be_trusted(monkeypatch):
    archive = ["git", "-C", kit.REPOSITORY, "archive", f"--output={Path('release.tar').absolute()}", "d001a9b"]
    if not shutil.which("git") or subprocess.run(archive, check=False).returncode:
        pytest.skip("the git history is not here")
    shutil.unpack_archive("release.tar", "release", filter="data")
    make_twins(FILES[0], FILES[2])
    os.chmod(kit.save("top/data/cat/private.jpg"), 0o600)
    kit.save("top/data/cat/opaque.png")
    kit.save("top/data/cat/drawing.png", np.pad(np.full((8, 8, 4), (0, 0, 0, 255), np.uint8), [(4, 4), (4, 4), (0, 0)]))
    film(0o600)
    kit.python("-c", RELEASED, env={"PYTHONPATH": "release"})
    assert exposed() == PIXELS | {".index"}
    monkeypatch.setattr(videos, "SMALL_BYTES", 0)
    monkeypatch.delattr(videos.Decoder, "scan")
    assert videos.video_length(open_files("."), "a.ts", root=Path("cache")).frames == 12 and exposed() == PIXELS
    swap("top/data/ant", "top/data/bee")
    expected, opened, read = epoch(cache=None), [], type(open_files(".")).read
    monkeypatch.setattr(type(open_files(".")), "read", lambda store, key: opened.append(key) or read(store, key))
    assert epoch() == expected and exposed() == {".index"}
    assert {key for key in opened if "cat" in key} == {"cat/drawing.png"}
