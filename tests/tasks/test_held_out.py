"""A model is never scored on its training samples as though they were held out."""

import functools
import os
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch

import cases
import datamodules as d
import kit
from datamodules.cli.train import _has_own_validation
from datamodules.samples.holding_out import training_record
from learners import Linear, trained

SMALL = {"image_size": 16, "batch_size": 4, "num_workers": 0}
TASKS = {
    "classification": {},
    "segmentation": {"masks": "masks"},
    "video": {"num_frames": 3},
    "retrieval": {"val_split_by": "sample", "sampler": cases.PAIRS},
}


def validated(dm):
    model = cases.Recorder()
    cases.trainer().validate(model, dm, ckpt_path="model.ckpt", verbose=False)
    return set(dm.paths("val"))


def fitted(dm):
    trainer = cases.trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(cases.Recorder(), dm)
    trainer.save_checkpoint("model.ckpt")
    return set(dm.paths("val")) if dm.val_dataloader() else None


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("how", [{"val_split": 0.3}, {"folds": 3, "fold": 1}])
def test_a_checkpoint_keeps_its_split_and_refuses_another(media, task, how):
    shutil.copytree(media / cases.folder(task) / "train", "data")
    shutil.copytree(media / "masks/train", "masks")

    def build(data="data", **settings):
        return cases.TASKS[task](data, **SMALL | TASKS[task] | settings)

    held = fitted(build(**how))
    assert b"/0.jpg" not in Path("model.ckpt").read_bytes()
    for folder, source in (("data", cases.folder(task)), ("masks", "masks")):
        for path in (media / source / "val").glob("*/*"):
            shutil.copy(path, f"{folder}/{path.parent.name}/new{path.name}")
    assert set(build(**how).paths("val")) != held
    assert validated(build(**how)) == held
    assert set(cases.TASKS[task].load_from_checkpoint("model.ckpt").paths("val")) == held
    shutil.copytree("data", "copy")
    for other in (build(folds=3, fold=2), build("copy", val_split=0.6), build({"val": "copy"})):
        with pytest.raises(d.DataError, match=r"trained on at least \d+ of .*not held out.*its own (val_split|folds)="):
            validated(other)


def test_the_split_is_kept_from_another_root(images):
    held = fitted(d.ClassificationDataModule(images / "train", val_split=0.3, **SMALL))
    packed = d.ClassificationDataModule(shutil.make_archive("all", "tar", images, "train"), val_split=0.3, **SMALL)
    assert {path.partition(".tar/")[2] for path in validated(packed)} == {os.path.relpath(p, images) for p in held}


def test_only_the_same_name_and_content_is_a_trained_file(images):
    fitted(d.ClassificationDataModule(images / "train", **SMALL))
    assert len(validated(d.ClassificationDataModule({"val": images / "val"}, **SMALL))) == 11
    assert len(validated(d.ClassificationDataModule({"val": images / "train"}, **SMALL))) == 29  # plainly meant
    shutil.copytree(images / "val", "mixed")
    shutil.copy(images / "train/ant/7.jpg", "mixed/bee")
    with pytest.raises(d.DataError, match=r"at least 1 of the 12 .*mixed/bee/7.jpg"):
        validated(d.ClassificationDataModule({"val": shutil.make_archive("mixed", "tar", ".", "mixed")}, **SMALL))
    fitted(published := d.ClassificationDataModule({"train": images / "train", "val": "mixed"}, **SMALL))
    assert len(validated(published)) == 12


@pytest.mark.parametrize("kind", ["array", "dataset"])
def test_samples_in_memory_are_known_too(kind):
    pixels, labels = np.stack([kit.picture(at, 16, 16) for at in range(24)]), np.arange(24) % 2

    def build(count=20, **how):
        data = (pixels[:count], labels[:count])
        return d.ClassificationDataModule(data if kind == "array" else list(zip(*data)), **SMALL | how)

    held = fitted(build(folds=4))
    assert validated(build(24, folds=4)) == held
    with pytest.raises(d.DataError, match="not held out"):
        validated(build(folds=4, fold=1))


def test_a_new_file_of_a_held_group_takes_it_out_of_validation(images):
    shutil.copytree(images / "train", "data")
    settings = SMALL | {"val_split": 0.5, "group_by": r"[a-z]{3}/\d(?=b?\.jpg)"}
    first, *rest = sorted(fitted(d.ClassificationDataModule("data", **settings)))
    kit.save(first.replace(".jpg", "b.jpg"))
    assert sorted(d.ClassificationDataModule.load_from_checkpoint("model.ckpt").paths("val")) == rest


def test_retrieval_does_not_test_on_its_training_images(images):
    dm = d.RetrievalDataModule(images / "train", sampler=cases.PAIRS, **SMALL)
    with pytest.raises(d.DataError, match="29 of the 29"):
        cases.trainer().test(trained(dm), dm)


def test_training_images_may_be_embedded_and_searched_but_are_no_queries(images):
    def build(data):
        return d.RetrievalDataModule(data, num_workers=0)

    model = trained(d.RetrievalDataModule(images / "train", sampler=cases.PAIRS, **SMALL))
    embeddings = (dm := build(images / "train")).embed_split(model, "test")
    assert dm.image_size == (16, 16)
    assert torch.allclose(torch.from_numpy(dm.predict(model).outputs), embeddings, atol=1e-5)
    with pytest.raises(d.DataError, match="29 of the 29"):
        dm.score(embeddings)
    assert dm.score(dm.embed_split(Linear(), "test"))["mAP"] > 0
    dm = build({"query": images / "val", "gallery": images / "train"})
    assert dm.score(dm.embed_split(model, "query"), dm.embed_split(model, "gallery"))["mAP"] > 0


@pytest.mark.parametrize("task", [d.ClassificationDataModule, d.RetrievalDataModule])
def test_the_test_files_in_any_order_are_no_validation_set(images, task):
    paths = sorted(images.glob("val/*/*"))
    data, labels = {"train": images / "train", "val": images / "val"}, [path.parent.name for path in paths]
    pandas.DataFrame({"path": paths, "label": labels})[::-1].to_csv("test.csv", index=False)
    assert _has_own_validation(task(data))
    assert not _has_own_validation(task(data | {"test": "test.csv"}))


def test_another_fold_needs_the_function_that_made_the_groups(images):
    held = fitted(d.ClassificationDataModule(images / "train", folds=3, group_by=os.path.basename, **SMALL))
    load = functools.partial(d.ClassificationDataModule.load_from_checkpoint, "model.ckpt", data=images / "train")
    with pytest.warns(d.DataWarning, match="lacks group_by"):
        assert set(load().paths("val")) == held
        with pytest.raises(d.SettingError, match="give `group_by` again"):
            load(fold=1).paths("val")
    assert held.isdisjoint(load(fold=1, group_by=os.path.basename).paths("val"))
    load(fold=1, group_by=None).show_batch("val", limit=1)  # a picture is no score


def test_a_sample_of_the_trained_files_stands_for_all(images, monkeypatch):
    monkeypatch.setattr(training_record, "MOST_MARKS", 8)
    trained(d.ClassificationDataModule(images / "train", val_split=0.2, **SMALL))
    record = torch.load("model.ckpt", weights_only=True)["ClassificationDataModule"]["memory"]["record"]
    assert len(record["marks"]) < 8 * 12
    with pytest.raises(d.DataError, match="at least 8 of the 29"):
        cases.trainer().test(Linear(), d.ClassificationDataModule({"test": images / "train"}), ckpt_path="model.ckpt")
