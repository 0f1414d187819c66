"""The Trainer, with the config's callbacks and loggers."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from omegaconf import DictConfig

from datamodules.cli.config import as_config, build, check_arguments, plain
from datamodules.cli.curves import Rewinding
from datamodules.cli.outputs import run_folder
from datamodules.errors import SettingError
from datamodules.lightning.namespaces import NAMESPACES


def package_of(model: Any) -> Any:
    return next(package for package, _ in NAMESPACES if isinstance(model, package.LightningModule))


def build_trainer(config: DictConfig, model: Any, callbacks: Sequence[Any] = (), curves: Any = None) -> Any:
    """Only training, which has `curves`, takes the groups `callbacks` and `logger`."""
    package = package_of(model).__name__
    settings = _in_package(plain(config, "trainer"), package)
    given, loggers = list(_objects(settings.pop("callbacks", None), "trainer.callbacks")), []
    if curves is not None:
        further = _objects(_in_package(plain(config, "callbacks"), package), "callbacks")
        given += [each for each in further if each not in given]
        loggers = [curves, *_built(_objects(_in_package(plain(config, "logger"), package), "logger"))]
    if any(each["_target_"].endswith(".EarlyStopping") and not each.get("monitor") for each in given):
        raise SettingError("Early stopping needs a validation score. Give validation data, or name one in `monitor`.")
    settings["default_root_dir"] = str(run_folder())
    arguments: dict[str, Any] = {"callbacks": [*[Rewinding()] * (curves is not None), *_built(given), *callbacks]}
    if "logger" not in settings:
        arguments["logger"] = loggers or False
    make = build(as_config(settings), _partial_=True)  # Hydra would take a dataclass among them apart
    check_arguments(make.func, "Trainer", list(settings))
    try:
        return make(**arguments)
    except Exception as error:  # each of Lightning's packages has its own kinds
        raise SettingError(f"Cannot build the Trainer: {error}") from None


def _built(settings: Iterable[dict[str, Any]]) -> list[Any]:
    return [build(as_config(each)) for each in settings]


def _objects(value: Any, key: str) -> Iterator[dict[str, Any]]:
    """One object, a list of them, or a mapping of named ones. Null leaves one out."""
    if isinstance(value, dict) and "_target_" in value:
        yield value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _objects(item, f"{key}.{name}")
    elif value is not None:
        raise SettingError(f"{key}={value!r} belongs to no class. Give each object a `_target_`.")


def _in_package(value: Any, package: str) -> Any:
    """A Trainer takes only the models and callbacks of its own of Lightning's two packages."""
    if isinstance(value, list):
        return [_in_package(item, package) for item in value]
    if not isinstance(value, dict):
        return value
    moved = {name: _in_package(item, package) for name, item in value.items()}
    if isinstance(moved.get("_target_"), str):
        moved["_target_"] = re.sub(r"^(pytorch_lightning|lightning\.pytorch)(?=\.)", package, moved["_target_"])
    return moved
