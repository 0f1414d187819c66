"""From a composed config to objects."""

import functools
import importlib
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException, InstantiationException
from omegaconf import DictConfig, OmegaConf
from torch.utils._pytree import tree_map_only

from datamodules.cli.keys import check_keys
from datamodules.errors import DataModulesError, SettingError, redact, suggest
from datamodules.storage.names import words
from datamodules.tasks.base import DataModule

CONFIG_MODULE = "datamodules.conf"
_KINDS = {"pixels": "Pixels", "windows": "Windows", "tiles": "Tiles", "masking": "Masking", "views": "Augment"}
_SECRET_WORDS = re.compile("(api)?key|secret|token|password|credentials")


def compose_config(overrides: Sequence[str]) -> DictConfig:
    config = _compose(overrides.split() if isinstance(overrides, str) else list(overrides))
    check_keys(config, packaged())
    return config


@functools.cache
def packaged(*choices: str) -> DictConfig:
    """The settings that these packaged options give by themselves."""
    OmegaConf.set_readonly(config := _compose(list(choices)), True)
    return config


def typed_keys() -> set[str]:
    """Those on the command line."""
    overrides = HydraConfig.get().overrides.task if HydraConfig.initialized() else ()
    return {override.partition("=")[0].lstrip("+") for override in overrides}


def plain(config: DictConfig, key: str) -> Any:
    value = OmegaConf.select(config, key)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def as_config(resolved: Any) -> Any:
    """From plain values, whose `${` is only text by now."""
    return OmegaConf.create(tree_map_only(str, lambda text: re.sub(r"(\\*)\$\{", r"\1\1\\${", text), resolved))


def _compose(overrides: list[str]) -> DictConfig:
    outer = GlobalHydra.instance().hydra  # the user's own Hydra app may be running
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_module(CONFIG_MODULE, version_base="1.3"):
            return hydra.compose("config", overrides)
    except HydraException as error:
        raise SettingError(str(error)) from None
    finally:
        GlobalHydra.instance().hydra = outer


def build(config: DictConfig, **arguments: Any) -> Any:
    """Instantiate, and turn Hydra's stack of errors back into the one at the bottom."""
    try:
        return hydra.utils.instantiate(config, _convert_="all", **arguments)
    except InstantiationException as error:
        cause = error.__cause__
        if isinstance(cause, DataModulesError):
            raise cause from None
        if isinstance(cause, TypeError) and "_args_" not in config:
            check_arguments(hydra.utils.get_method(config._target_), config._target_, list(map(str, config)))
        raise SettingError(f"Cannot build {config.get('_target_')}: {cause or error}") from None


def check_arguments(function: Callable[..., Any], title: str, names: Sequence[str]) -> None:
    known = inspect.signature(function).parameters
    if any(each.kind is each.VAR_KEYWORD for each in known.values()):
        return
    for name in names:
        if name not in known and not (name.startswith("_") and name.endswith("_")):
            hint = suggest(name, known) or f" Its arguments are: {', '.join(known) or 'none'}."
            raise SettingError(f"{title} has no argument {name!r}.{hint}")


def if_known(function: Callable[..., Any], **options: Any) -> dict[str, Any]:
    """Those of the options that the function names."""
    return {name: value for name, value in options.items() if name in inspect.signature(function).parameters}


def build_datamodule(config: DictConfig) -> DataModule:
    for module in config.imports:
        try:
            importlib.import_module(module)
        except ModuleNotFoundError as error:
            raise SettingError(f"imports names {module!r}: {error}. Run from its folder, or install it.") from None
    if OmegaConf.is_missing(config.datamodule, "data"):
        raise SettingError("Say where the data is, as in datamodule.data=photos/")
    dm = build(_with_targets(config))
    if dm.seed is None:
        dm.seed = config.seed
    return dm


def _with_targets(config: DictConfig) -> DictConfig:
    """A setting that takes only one class needs no `_target_`, and a reader is named as module.function."""
    settings = plain(config, "datamodule")
    for name, kind in _KINDS.items():
        for each in settings[name] if isinstance(settings.get(name), list) else [settings.get(name)]:
            if isinstance(each, dict):
                each.setdefault("_target_", f"datamodules.{kind}")
    if isinstance(pixels := settings.get("pixels"), dict) and isinstance(pixels.get("reader"), str):
        pixels["reader"] = {"_target_": "hydra.utils.get_method", "path": pixels["reader"]}
    return as_config(settings)


def as_yaml(config: DictConfig) -> str:
    """The config without credentials."""
    return OmegaConf.to_yaml(public(OmegaConf.to_container(config)))


def is_secret(name: str) -> bool:
    """`api_key` is, and `passes` or `keypoints` is not."""
    found = words(name)
    return name == "storage_options" or bool(found and _SECRET_WORDS.fullmatch(found[-1]))


def public(value: Any) -> Any:
    if isinstance(value, list):
        return [public(item) for item in value]
    if not isinstance(value, dict):
        return redact(value) if isinstance(value, str) else value
    hidden = {name for name, item in value.items() if is_secret(str(name)) and isinstance(item, str | dict)}
    hidden -= {name for name in hidden if re.fullmatch(r"\$\{oc\.env:\w+\}", str(value[name]))}
    return {public(name): None if name in hidden else public(item) for name, item in value.items()}
