"""Refuses keys that nothing reads. Those of a group with a `_target_` are checked as it is built."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from datamodules.errors import SettingError, suggest

Key = tuple[str, ...]
_REFERENCE = re.compile(r"""\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+)\s*:\s*['"]?)?(\.*)([\w.\[\]-]*)""")


def check_keys(config: DictConfig, packaged: DictConfig) -> None:
    """A key of the user's own is known if an interpolation reads it."""
    found: list[Key] = [(str(name),) for name in config if name not in packaged.keys()]  # noqa: SIM118
    if not config.model.get("_target_"):
        found += [("model", str(name)) for name in config.model if name not in packaged.model.keys()]  # noqa: SIM118
    for key in unread(config, found):
        name = ".".join(key)
        hint = nearest(name, [*all_keys(packaged), *(each for each in all_keys(config) if _is_other(each, found))])
        raise SettingError(f"There is no setting {name!r}.{hint or ' Remove it, or read it with ${' + name + '}.'}")


def _is_other(name: str, unknown: list[Key]) -> bool:
    return not any(f"{name}.".startswith(f"{'.'.join(key)}.") for key in unknown)


def unread(config: DictConfig, keys: list[Key]) -> list[Key]:
    """Those that no interpolation refers to."""
    for root, tree in _trees(config) if keys else ():
        for place, value in _walk(OmegaConf.to_container(tree), root):
            for dots, path in _REFERENCE.findall(value) if isinstance(value, str) else ():
                if read := (*(place[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", path)):
                    keys = [key for key in keys if key[: len(read)] != read[: len(key)]]
        if not keys:
            break
    return keys


def _trees(config: DictConfig) -> Iterator[tuple[Key, Any]]:
    """The files count too, as an override may have replaced the interpolation that a key was there for."""
    yield (), config
    if not HydraConfig.initialized() or not GlobalHydra.instance().is_initialized():
        return
    yield ("hydra",), (settings := HydraConfig.get())
    loader: Any = GlobalHydra.instance().config_loader()
    chosen = loader.compute_defaults_list(settings.job.config_name, list(settings.overrides.task), RunMode.RUN)
    for each in chosen.defaults:
        if source := loader.repository.load_config(each.config_path):
            yield tuple(filter(None, each.package.split("."))), source.config


def all_keys(config: DictConfig) -> list[str]:
    return [".".join(key) for key, _ in _walk(OmegaConf.to_container(config), ()) if key]


def nearest(name: str, known: Iterable[str]) -> str:
    """Offers a neighbour that is spelt alike, or else such a key in another group."""
    known, (group, _, last) = sorted(set(known)), name.rpartition(".")
    same = [each for each in known if each.rpartition(".")[2] == last]
    for candidates in (same, [each for each in known if each.rpartition(".")[0] == group], known):
        if near := [each for each in candidates if suggest(last, [each.rpartition(".")[2]])]:
            return suggest(name, near) or f" Did you mean {near[0]!r}?"
    return ""


def _walk(value: Any, key: Key) -> Iterator[tuple[Key, Any]]:
    yield key, value
    for name, item in value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ():
        yield from _walk(item, (*key, str(name)))
