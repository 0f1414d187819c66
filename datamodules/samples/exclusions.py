"""The `exclude` setting, and the file that `check` writes for it."""

import contextlib
import json
import os
import posixpath
from collections.abc import Iterable, Mapping
from typing import Any

from datamodules.errors import DataNotFoundError, redact
from datamodules.storage.addresses import absolute, check_length, is_url, split_query
from datamodules.storage.opening import open_parent
from datamodules.tables.text import read_lines, trimmed


def clean_path(path: str) -> str:
    path = path.replace("\\", "/")
    return posixpath.normpath(path) if "./" in path or "//" in path else path


def read_names(value: str | os.PathLike | Iterable[Any], setting: str, options: Mapping[str, Any]) -> list[str]:
    """A setting that is a list of texts, or a file with one on each line."""
    if not isinstance(value, str | os.PathLike):
        return [os.fspath(item) for item in value]
    files, name = open_parent(os.fspath(value), options)
    if files.kind(name) != "file":
        raise DataNotFoundError(
            f"{setting}={files.locate(name)!r} is not a file. Give a list, or a file with one a line."
        )
    return [from_line(line) for _, line in read_lines(files, name)]


def as_line(path: str) -> str:
    """A path that a plain line cannot hold is written as a JSON string."""
    return path if path.isprintable() and trimmed(path) == path else json.dumps(path)


def from_line(line: str) -> str:
    """Any other line is a path as it stands, even one in quotes."""
    with contextlib.suppress(ValueError):
        if line[0] == '"' and as_line(path := json.loads(line)) == line:
            return path
    return line


def as_exclusions(paths: Iterable[str]) -> frozenset[str]:
    """Each path as written, which may be relative to the data, and as seen from the working directory."""
    found = set()
    for path in paths:
        check_length(path)
        if is_url(path):
            found |= {split_query(path)[0].rstrip("/"), redact(path).rstrip("/")}
            continue
        # Outside Windows, a name may hold a backslash. On it, a share starts with two.
        for spelling in (clean_path(path).rstrip("/"), path):
            found |= {spelling, absolute(spelling)}
    return frozenset(found)
