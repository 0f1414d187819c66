import os
import random
import shutil
import time
from pathlib import Path

import pytest
import xxhash
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

import datamodules as d
import kit
from datamodules.cache import packs
from datamodules.cache.folder import stored_caches
from datamodules.cache.slots import Slots
from datamodules.fields import clip

each_mode = pytest.mark.parametrize("mode", ["raw", "compact"])
FILL = """
import resource, signal, sys, datamodules as d
dm = d.ClassificationDataModule(sys.argv[1], batch_size=4, num_workers=0, cache=sys.argv[2], cache_dir="cache")
"""


def epoch(data, mode, task=d.ClassificationDataModule, **options):
    settings = {"batch_size": 4, "image_size": 24, "num_workers": 0, "cache": mode, "cache_dir": "cache"} | options
    return kit.epoch(task(data, sampler=d.ShuffleSampler(drop_last=False), **settings).train_dataloader())


def held(folder="cache"):
    """The number of entries, and their bytes."""
    ((_, about),) = stored_caches(Path(folder))
    return about["entries"], about["bytes"]


def pack():
    return next(Path("cache").glob("*/0.pack"))


@each_mode
@pytest.mark.parametrize(("kind", "task"), [("images", d.ClassificationDataModule), ("videos", d.VideoDataModule)])
@pytest.mark.parametrize("side", [None, 30])
def test_pixels_never_depend_on_what_is_stored(media, monkeypatch, mode, kind, task, side):
    options = {"data": media / kind, "mode": mode, "task": task, "cache_max_side": side}
    filling = epoch(**options, num_workers=2)
    assert (filling == epoch(media / kind, None, task)) == (mode == "raw" and side is None)
    budget = held()[1] / 2
    with pytest.warns(d.DataWarning, match="reached its budget"):
        assert epoch(**options, cache_dir="small", cache_gb=budget / 1e9) == filling
    assert held()[0] == 29 and 0 < held("small")[1] <= budget
    assert {path.name for path in pack().parent.iterdir()} <= {"0.pack", "index", "about.json", "lock"}
    monkeypatch.delattr(d.Pixels, "open")
    monkeypatch.delattr(clip, "Video")
    assert epoch(**options) == filling


def test_a_lossy_cache_leaves_evaluation_alone_unless_asked(images):
    plain, default, asked = (
        kit.inputs(
            d.ClassificationDataModule(
                images, image_size=32, normalize=False, num_workers=0, cache_dir="cache", **options
            ).val_dataloader()
        ).float()
        for options in ({}, {"cache": "compact"}, {"cache": "compact", "cache_eval": True})
    )
    assert plain.equal(default) and 0 < (plain - asked).abs().mean() < 3


@each_mode
@pytest.mark.filterwarnings("ignore:All the training data is in the one class")
def test_a_changed_file_is_never_served_stale(tmp_path, mode):
    path = kit.save(tmp_path / "data/a/1.bmp", kit.picture(1))
    before, status = epoch("data", mode), path.stat()
    time.sleep(0.02)  # past the clock's tick
    kit.save(path, kit.picture(2))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert before != epoch("data", mode) == epoch("data", mode, cache_dir="fresh") and held()[0] == 1
    assert mode == "compact" or held() == held("fresh")  # it took the old one's place


