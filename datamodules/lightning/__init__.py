"""All that touches Lightning's loops, checkpoints, logging and Fabric."""

from typing import Any

from datamodules.lightning import registration, wraps
from datamodules.lightning.callback import Run, asker, current, is_fitting, is_loading
from datamodules.lightning.fabric import launched_strategy
from datamodules.lightning.namespaces import LightningDataModule
from datamodules.world import World, launched_world, strategy_world

__all__ = ["LightningDataModule", "Run", "asker", "current", "find_world", "is_fitting", "is_loading"]

registration.register()
wraps.install()


def find_world(owner: Any) -> World:
    """From the running Trainer, else from Fabric, else from `torch.distributed`."""
    if run := current(owner):
        return strategy_world(run.trainer.strategy) or World()
    return strategy_world(launched_strategy()) or launched_world()
