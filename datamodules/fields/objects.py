"""Each image's objects: boxes, classes and perhaps instance masks, in the form that a family of models takes."""

import functools
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from datamodules.augment.recipe import Recipe
from datamodules.augment.views import View
from datamodules.discovery.detection import for_objects
from datamodules.errors import MediaError, SettingError
from datamodules.fields.base import Field, Sample
from datamodules.fields.shapes import EMPTY, Painter, Patch
from datamodules.samples.objects import Objects, objects_of, own_id, size_of, with_labels_of_tiles
from datamodules.samples.request import Request
from datamodules.samples.table import Samples
from datamodules.samples.tiles import REGION, Tile, tile_of
from datamodules.settings import Size

STYLES = "torchvision", "detr", "plain"
LEAST_VISIBLE = 0.25
"""Training drops an object of which less is in sight, unless that fills as much of the input."""
_WHOLE = 1 - 1e-6
_THINNEST = 0.01
"""In pixels. A box that is any thinner might have no width as float32, which torchvision's models refuse."""
_NONE = Objects(
    *(np.zeros((0, 4)), np.zeros(0, np.int64), np.zeros(0, bool), np.zeros(0)), [], np.zeros((0, 4)), np.zeros(0, bool)
)
_labelled: weakref.WeakKeyDictionary[Samples, Samples] = weakref.WeakKeyDictionary()


class OriginalObjects(NamedTuple):
    """What the file says of an evaluated row, and the way back to it.

    Attributes:
        objects: In the whole upright file's pixels. None if the image is not labelled. Of an image's tiles the first
            has them all, and each other one only those that reach into it.
        size: The upright file's height and width, if they are known.
        back: The `[2, 3]` affine map from the input's pixels to the file's. None for a file that could not be read.
        id: The image's own, where the data gives it one.
        tile: With `tiles`, where the row lies in its image.
    """

    objects: Objects | None
    size: Size | None
    back: np.ndarray | None
    id: int | str | None
    tile: Tile | None = None

    def to_file(self, boxes: np.ndarray) -> np.ndarray:
        """`[N, 4]` xyxy boxes of the input, in the file's pixels."""
        assert self.back is not None
        return (np.reshape(boxes, (-1, 2)) @ self.back[:, :2].T + self.back[:, 2]).reshape(-1, 4)


class _Seen(NamedTuple):
    """The objects in one output of this size."""

    size: Size
    boxes: np.ndarray
    labels: np.ndarray
    crowd: np.ndarray
    area: np.ndarray
    masks: list[Patch]


class _Packed(NamedTuple):
    """A batch's objects end to end, so that they travel as a few arrays. A mask has eight pixels in a byte."""

    arrays: dict[str, Any]
    counts: list[int]
    width: int


