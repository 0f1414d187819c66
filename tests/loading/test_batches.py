"""A Batch in other libraries' hands, and fields that draw."""

import copy
import pickle
import random

import numpy as np
import pandas
import pytest
import torch
import torch.nn.functional as F
from torch.distributed.utils import _cast_forward_inputs, _recursive_to

import cases
import datamodules as d
import kit

SMALL = {"image_size": 8, "batch_size": 4, "num_workers": 0}


def test_update_bn_gets_the_inputs_and_all_others_the_batch(images):
    class Model(torch.nn.BatchNorm1d):
        def forward(self, x):
            return super().forward((x - x[0]).reshape(len(x), 3, -1))

    batches, ours, theirs = list(d.ClassificationDataModule(images, **SMALL).val_dataloader()), Model(3), Model(3)
    torch.optim.swa_utils.update_bn(iter(batches), ours)
    torch.optim.swa_utils.update_bn([batch.inputs for batch in batches], theirs)
    assert torch.equal(ours.running_mean, theirs.running_mean) and ours.running_mean.any()
    moved = _recursive_to((batches[0],), torch.device("cpu"), False)[0][0]  # as DDP does
    assert {type(each) for each in (moved, copy.copy(moved), pickle.loads(pickle.dumps(moved)))} == {d.Batch}


@pytest.mark.parametrize("labels", [[1987.5, 2003.25, 1.5, 7.5], ["a|b", "a", "b", "a|b"]])
def test_half_precision_casts_only_inputs_and_class_probabilities(images, labels):
    frame = pandas.DataFrame({"path": map(str, sorted(images.glob("train/ant/*"))[:4]), "label": labels, "at": 3601.5})
    dm, seen = d.ClassificationDataModule({"val": frame}, extras=["at"], **SMALL), []
    (exact,) = dm.val_dataloader()

    class Model(cases.pl.LightningModule):
        def validation_step(self, batch, index):
            seen.append(batch)

    cases.trainer(precision="bf16-true").validate(Model(), dm, verbose=False)
    for batch in (*seen, *_cast_forward_inputs(torch.bfloat16, exact)[0]):  # the second as FSDP does
        assert batch.inputs.dtype == torch.bfloat16 and batch.extras["at"].tolist() == [3601.5] * 4
        assert batch.labels.dtype == torch.float32 and batch.targets.tolist() == exact.targets.tolist()
        outputs = torch.zeros(batch.targets.shape, dtype=torch.bfloat16, requires_grad=True)
        (F.binary_cross_entropy if batch.labels.ndim == 2 else F.mse_loss)(
            outputs.sigmoid(), batch.targets.clone()
        ).backward()


class Drawing(d.Field):
    def __init__(self):
        super().__init__()
        self.own = np.random.default_rng()

    def load(self, sample):
        return [np.random.rand(), random.random(), self.own.random()]

    def follow(self, value, view):
        return [*value, float(torch.rand((), dtype=torch.float64))]

    def mix(self, value, other, mix):
        return [*value, np.random.rand()]

    def stack(self, values):
        return np.array([[*value, draw] for draw in [np.random.rand()] for value in values])

    def finish(self, joined):
        return F.pad(joined, (0, 1), value=random.random())


class Drawn(d.DataModule):
    def make_fields(self):
        return super().make_fields() | {"draws": Drawing()}


def test_a_users_field_draws_afresh_and_alike_on_any_workers_and_ranks(images):
    def draws(rank=0, ranks=1, workers=0):
        dm = Drawn(images, image_size=8, global_batch_size=6, num_workers=workers, mixup=d.Mixup())
        loader = kit.as_rank(dm, rank, ranks).train_dataloader()
        return torch.stack([batch.extras["draws"] for _ in range(2) for batch in loader])

    before, alone = np.random.get_state()[1].copy(), draws()
    assert np.array_equal(before, np.random.get_state()[1])
    assert [len(column.unique()) for column in alone.flatten(0, 1).T] == [48] * 5 + [8] * 2
    assert torch.equal(alone, draws(workers=2)) and torch.equal(alone, torch.cat([draws(0, 2), draws(1, 2)], 1))
