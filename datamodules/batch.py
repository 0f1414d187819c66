"""What every loader yields."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

NO_LABEL = -100
"""The label of padding and of unlabelled samples. PyTorch's losses ignore it."""
_OF_INPUTS = frozenset(
    """shape size dim ndim dtype device is_cuda is_nested is_floating_point flatten view reshape permute transpose
    squeeze unsqueeze unfold contiguous chunk split unbind float half bfloat16 mean sub div mul""".split()  # noqa: SIM905
)
"""What models ask of their input first."""
_of_targets = WeakIdKeyDictionary()
"""What a score needs of a batch besides its targets, for those who pass only these."""


class Original(NamedTuple):
    """A mask at its size in the file, as runs of equal values.

    Attributes:
        rows: For each of its rows, the input's row in which that lies, or -1 if it was cut off. `columns` likewise.
    """

    values: np.ndarray
    lengths: np.ndarray
    rows: np.ndarray
    columns: np.ndarray


class Unread(NamedTuple):
    """The samples of a step that could not be read, each with its label and original, or None where that is unknown."""

    indices: np.ndarray
    labels: list[Any]
    originals: list[Any]


def upload(tensor: Tensor, device: torch.device | str, non_blocking: bool = True) -> Tensor:
    """MPS reads the source of a non-blocking copy later, when a worker may have filled that buffer again."""
    return tensor.to(device, non_blocking=non_blocking and torch.device(device).type != "mps")


def _on_inputs(name: str) -> Callable[[Any, Any], Tensor]:
    return lambda batch, other: getattr(batch.inputs, name)(other)


@dataclass(repr=False, eq=False)
class Batch:
    """One step's data for one device. It unpacks as `x, y = batch`.

    `torch.optim.swa_utils.update_bn` takes it for that pair. PyTorch's operations on the whole batch act on its inputs.

    Attributes:
        inputs: `[B, C, H, W]` images or `[B, C, T, H, W]` clips. A list of them where an image has several views.
        targets: What the loss takes: the labels, `[B, classes]` probabilities under Mixup, `[B]` or `[B, K]` float32
            values, `[B, H, W]` masks, or in detection a list with a dict of tensors for each image.
        labels: The unmixed labels: `[B]` integers, or `[B, classes]` ones and zeros for multi-label data.
            Values are here unmixed, and masks and objects are repeated here.
        indices: Each row's position in `dm.paths(split)`; -1 for padding.
        valid: False for padding rows.
        source: The training source that a `ChainSampler` drew from.
        mix_weights: Under Mixup, the share of each row that is its own sample.
        masks: With `masking`, `[B, H / patch, W / patch]`, or for clips `[B, T / patch_frames, H / patch, W / patch]`;
            1 marks a hidden patch.
        cameras: For re-identification data, each image's camera.
        extras: The columns in `extras`, and a task's further fields, by name.
        times: With `windows`, `[B, 2]` float32: each row's start and end in seconds; NaN for padding.
        regions: With `tiles`, `[B, 4]` int64: each row's top, left, height and width in its file; 0 for padding.
        unread: In evaluation, the `indices` and `labels` of this step's files that could not be read, and so have no
            row. None if there are none.
        originals: In evaluation, each row's mask or objects as the file has them, which `dm.metric()` counts.
        padded: Whether any row is padding. Unlike `valid`, it is read without waiting for the device.
        soft: Whether `targets` are class probabilities.
    """

    inputs: Any
    targets: Any
    labels: Any
    indices: Tensor
    valid: Tensor
    source: str | None = None
    mix_weights: Tensor | None = None
    masks: Tensor | None = None
    cameras: Tensor | None = None
    extras: dict[str, Any] = field(default_factory=dict)
    times: Tensor | None = None
    unread: Unread | None = None
    originals: list[Any] | None = None
    padded: bool = False
    soft: bool = False
    regions: Tensor | None = None

    def __post_init__(self) -> None:
        if self.unread or self.originals or self.padded:
            rest = {name: vars(self)[name] for name in ("indices", "valid", "unread", "originals", "padded")}
            for each in (each for each in (self.targets, self.labels) if isinstance(each, Tensor)):
                _of_targets[each] = rest

    def __iter__(self) -> Iterator[Any]:
        return iter((self.inputs, self.targets))

    def __getitem__(self, index: int | slice | tuple[Any, ...]) -> Any:
        return self.inputs[index] if isinstance(index, tuple) else (self.inputs, self.targets)[index]

    def __len__(self) -> int:
        return 2

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(Batch, lambda batch: batch.inputs, (args, kwargs or {}))
        return function(*args, **kwargs)

    __add__, __sub__, __mul__, __truediv__ = map(_on_inputs, ("__add__", "__sub__", "__mul__", "__truediv__"))
    __radd__, __rsub__, __rmul__ = map(_on_inputs, ("__radd__", "__rsub__", "__rmul__"))

    if not TYPE_CHECKING:  # which should still catch a misspelt field

        def __getattr__(self, name: str) -> Any:
            if name not in _OF_INPUTS:
                raise AttributeError(f"A Batch has no {name!r}. Its tensors are `batch.inputs` and `batch.targets`.")
            return getattr(self.inputs, name)

    def to(self, device: torch.device | str, non_blocking: bool = False) -> "Batch":
        """A copy with every tensor on `device`."""
        return self._map(lambda tensor: upload(tensor, device, non_blocking))

    def pin_memory(self) -> "Batch":
        """A copy with every tensor in pinned memory."""
        return self._map(Tensor.pin_memory)

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        # `labels` is often `targets` itself, and should not be copied twice.
        return Batch(**tree_map_only(Tensor, functools.cache(function), vars(self)))

    def __repr__(self) -> str:
        shapes = tree_map_only(Tensor, lambda t: f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}", vars(self))
        shapes |= {"labels": None} if isinstance(self.labels, list) else {}  # they only repeat the targets
        shapes |= {"unread": self.unread and self.unread.indices.tolist()} | dict.fromkeys(
            ("originals", "padded", "soft")
        )
        fields = ", ".join(f"{name}={shape}" for name, shape in shapes.items() if shape not in (None, {}))
        return f"Batch({fields})".replace("'", "")


def batch_of(targets: Batch | Tensor) -> Batch:
    """The batch that these targets or labels came in, without its inputs. Any others are taken as they are."""
    if isinstance(targets, Batch):
        return targets
    rows = torch.arange(len(targets), device=targets.device)
    return Batch(None, targets, targets, **_of_targets.get(targets) or {"indices": rows, "valid": rows >= 0})


def padding_of(value: Any) -> Tensor | None:
    """`batch.valid`, if the value is the targets or labels of a batch that has padding."""
    rest = _of_targets.get(value) if _of_targets and isinstance(value, Tensor) else None
    return rest["valid"] if rest and rest["padded"] else None
