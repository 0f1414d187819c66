"""Padding reaches no torchmetrics metric."""

import json
from pathlib import Path

import pandas
import pytest
import torch
import torchmetrics as tm
from torchmetrics import classification as c

import cases
import datamodules as d
import kit

pytestmark = pytest.mark.filterwarnings("ignore:A device had no sample")


def kinds(media, **options):
    """For each kind of target: its data, a metric, and what to give that for a batch."""
    paths = sorted(map(str, media.glob("images/val/*/*")))[:5]
    options |= {"image_size": 8, "num_workers": 0}

    def listed(labels):
        return d.ClassificationDataModule({"val": pandas.DataFrame({"path": paths, "label": labels})}, **options)

    masks = d.SegmentationDataModule({"val": media / "images/val"}, masks=media / "masks/val", **options)
    tops = tm.MetricCollection({str(k): c.MulticlassAccuracy(3, top_k=k, average="micro") for k in (1, 2)})
    return {
        "values": (listed([1.5, 2.5, 3.5, 9.5, 0.5]), tm.MeanAbsoluteError(), lambda x, y: (x[:, 0, 4, 4], y.double())),
        "classes": (listed([*"abcab"]), tops, lambda x, y: (x[:, :, 4, 4], y)),
        "labels": (
            listed(["a|b", "c", "a", "b|c", "b"]),
            c.MultilabelAUROC(3),
            lambda x, y: (x[:, :, 4, 4].sigmoid(), y.long()),
        ),
        "masks": (masks, c.MulticlassJaccardIndex(4, ignore_index=255), lambda x, y: (x.argmax(1), y)),
    }


def plain(result):
    return [float(each) for each in (result.values() if isinstance(result, dict) else [result])]


class Scoring(cases.pl.LightningModule):
    def __init__(self, metric, pair):
        super().__init__()
        self.metric, self.pair = metric, pair

    def validation_step(self, batch, index):
        self.metric(*self.pair(*batch))

    def on_validation_epoch_end(self):
        self.result = plain(self.metric.compute())


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_every_kind_of_target_scores_as_without_padding_on_two_ranks(media):
    expected = {name: plain(m(*pair(*next(iter(dm.val_dataloader()))))) for name, (dm, m, pair) in kinds(media).items()}

    def rank(at):
        torch.distributed.init_process_group("gloo", f"file://{Path('ranks').absolute()}", rank=at, world_size=2)
        found = []
        for options in (
            {"batch_size": 1},
            {"batch_size": 4, "pad_label": -100},
            {"batch_size": 1, "collate": torch.utils.data.default_collate},
        ):
            found.append({})
            for name, (dm, metric, pair) in kinds(media, **options).items():
                cases.trainer().validate(model := Scoring(metric, pair), kit.as_rank(dm, at, 2), verbose=False)
                found[-1][name] = model.result
        Path(f"{at}.json").write_text(json.dumps(found))

    for process in [kit.forked(lambda at=at: rank(at)) for at in range(2)]:
        process.join(120)
    for found in json.loads(Path("0.json").read_text()) + json.loads(Path("1.json").read_text()):
        assert found == {name: pytest.approx(each) for name, each in expected.items()}


def test_a_plain_loop_is_covered_too_and_a_logged_mean_is_refused(media):
    dm, mae, _ = kinds(media, batch_size=4, pad_label=-100)["values"]
    for _, y in dm.val_dataloader():
        mae.update(torch.zeros(4), y)
    assert mae.compute() == 3.5

    class Logging(cases.pl.LightningModule):
        def validation_step(self, batch, index):
            self.log("mean", batch.targets.mean())

    with pytest.raises(d.SettingError, match="counts padding rows"):
        cases.trainer().validate(Logging(), dm, verbose=False)
    mae.reset()
    assert mae(torch.zeros(4), torch.arange(4)) == 1.5  # the failed step is forgotten


def test_collated_streams_that_lightning_reads_ahead():
    class Ones(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((kit.picture(number), 1) for number in range(6))

    options = {"batch_size": 4, "pad_label": -100, "collate": torch.utils.data.default_collate, "num_workers": 0}
    dm = d.ClassificationDataModule({"val": Ones()}, classes=["a", "b"], image_size=8, **options)
    cases.trainer().validate(model := Scoring(tm.SumMetric(), lambda x, y: (y,)), dm, verbose=False)
    assert model.result == [6]
