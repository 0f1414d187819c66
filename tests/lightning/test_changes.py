"""A DataModule is an ordinary object: its settings can be changed, and it can be copied, saved and tuned."""

import copy
import pickle
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.tuner import Tuner

import cases
import datamodules as d
import kit
from cases import Recorder, trainer

CASE = "classification-default"
CHANGES = {
    "image_size": lambda dm: setattr(dm, "image_size", 12),
    "augment": lambda dm: setattr(dm, "augment", d.Augment(hflip=1.0)),
    "inside_augment": lambda dm: setattr(dm.augment, "erase_prob", 1.0),
    "mixup": lambda dm: setattr(dm, "mixup", None),
    "inside_mixup": lambda dm: setattr(dm.mixup, "label_smoothing", 0.4),
    "sampler": lambda dm: setattr(dm, "sampler", d.WeightedSampler()),
    "normalize": lambda dm: setattr(dm, "normalize", False),
    "seed": lambda dm: setattr(dm, "seed", 9),
    "views": lambda dm: setattr(dm, "views", 2),
    "added_step": lambda dm: dm.add_transform(lambda image: image.rotate(90)),
}


class Flat(Recorder):
    def training_step(self, batch, index):
        self.trained.append(kit.rows(batch))
        return self.weight.sum()


def calling(hook, function, epoch):
    def call(self, trainer, *_):
        if trainer.current_epoch == epoch:
            function(trainer.datamodule)

    return type("Calling", (pl.Callback,), {hook: call})()


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_changed_setting_applies_whole_from_the_next_pass(media, change, workers):
    plain, changed = cases.build(CASE, media), cases.build(CASE, media)
    change(changed)
    (later := changed.train_dataloader()).set_epoch(1)
    expected = kit.epoch(plain.train_dataloader()) + kit.epoch(later)
    assert expected[3:] != kit.epoch(plain.train_dataloader())
    for hook, epoch in (("on_train_epoch_start", 1), ("on_train_batch_end", 0)):
        done, model = [], Flat()
        callback = calling(hook, lambda dm, done=done: done or done.append(change(dm)), epoch)
        trainer(max_epochs=2, callbacks=callback).fit(model, cases.build(CASE, media, num_workers=workers))
        assert model.trained == expected, hook
        assert model.evaluated[-4:] == kit.epoch(changed.val_dataloader()), hook


@pytest.mark.parametrize("workers", [0, 1])
def test_a_change_of_length_needs_the_trainer_to_count_again(images, workers):
    def fit(hook, epoch, **options):
        model, dm = Recorder(), d.ClassificationDataModule(images, batch_size=8, image_size=8, num_workers=workers)
        callback = calling(hook, lambda dm: setattr(dm, "batch_size", 4), epoch)
        trainer(max_epochs=2, callbacks=callback, **options).fit(model, dm)
        return model

    with pytest.raises(d.SettingError, match=r"7 batches long.*counts on 3.*reload_dataloaders_every_n_epochs=1"):
        fit("on_train_epoch_start", 1)
    model = fit("on_train_epoch_end", 0, reload_dataloaders_every_n_epochs=1)
    assert list(map(len, model.trained)) == [8] * 3 + [4] * 7
    assert list(map(len, model.evaluated)) == [8, 3, 4, 4, 3]


@pytest.mark.parametrize("workers", [0, 1])
def test_assigned_data_is_read(images, workers):
    dm = d.ClassificationDataModule(images / "train", batch_size=1, image_size=8, num_workers=workers)
    loader = dm.train_dataloader()
    assert len(list(loader)) == 29
    dm.data = images / "val"
    assert "11 images" in dm.summary()
    (other := d.ClassificationDataModule(images / "val", batch_size=1, image_size=8).train_dataloader()).set_epoch(1)
    assert kit.epoch(loader) == kit.epoch(other)


def test_a_wrong_value_is_refused_when_it_would_apply(media):
    dm = cases.build(CASE, media)
    loader = dm.train_dataloader()
    dm.augment.hflip = 7
    with pytest.raises(d.SettingError, match="hflip=7"):
        next(iter(loader))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda dm: pickle.loads(pickle.dumps(dm))])
def test_a_copy_made_during_a_fit_is_independent(media, duplicate):
    def meddle(dm):
        other = duplicate(dm)
        assert kit.epoch(other.val_dataloader()) == plain.evaluated[:4]
        other.augment.hflip, other.global_batch_size = 1.0, 2
        other.add_transform(lambda image: image.rotate(90))
        assert len(list(other.train_dataloader())) == 14 and other.trainer is None

    plain, model = Recorder(), Recorder()
    trainer(max_epochs=2).fit(plain, cases.build(CASE, media))
    dm = cases.build(CASE, media, num_workers=1)
    trainer(max_epochs=2, callbacks=calling("on_train_batch_end", meddle, 0)).fit(model, dm)
    assert model.trained == plain.trained


