import logging

import lightning.pytorch
import psutil
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningCLI

import cases
import datamodules as d
import kit
from cases import Recorder, trainer

CASE = "classification-default"


@pytest.mark.parametrize("namespace", [pl, lightning.pytorch])
def test_an_ordinary_module_trains_with_a_default_trainer(namespace, images):
    class Ordinary(namespace.LightningModule):
        def __init__(self, classes):
            super().__init__()
            self.linear, self.hooked = torch.nn.Linear(3 * 8 * 8, classes), 0

        def on_after_batch_transfer(self, batch, index):
            self.hooked += 1
            return batch

        def training_step(self, batch, index):
            x, y = batch
            loss = torch.nn.functional.cross_entropy(self.linear(x.flatten(1)), y)
            self.log("loss", loss, on_epoch=True)
            return loss

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    dm = d.ClassificationDataModule(images, batch_size=4, image_size=8)
    model, fitter = Ordinary(dm.num_classes), namespace.Trainer(max_epochs=2)
    before = model.linear.weight.clone()
    fitter.fit(model, dm)
    assert not torch.equal(before, model.linear.weight) and model.hooked == 2 + 2 * (7 + 3)
    again = namespace.Trainer(max_epochs=3)
    again.fit(model, dm, ckpt_path=fitter.checkpoint_callback.best_model_path)
    assert again.global_step == 21


def test_all_four_stages_and_named_sets(images, caplog):
    data = {"train": images / "train", "val": {"a": images / "val", "b": images / "train"}, "test": images / "val"}
    dm = d.ClassificationDataModule(data | {"predict": images / "val/ant"}, batch_size=8, image_size=8, num_workers=1)
    model, runner, children = Recorder(), trainer(max_epochs=1), set(psutil.Process().children())
    logging.getLogger("pytorch_lightning").addHandler(caplog.handler)
    runner.fit(model, dm)
    assert [index for step in model.evaluated for index, _ in step] == list(range(40))
    runner.validate(model, dm, verbose=False)
    runner.test(model, dm, verbose=False)
    assert sum(map(len, model.evaluated)) == 40 + 40 + 11
    assert runner.predict(model, dm)[0].tolist() == [0, 1, 2]
    assert set(psutil.Process().children()) <= children
    summaries = {
        id(record): record.message for record in caplog.records if "ClassificationDataModule(" in record.message
    }
    assert len(summaries) == 1 and "3 an epoch" in summaries.popitem()[1]


def test_fit_without_validation_data(images):
    model = Recorder()
    trainer(max_epochs=1).fit(model, d.ClassificationDataModule(images / "train", batch_size=8, num_workers=0))
    assert len(model.trained) == 3 and not model.evaluated


def test_prediction_writers_get_the_indices(images):
    class Writer(pl.callbacks.BasePredictionWriter):
        def write_on_batch_end(self, trainer, model, prediction, indices, *_):
            written.append((prediction.tolist(), indices))

    written, dm = [], d.ClassificationDataModule({"predict": images / "val"}, batch_size=4, num_workers=0)
    trainer(callbacks=Writer()).predict(Recorder(), dm)
    assert written == [(rows, rows) for rows in ([0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10])]


def test_overfit_batches_repeats_the_same_batches(media):
    model = Recorder()
    trainer(max_epochs=3, overfit_batches=2).fit(model, cases.build(CASE, media))
    assert model.trained == model.trained[:2] * 3


def test_fast_dev_run(media):
    model = Recorder()
    trainer(fast_dev_run=2).fit(model, cases.build(CASE, media))
    assert len(model.trained) == len(model.evaluated) == 2


def test_a_second_fit(media):
    dm, first, second, runner = cases.build(CASE, media), Recorder(), Recorder(), trainer(max_epochs=1)
    trainer(max_epochs=2).fit(first, dm)
    runner.fit(second, dm)
    assert second.trained == first.trained[:3]
    runner.fit_loop.max_epochs = 2
    runner.fit(second, dm)
    assert second.trained == first.trained


def test_looking_at_batches_never_changes_a_fit(media):
    class Curious(Recorder):
        def on_train_batch_end(self, *_):
            next(iter(self.trainer.datamodule.train_dataloader()))
            next(iter(self.trainer.train_dataloader))

    plain, curious, dm = Recorder(), Curious(), cases.build(CASE, media, num_workers=1)
    trainer(max_epochs=2).fit(plain, cases.build(CASE, media))
    list(dm.train_dataloader())
    dm.show_batch(limit=1)
    trainer(max_epochs=2).fit(curious, dm)
    assert curious.trained == plain.trained


def test_true_half_precision_keeps_the_fields(media):
    class Half(Recorder):
        def training_step(self, batch, index):
            self.trained.append((batch.inputs.dtype, batch.indices.dtype))
            return self.weight.sum()

    model = Half()
    trainer(max_steps=1, precision="bf16-true", limit_val_batches=0).fit(model, cases.build(CASE, media))
    assert model.trained == [(torch.bfloat16, torch.int64)]


def test_workers_under_spawn(media):
    case = "video-multi_scale-raw"
    dm, model = cases.build(case, media, num_workers=1, start_method="spawn"), Recorder()
    trainer(max_epochs=2, limit_val_batches=0).fit(model, dm)
    loader = cases.build(case, media).train_dataloader()
    assert model.trained == kit.epoch(loader) + kit.epoch(loader)


class Plain(Recorder):
    def __init__(self):
        super().__init__()


@pytest.mark.parametrize("task", cases.TASKS)
def test_lightning_cli(task, media, monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py"])
    arguments = [
        *("fit", "--trainer.max_epochs=1", f"--data.data={media / cases.folder(task)}"),
        *(["--data.tokenizer=kit.tokens"] if task == "image_text" else []),
        *([f"--data.masks={media / 'masks'}"] if task == "segmentation" else []),
        *("--data.batch_size=8", "--data.image_size=16", "--data.num_workers=0"),
        *("--data.augment.hflip=0", "--data.sampler=datamodules.RepeatedSampler", "--data.sampler.truncate=false"),
    ]
    cli = LightningCLI(Plain, cases.TASKS[task], args=arguments)
    assert len(cli.model.trained) == 29 * 3 // 8 and cli.datamodule.augment.hflip == 0
    assert torch.load(cli.trainer.checkpoint_callback.best_model_path, weights_only=True)["global_step"] == 10
