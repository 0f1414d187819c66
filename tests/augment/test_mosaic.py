"""Outputs with several sources: what follows them, and where their partners come from."""

import os
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch

import cases
import datamodules as d
import kit
from datamodules.samplers.feeds import TrainingFeed
from datamodules.world import World

PAINT = np.array([(250, 10, 10), (10, 250, 10), (10, 10, 250), (250, 250, 10)], np.uint8)


def painted(count=12, suffix="png"):
    for number in range(count):
        mask = kit.regions(number, 50 + number, 70 - number)
        kit.save(f"data/images/{number}.{suffix}", PAINT[mask], quality=98, subsampling=0)
        kit.save(f"data/masks/{number}.png", mask)


def segmentation(augment, **options):
    usual = {"batch_size": 4, "image_size": (48, 64), "num_workers": 0, "normalize": False}
    return d.SegmentationDataModule({"train": "data/images"}, masks="data/masks", augment=augment, **usual | options)


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("options", [{}, {"rotate": 40, "quarter_turns": True}, {"crop": "jittered", "vflip": 0.5}])
def test_a_mask_follows_a_mosaic(options, suffix):
    painted(suffix=suffix)
    for batch in segmentation(d.Augment(mosaic=1, interpolation="bilinear", **options)).train_dataloader():
        distances = (batch.inputs.permute(0, 2, 3, 1)[..., None, :].int() - torch.tensor(PAINT)).abs().sum(-1)
        clear = distances.amin(-1) < 40
        assert (distances.argmin(-1) == batch.targets)[clear].float().mean() > 0.998
        assert clear[batch.targets != 255].float().mean() > 0.7


class Spot(d.Field):
    """The centre of the image's white spot, and the image's row."""

    def load(self, sample):
        return np.array(sample.cell(self.column).split(), float), sample.row

    def follow(self, value, view):
        moved, visible = view.points(value[0])
        return [(*moved[0], value[1], visible[0])]

    def stack(self, values):
        return values


class Spots(Spot):
    def combine(self, values):
        return [spot for each in values for spot in each]


def spotted(field=Spots, mosaic=1.0, **options):
    class Task(d.DataModule):
        def make_fields(self):
            return {"inputs": super().make_fields()["inputs"], "targets": field("spot")}

    lines = ["file,spot"]
    for number in range(20):
        pixels, (x, y) = np.zeros((40, 40, 3), np.uint8), (8 + number, 30 - number)
        pixels[y - 5 : y + 5, x - 5 : x + 5] = 255
        lines.append(f"{kit.save(f'spots/{number}.jpg', pixels)},{x} {y}")
    Path("spots.csv").write_text("\n".join(lines))
    augment = d.Augment(crop="jittered", rescale=(0.6, 1), mosaic=mosaic, rotate=20)
    usual = {"batch_size": 4, "image_size": 48, "num_workers": 0, "normalize": False, "augment": augment}
    return Task("spots.csv", **usual | options)


def test_a_field_of_ones_own_follows_a_mosaic_and_steps_see_the_whole():
    dm, sizes, seen = spotted(mosaic=0.7), Counter(), 0
    dm.add_transform(lambda image: sizes.update([image.size]) or image, position="cropped")
    next(iter(loader := dm.train_dataloader()))  # which tries the step on pictures of dots
    batches = list(loader)
    for batch in batches:
        for image, spots, index in zip(*batch, batch.indices):
            assert spots[0][2] == index
            near = torch.max_pool2d(image.float(), 3, 1, 1)  # a spot may lie on a seam
            assert all(near[0, int(y), int(x)] > 150 for x, y, _, visible in spots if visible)
            seen += sum(visible for *_, visible in spots)
    assert seen > 15 and {len(spots) for batch in batches for spots in batch.targets} == {1, 4}
    assert sizes.keys() <= {(48, 48), (64, 64)}
    plain = spotted(mosaic=0.7).train_dataloader()
    assert torch.equal(kit.inputs(batches), [kit.inputs(plain) for _ in range(2)][1])


def test_a_bad_partner_is_named_and_replaced_and_its_sample_is_kept():
    dm = spotted()
    planned, bad = list(dm.train_dataloader()), dm.paths("train")[3]
    assert any(spot[2] == 3 for batch in planned for spots in batch.targets for spot in spots[1:])
    dm = spotted()
    os.truncate(bad, 300)
    with pytest.warns(d.DataWarning, match="3.jpg"):
        batches = list(dm.train_dataloader())
    assert list(dm.failures) == [bad]
    for batch, plan in zip(batches, planned, strict=True):
        rows, wanted = (np.array([[spot[2] for spot in spots] for spots in each.targets]) for each in (batch, plan))
        assert np.array_equal(rows != wanted, wanted == 3)


@pytest.mark.parametrize("name", [name for name in cases.SAMPLERS if name not in ("variable_sequence", "full_batch")])
def test_partners_are_rows_that_the_plan_draws_and_do_not_depend_on_the_devices(name):
    sampler, nodes = cases.SAMPLERS[name] or d.ShuffleSampler(), 2 if name == "node_local" else 1

    def works(rank, devices):
        node, sources = rank * nodes // devices, {"a": range(30), "b": range(30, 48)}
        job = kit.job(np.arange(48) % 4, 8, sources=sources, devices=devices, nodes=nodes, node=node)
        feed = TrainingFeed(sampler, job, World(rank, devices, nodes), partners=3)
        made = list(feed.works(1, 0))
        for work in made:
            assert set(np.ravel(work.partners)) <= set(feed.substitutes) & set(sources.get(work.source, range(48)))
        return made

    joined = [[row for work in step for row in work.partners] for step in zip(works(0, 2), works(1, 2))]
    parts = [works(rank, 4) for rank in range(4)] if nodes > 1 else [works(0, 1)]
    assert joined == [[row for work in step for row in work.partners] for step in zip(*parts)]
    assert len({row for step in joined for rows in step for row in rows}) >= 16


def test_partners_follow_the_samplers_weights():
    sampler = d.WeightedSampler(class_weights=[0, 1, 9])
    works = TrainingFeed(sampler, kit.job(np.arange(300) % 3, 10, classes=list("abc")), World(), partners=3).works(0, 0)
    counts = np.bincount(np.ravel([work.partners for work in works]) % 3)
    assert counts[0] == 0 and 0.05 < counts[1] / counts.sum() < 0.16


def test_what_cannot_follow_a_mosaic_is_refused(images):
    with pytest.raises(d.SettingError, match="Spot follows the image but has no `combine`"):
        next(iter(spotted(Spot).train_dataloader()))
    with pytest.raises(d.SettingError, match="`mosaic` is for images with targets that follow"):
        next(iter(d.ClassificationDataModule(images, batch_size=4, augment=d.Augment(mosaic=1)).train_dataloader()))
