"""What the tests of the command share, and the classes that they name in configs."""

import json
import os
import signal
from pathlib import Path

import pandas as pd
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import nn

import kit
import painted

QUICK = (
    "model.name=test_resnet",
    "datamodule.image_size=32",
    "datamodule.num_workers=0",
    "trainer.enable_progress_bar=false",
    "trainer.max_epochs=1",
)


def scores(folder):
    return json.loads(Path(folder, "scores.json").read_text())


def curves(folder):
    return pd.read_csv(Path(folder, "logs/metrics.csv"))


def saved(folder, name="last"):
    return torch.load(Path(folder, f"checkpoints/{name}.ckpt"), weights_only=True)


class Steps:
    """`script` is the validation score of each epoch."""

    def __init__(self, num_classes, num_channels, width=4, lr=0.5, activation="ReLU", script=(), api_key=None):
        super().__init__()
        self.lr, self.script = lr, script
        pool = nn.AdaptiveAvgPool2d(1), nn.Flatten()
        self.layers = nn.Sequential(
            nn.Conv2d(num_channels, width, 3), getattr(nn, activation)(), *pool, nn.Linear(width, num_classes)
        )

    def forward(self, images):
        return self.layers(images)

    def training_step(self, batch, index):
        self.log("train_loss", loss := F.cross_entropy(self(batch.inputs), batch.targets))
        return loss

    def validation_step(self, batch, index):
        self.log("size", float(len(self.trainer.datamodule.classes)), batch_size=1)
        self.log("val_loss", F.cross_entropy(self(batch.inputs), batch.targets), batch_size=len(batch.targets))
        if self.script:
            self.log("luck", float(self.script[self.current_epoch]), batch_size=1)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr, momentum=0.9)


class Own(Steps, pl.LightningModule):
    pass


def in_the_other_package(num_classes):
    import lightning

    return type("Other", (Steps, lightning.LightningModule), {})(num_classes, 3)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((kit.picture(number), number % 4) for number in range(12))


class Stop(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.step:
            raise SystemExit(1)


class Signal(pl.Callback):
    """As SLURM does, it signals the workers too: amid an update, or in validation."""

    def __init__(self, step, validating=False):
        self.when = step, validating

    def on_before_optimizer_step(self, trainer, *_):
        if (trainer.global_step, trainer.validating) == self.when and "SLURM_RESTART_COUNT" not in os.environ:
            for pid in (*kit.workers(), os.getpid()):
                os.kill(pid, signal.SIGUSR1)

    on_validation_start = on_before_optimizer_step


class Colours(painted.Detector):
    """It finds the generated shapes by their colours, in normalised inputs, and has nothing to learn."""

    first_label = 0

    def __init__(self):
        super().__init__((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        self.weight = nn.Parameter(torch.zeros(()))

    def shown(self, inputs):
        pixels = inputs * self.std + self.mean
        return pixels - pixels.median(1, keepdim=True).values > 0.27

    def training_step(self, batch, index):
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)
