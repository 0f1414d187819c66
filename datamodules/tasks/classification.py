"""Image classification."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from datamodules.augment.flips import Flips
from datamodules.augment.masking import Masking
from datamodules.augment.multiview import Views
from datamodules.augment.options import Augment
from datamodules.augment.view_steps import ViewSteps
from datamodules.fields.base import Field
from datamodules.fields.image import Image
from datamodules.fields.labels import HiddenPatches
from datamodules.settings import check_type, settings, snapshot
from datamodules.tasks.base import DataModule


@settings
class ClassificationDataModule(DataModule):
    """Labelled images, as `[B, C, H, W]` inputs. Takes the shared settings too.

    Args:
        views: The views of each training image: how many `augment` draws, a list with an `Augment` for each, or the
            preset "simclr", "dino" or "fixmatch". With more than one, inputs are a list.
        eval_views: Steps that make each evaluation image's views, for test-time augmentation, such as
            ["shorter_side:256", "ten_crop"]. With more than one view, inputs are a list.
        masking: Adds SimMIM masks to every batch.
        no_flip: Classes that are never flipped, because they depend on direction. Nor are those with "left" or "right"
            in their name, unless `flip_labels` says what they become.
        flip_labels: A flip swaps these pairs of classes, given as a mapping. True pairs the names that differ only by
            "left" and "right".

    Example:
        dm = ClassificationDataModule("photos/", batch_size=128, val_split=0.1)
        Trainer().fit(Model(dm.num_classes), dm)
    """

    views: int | str | Sequence[Augment] = 1
    eval_views: Sequence[str | Callable[[Any], Any]] | None = None
    masking: Masking | None = None
    no_flip: Sequence[str] = ()
    flip_labels: bool | Mapping[str, str] = False

    def check_settings(self) -> None:
        self.image_size = Views(self.views, self.image_size).image_size_with(self.augment)
        check_type("masking", self.masking, Masking)
        super().check_settings()

    def needs_labels(self) -> bool:
        return super().needs_labels() and self.masking is None and self.views == 1

    def make_fields(self) -> dict[str, Field]:
        steps = ViewSteps.parse(self.eval_views) if self.eval_views else None
        hidden = {"masks": HiddenPatches(snapshot(self.masking))} if self.masking else {}
        image = Image(Views(self.views, self.image_size), steps, Flips.of(self.no_flip, self.flip_labels))
        return super().make_fields() | {"inputs": image} | hidden
