"""The folder `indexes`, which may hold files of the user's too."""

import contextlib
import os
import re
import time
from pathlib import Path

from datamodules.storage.atomic_files import UNFINISHED, is_abandoned
from datamodules.storage.permissions import OWNER, narrow

_UNUSED_SECONDS = 30 * 86_400
_EARLIER = r"[0-9a-f]{32}\.index"
"""Earlier releases named indexes of samples so, and wrote them for all to read, whatever their source."""
_INDEX = r"(samples-|counts-|video\d+-)?[0-9a-f]{32}(-u\d+)?\.index"
_UNFINISHED = rf"\.{_INDEX}\.[0-9a-f]{{32}}({re.escape(UNFINISHED)})?"


def _named(root: Path, pattern: str) -> list[Path]:
    try:
        return [root / "indexes" / name for name in filter(re.compile(pattern).fullmatch, os.listdir(root / "indexes"))]
    except OSError:
        return []


def stored_indexes(root: Path) -> list[Path]:
    """With what killed writers have left."""
    return sorted([*_named(root, _INDEX), *filter(is_abandoned, _named(root, _UNFINISHED))])


def tidy(root: Path) -> None:
    """It goes by names, and so costs one listing."""
    for path in _named(root, f"{_EARLIER}|{_UNFINISHED}"):
        if path.name[0] != ".":
            narrow(path, OWNER)
        elif is_abandoned(path):
            with contextlib.suppress(OSError):
                path.unlink()


def remove_unused(root: Path) -> None:
    for path in stored_indexes(root):
        with contextlib.suppress(OSError):
            if path.name[0] == "." or time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
                path.unlink()
