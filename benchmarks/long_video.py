"""A clip from an hour of video, against TorchCodec: `python benchmarks/long_video.py FOLDER [ROW ...]`.

The files are made in FOLDER and kept there, 3 GB in all. The S3 rows need `pip install "moto[server]"`.
"""

import argparse
import contextlib
import functools
import logging
import os
import shutil
import socket
import statistics
import subprocess
import sys
import tarfile
import time
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import psutil

import harness
from datamodules.cache import videos
from datamodules.storage.archives import Archive
from datamodules.storage.opening import open_files

RATE, STRETCH, HOUR, GROUP = 30, 300, 3600, 60
FRAMES, STRIDE = 16, 4
ROWS = ("mp4", "mkv", "ts", "avi", "tar", "s3-mp4", "s3-mkv", "windows")


def encode(path):
    """Ten seconds of a pan over a texture: 640 x 360 H.264 at 1.3 Mbit/s, with x264's default B-frames."""
    noise = np.random.default_rng(0).integers(0, 255, (90, 200, 3), np.uint8)
    scene = cv2.resize(noise, (1600, 720), interpolation=cv2.INTER_CUBIC)
    with av.open(str(path), "w") as container:
        options = {"x264-params": f"keyint={GROUP}:scenecut=0:repeat-headers=1:nal-hrd=none", "b": "1300k"}
        stream = container.add_stream("libx264", RATE, options, width=640, height=360)
        for number in range(STRETCH):
            turn = cv2.getRotationMatrix2D((320, 180), number / 20, 1) - [[0, 0, 2 * number], [0, 0, number / 2]]
            pixels = cv2.warpAffine(scene, turn, (640, 360), borderMode=cv2.BORDER_REFLECT)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


