"""What each rank of `test_card.py` runs: `job.py DEVICE MEDIA`."""

import os
import sys

import pytorch_lightning as pl
import torch

import cases
from datamodules.collectives import broadcast, total
from datamodules.world import World


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.linear, self.seen = torch.nn.Linear(3, 4), []

    def training_step(self, batch, index):
        self.seen.append(batch.indices.tolist())
        return self.linear(batch.inputs.mean((2, 3))).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1 / self.trainer.estimated_stepping_batches, momentum=0.5)


if __name__ == "__main__":
    (device, media), rank, count = sys.argv[1:], int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    results, place = {}, {"accelerator": device, "devices": count}
    for name in ("ddp", "fsdp"):
        loop = place | {"max_epochs": 2, "limit_val_batches": 0, "strategy": name if device == "cuda" else "ddp"}
        for label, seed, path in ((name, 3 + rank, None), (f"{name} resumed", 9, "saved.ckpt")):
            pl.seed_everything(seed)
            model, dm = Model(), cases.build("classification-multi_scale", media, num_workers=1)
            cases.trainer(callbacks=cases.SaveAt(4), **loop).fit(model, dm, ckpt_path=path)
            results[label] = model.seen

    # Two ranks are claimed even on one card, so that the back end is really asked.
    assert total(torch.ones(1), World(rank, 2)) == count and broadcast(rank, World(rank, 2)) == 0
    dm = cases.build("retrieval-default", media)
    results["embedded"] = dm.embed_split(torch.nn.Flatten(), "query")
    table = dm.predict(torch.nn.Flatten(), cases.trainer(strategy="ddp", **place), split="query")
    results["predicted"] = torch.tensor(table.outputs)
    torch.save(results, f"rank{rank}.pt")
