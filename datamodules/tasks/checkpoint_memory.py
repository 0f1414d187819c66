"""What a DataModule leaves in a checkpoint, and takes from one."""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from datamodules.errors import SettingError, some, warn
from datamodules.lightning.checkpoints import data_state
from datamodules.lightning.memory import BY_SPLIT, Memory, as_lists
from datamodules.lightning.plain_values import from_plain, spelt, to_plain, vars_of, without_defaults
from datamodules.lightning.trained_models import trained_with
from datamodules.loading.position import State
from datamodules.samples.catalog import Catalog
from datamodules.samples.holding_out.training_record import TrainingRecord
from datamodules.settings import copied
from datamodules.tasks.checkpoint_split import CheckpointSplit
from datamodules.tasks.stored_settings import (
    OF_CACHE,
    OF_EVALUATION,
    OF_MACHINE,
    ONE_OF,
    needed,
    plain_settings,
    preprocessing,
    target_settings,
    without_credentials,
)

if TYPE_CHECKING:
    from datamodules.tasks.base import DataModule


class CheckpointMemory:
    """
    Attributes:
        chosen: The settings that the user has not left open.
        loaded: From the checkpoint that the DataModule was last given, until it is trained on.
    """

    def __init__(self, dm: "DataModule") -> None:
        self.dm, given = dm, vars(dm)
        self.chosen = frozenset(each.name for each in fields(dm) if _is_set(given.get(each.name), each.default))
        self.loaded: Memory | None = None
        self.loaded_position: State | None = None
        self._replaced: dict[str, Any] = {}
        self._record: tuple[Catalog, TrainingRecord] | None = None
        self._told = frozenset[str]()
        self._embeds = False
        self._last_served: Memory | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_record": None}

    def note_chosen(self, name: str) -> None:
        self.chosen |= {name}
        self._replaced = {other: value for other, value in self._replaced.items() if other != name}

    def make(self) -> Memory:
        catalog, unstored = self.dm.read_catalog(), list[str]()
        plain = without_defaults(plain_settings(self.dm, unstored), self.dm)
        left = OF_MACHINE + (() if self.dm.cache_eval else OF_CACHE)  # a cache that evaluation uses may change pixels
        kept = {name: value for name, value in plain.items() if name not in left}
        unstored = [name for name in dict.fromkeys(unstored) if name.partition(".")[0] in kept]
        if self.dm.catalog_reader.pool is not None and (self._record is None or self._record[0] is not catalog):
            self._record = catalog, TrainingRecord.of(self.dm.catalog_reader.pool, catalog)
        record = self._record[1] if self.dm.catalog_reader.pool is not None and self._record else None
        targets = self.dm.classes, catalog.target, list(catalog.value_names)
        return Memory(*targets, kept, unstored, preprocessing(self.dm), record, self.dm.class_codes())

    def recall(self, checkpoint: dict[str, Any], keep: Collection[str] = ()) -> None:
        """Take over a checkpoint's targets and all else, but for the settings that `keep` has by dotted name."""
        if (state := data_state(checkpoint)) is None:
            return
        self.loaded = memory = Memory.of(state)
        own = {"target": self.dm.target, "classes": self.dm.given_classes}
        chosen = {name: value for name, value in own.items() if value is not None}
        for name, value in target_settings(memory, chosen, open_classes=self.dm.open_classes).items():
            if name not in chosen and name not in keep:
                setattr(self.dm, name, value)
        self.follow(memory, keep)

    def follow(self, memory: Memory, keep: Collection[str] | None = None) -> None:
        """Prepare and divide the data as for this model, wherever the user has left that open."""
        if (
            self.dm.catalog_reader.checkpoint_split is not None
            and self.dm.catalog_reader.checkpoint_split.memory == memory
        ):
            return
        vars(self.dm).update(self._replaced)
        self._replaced = {}
        self._take_preprocessing(memory, self._chosen_parts() if keep is None else keep)
        self.dm.catalog_reader.use_split(CheckpointSplit(memory))

    def _chosen_parts(self) -> set[str]:
        augment, pixels = self.dm.make_augment(), self.dm.make_pixels()
        parts = {f"augment.{name}" for name in OF_EVALUATION if augment.given(name) is not None}
        parts |= {f"pixels.{name}" for name in without_defaults(vars_of(pixels), pixels)}
        parts = {name for name in parts if name.partition(".")[0] in self.chosen}
        return parts | self.chosen - {"augment", "pixels"} | ({"image_size"} if augment.eval_size else set())

    def _take_preprocessing(self, memory: Memory, keep: Collection[str]) -> None:
        keep = {*keep, *(name for group in ONE_OF if set(group) & set(keep) for name in group)}
        keep |= {"augment.eval_short_side"} if keep & {"augment.crop_pct", "augment.crop_mode"} else set()
        keep |= {"augment.crop_pct", "augment.crop_mode"} if self.dm.make_augment().eval_short_side else set()

        def take(name: str, value: Any) -> None:
            self._replaced.setdefault(name, getattr(self.dm, name))
            vars(self.dm)[name] = value

        for name in {"windows", "tiles"} - keep:
            if getattr(self.dm, name, False) is None:
                take(name, from_plain(memory.settings.get(name)))
        # The second look is for the defaults that follow another setting, as the mean follows `style`.
        looks = (memory.changed(preprocessing(self.dm), "test").items() for _ in range(2))
        for name, (was, now) in itertools.chain.from_iterable(looks):
            setting, _, part = name.partition(".")
            if {name, setting} & keep or name == "add_transform":
                continue
            if name in (*BY_SPLIT, *memory.unstored):
                if not now:
                    raise needed({setting: memory.settings.get(setting)})
            elif not part:
                take(name, from_plain(was))
            else:
                inner = (
                    self.dm.make_augment()
                    if setting == "augment"
                    else getattr(self.dm, setting) or self.dm.make_pixels()
                )
                setattr(inner := copied(inner), part, from_plain(was))
                take(setting, inner)
        chosen = self.chosen
        self.dm.check_settings()
        self.chosen = chosen

    def of_model(self) -> Memory | None:
        """Of the model that a Trainer is evaluating, or else of the checkpoint that was loaded here."""
        if (run := self.dm.planner.run) is None:
            return self.loaded
        if run.trainer.state.fn == "fit":
            return None
        return self.loaded if run.trained is None else Memory.of(run.trained)

    @contextlib.contextmanager
    def serving(self, model: Any, *, embeds: bool) -> Iterator[None]:
        """While a model that was handed to the DataModule runs. Any image may be embedded, as that gives no score."""
        loaded, known = self.loaded, None if model is None else trained_with(model)
        self.loaded, self._embeds = Memory.of(known) if known else loaded, embeds
        try:
            yield
        finally:
            self._last_served, self._embeds = self.of_model(), False
            self.loaded = loaded if known else self.loaded

    def check_embedded(self, split: str) -> None:
        """Before the embeddings of the model that last ran are scored."""
        if (own := self.dm.catalog_reader.checkpoint_split) is not None and own.memory == self._last_served:
            own.check_held_out(self.dm, split)

    def suit_model(self) -> Memory | None:
        if (memory := self.of_model()) is None:
            return None
        self.follow(memory)
        catalog, run = self.dm.read_catalog(), self.dm.planner.run
        by_name = run is not None and run.trainer.state.fn == "predict"  # a table of predictions needs no numbers
        if memory.classes and catalog.classes and not by_name:
            self.dm.catalog_reader.adopt_classes(memory.classes, resuming=False)
        return memory

    def _compare(self, memory: Memory, split: str) -> None:
        """What still differs is the user's choice, unless it is code that has not been given again."""
        changed, catalog = memory.changed(preprocessing(self.dm), split), self.dm.read_catalog()
        if "add_transform" in changed and not self.dm.added_steps:
            raise SettingError(
                f"The model was trained with the steps {some(changed['add_transform'][0])}, but a checkpoint holds no "
                "code. Give them to `add_transform` again. To do without, add a step that returns its image."
            )
        told = [f"{name} was {spelt(was)}, and is {spelt(now)}" for name, (was, now) in changed.items()]
        if catalog.given and not self.dm.open_classes and memory.classes and self.dm.classes != memory.classes:
            told.append(f"the classes were {some(memory.classes)}, and are {some(self.dm.classes)}")
        was, pool = memory.settings.get("filters"), self.dm.catalog_reader.pool
        held = split == "val" and pool is not None and pool.held is not None
        if held and as_lists(was) != as_lists(now := to_plain(self.dm.filters, "filters", [])):
            told.append(
                f"the filters were {spelt(was)}, and are {spelt(now)}, so val has only the samples that were held out "
                "then and that match now"
            )
        if set(told) - self._told:
            self._told |= set(told)
            warn(f"Your settings take the place of those that the model was trained with: {'; '.join(told)}.")

    def check_evaluation(self, split: str) -> None:
        if (memory := self.suit_model()) is not None:
            self._compare(memory, split)
            own = self.dm.catalog_reader.checkpoint_split
            if split in ("val", "test") and own is not None and not self._embeds:
                own.check_held_out(self.dm, split)

    def without_credentials(self) -> "DataModule":
        return without_credentials(self.dm)


def _is_set(value: Any, default: Any) -> bool:
    return type(value) is not type(default) or value != default
