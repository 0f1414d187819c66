"""The migration of version 1 of prediction progress, which says nothing of its files or the model's code."""

import contextlib
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from datamodules.lightning.memory import Memory
from datamodules.prediction.digests import UNKNOWN
from datamodules.prediction.progress import Piece, piece_files
from datamodules.samples.catalog import Catalog
from datamodules.samples.table import Samples


def released_job(catalog: Catalog, memory: Memory, module: Any, split: str, outputs: str | None) -> str:
    """The name that version 1 gave the job's folder."""
    settings = {name: value for name, value in memory.settings.items() if not name.endswith("batch_size")}
    facts = catalog.digest(split), catalog.location(), split, outputs, memory.classes, memory.preprocessing, settings
    digest = xxhash.xxh3_64(repr((facts, type(module).__qualname__)).encode(errors="backslashreplace"))
    for name, column in sorted(catalog.table(split).columns.items()):
        digest.update(b"" if column.dtype == object or name == "group" else name.encode() + column.tobytes())
    for weights in module.state_dict().values():
        if isinstance(weights, Tensor):
            digest.update(weights.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def has_released_pieces(progress: Path) -> bool:
    return any(re.fullmatch(r"\d+-\d+\.pt", path.name) for path in progress.glob("*/*.pt"))


def released_pieces(folder: Path, table: Samples, stamps: Tensor) -> Iterator[Piece]:
    """A row holds if its file is local and older than the piece. The zip that PyTorch writes has checksums."""
    for path in piece_files(folder)[::-1]:
        with contextlib.suppress(OSError, ValueError, zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            if archive.testzip() is None:
                piece, written = torch.load(path, weights_only=True), int(path.name.partition("-")[0])
                older = torch.tensor(
                    [_changed(table, row) < written for row in piece["indices"].tolist()], dtype=torch.bool
                )
                known = torch.where(older, stamps[piece["indices"]], UNKNOWN)
                yield piece | {"stamps": known, "code": {}, "unread": {}}


def _changed(table: Samples, row: int) -> float:
    """That of the file, or else of the archive or table that holds it."""
    for path in (table.path(row), table.store(row).root):
        if os.path.isfile(path):
            return max((status := os.stat(path)).st_mtime_ns, status.st_ctime_ns)
    return float("inf")
