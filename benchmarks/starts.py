"""The time from a new DataModule to its training loader, each in a process of its own."""

import argparse
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import tarfile
import time

from PIL import Image

FIRST_RELEASE = "ceab2f0"
ROWS, SHARDS, SHARD_SAMPLES = 1_000_000, 1000, 100


def tiny_jpeg():
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "JPEG")
    return file.getvalue()


def name_of(number):
    return f"n{number % 1000:08}/n{number % 1000:08}_{number // 1000}.JPEG"


def make_tree(root, files):
    """Hard links to a tiny JPEG in each class."""
    for number in range(1000):
        (root / name_of(number)).parent.mkdir(parents=True)
        (root / name_of(number)).write_bytes(tiny_jpeg())
        for copy in range(number + 1000, files, 1000):
            os.link(f"{root}/{name_of(number)}", f"{root}/{name_of(copy)}")


def make_list(path, rows, files):
    with open(path, "w") as file:
        file.write("path,label\n")
        file.writelines(f"tree/{name_of(row % files)},n{row % 1000:08}\n" for row in range(rows))
    time.sleep(0.1)  # an index of a file that is still changing is not kept
    return path


def make_shards(folder):
    folder.mkdir()
    for shard in range(SHARDS):
        with tarfile.open(folder / f"train-{shard:04}.tar", "w") as tar:
            for number in range(shard * SHARD_SAMPLES, (shard + 1) * SHARD_SAMPLES):
                for ending, data in (("jpg", tiny_jpeg()), ("cls", b"%d" % (number % 1000))):
                    member = tarfile.TarInfo(f"{number:08}.{ending}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    return folder


def seconds(data, cache, code=None):
    environment = os.environ | ({"PYTHONPATH": str(code)} if code else {})
    return float(subprocess.check_output([sys.executable, __file__, data, cache], env=environment))


def measure(row, scratch, rounds, release=None):
    """A second start against our first, or our first against that of the code in `release`."""
    if row == "start_shards":
        data = make_shards(scratch / "shards")
    else:
        make_tree(scratch / "tree", ROWS)
        data = make_list(scratch / "list.csv", ROWS, ROWS)
    cache, pairs = scratch / "cache", []
    for _ in range(rounds):
        shutil.rmtree(cache, ignore_errors=True)
        first = seconds(data, cache)
        pairs.append((first, seconds(data, cache, release)) if release else (seconds(data, cache), first))
    ratios = [theirs / ours for ours, theirs in pairs]
    return {
        "ratio": round(statistics.median(ratios), 2),
        "range": [round(min(ratios), 2), round(max(ratios), 2)],
        "seconds": [round(statistics.median(each), 2) for each in zip(*pairs)],
    }


if __name__ == "__main__":
    import datamodules as d

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("cache_dir")
    began = time.perf_counter()
    len(d.ClassificationDataModule(**vars(parser.parse_args())).train_dataloader())
    print(json.dumps(time.perf_counter() - began))