class Holder(Recorder):
    def __init__(self, dm, augment):
        super().__init__()
        self.save_hyperparameters()


def test_a_model_may_keep_it_among_its_hyperparameters(media):
    dm = cases.build(CASE, media, num_workers=1, storage_options={"secret": "hunter2"})
    logger = pl.loggers.CSVLogger("logs")
    trainer(max_epochs=1, logger=logger, callbacks=cases.SaveEverywhere()).fit(Holder(dm, dm.augment), dm)
    loaded = Holder.load_from_checkpoint("step-2.ckpt", weights_only=False).hparams.dm
    assert kit.epoch(loaded.val_dataloader()) == kit.epoch(dm.val_dataloader())
    written = [path for path in Path().rglob("*") if path.suffix in (".ckpt", ".yaml")]
    assert {path.suffix for path in written} == {".ckpt", ".yaml"} and dm.storage_options
    assert not any(b"hunter2" in path.read_bytes() for path in written)


@pytest.mark.parametrize("mode", ["exponential", "linear"])
def test_the_learning_rate_tuner_leaves_the_fit_unchanged(media, mode):
    plain, tuned, dm, runner = Recorder(), Recorder(), cases.build(CASE, media), trainer(max_epochs=2)
    trainer(max_epochs=2).fit(plain, cases.build(CASE, media))
    options = {"num_training": 5, "early_stop_threshold": None, "update_attr": False, "mode": mode}
    assert len(Tuner(runner).lr_find(tuned, datamodule=dm, **options).results["lr"]) == 5
    tuned.trained.clear()
    runner.fit(tuned, dm)
    assert tuned.trained == plain.trained


class Limited(Recorder):
    def __init__(self, fits):
        super().__init__()
        self.fits = fits

    def on_after_batch_transfer(self, batch, index):
        if len(batch.labels) > self.fits:
            raise RuntimeError("CUDA out of memory.")
        return batch


tuner_of_2_6 = pytest.mark.skipif(
    not hasattr(pl.callbacks.BatchSizeFinder(), "_margin"),
    reason="Lightning's older tuner has no margin, and fails when memory runs out in validation",
)


@tuner_of_2_6
@pytest.mark.parametrize(
    ("mode", "fits", "found", "workers"),
    [("power", 10, 8, 1), ("power", 99, 29, 0), ("binsearch", 21, 19, 1), ("binsearch", 99, 27, 0)],
)
def test_the_batch_size_tuner(images, mode, fits, found, workers):
    dm = d.ClassificationDataModule(images, batch_size=4, image_size=8, num_workers=workers)
    model, runner = Limited(fits), trainer(max_epochs=2)
    assert Tuner(runner).scale_batch_size(model, datamodule=dm, mode=mode) == dm.batch_size == found
    model.trained.clear()
    runner.fit(model, dm)
    loader = d.ClassificationDataModule(images, image_size=8, batch_size=found, num_workers=0).train_dataloader()
    assert model.trained == kit.epoch(loader) + kit.epoch(loader)


@pytest.mark.parametrize("mode", ["power", pytest.param("binsearch", marks=tuner_of_2_6)])
@pytest.mark.parametrize("method", ["validate", "test", "predict"])
def test_the_batch_size_tuner_in_evaluation(images, method, mode):
    dm = d.ClassificationDataModule(dict.fromkeys(["val", "test", "predict"], images / "train"), num_workers=0)
    model, runner = Limited(10), trainer()
    found = Tuner(runner).scale_batch_size(model, datamodule=dm, method=method, mode=mode)
    assert found == dm.batch_size == {"power": 8, "binsearch": 9}[mode]
    model.evaluated.clear()
    predicted = getattr(runner, method)(model, dm)
    seen = torch.cat(predicted).tolist() if method == "predict" else [i for step in model.evaluated for i, _ in step]
    assert seen == list(range(29))


@tuner_of_2_6
def test_the_tuners_as_callbacks_inside_a_fit(images):
    dm, model = d.ClassificationDataModule(images, batch_size=4, image_size=8, num_workers=0), Limited(10)
    forget = calling("on_train_epoch_start", lambda _: model.trained.clear(), 0)
    finders = [pl.callbacks.BatchSizeFinder(), pl.callbacks.LearningRateFinder(num_training_steps=4, update_attr=False)]
    trainer(max_epochs=2, callbacks=[*finders, forget]).fit(model, dm)
    loader = d.ClassificationDataModule(images, image_size=8, batch_size=8, num_workers=0).train_dataloader()
    assert model.trained == kit.epoch(loader) + kit.epoch(loader)
