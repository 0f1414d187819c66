"""DataModules under ShardSampler: what start-up reads, and that every row is right."""

import json
import os
import shutil
import tracemalloc
import warnings
from collections import Counter
from pathlib import Path

import packing
import pytest
import torch

import cases
import datamodules as d
import kit
import serving
from datamodules.cache import shard_counts
from datamodules.samples import places, sharded
from datamodules.samples.shard_reader import ShardReader

COUNTS = [9, 4, 12, 7, 1, 10, 6, 11]
KINDS = {
    "plain": {},
    "stats": {"kinds": ("jpg", "json"), "sidecars": ["stats", "parquet"]},
    "table": {"kinds": ("jpg", "json"), "sidecars": ["parquet"]},
    "parquet": {"kinds": "parquet"},
}


@pytest.fixture
def server():
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_PROXY="127.0.0.1")
    yield (running := serving.Server())
    running.close()


def module(data, task=d.ClassificationDataModule, **settings):
    usual = {"sampler": d.ShardSampler(lanes=2, window=2, drop_last=False), "cache_dir": "cache", "num_workers": 0}
    return task(data, **usual | {"global_batch_size": 6, "image_size": 8} | settings)


def key_of(path):
    return Path(path).stem


def seen(dm, split="train"):
    """Each row's key with its class."""
    loader, paths = getattr(dm, f"{split}_dataloader")(), dm.paths(split)
    rows = [row for batch in loader for row in zip(batch.indices.tolist(), batch.labels.tolist())]
    return [(key_of(paths[index]), int(dm.classes[label])) for index, label in rows]


def truth(keys):
    return [(key, packing.label_of(key)) for key in keys]


def downloads(server):
    return Counter(key_of(path) for method, path, span in server.requests if path.endswith(".tar") and method == "GET")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("filters", [None, [("score", ">", 0.35)]])
def test_an_epoch_has_every_sample_with_its_own_label_for_few_requests(kind, filters, server):
    options = KINDS[kind] or {"kinds": ("jpg", "cls", "json")}
    keys = packing.write_shards("bucket/data", COUNTS, **options)
    keys = [key for key in keys if not filters or packing.score_of(key) > 0.35]
    dm = module(f"{server.url}/bucket/data", filters=filters, columns={"label": "label"} if kind == "parquet" else None)
    assert len(dm.train_dataloader()) == -(-len(keys) // 6) and f"{len(keys)} images" in dm.summary()
    if kind in ("stats", "table"):
        assert sorted(downloads(server)) == ["000", "007"]
    assert sorted(order := seen(dm)) == truth(keys) != order
    if kind != "parquet":
        assert set(downloads(server).values()) == {1}
        middle = Counter(Path(path).name[:3] for _, path, _ in server.requests)
        assert max(middle[f"00{shard}"] for shard in range(1, 7)) <= 6
    server.requests.clear()
    shutil.rmtree(next(Path("cache").glob("*shards*")))
    again = module(dm.data, filters=filters, columns=dm.columns)
    again.summary(), again.state_dict(), again.train_dataloader()
    assert {method for method, path, _ in server.requests if "." in path} == {"HEAD"}
    assert seen(again) == order
    dm.manifest.save("saved.yaml")
    assert len(Path("saved.yaml").read_text()) < 400 and seen(module("saved.yaml", filters=filters)) == order


def test_batches_are_those_of_an_ordinary_index_and_of_a_bucket_and_of_workers(server):
    packing.write_shards("bucket/val", COUNTS, kinds=("jpg", "json"))
    settings = {"extras": ["score"], "eval_batch_size": 7}
    indexed = module({"val": "bucket/val"}, sampler=None, **settings)
    expected = kit.epoch(indexed.val_dataloader())
    for data, more in [
        ("s3://bucket/val/*.tar", {"storage_options": server.s3}),
        ([f"bucket/val/{shard:03}.tar" for shard in range(8)], {"num_workers": 2}),
        ("bucket/val/{000..007}.tar", {"cache": "raw"}),
    ]:
        dm = module({"val": data}, **settings, **more)
        batches = list(dm.val_dataloader())
        assert dm.read_catalog().is_sharded("val") and kit.epoch(batches) == expected
        scores = torch.cat([batch.extras["score"] for batch in batches])
        assert scores.tolist() == pytest.approx([packing.score_of(key_of(path)) for path in dm.paths("val")])
    assert dm.samples("val").equals(indexed.samples("val")) and dm.class_counts == indexed.class_counts
    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(192, 4))
    assert dm.predict(model).to_arrow().equals(indexed.predict(model).to_arrow())


