"""Nothing of the user's is overwritten, and an earlier output is."""

import os
import shutil
import stat
from pathlib import Path

import pytest
from commands import QUICK, Own, curves, saved
from omegaconf import OmegaConf

import cases
import datamodules as d
import kit
from datamodules.cli.folders import Folders, tidying
from datamodules.writing.files import writing
from datamodules.writing.formats import has_our_format

OWN = "model._target_=commands.Own"


def table_of(data, **settings):
    return d.ClassificationDataModule(data, image_size=8, num_workers=0, **settings).predict(Own(4, 3), cases.trainer())


@pytest.mark.parametrize("attributes", [True, False])
def test_only_an_unchanged_output_is_replaced(monkeypatch, attributes):
    def write(name, text):
        with writing(Path(name)) as file:
            file.write(text)

    if not attributes:
        monkeypatch.delattr(os, "setxattr", raising=False)
    Path("list.txt").touch(0o600)
    Path("link.txt").symlink_to("list.txt")
    write("list.txt", "first")
    write("link.txt", "second")
    assert Path("list.txt").read_text() == "second" and stat.S_IMODE(os.stat("link.txt").st_mode) == 0o600
    Path("list.txt").write_text("edited")
    Path("folder.txt").mkdir()
    Path("predictions.csv").write_bytes(b"path,prediction\r\na.jpg,cat\r\n")
    for name in ("list.txt", "link.txt", "folder.txt", "predictions.csv"):
        with pytest.raises(d.SettingError, match=f"{name} already exists"):
            write(name, "third")
    assert Path("list.txt").read_text() == "edited"


def test_an_output_is_not_replaced_while_it_is_an_input(images):
    first = table_of(images / "val")
    for name in ("a.csv", "a.parquet", "a.npz"):
        first.save(name)
        first.save(shutil.copyfile(name, f"copy of {name}"))  # which has no seal
    for name in kit.CLASSES:
        kit.save(f"download/images/{name}.jpg")
    with writing(Path("download/labels.csv")) as file:
        file.write("path,label\n" + "".join(f"images/{name}.jpg,{name}\n" for name in kit.CLASSES))
    os.link("download/labels.csv", "linked.csv")
    table = table_of("download")
    for name in ("download/labels.csv", "linked.csv"):
        with pytest.raises(d.SettingError, match="data's own files"):
            table.save(name)
    del table
    first.save("download/labels.csv")


def test_runs_share_a_folder_and_lose_nothing(run, images):
    common = f"datamodule.data={images}", "datamodule.batch_size=8", *QUICK[1:], OWN, "hydra.run.dir=run"
    run("train", *common)
    first = {name: Path("run", name).read_bytes() for name in ("checkpoints/best.ckpt", "config.yaml", "scores.json")}
    assert "best-1.ckpt" in run(
        "train", *common, "seed=1", "trainer.max_epochs=2", "+model.script=[5,3]", "monitor=luck", "monitor_mode=max"
    )
    assert all(Path("run", name.replace(".", "-1.")).read_bytes() == content for name, content in first.items())

    os.chmod("run/checkpoints/last.ckpt", 0o600)
    whole, best = curves("run"), "ckpt_path=run/checkpoints/best.ckpt"
    run("train", *common, "seed=1", "trainer.max_epochs=2", "+model.script=[5,3]", best)
    assert curves("run").equals(whole) and saved("run")["epoch"] == 1 and len(os.listdir("run/checkpoints")) == 4
    assert stat.S_IMODE(os.stat("run/checkpoints/last.ckpt").st_mode) == 0o600

    run("evaluate", *common, best, "output=run/val.csv")
    Path("copies").mkdir()
    copies = [shutil.copyfile(path, Path("copies", path.name)) for path in Path("run").glob("**/*[a-z].[!c]*")]
    copies += [shutil.copyfile(path, Path("copies", path.name)) for path in Path("run").glob("**/*[a-z].csv")]
    assert len(copies) == 8 and [path for path in copies if not has_our_format(path)] == []

    Path("run/config.yaml").write_text("seed: 1\n")
    assert "config.yaml already exists" in run("train", *common, fails=True)
    assert len(os.listdir("run/checkpoints")) == 4


def test_each_run_has_its_own_folder_and_leaves_no_empty_one(run, images):
    preview = "preview", f"datamodule.data={images}", "datamodule.batch_size=8", "plot=classes"
    Path("runs/same").mkdir(parents=True)
    signed = "model.options={url:'https://a.test/?sig=hush'}", "hydra.output_subdir=.hydra"
    run(*preview, "hydra.run.dir=runs/${now:same}", *signed)
    assert [str(path) for path in Path("runs").glob("*/*")] == ["runs/same-2/classes.png"]
    run(*preview, "output=runs/same-2/classes.png")
    assert os.listdir() == ["runs"]


def test_a_sweep_saves_no_credentials_of_a_config_file():
    hydra = {"sweep": {"dir": "sweep"}, "overrides": {"hydra": []}}
    config = OmegaConf.create({"hydra": hydra, "datamodule": {"data": "https://a.test/a.csv?sig=hush"}})
    with tidying():
        Folders().on_multirun_start(config)
    assert config.datamodule.data == "https://a.test/a.csv"


def test_a_test_set_picks_no_checkpoint(run, images):
    twice = f"datamodule.data={{train:{images}/train,val:{images}/val,test:{images}/val}}", OWN, *QUICK[1:]
    assert "would choose on the test set" in run("train", *twice, "monitor=val_loss", fails=True)
    run("train", *twice, "datamodule.batch_size=16", "hydra.run.dir=twice")
    roles = f"datamodule.data={{train:{images}/train,query:{images}/val,gallery:{images}/train}}"
    output = run("train", "datamodule=retrieval", roles, *QUICK, "datamodule.batch_size=16", "hydra.run.dir=roles")
    assert os.listdir("twice/checkpoints") == os.listdir("roles/checkpoints") == ["last.ckpt"] and "test/mAP" in output
