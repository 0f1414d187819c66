"""The finished rows that a prediction keeps on disk, and how it tells that they still hold."""

import contextlib
import io
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from datamodules.errors import DataError
from datamodules.writing.files import writing

VERSION = 2
Piece = dict[str, Any]
"""Some steps' results: the rows that were "tried", and the "indices" and "outputs" of those that could be read.

A task with `Answers` has those as "answers", and their sketches as "outputs".
"""
_JOB, _PIECE = "[0-9a-f]" * 16, re.compile(r"\.?\d{19}-\d+(-[0-9a-f]{16})?\.pt(\.[0-9a-f]{32})?")
"""Version 1 had no checksum, and a writer that is killed leaves a hidden file."""


def write_piece(folder: Path, rank: int, piece: Piece) -> None:
    torch.save(piece | {"version": VERSION}, buffer := io.BytesIO())
    name = f"{time.time_ns()}-{rank}-{xxhash.xxh3_64_hexdigest(buffer.getbuffer())}.pt"
    with writing(folder / name, "wb", sealed=False) as file:
        file.write(buffer.getbuffer())


def piece_files(folder: Path) -> list[Path]:
    """The oldest first."""
    return sorted(path for path in folder.glob("*.pt*") if _PIECE.fullmatch(path.name))


def read_pieces(paths: list[Path]) -> Iterator[Piece]:
    """A damaged one is passed over, so its rows are predicted again."""
    for path in paths:
        with contextlib.suppress(OSError):
            if path.name.endswith(f"-{xxhash.xxh3_64_hexdigest(data := path.read_bytes())}.pt"):
                piece = torch.load(io.BytesIO(data), weights_only=True)
                if piece["version"] != VERSION:
                    raise DataError(f"{path} has format version {piece['version']!r}. Upgrade datamodules.")
                yield piece


def remove_progress(folder: Path) -> None:
    """Every job's pieces, and the folders that they leave empty."""
    for job in folder.glob(_JOB):
        with contextlib.suppress(OSError):
            for path in piece_files(job):
                path.unlink()
            job.rmdir()
    with contextlib.suppress(OSError):
        folder.rmdir()


def only(piece: Piece, wanted: Tensor) -> Piece:
    """With the answers that this mask picks, and without the failures, which are tried again."""
    picked = wanted.nonzero()[:, 0].tolist()
    further = {name: [cells[at] for at in picked] for name, cells in piece["further"].items()}
    rows: Piece = {key: each[wanted] for key, each in piece.items() if isinstance(each, Tensor) and key != "tried"}
    rows |= {"answers": [piece["answers"][at] for at in picked]} if "answers" in piece else {}
    return piece | rows | {"tried": rows["indices"], "further": further, "failures": {}}


def agree(pieces: list[Piece], step: Piece, precision: str) -> bool:
    """Whether the kept answers are those that the model gives now, but for rounding."""
    now = dict(zip(step["indices"].tolist(), step["outputs"]))
    tolerance = 1e-2 if "16" in precision else 1e-4
    for piece in pieces:
        if piece["version"] == 1 and "given" in step and piece["meaning"]["outputs"] != "probabilities":
            return False  # it took probabilities for logits
        piece = only(piece, torch.isin(piece["indices"], step["tried"]))
        probable = piece["meaning"]["target"] in ("class", "multilabel")  # a small probability counts as much
        for row, was in zip(piece["indices"].tolist(), piece["outputs"]):
            scale = 1e-3 if probable else float(was.nan_to_num().abs().max())
            if row not in now or was.shape != now[row].shape:
                return False
            if not was.allclose(now[row], tolerance, tolerance * scale, equal_nan=True):
                return False
    return True
