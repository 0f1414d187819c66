"""Semantic segmentation. It uses only what a task of a user's own can use."""

import functools
import os
from collections.abc import Mapping, Sequence
from typing import Any

from datamodules.augment.options import Augment
from datamodules.cache.files import cache_root
from datamodules.cache.measures import stored_measures
from datamodules.errors import SettingError
from datamodules.fields.base import Field
from datamodules.fields.mask import Mask
from datamodules.metrics.overlap import MeanIoU
from datamodules.prediction.masks import MaskWriter
from datamodules.prediction.tiles import TiledMaskWriter
from datamodules.settings import check_count, check_number, settings
from datamodules.tasks.tiled import TiledDataModule, suited_to


@settings
class SegmentationDataModule(TiledDataModule):
    """Images with a class for each pixel, as `[B, 3, H, W]` inputs and `[B, H, W]` int64 targets.

    It takes the shared settings too. Training rescales, crops with padding, flips and jitters colour. Evaluation
    fits the whole image into `image_size` and pads it, or leaves it as it is with `Augment(crop_mode="own")`.

    Args:
        masks: A folder whose files match the images by stem, or one for each split. Not needed where `data` has a
            folder such as `masks`, a `mask` column or a known layout.
        ignore_index: The target of unlabelled pixels, and of what is padded or rotated in.
        mask_values: What the masks store, if not class indices: each class's value or colour in class order, or a
            mapping from those to a class index, a class name or None for ignored.
        tiles: Makes every tile of every image a sample, with `batch.regions`. Scores and predictions are still for
            whole images.

    Example:
        dm = SegmentationDataModule("images/", masks="masks/", image_size=512, val_split=0.1)
    """

    masks: str | os.PathLike | Mapping[str, str | os.PathLike | None] | None = None
    ignore_index: int = 255
    mask_values: Sequence[Any] | Mapping[Any, Any] | None = None

    def check_settings(self) -> None:
        folders = self.masks.values() if isinstance(self.masks, Mapping) else [self.masks]
        if not all(isinstance(folder, str | os.PathLike | None) for folder in folders):
            raise SettingError(f"masks={self.masks!r} must be a folder, or a mapping from splits to folders.")
        for name in ("ignore_index", "pad_label"):  # masks travel as 16-bit integers
            check_count(name, getattr(self, name), -32767, optional=name == "pad_label")
            check_number(name, getattr(self, name) or 0, -32767, 32767)
        if self.target is not None:
            raise SettingError(f"target={self.target!r} does not apply, as the target is the mask. Leave it unset.")
        super().check_settings()

    def make_fields(self) -> dict[str, Field]:
        image = super().make_fields()["inputs"]
        stored = functools.partial(stored_measures, cache_root(self.cache_dir), self.storage_options or {})
        return {"inputs": image, "targets": Mask(self.masks, self.mask_values, self.ignore_index, stored)}

    def make_augment(self) -> Augment:
        jitter = 0.4 if self.make_pixels().count == 3 else (0.4, 0.4, 0)
        chosen = Augment(color_jitter=jitter) if self.augment is None else super().make_augment()
        # Evaluation keeps the aspect that training has, and only a padded crop stretches the image.
        mode = "squash" if chosen.crop == "padded" else "border"
        return suited_to(self.tiles, chosen).with_defaults(crop="rescaled", crop_pct=1.0, crop_mode=mode)

    def metric(self, *, per_class: bool = False, outputs: str | None = None) -> MeanIoU:
        """A `MeanIoU` for these classes and this `ignore_index`."""
        return MeanIoU(self.num_classes, ignore_index=self.ignore_index, per_class=per_class, outputs=outputs)

    def make_answers(self, split: str, outputs: str | None, save_to: Any) -> MaskWriter | None:
        if save_to is None:
            return None
        writer = TiledMaskWriter if self.tiles else MaskWriter
        return writer(save_to, self.read_catalog().table(split), outputs, self.ignore_index)

    def class_codes(self) -> dict[Any, Any] | None:
        catalog = self.read_catalog()
        return catalog.as_read(catalog.splits()[0])[0].codes
