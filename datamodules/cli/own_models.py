"""The user's own LightningModule, which `model._target_` names."""

import inspect
from importlib import resources
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, open_dict

from datamodules.cli.config import (
    CONFIG_MODULE,
    as_config,
    build,
    check_arguments,
    if_known,
    packaged,
    plain,
    typed_keys,
)
from datamodules.cli.keys import unread
from datamodules.errors import SettingError
from datamodules.lightning.namespaces import NAMESPACES

FROM_DATA = ("num_classes", "num_channels")
"""Arguments that the data supplies, where the constructor names them and the config does not."""


def build_own(config: DictConfig, **facts: int | None) -> Any:
    given = arguments_of(config)
    supplied = if_known(constructor_of(config), **{name: facts[name] for name in FROM_DATA if given.get(name) is None})
    model = build(as_config({"_target_": config.model._target_, **given, **supplied}))
    if not isinstance(model, tuple(package.LightningModule for package, _ in NAMESPACES)):
        raise SettingError(
            f"model._target_={config.model._target_} gave a {type(model).__name__}. Name a LightningModule, or a "
            "function that returns one. For a timm model, set model.name."
        )
    return model


def constructor_of(config: DictConfig) -> Any:
    target = config.model._target_
    try:
        return hydra.utils.get_method(target)
    except (ImportError, ValueError) as error:
        raise SettingError(
            f"Cannot import model._target_={target}: {error.__cause__ or error}. Write it as module.Class, and run "
            "from the module's folder or install it."
        ) from None


def arguments_of(config: DictConfig) -> dict[str, Any]:
    """The `model` group still holds the built-in models' keys. Those go only to a constructor that names them."""
    named = inspect.signature(constructor := constructor_of(config)).parameters
    further = unread(config, [("model", name) for name in chosen_keys(config) - {*named, "_target_"}])
    names = [name for name in map(str, config.model) if name in named or ("model", name) in further]
    check_arguments(constructor, config.model._target_, names)
    return {name: plain(config, f"model.{name}") for name in names}


def set_pretrained(config: DictConfig, value: bool) -> None:
    """To a constructor that lacks it, `pretrained` only says that the model comes with its weights."""
    if config.model.get("_target_") and not if_known(constructor_of(config), pretrained=True):
        with open_dict(config):
            config.model.pop("pretrained", None)
    elif config.model.get("pretrained") is True:
        config.model.pretrained = value


def chosen_keys(config: DictConfig) -> set[str]:
    """The keys of `model` that come from the user, and not from a packaged option."""
    choices = HydraConfig.get().runtime.choices if HydraConfig.initialized() else {}
    ours = [
        f"{group}={choices[group]}"
        for group in ("experiment", "model")
        if resources.files(CONFIG_MODULE).joinpath(group).joinpath(f"{choices.get(group)}.yaml").is_file()
    ]
    stock, typed = packaged(*ours).model, typed_keys()
    return {
        name
        for name in map(str, config.model)
        if name not in stock or config.model[name] != stock[name] or f"model.{name}" in typed
    }
