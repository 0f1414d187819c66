"""A model's inputs as pixels that can be drawn."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.errors import SettingError
from datamodules.loading.pipeline import Pipeline

MOST_FRAMES, _MOST_MEASURED = 8, 64


def visible(pipeline: Pipeline, sample: Tensor, among: Any = None) -> np.ndarray:
    """One input as `[H, W, 3]` uint8, with up to eight of a clip's frames side by side.

    Bands are stretched to the values that they have `among` a batch, so that its images can be compared.
    """
    layout, finish = pipeline.image.stacker.axes, pipeline.image.stacker.normalizing
    if not isinstance(sample, Tensor) or sample.ndim != 3 + layout.video:
        raise SettingError(
            f"The inputs are {type(sample).__name__}{list(np.shape(sample))}. Only images and clips can be drawn."
        )
    frames = sample.detach().cpu()
    frames = frames[None] if not layout.video else frames if layout.time_second else frames.transpose(0, 1)
    frames = frames[torch.linspace(0, len(frames) - 1, min(len(frames), MOST_FRAMES)).round().long()]
    pixels = torch.cat(list(frames), dim=2).permute(1, 2, 0)
    if (bands := shown_bands(pixels.shape[2])) is not None:
        values = (
            among[:_MOST_MEASURED].movedim(1, -1).cpu() if isinstance(among, Tensor) and not layout.video else pixels
        )
        low, high = torch.from_numpy(np.percentile(values[..., bands].flatten(0, -2).float(), [1, 99], axis=0))
        pixels = (pixels[..., bands] - low) * 255 / (high - low + 1e-6)
    elif pixels.is_floating_point() and pipeline.recipe.transform is not None:
        pixels = (pixels - pixels.min()) * 255 / (pixels.max() - pixels.min() + 1e-6)  # its normalisation is unknown
    elif pixels.is_floating_point():
        finish = finish.for_channels(pixels.shape[2])
        pixels = (
            pixels if finish.unnormalized else pixels * torch.tensor(finish.std) + torch.tensor(finish.mean)
        ) * 255
    pixels = pixels.float().round().clamp(0, 255).byte().expand(-1, -1, 3)
    return (pixels.flip(2) if finish.bgr else pixels).contiguous().numpy()


def shown_bands(count: int) -> list[int] | None:
    """Those that are drawn as red, green and blue, for pixels that are neither grey nor RGB."""
    return None if count in (1, 3) else [0, 1, 2] if count == 4 else [count - 1, (count - 1) // 2, 0]
