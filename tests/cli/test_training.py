import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from commands import QUICK, curves, saved, scores
from sklearn import metrics

import kit
from datamodules import synthetic
from datamodules.cli.checkpoints import restore
from datamodules.cli.config import compose_config


def test_train_learns_and_evaluate_agrees_on_two_processes(run):
    data = f"datamodule.data={synthetic.images('data', 41)}"
    run("train", "experiment=demo", data, *QUICK, "trainer.max_epochs=6", "model.lr=0.005", "hydra.run.dir=run")
    assert scores("run")["val/accuracy"] > 0.45  # of six classes
    evaluate = (
        "evaluate",
        data,
        "ckpt_path=run/checkpoints/last.ckpt",
        "datamodule.eval_batch_size=7",
        "trainer.enable_progress_bar=false",
    )
    run(*evaluate, "output=one.csv", "hydra.run.dir=one")
    output = run(*evaluate, "trainer.devices=2", "+trainer.strategy=ddp_fork", "output=two.csv", "hydra.run.dir=two")
    one, two = ([row[:3] for row in csv.reader(Path(name).read_text().splitlines())] for name in ("one.csv", "two.csv"))
    assert one == two and len(one) == 61 and scores("one") == scores("two") == scores("run")
    assert np.mean([label == predicted for _, label, predicted in one[1:]]) == pytest.approx(
        scores("one")["val/accuracy"]
    )
    truth, predicted = zip(*(row[1:] for row in one[1:]))
    counts = pd.read_csv("two/confusion.csv", index_col=0)
    assert (counts.to_numpy() == metrics.confusion_matrix(truth, predicted, labels=list(counts.index))).all()
    assert "Warning" not in output and Path("two/mistakes.png").exists()


@pytest.mark.filterwarnings("ignore::datamodules.DataWarning")
def test_the_commands_count_and_report_what_has_no_answer(run, images):
    shutil.copytree(images, "data")
    Path("data/val/ant/0.jpg").write_text("no picture")
    run("train", "datamodule.data=data", *QUICK, "datamodule.batch_size=8", "hydra.run.dir=run")
    evaluate = "evaluate", "datamodule.data=data", "ckpt_path=run/checkpoints/last.ckpt"
    assert "unreadable files: 1" in run(*evaluate, "output=rows.csv", "hydra.run.dir=one")
    rows = pd.read_csv("rows.csv")
    assert scores("run") == scores("one") and len(rows) == 11
    assert scores("one") == {
        "val/accuracy": pytest.approx((rows.label == rows.prediction).mean()),
        "unreadable files": 1,
    }
    checkpoint = torch.load("run/checkpoints/last.ckpt", weights_only=False)
    next(iter(checkpoint["state_dict"].values())).fill_(torch.nan)
    torch.save(checkpoint, "run/checkpoints/last.ckpt")
    run(*evaluate, "hydra.run.dir=two")
    assert scores("two") == {"val/accuracy": 0, "unreadable files": 1, "NaN outputs": 10}


def test_video_learns_motion(run):
    data = f"datamodule.data={synthetic.videos('data', 16)}"
    run(
        "train",
        "experiment=demo_video",
        data,
        *QUICK,
        "trainer.max_epochs=20",
        "model.lr=0.005",
        "trainer.check_val_every_n_epoch=20",
        "datamodule.cache=raw",
        "datamodule.cache_dir=cache",
        "hydra.run.dir=run",
    )
    assert scores("run")["val/accuracy"] >= 0.9


def test_resuming_gives_the_same_weights_and_keeps_the_curves(run, images):
    common = "train", f"datamodule.data={images}", *QUICK, "datamodule.batch_size=4", "trainer.max_epochs=2"
    run(*common, "hydra.run.dir=whole")
    stop = "+trainer.callbacks=[{_target_:commands.Stop,step:10}]"
    run(*common, "save_every=3", stop, "hydra.run.dir=cut", fails=True)
    assert saved("cut")["global_step"] == 9
    with open("cut/logs/metrics.csv", "a") as file:
        file.write("1,10,0.")  # as a job that is killed may leave it
    run(*common, "ckpt_path=cut/checkpoints/last.ckpt", "hydra.run.dir=cut")
    torch.testing.assert_close(saved("whole")["state_dict"], saved("cut")["state_dict"], rtol=0, atol=0)
    pd.testing.assert_frame_equal(curves("cut"), curves("whole"))
    run(*common, "ckpt_path=cut/checkpoints/last.ckpt", "hydra.run.dir=finished")
    assert scores("finished") == scores("whole")