def test_starting_takes_no_memory_for_each_sample():
    packing.write_shards("data", COUNTS, sidecars=["stats"])
    for path in Path("data").glob("*_stats.json"):
        path.write_text(json.dumps({"successes": 10_000_000}))
    dm = module("data", classes=range(5), global_batch_size=32_000, val_split=0.25)
    dm.read_catalog()
    tracemalloc.start()
    try:
        assert "60,000,000 images" in dm.summary() and len(dm.train_dataloader()) == 1875
        dm.load_state_dict(dm.state_dict()), len(dm.val_dataloader())
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_counting_goes_on_after_an_interruption_and_a_new_shard_is_read_alone(monkeypatch):
    keys, read, original = packing.write_shards("data", COUNTS), [], ShardReader.read

    def noting(self, shard, files):
        if len(read) == limit:
            raise KeyboardInterrupt
        read.append(key_of(shard.name))
        return original(self, shard, files)

    def count():
        for folder in Path("cache").glob("*shards*"):
            shutil.rmtree(folder)
        return len(module("data").paths("train"))

    monkeypatch.setattr(ShardReader, "read", noting)
    limit = 3
    with pytest.raises(KeyboardInterrupt):
        count()
    limit = None
    assert count() == len(keys) and sorted(read) == [f"{shard:03}" for shard in range(8)]
    packing.write_shard("data/008", packing.records(8, 5))
    packing.write_shard("data/002", packing.records(2, 3))
    assert count() == len(keys) + 5 - 9 and sorted(read[8:]) == ["002", "008"]


def test_a_wrong_count_is_an_error_and_its_correction_is_seen(server, monkeypatch):
    monkeypatch.setattr(shard_counts, "_CHECKED", 1)
    keys, data = packing.write_shards("data", COUNTS, sidecars=["stats"]), f"{server.url}/data/{{000..007}}.tar"
    Path("data/003_stats.json").write_text(json.dumps({"successes": 5}))
    with pytest.raises(d.DataError, match=r"003.tar holds 7 samples.* the 5 that .*003_stats.json gave.*exclude="):
        seen(module(data, classes=range(5)))
    Path("data/003_stats.json").write_text(json.dumps({"successes": 7}))
    assert sorted(seen(module(data, classes=range(5)))) == truth(keys)
    packing.write_shard("data/005", packing.records(5, 2), sidecars=["stats"])
    shutil.rmtree(next(Path("cache").glob("*shards*")))
    with pytest.raises(d.DataError, match=r"005\.tar has changed"):
        seen(module(data, classes=range(5)))
    assert len(seen(module(data, classes=range(5)))) == len(keys) - 8


def test_a_bad_sample_has_a_stand_in_from_its_shard_and_a_bad_shard_is_excluded():
    keys, rows = packing.write_shards("data", COUNTS, sidecars=["stats"]), packing.records(2, 12)
    planned = seen(module("data", classes=range(5)))
    rows[3]["jpg"] = b"no picture"
    packing.write_shard("data/002", rows)
    packing.write_shard("data/004", [packing.records(4, 1)[0] | {"jpg": b"none"}])
    with pytest.warns(d.DataWarning, match=r"Cannot read .*\.tar/00(2003|4000)\.jpg"):
        changes = {a: b for a, b in zip(planned, seen(module("data", classes=range(5))), strict=True) if a != b}
    assert changes.keys() == {("002003", 2), ("004000", 0)} and changes["004000", 0] == ("005000", 0)
    assert changes["002003", 2][0].startswith("002") and changes["002003", 2][1] == 2
    os.truncate("data/005.tar", 3000)
    with warnings.catch_warnings(action="ignore"), pytest.raises(d.DataError, match=r"damaged.*exclude=.*005\.tar"):
        seen(module("data", classes=range(5)))
    os.truncate("data/000.tar", 0)
    left = module("data", exclude=["data/005.tar", "000.tar", "data/002.tar/002003.jpg", "004000.jpg"])
    assert sorted(seen(left)) == truth(k for k in keys if k[:3] not in ("000", "004", "005") and k != "002003")


