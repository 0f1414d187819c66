"""Gives each run a folder of its own, and keeps credentials out of the files that Hydra writes there."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, flag_override
from pytorch_lightning.utilities import rank_zero_only

from datamodules.cli.config import public

OVERRIDE = f"++hydra.callbacks.folders._target_={__name__}.Folders"
"""On the command line, as a user's own config file would lack it."""
_made: list[Path] = []


class Folders(Callback):
    """Hydra calls it before it makes a folder or writes a file."""

    named_by_time = False

    def on_run_start(self, config: DictConfig, **_: Any) -> None:
        Folders.named_by_time = _claim(config.hydra.run)
        if _without_credentials(config):
            config.hydra.output_subdir = None

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        """Hydra saves this config, and composes each job's anew."""
        _claim(config.hydra.sweep)
        if changed := _without_credentials(config):
            config.hydra.overrides.hydra.append("hydra.output_subdir=null")
            with flag_override(config, "struct", False):
                config.update(changed)


def _without_credentials(config: DictConfig) -> dict[str, Any]:
    """The groups that had any."""
    given: Any = OmegaConf.to_container(config)
    return {name: value for name, value in public(given).items() if name != "hydra" and value != given[name]}


def _claim(place: DictConfig) -> bool:
    """Make the folder. If it is named after the time and is taken, make the next free one."""
    timed, rank = "${now:" in str(OmegaConf.to_container(place)["dir"]), getattr(rank_zero_only, "rank", 0)  # type: ignore[call-overload, index]
    # A launcher's other ranks know no better yet. The run's files go to the folder of rank 0.
    name = f"{place.dir}-rank{rank}" if timed and rank else str(place.dir)
    for folder in itertools.chain([name], (f"{name}-{number}" for number in itertools.count(2))):
        path = Path(folder).absolute()
        new = [each for each in (path, *path.parents) if not each.exists()]
        try:
            path.mkdir(parents=True, exist_ok=not timed)
        except OSError:  # Hydra reports any other cause
            if timed and path.exists():
                continue
        if timed:
            place.dir = folder.replace("${", r"\${")
        _made.extend(new)
        break
    return timed


@contextlib.contextmanager
def tidying() -> Iterator[None]:
    """Remove the folders that were made and stayed empty."""
    try:
        yield
    finally:
        while _made:
            with contextlib.suppress(OSError):
                _made.pop(0).rmdir()
