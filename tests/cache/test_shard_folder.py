"""The node's shard folder and the look-ahead, on shards of random bytes."""

import asyncio
import collections
import contextlib
import multiprocessing
import os
import resource
import signal
import stat
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import s3fs

import datamodules as d
import kit
import serving
from datamodules.cache import locks, shards
from datamodules.cache.shards import ShardFolder
from datamodules.errors import ChangedError, DataNotFoundError, StorageError
from datamodules.loading.look_ahead import LookAhead
from datamodules.storage import stores
from datamodules.storage.opening import open_files
from datamodules.storage.shards import find_shards
from datamodules.tables.parquet import read_parquet

SIZE = 100_000
NAMES = [f"{number:02}.tar" for number in range(12)]


@pytest.fixture(scope="module")
def one_server():
    """An S3 client takes long to make, so the tests share an address."""
    with contextlib.closing(serving.Server()) as made:
        yield made


@pytest.fixture
def server(monkeypatch, one_server):
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1", NO_PROXY="127.0.0.1")
    monkeypatch.setattr(stores, "RETRY_WAITS", (0.001,) * 3)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    monkeypatch.setattr(asyncio, "sleep", lambda _, sleep=asyncio.sleep: sleep(0.001))  # s3fs's own waits
    Path("bucket").mkdir()
    for number, name in enumerate(NAMES):
        write(name, number)
    one_server.reset()
    one_server.ranges = one_server.dates = True
    return one_server


def write(name, seed, size=SIZE):
    Path("bucket", name).write_bytes(np.random.default_rng(seed).bytes(size))


def find(server, at="web", names=NAMES):
    place = {"web": f"{server.url}/bucket", "s3": "s3://bucket", "disk": "bucket"}[at]
    return find_shards(open_files(place, server.s3 if at == "s3" else {}), names)


def make(room=None):
    """`room` is in shards."""
    return ShardFolder(Path("cache").absolute(), "data", room and room * SIZE / 1e9)


def is_right(folder, shard):
    return folder.files(shard).read(shard.name) == Path("bucket", shard.name).read_bytes()


def downloads(server):
    return [path.rpartition("/")[2] for method, path, _ in server.requests if method == "GET" and "?" not in path]


def held(folder, found):
    return [number for number, shard in enumerate(found) if folder.has(shard)]


def unfinished():
    return list(Path("cache").glob("*/.*.shard.*"))


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError


def fetching():
    return [thread for thread in threading.enumerate() if thread.name == "datamodules-fetch"]


def succeeds(process):
    process.join(60)
    process.kill()
    return process.exitcode == 0


def reader(folder, found):
    def read():
        assert all(is_right(folder, shard) for shard in found)

    return kit.forked(read)


def look_ahead(folder, plan, lead=0):
    """`plan` has each step's shards."""
    return LookAhead(folder, ((1000, step) for step in plan), lead=lead, room=folder.budget(), ranks=1)


@pytest.mark.parametrize("at", ["web", "s3"])
def test_a_broken_transfer_goes_on_from_where_it_broke(server, at):
    shard = find(server, at)[0]
    server.fail(503, "drop", "cut", where="GET")
    assert is_right(make(), shard)
    starts = [int(span[6:].partition("-")[0]) for _, _, span in server.requests if span]
    assert starts == sorted(starts) and 0 < starts[0] <= SIZE // 2 and len(set(starts)) > len(stores.RETRY_WAITS)


def test_without_ranges_a_broken_transfer_starts_again(server):
    shard, server.ranges = find(server)[0], False
    server.fail("cut", where="GET")
    assert is_right(make(), shard)


@pytest.mark.parametrize("at", ["web", "s3"])
@pytest.mark.parametrize("change", ["content", "longer", "shorter", "in mid-transfer", "between tries"])
def test_a_changed_shard_is_an_error_and_is_not_kept(server, at, change):
    shard = find(server, at)[0]

    def break_off():
        write("00.tar", 99)
        server.fail()
        raise OSError

    if change in ("in mid-transfer", "between tries"):
        server.fail(break_off if change == "between tries" else lambda: write("00.tar", 99), where="GET")
    else:
        write("00.tar", 99, SIZE + {"content": 0, "longer": 1, "shorter": -1}[change])
    if (at, change) == ("s3", "in mid-transfer"):  # a bucket sends the rest of the version that it began with
        assert make().files(shard).read("00.tar") == np.random.default_rng(0).bytes(SIZE)
        return
    with pytest.raises(ChangedError, match=r"00.tar has changed.*exclude=\['.*/00.tar'\]"):
        make().wait(shard)
    assert not make().has(shard) and not unfinished()
    server.fail()
    assert is_right(make(), find(server, at)[0])


