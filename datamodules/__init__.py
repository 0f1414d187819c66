"""Fast, exact PyTorch Lightning DataModules for images and video."""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from datamodules.workers.starting import in_worker

if TYPE_CHECKING or not in_worker():
    from datamodules.public import *
else:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("datamodules.public"), name)


__all__ = [
    "Augment",
    "BalancedSampler",
    "Batch",
    "ChainSampler",
    "ClassificationDataModule",
    "DataError",
    "DataModule",
    "DataModulesError",
    "DataNotFoundError",
    "DataWarning",
    "DetectionDataModule",
    "EpochSampler",
    "Field",
    "FullBatchSampler",
    "ImageTextDataModule",
    "Loader",
    "Manifest",
    "Masking",
    "MediaError",
    "Mixup",
    "MultiScaleSampler",
    "NodeLocalSampler",
    "Pixels",
    "PredictionTable",
    "RepeatedSampler",
    "RetrievalDataModule",
    "Sampler",
    "SegmentationDataModule",
    "SettingError",
    "ShardSampler",
    "ShuffleSampler",
    "StorageError",
    "SubsetSampler",
    "Tiles",
    "VariableSequenceSampler",
    "VideoDataModule",
    "View",
    "WeightedSampler",
    "Windows",
    "WorkerError",
    "from_config",
    "metrics",
    "register_dataset",
    "search",
]


def from_config(overrides: Sequence[str] = ()) -> Any:
    """Build a DataModule from the packaged Hydra configs and overrides, as the command does. It can be called again.

    Example:
        dm = from_config(["datamodule=video", "datamodule.data=clips/", "augment=randaugment"])
    """
    from datamodules.cli.config import build_datamodule, compose_config

    return build_datamodule(compose_config(overrides))
