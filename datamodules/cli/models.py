"""The thin LightningModules that the commands train. The DataModule's kind picks one."""

import math
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
import torch.nn.functional as F
from omegaconf import DictConfig
from pytorch_lightning import LightningModule
from timm.optim import create_optimizer_v2
from torch import Tensor, nn
from torchmetrics import Metric

from datamodules.batch import Batch
from datamodules.cli.meters import MeanLoss, MultilabelScores, ValueScores
from datamodules.cli.networks import (
    STACKED_FRAMES,
    EarlyFusion,
    Pyramid,
    create_detector,
    create_network,
    limit_detections,
    pooled,
)
from datamodules.cli.own_models import build_own
from datamodules.cli.scores import NAN_ROWS, counted
from datamodules.errors import SettingError
from datamodules.metrics import Accuracy, MeanIoU, VideoAccuracy
from datamodules.metrics.average_precision import limit_for
from datamodules.metrics.outputs import read_both_ways
from datamodules.samples.objects import OBJECTS
from datamodules.tasks.base import DataModule
from datamodules.tasks.detection import DetectionDataModule
from datamodules.tasks.retrieval import RetrievalDataModule
from datamodules.tasks.segmentation import SegmentationDataModule


def count_outputs(dm: DataModule) -> int:
    catalog = dm.read_catalog()
    return max(len(catalog.value_names), 1) if catalog.target == "value" else dm.num_classes


def build_model(whole: DictConfig, dm: DataModule, num_classes: int | None) -> Any:
    """Without `num_classes`, a pretrained classifier keeps its own."""
    if (config := whole.model).get("_target_"):
        return build_own(whole, num_classes=num_classes or count_outputs(dm), num_channels=dm.num_channels)
    if not dm.normalize or dm.collate is not None:
        raise SettingError("The command's models take normalised Batches. Leave `normalize` and `collate` unset.")
    if isinstance(dm, RetrievalDataModule):
        return Embedder(config, dm)
    if isinstance(dm, SegmentationDataModule):
        return Segmenter(config, dm, num_classes or dm.num_classes)
    if isinstance(dm, DetectionDataModule):
        return Detector(config, dm, num_classes or dm.num_classes)
    if "masks" in dm.make_fields():
        if dm.make_request().video:
            raise SettingError(
                "The built-in model cannot learn from tube masks. Give your own as model._target_, or leave `masking` "
                "unset."
            )
        return SimMIM(config, dm)
    return (Regressor if dm.read_catalog().target == "value" else Classifier)(config, dm, num_classes)


