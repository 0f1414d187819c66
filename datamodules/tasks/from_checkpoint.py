"""`load_from_checkpoint`: a DataModule from the settings that a checkpoint holds."""

import contextlib
import dataclasses
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from datamodules.errors import DataError, DataModulesError, UnknownOptionError, some, warn
from datamodules.lightning.checkpoints import data_state
from datamodules.lightning.memory import Memory
from datamodules.lightning.plain_values import from_plain, place_to_plain
from datamodules.loading.position import State, check_version
from datamodules.tasks.catalog_reader import Absent
from datamodules.tasks.checkpoint_split import CheckpointSplit
from datamodules.tasks.stored_settings import (
    OF_FILES,
    OF_LIGHTNING_CLI,
    OF_MACHINE,
    ONE_OF,
    listed,
    needed,
    target_settings,
)


def rebuild(cls: Any, checkpoint_path: Any, checkpoint: dict[str, Any], settings: dict[str, Any]) -> Any:
    state, hparams = data_state(checkpoint), checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY) or {}
    if state is not None:
        check_version(state)
    memory = Memory([]) if state is None else Memory.of(state)
    if not _takes_settings(cls):
        arguments = _own_arguments(cls, hparams, memory, settings) | settings
        try:
            inspect.signature(cls).bind(**arguments)
        except TypeError as error:
            raise UnknownOptionError(
                f"Cannot rebuild {cls.__name__} from {checkpoint_path}: {error}. Give it the arguments of its "
                "`__init__`, or let that store them, as in self.save_hyperparameters({'name': value})."
            ) from None
        made = cls(**arguments)
        made.checkpoint_memory.recall(checkpoint, settings)
    else:
        if not memory.preprocessing:
            unknown = f"{checkpoint_path} does not hold the settings that it was trained with."
            if "data" not in settings:
                raise DataError(f"{unknown} Give them all, beginning with `data`.")
            if not {"image_size", "augment", "transform"} & settings.keys():
                warn(f"{unknown} Give the same `image_size` and `augment` again.")
        made = _rebuilt(cls, memory, state or {}, settings)
        made.checkpoint_memory.chosen = frozenset(settings)
        made.checkpoint_memory.follow(memory)  # a default may have changed since
    made.checkpoint_memory.loaded, made.checkpoint_memory.loaded_position = memory, state
    return made


def is_lightnings_to_rebuild(cls: Any, checkpoint: dict[str, Any]) -> bool:
    return OF_LIGHTNING_CLI in (checkpoint.get(cls.CHECKPOINT_HYPER_PARAMS_KEY) or {}) and not _takes_settings(cls)


def _takes_settings(cls: Any) -> bool:
    return "__dataclass_fields__" in next(vars(kind) for kind in cls.__mro__ if "__init__" in vars(kind))


def _rebuilt(cls: Any, memory: Memory, state: State, given: dict[str, Any]) -> Any:
    stored, lost = _stored_settings(memory, given, {each.name for each in dataclasses.fields(cls)})
    stored |= target_settings(memory, given, open_classes=cls.open_classes)
    of_data = [name for name in lost if name in ("data", *OF_FILES) and name != "sampler"]
    if "data" not in given:
        stored |= {"data": Absent(of_data)} if of_data else {}
        _warn_of_lost({name: was for name, was in lost.items() if name not in of_data})
        return cls(**stored | given)
    unstored: list[str] = []
    moved = place_to_plain(given["data"], "data", unstored) != memory.settings.get("data") or bool(unstored or of_data)
    left = () if not moved else ("masks",) if _is_moved(cls, memory, state, stored, given) else OF_FILES
    idle = ("sampler", "root", "masks", "exclude") if left == OF_FILES else ()
    _warn_of_lost({name: was for name, was in lost.items() if name not in idle})
    made = cls(**{name: value for name, value in stored.items() if name not in left} | given)
    if left == OF_FILES and "classes" not in given and made.catalog_reader.is_unlabelled():
        made.data = {"predict": made.data}
    return made


def _is_moved(cls: Any, memory: Memory, state: State, stored: dict[str, Any], given: dict[str, Any]) -> bool:
    """Whether the data is the training data elsewhere: it has the same samples, or some of each side."""
    if not stored.keys() & set(OF_FILES):
        return False
    chosen = {name: value for name, value in (stored | given).items() if name != "masks" or name in given}
    chosen |= {name: memory.settings.get(name, getattr(cls, name)) for name in ("val_split", "folds", "fold")}
    with contextlib.suppress(DataModulesError), warnings.catch_warnings(action="ignore"):
        reader = cls(**chosen).catalog_reader
        reader.checkpoint_split = CheckpointSplit(memory)
        if reader.was_trained_on(state):
            return True
        if reader.pool is not None and memory.record is not None:
            return memory.record.held_rows(reader.pool, reader.dm.make_division()) is not None
    return False


def _stored_settings(
    memory: Memory, given: Mapping[str, Any], known: set[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that can be restored and are not given, and descriptions of those that cannot."""
    replaced = {name for group in ONE_OF if any(given.get(name) for name in group) for name in group} | given.keys()
    replaced |= {"fold"} if "folds" in replaced else set()
    plain = {name: value for name, value in memory.settings.items() if name not in (*replaced, *OF_MACHINE)}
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
    if missing := {
        n: was for n, was in lost.items() if n in ("pixels", "eval_views") or (n == "transform" and transforms)
    }:
        raise needed(missing)
    return {name: from_plain(value) for name, value in plain.items()}, lost


def _own_arguments(kind: Any, hparams: Mapping[str, Any], memory: Memory, given: Mapping[str, Any]) -> dict[str, Any]:
    """For a subclass with an `__init__` of its own: what is stored of the arguments that it names."""
    named, fields = set(inspect.signature(kind).parameters), {each.name for each in dataclasses.fields(kind)}
    if not memory.preprocessing:  # the first release left them to Lightning
        takes_all = inspect.getfullargspec(kind.__init__).varkw
        return {name: value for name, value in hparams.items() if name in named or takes_all}
    named -= {name.partition(".")[0] for name in memory.unstored} | {*OF_MACHINE}
    if "data" in given and place_to_plain(given["data"], "data", []) != memory.settings.get("data"):
        named -= set(OF_FILES)
    own = {name: value for name, value in hparams.items() if name not in fields}
    return {name: from_plain(value) for name, value in (own | memory.settings).items() if name in named}


def _warn_of_lost(lost: Mapping[str, Any]) -> None:
    if lost:
        warn(f"A checkpoint holds no code, credentials or large arrays, so it lacks {listed(lost)}. Give it again.")
