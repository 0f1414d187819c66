"""Any video frame's colours as 8-bit RGB. Matrices and curves have the numbers that ITU-T H.273 gives them."""

import functools
from collections.abc import Callable
from typing import Any

import cv2
import numpy as np
from av.video.reformatter import Interpolation, VideoReformatter

from datamodules.errors import MediaError
from datamodules.settings import Size

WHITE_NITS = 203
"""ITU-R BT.2408's white of paper and graphics in HDR."""
PEAK_NITS = 1000
_PQ, _HLG = 16, 18
_FULL_RANGE = 2
_YCGCO, _CONSTANT, _DERIVED, _DERIVED_CONSTANT, _ICTCP, _YCGCO_EVEN, _YCGCO_ODD = 8, 10, 12, 13, 14, 16, 17
_KNOWN_TO_FFMPEG = (0, 1, 2, 4, 5, 6, 7, 9)
_RESERVED = 3
_MATRIX_OF_PRIMARIES = {1: "ITU709", 4: "FCC", 6: "SMPTE240M", 7: "SMPTE240M", 9: "BT2020"}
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
_EXACT = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


class Colours:
    def __init__(self) -> None:
        self._reformat = functools.partial(VideoReformatter().reformat, threads=1)

    def rgb(self, frame: Any, size: Size, part: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """The `part` of a frame at this size. It is cut before any work that FFmpeg cannot do."""
        matrix, curve = frame.colorspace, frame.color_trc
        named = _MATRIX_OF_PRIMARIES.get(frame.color_primaries) if matrix == _DERIVED else None
        named = "DEFAULT" if matrix == _RESERVED or (frame.format.is_rgb and matrix not in _KNOWN_TO_FFMPEG) else named
        if named or matrix in _KNOWN_TO_FFMPEG:
            kind = "rgb48le" if curve in _TO_ICTCP else "rgba"
            exact = {"interpolation": _EXACT} if curve in _TO_ICTCP else {}
            pixels = self._reformat(frame, *size[::-1], kind, src_colorspace=named, **exact).to_ndarray()
            if curve not in _TO_ICTCP:
                return part(pixels)
            return _tone_mapped(_light(curve)[part(pixels)], curve, frame.color_primaries)
        planes = self._reformat(frame, *size[::-1], "yuv444p16le", src_colorspace="DEFAULT", dst_colorspace="DEFAULT")
        rows = (np.frombuffer(plane, "<u2").reshape(-1, plane.line_size // 2) for plane in planes.planes)
        codes = part(np.dstack([plane[: size[0], : size[1]] for plane in rows]))
        signal = _signal(codes.astype(np.float32), frame).clip(0, 1)
        if curve not in _TO_ICTCP:
            return (signal * 255 + 0.5).astype(np.uint8)
        light = _light(curve)[(signal * _TOP + 0.5).astype(np.uint16)]
        light = cv2.transform(light, np.linalg.inv(_TO_LMS)).clip(0) if matrix == _ICTCP else light
        return _tone_mapped(light, curve, frame.color_primaries)


def _signal(codes: np.ndarray, frame: Any) -> np.ndarray:
    """R'G'B' from 0 to 1, or L'M'S' for ICtCp, for the matrices that FFmpeg refuses."""
    matrix, bits, full = frame.colorspace, frame.format.components[0].bits, frame.color_range == _FULL_RANGE
    codes = codes / 2 ** (16 - bits) - np.array([0, 1, 1], np.float32) * 2 ** (bits - 1)
    if matrix in (_YCGCO, _YCGCO_EVEN, _YCGCO_ODD):
        # The reversible kinds have doubled chroma, and RGB with two bits or one bit fewer than they store.
        bits, half = (bits, 1) if matrix == _YCGCO else (bits - 2 + (matrix == _YCGCO_ODD), 0.5)
        rgb = cv2.transform(codes, np.array([[1, -half, half], [1, half, 0], [1, -half, -half]], np.float32))
        return rgb / (2**bits - 1) if full else (rgb / 2 ** (bits - 8) - 16) / 219
    if full:
        codes /= 2**bits - 1
    else:
        codes = (codes / 2 ** (bits - 8) - np.array([16, 0, 0], np.float32)) / np.array([219, 224, 224], np.float32)
    if matrix == _ICTCP and frame.color_trc in _TO_ICTCP:
        return cv2.transform(codes, np.linalg.inv(_TO_ICTCP[frame.color_trc]))
    constant = matrix == _CONSTANT or (matrix == _DERIVED_CONSTANT and frame.color_primaries == 9)
    if not constant or frame.color_trc in _TO_ICTCP:
        raise MediaError(
            f"its colour matrix ({matrix} in H.273, with the primaries {frame.color_primaries} and the transfer "
            f"{frame.color_trc}) is not supported; convert it to BT.709"
        )
    luma, cb, cr = np.moveaxis(codes, 2, 0)  # BT.2020's constant luminance, in which green follows from linear light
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


@functools.cache
def _codes() -> np.ndarray:
    """For a display with BT.1886's gamma, by the square root of the light, which keeps the darkest steps apart."""
    return (255 * np.linspace(0, 1, _TOP + 1) ** (2 / 2.4) + 0.5).astype(np.uint8)


def _tone_mapped(light: np.ndarray, curve: int, primaries: int) -> np.ndarray:
    out = np.empty(light.shape, np.uint8)
    rows = max(2**15 // light.shape[1], 1)  # so that the steps stay in the CPU's cache
    for top in range(0, len(light), rows):
        band = np.ascontiguousarray(light[top : top + rows])
        brightest = np.maximum(np.maximum(band[..., 0], band[..., 1]), band[..., 2])
        gain = cv2.transform(band, _LUMINANCE[None]) ** np.float32(0.2) if curve == _HLG else np.float32(1)
        # One gain for the three channels keeps the hue. What lies past the peak is brought down to it.
        brightest *= gain
        gain = gain * _gains()[(np.minimum(brightest, 1) * _TOP + 0.5).astype(np.uint16)] / np.maximum(brightest, 1)
        band = cv2.multiply(band, cv2.merge([gain] * 3))
        band = band if primaries == 1 else cv2.transform(band, _TO_BT709.get(primaries, _TO_BT709[9]))
        out[top : top + rows] = _codes().take((np.sqrt(band.clip(0, 1)) * _TOP).astype(np.uint16))
    return out
