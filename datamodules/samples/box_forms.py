"""What a box's four numbers can mean, and how well a meaning fits the images."""

import numpy as np

FORMS = {"xyxy": "two corners", "xywh": "a corner and a size", "cxcywh": "a centre and a size"}
WHOLES = {"shares": 1, "percent": 100}
"""The side of an image, in the units that are not pixels."""
MOST_OF_A_SIDE = 2
"""A box may reach beyond its image, but not by a whole side."""


def as_corners(numbers: np.ndarray, form: str) -> np.ndarray:
    first, second = numbers[:, :2], numbers[:, 2:]
    if form == "cxcywh":
        first = first - second / 2
    return numbers if form == "xyxy" else np.hstack([first, first + second])


def are_shares(numbers: np.ndarray) -> bool:
    return bool(0 < np.abs(numbers).max(initial=0) < MOST_OF_A_SIDE and (numbers % 1).any())


def scales(sizes: np.ndarray, unit: str) -> np.ndarray:
    """From x and y in this unit to pixels. `sizes` are heights and widths."""
    return sizes[:, ::-1] / WHOLES[unit] if unit in WHOLES else np.ones(sizes.shape)


def clipped(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return corners.clip(0, np.tile(sizes[:, ::-1], 2))


def areas(corners: np.ndarray) -> np.ndarray:
    return (corners[:, 2:] - corners[:, :2]).clip(0).prod(1)


def share_inside(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """0 for an empty box."""
    return areas(clipped(corners, sizes)) / areas(corners).clip(1e-300)


def fit(corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Which boxes lie in their image, but for a pixel of rounding."""
    return (areas(corners) > 0) & (np.abs(corners - clipped(corners, sizes)) <= 1).all(1)