def test_retrieval_saves_embeddings(run, images):
    common = "datamodule=retrieval", f"datamodule.data={images}", *QUICK, "datamodule.batch_size=8"
    run("train", *common, "hydra.run.dir=run")
    run("evaluate", *common, "ckpt_path=run/checkpoints/last.ckpt", "output=e.npz", "hydra.run.dir=scored")
    stored = np.load("e.npz")
    assert len(stored["embeddings"]) == 11 and stored["paths"].tolist() == sorted(map(str, images.glob("val/*/*")))
    assert "protocol=class" in Path("scored/scores.txt").read_text()
    assert scores("scored")["test/mAP"] == scores("run")["val/mAP"]
    run("preview", *common, "ckpt_path=run/checkpoints/last.ckpt", "refine=query_expansion", "output=results.png")
    assert Path("results.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    "overrides",
    [
        (
            "experiment=simmim",
            "datamodule.image_size=64",
            "++model.options={window_size:2,depths:[1,1,1,1],embed_dim:24}",
        ),
        (
            "experiment=mobilevit",
            "model.name=mobilevit_xxs",
            "datamodule.image_size=64",
            "sampler.min_size=32",
            "sampler.max_size=96",
            "datamodule.batch_size=6",
        ),
        ("experiment=swin_finetune", "datamodule.image_size=64", "+model.options={depths:[1,1,1,1],embed_dim:24}"),
        (
            "sampler=multi_scale",
            "model.name=test_vit",
            "datamodule.image_size=64",
            "sampler.min_size=48",
            "sampler.max_size=64",
            "sampler.divisor=16",
        ),
        ("experiment=kinetics", "model.name=test_resnet", "datamodule.image_size=32"),
    ],
    ids=lambda overrides: overrides[0],
)
def test_presets_train(run, media, overrides):
    data = f"datamodule.data={media / ('videos' if 'kinetics' in overrides[0] else 'images')}"
    run("train", data, *QUICK[2:], "model.pretrained=false", "datamodule.batch_size=8", *overrides, "hydra.run.dir=run")
    checkpoint = torch.load("run/checkpoints/last.ckpt")
    moments = [state["exp_avg"] for state in checkpoint["optimizer_states"][0]["state"].values()]
    assert checkpoint["global_step"] and moments[0].isfinite().all() and any(moment.any() for moment in moments)
    assert np.isfinite(list(scores("run").values())).all()


