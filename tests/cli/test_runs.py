"""The user's own model, and what a run keeps: checkpoints, curves and scores."""

import os
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch
from commands import QUICK, curves, saved, scores
from omegaconf import OmegaConf, open_dict

import kit
from datamodules.cli.config import compose_config
from datamodules.cli.slurm import wait_for

KEY = "datamodules_command"
OWN = "model._target_=commands.Own"
LAST = "ckpt_path=run/checkpoints/last.ckpt"


@pytest.fixture
def common(images):
    return f"datamodule.data={images}", "datamodule.batch_size=8", *QUICK[1:]


def test_an_own_model_is_trained_and_evaluated_but_never_named_by_its_checkpoint(run, common):
    chosen = OWN, "+model.width=6", "+model.activation=Tanh", "+model.api_key=hush"
    run("train", *common, *chosen, "hydra.run.dir=run")
    assert saved("run")["state_dict"]["layers.4.weight"].shape == (4, 6)
    assert saved("run")["optimizer_states"][0]["param_groups"][0]["lr"] == 0.001  # as the config shows
    assert list(scores("run")) == ["val_loss", "size"] and saved("run", "best")
    assert not [path for path in Path("run").rglob("*.*") if b"hush" in path.read_bytes()]

    assert "name that class yourself" in run("evaluate", *common, LAST, fails=True)
    assert "++model.activation=" in run("evaluate", *common, LAST, OWN, fails=True)
    run("evaluate", *common, LAST, OWN, "+model.activation=Tanh", "output=val.csv", "hydra.run.dir=again")
    assert scores("again") == scores("run") and len(pd.read_csv("val.csv")) == 11
    assert pd.read_csv("again/classes.csv").samples.tolist() == [3, 3, 3, 2]


def test_settings_in_a_checkpoint_run_no_code(run, common):
    run("train", *common, QUICK[0], "hydra.run.dir=run")
    checkpoint = saved("run")
    settings = checkpoint[KEY]["settings"]
    settings["model._target_"] = "commands.Own"
    settings["model.embedding_size"] = {"_target_": "os.mkdir", "path": "ran"}
    settings["model.options"] = {"checkpoint_path": "a file that timm would open"}
    torch.save(checkpoint, "changed.ckpt")
    run("evaluate", *common, "ckpt_path=changed.ckpt", "hydra.run.dir=again")
    assert scores("again") == scores("run") and not Path("ran").exists()


def test_a_checkpoint_as_the_first_release_wrote_it(run, common):
    run("train", *common, QUICK[0], "augment.crop_pct=0.5", "hydra.run.dir=run")
    checkpoint = saved("run") | {"callbacks": {"ModelCheckpoint{'monitor': None}": {}}}
    del checkpoint["ClassificationDataModule"]["memory"], checkpoint["datamodules"]
    checkpoint[KEY] = {name: checkpoint[KEY][name] for name in ("version", "task", "settings")}
    torch.save(checkpoint, "old.ckpt")
    run("train", common[0], common[1], *QUICK[2:], "trainer.max_epochs=2", "ckpt_path=old.ckpt", "hydra.run.dir=on")
    assert saved("on")[KEY]["settings"] == checkpoint[KEY]["settings"] and saved("on")["global_step"] == 6


def test_a_model_of_the_other_lightning_package_with_callbacks_and_loggers(run, common, slurm, monkeypatch):
    pytest.importorskip("lightning")
    model = "model._target_=commands.in_the_other_package", "experiment=swin_finetune", "mixup=none"
    more = "+callbacks=[early_stopping,learning_rate]", "monitor=size", "monitor_mode=max", "trainer.max_epochs=9"
    logger = "+logger.mine._target_=pytorch_lightning.loggers.CSVLogger", "+logger.mine.save_dir=elsewhere"
    command = "train", *common, *model, *more, *logger, "callbacks.early_stopping.patience=1", "hydra.run.dir=run"
    run(*command)
    assert saved("run")["epoch"] == 1 and "lr-SGD" in curves("run")
    assert len(pd.read_csv(next(Path("elsewhere").rglob("metrics.csv")))) == len(curves("run"))
    assert "batch_size: 8" in next(Path("elsewhere").rglob("hparams.yaml")).read_text()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert "size: 4" in run(*command) and saved("run")["epoch"] == 1
    assert "val_loss" in run("evaluate", common[0], *QUICK[2:], model[0], LAST)  # without the preset's keys


def test_the_best_checkpoint_outlives_resumes(run, common):
    common = "train", *common, OWN, "+model.script=[3,5,nan,4,6]", "monitor=luck", "monitor_mode=max"
    run(*common, "trainer.max_epochs=3", "hydra.run.dir=run")
    assert (saved("run", "best")["epoch"], saved("run")["epoch"]) == (1, 2)
    assert "5 in epoch 1" in run(*common, "trainer.max_epochs=4", LAST, "hydra.run.dir=moved")
    assert (saved("moved", "best")["epoch"], saved("moved")["epoch"]) == (1, 3)
    run(*common, "trainer.max_epochs=5", LAST, "hydra.run.dir=run")
    earlier = curves("run")
    assert saved("run", "best")["epoch"] == 4 and len(earlier) == 5 * 4

    run(*common, "monitor_mode=min", "hydra.run.dir=run")  # a new run, which loses no curves either
    assert saved("run", "best")["epoch"] == 0 and len(curves("run")) == 4
    pd.testing.assert_frame_equal(pd.read_csv("run/logs/metrics-1.csv"), earlier)


