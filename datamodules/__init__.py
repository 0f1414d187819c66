"""Fast, exact PyTorch Lightning DataModules for image classification, video and retrieval."""

from collections.abc import Sequence
from typing import Any

from datamodules import metrics
from datamodules.batch import Batch
from datamodules.classification import ClassificationDataModule
from datamodules.errors import DataModulesError, DataWarning
from datamodules.loading.standalone import Loader
from datamodules.retrieval import RetrievalDataModule
from datamodules.samplers.balanced import BalancedSampler
from datamodules.samplers.base import Sampler, ShuffleSampler
from datamodules.samplers.chain import ChainSampler
from datamodules.samplers.epochs import EpochSampler, SubsetSampler
from datamodules.samplers.placement import FullBatchSampler, NodeLocalSampler
from datamodules.samplers.repeated import RepeatedSampler
from datamodules.samplers.scales import MultiScaleSampler, VariableSequenceSampler
from datamodules.samplers.weighted import WeightedSampler
from datamodules.sources.registry import register_dataset
from datamodules.transforms.augment import Augment
from datamodules.transforms.masks import Masking
from datamodules.transforms.mixup import Mixup
from datamodules.video import VideoDataModule

__all__ = [
    "Augment",
    "BalancedSampler",
    "Batch",
    "ChainSampler",
    "ClassificationDataModule",
    "DataModulesError",
    "DataWarning",
    "EpochSampler",
    "FullBatchSampler",
    "Loader",
    "Masking",
    "Mixup",
    "MultiScaleSampler",
    "NodeLocalSampler",
    "RepeatedSampler",
    "RetrievalDataModule",
    "Sampler",
    "ShuffleSampler",
    "SubsetSampler",
    "VariableSequenceSampler",
    "VideoDataModule",
    "WeightedSampler",
    "from_config",
    "metrics",
    "register_dataset",
]


def from_config(overrides: Sequence[str] = ()) -> Any:
    """Build a DataModule from the packaged Hydra configs and overrides, as the command does. It can be called again.

    Example:
        dm = from_config(["datamodule=video", "datamodule.data=clips/", "augment=randaugment"])
    """
    from datamodules.cli.config import build_datamodule, compose_config

    return build_datamodule(compose_config(overrides))
