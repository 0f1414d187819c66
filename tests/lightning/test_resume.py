import random
import shutil
import tarfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint, OnExceptionCheckpoint

import cases
import datamodules as d
import kit
from cases import Recorder, trainer

CASE = "classification-default"
LOOPS = {
    "epochs": {"max_epochs": 2},
    "steps": {"max_steps": 11},
    "accumulation": {"max_epochs": 2, "accumulate_grad_batches": 3},
    "batch_limit": {"max_epochs": 3, "limit_train_batches": 3},
    "mid_epoch_validation": {"max_epochs": 2, "val_check_interval": 3, "limit_val_batches": 1},
    "validation_by_step": {"max_steps": 12, "val_check_interval": 5, "check_val_every_n_epoch": None},
    "reloading": {"max_epochs": 2, "reload_dataloaders_every_n_epochs": 1},
    "no_validation": {"max_epochs": 2, "limit_val_batches": 0},
    "steps_without_validation": {"max_steps": 16, "limit_val_batches": 0},
    "rare_validation": {"max_epochs": 3, "max_steps": 20, "check_val_every_n_epoch": 2},
}


class AsksInSetup(Recorder):
    def setup(self, stage):
        self.estimated = self.trainer.estimated_stepping_batches


@pytest.fixture(params=["usual", "late", "asked_in_setup"])
def order(request):
    """Makes a model and a Trainer's options. The last two count the loader before the checkpoint is read."""
    strategy = cases.ORDERS.get(request.param, cases.ORDERS["usual"])
    kind = AsksInSetup if request.param == "asked_in_setup" else Recorder
    return lambda: (kind(estimate=True), LOOPS["epochs"] | {"strategy": strategy()})


def resume(media, order, path, **settings):
    model, loop = order()
    return fit(media, loop, path=path, model=model, **settings)


def fit(media, loop, *callbacks, path=None, case=CASE, model=None, **settings):
    model = model or Recorder()
    dm = cases.build(case, media, **{"global_batch_size": 4} | settings)
    saves = any(isinstance(callback, pl.callbacks.Checkpoint) for callback in callbacks)
    trainer(callbacks=list(callbacks), enable_checkpointing=saves, **loop).fit(model, dm, ckpt_path=path)
    return model


@pytest.mark.parametrize("estimate", [False, True])
@pytest.mark.parametrize("loop", LOOPS.values(), ids=LOOPS)
def test_every_checkpoint_resumes_to_the_same_batches_and_weights(media, loop, estimate):
    saver = cases.SaveEverywhere()
    whole = fit(media, loop, saver, model=Recorder(estimate=estimate))
    assert not estimate or whole.estimated == whole.global_step
    for number, (path, done) in enumerate(saver.saved.items()):
        late = {"strategy": cases.RestoresLate()} if estimate and number % 2 else {}
        resumed = fit(media, loop | late, path=path, model=Recorder(estimate=estimate))
        assert resumed.trained == whole.trained[done:], path
        assert resumed.weight == whole.weight, path
        assert not resumed.trained or resumed.current_epoch == whole.current_epoch, path


@pytest.mark.parametrize("case", ["classification-growing", "video-variable_sequence", "retrieval-interleave"])
def test_model_checkpoint_resumes_other_samplers_with_workers(media, case):
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    whole = fit(media, LOOPS["epochs"], saver, case=case)
    for done in (2, len(whole.trained) - 2):
        assert (
            fit(media, LOOPS["epochs"], path=f"step={done}.ckpt", case=case, num_workers=2).trained
            == whole.trained[done:]
        )


@pytest.mark.parametrize(
    ("window", "fail_at", "applied"), [(1, 0, 0), (1, 4, 4), (1, 6, 6), (1, 7, 7), (3, 5, 3), (3, 6, 6), (3, 9, 7)]
)
def test_a_checkpoint_saved_on_an_exception_loses_no_batch(media, window, fail_at, applied):
    loop = {"max_epochs": 2, "accumulate_grad_batches": window}
    whole = fit(media, loop)
    with pytest.raises(RuntimeError, match="planned"):
        fit(media, loop, OnExceptionCheckpoint("."), model=Recorder(fail_at=fail_at))
    resumed = fit(media, loop, path="on_exception.ckpt")
    assert resumed.trained == whole.trained[applied:]
    assert resumed.weight == whole.weight