class Reference(LightningModule):
    """Trains with warm-up and a cosine schedule, and keeps metrics apart for each evaluation set."""

    network: nn.Module
    num_classes = 0

    def __init__(self, config: DictConfig, dm: DataModule) -> None:
        super().__init__()
        self.config, self.dm, self.split = config, dm, "val"
        self.refine: list[Any] = []
        self.kept: Metric | None = None
        """Set to gather what `measure` gives for every sample."""
        self.kept_labels: dict[int, Any] | None = None
        """Likewise, for a stream, which has no table of them."""
        self._meters: dict[int, dict[str, Metric]] = {}

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs)

    def features(self, inputs: Tensor) -> Tensor:
        """`[B, D]`, pooled."""
        return pooled(self.network, inputs)

    def check_trainable(self) -> None:
        """Raises if the data gives the loss nothing to work with."""

    def main_score(self) -> str | None:
        """The name of the validation score that comes first, if there is any."""
        if "val" not in self.dm.read_catalog() or not (meters := self.meters()):
            return None
        return f"{self._prefix(0)}/{next(iter(meters))}"

    def note(self) -> str:
        """What one must know to compare the scores."""
        return ""

    def loss(self, inputs: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def meters(self) -> dict[str, Metric]:
        raise NotImplementedError

    def measure(self, batch: Batch, meters: dict[str, Metric]) -> Tensor:
        """Update the meters, and give what is worth keeping of each row."""
        raise NotImplementedError

    def views(self, batch: Batch) -> list[Any]:
        several = isinstance(batch.inputs, list) and not getattr(self.dm, "slowfast_alpha", None)
        return batch.inputs if several else [batch.inputs]

    def batch_loss(self, batch: Batch) -> Tensor:
        return torch.stack([self.loss(view, batch) for view in self.views(batch)]).mean()

    def training_step(self, batch: Batch, index: int) -> Tensor:
        loss = self.batch_loss(batch)
        self.log("train/loss", loss, prog_bar=True, batch_size=len(batch.labels))
        return loss

    def validation_step(self, batch: Batch, index: int, dataloader_idx: int = 0) -> dict[str, Tensor]:
        if dataloader_idx not in self._meters:
            self._meters[dataloader_idx] = {name: meter.to(self.device) for name, meter in self.meters().items()}
        outputs = self.measure(batch, self._meters[dataloader_idx])
        if self.kept is not None:
            self.kept.update(outputs, batch)
        if self.kept_labels is not None:
            self.kept_labels.update(zip(batch.indices[batch.valid].tolist(), batch.labels[batch.valid].tolist()))
            self.kept_labels.update(zip(batch.unread.indices.tolist(), batch.unread.labels) if batch.unread else ())
        return {NAN_ROWS: outputs.isnan().flatten(1).any(1)}

    def on_validation_epoch_end(self) -> None:
        scores: dict[str, float] = {}
        for at, meters in self._meters.items():
            for name, meter in meters.items():
                result = meter.compute()
                values = result if isinstance(result, dict) else {name: result}
                scores |= {f"{self._prefix(at)}/{key}": value for key, value in counted(values).items()}
        self._meters = {}
        for at, (name, value) in enumerate(scores.items()):  # all ranks have the same, which a mean would round
            self.log(name, value, prog_bar=at == 0, sync_dist=True, reduce_fx="max")

    def _prefix(self, at: int) -> str:
        sets = list(self.dm.read_catalog().sets(self.split))
        return f"{self.split}/{sets[at]}" if len(sets) > 1 else self.split

    def configure_optimizers(self) -> Any:
        config, steps = self.config, self.trainer.estimated_stepping_batches
        try:
            optimizer = create_optimizer_v2(self, config.optimizer, config.lr, config.weight_decay)
        except ValueError as error:
            raise SettingError(
                f"model.optimizer={config.optimizer!r}: {error}. Use a timm name, such as adamw or sgd."
            ) from None
        if not 0 < steps < math.inf:  # a stream of unknown length
            return optimizer

        def share(step: int) -> float:
            return min((step + 1) / max(config.warmup * steps, 1), (1 + math.cos(math.pi * step / steps)) / 2)

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


class Classifier(Reference):
    def __init__(self, config: DictConfig, dm: DataModule, num_classes: int | None) -> None:
        super().__init__(config, dm)
        video = dm.make_request().video
        network = create_network(config, dm, num_classes=num_classes, frames=STACKED_FRAMES if video else 1)
        self.num_classes = network.num_classes
        self.network = EarlyFusion(network, time_second=getattr(dm, "axes", None) == "TCHW") if video else network

    def check_trainable(self) -> None:
        if not self.num_classes:
            raise SettingError(
                "The data has no labels to learn. Give labels, experiment=simmim, or your own model._target_."
            )

    def loss(self, inputs: Tensor, batch: Batch) -> Tensor:
        criterion = F.binary_cross_entropy_with_logits if batch.labels.ndim == 2 else F.cross_entropy
        losses = criterion(self(inputs), batch.targets, reduction="none").view(len(batch.valid), -1).mean(1)
        return (losses * batch.valid).mean()

    def meters(self) -> dict[str, Metric]:
        if not self.dm.read_catalog().is_stream(self.split) and not len(
            self.dm.read_catalog().table(self.split).used_labels()
        ):
            return {}
        tops = {"accuracy": 1} | ({"top5": 5} if self.num_classes > 10 else {})
        kind = VideoAccuracy if self.dm.make_request().video else Accuracy
        several = {"mAP": MultilabelScores()} if self.dm.read_catalog().target == "multilabel" else {}
        return several | {name: kind(top_k=k, outputs="logits") for name, k in tops.items()}

    def measure(self, batch: Batch, meters: dict[str, Metric]) -> Tensor:
        several = self.dm.read_catalog().target == "multilabel"
        views = [self(view).float() for view in self.views(batch)]
        probabilities = read_both_ways(views, several=several or self.num_classes == 1)[0][:, 0]
        for name, meter in meters.items():
            meter.update(probabilities if name == "mAP" else views, batch)
        return probabilities


class Regressor(Classifier):
    """Learns the values in units of their spread, so that their scale does not matter. Missing ones are ignored."""

    centre: Tensor
    spread: Tensor

    def __init__(self, config: DictConfig, dm: DataModule, count: int | None) -> None:
        catalog = dm.read_catalog()
        super().__init__(config, dm, count or max(len(catalog.value_names), 1))
        values = catalog.table("train").at_hand().values if "train" in catalog else None
        usable = values is not None and values.size == len(values) * self.num_classes and np.isfinite(values).any()
        known = torch.tensor(values).view(-1, self.num_classes) if usable else torch.zeros(1, self.num_classes)
        self.register_buffer("centre", known.nanmean(0).nan_to_num())
        spread = (known - self.centre).square().nanmean(0).sqrt()
        self.register_buffer("spread", torch.where(spread > 0, spread, 1))

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        """In half precision the centre would round, and shift every answer."""
        centre, spread = self.centre, self.spread
        super()._apply(fn, recurse)
        self.centre, self.spread = centre.to(self.centre.device), spread.to(self.spread.device)
        return self

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs).float() * self.spread + self.centre

    def _errors(self, outputs: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
        targets = batch.targets.view(len(outputs), -1)
        known = (targets.isfinite() & batch.valid[:, None]).expand_as(outputs)
        return (outputs - targets.nan_to_num()) * known, known

    def loss(self, inputs: Tensor, batch: Batch) -> Tensor:
        errors, known = self._errors(self(inputs), batch)
        return (errors / self.spread).square().sum() / known.sum().clamp(min=1)

    def meters(self) -> dict[str, Metric]:
        catalog = self.dm.read_catalog()
        labelled = catalog.is_stream(self.split) or catalog.table(self.split).at_hand().has_target.any()
        return {"mae": ValueScores(catalog.value_names)} if labelled else {}

    def measure(self, batch: Batch, meters: dict[str, Metric]) -> Tensor:
        values = torch.stack([self(view) for view in self.views(batch)]).mean(0)
        for meter in meters.values():
            meter.update(values, batch)
        return values


class Segmenter(Reference):
    dm: SegmentationDataModule

    def __init__(self, config: DictConfig, dm: SegmentationDataModule, num_classes: int) -> None:
        super().__init__(config, dm)
        self.num_classes = num_classes
        self.network = Pyramid(create_network(config, dm, features_only=True), num_classes)

    def loss(self, inputs: Tensor, batch: Batch) -> Tensor:
        total = F.cross_entropy(self(inputs), batch.targets, ignore_index=self.dm.ignore_index, reduction="sum")
        return total / (batch.targets != self.dm.ignore_index).sum().clamp(min=1)

    def meters(self) -> dict[str, Metric]:
        return {"mean_iou": MeanIoU(self.num_classes, ignore_index=self.dm.ignore_index)}

    def measure(self, batch: Batch, meters: dict[str, Metric]) -> Tensor:
        meters["mean_iou"].update(logits := self(batch.inputs), batch)
        return logits


class Detector(Reference):
    """It gives as many detections as `dm.metric()` counts for the fullest image that it has been built for."""

    dm: DetectionDataModule
    limit: Tensor

    def __init__(self, config: DictConfig, dm: DetectionDataModule, num_classes: int) -> None:
        super().__init__(config, dm)
        if dm.style != "torchvision":
            raise SettingError(
                f"The built-in detector is torchvision's, so it cannot take datamodule.style={dm.style}. Leave that "
                "unset, or give your own model as model._target_."
            )
        self.num_classes, catalog = num_classes, dm.read_catalog()
        self.network = create_detector(config, dm, num_classes, masks=dm.instance_masks)
        cells = (catalog.table(split).at_hand().cells for split in catalog.splits())
        counts = [pc.max(pc.list_value_length(each[OBJECTS])).as_py() for each in cells if OBJECTS in each]
        self._needed = limit_for(max(filter(None, counts), default=0))
        self.register_buffer("limit", torch.tensor(self._needed))  # new images have no labels to tell it

    def forward(self, inputs: Tensor) -> Any:
        limit_detections(self.network, max(int(self.limit), self._needed))
        return self.network(inputs)

    def features(self, inputs: Tensor) -> Tensor:
        detector: Any = self.network
        return pooled(detector.backbone, detector.transform.normalize(inputs))

    def loss(self, inputs: Tensor, batch: Batch) -> Tensor:
        return torch.stack(list(self.network(inputs, batch.targets).values())).sum() * batch.valid.any()

    def meters(self) -> dict[str, Metric]:
        return {"mAP": self.dm.metric()}

    def measure(self, batch: Batch, meters: dict[str, Metric]) -> Tensor:
        meters["mAP"].update(found := self(batch.inputs), batch)
        return torch.stack([each["boxes"].sum() + each["scores"].sum() for each in found])[:, None]


class Embedder(Reference):
    """Pooled features, trained with the supervised contrastive loss (Khosla et al., 2020)."""

    dm: RetrievalDataModule
    temperature = 0.1

    def __init__(self, config: DictConfig, dm: RetrievalDataModule) -> None:
        super().__init__(config, dm)
        self.network = create_network(config, dm, num_classes=config.embedding_size or 0)

    def forward(self, inputs: Tensor) -> Tensor:
        return F.normalize(self.network(inputs).float())

    def features(self, inputs: Tensor) -> Tensor:
        return self(inputs)

    def loss(self, inputs: Tensor, batch: Batch) -> Tensor:
        embeddings, itself = self(inputs), torch.eye(len(inputs), dtype=torch.bool, device=self.device)
        scores = (embeddings @ embeddings.T / self.temperature).masked_fill(itself, -1e4).log_softmax(1)
        positives = (batch.labels[:, None] == batch.labels) & ~itself
        return -((scores * positives).sum(1) / positives.sum(1).clamp(min=1)).mean()

    def note(self) -> str:
        scored = self.split != "predict" and self.split in self.dm.read_catalog()
        return self.dm.describe_scores(self.split, refine=self.refine) if scored else ""

    def meters(self) -> dict[str, Metric]:
        return {} if self.split == "predict" else {"mAP": self.dm.metric(self.split, refine=self.refine, model=self)}

    def measure(self, batch: Batch, meters: dict[str, Metric]) -> Tensor:
        embeddings = self.dm.embed(self, batch)
        for meter in meters.values():
            meter.update(embeddings, batch)
        return embeddings


class OwnEmbedder(Embedder):
    """Scores the embeddings of the user's own model."""

    def __init__(self, network: nn.Module, dm: RetrievalDataModule) -> None:
        Reference.__init__(self, DictConfig({}), dm)
        self.network = network

    def forward(self, inputs: Tensor) -> Tensor:
        return self.network(inputs).float()


class SimMIM(Reference):
    """Predicts hidden pixels from the last feature map. The mask token is a patch of pixels, so any model will do."""

    def __init__(self, config: DictConfig, dm: Any) -> None:
        super().__init__(config, dm)
        network = create_network(config, dm, features_only=True, out_indices=(-1,))
        channels, stride = network.feature_info.channels()[-1], network.feature_info.reduction()[-1]
        self.network, self._channels_last = network, getattr(network, "output_fmt", None) == "NHWC"
        self.decoder = nn.Sequential(nn.Conv2d(channels, dm.num_channels * stride**2, 1), nn.PixelShuffle(stride))
        self.token = nn.Parameter(torch.zeros(dm.num_channels, dm.masking.patch_size, dm.masking.patch_size))

    def _errors(self, inputs: Tensor, batch: Batch) -> Tensor:
        assert batch.masks is not None
        hidden = F.interpolate(batch.masks[:, None].to(inputs), inputs.shape[-2:])
        features = self(torch.where(hidden > 0, self.token.tile(batch.masks.shape[1:]), inputs))[-1]
        restored = self.decoder(features.permute(0, 3, 1, 2) if self._channels_last else features)
        errors = (restored[..., : inputs.shape[2], : inputs.shape[3]] - inputs).abs() * hidden
        return errors.sum((1, 2, 3)) / (inputs.shape[1] * hidden.sum((1, 2, 3))).clamp(min=1)

    def loss(self, inputs: Tensor, batch: Batch) -> Tensor:
        return self._errors(inputs, batch).mean()

    def meters(self) -> dict[str, Metric]:
        return {"loss": MeanLoss()}

    def measure(self, batch: Batch, meters: dict[str, Metric]) -> Tensor:
        errors = self._errors(self.views(batch)[0], batch).float()[:, None]
        meters["loss"].update(errors, batch)
        return errors
