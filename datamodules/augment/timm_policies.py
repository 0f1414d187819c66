"""timm's module of augmentation policies, without the rest of timm, which takes each worker seconds to import."""

import importlib.util
import sys
from pathlib import Path
from typing import Any

_NAME = "timm.data.auto_augment"


def _load() -> Any:
    package: Any = importlib.util.find_spec("timm")
    spec: Any = importlib.util.spec_from_file_location(_NAME, Path(package.origin).parent / "data/auto_augment.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


auto_augment: Any = sys.modules.get(_NAME) or _load()
