"""Numbers to regress, and further columns, from a table to a batch."""

import numpy as np
import pandas as pd
import pytest
import torch

import datamodules as d
import kit

VALUES = torch.tensor([0.5, 1.25, float("nan"), 7.0, -3.5, 2.0])


@pytest.fixture
def frame():
    paths = [str(kit.save(f"{at}.jpg")) for at in range(6)]
    columns = {
        "weight": [1, 2, 3, 4, 5, 0],
        "age": np.arange(6) + 0.5,
        "site": np.arange(6) * 10,
        "source": list("abcdef"),
    }
    return pd.DataFrame(
        {"path": paths, "label": VALUES.tolist(), "depth": (VALUES * 2).nan_to_num().tolist()} | columns
    )


def make(frame, **options):
    return d.ClassificationDataModule(
        {"train": frame, "val": frame}, image_size=8, batch_size=6, **{"num_workers": 0} | options
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_values_and_extras_arrive_with_their_rows(frame, workers):
    batch = next(iter(make(frame, extras=["age", "site", "source"], num_workers=workers).train_dataloader()))
    torch.testing.assert_close(batch.targets, VALUES[batch.indices], equal_nan=True)
    torch.testing.assert_close(batch.extras["age"], batch.indices.float() + 0.5)
    torch.testing.assert_close(batch.extras["site"], batch.indices * 10)
    assert batch.extras["source"] == ["abcdef"[at] for at in batch.indices] and batch.source is None
    both = next(iter(make(frame, columns={"label": ["depth", "label"]}).val_dataloader())).targets
    torch.testing.assert_close(both, torch.stack([VALUES.nan_to_num() * 2, VALUES], 1), equal_nan=True)


def test_mixup_blends_values_and_weights_but_not_ids(frame):
    dm = make(frame, extras=["weight", "site"], mixup=d.Mixup(mode="elem", prob=0.7))
    for batch in (batch for _ in range(4) for batch in dm.train_dataloader()):
        own, other, share = batch.indices, batch.indices[[1, 0, 3, 2, 5, 4]], batch.mix_weights
        weights = torch.tensor(frame.weight.to_numpy(), dtype=torch.float32)
        blended = torch.where(share == 1, VALUES[own], share * VALUES[own] + (1 - share) * VALUES[other])
        torch.testing.assert_close(batch.targets, blended, equal_nan=True)
        torch.testing.assert_close(batch.labels, VALUES[own], equal_nan=True)
        torch.testing.assert_close(batch.extras["weight"], share * weights[own] + (1 - share) * weights[other])
        assert torch.equal(batch.extras["site"], own * 10)


def test_padding_has_no_value_and_no_weight(frame):
    dm = kit.as_rank(make(frame, columns={"label": ["depth", "label"]}, extras=["weight", "source"]), 7, 8)
    with pytest.warns(d.DataWarning, match="padding"):
        (batch,) = dm.val_dataloader()
    assert batch.targets.shape == (1, 2) and batch.targets.isnan().all() and not batch.valid.any()
    assert batch.extras["weight"].tolist() == [0] and batch.extras["source"] == [None]


def test_a_datasets_further_items_are_extras():
    items = [(kit.picture(at), at % 2, at / 4, f"n{at}") for at in range(4)]
    dm = d.ClassificationDataModule({"val": items}, extras=["weight", "name"], num_workers=0)
    (batch,) = dm.val_dataloader()
    assert batch.labels.tolist() == [0, 1, 0, 1] and batch.extras["name"] == ["n0", "n1", "n2", "n3"]
    assert batch.extras["weight"].tolist() == [0, 0.25, 0.5, 0.75]


def test_a_videos_views_share_its_value(videos):
    paths = sorted(map(str, videos.glob("val/ant/*")))
    data = pd.DataFrame({"path": paths, "label": [0.5, 1.5, 2.5], "age": [3, 4, 5]})
    dm = d.VideoDataModule({"val": data}, extras=["age"], eval_clips=2, num_frames=2, image_size=8, num_workers=0)
    (batch,) = dm.val_dataloader()
    assert batch.targets.tolist() == [0.5, 0.5, 1.5, 1.5, 2.5, 2.5] and batch.extras["age"].tolist() == [
        3,
        3,
        4,
        4,
        5,
        5,
    ]


def shares(dm):
    plan = dm.planner.make_course().feed().plan
    return np.bincount(np.concatenate([plan.step(0, at).indices for at in range(2000)]), minlength=6) / 12_000


def test_the_weighted_sampler_takes_a_column_and_every_label(frame):
    def weighted(data, **options):
        return make(data, sampler=d.EpochSampler(d.WeightedSampler(**options), steps=2000))

    assert shares(weighted(frame, sample_weights="weight")) == pytest.approx(frame.weight / 15, abs=0.015)
    several = frame.assign(label=[["a"]] * 5 + [["a", "z"]])
    assert shares(weighted(several)) == pytest.approx([1 / 12] * 5 + [7 / 12], abs=0.015)
    assert shares(weighted(several, class_weights={"z": 9})) == pytest.approx([0.1] * 5 + [0.5], abs=0.015)
    for options, message in (
        ({}, "no classes"),
        ({"sample_weights": "source"}, "0.jpg has a"),
        ({"sample_weights": "w"}, "not a column"),
    ):
        with pytest.raises(d.DataModulesError, match=message):
            weighted(frame, **options).train_dataloader()


def test_previews_show_values_and_extras(frame):
    dm = make(frame, extras=["source"])
    assert dm.show_batch("val").axes[1].get_title() == "1.25\nsource: b"
    assert sum(bar.get_height() for bar in dm.plot_classes().axes[0].patches) == 10
