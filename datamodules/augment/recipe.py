"""The settings that fields work by."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from datamodules.augment.mixup import Mixup
from datamodules.augment.options import Augment
from datamodules.augment.user_steps import Hook, draws_from_torch_alone
from datamodules.decoding.pixels import Pixels


@dataclass(frozen=True)
class Recipe:
    """One split's settings, as they stood when a pass began.

    Attributes:
        needs_pixels: The user asked for augmentation, so an input that is already a float tensor is a mistake.
        followed: Some field follows the image's geometry, so the user's steps must leave that alone.
        regression: The targets are numbers, which a crop or a flip may change.
        counterpart: The transform of training, if this is evaluation and was given none, or the other way round.
    """

    augment: Augment
    training: bool
    classes: Sequence[str] = ()
    transform: Callable[[Any], Any] | None = None
    hooks: Sequence[Hook] = ()
    mixup: Mixup | None = None
    collate: Callable[[list[tuple[Any, Any]]], Any] | None = None
    pad_label: int | None = None
    normalize: bool = True
    channels_last: bool = False
    decode: str = "cpu"
    device: torch.device = torch.device("cpu")  # noqa: RUF009
    needs_pixels: bool = False
    followed: bool = False
    regression: bool = False
    counterpart: Callable[[Any], Any] | None = None
    pixels: Pixels = field(default_factory=Pixels)

    @functools.cached_property
    def draws_from_torch_alone(self) -> bool:
        return not self.hooks and draws_from_torch_alone(self.transform)

    @property
    def mosaic(self) -> bool:
        return self.training and self.augment.mosaic > 0

    @property
    def is_ours(self) -> bool:
        """No one else's code runs, so nothing depends on the global generators."""
        return self.transform is None and not self.hooks and self.augment.backend == "fast"