@dataclass(eq=False)
class Boxes(Field):
    """`style`, `box_format` and `instance_masks` are DetectionDataModule's.

    Attributes:
        first_label: That of the data's first class.
        turns: Whether training may rotate or shear, after which only an object's shape gives its tight box.
    """

    style: str
    box_format: str | None
    instance_masks: bool
    first_label: int
    turns: bool

    def ask(self, request: Request) -> Request:
        return for_objects(request, shapes=self.instance_masks, known_shapes=self.turns, box_format=self.box_format)

    def bound(self, recipe: Recipe) -> Self:
        augment = recipe.augment
        unfollowed = {
            "`mixup` hides objects or lets them fade. Use `mosaic` in its place": recipe.mixup is not None,
            "`erase_prob` hides objects. Leave it out": augment.erase_prob,
            "auto_augment='fixmatch' hides objects. Use another policy": augment.auto_augment == "fixmatch",
            "padding_mode='reflect' repeats objects. Use 'black'": augment.crop == "padded"
            and augment.padding_mode == "reflect",
        }
        for fault in (fault for fault, used in unfollowed.items() if used and recipe.training):
            raise SettingError(f"Boxes cannot follow this setting: {fault}.")
        if any(hook.with_label for hook in recipe.hooks):
            raise SettingError("An image's objects are no single label, so use `add_transform` without `with_label`.")
        if self.style == "torchvision" and (set(augment.mean or ()), set(augment.std or ())) != ({0}, {1}):
            raise SettingError(
                f"torchvision's detectors normalise their inputs themselves, so mean={augment.mean} and "
                f"std={augment.std} would be applied on top. Give those to the model, or use style='plain'."
            )
        return super().bound(recipe)

    def labelled(self, table: Samples) -> Samples:
        if REGION in table.columns and table not in _labelled:
            _labelled[table] = with_labels_of_tiles(table)
        return _labelled.get(table, table)

    def load(self, sample: Sample) -> Objects:
        if sample.row < 0:
            return _NONE
        size, listed = sample.media.size, size_of(sample.table, sample.row)
        if listed not in (None, size):
            raise MediaError(f"it has {size[1]} x {size[0]} pixels, but its boxes are for {listed[1]} x {listed[0]}")
        shaped = self.instance_masks or any(view.turned for view in sample.views)
        tile = tile_of(sample.table, sample.row)
        region = tile.region if tile and (tile.number or self.recipe.training) else None
        objects = objects_of(sample.table, sample.row, shapes=shaped, region=region)
        if not self.recipe.training:
            back = np.linalg.inv(np.vstack([sample.views[0].matrix, (0, 0, 1)]))[:2]
            sample.original = OriginalObjects(objects, size, back, own_id(sample.table, sample.row), tile)
        if objects is None:
            return _NONE
        # A flip may have swapped some of the classes that the image shows.
        swapped = dict(zip(sample.table.labels[sample.row].tolist(), sample.label))
        return objects._replace(labels=np.array([swapped[label] for label in objects.labels.tolist()], np.int64))

    def label_unread(self, sample: Sample) -> None:
        table, row = sample.table, sample.row
        objects = objects_of(table, row, shapes=self.instance_masks)
        sample.original = OriginalObjects(objects, size_of(table, row), None, own_id(table, row), tile_of(table, row))

    def follow(self, value: Objects, view: View) -> _Seen:
        training, (height, width) = self.recipe.training, view.output_size
        boxes, shares = view.boxes(value.boxes)
        wanted = (shares > 0) & ~(value.crowd & training)
        masks = [EMPTY] * len(boxes)
        painter = None
        for at, shape in enumerate(value.shapes or ()):
            if not (shape and wanted[at]):
                continue
            masks[at], whole = (painter := painter or Painter(view))(shape)
            covered, cut = np.count_nonzero(masks[at].pixels), shares[at] < _WHOLE
            if cut:
                shares[at] = min(covered / max(whole, 1), 1)
            if covered and (cut or view.turned):
                boxes[at] = masks[at].corners
            if not covered and (cut or (training and self.instance_masks)):
                wanted[at] = False
        sides = boxes[:, 2:] - boxes[:, :2]
        wanted &= (sides >= _THINNEST).all(1)
        if training:
            wanted &= (shares >= LEAST_VISIBLE) | (sides.prod(1) >= LEAST_VISIBLE * height * width)
        area = value.area * shares * (view.size[0] * view.size[1] / (view.box.height * view.box.width))
        kept = [mask for mask, keep in zip(masks, wanted) if keep]
        return _Seen((height, width), boxes[wanted], value.labels[wanted], value.crowd[wanted], area[wanted], kept)

    def combine(self, values: list[_Seen]) -> _Seen:
        sizes, *parts, masks = zip(*values)
        boxes, labels, crowd, area = map(np.concatenate, parts)
        height, width = np.max(sizes, 0).tolist()  # in a batch, smaller images are padded below and to the right
        return _Seen((height, width), boxes, labels, crowd, area, [mask for each in masks for mask in each])

    def pad(self, value: _Seen) -> _Seen:
        return _Seen(value.size, *_NONE[:4], [])

    def stack(self, values: list[_Seen]) -> _Packed:
        (height, width), boxes, labels, crowd, area, masks = self.combine(values)
        if self.style == "detr":
            corner, sides = boxes[:, :2], boxes[:, 2:] - boxes[:, :2]
            boxes = np.hstack([corner + sides / 2, sides]) / (width, height, width, height)
        arrays = {"boxes": boxes.astype(np.float32), "labels": labels + self.first_label}
        if not self.recipe.training:
            arrays |= {"iscrowd": crowd.astype(np.int64), "area": area.astype(np.float32)}
        if self.instance_masks:
            arrays["masks"] = _as_bits(masks, (height, width))
        return _Packed(arrays, [len(each.labels) for each in values], width)

    def finish(self, joined: _Packed) -> list[dict[str, Tensor]]:
        arrays = {name: array.clone() for name, array in joined.arrays.items()}  # or each row's part would be copied
        if self.instance_masks:
            arrays["masks"] = _from_bits(arrays["masks"], joined.width)
        if self.style == "detr":
            arrays["class_labels"] = arrays["labels"]
        return [dict(zip(arrays, row)) for row in zip(*(array.split(joined.counts) for array in arrays.values()))]


def _as_bits(masks: list[Patch], size: Size) -> np.ndarray:
    bits = np.zeros((len(masks), size[0], -(-size[1] // 8)), np.uint8)
    for out, (box, pixels) in zip(bits, masks):
        first, before = divmod(box.left, 8)
        aligned = np.zeros((box.height, before + box.width), np.uint8)
        aligned[:, before:] = pixels
        packed = np.packbits(aligned, axis=1)
        out[box.top : box.top + box.height, first : first + packed.shape[1]] = packed
    return bits


def _from_bits(bits: Tensor, width: int) -> Tensor:
    pixels = _bytes_of_bits(bits.device).index_select(0, bits.flatten().int()).view(torch.bool)
    return pixels.view(*bits.shape[:2], bits.shape[2] * 8)[..., :width].contiguous()


@functools.cache
def _bytes_of_bits(device: torch.device) -> Tensor:
    """For each byte, its eight pixels as one 64-bit number."""
    return torch.from_numpy(np.unpackbits(np.arange(256, dtype=np.uint8)).view(np.int64)).to(device)