@pytest.mark.long
def test_a_sweep_on_two_devices_with_the_users_own_configs(run, images):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/mine.yaml").write_text(
        f"# @package _global_\ndatamodule: {{data: {images}, batch_size: 4}}\n"
    )
    sweep = "--multirun", "--config-dir=mine", "experiment=mine", "trainer.devices=2,1", "+name=sweep"
    output = run("train", *sweep, "hydra.sweep.dir=${name}", *QUICK)
    assert output.count("over 2 devices") == 1 and output.count("val/accuracy") == 2
    assert sorted(map(str, Path().rglob("last.ckpt"))) == [f"sweep/{job}/checkpoints/last.ckpt" for job in range(2)]
    assert [saved(f"sweep/{job}")["global_step"] for job in range(2)] == [29 // 8, 29 // 4]


def test_the_config_can_be_printed(run):
    assert "num_frames: 16" in run("train", "datamodule=video", "--cfg", "job")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "Did you mean 'train'"),
        (["train", "datamodule.data=nowhere"], "nowhere does not exist"),
        (["train", "augment.hflip=2"], "hflip=2 must be a number"),
        (["train", "+datamodule.batchsize=2"], "Did you mean 'batch_size'"),
        (["train", "datamodule.batchsize=2"], "Did you mean 'datamodule.batch_size'"),
        (["train", "+batch_size=2"], "no setting 'batch_size'. Did you mean 'datamodule.batch_size'"),
        (["check", "+model.weight_decy=0"], "Did you mean 'model.weight_decay'"),
        (["train", *QUICK, "+trainer.max_epoch=2"], "Did you mean 'max_epochs'"),
        (["train", *QUICK, "+callbacks=early_stopping", "+callbacks.early_stopping.patient=1"], "mean 'patience'"),
        (["train", *QUICK, "+callbacks.stop.patience=1"], "Give each object a `_target_`"),
        (["train", *QUICK, "monitor=val/luck"], "Set monitor_mode"),
        (["train", *QUICK, "monitor=val/acc", "datamodule.batch_size=16"], "Did you mean 'val/accuracy'"),
        (["train", *QUICK, "datamodule.target=none"], "no labels to learn"),
        (["train", "model._target_=commands.Nowhere"], "Cannot import model._target_"),
        (["train", "model._target_=torch.nn.ReLU"], "Name a LightningModule"),
        (["train", "model._target_=commands.Own", "+model.widht=2"], "Did you mean 'width'"),
        (["train", "model._target_=commands.Own", "model.warmup=0.1"], "no argument 'warmup'"),
        (["train", "model.name=resnet81"], "Did you mean"),
        (["train", "model.name=test_resnet"], "larger than the 29 training samples"),
        (
            ["train", "model.name=mixer_s32_224", "sampler=multi_scale", "datamodule.batch_size=4"],
            "takes one input size",
        ),
        (
            [
                "train",
                "model.name=eva02_tiny_patch14_224",
                "sampler=multi_scale",
                "datamodule.batch_size=4",
                *QUICK[2:],
            ],
            "set sampler.divisor=14",
        ),
        (["train", "ckpt_path=none.ckpt"], "is not a file"),
        (["evaluate"], "no weights to evaluate"),
    ],
)
def test_mistakes_print_a_message_not_a_stack(run, images, words, message):
    output = run(words[0], f"datamodule.data={images}", *words[1:], fails=True)
    assert message in output and "Traceback" not in output


def test_training_without_a_validation_split_is_quiet(run, images, recwarn):
    output = run("train", f"datamodule.data={images / 'train'}", "datamodule.batch_size=8", *QUICK)
    assert "Checkpoint:" in output and "val/accuracy" not in output
    assert not [warning for warning in recwarn if "Total length" in str(warning.message)]


@pytest.mark.long
def test_a_small_model_segments_the_generated_shapes(run):
    data = f"datamodule.data={synthetic.masks('shapes', 160)}"
    common = "experiment=demo_segmentation", data, "datamodule.num_workers=0"
    run("train", *common, "datamodule.batch_size=8", "hydra.run.dir=run")
    score = json.loads(Path("run/scores.json").read_text())["val/mean_iou"]
    assert score >= 0.8
    run("evaluate", "datamodule=segmentation", data, "ckpt_path=run/checkpoints/last.ckpt", "hydra.run.dir=again")
    assert json.loads(Path("again/scores.json").read_text())["val/mean_iou"] == pytest.approx(score, abs=1e-3)
    assert pd.read_csv("again/classes.csv").iou.mean() == pytest.approx(score, abs=1e-3)
    kit.save("shapes/masks/val/0001.png", kit.regions(0, 9, 9))
    Path("shapes/masks/val/0002.png").unlink()
    output = run("check", *common, "output=bad.txt", fails=True)
    assert "is 9 x 9 pixels" in output and "it has no mask" in output
    assert "No faults" in run("check", *common, "datamodule.exclude=bad.txt")


