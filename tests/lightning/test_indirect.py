"""Our loaders when they reach a Trainer through something else."""

import pytest
import pytorch_lightning as pl
from pytorch_lightning.utilities import CombinedLoader

import cases
import datamodules as d
import kit
from cases import Recorder, trainer

CASE = "classification-default"


class Wrapper:
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        yield from self.loader

    def __len__(self):
        return len(self.loader)


class Outer(pl.LightningDataModule):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def train_dataloader(self):
        return self.inner.train_dataloader()


def wrapping(dm):
    class Wrapping(type(dm)):
        def train_dataloader(self):
            return Wrapper(super().train_dataloader())

    dm.__class__ = Wrapping
    return dm


ROUTES = {
    "loader": lambda dm: dm.train_dataloader(),
    "wrapped_loader": lambda dm: Wrapper(dm.train_dataloader()),
    "wrapping_subclass": wrapping,
    "outer_datamodule": Outer,
}


@pytest.mark.filterwarnings("ignore:You're resuming from a checkpoint that ended before")
@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize("route", ROUTES.values(), ids=ROUTES)
def test_every_route_trains_and_resumes_exactly(media, route, estimate):
    def fit(*callbacks, path=None):
        model = Recorder(estimate=estimate)
        trainer(max_epochs=3, callbacks=list(callbacks)).fit(model, route(cases.build(CASE, media)), ckpt_path=path)
        return model.trained

    saver, loader = cases.SaveEverywhere(), cases.build(CASE, media).train_dataloader()
    whole = fit(saver)
    assert whole == kit.epoch(loader) + kit.epoch(loader) + kit.epoch(loader)
    for path, done in saver.saved.items():
        assert fit(path=path) == whole[done:], path


class Paired(Recorder):
    def training_step(self, batch, index):
        loss = super().training_step(batch["short"], index)
        self.trained[-1] = self.trained[-1], kit.rows(batch["long"])
        return loss


@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize("workers", [0, 1])
def test_each_cycle_of_a_shorter_loader_is_fresh_and_resumes(images, workers, estimate):
    def fit(*callbacks, path=None):
        long, short = (
            d.ClassificationDataModule(images / split, batch_size=size, image_size=8, num_workers=workers)
            for split, size in (("train", 4), ("val", 5))
        )
        loaders = CombinedLoader({"long": long.train_dataloader(), "short": short.train_dataloader()}, "max_size_cycle")
        model = Paired(estimate=estimate)
        trainer(max_epochs=2, callbacks=list(callbacks)).fit(model, loaders, ckpt_path=path)
        return model.trained

    saver = cases.SaveEverywhere()
    whole = fit(saver)
    short = [step for step, _ in whole]
    assert len(whole) == 14 and len({pixels for step in short for _, pixels in step}) == 14 * 5
    cycles = [[index for step in short[at : at + 2] for index, _ in step] for at in (0, 2, 4, 7, 9, 11)]
    assert all(len(set(cycle)) == 10 for cycle in cycles) and len(set(map(tuple, cycles))) == 6
    for path, done in list(saver.saved.items())[:: 1 + 3 * workers]:
        assert fit(path=path) == whole[done:], path
