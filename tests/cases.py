"""Every task with every sampler and cache, and a model that records what it is given."""

import json
import os
import re
import signal
from pathlib import Path

import numpy as np
import packing
import pytorch_lightning as pl
import torch

import datamodules as d
import kit


class RareFirst(d.Sampler):
    def order(self, labels, rng):
        shuffled = rng.permutation(len(labels))
        return shuffled[np.argsort(np.bincount(labels)[labels[shuffled]], kind="stable")]


SCALES = {"min_size": 16, "max_size": 24, "divisor": 4, "num_scales": 3}
PAIRS = d.BalancedSampler(samples_per_class=2)
SAMPLERS = {
    "default": None,
    "keep_last": d.ShuffleSampler(drop_last=False),
    "in_order": d.ShuffleSampler(shuffle=False),
    "multi_scale": d.MultiScaleSampler(**SCALES),
    "constant_batch": d.MultiScaleSampler(**SCALES, scale_batch=False),
    "growing": d.MultiScaleSampler(**SCALES | {"min_size": 12, "max_size": 20}, grow_at=[1]),
    "repeated": d.RepeatedSampler(),
    "repeated_full": d.RepeatedSampler(repeats=2, truncate=False),
    "balanced": PAIRS,
    "weighted": d.WeightedSampler(),
    "chain": d.ChainSampler({"b": d.WeightedSampler()}, batch_sizes={"b": 4}),
    "interleave": d.ChainSampler({"a": d.MultiScaleSampler(**SCALES)}, batch_sizes={"b": 4}, mode="interleave"),
    "mixture": d.ChainSampler(batch_sizes={"b": 4}, weights={"a": 3, "b": 4}),
    "node_local": d.NodeLocalSampler(),
    "full_batch": d.FullBatchSampler(),
    "steps": d.EpochSampler(steps=5),
    "passes": d.EpochSampler(passes=2),
    "subset": d.SubsetSampler(per_class=6),
    "scaled_repeats": d.MultiScaleSampler(d.RepeatedSampler(), **SCALES),
    "scaled_balanced": d.MultiScaleSampler(PAIRS, **SCALES | {"max_size": 20}),
    "custom": RareFirst(),
    "variable_sequence": d.VariableSequenceSampler(**SCALES, clips=(1, 2)),
}
SHARDS = d.ShardSampler(lanes=2, window=2)
OF_SHARDS = {
    "shard": SHARDS,
    "shard_scales": d.MultiScaleSampler(d.RepeatedSampler(SHARDS), **SCALES),
    "shard_mixture": d.ChainSampler({"a": SHARDS}, batch_sizes={"b": 4}, weights={"a": 3, "b": 4}),
}
BANDS = d.Pixels(channels="all", range=(0, 4095))
TURNS = d.Augment(quarter_turns=True, rotate=180, color_jitter=(0.4, 0.4, 0), erase_prob=0.5)
TASKS = {
    "classification": d.ClassificationDataModule,
    "video": d.VideoDataModule,
    "retrieval": d.RetrievalDataModule,
    "segmentation": d.SegmentationDataModule,
    "image_text": d.ImageTextDataModule,
    "detection": d.DetectionDataModule,
}
TILES = d.Tiles((56, 60), hop=40, empty=0.5)  # an image has from one to four, and may be smaller than one
KINDS = {
    "classification+bands": {"pixels": BANDS, "augment": TURNS},
    "segmentation+bands": {"pixels": BANDS, "augment": TURNS},
    "classification+views": {"views": "dino", "eval_views": ["resize", "two_flip"], "augment": None, "mixup": None},
    "video+windows": {"windows": d.Windows(seconds=0.2, hop=0.1), "frame_stride": 1},
}
FOR_CAPTIONS = "default", "mixture", "full_batch"  # captions have no classes for a sampler to go by
WITH_ALL = [task for task in TASKS if task != "detection"]
CASES = [
    *(
        f"{task}-{name}"
        for task in WITH_ALL
        for name in (FOR_CAPTIONS if task == "image_text" else SAMPLERS)
        if task == "video" or name != "variable_sequence"
    ),
    *(
        f"{task}-{name}-{cache}"
        for task in WITH_ALL
        for name in ("default", "multi_scale")
        for cache in ("raw", "compact")
    ),
    *(f"{kind}-{name}" for kind in KINDS for name in ("default", "multi_scale-raw")),
    *(f"{task}-shard" for task in ("classification", "video", "retrieval", "image_text")),
    "classification-shard_scales-raw",
    "image_text-shard_mixture",
    "detection-default",
    "detection-interleave-compact",
    "detection+tiles-multi_scale-raw",
    "segmentation+tiles-default",
]


def folder(case):
    folders = {"video": "videos", "image_text": "captioned", "detection": "objects"}
    return "bands" if "+bands" in case else folders.get(re.split("[-+]", case)[0], "images")


