"""Lets a Trainer predict with any model."""

from typing import Any

from torch import nn

from datamodules.errors import SettingError
from datamodules.lightning.namespaces import NAMESPACES


def _namespace_of(value: Any, name: str) -> Any:
    return next((each for each, _ in NAMESPACES if isinstance(value, getattr(each, name))), None)


def quiet_trainer(model: Any) -> Any:
    namespace = _namespace_of(model, "LightningModule") or NAMESPACES[0][0]
    return namespace.Trainer(devices=1, logger=False, enable_checkpointing=False)


def as_module(model: Any, trainer: Any) -> Any:
    if (namespace := _namespace_of(trainer, "Trainer")) is None or not isinstance(model, nn.Module):
        raise SettingError(
            f"`predict` takes an nn.Module and a Trainer, not {type(model).__name__} and {type(trainer).__name__}."
        )
    if _namespace_of(model, "LightningModule"):
        return model
    module = namespace.LightningModule()
    module.network = model
    return module


def predicts_itself(module: Any) -> bool:
    step = getattr(module.predict_step, "__func__", None)
    return all(step is not each.LightningModule.predict_step for each, _ in NAMESPACES)


def spawns(trainer: Any) -> bool:
    """Whether its ranks are children of this process, and end with the call."""
    return hasattr(trainer.strategy.launcher, "_recover_results_in_main_process")
