"""Clips from long files: the right frames, from few bytes, wherever the file is."""

import contextlib
import os
import shutil
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from filming import numbered, remux, taken, write

import datamodules as d
import kit
import serving
from datamodules.cache import videos
from datamodules.cache.folder import stored_caches
from datamodules.cache.videos import open_video, video_length
from datamodules.decoding import decoder, packets
from datamodules.errors import MediaError, StorageError
from datamodules.storage import downloads, stores
from datamodules.storage.archives import Archive
from datamodules.storage.opening import open_files

COUNT = 3300
STAMPS = np.cumsum([0, *np.random.default_rng(0).choice([20, 40, 40, 120], COUNT - 1)])
NOISE = np.random.default_rng(0).integers(0, 255, (COUNT + 64, 64, 3), np.uint8)
BARS = [numbered(number)[:16] for number in range(256)]
INDEXED = ["a.mp4", "a.mkv", "fragments.mp4", "xvid.avi", "h264.avi"]


def drawn(number):
    return np.vstack([BARS[number % 256], BARS[number >> 8], NOISE[number * 67 % COUNT :][:32]])


def numbers(frames):
    bits = np.asarray(frames)[..., 8:25:16, 4::8, 0] > 128
    return (bits.reshape(*bits.shape[:-2], 16) @ (1 << np.arange(16))).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Three minutes at an uneven rate, with open groups of pictures. The AVI files have a steady rate."""
    root = tmp_path_factory.mktemp("long") / "bucket"
    options = {"preset": "ultrafast", "x264-params": "keyint=24:bframes=3:b-pyramid=2:open-gop=1:qp=22:threads=1"}
    path = write(root / "a.mp4", COUNT, options=options, stamps=STAMPS.tolist(), draw=drawn)
    for name in ("a.mkv", "a.ts"):
        remux(path, root / name)
    remux(path, root / "fragments.mp4", {"movflags": "dash+global_sidx"})
    write(root / "xvid.avi", COUNT, "mpeg4", {"g": "24", "bf": "2", "b": "300k", "threads": "1"}, draw=drawn)
    write(root / "h264.avi", COUNT, options=options, draw=drawn)
    assert all(path.stat().st_size > videos.SMALL_BYTES for path in root.iterdir())
    return root


@pytest.fixture
def read(monkeypatch):
    """The sizes of all reads from local files. Clearing it is like starting another process."""

    class Reads(list):
        def clear(self):
            super().clear()
            videos._known.clear()

    def counted(*span, read=stores._read):
        sizes.append(len(data := read(*span)))
        return data

    (sizes := Reads()).clear()
    monkeypatch.setattr(stores, "_read", counted)
    return sizes


def between(name, start, end):
    stamps = np.arange(COUNT) * 40 if name.endswith("avi") else STAMPS
    return np.flatnonzero((stamps >= start * 1000) & (stamps < end * 1000)).tolist()


@pytest.mark.parametrize("name", [*INDEXED, "a.ts"])
def test_segments_are_exact_and_read_a_small_part(folder, read, name):
    store, size, rng = open_files(str(folder)), (folder / name).stat().st_size, np.random.default_rng(0)
    seconds = COUNT / 25 if name.endswith("avi") else STAMPS[-1] / 1000
    if name not in INDEXED:
        assert video_length(store, name, root=Path("cache")).frames == COUNT and size <= sum(read) < 1.1 * size
    for start in [0, seconds - 1, *rng.integers(seconds * 8, size=12) / 8]:
        read.clear()
        video, expected = open_video(store, name, start, start + 2, root=Path("cache")), between(name, start, start + 2)
        picked = np.unique(rng.integers(len(expected), size=4)).tolist()
        assert video.count == len(expected) and numbers(taken(video, picked)) == [expected[at] for at in picked]
        assert numbers(taken(video)) == expected and sum(read) < size / 5
    read.clear()
    quickly = video_length(store, name, root=Path("cache"), count_frames=False).seconds
    assert sum(read) < size / 5 and video_length(store, name, root=Path("cache")) == (quickly, COUNT)
    assert quickly == pytest.approx(seconds, abs=0.13)
    read.clear()
    frames = taken(open_video(store, name, 3000, 3040, in_frames=True, root=Path("cache")))
    assert numbers(frames) == list(range(3000, 3040)) and sum(read) < size / 5
    with pytest.raises(MediaError, match="no frames from 900 s to 902 s"):
        open_video(store, name, 900, 902)


def test_a_stored_index_is_never_stale_or_needed(folder, read):
    def last_frame(root=Path("cache")):
        read.clear()
        video = open_video(open_files("."), "a.ts", root=root)
        return numbers(taken(video, [video.count - 1]))[0], sum(read) > 2**20

    shutil.copy(folder / "a.ts", ".")
    assert [last_frame(), last_frame()] == [(COUNT - 1, True), (COUNT - 1, False)]
    (index,) = Path("cache/indexes").glob("video1-*.index")
    index.write_bytes(index.read_bytes()[:-9] + bytes(9))
    assert [last_frame(), last_frame()] == [(COUNT - 1, True), (COUNT - 1, False)]
    remux(folder / "a.mp4", "a.ts", change=lambda packets: packets[: -packets[::-1].index(last_key(packets)) - 1])
    assert last_frame()[0] < COUNT - 1 and last_frame(Path("a.ts/not_a_folder"))[1]


def last_key(packets):
    return [packet for packet in packets if packet.is_keyframe][-1]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "xvid.avi"])
def test_a_long_file_that_is_truncated_is_named(folder, name):
    os.truncate(shutil.copy(folder / name, "."), (folder / name).stat().st_size * 9 // 10)
    with pytest.raises(MediaError, match="truncated"):
        open_video(open_files("."), name, 10, 12)


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_members_are_read_in_parts_whatever_their_size(folder, read, monkeypatch, kind):
    with tarfile.open("a.tar", "w") if kind == "tar" else zipfile.ZipFile("a.zip", "w") as archive:
        (archive.add if kind == "tar" else archive.write)(folder / "a.mp4", "in/a.mp4")
    monkeypatch.setattr(stores, "MAX_FILE_BYTES", 2**20)
    video = open_video(Archive(open_files("."), f"a.{kind}"), "in/a.mp4", 100, 102)
    assert numbers(taken(video)) == between("a.mp4", 100, 102) and sum(read) < 2**18


@pytest.mark.parametrize(("name", "scheme"), [("a.mp4", "s3"), ("a.mkv", "http")])
def test_remote_files_are_read_in_ranges_through_faults(folder, read, monkeypatch, name, scheme):
    pytest.importorskip("s3fs" if scheme == "s3" else "aiohttp")
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1", NO_PROXY="127.0.0.1")
    monkeypatch.setattr(stores, "MAX_FILE_BYTES", 2**20)
    monkeypatch.setattr(stores, "RETRY_WAITS", (0.001,) * 2)
    with contextlib.closing(serving.Server()) as server:
        server.root = folder.parent
        store = open_files("s3://bucket", server.s3) if scheme == "s3" else open_files(f"{server.url}/bucket")
        assert numbers(taken(open_video(store, name, 100, 102))) == between(name, 100, 102)
        spans = [span[6:].split("-") for method, _, span in server.requests if method == "GET"]
        assert len(spans) <= 5 and sum(int(last) - int(first) for first, last in spans) < 2**20
        server.fail("cut", where="GET")
        assert numbers(taken(open_video(store, name, 50, 52))) == between(name, 50, 52)
        if scheme == "http":  # FFmpeg does the reading, and must not take this for the end of a short video
            video_length(store, name)
            video = open_video(store, name)
            server.fail(*[503] * 9, where="GET")
            with pytest.raises(StorageError, match="503"):
                taken(video, [2000])
            server.fail()
            server.ranges = False
            for limit in (2**30, 2**20):
                monkeypatch.setattr(stores, "MAX_FILE_BYTES", limit)
                read.clear()
                assert numbers(taken(open_video(store, name, 9, 10))) == between(name, 9, 10)
                assert any(server.url in address for address, _ in downloads.copies) == (limit < 2**30)


@pytest.fixture
def decoded(monkeypatch):
    """The stamps of the packets that reach a decoder after a seek."""
    stamps = []
    for kind in (packets.Packets, packets.TablePackets):

        def counted(*where, from_key=kind.from_key):
            return (
                stamps.append(packet.dts if packet.pts is None else packet.pts) or packet for packet in from_key(*where)
            )

        monkeypatch.setattr(kind, "from_key", counted)
    return stamps


def module(data, **options):
    augment = d.Augment(crop="center", crop_pct=1)
    settings = {"image_size": 64, "normalize": False, "num_workers": 0, "batch_size": 8, "num_frames": 4}
    return d.VideoDataModule({"test": data}, augment=augment, cache_dir="cache", **settings | options)


def shown(dm):
    return numbers(kit.inputs(dm.test_dataloader()).permute(0, 2, 3, 4, 1))


@pytest.mark.parametrize(("name", "cache"), [("a.mp4", None), ("a.mkv", None), ("xvid.avi", None), ("a.mp4", "raw")])
def test_overlapping_segments_decode_each_packet_once(folder, decoded, monkeypatch, name, cache):
    starts = np.arange(60, 70, 0.5)
    Path("list.csv").write_text(
        "path,label,start,end\n" + "".join(f"{folder / name},x,{at},{at + 2}\n" for at in starts)
    )
    inside = [between(name, at, at + 2) for at in starts]
    expected = [[each[int((part + 0.5) * len(each) / 4)] for part in range(4)] for each in inside]
    assert shown(module("list.csv", segments=True, cache=cache)) == expected
    assert 100 < len(decoded) == len(set(decoded))
    if cache:
        ((_, held),) = stored_caches(Path("cache"))
        assert held["bytes"] == pytest.approx(sum(map(len, inside)) * 64 * 64 * 3, rel=0.02)
    else:
        monkeypatch.setattr(decoder, "KEPT_BYTES", 1)
        assert shown(module("list.csv", segments=True)) == expected


@pytest.mark.parametrize("name", ["a.mp4", "a.ts", "h264.avi"])
def test_wrong_hints_change_no_frame(folder, name):
    store, rng, start = open_files(str(folder)), np.random.default_rng(0), 1000
    for _ in range(40):
        start += int(rng.integers(-10, 30))
        later = [(at, at + 40) for at in start + rng.integers(30, size=2)]
        video = open_video(store, name, start, start + 40, in_frames=True, later=later, pick=lambda _: [3, 20])
        picked = np.unique(rng.integers(40, size=3))
        assert numbers(taken(video, picked.tolist())) == (start + picked).tolist()
        video.close()


def test_a_segment_in_a_pause_has_the_frame_on_screen(folder):
    at = int(np.flatnonzero(np.diff(STAMPS) == 120)[400])
    for name in ("a.mp4", "a.mkv"):
        start = STAMPS[at] / 1000 + 0.01
        assert numbers(taken(open_video(open_files(str(folder)), name, start, start + 0.1))) == [at]
