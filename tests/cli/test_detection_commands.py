import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from commands import QUICK, scores
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import kit
from datamodules import SettingError, synthetic
from datamodules.cli.config import build_datamodule, compose_config
from datamodules.cli.models import build_model

TASK = "datamodule=detection", "datamodule.num_workers=0", "trainer.enable_progress_bar=false"
TWO = "trainer.devices=2", "+trainer.strategy=ddp_fork"
LAST = "ckpt_path=run/checkpoints/last.ckpt"


def edit(path, change):
    change(content := json.loads(Path(path).read_text()))
    Path(path).write_text(json.dumps(content))


@pytest.mark.long
def test_a_small_detector_finds_the_generated_shapes(run):
    data = f"datamodule.data={synthetic.objects('shapes')}"
    shorter = "trainer.max_epochs=3", "trainer.check_val_every_n_epoch=3"
    run("train", "experiment=demo_detection", data, *TASK[1:], *shorter, "hydra.run.dir=run")
    assert scores("run")["val/mAP_50"] > 0.7 and "val/mAP_large" not in scores("run")

    run("evaluate", *TASK, data, LAST, "output=val.json", "hydra.run.dir=again")
    assert scores("again") == pytest.approx(scores("run"), abs=1e-3)
    truth = COCO("shapes/annotations/instances_val.json")
    truth.dataset["info"] = {}
    judge = COCOeval(truth, truth.loadRes("val.json"), "bbox")
    judge.evaluate(), judge.accumulate(), judge.summarize()
    assert [scores("again")[f"val/{name}"] for name in ("mAP", "mAP_50")] == pytest.approx(judge.stats[:2], abs=1e-6)
    assert pd.read_csv("again/classes.csv").AP.mean() == pytest.approx(judge.stats[0])
    assert Image.open("again/mistakes.png").width > 100

    Path("new").mkdir()
    shutil.copy("shapes/val/0003.jpg", "new")
    run("predict", *TASK, "datamodule.data=new", LAST, "output=new.json")
    new, known = (pd.read_json(name).query("image_id == 3").head(3) for name in ("new.json", "val.json"))
    assert list(new.category_id) == list(known.category_id) and np.allclose([*new.bbox], [*known.bbox], atol=0.01)


def test_an_own_model_keeps_its_style_classes_and_tiles_on_two_processes(run):
    own = *TASK, f"datamodule.data={synthetic.objects('shapes', 10)}", "model._target_=commands.Colours"
    settings = "datamodule.style=plain", "datamodule.classes=[triangle,square,circle]", "datamodule.tiles={size:96}"
    run("train", *own, *settings, "datamodule.batch_size=4", "trainer.max_epochs=1", "hydra.run.dir=run")
    assert "tiles of the val split" in run("evaluate", *own, LAST, *TWO, "output=val.csv", "hydra.run.dir=again")
    assert scores("again")["val/mAR"] == pytest.approx(scores("run")["mAR"]) and scores("run")["mAR"] > 0.8
    assert [Path(path).name for path in pd.read_csv("val.csv").path] == ["0000.jpg", "0001.jpg"]
    twice = "ckpt_path=[run/checkpoints/last.ckpt,run/checkpoints/best.ckpt]"
    assert "boxes cannot be averaged" in run("predict", *own, twice, fails=True)
    assert "cannot take datamodule.style=plain" in run("train", *own[:-1], *settings, fails=True)


def built(*overrides):
    config = compose_config([*TASK, "model.name=test_resnet", "datamodule.batch_size=1", *overrides])
    return build_model(config, dm := build_datamodule(config), 4), dm


def test_the_built_in_detector_follows_the_data():
    def crowd(coco):
        coco["annotations"] += [
            coco["annotations"][0] | {"id": 100 + at, "bbox": [at / 2, 0, 9, 9]} for at in range(120)
        ]

    assert built(f"datamodule.data={synthetic.objects('shapes', 2)}", "augment=none")[1].image_size == 640
    masked, dm = built("datamodule.data=shapes", "datamodule.instance_masks=true", "datamodule.image_size=64")
    assert "loss_mask" in masked.network(*next(iter(dm.train_dataloader())))

    with pytest.raises(SettingError, match="a multiple of 16"):
        built("datamodule.data=shapes", "model.name=test_vit", "datamodule.image_size=100")

    edit("shapes/annotations/instances_train.json", crowd)
    trained, new = built("datamodule.data=shapes")[0], built("datamodule.data={predict:shapes/val}")[0]
    torch.nn.init.constant_(trained.network.head.classification_head.cls_logits.bias, 5)
    new.load_state_dict(trained.state_dict())
    sizes = []
    new.network.backbone.register_forward_pre_hook(lambda _, inputs: sizes.append(inputs[0].shape))
    assert len(new.eval()(torch.rand(1, 3, 96, 160))[0]["boxes"]) == 200 and sizes == [(1, 3, 96, 160)]


def test_check_finds_broken_outlines(run):
    task = *TASK, f"datamodule.data={synthetic.objects('shapes', 10)}", "datamodule.instance_masks=true"
    assert "No faults" in run("check", *task, "datamodule.tiles={size:96}")
    broken = {"segmentation": {"size": [3, 4], "counts": [5]}}
    edit("shapes/annotations/instances_train.json", lambda coco: coco["annotations"][-1].update(broken))
    assert "train/0009.jpg: an object's run lengths" in run("check", *task, "output=bad.txt", fails=True)
    assert "No faults" in run("check", *task, "datamodule.exclude=bad.txt")


def test_predict_writes_masks_at_the_files_size(run):
    task = "datamodule=segmentation", *QUICK
    data = f"datamodule.data={synthetic.masks('scenes', 2)}"
    run("train", *task, data, "datamodule.batch_size=2", "hydra.run.dir=run")
    kit.save("new/a.jpg", kit.picture(0, 40, 70))
    predict = "predict", *task, "datamodule.data=new", LAST
    assert "Wrote 1 masks" in run(*predict, "output=predicted")
    assert [Image.open(path).size for path in Path("predicted").glob("*.png")] == [(70, 40)]
    assert "Name a folder" in run(*predict, "output=masks.csv", fails=True)