@each_mode
@pytest.mark.parametrize("name", ["0.pack", "index"])
@pytest.mark.parametrize("damage", ["empty", "half", "zeros", "flipped", "noise", "deleted"])
def test_damaged_entries_are_made_again(images, monkeypatch, mode, name, damage):
    expected, path = epoch(images, mode), pack().with_name(name)
    data = path.read_bytes()
    path.unlink()
    if damage != "deleted":
        flipped = bytes(byte ^ (place % 701 == 0) for place, byte in enumerate(data))
        kinds = {"half": data[: len(data) // 2], "zeros": bytes(len(data)), "flipped": flipped}
        path.write_bytes((kinds | {"empty": b"", "noise": random.Random(0).randbytes(len(data))})[damage])
    assert epoch(images, mode) == expected
    monkeypatch.delattr(d.Pixels, "open")
    assert epoch(images, mode) == expected


def test_packs_are_bounded_and_a_running_job_survives_clearing(images, monkeypatch):
    monkeypatch.setattr(packs, "PACK_BYTES", 50_000)
    options = {"image_size": 16, "num_workers": 0, "cache": "raw", "cache_dir": "cache"}
    loader = d.ClassificationDataModule(images, **options).val_dataloader()
    expected, size = kit.epoch(loader), held()
    assert len(list(Path("cache").glob("*/*.pack"))) == 2
    shutil.rmtree("cache")
    assert kit.epoch(loader) == kit.epoch(loader) == expected
    assert kit.epoch(d.ClassificationDataModule(images, **options).val_dataloader()) == expected and held() == size


def test_slots_are_a_dictionary_when_a_bucket_overflows():
    keys = [bytes(2) + xxhash.xxh3_128_digest(b"%d" % number)[2:] for number in range(70)]
    slots, other, known, rng = Slots(Path("index")), Slots(Path("index")), {}, random.Random(0)
    for key in rng.choices(keys, k=150):
        known[key] = rng.randbytes(16)
        slots.put(key, known[key])
        assert [other.get(each) for each in keys] == list(map(known.get, keys))
    assert slots.count() == len(known) > 48


@pytest.mark.parametrize("kind", ["bytes", "paths", "torchvision", "hugging_face", "parquet"])
def test_datasets_that_hold_files_are_cached(images, monkeypatch, kind):
    import datasets

    files = sorted(Path(shutil.copytree(images / "train", "data")).glob("*/*"))
    labels = [kit.CLASSES.index(path.parent.name) for path in files]

    def data():
        if kind == "torchvision":
            return Subset(ImageFolder("data"), range(29))
        if kind in ("bytes", "paths"):
            return [(path.read_bytes() if kind == "bytes" else path, label) for path, label in zip(files, labels)]
        columns = {"image": [{"bytes": path.read_bytes(), "path": None} for path in files], "label": labels}
        dataset = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
        dataset.to_parquet("rows.parquet")
        return dataset if kind == "hugging_face" else "rows.parquet"

    before = epoch(data(), "raw", num_workers=2)
    shutil.copy(files[-1], files[0])
    changed = data()
    assert before != epoch(changed, "raw") == (expected := epoch(changed, None))
    monkeypatch.delattr(d.Pixels, "open")
    assert epoch(changed, "raw") == expected and held()[0] in (28, 29)


def test_a_dataset_of_decoded_images_is_refused():
    with pytest.raises(d.SettingError, match="needs encoded files"):
        epoch([(kit.picture(seed), seed) for seed in range(4)], "raw")


def test_kill_9_a_full_disk_and_two_jobs_at_once():
    for number in range(29):
        images = kit.save(f"data/{number % 2}/{number}.jpg", kit.picture(number, 150, 200)).parent.parent
    # Past the file size limit, a write is cut short: by a kill if the signal is left on, else by an error.
    limit = "resource.setrlimit(resource.RLIMIT_CORE, (0, 0));"
    limit += "resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000));"
    kill = "signal.signal(signal.SIGXFSZ, lambda *_: signal.raise_signal(9));"
    load = "print(len(list(dm.train_dataloader())), 'batches')"
    kit.python("-B", "-c", FILL + limit + kill + load, images, "raw", code=-9)
    assert held()[1] == 600_000
    output = kit.python("-B", "-c", FILL + limit + load, images, "raw")
    assert "cannot be written" in output and "7 batches" in output
    assert held()[0] == 6
    assert epoch(images, "raw") == epoch(images, None)

    shutil.rmtree("cache")
    jobs = [
        d.ClassificationDataModule(
            images, batch_size=1, num_workers=2, cache="raw", cache_dir="cache"
        ).train_dataloader()
        for _ in range(2)
    ]
    assert all(kit.rows(a) == kit.rows(b) for a, b in zip(*jobs))
    assert epoch(images, "raw") == epoch(images, None)
    epoch(images, "raw", cache_dir="alone")
    assert held() == held("alone")
