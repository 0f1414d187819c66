"""The boxes that an MP4 or QuickTime file consists of (ISO/IEC 14496-12). A malformed one raises a ValueError."""

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator

from datamodules.decoding.blocks import Blocks
from datamodules.errors import MediaError

_FIRST_BOXES = b"ftyp moov mdat wide free skip".split()
_LARGEST_HEADER = 2**29
_MOST_BOXES = 256


def require(condition: object) -> None:
    if not condition:
        raise ValueError


def _spans(take: Callable[[int, int], bytes | memoryview], end: int) -> Iterator[tuple[bytes, int, int]]:
    """Each box's kind, and where its content starts and stops. The last may claim to stop past the `end`."""
    at = 0
    while at + 8 <= end:
        size, kind, large = struct.unpack(">I4sQ", bytes(take(at, at + 16)).ljust(16))
        start, at = (at + 16, at + large) if size == 1 else (at + 8, at + size if size else end)
        require(start <= at)
        yield kind, start, at


def find_movie(blocks: Blocks) -> memoryview:
    """The box that has the tables."""
    require(blocks.take(0, 8)[4:] in _FIRST_BOXES)
    spans = itertools.islice(_spans(blocks.take, blocks.size), _MOST_BOXES)
    start, stop = next(span for kind, *span in spans if kind == b"moov")
    require(stop <= min(start + _LARGEST_HEADER, blocks.size))
    return memoryview(blocks.take(start, stop, stop))


def children(box: memoryview) -> list[tuple[bytes, memoryview]]:
    spans = list(itertools.islice(_spans(lambda a, b: box[a:b], len(box)), _MOST_BOXES))
    require(len(spans) < _MOST_BOXES and all(stop <= len(box) for *_, stop in spans))
    return [(kind, box[start:stop]) for kind, start, stop in spans]


def inside(box: memoryview, *path: bytes) -> dict[bytes, memoryview]:
    return inside(dict(children(box))[path[0]], *path[1:]) if path else dict(children(box))


def fragment_samples(blocks: Blocks, track: int) -> int:
    """How many samples the fragments list. FFmpeg skips a fragment that it cannot read, or takes it for the end."""
    kinds, stop, count = [], 0, 0
    with contextlib.suppress(ValueError):  # then the boxes stop short of the end
        for kind, start, stop in _spans(blocks.take, blocks.size):
            kinds.append(kind)
            is_fragment = kind == b"moof" or blocks.take(start + 4, start + 8) == b"mfhd"
            if is_fragment and stop <= min(start + _LARGEST_HEADER, blocks.size):
                count += _listed(memoryview(blocks.take(start, stop)), track)
    # The index of the fragments comes after the last, so whatever follows it holds no frames.
    if b"moof" in kinds and b"mfra" not in kinds and (stop != blocks.size or kinds[-1] == b"moof"):
        raise MediaError(f"the video is truncated or damaged: its {blocks.size:,} bytes end inside a fragment")
    return count


def _listed(fragment: memoryview, track: int) -> int:
    try:
        parts = [children(box) for kind, box in children(fragment) if kind == b"traf"]
        ours = [part for part in parts if int.from_bytes(dict(part)[b"tfhd"][4:8]) == track]
        require(parts and all(b"trun" in dict(part) or dict(part).keys() <= {b"tfhd", b"tfdt"} for part in ours))
    except (ValueError, KeyError):
        raise MediaError("it is damaged: the table of one of its fragments cannot be read") from None
    return sum(int.from_bytes(box[4:8]) for part in ours for kind, box in part if kind == b"trun")
