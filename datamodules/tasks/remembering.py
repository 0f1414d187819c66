"""What a DataModule leaves in a checkpoint, and takes from one."""

import contextlib
import copy
import dataclasses
import inspect
import pickle
import re
import warnings
from collections.abc import Collection, Mapping
from typing import Any, Self

from datamodules import trainer
from datamodules.answers.memory import BY_SPLIT, DIGEST, Memory
from datamodules.answers.plain import from_plain, place_to_plain, redacted, spelt, to_plain, vars_of, without_defaults
from datamodules.errors import DataError, DataModulesError, NoLabelsError, SettingError, UnknownOptionError, some, warn
from datamodules.loading.pipeline import Pipeline
from datamodules.loading.position import State, check_version
from datamodules.samplers.feeds import Feed
from datamodules.settings import copied
from datamodules.sources.catalog import Catalog
from datamodules.sources.training_record import TrainingRecord
from datamodules.tasks.checkpoint_split import CheckpointSplit
from datamodules.tasks.data import Absent
from datamodules.tasks.options import for_split
from datamodules.tasks.planning import Planning
from datamodules.trainer.checkpoints import data_state, read_checkpoint


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


_OF_MACHINE = _names(
    """storage_options num_workers prefetch persistent_workers pin_memory start_method numa device timeout cache_dir
    cache_gb"""
)
_OF_CACHE = _names("cache cache_max_side cache_eval")
_OF_FILES = _names(
    """root masks layout exclude sharded_stream distractors camera_pattern frame_rate time_unit val_split folds fold
    group_by sampler"""
)
"""Settings that say nothing of other data."""
_PREPROCESSING = _names(
    "normalize num_frames axes slowfast_alpha eval_views combine normalize_views gem_power ignore_index mask_values"
)
_OF_EVALUATION = _names("interpolation mean std crop_pct crop_mode eval_short_side")
"""An Augment's settings that are not for training alone."""
_ONE_OF = tuple(
    map(_names, ("batch_size global_batch_size", "val_split folds", "frame_stride fps segments", "decode cache"))
)
_OF_LIGHTNING_CLI = "_instantiator"
"""Marks hyperparameters that are a subclass's own arguments, from which Lightning rebuilds it."""
_SIGNED = re.compile(rb"://[^\s?@]{1,2000}[?@]")


