"""Reads the embeddings that `evaluate` and `predict` write."""

import json
import zipfile
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datamodules.errors import DataError, DataNotFoundError

VERSION = 1


class Saved(NamedTuple):
    """The gallery's rows.

    Attributes:
        unread: How many files had no embedding, and are left out.
        maker: What `describe_maker` said of the model, or nothing.
    """

    embeddings: np.ndarray
    paths: np.ndarray
    labels: np.ndarray
    unread: int
    maker: dict[str, Any]

    def differences(self, maker: str) -> list[str] | None:
        """Between the model that made them and this one. None if the file does not say."""
        changed = {name: now for name, now in json.loads(maker).items() if self.maker.get(name, now) != now}
        return [f"{name} was {self.maker[name]}, and is {now}" for name, now in changed.items()] if self.maker else None


def read_saved(path: Path) -> Saved:
    fix = "Give the .npz file of `datamodules evaluate` for retrieval, or of `datamodules predict features=true`."
    if not path.is_file():
        raise DataNotFoundError(f"embeddings={path} is not a file. {fix}")
    try:
        with path.open("rb") as archive, np.lib.npyio.NpzFile(archive, allow_pickle=False) as file:
            names = {"version", "embeddings", "paths", "labels", "is_gallery", "maker"} & set(file)
            arrays = {name: np.asarray(file[name]) for name in names}
        maker = dict(json.loads(str(arrays.get("maker", "")) or "{}"))
    except (OSError, TypeError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(f"Cannot read {path}: {error}. {fix}") from None
    if (version := arrays.pop("version", np.array(VERSION)).tolist()) != VERSION:
        raise DataError(f"{path} has format version {version!r}. Upgrade datamodules.")
    embeddings, paths = arrays.get("embeddings", np.empty(0)), arrays.get("paths", np.empty(0))
    if embeddings.ndim != 2 or embeddings.dtype.kind != "f" or paths.dtype.kind != "U":
        raise DataError(f"{path} does not hold [N, D] `embeddings` with their `paths`. {fix}")
    labels, wanted = arrays.get("labels", np.full(len(embeddings), "")), arrays.get("is_gallery")
    if any(each is not None and each.shape[:1] != embeddings.shape[:1] for each in (paths, labels, wanted)):
        raise DataError(f"{path} has {len(embeddings):,} embeddings, but not as many paths or labels. {fix}")
    wanted = np.ones(len(embeddings), bool) if wanted is None else wanted.astype(bool)
    kept = wanted & np.isfinite(embeddings.sum(1, np.float64))
    if not kept.any():
        raise DataError(f"{path} has no gallery embeddings. {fix}")
    rows = slice(None) if kept.all() else kept
    labels = labels if labels.ndim == 1 else np.full(len(embeddings), "")
    return Saved(embeddings[rows], paths[rows], labels[rows].astype(str), int((wanted & ~kept).sum()), maker)