@pytest.mark.parametrize("stop", [3, 7, 9])
def test_a_finished_run_can_be_extended(media, stop):
    whole, first = fit(media, {"max_epochs": 3}), fit(media, {"max_steps": stop})
    first.trainer.save_checkpoint("end.ckpt")
    assert first.trained + fit(media, {"max_epochs": 3}, path="end.ckpt").trained == whole.trained


def test_a_run_stopped_on_an_epochs_last_batch_and_again_trains_no_extra_epoch(media):
    loop = {"max_epochs": 3, "limit_train_batches": 6}
    whole = fit(media, loop, cases.SaveEverywhere("first"))
    fit(media, loop, cases.SaveEverywhere("second"), path="first/step-6.ckpt")
    last = fit(media, loop, path="second/step-2.ckpt")
    assert last.global_step == 18 and last.trained == whole.trained[8:]


@pytest.mark.parametrize("window", [1, 3])
@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 9}], ids=["epochs", "steps"])
@pytest.mark.parametrize("validates", [0, 1])
@pytest.mark.long
def test_chains_of_interruptions_add_up_to_an_uninterrupted_run(media, limit, window, validates):
    loop = limit | {"accumulate_grad_batches": window, "limit_val_batches": validates, "num_sanity_val_steps": 0}
    whole, rng = fit(media, loop), random.Random(window + validates)
    for chain, interruptions in enumerate([1, 2, 2, 3, 3, 4, 4]):
        path, trained = None, []
        for number in range(interruptions):
            saver = cases.SaveEverywhere(f"{chain}-{number}")
            model = fit(media, loop, saver, path=path, model=Recorder(estimate=rng.random() < 0.5))
            # The ends of epochs are where counting goes wrong, so they are drawn more often.
            ends = [path for path, done in saver.saved.items() if (len(trained) + done) % 7 == 0]
            if saver.saved:
                path = rng.choice(ends[:3] + list(saver.saved)[:6])
                trained += model.trained[: saver.saved[path]]
        last = fit(media, loop, path=path)
        assert trained + last.trained == whole.trained, path
        assert (last.weight, last.global_step) == (whole.weight, whole.global_step), path


@pytest.mark.parametrize("size", [2, 8])
def test_another_batch_size_goes_on_from_the_same_sample(media, size, order):
    whole = fit(media, LOOPS["epochs"], cases.SaveEverywhere())
    with pytest.warns(d.DataWarning, match=f"was 4 and is now {size}"):
        resumed = resume(media, order, "step-3.ckpt", global_batch_size=size)
    planned, seen = ([index for step in steps for index, _ in step] for steps in (whole.trained, resumed.trained))
    assert seen[:16] == planned[12:28]
    assert seen[16:40] == planned[28:52]
    assert len(resumed.trained) == 17 // size + 29 // size


def test_changed_data_is_refused_or_restarts_the_epoch(media, tmp_path, order):
    shutil.copytree(media / "images", tmp_path / "images")
    whole = fit(media, LOOPS["epochs"], cases.SaveEverywhere())
    assert resume(tmp_path, order, "step-9.ckpt").trained == whole.trained[9:]  # moved is not changed
    kit.save(tmp_path / "images/train/ant/new.jpg")
    with pytest.raises(d.DataModulesError, match=r"(?s)training samples: saved 29, now 30.*on_changed_data"):
        resume(tmp_path, order, "step-9.ckpt")
    restarted = resume(tmp_path, order, "step-9.ckpt", on_changed_data="restart")
    assert restarted.trained == fit(tmp_path, LOOPS["epochs"]).trained[7:]


def write_shard(path, number):
    """Only the pixels differ from one shard to the next."""
    files = [kit.save(f"{row}.png", kit.picture(10 * number + row, 8, 8)) for row in range(4)]
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".parquet":
        rows = {"image": [file.read_bytes() for file in files], "label": ["a", "b"] * 2}
        return pyarrow.parquet.write_table(pa.table(rows), path)
    with tarfile.open(path, "w") as tar:
        for file, label in zip(files, "abab"):
            tar.add(file, f"{label}/{file}")


