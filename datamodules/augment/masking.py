"""Masks for masked modelling of images (SimMIM; Xie et al., 2022) and clips (VideoMAE; Tong et al., 2022)."""

import math
import random

import numpy as np

from datamodules.errors import SettingError
from datamodules.settings import Size, check_count, check_number, settings


@settings
class Masking:
    """Adds `batch.masks`, with 1 for each of the model's patches that is to be hidden. Pixels are not changed.

    Args:
        ratio: The share of cells that is hidden, rounded up as in SimMIM, or for a clip down as in VideoMAE.
        cell_size: The side of a hidden cell, in pixels. It must divide the image's sides.
        patch_size: The side of the model's patches. It must divide `cell_size`.
        patch_frames: For video, the frames in one of the model's patches. The same cells are hidden throughout a clip.
    """

    ratio: float = 0.6
    cell_size: int = 32
    patch_size: int = 4
    patch_frames: int = 2

    def __post_init__(self) -> None:
        check_number("ratio", self.ratio, 0, 1)
        check_count("cell_size", self.cell_size)
        check_count("patch_size", self.patch_size)
        check_count("patch_frames", self.patch_frames)
        if self.cell_size % self.patch_size:
            raise SettingError(f"patch_size={self.patch_size} does not divide cell_size={self.cell_size}. Change one.")

    def draw(self, size: Size, seed: int, frames: int | None = None) -> np.ndarray:
        if frames is not None and frames % self.patch_frames:
            raise SettingError(
                f"patch_frames={self.patch_frames} does not divide a clip's {frames} frames. Change one."
            )
        if size[0] % self.cell_size or size[1] % self.cell_size:
            raise SettingError(f"cell_size={self.cell_size} does not divide the image size {size}. Change one.")
        grid = np.zeros((size[0] // self.cell_size, size[1] // self.cell_size), np.int64)
        hidden = (math.ceil if frames is None else math.floor)(round(grid.size * self.ratio, 6))
        grid.flat[random.Random(seed).sample(range(grid.size), hidden)] = 1
        patches = self.cell_size // self.patch_size
        grid = grid.repeat(patches, 0).repeat(patches, 1)
        return grid if frames is None else grid[None].repeat(frames // self.patch_frames, 0)
