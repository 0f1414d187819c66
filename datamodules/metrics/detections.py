"""The one way in which a detector's outputs are read, for scores and for tables."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from datamodules.batch import Batch
from datamodules.errors import SettingError
from datamodules.fields.objects import OriginalObjects
from datamodules.metrics.run_lengths import RunLengths, in_file

_KEYS = "boxes", "scores", "labels"
_FORM = "Let it give a dict for each image, with [N, 4] xyxy `boxes` in the input's pixels, [N] `scores` and `labels`."


class Detections(NamedTuple):
    """What a model found in one image.

    Attributes:
        boxes: `[N, 4]` float32 xyxy in the upright file's pixels, clipped at its edge.
        scores: `[N]` float32.
        labels: `[N]` int64 positions among the data's classes, which have no background.
        masks: At the file's size, if the model gives any.
    """

    boxes: np.ndarray
    scores: np.ndarray
    labels: np.ndarray
    masks: list[RunLengths] | None = None

    def take(self, chosen: np.ndarray) -> "Detections":
        masks = self.masks and [self.masks[at] for at in np.arange(len(self.masks))[chosen]]
        return Detections(self.boxes[chosen], self.scores[chosen], self.labels[chosen], masks)


NOTHING = Detections(np.zeros((0, 4), np.float32), np.zeros(0, np.float32), np.zeros(0, np.int64))


def as_xywh(boxes: np.ndarray) -> np.ndarray:
    boxes = boxes.astype(float)
    return np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])


def read_detections(
    outputs: Any, batch: Batch, count: int, first_label: int, *, masks: bool
) -> list[tuple[int, OriginalObjects, Detections | None]]:
    """Each real row's index, its original, and what was found in it, the best first. That is None after a NaN.

    The model numbers `count` classes, of which those before `first_label` are background.
    """
    if not isinstance(batch, Batch) or (batch.originals is None and batch.valid.any()):
        raise SettingError("Boxes are scored against their files. Give the whole batch of an evaluation loader.")
    size = tuple(batch.inputs.shape[-2:])
    if isinstance(outputs, Mapping) and {"logits", "pred_boxes"} <= outputs.keys():
        outputs = _from_queries(outputs, count, size, masks=masks and "pred_masks" in outputs)
    elif isinstance(outputs, list | tuple):
        _check_rows(outputs, len(batch.valid))
    else:
        raise SettingError(f"The model gave a {type(outputs).__name__}. {_FORM} Is it in eval() mode?")
    return [
        (index, original, _read(row, original, size, range(first_label, count), masks=masks))
        for index, row, original in zip(batch.indices.tolist(), outputs, batch.originals or ())
        if original is not None
    ]


def _from_queries(outputs: Any, count: int, size: tuple[int, ...], *, masks: bool) -> Iterator[dict[str, Tensor]]:
    """DETR has a last class for "no object". Its successors have none, and score each class by itself."""
    logits, shares = (outputs[name].detach().float() for name in ("logits", "pred_boxes"))
    queries = torch.arange(logits.shape[1], device=logits.device).expand(logits.shape[:2])
    if logits.shape[2] == count + 1:
        scores, labels = logits.softmax(2)[..., :-1].max(2)
    elif logits.shape[2] == count:
        scores, best = logits.sigmoid().flatten(1).topk(logits.shape[1])
        queries, labels = best // count, best % count
    else:
        raise SettingError(f"The model scores {logits.shape[2]} classes, but there are {count}. Give its `classes`.")
    centres, sides = shares.split(2, 2)
    boxes = torch.cat([centres - sides / 2, centres + sides / 2], 2) * shares.new_tensor(size[::-1] * 2)
    for row, chosen in enumerate(queries):
        found = dict(zip(_KEYS, (boxes[row, chosen], scores[row], labels[row])))
        if masks:
            found["masks"] = F.interpolate(outputs["pred_masks"][row, chosen, None].float(), size, mode="bilinear") > 0
        yield found


def _check_rows(rows: Any, count: int) -> None:
    if len(rows) != count:
        raise SettingError(f"The model gave {len(rows)} results for a batch of {count}. {_FORM}")
    for row in rows:
        if not isinstance(row, Mapping) or not set(_KEYS) <= row.keys():
            got = f"the keys {list(row)}" if isinstance(row, Mapping) else f"a {type(row).__name__}"
            raise SettingError(f"The model gave {got} for an image. {_FORM}")
        boxes, scores, labels = (list(np.shape(row[key])) for key in _KEYS)
        if len(scores) != 1 or labels != scores or (boxes != [*scores, 4] and not boxes == scores == [0]):
            raise SettingError(f"The model gave the shapes {boxes}, {scores} and {labels} for an image. {_FORM}")
    if 0 < max((_plain(row["boxes"]).max(initial=0) for row in rows), default=0) < 1:
        raise SettingError(f"The model's boxes all lie between 0 and 1, as shares of the input would. {_FORM}")


def _plain(values: Any) -> np.ndarray:
    return values.detach().cpu().double().numpy() if isinstance(values, Tensor) else np.array(values, float)


def _read(row: Any, original: OriginalObjects, size: Any, classes: range, *, masks: bool) -> Detections | None:
    boxes, scores, labels = (_plain(row[key]) for key in _KEYS)
    if not all(np.isfinite(each).all() for each in (boxes, scores, labels)):
        return None
    if len(unknown := labels[(labels < 0) | (labels >= classes.stop) | (labels % 1 > 0)]):
        raise SettingError(
            f"The model gave the label {unknown[0]:g}, but `dm.classes` has the labels 0 to {classes.stop - 1}. Check "
            "`style`, and give the model's own `classes`, or load it from its checkpoint."
        )
    scores = scores.astype(np.float32)
    order = np.argsort(-scores, kind="stable")
    order = order[labels[order] >= classes.start]
    assert original.size is not None
    boxes = original.to_file(boxes).clip(0, original.size[::-1] * 2)
    boxes[:, 2:] = np.maximum(boxes[:, 2:], boxes[:, :2])
    found = Detections(boxes.astype(np.float32), scores, labels.astype(np.int64) - classes.start)
    if masks and "masks" in row:
        planes = torch.as_tensor(row["masks"]).detach()
        if len(planes) != len(scores) or (len(planes) and planes.shape[1:] not in (size, (1, *size))):
            raise SettingError(
                f"The model gave masks of {list(planes.shape)} for {len(scores)} boxes. Give one for each box, at the "
                f"input's size of {list(size)}."
            )
        if (runs := in_file(planes.reshape(-1, *size), original)) is None:
            return None
        found = found._replace(masks=runs)
    return found.take(order)
