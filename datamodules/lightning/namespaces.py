"""Lightning is published twice, as `pytorch_lightning` and as `lightning`. Both must work."""

import importlib
import importlib.metadata
import importlib.util
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import lightning_fabric
import pytorch_lightning

from datamodules.errors import warn


def _has_lightning() -> bool:
    """The package of that name, and not a file or folder of the user's own, which must not even be run."""
    spec = importlib.util.find_spec("lightning")
    folders = (spec and spec.submodule_search_locations) or ()
    if not any(Path(folder, "pytorch/trainer/trainer.py").exists() for folder in folders):
        return False
    version = next((each.version for each in importlib.metadata.distributions(name="lightning")), None)
    fits = version is None or (2, 3) <= tuple(map(int, re.findall(r"\d+", version)[:2])) < (3,)
    if not fits:
        warn(f"lightning {version} cannot use these DataModules. Run: pip install 'lightning>=2.3,<3'")
    return fits


NAMESPACES: list[tuple[Any, Any]] = [(pytorch_lightning, lightning_fabric)]
"""The packages with a Trainer and a Fabric."""
if _has_lightning():
    NAMESPACES.append((importlib.import_module("lightning.pytorch"), importlib.import_module("lightning.fabric")))

if TYPE_CHECKING:
    from pytorch_lightning import Callback, LightningDataModule
else:  # each namespace's Trainer accepts only its own base classes
    Callback, LightningDataModule = (
        type(name, tuple(getattr(each, name) for each, _ in NAMESPACES), {})
        for name in ("Callback", "LightningDataModule")
    )
