"""Decides what an output may replace: only an earlier output, and none that is being read."""

import contextlib
import gc
import itertools
import os
import weakref
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash
from torch.utils._pytree import tree_leaves

from datamodules.errors import SettingError
from datamodules.writing.formats import has_our_format

INPUTS: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""For each Catalog or command that is in use, the settings and the manifest's places that may name its files."""
_ATTRIBUTE = "user.datamodules"
_SEALS = ".datamodules"
"""A folder beside the outputs, where the file system has no extended attributes."""


def check_output(path: Path, fix: str = "Choose another name.") -> None:
    """Raises unless `path` is free, or is an earlier output that may be replaced."""
    check_outputs([path], fix)


def check_outputs(paths: Iterable[Path], fix: str) -> None:
    """The inputs are gone through once, however many paths there are."""
    taken = {}
    for path in paths:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            taken[_identity(path)] = path
    if _an_input(taken) and (read := (gc.collect(), _an_input(taken))[1]):  # a dropped DataModule reads nothing
        raise SettingError(f"{read} is one of the data's own files, or another input, so it is not replaced. {fix}")
    for path in taken.values():
        check_ours(path, fix)


def check_ours(path: Path, fix: str = "Choose another name.") -> None:
    with contextlib.suppress(FileNotFoundError):
        if path.exists() and not is_ours(path):
            raise SettingError(
                f"{path} already exists, and is not as datamodules wrote it, so it is not replaced. {fix} Or remove it."
            )


def is_ours(path: Path) -> bool:
    """An empty file counts, as `tempfile` leaves one to be written."""
    if not path.is_file():
        return False
    if not path.stat().st_size:
        return True
    return _digest(path) in seals if (seals := _seals(path.resolve())) else has_our_format(path)


def seal(finished: Path, path: Path) -> None:
    """Note the content of the file that is about to become `path`, so that an edit makes it the user's."""
    digest = _digest(finished)
    try:
        os.setxattr(finished, _ATTRIBUTE, digest)
    except (AttributeError, OSError):
        (path.parent / _SEALS).mkdir(exist_ok=True)
        with open(path.parent / _SEALS / path.name, "ab") as file:  # several ranks may write one output at once
            file.write(digest + b"\n")


def _seals(path: Path) -> list[bytes]:
    with contextlib.suppress(AttributeError, OSError):
        return [os.getxattr(path, _ATTRIBUTE)]
    with contextlib.suppress(OSError):
        return (path.parent / _SEALS / path.name).read_bytes().split()
    return []


def _digest(path: Path) -> bytes:
    digest = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest().encode()


def _identity(path: str | Path) -> tuple[int, int]:
    return (status := os.stat(path)).st_dev, status.st_ino


def _an_input(paths: dict[tuple[int, int], Path]) -> Path | None:
    kinds = {(path.suffix, path.resolve().suffix): path for path in paths.values()}.values()
    for (user, settings), kind in itertools.product(list(INPUTS.items()), kinds):
        found = user.files_like(kind) if hasattr(user, "files_like") else ()
        for name in (*tree_leaves(settings), *found):
            with contextlib.suppress(OSError, ValueError):
                if isinstance(name, str) and (path := paths.get(_identity(os.path.expanduser(name)))):
                    return path
    return None
