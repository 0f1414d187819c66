"""What the data is, as a few lines of YAML."""

import contextlib
import os
import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import yaml

from datamodules.errors import DataNotFoundError, SettingError, redact
from datamodules.samples.schema import OPEN, SOURCE, VERSION, Source, as_list, parse
from datamodules.settings import KINDS
from datamodules.storage.addresses import absolute, is_url, split_query, with_slashes
from datamodules.storage.opening import open_parent
from datamodules.tables.text import read_text
from datamodules.writing.files import writing

_PLACES = ("root", "table", "file")
_FIRST = ("set", "root", "object", "table", "format", "dialect", "files", "ignore", "rows", "path", "label", "target")


class Manifest:
    """What the data is: where each split's samples are, and where each of their fields comes from.

    `dm.manifest` is the one that was inferred. Given as `data`, a manifest or its file is followed exactly.

    Args:
        text: The manifest as YAML.
        folder: Where its relative paths start.

    Attributes:
        rules: The same as plain values, with absolute paths.

    Example:
        dm.manifest.save("photos.yaml")
        same = ClassificationDataModule("photos.yaml")
    """

    def __init__(self, text: str, folder: str | os.PathLike = ".") -> None:
        self.rules = _read(text, os.fspath(folder), "The manifest")
        self.objects: dict[str, Any] = {}

    @classmethod
    def load(cls, path: str | os.PathLike, storage_options: Mapping[str, Any] | None = None) -> Self:
        """Reads a manifest's file, which may be a URL."""
        files, name = open_parent(os.fspath(path), storage_options or {})
        if files.kind(name) != "file":
            raise DataNotFoundError(f"{files.locate(name)} does not exist. `datamodules describe` writes a manifest.")
        return cls.of(_read(read_text(files, name), files.root, files.locate(name)))

    @classmethod
    def of(cls, rules: dict[str, Any], objects: dict[str, Any] | None = None) -> Self:
        # `objects` are the frames and datasets that its sources name.
        made = cls.__new__(cls)
        made.rules, made.objects = rules, objects or {}
        return made

    def save(self, path: str | os.PathLike) -> None:
        """Writes it as YAML, with paths that are relative to that file. It replaces no file that was edited."""
        path = Path(absolute(os.fspath(path)))
        if not is_manifest(path):
            raise SettingError(f"{path} must end in .yaml or .yml, so that `data` takes it for a manifest.")
        if self.objects:
            raise SettingError(
                f"A file cannot point at {next(iter(self.objects))}, which is in memory. Save the data as a table, "
                "such as `dm.samples(split)`, and pass that file as `data`."
            )
        with writing(path) as file:
            file.write(self.text(path.parent))

    def text(self, folder: str | os.PathLike | None = ".") -> str:
        """As YAML whose paths are relative to `folder`, or with None, absolute."""

        def written(place: str) -> str:
            with contextlib.suppress(ValueError):  # on another drive
                if folder is not None and not is_url(place):
                    return with_slashes(os.path.relpath(place, folder))
            return redact(place)

        def excluded(entry: str) -> str:
            return written(entry) if is_url(entry) or (os.path.isabs(entry) and os.path.lexists(entry)) else entry

        return _as_yaml(_moved(self.rules, written, excluded))

    def places(self) -> list[str]:
        # Its roots, tables and files of classes.
        found: list[Any] = []
        _moved(self.rules, found.append, str)
        return found

    def __repr__(self) -> str:
        return self.text()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Manifest) and self.text(None) == other.text(None)


KINDS["Manifest"] = Manifest


class Choice(list[Any]):
    """In a draft, the values that could stand where the data leaves one open."""


def is_manifest(data: Any) -> bool:
    named = isinstance(data, str | os.PathLike) and split_query(os.fspath(data))[0].lower().endswith((".yaml", ".yml"))
    return named or isinstance(data, Manifest)


def _read(text: str, folder: str, where: str) -> dict[str, Any]:
    def found(place: str) -> str:
        if is_url(place):
            return place
        if not is_url(folder):
            return absolute(os.path.join(folder, os.path.expanduser(place)))
        scheme, _, path = folder.partition("://")
        return place if os.path.isabs(place) else f"{scheme}://{posixpath.normpath(posixpath.join(path, place))}"

    def excluded(entry: str) -> str:
        """One that is no file beside the manifest is a path inside the data."""
        return found(entry) if os.path.lexists(found(entry)) else entry

    rules = parse(text, where)
    rules["splits"] = {split: [{"root": "."} | each for each in sources] for split, sources in rules["splits"].items()}
    return _moved(rules, found, excluded)


def _moved(rules: dict[str, Any], place: Callable[[str], Any], excluded: Callable[[str], str]) -> dict[str, Any]:
    def move(value: Any, name: str = "") -> Any:
        if isinstance(value, list):
            return type(value)(move(item, name) for item in value)
        if isinstance(value, dict) and name not in ("columns", "target", "dialect", "values", "objects"):
            return {key: move(item, key) for key, item in value.items()}
        return place(value) if name in _PLACES and type(value) is str else value

    moved = move(rules)
    if "exclude" in rules:
        given = rules["exclude"]
        moved["exclude"] = place(given) if isinstance(given, str) else list(map(excluded, given))
    return moved


class _Block(dict[str, Any]):
    """A mapping that has a line for each key."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


_Dumper.add_representer(
    _Block, lambda to, data: to.represent_mapping("tag:yaml.org,2002:map", list(data.items()), False)
)
_Dumper.add_representer(dict, lambda to, data: to.represent_mapping("tag:yaml.org,2002:map", data.items(), True))


def _inline(value: Any) -> str:
    return yaml.dump([value], Dumper=_Dumper, default_flow_style=True, allow_unicode=True, width=10**6).strip()[1:-1]


def _as_yaml(rules: dict[str, Any]) -> str:
    """What all sources have in common is written once, above the splits."""
    first, *others = [source for sources in rules["splits"].values() for source in sources] or [{}]
    shared = {name: value for name, value in first.items() if others and all(o.get(name) == value for o in others)}
    choices: list[str] = []

    def block(source: Source, less: Sequence[str] = ()) -> _Block:
        made = _Block({name: source[name] for name in (*_FIRST, *SOURCE) if name in source and name not in less})
        for name, value in made.items():
            if isinstance(value, Choice):
                made[name] = f"{OPEN}{len(choices)}"
                choices.append("  or  ".join(_inline(choice) for choice in value))
        return made

    top = _Block({"version": VERSION} | block(shared))
    blocks = {split: [block(each, list(shared)) for each in as_list(own)] for split, own in rules["splits"].items()}
    top["splits"] = _Block({split: own[0] if len(own) == 1 else own for split, own in blocks.items()})
    top |= {name: rules[name] for name in ("class_names", "exclude") if name in rules}
    text = yaml.dump(top, Dumper=_Dumper, default_flow_style=None, allow_unicode=True, width=120)
    for at, choice in enumerate(choices):
        text = re.sub(rf"(?m)'?{re.escape(OPEN)}{at}'?$", f"{OPEN}  # {choice}".replace("\\", r"\\"), text)
    return text
