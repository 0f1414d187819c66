"""Which frames a video really has. Headers mislead, so its packets are counted, without decoding them."""

import math
from array import array
from dataclasses import dataclass
from typing import Any

import av
import numpy as np

from datamodules.errors import MediaError

MAX_FRAMES = 10_000_000
_PLACEHOLDER_BYTES = 8


@dataclass(frozen=True)
class Timeline:
    """
    Attributes:
        stamps: The frames' timestamps, in display order.
        keys: The keyframes' timestamps, and `seeks` those by which they are sought.
        counted: Timestamps do not identify frames, so frames are counted from the start instead. That is the
            case in raw streams, and in AVI files with B-frames.
    """

    stamps: np.ndarray
    keys: np.ndarray
    seeks: np.ndarray
    counted: bool
    seconds: np.ndarray


def scan(container: Any, stream: Any) -> Timeline:
    stamps, keys, seeks = array("q"), array("q"), array("q")
    avi = container.format.name == "avi"
    counted = avi and bool(stream.codec_context.has_b_frames)
    packets, end = 0, 0
    for packet in container.demux(stream):
        size = packet.size
        if not size:
            continue
        packets += 1
        if packet.is_corrupt or packets > MAX_FRAMES:
            raise MediaError("the video is truncated" if packet.is_corrupt else f"it has over {MAX_FRAMES:,} frames")
        stamp = packet.dts if avi else packet.pts
        if stamp is None or (avi and (size <= _PLACEHOLDER_BYTES or packet.pts != stamp)):
            counted = True
        if stamp is None:
            stamp = end
        end = max(end, stamp + (packet.duration or 1))
        if packet.is_keyframe:
            keys.append(stamp)
            seeks.append(stamp if packet.dts is None else packet.dts)
        if keys and not packet.is_discard and not (avi and size == 1):
            stamps.append(stamp)
    if not stamps:
        raise MediaError("it has no frames")
    shown = np.sort(stamps)
    shown = shown[shown >= keys[0]]  # earlier ones depend on frames that were cut off
    _check_complete(container, stream, packets, float((end - min(shown[0], 0)) * stream.time_base))
    counted = counted or bool((np.diff(shown) == 0).any())
    return Timeline(shown, np.array(keys), np.array(seeks), counted, (shown - shown[0]) * float(stream.time_base))


def _check_complete(container: Any, stream: Any, packets: int, seconds: float) -> None:
    if stream.frames and packets >= stream.frames - 1:
        return
    if container.format.name == "avi":
        claimed = float(stream.frames * stream.time_base)
    elif stream.duration:
        claimed = float(stream.duration * stream.time_base)
    elif "DURATION" in stream.metadata:  # Matroska
        claimed = sum(float(part) * 60**n for n, part in enumerate(reversed(stream.metadata["DURATION"].split(":"))))
    else:
        claimed = (container.duration or 0) / av.time_base if len(container.streams) == 1 else -math.inf
    if seconds < claimed - max(0.2, 3 * seconds / packets):
        raise MediaError(f"the video is truncated: it ends at {seconds:.1f} s of {claimed:.1f} s")
