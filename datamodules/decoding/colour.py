"""Any video frame's colours as 8-bit RGB. Matrices and curves have the numbers that ITU-T H.273 gives them."""

import functools
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from av.video.reformatter import VideoReformatter

from datamodules.errors import MediaError
from datamodules.settings import Size

WHITE_NITS = 203
"""ITU-R BT.2408's white of paper and graphics in HDR."""
PEAK_NITS = 1000
_PQ, _HLG = 16, 18
_FULL_RANGE = 2
_CONSTANT, _DERIVED, _DERIVED_CONSTANT, _ICTCP = 10, 12, 13, 14
_KNOWN_TO_FFMPEG = (0, 1, 2, 4, 5, 6, 7, 9)
_YCGCO = {8: 0, 16: 2, 17: 1}
"""The reversible kinds have doubled chroma, and RGB with this many bits fewer than they store."""
_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087)} | dict.fromkeys((3, 5, 6), (0.299, 0.114))
_WEIGHTS |= dict.fromkeys((2, 9), (0.2627, 0.0593)) | {-12: (0.2290, 0.0793)}
"""Of red and blue in luma. HDR that names no matrix has BT.2020's, and -12 stands for Display P3's."""
_MATRICES_OF_PRIMARIES = {(_DERIVED, p): m for p, m in [(1, 1), (4, 4), (6, 7), (7, 7), (9, 9), (12, -12)]}
_MATRICES_OF_PRIMARIES[_DERIVED_CONSTANT, 9] = _CONSTANT
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_BT709 = {
    9: np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32),
    12: np.array([[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0983]], np.float32),
}
"""From the primaries of BT.2020 and of Display P3."""
_TO_LMS = np.array([[1688, 2146, 262], [683, 2951, 462], [99, 309, 3688]]) / 4096
_TO_ICTCP = {
    _PQ: np.array([[2048, 2048, 0], [6610, -13613, 7003], [17933, -17390, -543]]) / 4096,
    _HLG: np.array([[2048, 2048, 0], [3625, -7465, 3840], [9500, -9212, -288]]) / 4096,
}
_M1, _M2, _C1, _C2, _C3 = 2610 / 16384, 2523 / 32, 3424 / 4096, 2413 / 128, 2392 / 128
_A, _B, _C = 0.17883277, 0.28466892, 0.55991073
_TOP = 65535
_GAMMA = 2.4
_BAND_PIXELS = 2**15
"""So few that the steps of tone mapping stay in the CPU's cache."""