class Remembering(Planning, trainer.LightningDataModule):
    chosen: frozenset[str] = frozenset()
    """The settings that the user has not left open."""
    _replaced: dict[str, Any] = {}  # noqa: RUF012
    _record: tuple[Catalog, TrainingRecord] | None = None
    remembered: Memory | None = None
    """From the checkpoint that it was last given, until it is trained on."""
    loaded_position: State | None = None
    _told: frozenset[str] = frozenset()

    def note_chosen(self, name: str) -> None:
        self.chosen |= {name}
        self._replaced = {other: value for other, value in self._replaced.items() if other != name}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_record": None}

    # Saving

    @property
    def hparams(self) -> Any:
        """The settings as they are now, as plain values and without credentials. Callables are only named.

        To change a setting, assign to the DataModule itself. `save_hyperparameters()` sends them to the loggers too.
        """
        kept: Any = super().hparams
        if "bad_files" not in vars(self) or _OF_LIGHTNING_CLI in kept:
            return kept
        self._hparams = type(kept)({**kept, **self._plain_settings([])})  # a new one, as copies share the old
        return self._hparams

    @property
    def hparams_initial(self) -> Any:
        # For loggers. `save_hyperparameters` has taken the settings as they were given, credentials and all.
        initial, plain = super().hparams_initial, self.hparams
        return type(initial)({name: plain.get(name, value) for name, value in initial.items()})

    @classmethod
    def _takes_settings(cls) -> bool:
        return "__dataclass_fields__" in next(vars(kind) for kind in cls.__mro__ if "__init__" in vars(kind))

    def _plain_settings(self, unstored: list[str]) -> dict[str, Any]:
        names = [each.name for each in dataclasses.fields(self) if each.init]
        known = {"classes": self.given_classes, "storage_options": None}
        given = {name: known[name] if name in known else getattr(self, name) for name in names}
        return {
            name: (place_to_plain if name in ("data", "distractors") else to_plain)(value, name, unstored)
            for name, value in given.items()
        }

    def without_credentials(self) -> Self:
        # For a model that keeps the whole DataModule among its hyperparameters.
        other = copy.copy(self)
        for name in {"data", "given_classes", *_OF_FILES} & vars(other).keys():
            vars(other)[name] = redacted(vars(other)[name])
        if _SIGNED.search(pickle.dumps(other.data)):  # in a frame or a dataset
            vars(other)["data"] = Absent([])
        vars(other).update(storage_options=None, _hparams_initial=self.hparams_initial)
        vars(other).pop("_hparams", None)
        return other

    def make_memory(self) -> Memory:
        catalog, unstored = self.read_catalog(), list[str]()
        plain = without_defaults(self._plain_settings(unstored), self)
        left = _OF_MACHINE + (() if self.cache_eval else _OF_CACHE)  # a cache that evaluation uses may change pixels
        kept = {name: value for name, value in plain.items() if name not in left}
        unstored = [name for name in dict.fromkeys(unstored) if name.partition(".")[0] in kept]
        if self.pool is not None and (self._record is None or self._record[0] is not catalog):
            self._record = catalog, TrainingRecord.of(self.pool, catalog)
        record = self._record[1] if self.pool is not None and self._record else None
        return Memory(
            self.classes, catalog.target, list(catalog.value_names), kept, unstored, self.preprocessing(), record
        )

    def preprocessing(self) -> dict[str, Any]:
        # All that decides the evaluation inputs.
        augment, size = self.make_augment(), self.make_shape(training=False).size
        found = {"image_size": size} | {name: getattr(self, name) for name in _PREPROCESSING if hasattr(self, name)}
        found |= {f"augment.{name}": getattr(augment, name) for name in _OF_EVALUATION}
        if side := augment.short_side_for(size):
            found |= {"augment.eval_short_side": side, "augment.crop_pct": None}
        found |= {f"pixels.{name}": value for name, value in vars_of(self.make_pixels()).items()}
        if frames := getattr(self.make_fields()["inputs"], "sampling", None):
            stride = None if frames.fps or frames.segments else frames.stride
            found |= {"frame_stride": stride, "fps": frames.fps, "segments": frames.segments}
        if windows := getattr(self, "windows", None):
            found["windows.seconds"] = windows.seconds
        splits = "val", "test", "predict"
        by_split = {
            "transform": {split: for_split(self.transform, split) for split in splits},
            "add_transform": {
                split: [hook.function for at, hook in self.added_steps if at is None or self.takes_step(split, at)]
                for split in splits
            },
        }
        return to_plain(found | by_split, "", [])

    # Loading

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
        state, hparams = data_state(checkpoint), checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY) or {}
        if hparams_file is not None or (_OF_LIGHTNING_CLI in hparams and not cls._takes_settings()):
            trust = {} if weights_only is None else {"weights_only": weights_only}
            return super().load_from_checkpoint(checkpoint_path, map_location, hparams_file, **trust, **settings)
        if state is not None:
            check_version(state)
        memory = Memory([]) if state is None else Memory.of(state)
        if not cls._takes_settings():
            arguments = _own_arguments(cls, hparams, memory, settings) | settings
            try:
                inspect.signature(cls).bind(**arguments)
            except TypeError as error:
                raise UnknownOptionError(
                    f"Cannot rebuild {cls.__name__} from {checkpoint_path}: {error}. Give it the arguments of its "
                    "`__init__`, or let that store them, as in self.save_hyperparameters({'name': value})."
                ) from None
            made = cls(**arguments)
            made.recall(checkpoint, settings)
        else:
            if not memory.preprocessing:
                unknown = f"{checkpoint_path} does not hold the settings that it was trained with."
                if "data" not in settings:
                    raise DataError(f"{unknown} Give them all, beginning with `data`.")
                if not {"image_size", "augment", "transform"} & settings.keys():
                    warn(f"{unknown} Give the same `image_size` and `augment` again.")
            made = cls._rebuilt(memory, state or {}, settings)
            made.chosen = frozenset(settings)
            made.follow(memory)  # a default may have changed since
        made.remembered, made.loaded_position = memory, state
        return made

    @classmethod
    def _rebuilt(cls, memory: Memory, state: State, given: dict[str, Any]) -> Self:
        stored, lost = _stored_settings(memory, given, {each.name for each in dataclasses.fields(cls)})
        stored |= _targets(memory, given, open_classes=cls.open_classes)
        of_data = [name for name in lost if name in ("data", *_OF_FILES) and name != "sampler"]
        if "data" not in given:
            stored |= {"data": Absent(of_data)} if of_data else {}
            _warn_of_lost({name: was for name, was in lost.items() if name not in of_data})
            return cls(**stored | given)
        unstored: list[str] = []
        moved = place_to_plain(given["data"], "data", unstored) != memory.settings.get("data") or bool(
            unstored or of_data
        )
        left = () if not moved else ("masks",) if cls._is_moved(memory, state, stored, given) else _OF_FILES
        idle = ("sampler", "root", "masks", "exclude") if left == _OF_FILES else ()
        _warn_of_lost({name: was for name, was in lost.items() if name not in idle})
        made = cls(**{name: value for name, value in stored.items() if name not in left} | given)
        if left == _OF_FILES and "classes" not in given and made.is_unlabelled():
            made.data = {"predict": made.data}
        return made

    @classmethod
    def _is_moved(cls, memory: Memory, state: State, stored: dict[str, Any], given: dict[str, Any]) -> bool:
        """Whether the data is the training data elsewhere: it has the same samples, or some of each side."""
        if not stored.keys() & set(_OF_FILES):
            return False
        chosen = {name: value for name, value in (stored | given).items() if name != "masks" or name in given}
        chosen |= {name: memory.settings.get(name, getattr(cls, name)) for name in ("val_split", "folds", "fold")}
        with contextlib.suppress(DataModulesError), warnings.catch_warnings(action="ignore"):
            made = cls(**chosen)
            made.checkpoint_split = CheckpointSplit(memory)
            if made.was_trained_on(state):
                return True
            if made.pool is not None and memory.record is not None:
                return memory.record.held_rows(made.pool, made.make_division()) is not None
        return False

    def is_unlabelled(self) -> bool:
        # Whether `data` is only files to predict, though it reads as training data: it lacks labels or masks, or its
        # folders are none of the classes. Any other fault shows when it is used.
        with warnings.catch_warnings(record=True, action="always") as caught:
            unlabelled = self._reads_as_unlabelled()
        for each in () if unlabelled else caught:  # they hold only for the reading that is kept
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)
        return unlabelled

    def _reads_as_unlabelled(self) -> bool:
        try:
            catalog = self.read_catalog()
        except DataModulesError as error:
            return lacks_labels(error, self.data)
        if catalog.splits() != ["train"] or not catalog.given or isinstance(self.data, Mapping):
            return False
        with contextlib.suppress(DataModulesError):
            catalog.table("train")
            return False
        (unnamed := copy.copy(self)).classes = None  # type: ignore[assignment]
        return set(unnamed.classes).isdisjoint(catalog.classes)

    def was_trained_on(self, state: State) -> bool:
        catalog = self.read_catalog()
        return "identity" in state and "train" in catalog and catalog.digest("train") == state["identity"][DIGEST]

    def recall(self, checkpoint: dict[str, Any], keep: Collection[str] = ()) -> None:
        # Take over a checkpoint's targets and all else, but for the settings that `keep` has by dotted name.
        if (state := data_state(checkpoint)) is None:
            return
        self.remembered = memory = Memory.of(state)
        own = {"target": self.target, "classes": self.given_classes}
        chosen = {name: value for name, value in own.items() if value is not None}
        for name, value in _targets(memory, chosen, open_classes=self.open_classes).items():
            if name not in chosen and name not in keep:
                setattr(self, name, value)
        self.follow(memory, keep)

    def follow(self, memory: Memory, keep: Collection[str] | None = None) -> None:
        # Prepare and divide the data as for this model, wherever the user has left that open.
        if self.checkpoint_split is not None and self.checkpoint_split.memory == memory:
            return
        vars(self).update(self._replaced)
        self._replaced = {}
        self._take_preprocessing(memory, self._chosen_parts() if keep is None else keep)
        self.use_split(CheckpointSplit(memory))

    def _chosen_parts(self) -> set[str]:
        augment, pixels = self.make_augment(), self.make_pixels()
        parts = {f"augment.{name}" for name in _OF_EVALUATION if augment.given(name) is not None}
        parts |= {f"pixels.{name}" for name in without_defaults(vars_of(pixels), pixels)}
        parts = {name for name in parts if name.partition(".")[0] in self.chosen}
        return parts | self.chosen - {"augment", "pixels"} | ({"image_size"} if augment.eval_size else set())

    def _take_preprocessing(self, memory: Memory, keep: Collection[str]) -> None:
        keep = {*keep, *(name for group in _ONE_OF if set(group) & set(keep) for name in group)}
        keep |= {"augment.eval_short_side"} if keep & {"augment.crop_pct", "augment.crop_mode"} else set()
        keep |= {"augment.crop_pct", "augment.crop_mode"} if self.make_augment().eval_short_side else set()

        def take(name: str, value: Any) -> None:
            self._replaced.setdefault(name, getattr(self, name))
            vars(self)[name] = value

        if getattr(self, "windows", False) is None and "windows" not in keep:
            take("windows", from_plain(memory.settings.get("windows")))
        for name, (was, now) in memory.changed(self.preprocessing(), "test").items():
            setting, _, part = name.partition(".")
            if {name, setting} & keep or name == "add_transform":
                continue
            if name in (*BY_SPLIT, *memory.unstored):
                if not now:
                    raise _needed({setting: memory.settings.get(setting)})
            elif not part:
                take(name, from_plain(was))
            else:
                inner = self.make_augment() if setting == "augment" else getattr(self, setting) or self.make_pixels()
                setattr(inner := copied(inner), part, from_plain(was))
                take(setting, inner)
        chosen = self.chosen
        self.check_settings()
        self.chosen = chosen

    # Evaluating

    def find_memory(self) -> Memory | None:
        # Of the model that a Trainer is evaluating, or else of the checkpoint that was loaded here.
        if (run := trainer.current(self)) is None:
            return self.remembered
        if run.trainer.state.fn == "fit":
            return None
        return self.remembered if run.trained is None else Memory.of(run.trained)

    def _suit_model(self) -> Memory | None:
        if (memory := self.find_memory()) is None:
            return None
        self.follow(memory)
        catalog, run = self.read_catalog(), trainer.current(self)
        by_name = run is not None and run.trainer.state.fn == "predict"  # a table of predictions needs no numbers
        if memory.classes and catalog.classes and not by_name:
            self.adopt_classes(memory.classes, resuming=False)
        return memory

    def make_evaluation_feed(self, split: str, name: str | None = None) -> Feed:
        self._suit_model()
        return super().make_evaluation_feed(split, name)

    def make_pipeline(self, split: str, *, training: bool, **options: Any) -> Pipeline:  # type: ignore[override]
        if not training and (memory := self._suit_model()) is not None:
            self.compare_with(memory, split)
            if split in ("val", "test") and self.checkpoint_split is not None:
                self.checkpoint_split.check_held_out(self, split)
        return super().make_pipeline(split, training=training, **options)

    def compare_with(self, memory: Memory, split: str) -> None:
        # What still differs is the user's choice, unless it is code that has not been given again.
        changed, catalog = memory.changed(self.preprocessing(), split), self.read_catalog()
        if "add_transform" in changed and not self.added_steps:
            raise SettingError(
                f"The model was trained with the steps {some(changed['add_transform'][0])}, but a checkpoint holds no "
                "code. Give them to `add_transform` again. To do without, add a step that returns its image."
            )
        told = [f"{name} was {spelt(was)}, and is {spelt(now)}" for name, (was, now) in changed.items()]
        if catalog.given and not self.open_classes and memory.classes and catalog.classes != memory.classes:
            told.append(f"the classes were {some(memory.classes)}, and are {some(catalog.classes)}")
        if set(told) - self._told:
            self._told |= set(told)
            warn(f"Your settings take the place of those that the model was trained with: {'; '.join(told)}.")


