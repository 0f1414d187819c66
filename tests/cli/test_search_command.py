import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image
from scipy.spatial.distance import cdist

import datamodules as d
import kit
from datamodules.search.saved import read_saved

SMALL = "datamodule.image_size=8", "datamodule.num_workers=0"


class Colours(pl.LightningModule):
    def __init__(self, order: int = 1):
        super().__init__()
        self.order = order

    def forward(self, images):
        return torch.nn.functional.adaptive_avg_pool2d(images, 3).flatten(1) * self.order

    features = forward


def model(task="retrieval", order=1):
    torch.save({"state_dict": {}}, "model.ckpt")
    own = f"model._target_={__name__}.Colours", f"+model.order={order}", "ckpt_path=model.ckpt"
    return f"datamodule={task}", *own, *SMALL, "hydra.run.dir=out"


def test_search_lists_and_draws_the_neighbours_of_new_images(run, images):
    shutil.copytree(images / "val", "saved")
    new = [kit.save(f"new/{name}.png") for name in ("=a", "b")]
    kit.save("more/1.jpg")
    evaluate = "evaluate", *model(), "datamodule.data=saved", "output=saved.npz"
    output = run(*evaluate, "datamodule.distractors=more", "refine=[whitening:4]")
    assert "protocol=class" in output and "average_precision=mean" in output
    assert "1 distractors, refine=[Whitening(dimensions=4)]" in output
    Path("new/c.jpg").write_text("cut off")
    search = "search", "embeddings=saved.npz", "datamodule.data=new"
    with pytest.warns(d.DataWarning, match="c.jpg"):
        output = run(*search, *model(), "top=3", "datamodule.camera_pattern='(?P<camera>=)'")
    with pytest.warns(d.DataWarning):
        refusal = run(*search, *model(), "datamodule.data=new/c.jpg", fails=True)
    assert "Error: None of the images" in refusal
    Path("new/c.jpg").unlink()
    saved, dm = np.load("saved.npz"), d.from_config(["datamodule=retrieval", "datamodule.data=new", *SMALL])
    distances = cdist(dm.embed_split(Colours(), "predict"), saved["embeddings"], "cosine")
    rows = list(csv.DictReader(Path("out/results.csv").read_text().splitlines()))
    assert [(Path(row["query"]).name, row["rank"], row["path"], row["label"]) for row in rows] == [
        (query.name, str(rank), saved["paths"][at], saved["labels"][at])
        for query, order in zip(new, distances.argsort(1))
        for rank, at in enumerate(order[:3], 1)
    ]
    assert [1 - float(row["score"]) for row in rows] == pytest.approx(np.sort(distances)[:, :3].ravel(), abs=1e-5)
    assert rows[0]["path"] in output and Image.open("out/results.png").width > 500

    assert "does not give the embeddings" in run(*search, *model(order=-1), fails=True)
    shutil.rmtree("saved")
    assert "image_size was [8, 8], and is [9, 9]" in run(*search, *model(), "datamodule.image_size=9", fails=True)
    np.savez("saved.npz", **{name: array for name, array in saved.items() if name != "maker"})
    with pytest.warns(d.DataWarning, match="not checked"):
        run(*search, *model("classification"), "datamodule.data=new/b.png", "top=99", "output=b.csv")
    assert len(Path("b.csv").read_text().splitlines()) == 1 + 11


def test_files_that_hold_no_embeddings_are_refused(run):
    rows = {"embeddings": np.ones((2, 3)), "paths": ["a", "b"]}
    for arrays, message in (
        (rows | {"version": 2}, "format version 2"),
        (rows | {"paths": np.array(["a", None])}, "Cannot read"),
        (rows | {"paths": ["a"]}, "not as many"),
        ({"probabilities": rows["embeddings"]}, "does not hold"),
        (rows | {"embeddings": np.full((2, 3), np.nan)}, "no gallery embeddings"),
    ):
        np.savez("saved.npz", **arrays)
        with pytest.raises(d.DataError, match=message):
            read_saved(Path("saved.npz"))
    assert "Say what to search" in run("search", "embeddings=saved.npz", fails=True)
