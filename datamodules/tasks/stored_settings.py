"""Which of a DataModule's settings a checkpoint holds, and in what form."""

import copy
import dataclasses
import pickle
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from datamodules.errors import (
    SettingError,
)
from datamodules.lightning.memory import Memory
from datamodules.lightning.plain_values import place_to_plain, redacted, spelt, to_plain, vars_of
from datamodules.settings import as_size
from datamodules.tasks.catalog_reader import Absent
from datamodules.tasks.options import for_split

if TYPE_CHECKING:
    from datamodules.tasks.base import DataModule


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split())


OF_MACHINE = _names(
    """storage_options num_workers prefetch persistent_workers pin_memory start_method numa device timeout cache_dir
    cache_gb"""
)
OF_CACHE = _names("cache cache_max_side cache_eval")
OF_FILES = _names(
    """root masks layout exclude filters sharded_stream distractors camera_pattern frame_rate time_unit val_split folds
    fold group_by sampler"""
)
"""Settings that say nothing of other data."""
_PREPROCESSING = _names(
    """normalize num_frames axes slowfast_alpha eval_views combine normalize_views gem_power ignore_index mask_values
    style instance_masks"""
)
OF_EVALUATION = _names("interpolation mean std crop_pct crop_mode eval_short_side")
"""An Augment's settings that are not for training alone."""
ONE_OF = tuple(
    map(_names, ("batch_size global_batch_size", "val_split folds", "frame_stride fps segments", "decode cache"))
)
OF_LIGHTNING_CLI = "_instantiator"
"""Marks hyperparameters that are a subclass's own arguments, from which Lightning rebuilds it."""
_SIGNED = re.compile(rb"://[^\s?@]{1,2000}[?@]")


def plain_settings(dm: "DataModule", unstored: list[str]) -> dict[str, Any]:
    names = [each.name for each in dataclasses.fields(dm) if each.init]
    known = {"classes": dm.given_classes, "storage_options": None}
    given = {name: known[name] if name in known else getattr(dm, name) for name in names}
    return {
        name: (place_to_plain if name in ("data", "distractors") else to_plain)(value, name, unstored)
        for name, value in given.items()
    }


def without_credentials(dm: "DataModule") -> "DataModule":
    """For a model that keeps the whole DataModule among its hyperparameters."""
    other = copy.copy(dm)
    for name in {"data", "given_classes", *OF_FILES} & vars(other).keys():
        vars(other)[name] = redacted(vars(other)[name])
    if _SIGNED.search(pickle.dumps(other.data)):  # in a frame or a dataset
        vars(other)["data"] = Absent([])
    vars(other).update(storage_options=None, _hparams_initial=dm.hparams_initial)
    vars(other).pop("_hparams", None)
    return other


def preprocessing(dm: "DataModule") -> dict[str, Any]:
    """All that decides the evaluation inputs."""
    augment, size = dm.make_augment(), dm.make_shape(training=False).size
    found = {"image_size": size} | {name: getattr(dm, name) for name in _PREPROCESSING if hasattr(dm, name)}
    found |= {f"augment.{name}": getattr(augment, name) for name in OF_EVALUATION}
    if side := augment.short_side_for(size):
        found |= {"augment.eval_short_side": side, "augment.crop_pct": None}
    found |= {f"pixels.{name}": value for name, value in vars_of(dm.make_pixels()).items()}
    if frames := getattr(dm.make_fields()["inputs"], "sampling", None):
        stride = None if frames.fps or frames.segments else frames.stride
        found |= {"frame_stride": stride, "fps": frames.fps, "segments": frames.segments}
    if windows := getattr(dm, "windows", None):
        found["windows.seconds"] = windows.seconds
    if tiles := getattr(dm, "tiles", None):
        found["tiles.size"] = as_size("size", tiles.size)
    splits = "val", "test", "predict"
    by_split = {
        "transform": {split: for_split(dm.transform, split) for split in splits},
        "add_transform": {
            split: [hook.function for at, hook in dm.added_steps if at is None or dm.takes_step(split, at)]
            for split in splits
        },
    }
    return to_plain(found | by_split, "", [])


def target_settings(memory: Memory, given: Mapping[str, Any], *, open_classes: bool) -> dict[str, Any]:
    """The settings that make new data, even without labels, have the checkpoint's kind of target."""
    found: dict[str, Any] = {"target": memory.target} if memory.target in ("multilabel", "value") else {}
    named = memory.classes and not open_classes and given.get("target") != "value"
    return found | ({"classes": memory.classes} if named else {})


def needed(lost: Mapping[str, Any]) -> SettingError:
    command = " The command takes +datamodule.pixels.reader=module.function." if "pixels" in lost else ""
    return SettingError(
        f"The model was trained with {listed(lost)}, but a checkpoint holds no code. Give "
        f"{' and '.join(f'`{name}`' for name in lost)} again, or assign None to do without.{command}"
    )


def listed(lost: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={spelt(was)}" for name, was in lost.items())