def test_regression_over_folds_and_then_on_new_files(run):
    rows = []
    for number in range(48):
        kit.save(f"data/{number}.jpg", kit.picture(number, 32, 32) // 4 + number * 4)
        rows.append(f"{number}.jpg,{'' if number == 5 else 1000.5 + number},p{number % 12}")
    Path("data/list.csv").write_text("\n".join(["file,brightness,patient", *rows]))
    common = "model.name=test_resnet", "datamodule.image_size=32", "datamodule.batch_size=8", "datamodule.num_workers=0"
    data = "datamodule.data=data/list.csv", "+datamodule.columns.label=brightness", "datamodule.extras=[patient]"
    data += "datamodule.folds=2", "datamodule.group_by=patient"
    long = "trainer.max_epochs=25", "trainer.check_val_every_n_epoch=25"
    for fold in range(2):
        run("train", *common, *data, *long, f"datamodule.fold={fold}", "model.lr=0.01", f"hydra.run.dir=runs/{fold}")
    errors = [json.loads(Path(f"runs/{fold}/scores.json").read_text())["val/mae"] for fold in range(2)]
    assert max(errors) < 6 and errors[0] != errors[1]  # guessing the mean gives 12

    weights = "ckpt_path=runs/0/checkpoints/last.ckpt"
    run("evaluate", *common, *data, weights, "output=val.csv")
    table = pd.read_csv("val.csv")
    assert list(table) == ["path", "brightness", "predicted brightness", "patient", "error"] and len(table) == 24
    assert (table.brightness - table["predicted brightness"]).abs().mean() == pytest.approx(errors[0], abs=0.01)
    kit.save("new/a.jpg", kit.picture(0, 32, 32) // 4 + 96)
    run("evaluate", *common, "datamodule.data=new", weights, "output=new.csv")
    assert pd.read_csv("new.csv")["predicted brightness"].item() == pytest.approx(1024.5, abs=10)


@pytest.mark.parametrize("target", ["multilabel", "value"])
def test_several_targets_are_learnt_and_scored_as_scikit_learn_does(run, target):
    rows = []
    for number in range(41):
        red, green = number % 2, number // 2 % 2
        kit.save(f"data/{number}.png", kit.picture(number, 32, 32) // 4 + np.uint8([red * 150, green * 150, 0]))
        rows.append(f"{number}.png,{red},{green}" if target == "multilabel" else f"{number}.png,{red}.5,{green}00.5")
    Path("data/list.csv").write_text("\n".join(["file,red,green", *rows]))
    data = "datamodule.data=data/list.csv", "+datamodule.columns.label=[red,green]", f"datamodule.target={target}"
    data += "datamodule.val_split=0.3", "datamodule.batch_size=7", "augment=none"
    run("train", *data, *QUICK, "trainer.max_epochs=6", "model.lr=0.01", "hydra.run.dir=run")
    dm, model = restore(compose_config([*data, *QUICK, "ckpt_path=run/checkpoints/last.ckpt"]))
    batches = list(dm.val_dataloader())
    truth = torch.cat([batch.labels for batch in batches])
    outputs = torch.cat([model.eval()(batch.inputs) for batch in batches]).detach()
    if target == "multilabel":
        expected = {"mAP": metrics.average_precision_score(truth, outputs)}
        expected["f1"] = metrics.f1_score(truth, outputs >= 0, average="macro")
    else:
        expected = {"mae": metrics.mean_absolute_error(truth, outputs), "r2": metrics.r2_score(truth, outputs)}
        expected["mse"] = metrics.mean_squared_error(truth, outputs)
        expected["mae/green"] = metrics.mean_absolute_error(truth[:, 1], outputs[:, 1])
    assert {name: scores("run")[f"val/{name}"] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert next(iter(scores("run"))) == f"val/{next(iter(expected))}" and expected.get("mAP", expected.get("r2")) > 0.6
    if target == "multilabel":
        run("evaluate", *data, *QUICK, "ckpt_path=run/checkpoints/last.ckpt", "output=val.csv")
        table, names = pd.read_csv("val.csv", keep_default_na=False), np.array(dm.classes)
        assert list(table)[:5] == ["path", "label", "prediction", "confidence", "predicted labels"]
        assert list(table.prediction) == list(names[outputs.argmax(1)])
        assert np.allclose(table.confidence, outputs.sigmoid().amax(1), atol=1e-4)
        assert list(table["predicted labels"]) == ["|".join(names[row]) for row in outputs.numpy() >= 0]
