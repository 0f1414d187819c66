"""A checkpoint remembers which model it is and how that sees the data, so `ckpt_path` alone is enough to use it."""

import inspect
import os
import pickle
from typing import Any

import fsspec
import torch
from omegaconf import DictConfig, OmegaConf, open_dict

from datamodules.cli.config import build_datamodule, is_secret, packaged, plain, typed_keys
from datamodules.cli.models import Reference, Regressor, Segmenter, build_model, count_outputs
from datamodules.cli.own_models import FROM_DATA, arguments_of, chosen_keys, constructor_of
from datamodules.errors import DataError, DataNotFoundError, SettingError, redact
from datamodules.tasks.base import DataModule

KEY = "datamodules_command"
VERSION = 1
# Only these are ever read back, so a checkpoint cannot name code to run.
_REMEMBERED = (
    "model.name",
    "model.options",
    "model.embedding_size",
    *(f"augment.{name}" for name in ("interpolation", "mean", "std", "crop_pct", "crop_mode")),
    *(f"datamodule.{name}" for name in ("image_size", "num_frames", "frame_stride", "fps", "segments")),
)


def make_entry(config: DictConfig, dm: DataModule) -> dict[str, Any]:
    """What `recall` needs."""
    catalog, settings = dm.read_catalog(), {key: plain(config, key) for key in _REMEMBERED}
    entry = {"version": VERSION, "task": config.datamodule._target_, "settings": settings}
    if catalog.target == "value":
        entry["values"] = catalog.value_names or ["value"]
    if config.model.get("_target_"):
        arguments = {name: value for name, value in arguments_of(config).items() if _is_public(name, value)}
        entry |= {"model": config.model._target_, "arguments": arguments}
    return entry


def _is_public(name: str, value: Any) -> bool:
    items = value.items() if isinstance(value, dict) else ()
    return not is_secret(name) and redact(repr(value)) == repr(value) and all(_is_public(str(n), v) for n, v in items)


def restore(config: DictConfig) -> tuple[DataModule, Any]:
    """The data as the model was trained to see it, and the model with its weights."""
    checkpoint = recall(config)
    if not checkpoint and not config.model.get("pretrained"):
        raise SettingError("There are no weights to evaluate. Give ckpt_path=FILE, or model.pretrained=true.")
    dm = recalled_data(config, checkpoint)
    model = build_model(config, dm, None if dm.open_classes or not checkpoint else _saved_outputs(dm, checkpoint))
    if checkpoint:
        load_weights(config, model, checkpoint)
        model.value_names = checkpoint.get(KEY, {}).get("values")
    elif isinstance(model, Segmenter | Regressor):
        raise SettingError(
            f"The pretrained {config.model.name} only classifies. Train it first, and give ckpt_path=FILE."
        )
    elif isinstance(model, Reference) and not dm.open_classes and dm.num_classes not in (0, model.num_classes):
        raise SettingError(
            f"The pretrained {config.model.name} has other classes than the data's {dm.num_classes}. "
            "Train it first and give ckpt_path=FILE, or list all of its classes in datamodule.classes."
        )
    return dm, model


def recalled_data(config: DictConfig, checkpoint: dict[str, Any]) -> DataModule:
    dm = build_datamodule(config)
    saved = checkpoint.get(type(dm).__qualname__, {}).get("classes")
    if saved and not dm.open_classes and dm.given_classes is None:
        dm.classes = saved
    if checkpoint.get(KEY, {}).get("values"):
        dm.target = "value"
    dm.prepare_data()
    return dm


def _saved_outputs(dm: DataModule, checkpoint: dict[str, Any]) -> int | None:
    saved = checkpoint.get(type(dm).__qualname__, {}).get("classes") or checkpoint.get(KEY, {}).get("values")
    return len(saved or ()) or count_outputs(dm) or None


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


def read_checkpoint(path: str | os.PathLike) -> dict[str, Any]:
    try:
        with fsspec.open(os.path.expanduser(path)) as file:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
    except (FileNotFoundError, IsADirectoryError):
        raise DataNotFoundError(f"ckpt_path={path} is not a file. Give a .ckpt file.") from None
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError):
        checkpoint = None
    if not isinstance(checkpoint, dict) or "state_dict" not in checkpoint:
        raise DataError(f"ckpt_path={path} is not a Lightning checkpoint of plain values. Give one that `train` wrote.")
    return checkpoint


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
    _recall_settings(config, entry.get("settings", {}))
    if config.model.get("pretrained") is True:
        config.model.pretrained = False
    return checkpoint


def _recall_settings(config: DictConfig, settings: dict[str, Any]) -> None:
    typed = typed_keys()
    if typed & {f"datamodule.{name}" for name in ("frame_stride", "fps", "segments")}:  # each excludes the others
        typed |= {"datamodule.frame_stride", "datamodule.fps", "datamodule.segments"}
    defaults = packaged("datamodule=video")
    for key in _REMEMBERED:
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
        if name not in saved or name in (*chosen, "pretrained") or saved[name] == given.get(name, parameter.default):
            continue
        if name in FROM_DATA and saved[name] is None:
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