@pytest.mark.parametrize("at", ["web", "s3"])
def test_a_missing_or_unfinished_shard_says_how_to_exclude_it(server, at):
    found = find(server, at)
    Path("bucket/00.tar").unlink()
    with pytest.raises(d.DataError, match=r"does not exist.*exclude=\['.*/00.tar'\]"):
        make().wait(found[0])
    with pytest.raises(DataNotFoundError, match=r"exclude=\['.*/00.tar'\]"):
        find(server, at)
    server.fail(*["cut"] * 99, where="GET")
    with pytest.raises(StorageError, match=r"in 4 tries.*exclude=\['.*/01.tar'\]"):
        make().wait(found[1])
    assert not held(make(), found) and not unfinished()


def test_where_a_server_tells_only_sizes_an_earlier_jobs_copy_is_not_believed(server):
    server.dates = False
    assert is_right(make(), find(server)[0])
    os.utime(next(make().path.glob("*.shard")), (0, time.time() - 60))
    write("00.tar", 99)
    assert is_right(make(), find(server)[0])


def test_processes_that_share_the_folder_fetch_each_shard_once(server):
    found = find(server)
    assert all(map(succeeds, [reader(make(), order) for order in (found, found, found[::-1])]))
    assert sorted(downloads(server)) == NAMES


@pytest.mark.parametrize("fate", ["SIGKILL", "SIGSTOP"])
def test_a_killed_or_suspended_transfer_is_neither_believed_nor_waited_for(server, monkeypatch, fate):
    monkeypatch.setattr(locks, "PATIENCE_SECONDS", 0.2)
    shard, go_on = find(server)[0], threading.Event()
    server.fail(lambda: go_on.wait(60), where="GET")
    other = reader(make(), [shard])
    try:
        until(lambda: any(path.stat().st_size for path in unfinished()))
        os.kill(other.pid, getattr(signal, fate))
        other.join(60 * (fate == "SIGKILL"))
        assert not make().has(shard) and is_right(make(), shard)
        assert len(unfinished()) == (fate == "SIGSTOP")
    finally:
        go_on.set()
        fate == "SIGSTOP" and os.kill(other.pid, signal.SIGCONT)
    assert succeeds(other) == (fate == "SIGSTOP") and not unfinished()


def test_a_transfer_that_never_ends_is_given_up(server, monkeypatch):
    monkeypatch.setattr(locks, "LONGEST_WAIT_SECONDS", 0.1)
    shard = find(server)[0]
    server.fail("stall", where="GET")
    with pytest.raises(StorageError, match="has not arrived"):
        make().wait(shard)


def test_a_full_disk_is_named_and_leaves_nothing(server):
    shard = find(server)[0]

    def fill():
        resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, SIZE // 2))
        with pytest.raises(StorageError, match=r"Cannot keep shards in .*`cache_dir` to a folder on a local disk.$"):
            make().wait(shard)

    assert succeeds(kit.forked(fill)) and len(downloads(server)) == 1
    assert not make().has(shard) and not unfinished()


def test_a_copy_that_was_cut_short_or_deleted_is_fetched_again(server):
    shard, folder = find(server)[0], make()
    for damage in lambda path: os.truncate(path, 10), Path.unlink:
        folder.wait(shard)
        damage(next(folder.path.glob("*.shard")))
        assert is_right(folder, shard)


def test_what_no_plan_needs_goes_first_and_then_what_is_needed_last(server, monkeypatch):
    monkeypatch.setattr(shards, "ROOM_SECONDS", 0)
    monkeypatch.setattr(shards, "HEAD_START_SECONDS", 0)
    found, folder = find(server), make(4)
    for shard in found[:4]:
        folder.wait(shard)
    folder.index_path(found[3], "rows").touch()
    with contextlib.closing(folder.announce({found[0]: 0, found[1]: 9, found[2]: 5} | dict.fromkeys(found[4:], 0), 0)):
        for number, left in (4, [0, 1, 2, 4]), (5, [0, 2, 4, 5]), (6, [0, 4, 5, 6]):
            folder.wait(found[number])
            assert held(folder, found) == left and not folder.index_path(found[3], "rows").exists()
        with pytest.raises(StorageError, match=r"no room.*cache_gb=0.0004 allows.*Raise `cache_gb`"):
            folder.wait(found[7])
    assert is_right(folder, found[7])


def test_a_suspended_job_keeps_its_shards_and_a_killed_one_does_not(server):
    found, folder, ready = find(server), make(2), multiprocessing.Event()
    folder.wait(found[0])

    def job():
        with contextlib.closing(folder.announce({found[0]: 0}, 0)):
            ready.set()
            os.kill(os.getpid(), signal.SIGSTOP)

    other = kit.forked(job)
    try:
        assert ready.wait(60) and all(is_right(folder, shard) for shard in found[1:4])
        assert held(folder, found) == [0, 3]
    finally:
        other.kill()
        other.join()
    folder.wait(found[4])
    assert held(folder, found) == [3, 4]


