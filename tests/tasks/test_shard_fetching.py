"""What a DataModule under ShardSampler downloads and keeps, and what becomes of a job that meets a fault."""

import contextlib
import json
import os
import resource
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import packing
import pytest

import cases
import datamodules as d
import kit
import serving
from datamodules.cache import shards
from datamodules.cli.main import main
from datamodules.errors import StorageError
from datamodules.storage import stores

SHARDS, KEPT = 16, 16
NAMES = [f"{shard:05}" for shard in range(SHARDS)]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    for form in "tar", "parquet":
        packing.write_img2dataset(root / "bucket" / form, SHARDS, 20, form)
    with contextlib.closing(serving.Server()) as running:
        yield running, root


@pytest.fixture
def server(served, monkeypatch):
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", NO_PROXY="127.0.0.1")
    monkeypatch.setattr(stores, "RETRY_WAITS", (0.001,) * 3)
    served[0].reset()
    served[0].root, served[0].ranges = served[1], True
    return served[0]


def module(server, form="tar", at="web", room=None, **settings):
    """`room` is in shards."""
    size = max(path.stat().st_size for path in server.root.glob(f"bucket/{form}/*.{form}"))
    place = {"web": f"{server.url}/bucket", "s3": "s3://bucket", "disk": server.root / "bucket"}[at]
    usual = {"sampler": d.ShardSampler(lanes=2, window=1), "global_batch_size": 8, "image_size": 8, "num_workers": 0}
    usual |= {"cache_dir": "cache", "cache_gb": room and room * size * (1 + (form == "parquet")) / 1e9}
    usual |= {"storage_options": server.s3 if at == "s3" else None, "tokenizer": kit.tokens, "on_error": "raise"}
    return d.ImageTextDataModule(**{"data": f"{place}/{form}"} | usual | settings)


def downloads(server, form="tar"):
    whole = (Path(path) for method, path, span in server.requests if method == "GET" and not span)
    return Counter(path.stem for path in whole if path.suffix == f".{form}")


def forget(server):
    """As on a node that has the counts, and no shard."""
    for folder in Path().glob("*/*-shards-*"):
        shutil.rmtree(folder)
    server.requests.clear()


def stored_bytes():
    total = 0
    for path in Path("cache").glob("*-shards-*/*"):
        with contextlib.suppress(FileNotFoundError):
            total += path.stat().st_size * (path.suffix not in (".index", ".json", ".plan"))
    return total


def shards_in(batches):
    return {f"00{caption[6:9]}" for batch in batches for caption in batch.labels}


def joined(parts):
    return [[row for part in step for row in part] for step in zip(*parts, strict=True)]


@pytest.mark.parametrize(("form", "at", "workers"), [("tar", "web", 1), ("tar", "s3", 0), ("parquet", "web", 0)])
def test_the_ranks_of_a_node_fetch_each_shard_once_within_the_budget(server, form, at, workers):
    expected = kit.epoch(module(server, form, "disk").train_dataloader())
    ranks = [kit.as_rank(module(server, form, at, room=6, num_workers=workers), rank, 2) for rank in range(2)]
    loaders, steps = [dm.train_dataloader() for dm in ranks], []
    forget(server)
    for batches in zip(*loaders, strict=True):
        steps.append([row for batch in batches for row in kit.rows(batch)])
        assert 0 < stored_bytes() <= ranks[0].cache_gb * 1e9
    assert steps == expected and len(steps) == SHARDS * KEPT // 8
    assert downloads(server, form) == Counter(NAMES)
    assert not list(Path("cache").glob("*/*.plan"))


def test_nodes_fetch_only_their_own_shards_in_training_and_in_evaluation(server):
    data = dict.fromkeys(("train", "val"), f"{server.url}/bucket/tar")
    for split in data:
        fetched = []
        for node in range(2):
            loader = getattr(kit.as_rank(module(server, data=data), node, 2, 2), f"{split}_dataloader")()
            forget(server)
            assert shards_in(loader) == downloads(server).keys()
            fetched.append(downloads(server))
        assert fetched[0] + fetched[1] == Counter(NAMES)


def test_shards_arrive_ahead_of_need_and_a_resume_fetches_only_those_that_are_left(server):
    loader, states = module(server, at="disk").train_dataloader(), []
    batches = [batch for batch in loader if not states.append(loader.state_dict())]
    loader = module(server).train_dataloader()
    loader.load_state_dict(states[15])
    forget(server)
    first = next(rest := iter(loader))
    for thread in threading.enumerate():
        thread.name == "datamodules-fetch" and thread.join()
    assert shards_in(batches[16:21]) <= downloads(server).keys() <= shards_in(batches[16:28])
    assert kit.epoch([first, *rest]) == kit.epoch(batches[16:])
    assert downloads(server) == Counter(shards_in(batches[16:])) and len(downloads(server)) == SHARDS // 2


def test_clearing_the_cache_spares_the_shards_of_a_running_pass(server, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["datamodules", "cache", "clear", "datamodule.cache_dir=cache"])
    next(batches := iter(module(server).train_dataloader()))
    main()
    assert stored_bytes()
    batches.close()
    main()
    assert not list(Path("cache").glob("*shards*"))


