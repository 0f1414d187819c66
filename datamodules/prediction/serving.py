"""The evaluation transform, for one input at a time and apart from any data."""

import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils._pytree import tree_map_only

from datamodules.decoding.images import encoded
from datamodules.decoding.media import Media
from datamodules.errors import MediaError, SettingError, warn
from datamodules.fields.base import Sample, Share
from datamodules.fields.image import Image
from datamodules.loading import block
from datamodules.samplers.plan import Shape
from datamodules.samples.table import UNLABELLED, Samples, no_labels, pack_keys
from datamodules.samples.tiles import FILE_SIZE, Tiles, cut
from datamodules.seeds import kept_globals
from datamodules.storage.stores import LocalFiles


@dataclass(frozen=True, eq=False)
class EvaluationTransform:
    image: Image
    shape: Shape
    classes: list[str]
    tiles: Tiles | None = None
    _told: set[object] = field(default_factory=set)

    def __call__(self, value: Any) -> Any:
        value = value.read() if hasattr(value, "read") else value
        file = encoded(bytes(value) if isinstance(value, bytearray | memoryview) else value)
        name = file if isinstance(file, str) else f"the given {type(value).__name__}"
        folder, key = os.path.split(os.path.abspath(os.path.expanduser(name)))
        sample = Sample(Samples((LocalFiles(folder),), pack_keys([key]), no_labels(1)), 0, 0, self.shape)
        try:
            sample.media, sample.label = self._open(value, file, sample.table), UNLABELLED
            if self.tiles is not None:
                sample.table = cut(sample.table.with_columns(**{FILE_SIZE: [sample.media.size]}), self.tiles)
            if len(sample.table) > 1:
                raise SettingError(f"{name} is larger than one of {self.tiles!r}. Give a tile, or use `dm.predict`.")
            outputs = self._rendered(sample)
        except MediaError as error:
            raise MediaError(f"Cannot read {name}: {error}.") from None
        finally:
            if isinstance(sample.media, Media):
                sample.media.close()
        for kind in self.image.notices.keys() - self._told:
            self._told.add(kind)
            warn(self.image.notices[kind])
        share = Share([], slice(None), sample.rows)
        rows = self.image.finish(block.as_tensors({"inputs": self.image.join([outputs], share)})["inputs"])
        return rows if share.rows > 1 else tree_map_only(Tensor, lambda batch: batch[0], rows)

    def _open(self, value: Any, file: bytes | str | None, table: Samples) -> Media:
        if isinstance(file, bytes):
            return self.image.from_bytes(file)
        if file is not None:
            if "://" in file:
                raise SettingError(f"{file} is a URL, which is not fetched here. Give the file's bytes.")
            return self.image.source(table.store(0), table.key(0), table if os.path.isdir(file) else None)[0]()
        if (media := self.image.from_value(value)) is None:
            shape = f" of {value.dtype}{list(value.shape)}" if isinstance(value, np.ndarray | Tensor) else ""
            raise SettingError(
                f"Cannot take a {type(value).__name__}{shape} for {'a video' if self.image.video else 'an image'}. "
                "Give a path, a file's bytes, or uint8 pixels as an array or Pillow image."
            )
        return media

    def _rendered(self, sample: Sample) -> list[Any]:
        if self.image.recipe.is_ours:  # which leaves the global generators alone, so that threads may share it
            return self.image.render([sample])[0]
        with kept_globals():
            return self.image.render([sample])[0]

    def __repr__(self) -> str:
        return f"EvaluationTransform(size={self.shape.size}, {len(self.classes)} classes)"
