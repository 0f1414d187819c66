"""A checkpoint remembers which model it is and how that sees the data, so `ckpt_path` alone is enough to use it."""

import dataclasses
import inspect
from collections.abc import Collection
from typing import Any

from hydra.utils import get_class
from omegaconf import DictConfig, OmegaConf, open_dict

from datamodules.cli.config import build_datamodule, is_secret, packaged, plain, typed_keys
from datamodules.cli.models import Detector, Reference, Regressor, Segmenter, build_model, count_outputs
from datamodules.cli.own_models import FROM_DATA, arguments_of, chosen_keys, constructor_of, set_pretrained
from datamodules.errors import DataError, SettingError, redact
from datamodules.lightning.checkpoints import read_checkpoint
from datamodules.lightning.plain_values import redacted
from datamodules.tasks.base import DataModule

KEY = "datamodules_command"
VERSION = 1
# Only these are ever read back, so a checkpoint cannot name code to run.
_OF_MODEL = "model.name", "model.options", "model.embedding_size"
# The first release kept these here. They are in the DataModule's own memory now.
_OF_DATA = (
    *(f"augment.{name}" for name in ("interpolation", "mean", "std", "crop_pct", "crop_mode")),
    *(f"datamodule.{name}" for name in ("image_size", "num_frames", "frame_stride", "fps", "segments")),
)


def make_entry(config: DictConfig) -> dict[str, Any]:
    """What `recall` needs."""
    settings = {key: redacted(plain(config, key)) for key in _OF_MODEL}
    entry = {"version": VERSION, "task": config.datamodule._target_, "settings": settings}
    if config.model.get("_target_"):
        arguments = {name: value for name, value in arguments_of(config).items() if _is_public(name, value)}
        entry |= {"model": config.model._target_, "arguments": arguments}
    return entry


def _is_public(name: str, value: Any) -> bool:
    items = value.items() if isinstance(value, dict) else ()
    return not is_secret(name) and redact(repr(value)) == repr(value) and all(_is_public(str(n), v) for n, v in items)


def restore(config: DictConfig, *, divided: bool = False) -> tuple[DataModule, Any]:
    """The data as the model was trained to see it, and the model with its weights."""
    checkpoint = recall(config)
    if not checkpoint and not config.model.get("pretrained"):
        raise SettingError("There are no weights to evaluate. Give ckpt_path=FILE, or model.pretrained=true.")
    set_pretrained(config, not checkpoint)
    dm = recalled_data(config, checkpoint, divided=divided or config.split == "val")
    model = build_model(config, dm, None if dm.open_classes or not checkpoint else _saved_outputs(dm))
    if checkpoint:
        load_weights(config, model, checkpoint)
    elif isinstance(model, Segmenter | Detector | Regressor):
        raise SettingError(
            f"The pretrained {config.model.name} only classifies. Train it first, and give ckpt_path=FILE."
        )
    elif isinstance(model, Reference) and not dm.open_classes and dm.num_classes not in (0, model.num_classes):
        raise SettingError(
            f"The pretrained {config.model.name} has other classes than the data's {dm.num_classes}. "
            "Train it first and give ckpt_path=FILE, or list all of its classes in datamodule.classes."
        )
    return dm, model


def recalled_data(
    config: DictConfig, checkpoint: dict[str, Any], keep: Collection[str] = (), *, divided: bool = True
) -> DataModule:
    """With the checkpoint's targets, preprocessing and, if `divided`, split, where the user has not chosen others."""
    dm = build_datamodule(config)
    if checkpoint:
        dm.checkpoint_memory.recall(checkpoint, {*keep, *_chosen_settings(config)})
    dm.prepare_data()
    if divided and dm.catalog_reader.checkpoint_split is not None:
        dm.catalog_reader.checkpoint_split.recall(dm, _chosen_settings(config))
    return dm


def _chosen_settings(config: DictConfig) -> set[str]:
    """By their names in the DataModule, such as `image_size` and `augment.mean`."""
    kind, typed, chosen = get_class(config.datamodule._target_), typed_keys(), set()
    usual = {each.name: each.default for each in dataclasses.fields(kind)}
    for name, value in plain(config, "datamodule").items():
        if name != "augment" and isinstance(value, dict):
            chosen |= {f"pixels.{part}" for part in value} if name == "pixels" else {name}
        elif name != "augment" and (value != usual.get(name) or f"datamodule.{name}" in typed):
            chosen.add(name)
    given = plain(config, "datamodule.augment") or {}
    return chosen | {
        f"augment.{name}" for name, value in given.items() if value is not None or f"augment.{name}" in typed
    }


