"""What a worker sends back, and how that becomes a Batch."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from datamodules.batch import Batch
from datamodules.loading.feeds import Work
from datamodules.transforms.finish import Finish
from datamodules.transforms.mixup import Mixup
from datamodules.transforms.views import View


@dataclass
class Stack:
    """Pixels shaped `[samples, views, T, 3, H, W]`, and what is left to do to them."""

    pixels: Any
    finish: Finish | None
    deferred: list[tuple[int, bytes, View]] = field(default_factory=list)
    """Samples for the device to decode: row, JPEG and view."""


@dataclass
class Parcel:
    """Small fields travel as arrays, since every tensor sent between processes costs a file of shared memory.

    Attributes:
        stacks: One for each entry of the batch's inputs. Without any, `inputs` holds the finished inputs.
        fields: The batch's fields by sample. They are repeated for each of a video's `views`.
        value: What a collate function made, to be yielded in place of a Batch.
    """

    work: Work
    stacks: list[Stack] = field(default_factory=list)
    inputs: Any = None
    fields: dict[str, np.ndarray] = field(default_factory=dict)
    views: int = 1
    value: Any = None
    failures: dict[str, str] = field(default_factory=dict)
    notices: list[str] = field(default_factory=list)

    def pin_memory(self) -> "Parcel":
        for stack in self.stacks:
            stack.pixels = stack.pixels.pin_memory()
        self.inputs, self.value = tree_map_only(Tensor, Tensor.pin_memory, (self.inputs, self.value))
        return self


@dataclass(frozen=True)
class Layout:
    """How a batch's axes are ordered."""

    video: bool = False
    time_second: bool = False
    channels_last: bool = False

    @property
    def memory_order(self) -> tuple[int, ...]:
        if self.channels_last:
            return 0, 1, 2, 4, 5, 3
        return (0, 1, 3, 2, 4, 5) if self.video and not self.time_second else (0, 1, 2, 3, 4, 5)

    def rows(self, pixels: Tensor) -> Tensor:
        rows = pixels.flatten(0, 1)
        if not self.video:
            return rows[:, 0]
        return rows if self.time_second else rows.transpose(1, 2)


def to_batch(parcel: Parcel, layout: Layout, mixup: Mixup | None, num_classes: int) -> Batch:
    keep = slice(*parcel.work.keep)
    fields = {name: torch.from_numpy(values) for name, values in parcel.fields.items()}
    fields["targets"] = fields["labels"]
    if mixup is not None:
        fields["targets"] = mixup._targets(fields["labels"], fields["mix_weights"], num_classes)
        fields["targets"][~fields["valid"]] = 0
    kept: dict[str, Any] = {name: values[keep] for name, values in fields.items()}
    if parcel.views > 1:
        kept = {name: values.repeat_interleave(parcel.views, 0) for name, values in kept.items()}
    inputs = [layout.rows(stack.pixels[keep]) for stack in parcel.stacks]
    return Batch(
        parcel.inputs if not inputs else inputs[0] if len(inputs) == 1 else inputs, source=parcel.work.source, **kept
    )