def build(case, media, **settings):
    kind, name, *cache = case.split("-")
    task, root, sampler = kind.partition("+")[0], Path(media, folder(case)), (SAMPLERS | OF_SHARDS)[name]
    train, val = (packing.as_shards(root / split) if name in OF_SHARDS else root / split for split in ("train", "val"))
    train = {"a": train, "b": val} if isinstance(sampler, d.ChainSampler) else train
    options = {
        "global_batch_size": 8,
        "eval_batch_size": 3,
        "image_size": 20,
        "num_workers": 0,
        "augment": d.Augment(auto_augment="rand-m9-mstd0.5-inc1", erase_prob=0.5),
        "mixup": None if task == "retrieval" else d.Mixup(mixup_alpha=0.8, cutmix_alpha=1.0),
        "sampler": PAIRS if task == "retrieval" and sampler is None else sampler,
    }
    if task == "video":
        options |= {"num_frames": 3, "frame_stride": 2, "eval_clips": 2}
    if task == "segmentation":
        options |= {"masks": Path(media, "masks"), "mixup": d.Mixup(mixup_alpha=0, cutmix_alpha=1.0)}
    if task == "image_text":
        options |= {"tokenizer": kit.tokens, "mixup": None}
    if task == "detection":
        augment = d.Augment(auto_augment="rand-m9-mstd0.5-inc1", mosaic=0.5)
        options |= {"style": "plain", "instance_masks": True, "augment": augment, "mixup": None}
    options |= {"tiles": TILES} if "+tiles" in kind else KINDS.get(kind, {})
    if cache:
        options |= {"cache": cache[0], "cache_dir": Path("cache").absolute(), "cache_eval": True}
    return TASKS[task]({"train": train, "val": val, "test": val}, **options | settings)


class Recording:
    """Its one weight depends on every batch and their order. It may fail or be killed at a chosen batch."""

    def __init__(self, *, fail_at=None, kill_at=None, estimate=False, journal=None):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
        self.fail_at, self.kill_at, self.estimate, self.journal = fail_at, kill_at, estimate, journal
        self.trained, self.evaluated = [], []
        self.lr = 0.1

    def training_step(self, batch, index):
        if len(self.trained) == self.fail_at:
            raise RuntimeError("planned")
        if len(self.trained) == self.kill_at:
            os.kill(os.getpid(), signal.SIGKILL)
        self.trained.append(kit.rows(batch))
        if self.journal:
            with open(f"{self.journal}{self.global_rank}", "a") as file:
                print(json.dumps(self.trained[-1]), file=file)
        x, _ = batch
        x = x[0] if isinstance(x, list) else x
        return (self.weight - x.float().mean()).square().sum()

    def validation_step(self, batch, index, dataloader_idx=0):
        if not self.trainer.sanity_checking:
            self.evaluated.append(kit.rows(batch))

    test_step = validation_step

    def predict_step(self, batch, index):
        return batch.indices

    def configure_optimizers(self):
        if self.estimate:
            self.estimated = self.trainer.estimated_stepping_batches
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.5)


class Recorder(Recording, pl.LightningModule):
    pass


class Towers(torch.nn.Module):
    """Two encoders that give other embeddings in training mode."""

    def __init__(self):
        super().__init__()
        self.dropout, self.text = torch.nn.Dropout(), torch.nn.EmbeddingBag(24 * 256, 4)
        self.text.weight.data = torch.randn(24 * 256, 4, generator=torch.Generator().manual_seed(0))

    def encode_image(self, x):
        return self.dropout(x.flatten(1)[:, ::150][:, :4])

    def encode_text(self, y):
        return self.dropout(self.text(y + 256 * torch.arange(24)))


def trainer(lightning=pl, **options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    return lightning.Trainer(**quiet | {"enable_checkpointing": False} | options)


class RestoresLate(pl.strategies.SingleDeviceStrategy):
    """It reads the checkpoint after `configure_optimizers`, as FSDP, DeepSpeed and ModelParallel do."""

    restore_checkpoint_after_setup = True


ORDERS = {"usual": pl.strategies.SingleDeviceStrategy, "late": RestoresLate}


class SaveAt(pl.Callback):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == self.step:
            trainer.save_checkpoint("saved.ckpt")


class SaveEverywhere(pl.Callback):
    """Saves after each optimiser step, validation and epoch, and notes how many batches had been trained on."""

    def __init__(self, folder="."):
        self.folder, self.saved = Path(folder), {}

    def save(self, trainer, model, name):
        path = self.folder / f"{name}-{len(model.trained)}.ckpt"
        trainer.save_checkpoint(path)
        self.saved[path] = len(model.trained)

    def on_train_batch_end(self, trainer, model, *_):
        if not trainer.fit_loop._should_accumulate():
            self.save(trainer, model, "step")

    def on_validation_end(self, trainer, model):
        if not trainer.sanity_checking and not trainer.fit_loop._should_accumulate():
            self.save(trainer, model, "validation")

    def on_train_epoch_end(self, trainer, model):
        self.save(trainer, model, "epoch")