def test_classes_come_from_every_shard_or_from_the_user():
    packing.write_shards("data", [4] * 6)  # the first and the last have only the class 0
    assert module("data").classes == list("01234")
    Path("names.txt").write_text("".join(f"{at} {name}\n" for at, name in zip((4, 3, 2, 1, 0), "edcba")))
    dm = module("data", classes="names.txt")
    rows = [row for batch in dm.train_dataloader() for row in zip(batch.indices.tolist(), batch.labels.tolist())]
    assert all(dm.classes[label] == "abcde"[packing.label_of(key_of(dm.paths("train")[at]))] for at, label in rows)
    with pytest.raises(d.DataError, match="has the class '4'"):
        list(module("data", classes=list("wxyz")).train_dataloader())


@pytest.mark.parametrize("form", ["tar", "parquet"])
@pytest.mark.parametrize("failed", [(0, 4), (2,)])
def test_img2datasets_failed_downloads_are_no_samples_under_any_sampler(form, failed, server):
    rows = packing.write_img2dataset("data", 5, 6, form, failed)
    for more in {}, {"filters": [("similarity", ">", 0.15)]}, {"sampler": d.ShuffleSampler(drop_last=False)}:
        dm = module(f"{server.url}/data", d.ImageTextDataModule, extras=["key"], on_error="raise", **more)
        pairs = [pair for batch in dm.train_dataloader() for pair in zip(batch.extras["key"], batch.labels)]
        kept = [row for row in rows if "filters" not in more or row["similarity"] > 0.15]
        assert sorted(pairs) == sorted((row["key"], row["caption"]) for row in kept)


def test_whole_shards_are_held_out_and_stay_so_for_a_checkpoint():
    keys = packing.write_shards("data", COUNTS)
    dm = module("data", val_split=0.25)
    train, val = seen(dm), seen(dm, "val")
    held = {key[:3] for key, _ in val}
    assert sorted(train + val) == truth(keys) and len(held) == 2 and held.isdisjoint(key[:3] for key, _ in train)
    assert sorted(row for fold in range(3) for row in seen(module("data", folds=3, fold=fold), "val")) == truth(keys)
    (trainer := cases.trainer(max_steps=1, limit_val_batches=0)).fit(cases.Recorder(), dm)
    trainer.save_checkpoint("saved.ckpt")
    with pytest.raises(d.DataError, match="trained with ShardSampler"):
        cases.trainer().validate(cases.Recorder(), module("data", val_split=0.25, sampler=None), "saved.ckpt")
    with pytest.raises(d.DataError, match="was trained on at least"):
        cases.trainer().validate(cases.Recorder(), module("data", val_split=0.5), "saved.ckpt")
    for shard in range(8, 14):
        packing.write_shard(f"data/{shard:03}", packing.records(shard, 2))
    assert seen(d.ClassificationDataModule.load_from_checkpoint("saved.ckpt", num_workers=0), "val") == val
    with pytest.raises(d.SettingError, match="whole shards, but `group_by`"):
        module("data", val_split=0.25, group_by=r"\d{4}").paths("val")


