"""A prediction goes on after an interruption, but never with a row that would now be another."""

import os
import shutil
import signal
import threading
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
import torch.distributed as dist

import cases
import datamodules as d
import kit
from datamodules.prediction import gatherer
from datamodules.prediction.progress import remove_progress
from learners import Linear

SMALL = {"image_size": 16, "batch_size": 4, "num_workers": 0}


class Counting(Linear):
    def __init__(self, seed=0, stop=None, scale=1, after=None):
        super().__init__(seed=seed)
        self.stop, self.scale, self.after, self.seen = stop, scale, after, []

    def predict_step(self, batch, batch_idx):
        if batch_idx == self.stop:
            raise InterruptedError
        self.seen += batch.indices[batch.valid].tolist()
        outputs = self(batch.inputs) * self.scale / 10
        return self.after(outputs, batch.indices) if self.after else outputs


def predict(model, data="photos", progress="kept", precision=32, **settings):
    dm = d.ClassificationDataModule(data, **SMALL | settings)
    return dm.predict(model, cases.trainer(precision=precision), progress=progress).to_pandas()


def interrupt(model, *data, **settings):
    model.stop = 4
    with pytest.raises(InterruptedError):
        predict(model, *data, **settings)


def redone(model, *data, **settings):
    """The rows that a resume predicts. Its table is that of a run without progress."""
    table, seen = predict(model, *data, **settings), list(model.seen)
    pandas.testing.assert_frame_equal(table, predict(model, *data, progress=None, **settings), atol=1e-6)
    return seen


@pytest.fixture(autouse=True)
def photos(images, monkeypatch):
    shutil.copytree(images / "train", "photos")
    monkeypatch.setattr(gatherer, "SAVE_EVERY", 0)


def test_finished_batches_are_skipped_but_for_one():
    interrupt(Counting())
    assert redone(Counting(), batch_size=5) == list(range(10, 29))
    assert redone(Counting()) == [28]
    Path("kept/notes.txt").write_text("mine")
    remove_progress(Path("kept"))
    assert os.listdir("kept") == ["notes.txt"]


def test_changed_and_failed_files_and_damaged_pieces_are_predicted_again():
    os.rename("photos/ant/5.jpg", "away.jpg")
    Path("photos/ant/5.jpg").touch()
    with pytest.warns(d.DataWarning, match="ant/5.jpg"):
        interrupt(Counting())
    os.replace("away.jpg", "photos/ant/5.jpg")
    kit.save("photos/ant/0.jpg", kit.picture(99))
    last = max(Path("kept").glob("*/*"))
    last.write_bytes(last.read_bytes().replace(torch.load(last)["outputs"].numpy().tobytes()[:4], bytes(4)))
    assert redone(Counting()) == [*range(8, 12), *range(8), *range(12, 29)]


def test_a_changed_item_of_a_dataset_is_predicted_again():
    arrays = np.stack([kit.picture(at) for at in range(20)]), np.arange(20) % 4
    interrupt(Counting(), arrays)
    arrays[0][5] = 0
    assert redone(Counting(), arrays) == [*range(12, 16), *range(4, 8), *range(16, 20)]


def first_row_negated(outputs, indices):
    return torch.where(indices[:, None] == 0, -outputs, outputs)


@pytest.mark.parametrize(
    ("model", "settings"),
    [({"seed": 1}, {}), ({"scale": 1.01}, {}), ({"after": first_row_negated}, {}), ({}, {"precision": "bf16-mixed"})],
    ids=["weights", "behaviour", "code", "precision"],
)
def test_another_models_rows_are_not_used(model, settings):
    interrupt(Counting(after=lambda outputs, _: outputs))
    assert sorted(redone(Counting(**model), **settings))[:4] == [0, 1, 2, 3]


def on_a_rank(rank, port):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2")
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))

    def run(model, devices=2, progress="kept"):
        return d.ClassificationDataModule("photos", **SMALL).predict(
            model, cases.trainer(devices=devices), progress=progress
        )

    def terminating(outputs, indices):
        if 12 in indices:
            os.kill(os.getpid(), signal.SIGTERM)
        return outputs

    threading.Timer(100, os._exit, [2]).start()
    with pytest.raises(SystemExit, match="143"):
        run(Counting(after=terminating))
    table = run(model := Counting())
    assert len(model.seen) == (11, 10)[rank] and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    if rank == 0:
        assert np.allclose(table.outputs, run(Counting(), 1, "alone").outputs, atol=1e-6)
    dist.barrier()
    os._exit(0)


def test_sigterm_on_one_rank_stops_both_and_one_rank_predicts_alone(monkeypatch):
    monkeypatch.setattr(gatherer, "SAVE_EVERY", 1000)
    port = kit.free_port()
    ranks = [kit.forked(lambda rank=rank: on_a_rank(rank, port)) for rank in range(2)]
    assert [process.join() or process.exitcode for process in ranks] == [0, 0]


def test_signatures_stay_out_of_tables_and_progress():
    links = ["https://me:hush@a.test/1?X-Amz-Signature=hush", "https://a.test/2?z=" + "hush" * 8, "https://a.test/?v=3"]

    class Items(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, at):
            return {"image": kit.picture(at), "label": at, "link": links[at]}

    listed = pandas.DataFrame({"path": [f"photos/ant/{at}.jpg" for at in range(3)], "label": range(3), "link": links})
    for data in (listed, listed.astype({"link": "category"}), Items()):
        table = predict(Linear(3), data, extras=["link"])
        assert list(table.link) == ["https://a.test/1", "https://a.test/2", links[2]]
    assert not any(b"hush" in path.read_bytes() for path in Path("kept").glob("*/*"))
