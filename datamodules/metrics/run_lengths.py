"""Instance masks as COCO's run lengths, at the file's size. No array of that size is made, as a file may be huge."""

from typing import Any

import cv2
import numpy as np
from pycocotools import mask as coco_masks
from torch import Tensor

from datamodules.errors import SettingError
from datamodules.fields.objects import OriginalObjects
from datamodules.settings import Size

RunLengths = dict[str, Any]
"""The `size`, and the `counts` as text."""
_MOST_PIXELS = 2**29
"""pycocotools misreads the text of longer runs."""


def of_shape(shape: Any, box: np.ndarray, size: Size) -> RunLengths:
    """From an annotation's `segmentation`. A crowd without one fills its box."""
    if isinstance(shape, dict):
        return coco_masks.frPyObjects(shape, *size) if isinstance(shape["counts"], list) else shape
    parts = [part for part in shape or () if len(part) >= 6] or [box[[0, 1, 2, 1, 2, 3, 0, 3]].tolist()]
    return coco_masks.merge(coco_masks.frPyObjects(parts, *size))


def in_file(planes: Tensor, original: OriginalObjects) -> list[RunLengths] | None:
    """From `[N, H, W]` booleans, probabilities or logits at the input's size. None if there is a NaN."""
    assert original.size is not None
    if original.size[0] * original.size[1] > _MOST_PIXELS:
        raise SettingError(
            f"An image has {original.size[1]:,} x {original.size[0]:,} pixels, but COCO's run lengths hold only "
            f"{_MOST_PIXELS:,}. Let the model give no `masks` for it, or divide the file."
        )
    lowest, highest = map(float, planes.aminmax()) if len(planes) else (0, 0)
    if np.isnan(highest):
        return None
    planes = planes.float().sigmoid() if lowest < 0 or highest > 1 else planes
    return [_one_in_file(plane, original) for plane in planes]


def _one_in_file(plane: Tensor, original: OriginalObjects) -> RunLengths:
    assert original.back is not None and original.size is not None
    left, top, width, height = cv2.boundingRect((plane > 0.5).cpu().numpy().view(np.uint8))
    # One more pixel on each side, as the edge is interpolated.
    start, stop = (
        np.maximum((left - 1, top - 1), 0),
        np.minimum((left + width + 1, top + height + 1), plane.shape[::-1]),
    )
    corners = original.to_file(np.r_[start, stop])[0].clip(0, original.size[::-1] * 2)
    first, last = np.ceil(corners - 0.5).astype(int).reshape(2, 2)
    if not width or (last <= first).any():
        return _encoded(np.zeros((0, 0), bool), first, original.size)
    window = plane[start[1] : stop[1], start[0] : stop[0]].float().cpu().numpy()
    forth = cv2.invertAffineTransform(original.back)
    forth[:, 2] = forth @ (*(first + 0.5), 1) - start - 0.5  # OpenCV has the pixels' centres at whole numbers
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    resized = cv2.warpAffine(window, forth, (last - first).tolist(), flags=flags, borderMode=cv2.BORDER_REPLICATE)
    return _encoded(resized > 0.5, first, original.size)


def _encoded(window: np.ndarray, corner: np.ndarray, size: Size) -> RunLengths:
    """The mask that is empty but for this window, whose top left pixel is at the (x, y) of `corner`."""
    columns, rows = np.diff(window.T, prepend=False, append=False).nonzero()
    edges, times = np.unique((columns + corner[0]) * size[0] + rows + corner[1], return_counts=True)
    edges = edges[(times == 1) & (edges < size[0] * size[1])]  # a run may go on in the next column
    counts = np.diff(edges, prepend=0, append=size[0] * size[1]).tolist()
    runs: Any = coco_masks.frPyObjects({"size": list(size), "counts": counts}, *size)
    return {"size": list(map(int, size)), "counts": runs["counts"].decode()}
