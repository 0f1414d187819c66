import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import timm
import torch
from commands import QUICK

import datamodules as d
import kit
from datamodules.prediction.gatherer import Gatherer
from datamodules.synthetic import write_video

TINY = ("datamodule.batch_size=4", "trainer.max_steps=2")


@pytest.mark.filterwarnings("default::datamodules.DataWarning")
def test_folds_are_averaged_over_unlabelled_files_on_two_processes(run, images):
    for fold in range(2):
        data = f"datamodule.data={images / 'train'}", "datamodule.folds=2", f"datamodule.fold={fold}"
        run("train", *data, *QUICK, *TINY, "augment.mean=0.2", f"seed={fold}", f"hydra.run.dir=runs/{fold}")
    shutil.copytree(images / "val/cat", "new")
    Path("new/1.jpg").write_text("no picture")
    predict = "predict", "datamodule.data=new", *QUICK
    two = "trainer.devices=2", "+trainer.strategy=ddp_fork"
    output = run(*predict, "ckpt_path=runs/*/checkpoints/last.ckpt", "output=mean.csv", *two)
    assert "Wrote mean.csv: 3 rows, the mean of 2 models; 1 have an `error`" in output

    paths, expected = [f"runs/{fold}/checkpoints/last.ckpt" for fold in range(2)], 0
    for path in paths:
        serve = d.ClassificationDataModule.load_from_checkpoint(path).eval_transform()
        network = timm.create_model("test_resnet", num_classes=4).eval()
        torch.nn.ModuleDict({"network": network}).load_state_dict(torch.load(path)["state_dict"])
        inputs = torch.stack([serve(f"new/{at}.jpg") for at in (0, 2)])
        expected += network(inputs).softmax(1).detach().numpy() / 2
    table = pd.read_csv("mean.csv")
    assert np.allclose(table.filter(like="probability").iloc[[0, 2]], expected, atol=1e-6)
    assert list(table.prediction.fillna("")) == [
        kit.CLASSES[expected[0].argmax()],
        "",
        kit.CLASSES[expected[1].argmax()],
    ]

    Path("new.csv").write_text("file,seen\n" + "".join(f"new/{at}.jpg,{2020 + at}\n" for at in range(3)))
    run(*predict, "datamodule.data=new.csv", f"ckpt_path={paths[1]}", "features=true", "output=features.npz")
    features = network.forward_features(inputs).mean((2, 3)).detach()
    assert np.allclose(np.load("features.npz")["embeddings"][[0, 2]], features, atol=1e-5)
    assert "cannot be averaged" in run(*predict, f"ckpt_path=[{','.join(paths)}]", "features=true", fails=True)
    assert "matches no file" in run(*predict, "ckpt_path=none/*.ckpt", fails=True)
    assert not list(Path().glob(".*progress"))


def test_scores_along_videos_go_on_after_an_interruption(run, videos, monkeypatch):
    run(
        "train",
        "datamodule=video",
        f"datamodule.data={videos}",
        "datamodule.num_frames=4",
        *QUICK,
        *TINY,
        "hydra.run.dir=run",
    )
    Path("long").mkdir()
    for name, count in (("a", 100), ("b", 45)):
        write_video(f"long/{name}.mp4", (kit.picture(frame // 10, 32, 48) for frame in range(count)))
    windows = "datamodule.windows={_target_:datamodules.Windows,seconds:1,hop:0.5}"
    predict = "predict", "datamodule=video", "datamodule.data=long", windows, "ckpt_path=run/checkpoints/last.ckpt"
    predict += *QUICK, "datamodule.eval_batch_size=2"
    run(*predict, "output=whole.csv")

    gather, steps = Gatherer.on_predict_batch_end, []

    def failing(*arguments):
        steps.append(arguments[4].indices.tolist())
        if len(steps) == 3:
            raise d.StorageError("planned")
        gather(*arguments)

    monkeypatch.setattr(Gatherer, "on_predict_batch_end", failing)
    assert "planned" in run(*predict, "output=resumed.csv", fails=True) and not Path("resumed.csv").exists()
    run(*predict, "output=resumed.csv")
    assert steps[:5] == [[0, 1], [2, 3], [4, 5], [2, 3], [4, 5]]
    assert Path("resumed.csv").read_text() == Path("whole.csv").read_text()
    table = pd.read_csv("whole.csv")
    assert (
        list(table.start[:3]) == [0, 0.5, 1] and np.allclose(table.end - table.start, 1) and table.path.nunique() == 2
    )
