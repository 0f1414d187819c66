"""Tiny models whose outputs a test can work out for itself."""

import pytorch_lightning as pl
import torch

import cases


class Linear(pl.LightningModule):
    """Scores each input's first pixels. It has no `predict_step`."""

    def __init__(self, width=4, seed=0):
        super().__init__()
        self.save_hyperparameters("width")
        self.weight = torch.nn.Parameter(torch.randn(12, width, generator=torch.Generator().manual_seed(seed)))

    def forward(self, inputs):
        return inputs.flatten(1)[:, :84:7].float() @ self.weight

    def training_step(self, batch, index):
        return self(batch.inputs[0] if isinstance(batch.inputs, list) else batch.inputs).mean() * 0

    def test_step(self, batch, index):
        pass

    validation_step = test_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def trained(dm, path="model.ckpt", width=4, seed=0, *, through=None, **saving):
    model, trainer = Linear(width, seed), cases.trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(model, through or dm)
    trainer.save_checkpoint(path, **saving)
    return model
