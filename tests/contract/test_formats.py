"""What users have stored with a release. These values must never be edited: add a version and a migration instead."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import xxhash

import cases
import datamodules as d
import kit
from datamodules.cache.shards import ShardFolder
from datamodules.samplers.feeds import TrainingFeed
from datamodules.storage.opening import open_files
from datamodules.storage.shards import Shard
from datamodules.world import World

STATE_1 = {
    "version": 1,
    "classes": ["a", "b"],
    "identity": {
        "classes": "a, b",
        "training samples": 20,
        "digest of their names and labels": "55c9e49686d69d0d",
        "sampler": "ShuffleSampler()",
        "image size": None,
        "seed": 0,
    },
    "negatives": {},
    "place": {"epoch": 1, "steps": [2], "lengths": [5], "positions": [28]},
    "batch_sizes": [4],
    "epoch_over": False,
}
PLANS_1 = {
    "default": "2a0eed34",
    "keep_last": "214f11ff",
    "in_order": "8777c5d0",
    "multi_scale": "e88c10b0",
    "constant_batch": "a65c86b7",
    "growing": "23f13ba4",
    "repeated": "2577a89b",
    "repeated_full": "933438fe",
    "balanced": "a9b44d17",
    "weighted": "0efe2cb9",
    "chain": "cd9e1ae3",
    "interleave": "280cdd4d",
    "mixture": "e2aa70a6",
    "node_local": "2a0eed34",
    "full_batch": "2a0eed34",
    "steps": "8b8559f9",
    "passes": "b7ea63e1",
    "subset": "41343f87",
    "scaled_repeats": "8a2b89cf",
    "scaled_balanced": "0ba9c784",
    "custom": "e0178b30",
    "variable_sequence": "eac8a419",
}


def numbered(**options):
    files = kit.touch(Path("data"), [f"{'ab'[number % 2]}/{number:02}.jpg" for number in range(20)])
    for path in files.glob("*/*"):
        kit.save(path)
    return d.ClassificationDataModule(files, batch_size=4, image_size=8, num_workers=0, **options)


def digest_of_plan(name):
    job = kit.job(np.arange(60) % 7 % 4, 8, sources={"a": range(40), "b": range(40, 60)})
    works = TrainingFeed(cases.SAMPLERS[name] or d.ShuffleSampler(), job, World()).works(2, 0)
    return xxhash.xxh32_hexdigest(
        repr([(work.rows, work.seeds, work.seed, work.shape.size) for work in works]).encode()
    )


def test_a_version_1_state_resumes():
    dm = numbered()
    dm.load_state_dict(STATE_1)
    assert {name: value for name, value in dm.state_dict().items() if name != "memory"} == STATE_1 | {"version": 2}
    assert [batch.indices.tolist() for batch in dm.train_dataloader()] == [
        [17, 9, 13, 7],
        [15, 14, 18, 5],
        [12, 4, 11, 1],
    ]


def test_a_saved_position_still_means_the_same_samples_and_seeds():
    assert {name: digest_of_plan(name) for name in PLANS_1} == PLANS_1


def test_a_later_version_is_refused():
    with pytest.raises(d.DataModulesError, match=r"version 99.*Upgrade"):
        numbered().load_state_dict(STATE_1 | {"version": 99})


def test_a_shard_folder_written_by_the_manual_is_read():
    shard = Shard(open_files("memory://data"), "0.parquet", 4, "any")
    name = xxhash.xxh3_128_hexdigest(b"memory://data/0.parquet\0any")
    (folder := Path(f"v1-shards-{xxhash.xxh3_64_hexdigest(b'data')}")).mkdir()
    (folder / f"{name}-4.table").write_bytes(b"PAR1")
    header, table = b'{"rows": 2, "columns": ["jpg"]}\n', struct.pack("<4q", -1, -1, 72, 3)
    (folder / f"{name}-4.cells").write_bytes(struct.pack("<Q", 75) + header + table + b"abc")
    files = ShardFolder(Path(), "data", None).files(shard)
    assert files.read(shard.name) == b"PAR1"
    assert [files.read_cell(shard.name, "jpg", row) for row in (0, 1)] == [None, b"abc"]


def test_cache_entries_written_by_the_manual_are_read():
    path, options = kit.save("data/a/1.png", kit.picture(0, 40, 40)), {"cache": "raw", "cache_dir": "cache"}
    dm = d.ClassificationDataModule(
        {"val": "data"}, image_size=40, augment=d.Augment(crop_pct=1), normalize=False, num_workers=0, **options
    )
    list(dm.val_dataloader())
    (pack,), status, checksum = Path("cache").glob("v2-raw-*/0.pack"), path.stat(), xxhash.xxh3_64_intdigest
    key = xxhash.xxh3_128_digest(bytes(path.absolute()))
    stamp = checksum(f"{path.absolute()}{status.st_size}/{status.st_mtime_ns}/{status.st_ctime_ns}".encode())

    def entry(pixels, version):
        index = struct.pack("<4Q", 32 * 120, checksum(pixels[:32].tobytes()), 40 * 120, checksum(pixels[32:].tobytes()))
        index += struct.pack("<Q7I4sI", stamp, 40, 40, 40, 40, 1, 2, 0, b"DMCE", version)
        return pixels.tobytes() + index + struct.pack("<Q", checksum(index))

    record, bucket = entry(kit.picture(1, 40, 40), 2), int.from_bytes(key[:8], "little") % 1024
    pack.unlink()
    pack.with_name("3.pack").write_bytes(bytes(100) + record + key)
    pack.with_name("index").write_bytes(bytes(512 * bucket) + key + struct.pack("<QII", 100, len(record), 3))
    assert np.array_equal(kit.inputs(dm.val_dataloader())[0].permute(1, 2, 0), kit.picture(1, 40, 40))

    shutil.rmtree(pack.parent)
    loose = Path(str(pack.parent).replace("v2-", "v1-"), key.hex()[:2], key.hex()[2:])
    loose.parent.mkdir(parents=True)
    loose.write_bytes(entry(kit.picture(2, 40, 40), 1))
    assert np.array_equal(kit.inputs(dm.val_dataloader())[0].permute(1, 2, 0), kit.picture(2, 40, 40))
