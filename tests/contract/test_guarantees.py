"""The first seven guarantees, for every task, sampler and cache."""

import gc
import os
import random
import shutil
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import packing
import pytest
import torch

import cases
import datamodules as d
import kit

# `make test` has every sampler on one task, and every task, cache and kind of data. The other pairs are long.
SHORT = {case for case in cases.CASES if case.startswith("classification") or "-default" in case}
pytestmark = pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[] if case in SHORT else pytest.mark.long) for case in cases.CASES]
)


def two_epochs(dm):
    loader = dm.train_dataloader()
    return kit.epoch(loader) + kit.epoch(loader)


def test_batches_are_model_ready_and_a_trainer_gets_them_and_resumes_in_either_order(case, media):
    dm, model = cases.build(case, media), cases.Recorder()
    batch = next(iter(dm.train_dataloader()))
    x, y = batch
    assert x is batch[0] is batch.inputs and y is batch.targets
    for view in x if "+views" in case else [x]:
        assert view.dtype == torch.float32 and view.ndim == (5 if case.startswith("video") else 4)
        assert view.shape[1] == dm.num_channels == (5 if "+bands" in case else 3) and view.min() < 0 < view.max()
    if case.startswith("segmentation"):
        assert y.dtype == torch.int64 and y.shape == x[:, 0].shape and set(y.unique().tolist()) <= {0, 1, 2, 3, 255}
    elif case.startswith("detection"):
        boxes, labels, masks = (torch.cat([each[key] for each in y]) for key in ("boxes", "labels", "masks"))
        assert len(y) == len(x) and masks.shape == (len(boxes), *x.shape[2:]) and set(labels.tolist()) <= {0, 1, 2, 3}
        assert (boxes[:, :2] < boxes[:, 2:]).all() and 0 <= boxes.min() < boxes.max() <= x.shape[3]
    elif case.startswith("image_text"):
        files = [Path(dm.paths("train")[at]).with_suffix(".txt") for at in batch.indices]
        assert all(
            text in packing.read(file).decode().splitlines() for text, file in zip(batch.labels, files, strict=True)
        )
        assert y.equal(kit.tokens(batch.labels))
    else:
        assert [dm.classes[at] for at in batch.labels] == [dm.paths("train")[i].split("/")[-2] for i in batch.indices]
    loop, expected = {"max_epochs": 2, "limit_val_batches": 0}, two_epochs(cases.build(case, media))
    cases.trainer(callbacks=cases.SaveAt(len(expected) - 1), **loop).fit(model, dm)
    assert model.trained == expected

    os.environ["PL_GLOBAL_SEED"] = "1"  # so a position from before the checkpoint was read gives other batches
    for order, strategy in cases.ORDERS.items():
        resumed = cases.Recorder(estimate=True)
        cases.trainer(strategy=strategy(), **loop).fit(resumed, cases.build(case, media), ckpt_path="saved.ckpt")
        assert resumed.trained == expected[-1:], order


def test_batches_are_the_same_on_any_hardware(case, media):
    alone = kit.epoch(cases.build(case, media).train_dataloader())
    assert kit.epoch(cases.build(case, media, num_workers=2).train_dataloader()) == alone

    def parts(devices, nodes):
        ranks = (kit.as_rank(cases.build(case, media), rank, devices, nodes) for rank in range(devices))
        return [kit.epoch(dm.train_dataloader()) for dm in ranks]

    def joined(parts):
        return [[row for part in step for row in part] for step in zip(*parts, strict=True)]

    if "node_local" in case:  # it does nothing on one node, and the number of nodes changes its batches
        nodes = parts(2, 2)
        assert [{index % 2 for step in node for index, _ in step} for node in nodes] == [{0}, {1}]
        assert joined(parts(4, 2)) == joined(nodes) != alone
    elif "full_batch" in case:
        assert parts(2, 2) + parts(3, 1) == [alone] * 5
    else:
        assert joined(parts(2, 2)) == joined(parts(3, 1)) == alone