def lacks_labels(error: Exception, data: Any) -> bool:
    """Whether the data was refused for a lack of labels or masks, which a trained model can do without."""
    return isinstance(error, NoLabelsError) and not isinstance(data, Mapping)


def _stored_settings(
    memory: Memory, given: Mapping[str, Any], known: set[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that can be restored and are not given, and descriptions of those that cannot."""
    replaced = {name for group in _ONE_OF if any(given.get(name) for name in group) for name in group} | given.keys()
    replaced |= {"fold"} if "folds" in replaced else set()
    plain = {name: value for name, value in memory.settings.items() if name not in (*replaced, *_OF_MACHINE)}
    if foreign := [name for name in plain if name not in known]:
        warn(f"The checkpoint has settings that this DataModule lacks: {some(foreign)}. Is it of another task?")
    plain = {name: value for name, value in plain.items() if name in known}
    lost = {
        name: plain.pop(name)
        for name in dict.fromkeys(each.partition(".")[0] for each in memory.unstored)
        if name in plain
    }
    lost.pop("classes", None)
    transforms = any(memory.preprocessing.get("transform", {}).values())
    if needed := {
        n: was for n, was in lost.items() if n in ("pixels", "eval_views") or (n == "transform" and transforms)
    }:
        raise _needed(needed)
    return {name: from_plain(value) for name, value in plain.items()}, lost


def _own_arguments(kind: Any, hparams: Mapping[str, Any], memory: Memory, given: Mapping[str, Any]) -> dict[str, Any]:
    """For a subclass with an `__init__` of its own: what is stored of the arguments that it names."""
    named, fields = set(inspect.signature(kind).parameters), {each.name for each in dataclasses.fields(kind)}
    if not memory.preprocessing:  # the first release left them to Lightning
        takes_all = inspect.getfullargspec(kind.__init__).varkw
        return {name: value for name, value in hparams.items() if name in named or takes_all}
    named -= {name.partition(".")[0] for name in memory.unstored} | {*_OF_MACHINE}
    if "data" in given and place_to_plain(given["data"], "data", []) != memory.settings.get("data"):
        named -= set(_OF_FILES)
    own = {name: value for name, value in hparams.items() if name not in fields}
    return {name: from_plain(value) for name, value in (own | memory.settings).items() if name in named}


def _targets(memory: Memory, given: Mapping[str, Any], *, open_classes: bool) -> dict[str, Any]:
    """The settings that make new data, even without labels, have the checkpoint's kind of target."""
    found: dict[str, Any] = {"target": memory.target} if memory.target in ("multilabel", "value") else {}
    named = memory.classes and not open_classes and given.get("target") != "value"
    return found | ({"classes": memory.classes} if named else {})


def _listed(lost: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={spelt(was)}" for name, was in lost.items())


def _needed(lost: Mapping[str, Any]) -> SettingError:
    command = " The command takes +datamodule.pixels.reader=module.function." if "pixels" in lost else ""
    return SettingError(
        f"The model was trained with {_listed(lost)}, but a checkpoint holds no code. Give "
        f"{' and '.join(f'`{name}`' for name in lost)} again, or assign None to do without.{command}"
    )


def _warn_of_lost(lost: Mapping[str, Any]) -> None:
    if lost:
        warn(f"A checkpoint holds no code, credentials or large arrays, so it lacks {_listed(lost)}. Give it again.")
