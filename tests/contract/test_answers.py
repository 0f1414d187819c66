"""Checkpoints, serving and prediction tables, for every task and every way to prepare evaluation inputs."""

import dataclasses
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import cases
import datamodules as d
import kit
from datamodules.lightning.plain_values import from_plain, to_plain
from datamodules.settings import KINDS, describe
from datamodules.tasks.stored_settings import preprocessing

ODD = {"mean": 0.3, "std": 0.6, "interpolation": "bilinear"}


def doubled(file):
    return np.asarray(Image.open(file), np.uint16) * 2


VARIANTS = {
    **{task: (f"{task}-default", {"augment": d.Augment(**ODD, crop_pct=0.7)}) for task in cases.TASKS},
    "defaults": ("segmentation-default", {"augment": None, "ignore_index": 99}),
    "model": ("segmentation-default", {"augment": d.Augment(model="test_vit"), "image_size": None}),
    "tiles": ("detection+tiles-default", {"style": "detr"}),
    "cached": ("classification-multi_scale-compact", {"cache_max_side": 30}),
    "bytes": ("classification-full_batch", {"normalize": False, "mixup": None, "augment": d.Augment(crop="letterbox")}),
    "grey": ("classification-chain", {"augment": None, "pixels": d.Pixels(channels=1, range=(10, 200))}),
    "reader": (
        "classification-default",
        {"augment": None, "pixels": d.Pixels(channels=[2, 0], range="image", reader=doubled)},
    ),
    "views": (
        "classification-default",
        {"augment": None, "mixup": None, "views": [d.Augment(**ODD), d.Augment(size=8)]},
    ),
    "eval_views": ("classification-default", {"eval_views": ["shorter_side:24", "ten_crop"]}),
    "bgr": ("retrieval-default", {"eval_views": ["resize:20x12", "bgr"]}),
    "short_side": ("video-default", {"augment": d.Augment(short_side=(26, 30), eval_size=24), "eval_crops": 3}),
    "one_clip": ("video-default", {"frame_stride": None, "fps": 8, "eval_clips": 1, "axes": "TCHW"}),
    "slowfast": ("video-default", {"num_frames": 4, "slowfast_alpha": 2}),
    "windows": ("video-default", {"frame_stride": None, "windows": d.Windows(seconds=0.2, hop=0.15, background=None)}),
}


class Corner(cases.pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        inputs = inputs[1] if isinstance(inputs, list) else inputs  # SlowFast's
        return inputs.flatten(1)[:, 40:80:10].float() * self.weight / 3

    def training_step(self, batch, index):
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def views_of(inputs):
    return inputs if isinstance(inputs, list) else [inputs]


@pytest.mark.filterwarnings("ignore:You passed in a `val_dataloader`")
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_checkpoint_gives_the_same_inputs_for_new_files_serving_and_tables(variant, media):
    case, settings = VARIANTS[variant]
    dm, model, trainer = cases.build(case, media, **settings), Corner(), cases.trainer(max_steps=1)
    trainer.fit(model, dm)
    trainer.save_checkpoint("model.ckpt")
    batch = next(iter(dm.val_dataloader()))
    Path("new").mkdir()
    for at, path in enumerate(dict.fromkeys(dm.paths("val")[:3])):
        shutil.copy(path, f"new/{at}{Path(path).suffix}")

    again = {"num_workers": 0} | ({"pixels": dm.pixels} if variant == "reader" else {})
    again |= {"tokenizer": dm.tokenizer} if variant == "image_text" else {}
    if variant == "reader":
        with pytest.raises(d.SettingError, match=r"reader=<doubled>.*Give `pixels` again"):
            type(dm).load_from_checkpoint("model.ckpt", data="new")
    same = type(dm).load_from_checkpoint("model.ckpt", **again)
    assert kit.rows(next(iter(same.val_dataloader()))) == kit.rows(batch) and same.classes == dm.classes
    new = type(dm).load_from_checkpoint("model.ckpt", data="new", **again)
    recalled = type(dm)({"predict": "new"}, **again)
    torch.testing.assert_close(next(iter(new.predict_dataloader())).inputs, batch.inputs, rtol=0, atol=0)
    if variant != "cached":  # a lossy cache is part of neither
        for name in ("eval_batch_size", "eval_clips", "eval_crops"):
            setattr(recalled, name, getattr(dm, name, None))
        recalled.checkpoint_memory.recall(torch.load("model.ckpt", weights_only=True))
        torch.testing.assert_close(next(iter(recalled.predict_dataloader())).inputs, batch.inputs, rtol=0, atol=0)
    if variant not in ("cached", "windows", "tiles"):
        serve = pickle.loads(pickle.dumps(same.eval_transform()))
        expected = [
            view[batch.indices == 1].squeeze(0) if len(view) == 3 else view[batch.indices == 1]
            for view in views_of(batch.inputs)
        ]
        for form in (dm.paths("val")[1], Path(dm.paths("val")[1]).read_bytes()):
            torch.testing.assert_close(views_of(serve(form)), expected, rtol=0, atol=0)

    if case.startswith("detection"):  # its tables have tests of their own
        return
    table = new.predict(model, cases.trainer())
    scores = [model(view).detach() for view in ([batch.inputs] if variant == "slowfast" else views_of(batch.inputs))]
    scores = torch.stack([each.softmax(1) for each in scores] if table.classes else scores).mean(0)
    assert list(table["path"]) == list(new.paths("predict"))
    assert table.classes == ([] if case.startswith(("retrieval", "segmentation", "image_text")) else kit.CLASSES)
    assert np.allclose(table.outputs[:3], scores.view(3, -1, 4).mean(1), atol=1e-6)


def test_every_object_of_settings_is_stored_whole():
    objects = [*cases.SAMPLERS.values(), d.Mixup(cutmix_alpha=0.5), d.Masking(), *d.Augment.preset("dino")]
    objects += [value for _, settings in VARIANTS.values() for value in settings.values()]
    for each in objects:
        if type(each) in KINDS.values():
            unstored = []
            plain = to_plain(each, "it", unstored)
            assert (
                unstored == ["it.reader"]
                if getattr(each, "reader", 0)
                else describe(from_plain(plain)) == describe(each)
            )


def test_what_changes_an_evaluation_view_is_compared():
    """So that a new setting of Augment's cannot be forgotten."""
    known = preprocessing(d.ClassificationDataModule("none"))
    training = set(dataclasses.asdict(d.Augment())) - {name.removeprefix("augment.") for name in known}
    for_evaluation = d.Augment(model="test_vit", backend="timm", size=8, eval_size=8).changes(training=False)
    for name in training - set(for_evaluation):  # those four work through other settings
        setattr(augment := d.Augment(), name, object())
        assert augment.changes(training=True) == [name]
