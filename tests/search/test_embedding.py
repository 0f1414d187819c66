import json
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from scipy.spatial.distance import cdist
from scipy.stats import pmean
from sklearn.preprocessing import normalize

import datamodules as d
import kit

SMALL = {"image_size": 4, "batch_size": 8, "num_workers": 0}


def network():
    torch.manual_seed(0)
    layers = torch.nn.Flatten(), torch.nn.Linear(48, 6), torch.nn.BatchNorm1d(6), torch.nn.Dropout()
    return torch.nn.Sequential(*layers)


def products(images, **options):
    data = {"train": images / "train", "query": images / "val", "gallery": images / "train"}
    return d.RetrievalDataModule(data, **SMALL | options)


def test_views_are_normalised_and_pooled(images):
    dm = products(images, eval_views=["resize:8", "scales:1,0.5,0.25"], normalize_views=True)
    batch = next(iter(dm.query_dataloader()))
    views = np.stack([normalize(view.abs().sum((2, 3))) for view in batch.inputs])
    for dm.combine, pooled in {"gem": pmean(views, 3), "max": views.max(0), "mean": views.mean(0)}.items():
        np.testing.assert_allclose(dm.embed(lambda x: x.abs().sum((2, 3)), batch), normalize(pooled), atol=1e-6)
    dm.combine = "gem"
    np.testing.assert_allclose(dm.embed(lambda x: -x.abs().sum((2, 3)), batch), -normalize(pmean(views, 3)), atol=1e-6)
    for model, message in ((lambda x: x, "Pool the model's feature map"), (lambda x: {"x": x}, "returned a dict")):
        with pytest.raises(d.SettingError, match=message):
            dm.embed(model, batch)


def test_a_split_is_embedded_in_evaluation_mode_and_the_model_is_left_as_it_was(images):
    dm, model = products(images, pad_label=-1), network().double()
    model[2].eval()
    found = dm.embed_split(model, "train")
    assert [layer.training for layer in model] == [True, True, False, True] and not found.requires_grad
    expected = network().eval()(kit.inputs(products(images).mining_dataloader()))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(dm.embed_split(network().forward, "train"), expected)
    trainer = pl.Trainer(devices=1, logger=False, enable_progress_bar=False)
    torch.testing.assert_close(dm.embed_split(network(), "train", trainer=trainer), expected)


def test_mining_finds_the_nearest_of_other_classes_and_passes_over_bad_files():
    for at in range(120):
        kit.save(f"train/{at % 3}/{at}.png", kit.picture(at, 8, 8))
    dm = d.RetrievalDataModule("train", **SMALL)
    Path(dm.paths("train")[5]).write_text("cut off")
    with pytest.warns(d.DataWarning):
        rows, negatives = dm.embed_split(network(), "train"), dm.mine_hard_negatives(network(), top=3)
    labels, distances = np.arange(120) // 40, cdist(rows, rows, "cosine")
    distances[labels[:, None] == labels] = np.inf
    expected = distances.argsort(1)[:, :3]
    expected[5] = -1
    assert rows.isnan().any(1).nonzero().tolist() == [[5]] and np.array_equal(negatives, expected)
    assert np.array_equal(dm.planner.hard_negatives[0], expected)
    assert (dm.mine_hard_negatives(rows, top=90)[0] >= 0).sum() == 80


class Validated(pl.LightningModule):
    def __init__(self, dm):
        super().__init__()
        self.network, self.dm = network(), dm
        self.metric = dm.metric("test", model=self.network)

    def test_step(self, batch, index):
        self.metric.update(self.dm.embed(self.network, batch), batch)

    def on_test_epoch_end(self):
        found = results(self.dm, self.network) | {"metric": float(self.metric.compute()["mAP"])}
        Path(f"{self.global_rank}.json").write_text(json.dumps(found))


def results(dm, model):
    query, gallery = dm.embed_split(model, "query"), dm.embed_split(model)
    return {
        "gallery": gallery.flatten().tolist(),
        "negatives": dm.mine_hard_negatives(model, 2).flatten().tolist(),
        "mAP": dm.score(query, gallery, distractors=model)["mAP"],
    }


def without_a_cpu_back_end(rank, dm):
    dist.init_process_group("cuda:gloo", f"file://{Path.cwd()}/group", rank=rank, world_size=2)
    model = network().eval()
    metric = dm.metric("test", model=model)
    for batch in dm.test_dataloader():
        metric.update(model(batch.inputs), batch)
    found = results(dm, model) | {"metric": float(metric.compute()["mAP"])}
    Path(f"{rank + 2}.json").write_text(json.dumps(found))


def test_two_ranks_give_what_one_does(images):
    for at in range(17):  # so that the second rank's last batch is all padding
        kit.save(f"more/{at}.jpg")
    dm = products(images, distractors="more")
    options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp_fork", "logger": False}
    pl.Trainer(**options).test(Validated(dm), dm)
    torch.multiprocessing.start_processes(without_a_cpu_back_end, (dm,), 2, start_method="fork")
    expected = results(dm, network())
    for rank in range(4):
        for name, value in json.loads(Path(f"{rank}.json").read_text()).items():
            assert value == pytest.approx(expected.get(name, expected["mAP"]), abs=1e-5), name
    launched = dm.embed_split(network(), trainer=pl.Trainer(**options))
    assert launched.flatten().tolist() == pytest.approx(expected["gallery"], abs=1e-5)
