"""Files that appear whole or not at all."""

import contextlib
import functools
import os
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from datamodules.storage.permissions import copy_permissions

if sys.platform != "win32":
    import fcntl

UNFINISHED = ".datamodules-unfinished"
_QUIET_SECONDS = 600
"""Some cluster file systems show a lock only on its own node."""


@contextlib.contextmanager
def replacing(path: Path, mode: str = "wb", **options: Any) -> Iterator[IO[Any]]:
    """A file that takes the place of `path` only once it is complete, and has its permissions from the start."""
    name = os.fsencode(path.name)[:160].decode(errors="ignore")  # so that the rest fits in a name
    unfinished = path.with_name(f".{name}.{uuid.uuid4().hex}{UNFINISHED}")
    path.parent.mkdir(parents=True, exist_ok=True)
    _sweep_once(path.parent.absolute())
    replaces = path.is_file()
    opener = functools.partial(os.open, mode=0o600 if replaces else 0o666)
    try:
        with open(unfinished, mode, opener=opener, **options) as file:
            hold(file)
            if replaces:
                copy_permissions(path, unfinished)
            yield file
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def hold(file: IO[Any]) -> bool:
    """A lock that ends with its process, however that ends. Windows needs none, as it deletes no open file."""
    try:
        if sys.platform != "win32":
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def is_abandoned(unfinished: Path) -> bool:
    """Whether its writer is gone."""
    with contextlib.suppress(OSError), open(unfinished, "r+b") as file:
        return hold(file)
    return False


@functools.cache
def _sweep_once(folder: Path) -> None:
    for path in folder.glob(f".*{UNFINISHED}"):
        with contextlib.suppress(OSError):
            if time.time() - path.stat().st_mtime > _QUIET_SECONDS and is_abandoned(path):
                path.unlink()