class Colours:
    def __init__(self) -> None:
        self._reformat: Callable[..., Any] = functools.partial(VideoReformatter().reformat, threads=1)

    def rgb(self, frame: Any, size: Size, part: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The `part` of a frame at this size. It is cut before any work that FFmpeg cannot do."""
        matrix, curve = frame.colorspace, frame.color_trc
        if curve not in _TO_ICTCP and matrix in _KNOWN_TO_FFMPEG:
            return part(self._reformat(frame, *size[::-1], "rgba").to_ndarray())
        if frame.format.is_rgb:
            signal = part(self._reformat(frame, *size[::-1], "rgb48le", src_colorspace=1).to_ndarray())
        else:  # FFmpeg's own 16-bit RGB is a little dark, which HDR's steep curves would magnify
            planes = self._reformat(frame, *size[::-1], "yuv444p16le", src_colorspace=1, dst_colorspace=1).planes
            rows = (np.frombuffer(plane, "<u2").reshape(-1, plane.line_size // 2) for plane in planes)
            signal = _signal(cv2.merge([part(plane[: size[0], : size[1]]) for plane in rows]), frame)
        if curve not in _TO_ICTCP:
            return cv2.convertScaleAbs(signal, alpha=255 / _TOP)
        out = np.empty(signal.shape, np.uint8)
        for top in range(0, len(out), step := max(_BAND_PIXELS // len(out[0]), 1)):
            light = _light(curve).take(signal[top : top + step], mode="clip")
            light = cv2.transform(light, np.linalg.inv(_TO_LMS)).clip(0) if matrix == _ICTCP else light
            out[top : top + step] = _tone_mapped(light, curve, frame.color_primaries)
        return out


def _signal(codes: np.ndarray, frame: Any) -> np.ndarray:
    """From three 16-bit planes to 16-bit R'G'B', or L'M'S' for ICtCp."""
    matrix, primaries, bits = frame.colorspace, frame.color_primaries, frame.format.components[0].bits
    if matrix in (_DERIVED, _DERIVED_CONSTANT):
        matrix = _MATRICES_OF_PRIMARIES.get((matrix, primaries), matrix)
    full, zero = frame.color_range == _FULL_RANGE, np.array([4096, 32768, 32768])
    zero[0] *= not full
    spans = np.full(3, 65536 - 2 ** (16 - bits)) if full else 256 * np.array([219, 224, 224])
    if matrix in _YCGCO:
        fewer = _YCGCO[matrix]
        half, zero[0] = 0.5 if fewer else 1, zero[0] >> fewer
        spans = np.full(3, 2 ** (16 - fewer) - 2 ** (16 - bits) if full else spans[0] >> fewer)
        to_rgb = np.array([[1, -half, half], [1, half, 0], [1, -half, -half]])
    elif matrix in _WEIGHTS:
        red, blue = _WEIGHTS[matrix]
        luma = np.array([red, 1 - red - blue, blue])
        to_rgb = np.linalg.inv([luma, ([0, 0, 1] - luma) / (2 - 2 * blue), ([1, 0, 0] - luma) / (2 - 2 * red)])
    elif matrix == _ICTCP and frame.color_trc in _TO_ICTCP:
        to_rgb = np.linalg.inv(_TO_ICTCP[frame.color_trc])
    elif matrix == _CONSTANT and frame.color_trc not in _TO_ICTCP:
        rgb = _from_constant_luminance(*np.moveaxis(((codes - zero) / spans).astype(np.float32), 2, 0))
        return (rgb.clip(0, 1) * _TOP + 0.5).astype(np.uint16)
    else:
        raise MediaError(
            f"its colour matrix ({frame.colorspace} in H.273, with the primaries {primaries} and the transfer "
            f"{frame.color_trc}) is not supported; convert it to BT.709"
        )
    to_rgb = to_rgb * _TOP / spans
    return cv2.transform(codes, np.column_stack([to_rgb, -to_rgb @ zero]))


def _from_constant_luminance(luma: np.ndarray, cb: np.ndarray, cr: np.ndarray) -> np.ndarray:
    """BT.2020's, in which green follows from linear light."""
    blue, red = luma + cb * np.where(cb <= 0, 1.9404, 1.5816), luma + cr * np.where(cr <= 0, 1.7184, 0.9936)
    y, b, r = (np.where(v < 0.081, v / 4.5, ((v.clip(0) + 0.099) / 1.099) ** (1 / 0.45)) for v in (luma, blue, red))
    g = ((y - _LUMINANCE[0] * r - _LUMINANCE[2] * b) / _LUMINANCE[1]).clip(0)
    return np.dstack([red, np.where(g < 0.018, 4.5 * g, 1.099 * g**0.45 - 0.099), blue])


def _from_pq(signal: Any) -> Any:
    power = signal ** (1 / _M2)
    return 10_000 * (np.maximum(power - _C1, 0) / (_C2 - _C3 * power)) ** (1 / _M1)


def _to_pq(nits: Any) -> Any:
    power = (nits / 10_000) ** _M1
    return ((_C1 + _C2 * power) / (1 + _C3 * power)) ** _M2


@functools.cache
def _light(curve: int) -> np.ndarray:
    """For each 16-bit signal, by ITU-R BT.2100: PQ's share of the peak, or HLG's light in the scene."""
    signal = np.linspace(0, 1, _TOP + 1)
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - _C) / _A) + _B) / 12)
    return (_from_pq(signal) / PEAK_NITS if curve == _PQ else scene).astype(np.float32)


@functools.cache
def _gains() -> np.ndarray:
    """For each share of the peak, what brings it to its share of white. It is ITU-R BT.2390's roll-off."""
    light, peak = np.linspace(0, 1, _TOP + 1).clip(1 / _TOP), _to_pq(PEAK_NITS)
    signal, white = _to_pq(light * PEAK_NITS) / peak, _to_pq(WHITE_NITS) / peak
    knee = 1.5 * white - 0.5
    t = (signal - knee) / (1 - knee)
    rolled = (2 * t**3 - 3 * t**2 + 1) * knee + (t**3 - 2 * t**2 + t) * (1 - knee) + (3 * t**2 - 2 * t**3) * white
    return (_from_pq(np.where(t < 0, signal, rolled) * peak) / WHITE_NITS / light).astype(np.float32)


def _tone_mapped(light: np.ndarray, curve: int, primaries: int) -> np.ndarray:
    """One gain for the three channels keeps the hue. What lies past the peak is brought down to it."""
    gain = cv2.transform(light, _LUMINANCE[None]) ** np.float32(0.2) if curve == _HLG else np.float32(1)
    brightest = gain * functools.reduce(np.maximum, np.moveaxis(light, 2, 0))
    gain = gain * _gains().take((np.minimum(brightest, 1) * _TOP + 0.5).astype(np.uint16)) / np.maximum(brightest, 1)
    light = light * cv2.merge([gain] * 3)
    light = light if primaries == 1 else cv2.transform(light, _TO_BT709.get(primaries, _TO_BT709[9]))
    logarithm: Any = cv2.log(np.maximum(light, 1e-9))  # OpenCV's is faster than a power
    return cv2.convertScaleAbs(cv2.exp(logarithm / _GAMMA), alpha=255)