def repeat(source, path):
    with av.open(str(source)) as old, av.open(str(path), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        stream.time_base = Fraction(1, RATE)
        packets = [
            (bytes(each), round(each.pts * each.time_base * RATE), each.is_keyframe)
            for each in old.demux(video=0)
            if each.size
        ]
        shift = min(shown for _, shown, _ in packets) - 2 * (path.suffix == ".avi")
        for at in range(HOUR * RATE):
            data, shown, key = packets[at % STRETCH]
            packet = av.Packet(data)
            packet.pts, packet.dts = shown - shift + at // STRETCH * STRETCH, at - 2 * (path.suffix != ".avi")
            packet.time_base, packet.duration, packet.is_keyframe, packet.stream = Fraction(1, RATE), 1, key, stream
            new.mux(packet)


def made(folder, kind):
    if not (path := folder / f"hour.{kind}").exists():
        unfinished = folder / f"unfinished.{kind}"
        if kind == "tar":
            with tarfile.open(unfinished, "w") as tar:
                tar.add(made(folder, "mp4"), "hour.mp4")
        else:
            if not (source := folder / "stretch.ts").exists():
                encode(source)
            repeat(source, unfinished)
        unfinished.rename(path)
    return path


@contextlib.contextmanager
def bucket(path):
    """moto, in a process of its own."""
    import s3fs

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, __file__, "--serve", str(port), str(path)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        try:
            server.stdout.readline()
            options = {"key": "none", "secret": "none", "endpoint_url": f"http://127.0.0.1:{port}"}
            yield open_files("s3://videos", options), s3fs.S3FileSystem(**options)
        finally:
            server.kill()


def serve(port, path):
    from moto.core import DEFAULT_ACCOUNT_ID
    from moto.s3.models import FakeKey, s3_backends
    from moto.server import ThreadedMotoServer

    logging.disable(logging.INFO)
    ThreadedMotoServer("127.0.0.1", port, verbose=False).start()
    backend, data = s3_backends[DEFAULT_ACCOUNT_ID]["aws"], path.read_bytes()
    backend.create_bucket("videos", "us-east-1")
    backend.put_object("videos", path.name, data).etag  # noqa: B018
    FakeKey.value = property(lambda _: data)  # or each range would cost a copy of the whole file
    print(flush=True)
    time.sleep(3600)


def measured(function, *, remote):
    """Its result, milliseconds, and MB read from files or received on the loopback interface."""

    def count():
        if remote:
            return psutil.net_io_counters(pernic=True)["lo"].bytes_recv
        return psutil.Process().io_counters().read_chars

    before, began = count(), time.perf_counter()
    result = function()
    return result, (time.perf_counter() - began) * 1000, (count() - before) / 1e6


def ours(store, key, root, first, *, remembered=False):
    if not remembered:
        videos._known.clear()
    start, end = ((first + frame - 0.25) / RATE for frame in (0, FRAMES * STRIDE))
    with contextlib.closing(videos.open_video(store, key, start, end, root=root)) as video:
        return list(video.frames(range(0, FRAMES * STRIDE, STRIDE), video.whole))


def torchcodec(source, first):
    """In its cheapest mode, which goes by the header's frame rate and does not scan the file."""
    from torchcodec.decoders import VideoDecoder

    with source() as file:
        decoder = VideoDecoder(file, dimension_order="NHWC", num_ffmpeg_threads=1, seek_mode="approximate")
        return decoder.get_frames_at(list(range(first, first + FRAMES * STRIDE, STRIDE))).data.numpy()


@functools.cache
def truth(folder):
    with av.open(str(folder / "stretch.ts")) as container:
        return [frame.to_ndarray(format="rgb24")[::8, ::8].astype(int) for frame in container.decode(video=0)]


def compare(name, store, key, source, folder):
    shutil.rmtree(root := folder / "cache", ignore_errors=True)
    firsts = np.random.default_rng(0).integers(HOUR * RATE - 99, size=11).tolist()
    measure = functools.partial(measured, remote=store.remote)
    store.version(key)  # which connects
    _, once_ms, once_mb = measure(lambda: ours(store, key, root, firsts[0]))
    torchcodec(source, 0)
    ways = {
        "ours": functools.partial(ours, store, key, root),
        "remembered": functools.partial(ours, store, key, root, remembered=True),
        "TorchCodec": functools.partial(torchcodec, source),
    }
    found, exact = {way: [] for way in ways}, dict.fromkeys(ways, 0)
    for first in firsts:
        for way, function in ways.items():
            clip, *cost = measure(functools.partial(function, first))
            found[way].append(cost)
            expected = [truth(folder)[(first + at * STRIDE) % STRETCH] for at in range(FRAMES)]
            exact[way] += np.abs(np.array([frame[::8, ::8, :3] for frame in clip]) - expected).mean((1, 2, 3)).max() < 2
    print(f"{name}: the very first clip {once_ms:.0f} ms, {once_mb:.2f} MB")
    for way, costs in found.items():
        ms, mb = map(statistics.median, zip(*costs))
        print(f"  {way:10} {ms:6.1f} ms {mb:5.2f} MB, {exact[way]} of {len(firsts)} clips exact")


def windows(path):
    """Four seconds every second, twenty times."""
    store, spans = open_files(str(path.parent)), [(at, at + 4) for at in range(1800, 1820)]

    def pick(video):
        return [int((part + 0.5) * video.count / FRAMES) for part in range(FRAMES)]

    def read(ahead):
        for at, span in enumerate(spans):
            later = spans[at + 1 : at + 1 + ahead]
            with contextlib.closing(videos.open_video(store, path.name, *span, later=later, pick=pick)) as video:
                list(video.frames(pick(video), video.whole))

    for name, ahead in [("each by itself", 0), ("going on", 4)]:
        print(f"windows, {name}: {measured(functools.partial(read, ahead), remote=False)[1] / len(spans):.1f} ms each")


def run(row, folder):
    path, files = made(folder, {"windows": "mp4"}.get(row, row.removeprefix("s3-"))), open_files(str(folder))
    with open(path, "rb") as file:  # into the page cache
        while file.read(2**24):
            pass
    name = f"{row} ({path.stat().st_size / 1e6:.0f} MB)"
    if row == "windows":
        windows(path)
    elif row == "tar":
        with tarfile.open(path) as tar:
            compare(name, Archive(files, path.name), "hour.mp4", lambda: tar.extractfile("hour.mp4"), folder)
    elif row.startswith("s3"):
        with bucket(path) as (store, system):
            # s3fs reads 50 MB ahead by default.
            source = functools.partial(system.open, f"videos/{path.name}", block_size=2**19)
            compare(name, store, path.name, source, folder)
    else:
        compare(name, files, path.name, lambda: contextlib.nullcontext(path), folder)


if __name__ == "__main__":
    os.environ |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_DEFAULT_REGION": "us-east-1", "NO_PROXY": "127.0.0.1"}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", nargs="*", default=ROWS, help=", ".join(ROWS))
    parser.add_argument("--serve", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.serve:
        serve(arguments.serve, arguments.folder)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    print(harness.machine())
    for each in arguments.rows:
        run(each, arguments.folder)