def test_a_slow_disk_is_copied_from_within_the_budget(server, monkeypatch):
    expected = kit.epoch(module(server, at="disk").train_dataloader())
    assert not stored_bytes()
    monkeypatch.setattr(shards, "slowness", lambda path: 2 * ("bucket" in str(path)))
    dm = module(server, at="disk", room=5)
    assert kit.epoch(dm.train_dataloader()) == expected and 0.5e9 < stored_bytes() / dm.cache_gb <= 1e9


def test_a_budget_that_cannot_hold_the_open_shards_is_refused_before_any_is_fetched(server):
    loader = module(server, room=3).train_dataloader()
    forget(server)
    with pytest.raises(d.SettingError, match=r"reads at one time take up to .*cache_gb=.*lower `lanes` or `window`"):
        next(iter(loader))
    assert not downloads(server)


def test_a_worker_waits_for_room_for_as_long_as_training_pauses(server, monkeypatch):
    monkeypatch.setattr(shards, "ROOM_SECONDS", 0.3)
    monkeypatch.setattr(shards, "HEAD_START_SECONDS", 0.2)
    sampler = d.ShardSampler(lanes=1, window=1)
    batches = iter(module(server, room=2.9, sampler=sampler, num_workers=1, prefetch=6).train_dataloader())
    next(batches)
    time.sleep(1)
    assert len([next(batches) for _ in range(8)]) == 8


@pytest.mark.parametrize("form", ["tar", "parquet"])
def test_shards_that_must_be_downloaded_to_be_counted_stay_within_the_budget(server, form):
    shutil.copytree(server.root / "bucket" / form, f"bucket/{form}", ignore=lambda _, names: _sidecars(names, form))
    server.root, server.ranges = Path.cwd(), False
    dm = module(server, form, room=4.5)
    assert len(dm.paths("train")) == SHARDS * KEPT and stored_bytes() <= dm.cache_gb * 1e9
    assert downloads(server, form) - Counter([NAMES[0], NAMES[-1]]) <= Counter(NAMES)


def _sidecars(names, form):
    return [name for name in names if not name.endswith(form)]


def test_broken_transfers_change_no_batch(server):
    expected = kit.epoch(module(server, at="disk").train_dataloader())
    loader = module(server).train_dataloader()
    forget(server)
    server.fail(503, where="GET /bucket/tar/0000")
    assert kit.epoch(loader) == expected
    forget(server)
    server.ranges = False
    server.fail("cut", where="GET")
    loader.set_epoch(0)
    assert kit.epoch(loader) == expected


def test_a_full_disk_stops_the_job_and_the_next_one_is_right(server):
    expected = kit.epoch(module(server, at="disk").train_dataloader())

    def job():
        shards.HEAD_START_SECONDS = 0
        loader = module(server).train_dataloader()
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
        with pytest.raises(StorageError, match="Cannot keep shards in"):
            list(loader)

    (process := kit.forked(job)).join(100)
    assert process.exitcode == 0 and kit.epoch(module(server).train_dataloader()) == expected


def test_weights_mix_filtered_sources_of_shards(server):
    packing.write_img2dataset("small", 3, 10)
    data = {"train": {"large": f"{server.url}/bucket/tar", "small": "small"}}
    sampler = d.ChainSampler({"large": d.ShardSampler(lanes=2, window=1)}, weights={"large": 2, "small": 1})
    loader = module(server, data=data, sampler=sampler, filters=[("similarity", ">", 0.45)]).train_dataloader()
    forget(server)
    seen = {"large": Counter(), "small": Counter()}
    for batch in loader:
        seen[batch.source].update(batch.labels)

    def kept(shards, count):
        return [f"photo {shard:03}{at:03}" for shard in range(shards) for at in range(count) if at % 10 in (5, 6, 7, 9)]

    assert len(loader) == 24 and seen["large"] == Counter(kept(SHARDS, 20))
    assert sorted(seen["small"]) == kept(3, 10) and set(seen["small"].values()) == {5, 6}
    assert downloads(server) == Counter(NAMES)


def test_a_fit_on_two_nodes_is_killed_and_goes_on_exactly_on_one(server):
    port, whole = kit.free_port(), cases.Recorder()
    cases.trainer(max_epochs=1).fit(whole, module(server, at="disk"))

    def node(number):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), NODE_RANK=str(number), LOCAL_RANK="0")
        trainer = cases.trainer(max_epochs=1, devices=1, num_nodes=2, strategy="ddp", callbacks=cases.SaveAt(18))
        trainer.fit(cases.Recorder(kill_at=21, journal="node"), module(server, room=4.5, cache_dir=f"cache{number}"))

    nodes = [kit.forked(lambda number=number: node(number)) for number in range(2)]
    for each in nodes:
        each.join(200)
        each.kill()
    assert -signal.SIGKILL in [each.exitcode for each in nodes]
    journals = [list(map(json.loads, Path(f"node{number}").read_text().splitlines())) for number in range(2)]
    assert joined(journals) == json.loads(json.dumps(whole.trained[:21]))

    server.requests.clear()
    resumed, dm = cases.Recorder(), module(server, room=6, cache_dir="cache0")  # with all that the killed node left
    cases.trainer(max_epochs=1).fit(resumed, dm, ckpt_path="saved.ckpt")
    assert resumed.trained == whole.trained[18:] and resumed.weight.item() == pytest.approx(whole.weight.item())
    left = {f"{index // KEPT:05}" for step in resumed.trained for index, _ in step}
    assert downloads(server) <= Counter(left) and not list(Path("cache0").glob("*/*.plan"))
