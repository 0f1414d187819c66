"""Object detection and instance segmentation. It uses only what a task of a user's own can use."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from datamodules.augment.flips import Flips
from datamodules.augment.options import Augment
from datamodules.errors import SettingError
from datamodules.fields.base import Field
from datamodules.fields.image import Image
from datamodules.fields.objects import STYLES, Boxes
from datamodules.metrics.average_precision import MeanAveragePrecision
from datamodules.prediction.boxes import BoxReader
from datamodules.settings import check_choice, check_number, settings, snapshot
from datamodules.tasks.embedding import sharing_world
from datamodules.tasks.tiled import TiledDataModule, suited_to

IMAGE_SIZE = 640


@settings
class DetectionDataModule(TiledDataModule):
    """Images with boxes, as `[B, 3, H, W]` inputs and a list of targets, with a dict of tensors for each image.

    It takes the shared settings too, and `image_size` is 640 by default. Training jitters the scale, crops, flips and
    jitters colour. Evaluation fits the whole image into `image_size` and pads it.

    Args:
        style: What the model takes. "torchvision": inputs from 0 to 1, xyxy boxes in pixels, and "background" as class
            0. "detr": normalised inputs, cxcywh boxes as shares of the input, and `class_labels`. "plain": normalised
            inputs and xyxy boxes in pixels.
        box_format: "xyxy", "xywh" or "cxcywh", for a table of boxes that leaves doubt.
        instance_masks: Adds `masks`, `[N, H, W]` bool, to each target.
        mosaic: The probability that a training image is made from parts of four. It sets `Augment`'s.
        tiles: Makes every tile of every image a sample, with `batch.regions`. Scores and predictions are still for
            whole images.
        no_flip: An image with one of these classes is never flipped. Nor is one with a class that has "left" or "right"
            in its name, unless `flip_labels` says what that becomes.
        flip_labels: A flip swaps these pairs of classes, given as a mapping. True pairs the names that differ only by
            "left" and "right".

    Example:
        dm = DetectionDataModule("coco/", batch_size=8)
        model = fasterrcnn_resnet50_fpn(num_classes=dm.num_classes)
    """

    style: str = "torchvision"
    box_format: str | None = None
    instance_masks: bool = False
    mosaic: float = 0.0
    no_flip: Sequence[str] = ()
    flip_labels: bool | Mapping[str, str] = False

    @property
    def reserved_classes(self) -> tuple[str, ...]:
        return ("background",) if self.style == "torchvision" else ()

    def check_settings(self) -> None:
        check_choice("style", self.style, STYLES)
        check_choice("box_format", self.box_format, (None, "xyxy", "xywh", "cxcywh"))
        check_choice("instance_masks", self.instance_masks, (False, True))
        check_number("mosaic", self.mosaic, 0, 1)
        if self.target not in (None, "multilabel"):
            raise SettingError(f"target={self.target!r} does not apply, as the targets are objects. Leave it unset.")
        sized = self.tiles or (isinstance(self.augment, Augment) and snapshot(self.augment).model_size)
        if self.image_size is None and not sized:
            self.image_size = IMAGE_SIZE
        super().check_settings()

    def needs_labels(self) -> bool:
        return False  # the reader refuses training data without annotations, and one class is enough

    def make_fields(self) -> dict[str, Field]:
        turns = bool(self.augment and (self.augment.rotate or self.augment.auto_augment))
        boxes = Boxes(self.style, self.box_format, self.instance_masks, len(self.reserved_classes), turns)
        return {"inputs": Image(flips=Flips.of(self.no_flip, self.flip_labels)), "targets": boxes}

    def make_augment(self) -> Augment:
        jitter = 0.4 if self.make_pixels().count == 3 else (0.4, 0.4, 0)
        chosen = Augment(color_jitter=jitter) if self.augment is None else super().make_augment()
        chosen.mosaic = self.mosaic or chosen.mosaic
        # Evaluation keeps the aspect that training has, and only a padded crop stretches the image.
        mode = "squash" if chosen.crop == "padded" else "border"
        scale = {"mean": 0.0, "std": 1.0} if self.style == "torchvision" else {}
        return suited_to(self.tiles, chosen).with_defaults(crop="jittered", crop_pct=1.0, crop_mode=mode, **scale)

    def metric(self, *, per_class: bool = False, max_detections: int | None = None) -> MeanAveragePrecision:
        """A torchmetrics metric of COCO's mAP and its parts, over the batches of all devices.

        Args:
            per_class: Adds each class's score, as `mAP/NAME`.
            max_detections: How many of the best detections of a class count in one image. By default it is 100, or
                the next hundred that holds all objects of the fullest image.
        """
        return MeanAveragePrecision(
            self._numbering,
            functools.partial(sharing_world, self),
            masks=self.instance_masks,
            per_class=per_class,
            max_detections=max_detections,
        )

    def _numbering(self) -> tuple[list[str], int]:
        """The data's classes, and the label of the first."""
        return list(self.read_catalog().classes), len(self.reserved_classes)

    def make_answers(self, split: str, outputs: str | None, save_to: Any) -> BoxReader | None:
        if outputs == "features":
            return None
        if outputs is not None or save_to is not None:
            raise SettingError(
                f"outputs={outputs!r} and save_to={save_to!r} do not apply to boxes. Leave them unset, and call `save` "
                "on the table that `predict` gives."
            )
        return BoxReader(self.read_catalog().table(split), self.reserved_classes, masks=self.instance_masks)

    def class_codes(self) -> dict[Any, Any] | None:
        catalog = self.read_catalog()
        ids = catalog.as_read("train" if "train" in catalog else catalog.splits()[0])[0].class_ids
        return {own: name for name, own in ids.items()}
