"""Models that are perfect on red, green and blue objects on black, whatever the inputs' normalisation."""

import cv2
import numpy as np
import pytorch_lightning as pl
import torch

NAMES = ["red", "green", "blue"]
PAINT = np.eye(3, dtype=np.uint8) * 255


class Reader(pl.LightningModule):
    """Validation leaves `dm.metric()`'s result in `scores`. `mean` and `std` undo the DataModule's normalisation."""

    def __init__(self, mean=0.0, std=1.0):
        super().__init__()
        self.mean, self.std = (torch.tensor(each).view(-1, 1, 1) for each in (mean, std))

    def shown(self, inputs):
        """`[B, 3, H, W]`: whether each pixel has each paint. Grey padding has none."""
        pixels = inputs * self.std + self.mean
        return pixels - pixels.amin(1, keepdim=True) > 0.5

    def on_validation_start(self):
        self.metric = self.trainer.datamodule.metric()

    def validation_step(self, batch, index):
        self.metric.update(self(batch.inputs), batch)

    def on_validation_epoch_end(self):
        self.scores = self.metric.compute()
        self.log_dict(self.scores if isinstance(self.scores, dict) else {"iou": self.scores})


class Segmenter(Reader):
    """Class 0 is the ground, and the paints follow."""

    def forward(self, inputs):
        shown = self.shown(inputs).float()
        return torch.cat([torch.full_like(shown[:, :1], 0.5), shown], 1)


class Detector(Reader):
    """Each patch of one paint is an object. Its label is the paint's position, from `first_label` on."""

    first_label = 1

    def forward(self, inputs):
        return [self.found(planes) for planes in self.shown(inputs).numpy().astype(np.uint8)]

    def found(self, planes):
        boxes, labels, masks = [], [], []
        for label, plane in enumerate(planes, self.first_label):
            count, patches, facts, _ = cv2.connectedComponentsWithStats(plane)
            boxes += [(x, y, x + width, y + height) for x, y, width, height, _ in facts[1:].tolist()]
            labels += [label] * (count - 1)
            masks += [patches == patch for patch in range(1, count)]
        return {
            "boxes": torch.tensor(boxes, dtype=torch.float32).view(-1, 4),
            "scores": torch.ones(len(labels)),
            "labels": torch.tensor(labels, dtype=torch.int64),
            "masks": torch.from_numpy(np.array(masks, np.float32)).view(-1, 1, *planes.shape[1:]),
        }