def test_resume_is_exact_and_length_is_honest(case, media):
    loader, seen, states = cases.build(case, media).train_dataloader(), [], []
    length = len(loader)
    for epoch in range(3):
        for batch in loader:
            seen.append(kit.rows(batch))
            states.append(loader.state_dict())
        assert len(seen) == (epoch + 1) * length == (epoch + 1) * len(loader)
    assert seen[:length] != seen[length : 2 * length]
    for done in (1, length, length + 1):
        dm, opened = cases.build(case, media), []
        resumed = dm.train_dataloader()
        resumed.load_state_dict(states[done - 1])
        assert kit.epoch(resumed) == seen[done : (done // length + 1) * length]
    dm.add_transform(lambda pixels: opened.append(1) or pixels, position="cropped")
    resumed.load_state_dict(states[-2])
    assert len(list(resumed)) == 1 and len(opened) == len(seen[-1]) * (10 if "+views" in case else 1)


@pytest.mark.filterwarnings("ignore:A device had no sample")
def test_evaluation_sees_each_sample_once(case, media):
    alone = sorted(row for step in kit.epoch(cases.build(case, media).val_dataloader()) for row in step)
    count = len(cases.build(case, media).paths("val")) if "+windows" in case or "+tiles" in case else 11
    assert Counter(index for index, _ in alone) == dict.fromkeys(range(count), 2 if case.startswith("video") else 1)
    for devices in (3, 13 if "+tiles" in case else count + 2):
        loaders = [kit.as_rank(cases.build(case, media), rank, devices).val_dataloader() for rank in range(devices)]
        parts = [list(loader) for loader in loaders]
        assert len({*map(len, parts), *map(len, loaders)}) == 1
        if "full_batch" in case:
            assert all(sorted(row for step in kit.epoch(part) for row in step) == alone for part in parts)
            continue
        batches = [batch for part in parts for batch in part]
        assert sorted(row for batch in batches for row in kit.rows(batch)) == alone
        assert all(batch.valid.all() for batch in batches) == (devices == 3)
        if case.startswith("detection"):
            assert not any(len(y["boxes"]) for batch in batches for y, v in zip(batch.targets, batch.valid) if not v)
            continue
        ignored = 255 if case.startswith("segmentation") else -100
        ignored, part = (0, "targets") if case.startswith("image_text") else (ignored, "labels")
        assert all((getattr(batch, part)[~batch.valid] == ignored).all() and len(batch.labels) for batch in batches)


def test_bad_media_is_named_and_replaced(case, media, tmp_path):
    kind = cases.folder(case)
    shutil.copytree(media / kind, tmp_path / kind)
    shutil.copytree(media / "masks", tmp_path / "masks")
    clean = cases.build(case, tmp_path)
    planned = list(clean.train_dataloader())
    row = next(int(index) for batch in planned for index in batch.indices if index < 29)
    bad = clean.paths("train")[row]
    dm, rows = cases.build(case, tmp_path), torch.tensor([path == bad for path in clean.paths("train")])
    if "+windows" in case:  # a video that has no length would be one window, in another plan
        dm.paths("val")
    packing.cut_short(bad, 0.8 if "detection" in case or "+tiles" in case else 0.5)  # its header stays
    with pytest.warns(d.DataWarning, match=f"Cannot read {bad}: .*[Tt]runcated"):
        batches = list(dm.train_dataloader())
    assert list(dm.failures) == [bad]
    for batch, plan in zip(batches, planned, strict=True):
        assert torch.equal(batch.indices != plan.indices, rows[plan.indices])
        stand_in_differs = case.startswith(("segmentation", "image_text")) and rows[plan.indices].any()
        assert case.startswith("detection") or np.array_equal(batch.labels, plan.labels) or stand_in_differs
    with pytest.raises(d.DataModulesError, match=bad):
        list(cases.build(case, tmp_path, on_error="raise").train_dataloader())

    packing.cut_short(dm.paths("val")[4], 0)
    dm = cases.build(case, tmp_path) if "-shard" in case else dm  # a shard that changes under a job is an error
    with warnings.catch_warnings(action="ignore"):
        assert {index for step in kit.epoch(dm.val_dataloader()) for index, _ in step} == {
            at for at, path in enumerate(dm.paths("val")) if path != dm.paths("val")[4]
        }
        assert dm.paths("val")[4] in dm.failures


def test_there_are_no_side_effects(case, media):
    def state():
        files = {path: path.stat().st_mtime_ns for path in media.rglob("*")}
        shared = Path("/proc/self/maps").read_text().count("/dev/shm/torch")
        generators = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
        return files, shared, generators, kit.workers()

    def look():
        for workers in (0, 1):
            dm = cases.build(case, media, num_workers=workers)
            next(iter(dm.train_dataloader()))

    gc.collect()
    before = state()
    look()
    gc.collect()
    assert state() == before
