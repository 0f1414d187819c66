"""The public names. Importing them imports Lightning, which workers do without."""

import sys

from datamodules import metrics, search
from datamodules.augment.masking import Masking
from datamodules.augment.mixup import Mixup
from datamodules.augment.options import Augment
from datamodules.augment.views import View
from datamodules.batch import Batch
from datamodules.decoding.pixels import Pixels
from datamodules.errors import (
    DataError,
    DataModulesError,
    DataNotFoundError,
    DataWarning,
    MediaError,
    SettingError,
    StorageError,
    WorkerError,
)
from datamodules.fields.base import Field
from datamodules.loading.standalone import Loader
from datamodules.prediction.table import PredictionTable
from datamodules.samplers.balanced import BalancedSampler
from datamodules.samplers.base import Sampler, ShuffleSampler
from datamodules.samplers.chain import ChainSampler
from datamodules.samplers.epochs import EpochSampler, SubsetSampler
from datamodules.samplers.placement import FullBatchSampler, NodeLocalSampler
from datamodules.samplers.repeated import RepeatedSampler
from datamodules.samplers.scales import MultiScaleSampler, VariableSequenceSampler
from datamodules.samplers.shards import ShardSampler
from datamodules.samplers.weighted import WeightedSampler
from datamodules.samples.manifest import Manifest
from datamodules.samples.registry import register_dataset
from datamodules.samples.tiles import Tiles
from datamodules.samples.windows import Windows
from datamodules.tasks.base import DataModule
from datamodules.tasks.classification import ClassificationDataModule
from datamodules.tasks.detection import DetectionDataModule
from datamodules.tasks.image_text import ImageTextDataModule
from datamodules.tasks.retrieval import RetrievalDataModule
from datamodules.tasks.segmentation import SegmentationDataModule
from datamodules.tasks.video import VideoDataModule

# A checkpoint whose hyperparameters hold a DataModule or its settings names the modules that their classes once had.
_MOVED = {
    "transforms.augment pixels.augment": "augment.options",
    "transforms.masks pixels.masks": "augment.masking",
    "transforms.mixup pixels.mixup": "augment.mixup",
    "pixels.foreign": "augment.user_steps",
    "sources.windows": "samples.windows",
    "answers.memory": "lightning.memory",
    "tasks.data": "tasks.catalog_reader",
}
for _names, _now in _MOVED.items():
    sys.modules.update({f"datamodules.{name}": sys.modules[f"datamodules.{_now}"] for name in _names.split()})
