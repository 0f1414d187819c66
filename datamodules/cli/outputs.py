"""Where the commands write."""

import os
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf
from torch.utils._pytree import tree_leaves

from datamodules.errors import SettingError


def run_folder() -> Path:
    return Path(HydraConfig.get().runtime.output_dir)


def output_path(config: DictConfig, default: str, suffixes: tuple[str, ...]) -> Path:
    """The `output` setting, checked before any work is done, or else a file in the run's folder."""
    path = run_folder() / default if config.output is None else Path(str(config.output)).expanduser()
    if path.suffix.lower() not in suffixes:
        raise SettingError(f"output={config.output} must end in {' or '.join(suffixes)}.")
    inputs = tree_leaves(OmegaConf.to_container(config.datamodule, resolve=True))
    if any(
        isinstance(value, str) and os.path.realpath(os.path.expanduser(value)) == os.path.realpath(path)
        for value in inputs
    ):
        raise SettingError(f"output={config.output} is one of the data's own files. Choose another name.")
    return path
