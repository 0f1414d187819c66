"""The last stage, on the CPU: normalise, erase and mix. `device_finish` does the same on a device."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from datamodules import compiled
from datamodules.augment.float_kernels import fitted
from datamodules.augment.mixup import Mix, mix_rows
from datamodules.augment.views import Erasure

Clips = Sequence[Sequence[np.ndarray]] | np.ndarray
"""`[T, H, W, C]` pixels from 0 to 255, by sample and view."""
_CHUNK_VALUES = 2**17


@dataclass
class Finish:
    """What is left to do for a batch's clips.

    Attributes:
        erasures: By sample and view.
        mixes: One for each sample, or none.
        unnormalized: Erase and mix as ever, but give uint8 pixels, or `floats` from 0 to 1.
    """

    mean: Sequence[float]
    std: Sequence[float]
    erasures: dict[tuple[int, int], Sequence[Erasure]] = field(default_factory=dict)
    mixes: Sequence[Mix] = ()
    unnormalized: bool = False
    bgr: bool = False
    floats: bool = False

    @property
    def as_uint8(self) -> bool:
        return self.unnormalized and not self.floats

    def for_channels(self, count: int) -> "Finish":
        return replace(self, mean=fitted(self.mean, count), std=fitted(self.std, count))

    @property
    def needed(self) -> bool:
        return not self.as_uint8 or self.bgr or bool(self.erasures) or self.mixed

    @property
    def mixed(self) -> bool:
        return any(mix != Mix() for mix in self.mixes)

    @property
    def constants(self) -> np.ndarray:
        """Each channel's scale, then its shift."""
        mean, std = np.array([self.mean, self.std], np.float32)
        return np.stack([1 / (255 * std), -mean / std])

    def __call__(self, clips: Clips, out: Tensor) -> None:
        """`out` is `[samples, views, T, C, H, W]`."""
        constants = self.constants
        normalize = functools.partial(_normalize, constants[0].tolist(), constants[1].tolist(), self.bgr)
        scale, shift = torch.from_numpy(constants)[..., None, None]
        batch = out.numpy()  # an array is far quicker to slice than a tensor
        chunk = 2 * max(_CHUNK_VALUES // out[0].numel(), 1)  # it stays in the processor's cache from first to last
        for start in range(0, len(clips), chunk):
            sources, rows = clips[start : start + chunk], batch[start : start + chunk]
            values = np.empty_like(rows, np.float32) if self.as_uint8 else rows
            if isinstance(sources, np.ndarray) and sources.shape[1:3] == (1, 1):
                normalize(sources[:, 0, 0], values[:, 0, 0])
            else:
                for views, targets in zip(sources, values):
                    for clip, target in zip(views, targets):
                        normalize(clip, target)
            for sample in range(len(rows) if self.erasures else 0):
                for view in range(out.shape[1]):
                    for box, fill, _ in self.erasures.get((start + sample, view), ()):
                        box.region(values[sample, view])[:] = fill
            if self.mixes:
                _mix(values, self.mixes[start : start + chunk])
            if self.as_uint8:
                torch.from_numpy(rows).copy_(torch.from_numpy(values).sub_(shift).div_(scale).round_().clamp_(0, 255))
            elif self.unnormalized:
                torch.from_numpy(values).sub_(shift).div_(scale * 255).clamp_(0, 1)


def _mix(values: np.ndarray, mixes: Sequence[Mix]) -> None:
    """`mix_rows`, with quicker ways for a single pair."""
    if len(mixes) == 2 and (box := mixes[0].box) is not None and box == mixes[1].box:
        first, second = box.region(values)
        first[:], second[:] = second, first.copy("K")
    elif compiled.native is not None and len(mixes) == 2 and all(m.box is None and m.weight < 1 for m in mixes):
        compiled.native.blend(values[0].ravel("K"), values[1].ravel("K"), *(1 - mix.weight for mix in mixes))
    else:
        mix_rows(torch.from_numpy(values), mixes)


def _normalize(scale: list[float], shift: list[float], bgr: bool, frames: np.ndarray, out: np.ndarray) -> None:
    """From `[N, H, W, C]` into `[N, C, H, W]`."""
    frames, out = np.ascontiguousarray(frames[..., ::-1] if bgr else frames), out.transpose(0, 2, 3, 1)
    if frames.dtype != np.uint8:
        torch.addcmul(torch.tensor(shift), torch.from_numpy(frames), torch.tensor(scale), out=torch.from_numpy(out))
        return
    if compiled.native is not None:  # height and width lie together in every layout, so neither reshape copies
        compiled.native.normalize(frames.reshape(len(out), -1, 3), out.reshape(len(out), -1, 3), scale, shift)
        return
    values = torch.from_numpy(out).copy_(torch.from_numpy(frames))
    if values.stride(3) == 1:  # a whole row of constants keeps the inner loop long
        values, scale, shift = values.flatten(2), scale * out.shape[2], shift * out.shape[2]
    values.mul_(torch.from_numpy(np.array(scale, np.float32))).add_(torch.from_numpy(np.array(shift, np.float32)))