@pytest.mark.parametrize("room", [2, 3, 20])
def test_the_look_ahead_fetches_each_shard_once_before_its_step_within_the_budget(server, room):
    found, folder = find(server), make(room)
    plan = [found[step // 3 : step // 3 + 2] for step in range(33)]
    with contextlib.closing(look_ahead(folder, plan)) as ahead:
        for step, needed in enumerate(plan):
            ahead.advance(step)
            until(lambda: not fetching())
            stored = held(folder, found)
            assert {found.index(shard) for shard in needed} <= set(stored) and len(stored) <= room
            assert max(stored) <= step // 3 + 5 and (step != 4 or max(stored) == {2: 2, 3: 2, 20: 6}[room])
    assert collections.Counter(downloads(server)) == collections.Counter(NAMES)
    assert not list(folder.path.glob("*.plan"))


@pytest.mark.parametrize(("at", "fault"), [("web", "stall"), ("s3", "stall"), ("web", 503)])
def test_no_thread_outlives_its_pass(server, monkeypatch, at, fault):
    monkeypatch.setattr(stores, "RETRY_WAITS", (600,))
    found = find(server, at)
    server.fail(fault, where="GET")
    with contextlib.closing(look_ahead(make(), [found[:3]])) as ahead:
        ahead.advance(0)
        until(lambda: len(downloads(server)) == 3)
    assert not fetching() and not unfinished()


def test_workers_may_be_forked_while_shards_arrive(server, monkeypatch):
    monkeypatch.setattr(shards, "HEAD_START_SECONDS", 60)
    found, folder = find(server), make()
    server.fail(lambda: time.sleep(0.1), where="GET")

    def work():
        if Path("/proc/self/fd").exists():  # it would hold the room of a deleted shard, and its parent's plan
            assert not [fd for fd in Path("/proc/self/fd").iterdir() if str(fd.resolve()).endswith(".plan")]
        assert all(is_right(folder, shard) for shard in found)

    with contextlib.closing(look_ahead(folder, [found])) as ahead:
        ahead.advance(0)
        assert all(map(succeeds, [kit.forked(work) for _ in range(3)]))
    assert sorted(downloads(server)) == NAMES


@pytest.mark.parametrize("slow", [False, True])
def test_only_a_slower_disk_is_copied(server, monkeypatch, slow):
    if slow:
        monkeypatch.setattr(shards, "slowness", lambda path: 2 * ("bucket" in str(path)))
    found, folder = find(server, "disk"), make()
    assert is_right(folder, found[0]) and len(list(folder.path.glob("*.shard"))) == slow
    write("01.tar", 99, SIZE - 1)
    with pytest.raises(ChangedError, match="exclude="):
        folder.files(found[1]).read("01.tar")


def test_a_copy_is_no_more_readable_than_its_source_and_tells_no_signature(server):
    def others_may_enter():
        return bool(folder.path.stat().st_mode & stat.S_IXOTH)

    folder = ShardFolder(Path("cache").absolute(), signed := f"{server.url}/bucket?token=hush", None)
    folder.wait(find(server)[0])
    assert others_may_enter() == bool(Path("bucket").stat().st_mode & stat.S_IXOTH)
    folder.wait(find_shards(open_files(signed), NAMES)[1])
    assert not others_may_enter()
    assert not [path for path in folder.path.iterdir() if b"hush" in path.read_bytes()]


@pytest.mark.parametrize("at", ["web", "disk"])
def test_parquet_images_are_read_one_by_one(server, monkeypatch, at):
    rng = np.random.default_rng(0)
    plain = [rng.bytes(rng.integers(2000)) for _ in range(150)] + [b"same" * 99] * 50
    named = [None, {"bytes": None, "path": "a"}] + [{"bytes": data[::-1], "path": None} for data in plain[2:]]
    pyarrow.parquet.write_table(pa.table({"jpg": plain, "image": named}), "bucket/0.parquet", row_group_size=70)
    (shard,), folder = find(server, at, ["0.parquet"]), make()
    images = read_parquet(folder.files(shard), shard.name).stores
    folder.wait(shard)
    monkeypatch.delattr(pyarrow.parquet, "ParquetFile")
    for row in rng.permutation(np.arange(2, 200)):
        assert (images["jpg"].read(str(row)), images["image"].read(str(row))) == (plain[row], plain[row][::-1])
    for row in "01":
        with pytest.raises(d.MediaError, match="holds no image"):
            images["image"].read(row)
    assert len(downloads(server)) == (at == "web")


def test_a_truncated_parquet_shard_says_how_to_exclude_it(server):
    write("0.parquet", 0)
    with pytest.raises(d.DataError, match=r"exclude=\['.*/0.parquet'\]"):
        make().wait(*find(server, names=["0.parquet"]))
