"""The first release, taken from the git history and run, against today's code."""

import dataclasses
import shutil
import subprocess
from pathlib import Path

import av
import pytest
import torch

import cases
import kit

RELEASE = "ceab2f0"
# That release cannot open videos with PyAV 19.
TASKS = ("classification", "retrieval", *(["video"] if int(av.__version__.split(".")[0]) < 19 else []))
CASES = [case for case in cases.CASES if case.split("-")[0] in TASKS]


@pytest.mark.long
def test_its_batches_checkpoints_states_and_caches_stay_good(media):
    archive = ["git", "-C", kit.REPOSITORY, "archive", f"--output={Path('release.tar').absolute()}", RELEASE]
    if not shutil.which("git") or subprocess.run(archive, check=False).returncode:
        pytest.skip("the git history is not here")
    shutil.unpack_archive("release.tar", "release", filter="data")
    script = shutil.copy(Path(__file__).with_name("released.py"), "release/tests")
    kit.python(script, media, *CASES, env={"PYTHONPATH": "release"})
    entries = {path: path.stat().st_mtime_ns for path in Path("cache").glob("*/??/*")}
    assert len(entries) == 40 * 2 * (1 + ("video" in TASKS))

    results = torch.load("results.pt")
    assert list(results) == CASES
    for case, (trained, evaluated, checkpoints, start, state) in results.items():
        dm = cases.build(case, media)
        loader = dm.train_dataloader()
        loader.load_state_dict(start)  # which brings that release's erasing noise with it
        assert kit.epoch(loader) + kit.epoch(loader) == trained, case
        assert kit.epoch(dm.val_dataloader()) == evaluated, case
        loader.load_state_dict(state)
        assert kit.epoch(loader) == (trained[1 : len(loader)] or trained[1:]), case
        for path, done in checkpoints.items():
            model = cases.Recorder()
            cases.trainer(max_epochs=2).fit(model, cases.build(case, media), ckpt_path=path)
            assert model.trained == trained[done:], path
        for path, done in list(checkpoints.items())[:1]:
            settings = {each.name: getattr(dm, each.name) for each in dataclasses.fields(dm)}
            loaded = type(dm).load_from_checkpoint(path, **settings)
            assert kit.epoch(loaded.train_dataloader()) == trained[done : len(loader)], path
    assert {path: path.stat().st_mtime_ns for path in Path("cache").glob("*/??/*")} == entries
    assert not list(Path("cache").glob("*/*.pack"))
