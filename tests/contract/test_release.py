"""Each release, taken from the git history and run, against today's code."""

import re
import shutil
import subprocess
from pathlib import Path

import av
import pytest
import torch

import cases
import datamodules as d
import kit

FIRST, SECOND = "ceab2f0", "d001a9b"
# The first cannot open videos with PyAV 19.
FIRST_TASKS = ("classification", "retrieval", *(["video"] if int(av.__version__.split(".")[0]) < 19 else []))
USUAL = [
    case
    for case in cases.CASES
    if case.split("-")[1] == "default" and not re.search("image_text|detection|tiles", case)
]
ORDERS = "scaled_repeats", "interleave", "steps"  # test_formats.py pins every sampler's plan
CASES = {
    FIRST: [case for case in USUAL if case.split("-")[0] in FIRST_TASKS]
    + [f"classification-{name}" for name in ORDERS],
    SECOND: [case for case in USUAL if case.startswith("classification-") or not case.endswith("compact")],
}
SMALL = {"data": "photos", "image_size": 16, "batch_size": 4, "num_workers": 0}
SETS = {"data": {"train": {"a": "photos", "b": "more"}}, "batch_size": 8}
CLIPS = {"data": "clips", "num_frames": 2}
DIVISIONS = {
    FIRST: [
        ("classification", {"val_split": 0.25}),
        ("classification", SETS | {"val_split": 0.3}),
        ("retrieval", SETS | {"val_split": 0.5}),
    ]
}
DIVISIONS[SECOND] = [
    *DIVISIONS[FIRST],
    ("classification", {"folds": 3, "fold": 2, "group_by": r"\d\.jpg"}),
    ("retrieval", SETS | {"folds": 2}),
    ("segmentation", {"folds": 3, "masks": "masks"}),
    ("video", CLIPS | {"val_split": 0.3}),
]


def samples(batches):
    return [[index for index, _ in batch] for batch in batches]


def resumed(dm, path, epochs):
    model, trainer = cases.Recorder(), cases.trainer(max_epochs=epochs, limit_val_batches=0)
    trainer.fit(model, dm, ckpt_path=path)
    trainer.save_checkpoint("again.ckpt")
    return model.trained


def check_pickles_and_progress():
    dm = torch.load("datamodule.pt", weights_only=False)
    assert dm.augment.hflip == 0.2 and len(dm.added_steps) == 1 and len(next(iter(dm.train_dataloader())).inputs) == 4
    model, rows = torch.load("model.pt", weights_only=False), []
    dm = d.ClassificationDataModule(**SMALL | {"data": "more", "batch_size": 2})
    kit.save("more/ant/0.jpg", kit.picture(999))
    expected = dm.predict(model, cases.trainer()).outputs
    model.register_forward_pre_hook(lambda _, inputs: rows.extend(inputs[0]))
    assert dm.predict(model, cases.trainer(), progress="kept").outputs == pytest.approx(expected, abs=1e-6)
    assert len(rows) == 11 - 6 + 2 + 2  # the changed file's step, and one to check the model


@pytest.mark.long
@pytest.mark.parametrize("release", [FIRST, SECOND])
def test_its_checkpoints_states_splits_and_caches_stay_good(media, release):
    archive = ["git", "-C", kit.REPOSITORY, "archive", f"--output={Path('release.tar').absolute()}", release]
    if not shutil.which("git") or subprocess.run(archive, check=False).returncode:
        pytest.skip("the git history is not here")
    shutil.unpack_archive("release.tar", "release", filter="data")
    for name, source in {
        "photos": "images/train",
        "more": "images/val",
        "masks": "masks/train",
        "clips": "videos/train",
    }.items():
        shutil.copytree(media / source, name)
    for name in ("photos/ant/{}.jpg", "masks/ant/{}.png"):  # copies were not kept together then
        for number in range(1, 6):
            shutil.copy(name.format(0), name.format(number))
    divisions = [(task, SMALL | settings) for task, settings in DIVISIONS[release]]
    torch.save((str(media), CASES[release], divisions), "jobs.pt")
    kit.python(shutil.copy(Path(__file__).with_name("released.py"), "release/tests"), env={"PYTHONPATH": "release"})
    results, splits = torch.load("results.pt")

    def cached():
        return {path: path.stat().st_size for path in [*Path("cache").glob("*/??/*"), *Path("cache").glob("*/*.pack")]}

    entries = cached()
    assert len(entries) >= 3 and list(results) == CASES[release]
    compared = samples if release == FIRST else list  # the first had other erasing noise
    for case, (trained, evaluated, checkpoints, state) in results.items():
        dm = cases.build(case, media)
        loader = dm.train_dataloader()
        assert compared(kit.epoch(loader) + kit.epoch(loader)) == compared(trained), case
        loader.load_state_dict(state)
        assert compared(kit.epoch(loader)) == compared(trained[1 : len(loader)] or trained[1:]), case
        for path, done in list(checkpoints.items())[::4]:
            dm = cases.build(case, media)
            assert compared(resumed(dm, path, 2)) == compared(trained[done:]), path
        if checkpoints or not case.startswith("segmentation"):  # whose default crop is the checkpoint's to restore
            assert kit.epoch(dm.val_dataloader()) == evaluated, case
    assert cached() == entries

    for at, ((task, settings), (held, trained, state, evaluated)) in enumerate(zip(divisions, splits, strict=True)):
        kind, path = cases.TASKS[task], f"{at}/step-1.ckpt"
        loader = kind(**settings).train_dataloader()
        loader.load_state_dict(state)
        assert kit.epoch(loader) == resumed(kind(**settings), path, 1) == trained[1:], settings
        for loaded in (
            kind.load_from_checkpoint(path, **settings),
            kind.load_from_checkpoint("again.ckpt", num_workers=0),
        ):
            assert loaded.paths("val") == held and kit.epoch(loaded.val_dataloader()) == evaluated, settings
    with pytest.raises(d.DataError, match="not held out"):
        kit.epoch(d.ClassificationDataModule.load_from_checkpoint("0/step-1.ckpt", **SMALL, folds=2).val_dataloader())
    if release == SECOND:
        check_pickles_and_progress()
        kit.save("photos/ant/new.jpg")
        with pytest.raises(d.DataError, match="has changed since"):
            kit.epoch(d.ClassificationDataModule.load_from_checkpoint("0/step-1.ckpt").val_dataloader())
