"""Which frames make a clip."""

import random
from dataclasses import dataclass

import numpy as np

from datamodules.decoding.media import Media
from datamodules.errors import MediaError, SettingError


@dataclass(frozen=True)
class ClipSampling:
    stride: int
    fps: float | None
    segments: bool
    short: str
    evaluated: tuple[int, int]
    """The frames and clips that evaluation takes."""

    def draw(
        self, media: Media, frames: int, clips: int, rng: random.Random | None, seconds: float = 0
    ) -> list[list[int]]:
        """`clips` lists of frame numbers: random with `rng`, else evenly spaced.

        `seconds` is how long the media is known to last. Its last frame may begin well before that.
        """
        if self.segments:
            return [self._from_segments(media.count, frames, (clip + 0.5) / clips, rng) for clip in range(clips)]
        if self.fps is None:
            axis, step, length = np.arange(media.count), float(self.stride), float(media.count)
        elif media.times is None:
            raise SettingError(f"fps={self.fps} needs timestamps, which extracted frames lack. Set `frame_rate`.")
        else:
            axis, step = media.times, 1 / self.fps
            length = axis[-1] * media.count / (media.count - 1) if media.count > 1 else step
        offsets = np.arange(frames) * step
        last_start = int(np.searchsorted(axis, axis[-1] - offsets[-1] + 1e-6, "right")) - 1
        if last_start < 0 and not (self.fps and offsets[-1] < seconds):
            self._refuse_short(media.count)
            offsets = offsets % length if self.short == "loop" else offsets
            if self.short == "stretch":
                offsets = np.linspace(0, axis[-1], frames)
        last_start = max(last_start, 0)
        if rng:
            starts = [rng.randint(0, last_start) for _ in range(clips)]
        else:
            starts = [last_start // 2] if clips == 1 else [last_start * clip // (clips - 1) for clip in range(clips)]
        # The frame on screen at each moment; the margin allows for timestamps rounded to milliseconds.
        return [(np.searchsorted(axis, axis[start] + offsets + 1e-3, "right") - 1).tolist() for start in starts]

    def _from_segments(self, count: int, frames: int, phase: float, rng: random.Random | None) -> list[int]:
        if count < frames:
            self._refuse_short(count)
        return [int((segment + (rng.random() if rng else phase)) * count / frames) for segment in range(frames)]

    def _refuse_short(self, count: int) -> None:
        if self.short == "refuse":
            raise MediaError(f"its {count} frames are too few for a clip, and short_videos='refuse'")