def test_a_chain_mixes_shards_with_a_folder(images):
    for shard in range(3):
        members = {f"{name}/{shard}{at}.jpg": packing.jpeg(at) for at, name in enumerate(kit.CLASSES)}
        packing.write_tar(f"data/{shard}.tar", {f"top{shard}/{name}": data for name, data in members.items()})
    samplers = {"shards": d.ShardSampler(lanes=2), "folder": d.WeightedSampler()}
    dm = module({"train": {"shards": "data", "folder": images / "train"}}, sampler=d.ChainSampler(samplers))
    batches, paths = list(dm.train_dataloader()), dm.paths("train")
    assert sorted(i for b in batches if b.source == "shards" for i in b.indices.tolist()) == list(range(12))
    assert sum(len(batch.indices) for batch in batches if batch.source == "folder") == 24
    for batch in batches:
        assert [dm.classes[at] for at in batch.labels] == [paths[i].split("/")[-2] for i in batch.indices]


def test_what_cannot_follow_shards_is_refused(server, monkeypatch):
    packing.write_shards("data", [2] * 20)
    monkeypatch.setattr(places, "MOST_INDEXED_BYTES", 10_000)
    for data in "data", "data/*.tar", "data/{000..019}.tar", [f"data/{shard:03}.tar" for shard in range(20)]:
        server.requests.clear()
        with pytest.raises(d.SettingError, match=r"20 shards.*sampler=ShardSampler\(\)"):
            module(
                [f"{server.url}/{p}" for p in data] if isinstance(data, list) else f"{server.url}/{data}", sampler=None
            ).paths("train")
        assert len(server.requests) < 8
    monkeypatch.setattr(sharded, "MOST_ROWS", 30)
    dm = module("data")
    for ask in lambda: dm.samples("train"), lambda: dm.class_counts, lambda: dm.predict(torch.nn.Flatten()):
        with pytest.raises(d.SettingError, match="shards hold 40, past the limit of 30"):
            ask()
    packing.write_tar("data/019.tar", {"cat/1.jpg": packing.jpeg(0), "dog/2.jpg": packing.jpeg(0)})
    with pytest.raises(d.DataError, match=r"000\.tar and .*019\.tar stand for 20 shards, but are laid out differently"):
        module("data").paths("train")


def test_a_position_holds_for_moved_shards_and_not_for_others():
    keys = packing.write_shards("data", COUNTS, kinds=("jpg", "json"))
    loader = module("data").train_dataloader()
    next(batches := iter(loader))
    state, rest = loader.state_dict(), kit.epoch(batches)
    shutil.copytree("data", "moved")
    (resumed := module("moved").train_dataloader()).load_state_dict(state)
    assert kit.epoch(resumed) == rest
    packing.write_shard("moved/003", packing.records(3, 6), kinds=("jpg", "json"))
    for other in module("moved"), module("data", exclude=["003.tar"]), module("data", filters=[("score", ">", 0.05)]):
        with pytest.raises(d.DataError, match="Cannot resume exactly"):
            other.train_dataloader().load_state_dict(state)
    dm = module("data", exclude=["003.tar"], on_changed_data="restart")
    with warnings.catch_warnings(action="ignore"):
        dm.train_dataloader().load_state_dict(state)
    assert sorted(seen(dm)) == truth(key for key in keys if key[:3] != "003")


def test_copied_counts_serve_another_node_and_statistics_read_eight_shards(server):
    packing.write_shards("data", [2] * 12)
    module(data := f"{server.url}/data").summary()
    shutil.copytree("cache/indexes", "other/indexes")
    server.requests.clear()
    dm = module(data, cache_dir="other")
    assert len(dm.paths("train")) == 24 and not downloads(server)
    dm.mean_std()
    assert len(downloads(server)) == 8


def test_what_draws_from_all_rows_is_refused(videos):
    for shard in range(3):
        members = {f"images/{shard}.jpg": packing.jpeg(0), f"labels/{shard}.txt": b"0 .5 .5 .2 .2"}
        packing.write_tar(f"data/{shard}.tar", members)
    clips = packing.as_shards(videos / "train")
    for dm in [
        module("data", d.DetectionDataModule, mosaic=0.5),
        module("data", d.DetectionDataModule, tiles=d.Tiles(8)),
        module(clips, d.VideoDataModule, windows=d.Windows(seconds=0.2)),
    ]:
        with pytest.raises(d.SettingError, match="ShardSampler"):
            dm.train_dataloader()