@pytest.mark.parametrize("kind", ["parquet", "tar"])
def test_a_state_tells_shards_apart_but_follows_them_when_they_move(kind):
    def loader(*paths):
        data = {"train": [f"{path}.{kind}" for path in paths]}
        return d.ClassificationDataModule(data, batch_size=2, image_size=8, num_workers=0).train_dataloader()

    for number, name in enumerate(["a/0", "a/1", "b/0", "b/1"]):
        write_shard(Path(f"{name}.{kind}"), number)
    batches = iter(first := loader("a/0", "a/1"))
    next(batches)
    state, rest = first.state_dict(), kit.epoch(batches)
    for other in (["b/0", "b/1"], ["a/0", "b/1"], ["a/1", "a/0"]):
        with pytest.raises(d.DataError, match="digest of their shards"):
            loader(*other).load_state_dict(state)
    shutil.move("a", "moved")
    shutil.move(f"moved/1.{kind}", f"moved/renamed.{kind}")
    older = state | {"identity": {name: value for name, value in state["identity"].items() if "shards" not in name}}
    for saved in (state, older):
        (moved := loader("moved/0", "moved/renamed")).load_state_dict(saved)
        assert kit.epoch(moved) == rest


def test_the_checkpoint_brings_its_seed_and_class_map(media, tmp_path):
    pl.seed_everything(5)
    whole = fit(media, LOOPS["epochs"], cases.SaveEverywhere())
    pl.seed_everything(6)
    assert fit(media, LOOPS["epochs"], path="step-2.ckpt").trained == whole.trained[2:]
    assert fit(media, LOOPS["epochs"]).trained != whole.trained
    kit.save(tmp_path / "few/dog/0.jpg")
    dm = d.ClassificationDataModule({"test": tmp_path / "few"}, image_size=20, num_workers=0)
    trainer().test(Recorder(), dm, ckpt_path="step-2.ckpt", verbose=False)
    assert dm.classes == kit.CLASSES and next(iter(dm.test_dataloader())).labels.tolist() == [3]


def test_kill_9(media):
    script = (
        "import cases, pytorch_lightning as pl, sys;"
        "saver = pl.callbacks.ModelCheckpoint('.', 'last', every_n_train_steps=2, enable_version_counter=False);"
        f"dm = cases.build({CASE!r}, sys.argv[1], global_batch_size=4, num_workers=2);"
        "cases.trainer(max_epochs=2, callbacks=saver, enable_checkpointing=True).fit(cases.Recorder(kill_at=11), dm)"
    )
    kit.python("-c", script, media, code=-9)  # returns only once the orphaned workers have closed their output
    assert fit(media, LOOPS["epochs"], path="last.ckpt").trained == fit(media, LOOPS["epochs"]).trained[10:]


def test_hard_negatives_survive_resume(media):
    class Miner(Recorder):
        def on_train_epoch_end(self):
            generator = torch.Generator().manual_seed(self.current_epoch)
            self.trainer.datamodule.set_hard_negatives(torch.randint(29, (29, 1), generator=generator))

    loop, case = {"max_epochs": 3}, "retrieval-default"
    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=1, save_top_k=-1)
    ends = ModelCheckpoint(".", "end-{step}", save_on_train_epoch_end=True, save_top_k=-1)
    whole, plain = fit(media, loop, saver, ends, case=case, model=Miner()), fit(media, loop, case=case)
    assert whole.trained[:7] == plain.trained[:7] and whole.trained[7:] != plain.trained[7:]
    for name, done in (("step=3", 3), ("end-step=7", 7), ("step=10", 10), ("end-step=14", 14)):
        assert fit(media, loop, path=f"{name}.ckpt", case=case, model=Miner()).trained == whole.trained[done:], name


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((kit.picture(number), number % 3) for number in range(18))


def test_a_stream_of_unknown_length_resumes(order):
    def run(*callbacks, path=None):
        (model, loop), dm = order(), d.ClassificationDataModule(Stream(), batch_size=4, image_size=16, num_workers=0)
        trainer(callbacks=list(callbacks), **loop).fit(model, dm, ckpt_path=path)
        return model.trained

    whole = run(cases.SaveEverywhere())
    for name in ("step-2", "step-4", "epoch-4", "step-6"):
        assert len(whole) == 8 and run(path=f"{name}.ckpt") == whole[int(name[-1]) :], name
