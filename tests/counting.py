"""Videos and folders whose frames show their own number, so a test sees exactly which ones came back."""

from fractions import Fraction
from pathlib import Path

import av
import numpy as np

import datamodules as d
import kit

_BITS, _SIDE = 8, 32
STEADY = list(range(0, 5000, 40))
UNEVEN = np.cumsum([0] + [40, 40, 120, 20, 80, 40, 700, 30] * 6).tolist()
"""Milliseconds. Its pauses are longer than some windows."""


def frame(number):
    bits = (number >> np.arange(_BITS) & 1).astype(np.uint8) * 175 + 40
    return np.broadcast_to(bits.repeat(_SIDE // _BITS)[None, :, None], (_SIDE, _SIDE, 3)).copy()


def numbers(clips):
    """Of `[B, 3, T, H, W]` clips."""
    return ((np.asarray(clips)[:, 1, :, _SIDE // 2, 2 :: _SIDE // _BITS] > 128) @ (1 << np.arange(_BITS))).tolist()


def video(path, stamps=STEADY):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    options = {"x264-params": "keyint=12:bframes=3:b-adapt=0:scenecut=0", "threads": "1"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, options, width=_SIDE, height=_SIDE)
        stream.codec_context.time_base = Fraction(1, 1000)
        for number, stamp in enumerate(stamps):
            picture = av.VideoFrame.from_ndarray(frame(number), "rgb24")
            picture.pts, picture.time_base = stamp, Fraction(1, 1000)
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    return path


def folder(path, count, name="img_{}.png"):
    for number in range(count):
        kit.save(Path(path, name.format(number + 1)), frame(number))
    return path


def module(data, **options):
    """It leaves the pixels as they are."""
    settings = {"image_size": _SIDE, "normalize": False, "num_workers": 0, "batch_size": 3, "num_frames": 4}
    return d.VideoDataModule(data, **settings | {"augment": d.Augment(crop="center", crop_pct=1, hflip=0)} | options)


def shown(loader):
    """The different frames of each clip."""
    return [sorted(set(clip)) for batch in loader for clip in numbers(batch.inputs[batch.valid])]
