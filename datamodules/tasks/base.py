"""The public base of every task: its settings, Lightning's hooks and the methods that users call."""

import copy
import functools
import os
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Self

import pyarrow as pa
from pytorch_lightning.utilities import rank_zero_info

from datamodules import lightning
from datamodules.augment.options import Augment
from datamodules.augment.user_steps import STAGES, Hook
from datamodules.batch import Batch
from datamodules.decoding.pixels import Pixels
from datamodules.decoding.sizes import measure_image
from datamodules.discovery.data import downloaders
from datamodules.discovery.detection.columns import OBJECT_ROLES
from datamodules.discovery.layouts.classification import LAYOUTS
from datamodules.discovery.roles import ROLES
from datamodules.errors import (
    DataError,
    SettingError,
)
from datamodules.fields.base import Field
from datamodules.fields.image import Image
from datamodules.fields.labels import Label, SoftLabel
from datamodules.lightning.checkpoints import read_checkpoint
from datamodules.lightning.memory import Memory
from datamodules.lightning.plain_values import redacted
from datamodules.loading.loader import BaseLoader, EvaluationLoader, TrainingLoader
from datamodules.loading.position import check_version
from datamodules.loading.statistics import measure
from datamodules.prediction.answers import Answers
from datamodules.prediction.table import PredictionTable
from datamodules.previews import summaries
from datamodules.samplers.base import Sampler, ShuffleSampler
from datamodules.samplers.nesting import reads_shards, weight_columns
from datamodules.samplers.plan import Shape
from datamodules.samples.catalog import Catalog
from datamodules.samples.export import as_table
from datamodules.samples.filtering import Filters
from datamodules.samples.holding_out.division import Division
from datamodules.samples.holding_out.grouping import as_column
from datamodules.samples.manifest import Manifest
from datamodules.samples.request import Request
from datamodules.samples.table import Paths, Splits
from datamodules.settings import as_size, check_choice, check_count, copied, snapshot
from datamodules.tasks import predictions
from datamodules.tasks.catalog_reader import CatalogReader
from datamodules.tasks.checkpoint_memory import CheckpointMemory
from datamodules.tasks.from_checkpoint import is_lightnings_to_rebuild, rebuild
from datamodules.tasks.options import Options, check_keys
from datamodules.tasks.pipelines import make_pipeline, views_of
from datamodules.tasks.planner import Planner
from datamodules.tasks.stored_settings import (
    OF_LIGHTNING_CLI,
    plain_settings,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SIZES = {"batch_size": "global_batch_size", "global_batch_size": "batch_size"}
_PARTS = {"catalog_reader": CatalogReader, "planner": Planner, "checkpoint_memory": CheckpointMemory}


class DataModule(Options, lightning.LightningDataModule):
    """The base of every task. A task of your own overrides `make_fields`, and gets everything else.

    A setting that is changed, by assignment or inside an object such as `augment`, is checked and applied whole at the
    next pass.

    Attributes:
        open_classes: A task sets it to True if evaluation may have classes that training lacks.
        given_classes: The `classes` setting, as reading `dm.classes` gives the names that were found.
        added_steps: The steps from `add_transform`, in order. Clear the list to remove them.
    """

    open_classes: ClassVar[bool] = False
    catalog_reader: CatalogReader
    planner: Planner
    checkpoint_memory: CheckpointMemory
    _summarised = False

    def __post_init__(self) -> None:
        lightning.LightningDataModule.__init__(self)
        parts = {name: kind(self) for name, kind in _PARTS.items()}
        self.check_settings()
        self.added_steps: list[tuple[tuple[str, ...] | None, Hook]] = []
        self._loaders: weakref.WeakSet[BaseLoader] = weakref.WeakSet()
        vars(self).update(parts)

    def __setattr__(self, name: str, value: Any) -> None:
        if "planner" in vars(self) and name in self.__dataclass_fields__:
            if name in _SIZES and value is not None:
                super().__setattr__(_SIZES[name], None)
            if name == "seed":
                self.planner.shared_seed = None
            if name != "image_size" or value != self.image_size:  # `check_settings` assigns that again
                self.checkpoint_memory.note_chosen(name)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy shares nothing that it could change, and belongs to no Trainer."""
        return {name: copied(value) for name, value in vars(self).items() if name != "_loaders"} | {"trainer": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _loaders=weakref.WeakSet())
        # One among the hyperparameters in a checkpoint of an earlier release has only its settings to give.
        vars(self).update({name: kind(self) for name, kind in _PARTS.items() if name not in state})

    def __copy__(self) -> Self:
        other, parts = object.__new__(type(self)), {name: copy.copy(vars(self)[name]) for name in _PARTS}
        other.__setstate__(self.__getstate__() | parts)
        for part in parts.values():
            part.dm = other
        return other

    # What a task may override

    def make_fields(self) -> dict[str, Field]:
        """What a sample has, by name. Override it for a task of your own.

        "inputs" is the image and comes first, and "targets" is what the loss takes. Fields under other names are in
        `batch.extras`.
        """
        return {"inputs": Image(), "targets": SoftLabel()} | ({"labels": Label()} if self.mixup else {})

    def make_augment(self) -> Augment:
        """The recipe for one pass. Override it to give a task its own defaults, through `Augment.with_defaults`."""
        augment = snapshot(self.augment) or views_of(self).first or Augment()
        return augment.for_regression() if self.catalog_reader.regresses() else augment

    def check_settings(self) -> None:
        """Raises SettingError for a setting that cannot work. A task with settings of its own extends it."""
        super().check_settings()
        request = self.make_request()
        check_choice("layout", self.layout, (None, "folders", *request.layouts, *request.list_layouts))
        check_keys("columns", self.columns, (*ROLES, *OBJECT_ROLES * request.objects, *request.kept, *request.linked))

    def make_request(self) -> Request:
        """What the task asks of the data. Extend it to add published layouts or further splits."""
        made = self.make_fields()
        if not isinstance(next(iter(made.values()), None), Image) or not {"inputs", "targets"} <= made.keys():
            raise SettingError(
                f"make_fields gave {list(made)}. Give the image as 'inputs', first, and a 'targets' field."
            )
        found = made.values()
        named = [field.column for field in found if field.column and not field.is_file]
        request = Request(
            target=self.target if any(isinstance(field, Label) for field in found) else "none",
            layouts=LAYOUTS,
            label_separator=self.label_separator,
            filters=Filters.of(self.filters),
            measure=functools.partial(measure_image, pixels=self.pixels),
            sharded=reads_shards(self.sampler),
            extras=tuple(self.extras),
            cells=(*named, *as_column(self.group_by), *weight_columns(self.sampler)),
            linked=tuple(field.column for field in found if field.column and field.is_file),
        )
        if self.pixels is not None:
            request = replace(request, formats=self.make_pixels().formats)
        return functools.reduce(lambda asked, field: field.ask(asked), found, request)

    def make_pixels(self) -> Pixels:
        """The `pixels` for one pass. Override it to give a task its own default."""
        return snapshot(self.pixels) or Pixels()

    def make_sampler(self) -> Sampler:
        """The sampler for one pass. Override it to give a task its own default."""
        return snapshot(self.sampler) or ShuffleSampler()

    def make_shape(self, *, training: bool) -> Shape:
        """The size of the inputs, and for video their frames and clips, where the sampler chooses none."""
        own = self.augment and (self.augment.size if training else self.augment.eval_size)
        return Shape(as_size("image_size", own or self.image_size))

    def takes_step(self, split: str, chosen: tuple[str, ...]) -> bool:
        """Whether a step that `add_transform` added for the `chosen` splits applies to this one."""
        return split in chosen

    def make_division(self) -> Division:
        """How `val_split` and `folds` divide the training data. Retrieval extends it to hold out whole classes."""
        labelled = self.make_fields()["targets"].labelled
        return Division(self.val_split, self.folds, self.fold, self.group_by, labelled=labelled)

    def needs_labels(self) -> bool:
        """Whether to warn of training data that has no labels, or only one class."""
        return self.make_request().target != "none"

    def arrange_splits(self, splits: Splits) -> Splits:
        """The final splits, from those that were read. By default it applies `val_split` or `folds`."""
        return self.catalog_reader.divide(splits)

    def make_answers(self, split: str, outputs: str | None, save_to: Any) -> Answers | None:
        """What reads a model's outputs in `predict`, if they are boxes or masks and not a row of numbers."""
        return None

    def class_codes(self) -> dict[Any, Any] | None:
        """The class of each of the data's own mask values or category ids. A checkpoint keeps them for `predict`."""
        return None

    # The data

    def read_catalog(self) -> Catalog:
        """Reads the data, unless it has been read with these settings. `split in catalog` says whether it has one."""
        return self.catalog_reader.read()

    @property
    def manifest(self) -> Manifest:
        """What the data was understood to be. Print it, or `save` it, edit it and pass the file as `data`."""
        return self.catalog_reader.manifest()

    def samples(self, split: str) -> pa.Table:
        """The split's rows, in the order of `paths`, as an Arrow table that `data` takes back."""
        return as_table(self.read_catalog().table(split).whole())

    def paths(self, split: str) -> Sequence[str]:
        """The split's files. `batch.indices` are positions in it. Named sets follow one another."""
        return Paths(self.read_catalog().table(split))

    @property  # type: ignore[override]
    def classes(self) -> list[str]:
        """The class names. A label is a position in this list."""
        return [*self.reserved_classes, *self.read_catalog().classes]

    @classes.setter
    def classes(self, value: Any) -> None:
        self.given_classes = value

    @property
    def reserved_classes(self) -> tuple[str, ...]:
        """Names that a task puts first in `classes` for its models' sake, such as "background". No sample has them."""
        return ()

    @property
    def num_classes(self) -> int:
        """The number of classes."""
        catalog = self.read_catalog()
        if not catalog.classes and "train" in catalog and catalog.is_stream("train"):
            raise DataError("A stream does not list its classes. Pass them as `classes`.")
        return len(self.reserved_classes) + len(catalog.classes)

    @property
    def class_counts(self) -> list[int]:
        """The training samples of each class, before any sampler. Without a training split, the first split's."""
        catalog = self.read_catalog()
        split = "train" if "train" in catalog else catalog.splits()[0]
        counts = self.catalog_reader.labelled(split).label_counts()[: len(catalog.classes)].tolist()
        return [0] * len(self.reserved_classes) + counts

    @property
    def num_channels(self) -> int:
        """The channels of the inputs, for a model's `in_chans`. With `Pixels(channels="all")`, a file is read."""
        if (count := self.make_pixels().count) is None:
            catalog = self.read_catalog()
            count = self.planner.make_pipeline(
                "train" if "train" in catalog else catalog.splits()[0], training=False
            ).channels
        if count is None:
            raise DataError("No file shows how many bands the data has. Give `Pixels` a list of `channels`.")
        return count

    @property
    def failures(self) -> dict[str, str]:
        """The files that any rank could not read so far, each with its cause."""
        return self.planner.bad_files.of_all_ranks()

    @failures.setter
    def failures(self, causes: dict[str, str]) -> None:
        self.planner.bad_files.causes = causes

    def mean_std(self, samples: int | None = 2000) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and standard deviation of each channel of the training data, for `Augment(mean=, std=)`.

        Args:
            samples: The most files to read, evenly spread. None reads all.
        """
        check_count("samples", samples, optional=True)
        return measure(self.planner.make_pipeline("train", training=False), samples)

    # Loaders

    def add_transform(
        self,
        function: Callable[..., Any],
        *,
        splits: str | Sequence[str] | None = None,
        position: str = "augmented",
        index: int | None = None,
        with_label: bool = False,
    ) -> None:
        """Add a step to each sample's pipeline. It takes effect from the next pass, in existing loaders too.

        Args:
            function: Takes and returns a Pillow image, or for video a `[T, 3, H, W]` uint8 tensor. Its randomness is
                seeded per sample. If it has `train` and `eval` (or `set_train` and `set_eval`) methods, each split
                gets a copy in the right mode.
            splits: Where it applies. All splits by default.
            position: After the sample is "decoded", "cropped" and flipped, "augmented", or "normalized" and erased.
                At the last it takes a float tensor and may return anything that can be collated.
            index: Its place among the added steps. Last by default.
            with_label: Call it as `image, label = function(image, label)`.
        """
        check_choice("position", position, STAGES)
        chosen = None if splits is None else (splits,) if isinstance(splits, str) else tuple(splits)
        for split in chosen or ():
            check_choice("splits", split, self.make_request().splits)
        if not callable(function) or not isinstance(index, int | None):
            raise SettingError(f"add_transform needs a callable and a whole `index`, not {function!r} and {index!r}.")
        step = chosen, Hook(function, position, with_label)
        self.added_steps.insert(len(self.added_steps) if index is None else index, step)

    def train_dataloader(self) -> TrainingLoader:
        """Each pass over it is the next epoch."""
        memory = self.checkpoint_memory
        state, memory.loaded_position, memory.loaded = memory.loaded_position, None, None
        if state is not None and "place" in state and self.catalog_reader.was_trained_on(state):
            self.planner.plain_cursor.restore(self.planner, state)
        if (run := self.planner.run) and run.scaling and (count := len(self.paths("train"))):
            for name in _SIZES:  # the tuner doubles past the data's size before it stops
                setattr(self, name, getattr(self, name) and min(getattr(self, name), count))
        self.planner.make_course().feed()  # so that a mistake shows here, not in the middle of a loop
        if self.needs_labels():
            self.read_catalog().warn_if_nothing_to_learn()
        self._loaders.add(loader := TrainingLoader(self.planner))
        return loader

    def val_dataloader(self) -> Any:
        """A loader, a dict of them for named sets, or `[]` without a validation split."""
        run = self.planner.run
        if "val" not in self.read_catalog() and (run is None or run.trainer.state.fn == "fit"):
            warnings.filterwarnings("ignore", "Total length of `list` across ranks is zero")  # the summary says why
            return []
        return self.evaluation_loaders("val")

    def test_dataloader(self) -> Any:
        """A loader, or a dict of them for named sets."""
        return self.evaluation_loaders("test")

    def predict_dataloader(self) -> Any:
        """A loader, or a dict of them for named sets."""
        return self.evaluation_loaders("predict")

    def evaluation_loaders(self, split: str) -> Any:
        """As `evaluation_loader`, but a dict of loaders if the split has named sets."""
        catalog = self.read_catalog()
        catalog.table(split)
        if len(sets := catalog.sets(split)) == 1:
            return self.evaluation_loader(split)
        return {name: self.evaluation_loader(split, name) for name in sets}

    def evaluation_loader(self, split: str, name: str | None = None) -> EvaluationLoader:
        """A loader over any split, even "train", in order and without augmentation. `name` picks a named set."""
        self._loaders.add(loader := EvaluationLoader(self.planner, split, name))
        return loader

    # Lightning's hooks

    @property
    def prepare_data(self) -> Callable[[], None]:
        # Lightning connects the ranks over gloo for any such hook, so there is one only with something to download.
        return self._download if downloaders(self.data) else super().prepare_data

    def _download(self) -> None:
        for source in downloaders(self.data):
            source.download()

    def setup(self, stage: str | None = None) -> None:
        self.planner.begin_run(stage)
        if not self._summarised:
            self._summarised = True
            rank_zero_info(self.summary())

    def teardown(self, stage: str | None = None) -> None:
        for loader in self._loaders:
            loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """The classes, the settings and the position in training, as plain values."""
        return self.planner.position() | self.checkpoint_memory.make().as_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over the classes, the split and the preprocessing, and make training go on where it stood."""
        check_version(state_dict)
        memory = self.checkpoint_memory
        memory.loaded, memory.loaded_position = Memory.of(state_dict), None
        memory.follow(memory.loaded)
        resuming = "place" in state_dict and "train" in self.read_catalog()
        if resuming and not lightning.is_loading():
            self.planner.plain_cursor.restore(self.planner, state_dict)
        else:  # a Trainer hands over the position when it first asks for batches
            self.catalog_reader.adopt_classes(list(state_dict["classes"]), resuming=resuming and lightning.is_fitting())

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        hparams_file: Any = None,
        weights_only: bool | None = None,
        **settings: Any,
    ) -> Self:
        """The DataModule that a checkpoint was trained with: its classes, preprocessing and other settings.

        Settings that you give take the place of the stored ones. With other `data`, those that described the old
        files, such as `root` and `folds`, are left behind. A `transform` or `reader` has to be given again.

        Example:
            dm = ClassificationDataModule.load_from_checkpoint("last.ckpt", data="new/")
        """
        checkpoint = read_checkpoint(checkpoint_path, weights_only=weights_only is not False)
        if hparams_file is None and not is_lightnings_to_rebuild(cls, checkpoint):
            return rebuild(cls, checkpoint_path, checkpoint, settings)
        trust = {} if weights_only is None else {"weights_only": weights_only}
        return super().load_from_checkpoint(checkpoint_path, map_location, hparams_file, **trust, **settings)

    @property
    def hparams(self) -> Any:
        """The settings as they are now, as plain values and without credentials. Callables are only named.

        To change a setting, assign to the DataModule itself. `save_hyperparameters()` sends them to the loggers too.
        """
        kept: Any = super().hparams
        if "planner" not in vars(self) or OF_LIGHTNING_CLI in kept:
            return kept
        self._hparams = type(kept)({**kept, **plain_settings(self, [])})  # a new one, as copies share the old
        return self._hparams

    @property
    def hparams_initial(self) -> Any:
        # For loggers. `save_hyperparameters` has taken the settings as they were given, credentials and all.
        initial, plain = super().hparams_initial, self.hparams
        return type(initial)({name: plain.get(name, value) for name, value in initial.items()})

    # A trained model

    def predict(
        self,
        model: Any,
        trainer: Any = None,
        *,
        split: str | None = None,
        outputs: str | None = None,
        ckpt_path: str | os.PathLike | None = None,
        progress: str | os.PathLike | None = None,
        save_to: str | os.PathLike | None = None,
    ) -> PredictionTable:
        """Run `trainer.predict`, and give every rank the answers as one table in file order.

        Args:
            model: A LightningModule or any `nn.Module`. Its `predict_step`, or else its `forward`, gives a row for
                each sample. Views are averaged: a list of outputs, or the rows of one video.
            trainer: With any number of devices. By default, a new one on a single device.
            split: By default the first that the data has of "predict", "test", "val" and "train". It is always read
                in order and without augmentation.
            outputs: What the model gives: "logits", "probabilities" or "features". By default, class scores are
                probabilities if all of the split's look so, and else logits. It is the values themselves for
                regression, and features for retrieval or no target.
            ckpt_path: Weights for the Trainer to load first, such as "best".
            progress: A folder in which finished rows are kept, so that the same call goes on after an interruption.
                They are reused only for the same files, settings, model and precision.
            save_to: For segmentation, a folder that gets a PNG mask for each image, under its relative path and at
                its size. The table's `prediction` names those files. It needs no `progress` to go on.

        Example:
            dm.predict(model, trainer).save("predictions.csv")
        """
        return predictions.predict(self, model, trainer, split, outputs, ckpt_path, progress, save_to)

    def eval_transform(self, split: str = "predict") -> Callable[[Any], Any]:
        """The evaluation preprocessing as a plain callable, for serving. It can be pickled, and needs no data.

        It takes a path, bytes, an open file, a Pillow image or an array, and gives what a row of `batch.inputs` would
        be. Where a video has several clips or crops, it gives all of its rows. Its `classes` are the class names.
        """
        return predictions.eval_transform(self, split)

    def plot_confusion(self, table: PredictionTable) -> "Figure":
        """Plot how each class's samples were predicted. Of many classes, it shows those that are confused most."""
        from datamodules.previews.mistakes import draw_confusion

        return draw_confusion(table.pairs(), table.classes)

    def show_mistakes(self, table: PredictionTable, *, limit: int = 16) -> "Figure":
        """Draw the samples that the model got wrong with the most confidence, or for regression by the most.

        In detection they are the images with the most missed objects and false detections.
        """
        from datamodules.previews.mistakes import draw_mistakes

        pipeline = self.planner.make_pipeline(table.split, training=False)
        return draw_mistakes(table, pipeline, self.make_shape(training=False), limit)

    # Seeing the data

    def summary(self) -> str:
        """A few lines on the splits, classes, sampler and steps."""
        return summaries.as_text(repr(self), self.summary_rows())

    def summary_rows(self) -> summaries.Rows:
        """The rows of `summary`, to which a task may add its own."""
        catalog, run = self.read_catalog(), self.planner.run
        rows = summaries.of_data(catalog, self.make_request())
        if "train" in catalog and (run is None or run.trainer.state.fn == "fit"):
            rows += summaries.of_training(
                self.make_sampler(), self.planner.make_course, self.planner.find_world().devices
            )
        size = self.make_shape(training=False).size
        pool = self.planner.make_pool_options()
        return rows + summaries.of_loading(size, pool.chosen().workers, self.cache, tuned=pool.tuning is not None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({summaries.name_of(redacted(self.data))})"

    def __str__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return summaries.as_html(repr(self), self.summary_rows)

    def show_batch(self, split: str | None = None, *, batch: Batch | None = None, limit: int = 16) -> "Figure":
        """Draw what the model gets, un-normalised, with class names, mixing weights, masks and boxes.

        Args:
            split: Training by default, if there is any.
            batch: One of that split's batches. Its first by default.
            limit: The most samples to draw.
        """
        from datamodules.previews.batches import draw_batch

        catalog = self.read_catalog()
        split = split or ("train" if "train" in catalog else catalog.splits()[0])
        feed = self.planner.make_course().feed() if split == "train" else self.planner.make_evaluation_feed(split)
        pipeline = make_pipeline(self, split, training=split == "train", substitutes=feed.substitutes, device=None)
        return draw_batch(pipeline, batch or pipeline.load(next(feed.works(0, 0))), limit)

    def plot_classes(self) -> "Figure":
        """Plot each class's samples in every split, and in one epoch as the sampler draws them."""
        from datamodules.previews.charts import draw_classes

        catalog, request = self.read_catalog(), self.make_request()
        hidden = ("val", "test") if "query" in catalog else ()
        tables = {
            split: self.catalog_reader.labelled(split)
            for split in request.splits
            if split in catalog and split not in hidden
        }
        return draw_classes(tables, lambda: self.planner.make_course().feed(), request.sample_noun)

    def plot_schedule(self, epochs: int = 3) -> "Figure":
        """Plot the resolution and global batch size of each training step."""
        from datamodules.previews.charts import draw_schedule

        return draw_schedule(self.planner.make_course().feed(), epochs, video=self.make_request().video)
