"""The public base of every task: loaders, Lightning's hooks and pictures."""

import contextlib
import copy
import warnings
import weakref
from collections.abc import Callable, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from pytorch_lightning.utilities import rank_zero_info

from datamodules import trainer
from datamodules.answers.memory import Memory
from datamodules.answers.plain import redacted
from datamodules.discovery.data import downloaders
from datamodules.errors import DataError, SettingError
from datamodules.loading.failures import Failures
from datamodules.loading.loader import BaseLoader, EvaluationLoader, TrainingLoader
from datamodules.loading.position import Cursor, State, check_version, differences
from datamodules.pixels.foreign import STAGES, Hook
from datamodules.previews import summaries
from datamodules.seeds import default_seed
from datamodules.settings import check_choice, copied
from datamodules.sources.samples import Paths
from datamodules.tasks.answering import Answering

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from datamodules.batch import Batch

_SIZES = {"batch_size": "global_batch_size", "global_batch_size": "batch_size"}


class DataModule(Answering):
    """The base of every task. A task of your own overrides `make_fields`, and gets everything else.

    A setting that is changed, by assignment or inside an object such as `augment`, is checked and applied whole at the
    next pass.
    """

    def __post_init__(self) -> None:
        trainer.LightningDataModule.__init__(self)
        self.chosen = frozenset(each.name for each in fields(self) if _is_set(vars(self).get(each.name), each.default))
        self.check_settings()
        self.added_steps, self.hard_negatives = [], {}
        self.plain_cursor = Cursor()
        self._summarised = self._was_fitted = False
        self._loaders: weakref.WeakSet[BaseLoader] = weakref.WeakSet()
        self.tunings, self.bad_files = {}, Failures()

    @property
    def failures(self) -> dict[str, str]:
        """The files that any rank could not read so far, each with its cause."""
        return self.bad_files.of_all_ranks()

    @failures.setter
    def failures(self, causes: dict[str, str]) -> None:
        self.bad_files.causes = causes

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SIZES and value is not None and "bad_files" in vars(self):
            super().__setattr__(_SIZES[name], None)
        again = name == "image_size" and value == vars(self).get(name)  # as `check_settings` assigns it
        if "bad_files" in vars(self) and name in self.__dataclass_fields__ and not again:
            self.note_chosen(name)
        if name == "seed":
            self.shared_seed = None
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy shares nothing that it could change, and belongs to no Trainer."""
        state = super().__getstate__() | {"trainer": None, "plain_cursor": copy.copy(self.plain_cursor)}
        return {name: copied(value) for name, value in state.items() if name != "_loaders"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _loaders=weakref.WeakSet())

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
        state, self.loaded_position, self.remembered = self.loaded_position, None, None
        if state is not None and "place" in state and self.was_trained_on(state):
            self.plain_cursor.restore(self, state)
        if (run := trainer.current(self)) and run.scaling and (count := len(self.paths("train"))):
            for name in _SIZES:  # the tuner doubles past the data's size before it stops
                setattr(self, name, getattr(self, name) and min(getattr(self, name), count))
        self.make_course().feed()  # so that a mistake shows here, not in the middle of a loop
        if self.needs_labels():
            self.read_catalog().warn_if_nothing_to_learn()
        self._loaders.add(loader := TrainingLoader(self))
        return loader

    def val_dataloader(self) -> Any:
        """A loader, a dict of them for named sets, or `[]` without a validation split."""
        run = trainer.current(self)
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
        catalog = self.read_catalog()
        catalog.table(split)
        if len(sets := catalog.sets(split)) == 1:
            return self.evaluation_loader(split)
        return {name: self.evaluation_loader(split, name) for name in sets}

    def evaluation_loader(self, split: str, name: str | None = None) -> EvaluationLoader:
        self._loaders.add(loader := EvaluationLoader(self, split, name))
        return loader

    def dataset_of(self, split: str, name: str | None = None) -> Any:
        catalog = self.read_catalog()
        if catalog.is_stream(split):
            return catalog.table(split).stream
        return Paths(catalog.table(split), None if name is None else catalog.sets(split).get(name))

    # Lightning's hooks

    @property
    def prepare_data(self) -> Callable[[], None]:
        # Lightning connects the ranks over gloo for any such hook, so there is one only with something to download.
        return self._download if downloaders(self.data) else super().prepare_data

    def _download(self) -> None:
        for source in downloaders(self.data):
            source.download()

    def setup(self, stage: str | None = None) -> None:
        run = trainer.current(self)
        if run is not None and (stage == "fit" or self.shared_seed is None):
            self.shared_seed = run.trainer.strategy.broadcast(default_seed(self.seed))
        if run is not None and stage == "fit":
            if self._was_fitted and run.is_fresh:
                self.hard_negatives.clear()
            self._was_fitted = True
        if not self._summarised:
            self._summarised = True
            rank_zero_info(self.summary())

    def teardown(self, stage: str | None = None) -> None:
        for loader in self._loaders:
            loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def state_dict(self) -> dict[str, Any]:
        """The classes, the settings and the position in training, as plain values."""
        return self._position() | self.make_memory().as_state()

    def _position(self) -> dict[str, Any]:
        run = trainer.current(self)
        if run is not None and self in run.cursors:
            return run.cursors[self].state_at(self, run.applied)
        if run is None and "train" in self.read_catalog():
            with contextlib.suppress(SettingError):  # settings that cannot train have no position
                return self.plain_cursor.state(self)
        return {"version": 1}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Take over the classes, the split and the preprocessing, and make training go on where it stood."""
        check_version(state_dict)
        self.remembered, self.loaded_position = Memory.of(state_dict), None
        self.follow(self.remembered)
        resuming = "place" in state_dict and "train" in self.read_catalog()
        if resuming and not trainer.is_loading():
            self.plain_cursor.restore(self, state_dict)
        else:  # a Trainer hands over the position when it first asks for batches
            self.adopt_classes(list(state_dict["classes"]), resuming=resuming and trainer.is_fitting())

    def accept_state(self, state: State) -> bool:
        self.adopt_classes(list(state["classes"]), resuming=True)
        if self.checkpoint_split is None and not self.was_trained_on(
            state
        ):  # a loader's own state, perhaps of an earlier split
            self.follow(Memory.of(state))
        if self.seed is None:
            self.shared_seed = state["identity"]["seed"]
        changed = differences(state["identity"], self.make_course().facts()["identity"])
        if changed and self.on_changed_data == "raise":
            raise DataError(
                "Cannot resume exactly, because this is not what the checkpoint was trained on:\n  "
                + "\n  ".join(changed)
                + "\nUndo the change, or set on_changed_data='restart' to begin the saved epoch afresh."
            )
        self.hard_negatives.clear()
        for epoch, rows in () if changed else state["negatives"].items():
            self.hard_negatives[epoch] = None if rows is None else rows.cpu().numpy()
        return bool(changed)

    # Seeing the data

    def summary(self) -> str:
        """A few lines on the splits, classes, sampler and steps."""
        return summaries.as_text(repr(self), self.summary_rows())

    def summary_rows(self) -> summaries.Rows:
        # A task may add rows of its own.
        catalog, run = self.read_catalog(), trainer.current(self)
        rows = summaries.of_data(catalog, self.make_request())
        if "train" in catalog and (run is None or run.trainer.state.fn == "fit"):
            rows += summaries.of_training(self.make_sampler(), self.make_course, self.find_world().devices)
        size = self.make_shape(training=False).size
        pool = self.make_pool_options()
        return rows + summaries.of_loading(size, pool.chosen().workers, self.cache, tuned=pool.tuning is not None)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({summaries.name_of(redacted(self.data))})"

    def __str__(self) -> str:
        return self.summary()

    def _repr_html_(self) -> str:
        return summaries.as_html(repr(self), self.summary_rows)

    def mean_std(self, samples: int | None = 2000) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and standard deviation of each channel of the training data, for `Augment(mean=, std=)`.

        Args:
            samples: The most files to read, evenly spread. None reads all.
        """
        return self.measure_channels(samples)

    def show_batch(self, split: str | None = None, *, batch: "Batch | None" = None, limit: int = 16) -> "Figure":
        """Draw what the model gets, un-normalised, with class names and mixing weights.

        Args:
            split: Training by default, if there is any.
            batch: One of that split's batches. Its first by default.
            limit: The most samples to draw.
        """
        from datamodules.previews.batches import draw_batch

        catalog = self.read_catalog()
        split = split or ("train" if "train" in catalog else catalog.splits()[0])
        feed = self.make_course().feed() if split == "train" else self.make_evaluation_feed(split)
        pipeline = self.make_pipeline(split, training=split == "train", substitutes=feed.substitutes)
        return draw_batch(pipeline, batch or pipeline.load(next(feed.works(0, 0))), limit)

    def plot_classes(self) -> "Figure":
        """Plot each class's samples in every split, and in one epoch as the sampler draws them."""
        from datamodules.previews.charts import draw_classes

        catalog, request = self.read_catalog(), self.make_request()
        hidden = ("val", "test") if "query" in catalog else ()
        tables = {
            split: self.labelled_table(split) for split in request.splits if split in catalog and split not in hidden
        }
        return draw_classes(tables, lambda: self.make_course().feed(), request.sample_noun)

    def plot_schedule(self, epochs: int = 3) -> "Figure":
        """Plot the resolution and global batch size of each training step."""
        from datamodules.previews.charts import draw_schedule

        return draw_schedule(self.make_course().feed(), epochs, video=self.make_request().video)


def _is_set(value: Any, default: Any) -> bool:
    return type(value) is not type(default) or value != default