def _saved_outputs(dm: DataModule) -> int | None:
    memory = dm.checkpoint_memory.loaded
    count = memory and (max(len(memory.values), 1) if memory.target == "value" else len(memory.classes))
    return count or count_outputs(dm) or None


def load_weights(config: DictConfig, model: Any, checkpoint: dict[str, Any]) -> None:
    model.configure_model()
    model.on_load_checkpoint(checkpoint)
    try:
        model.load_state_dict(checkpoint["state_dict"], strict=model.strict_loading)
    except RuntimeError as error:
        raise SettingError(
            f"The weights in {config.ckpt_path} do not fit {config.model.get('_target_') or config.model.name}: "
            f"{str(error).splitlines()[1].strip()[:200]} Use the model and classes that it was trained with."
        ) from None


def recall(config: DictConfig) -> dict[str, Any]:
    """Load `ckpt_path`, if given, and take from it the settings that the user has left at their defaults."""
    if config.ckpt_path is None:
        return {}
    if OmegaConf.is_list(config.ckpt_path):
        raise SettingError(f"ckpt_path={config.ckpt_path} lists several files, which only `predict` takes. Give one.")
    checkpoint = read_checkpoint(str(config.ckpt_path))
    entry, own = checkpoint.get(KEY, {}), config.model.get("_target_")
    if entry and entry["version"] != VERSION:
        raise DataError(f"{config.ckpt_path} has format version {entry['version']}. Upgrade datamodules.")
    if entry and entry["task"] != config.datamodule._target_:
        raise SettingError(f"{config.ckpt_path} was trained with {entry['task']}. Choose that with `datamodule=`.")
    if entry.get("model") and not own:
        raise SettingError(
            f"{config.ckpt_path} was trained with {entry['model']!r}. A checkpoint never makes the command import "
            "code, so name that class yourself with model._target_=, if you trust it."
        )
    if own:
        _recall_arguments(config, entry.get("arguments") or checkpoint.get("hyper_parameters") or {})
    _recall_settings(config, {} if own else entry.get("settings", {}))
    set_pretrained(config, False)
    return checkpoint


def _recall_settings(config: DictConfig, settings: dict[str, Any]) -> None:
    typed = typed_keys()
    if typed & {f"datamodule.{name}" for name in ("frame_stride", "fps", "segments")}:  # each excludes the others
        typed |= {"datamodule.frame_stride", "datamodule.fps", "datamodule.segments"}
    defaults = packaged("datamodule=video")
    for key in (*_OF_MODEL, *_OF_DATA):
        saved = settings.get(key)
        if isinstance(saved, dict):  # timm would unpickle that file
            saved = {name: value for name, value in saved.items() if name != "checkpoint_path"}
        inert = "${" not in repr(saved) and "_target_" not in repr(saved)
        if saved is not None and inert and key not in typed and plain(config, key) == plain(defaults, key):
            OmegaConf.update(config, key, saved, merge=False)


def _recall_arguments(config: DictConfig, saved: dict[str, Any]) -> None:
    """Numbers are taken over. Text may name code, so the user has to give it again."""
    chosen, given = chosen_keys(config), arguments_of(config)
    for name, parameter in inspect.signature(constructor_of(config)).parameters.items():
        if name not in saved or name in (*chosen, "pretrained") or (name in FROM_DATA and saved[name] is None):
            continue
        if repr(saved[name]) == repr(given.get(name, parameter.default)):
            continue
        if not _is_numeric(saved[name]):
            raise SettingError(
                f"{config.ckpt_path} was trained with {name}={saved[name]!r:.200}. Only numbers are taken from a "
                f"checkpoint to your own class, so set it yourself with ++model.{name}=."
            )
        with open_dict(config):
            config.model[name] = saved[name]


def _is_numeric(value: Any) -> bool:
    return all(map(_is_numeric, value)) if isinstance(value, list | tuple) else isinstance(value, int | float | None)
