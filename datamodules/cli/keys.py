"""Refuses keys that nothing reads. Those of a group with a `_target_` are checked as it is built."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf

from datamodules.errors import SettingError, suggest

Key = tuple[str, ...]
_REFERENCE = re.compile(r"""\$\{\s*(?:oc\.(?:select|deprecated|dict\.\w+)\s*:\s*['"]?)?(\.*)([\w.\[\]-]*)""")


def check_keys(config: DictConfig, packaged: DictConfig, settings_of_hydra: DictConfig | None = None) -> None:
    """A key of the user's own is known if an interpolation reads it."""
    read = read_keys(config, settings_of_hydra)
    found: list[Key] = [(str(name),) for name in config if name not in packaged.keys()]  # noqa: SIM118
    if not config.model.get("_target_"):
        found += [("model", str(name)) for name in config.model if name not in packaged.model.keys()]  # noqa: SIM118
    for key in found:
        if not is_read(key, read):
            name = ".".join(key)
            hint = nearest(name, [*all_keys(packaged), *(each for each in all_keys(config) if _is_other(each, found))])
            raise SettingError(f"There is no setting {name!r}.{hint or ' Remove it, or read it with ${' + name + '}.'}")


def _is_other(name: str, unknown: list[Key]) -> bool:
    return not any(f"{name}.".startswith(f"{'.'.join(key)}.") for key in unknown)


def read_keys(config: DictConfig, settings_of_hydra: DictConfig | None = None) -> set[Key]:
    """What the config's interpolations refer to."""
    trees = {(): config} | ({} if settings_of_hydra is None else {("hydra",): settings_of_hydra})
    read = set()
    for root, tree in trees.items():
        for key, value in _walk(OmegaConf.to_container(tree), root):
            for dots, path in _REFERENCE.findall(value) if isinstance(value, str) else ():
                read.add((*(key[: -len(dots)] if dots else ()), *re.findall(r"[\w-]+", path)))
    return read - {()}


def is_read(key: Key, read: set[Key]) -> bool:
    return any(each[: len(key)] == key for each in read)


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