def test_keys_that_an_interpolation_reads_are_known(run, common):
    own = "+name=mine", "+sizes={side:16}", "+model.base=0.01", "model.lr=${.base}", "+tag=a"
    run(
        "train",
        *common,
        QUICK[0],
        *own,
        "datamodule.image_size=${sizes.side}",
        "hydra.run.dir=${name}/${oc.select:tag}",
    )
    assert saved("mine/a")["lr_schedulers"][0]["base_lrs"][0] == 0.01

    Path("conf/experiment").mkdir(parents=True)
    text = (
        "# @package _global_\nside: 16\nname: a\ndatamodule: {image_size: '${side}'}\nhydra: {run: {dir: '${name}'}}\n"
    )
    Path("conf/experiment/mine.yaml").write_text(text)
    replaced = "check", "--config-dir=conf", "experiment=mine", *common[:3], "hydra.run.dir=elsewhere"
    assert "No faults" in run(*replaced)
    assert "no setting 'width'" in run(*replaced, "+width=3", fails=True)


def test_the_config_of_an_older_run_trains_again(run, common):
    config = compose_config([*common, QUICK[0]])
    with open_dict(config):
        del config["monitor"], config["callbacks"], config["model"]["_target_"]
    OmegaConf.save(config, "config.yaml")
    assert "val/accuracy" in run("train", f"--config-path={Path.cwd()}")


def test_a_stream_is_evaluated_with_its_labels(run, common):
    run("train", *common, QUICK[0], "hydra.run.dir=run")
    run(
        "evaluate",
        *common[1:],
        "datamodule.data={val:{_target_:commands.Stream}}",
        LAST,
        "output=val.csv",
        "hydra.run.dir=again",
    )
    table = pd.read_csv("val.csv")
    assert table.label.tolist() == kit.CLASSES * 3 and table.path.tolist() == list(range(12))
    assert (table.label == table.prediction).mean() == pytest.approx(scores("again")["val/accuracy"])


def test_ddp_spawn_keeps_its_scores(run, common):
    spawn = ("+trainer.strategy=ddp_spawn",)  # one child is enough to lose them in, and each costs an import
    assert "val/accuracy" in run("train", *common, QUICK[0], *spawn, "hydra.run.dir=run")
    run("evaluate", *common, "ckpt_path=run/checkpoints/best.ckpt", "hydra.run.dir=again")
    assert scores("run") == scores("again") and len(curves("run")) == 4


@pytest.fixture
def slurm(monkeypatch):
    """The variables of a job's one task, and an `scontrol` that notes its arguments."""
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> asked\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", os.getcwd(), prepend=os.pathsep)
    task = {"JOB_ID": 812, "JOB_NAME": "train", "NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0}
    for name, value in (task | {"ARRAY_JOB_ID": 810, "ARRAY_TASK_ID": 2}).items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


@pytest.mark.parametrize("when", ["step:4", "step:5"])
def test_a_requeued_job_goes_on_by_itself(run, common, slurm, monkeypatch, when):
    common = "train", *common, OWN, "trainer.max_epochs=3", "datamodule.num_workers=1", "datamodule.eval_batch_size=4"
    run(*common, "hydra.run.dir=whole")
    common += f"+callbacks.signal={{_target_:commands.Signal,{when}}}", "hydra.run.dir=runs/${now:%f}"
    assert run(*common, fails=True).endswith("75") and Path("asked").read_text() == "requeue 810_2\n"
    (folder,) = Path("runs").iterdir()
    assert saved(folder)["global_step"] == (5 if when == "step:4" else 6)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    run(*common)
    torch.testing.assert_close(saved(folder)["state_dict"], saved("whole")["state_dict"], rtol=0, atol=0)
    pd.testing.assert_frame_equal(curves(folder), curves("whole"))
    assert scores(folder) == scores("whole") and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def test_a_sweep_hands_the_signal_on(slurm):
    job = f"import os, signal, time; time.sleep(0.2); os.kill({os.getpid()}, signal.SIGUSR1); time.sleep(60)"
    assert wait_for(kit.start("-c", job)) == -signal.SIGUSR1


def test_a_job_trains_on_if_it_cannot_be_requeued_and_takes_no_other_jobs_checkpoint(run, common, slurm, monkeypatch):
    Path("scontrol").write_text("#!/bin/sh\nexit 1\n")
    common = "train", *common, OWN, "hydra.run.dir=run"
    with pytest.warns(match="Cannot requeue") as caught:
        run(*common, "+callbacks.signal={_target_:commands.Signal,step:0}", "trainer.max_epochs=2")
    assert saved("run")["global_step"] == 6 and sum("requeue" in str(each.message) for each in caught) == 1
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "3")
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    run(*common)
    assert saved("run")["global_step"] == 3
