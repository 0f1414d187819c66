"""Action recognition."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from datamodules.augment.clips import ClipSampling
from datamodules.augment.flips import Flips
from datamodules.augment.masking import Masking
from datamodules.augment.multiview import Views
from datamodules.augment.options import Augment
from datamodules.cache.files import cache_root
from datamodules.discovery.headerless import RAWFRAME_LAYOUTS
from datamodules.discovery.layouts.video import LAYOUTS
from datamodules.errors import SettingError
from datamodules.fields.base import Field
from datamodules.fields.clip import Clip
from datamodules.fields.labels import HiddenTubes
from datamodules.fields.timing import Times
from datamodules.samplers.plan import Shape
from datamodules.samples.request import Request
from datamodules.samples.schema import TIME_UNITS
from datamodules.samples.table import Samples, Splits
from datamodules.samples.windows import Windows, cut
from datamodules.settings import check_choice, check_count, check_number, check_type, describe, settings, snapshot
from datamodules.tasks.base import DataModule

MOST_FRAMES = 4096


@settings
class VideoDataModule(DataModule):
    """Labelled videos or folders of frames, as `[B, 3, T, H, W]` clips. Takes the shared settings too.

    Batch sizes count videos. Each of a video's clips and crops is a row, and `batch.indices` names its video.
    Without `group_by`, UCF101's groups and the parts of one file stay on one side of a split.

    Args:
        num_frames: Frames in a clip.
        frame_stride: Take every n-th frame. 4 unless `fps`, `segments` or `windows` is given.
        fps: Take frames at this rate instead, by their timestamps.
        segments: Take one frame from each of `num_frames` equal parts of the video instead. The default for windows.
        short_videos: For a video shorter than a clip: "loop" it, "hold" its last frame, "stretch" the clip evenly
            over it, or "refuse" it as a bad file.
        train_clips: Random clips from each video in training.
        eval_clips: Evenly spaced clips from each video in evaluation.
        eval_crops: 1 for the centre, or 3 for both ends and the centre of the longer side.
        axes: "CTHW", or "TCHW" for time second.
        no_flip: Classes that are never flipped, because they depend on direction. Nor are those with "left" or "right"
            in their name, unless `flip_labels` says what they become.
        flip_labels: A flip swaps these pairs of classes, given as a mapping. True pairs the names that differ only by
            "left" and "right".
        views: The views of each training clip: how many `augment` draws, a list with an `Augment` for each, or a
            preset's name. All show the same frames. With more than one, inputs are a list.
        masking: Adds VideoMAE's tube masks to every batch.
        slowfast_alpha: Makes the inputs SlowFast's `[slow, fast]`, where the slow pathway has this many times fewer
            frames.
        windows: Makes every window of every video a sample, with `batch.times`.
        frame_rate: For folders of frames, how many were extracted for each second. Anything in seconds needs it.
        time_unit: Of a table's starts and ends: "seconds", "milliseconds", "microseconds", "minutes" or "frames". By
            default what the columns' names say, and else seconds.

    Example:
        dm = VideoDataModule("clips/", num_frames=16, frame_stride=4, eval_clips=4, eval_crops=3)
    """

    num_frames: int = 16
    frame_stride: int | None = None
    fps: float | None = None
    segments: bool = False
    short_videos: str = "loop"
    train_clips: int = 1
    eval_clips: int = 1
    eval_crops: int = 1
    axes: str = "CTHW"
    no_flip: Sequence[str] = ()
    flip_labels: bool | Mapping[str, str] = False
    views: int | str | Sequence[Augment] = 1
    masking: Masking | None = None
    slowfast_alpha: int | None = None
    windows: Windows | None = None
    frame_rate: float | None = None
    time_unit: str | None = None

    def check_settings(self) -> None:
        self.image_size = Views(self.views, self.image_size).image_size_with(self.augment)
        if isinstance(given := vars(self)["windows"], Mapping):  # as a config gives them
            self.windows = Windows(**dict[str, Any](seconds=None) | dict(given))
        check_type("windows", self.windows, Windows)
        check_type("masking", self.masking, Masking)
        super().check_settings()
        for name in ("num_frames", "train_clips", "eval_clips"):
            check_count(name, getattr(self, name))
        check_number("num_frames", self.num_frames, 1, MOST_FRAMES)
        check_count("frame_stride", self.frame_stride, optional=True)
        check_number("fps", 1 if self.fps is None else self.fps, 1e-3, 500)
        check_number("frame_rate", 1 if self.frame_rate is None else self.frame_rate, 1e-3, 1e4)
        check_choice("time_unit", self.time_unit, (None, *TIME_UNITS))
        check_choice("short_videos", self.short_videos, ("loop", "hold", "stretch", "refuse"))
        check_choice("eval_crops", self.eval_crops, (1, 3))
        check_choice("axes", self.axes, ("CTHW", "TCHW"))
        if sum(map(bool, (self.frame_stride, self.fps, self.segments))) > 1:
            raise SettingError(
                f"frame_stride={self.frame_stride}, fps={self.fps} and segments={self.segments} each choose frames. "
                "Give one."
            )
        if self.windows and self.fps and (self.num_frames - 1) / self.fps >= self.windows.seconds:
            raise SettingError(
                f"num_frames={self.num_frames} at fps={self.fps} do not fit in a window of {self.windows.seconds} s. "
                "Leave `fps` unset to spread the frames over the window, or lengthen it."
            )
        check_count("slowfast_alpha", self.slowfast_alpha, optional=True)
        if self.slowfast_alpha and (self.num_frames % self.slowfast_alpha or self.views != 1):
            raise SettingError(
                f"slowfast_alpha={self.slowfast_alpha} must divide num_frames={self.num_frames}, and takes one view. "
                "Change one of them."
            )
        if self.decode == "device":
            raise SettingError("decode='device' is for JPEG images. Leave it unset for video.")

    def needs_labels(self) -> bool:
        return super().needs_labels() and self.masking is None and self.views == 1

    def make_request(self) -> Request:
        request, windows = super().make_request(), describe(self.windows) if self.windows else ""
        request = replace(request, video=True, layouts=LAYOUTS, list_layouts=RAWFRAME_LAYOUTS)
        return replace(request, windows=windows, time_unit=self.time_unit)

    def arrange_splits(self, splits: Splits) -> Splits:
        # Whole videos are held out before they are cut, so the choice does not depend on the windows.
        splits, windows = super().arrange_splits(splits), snapshot(self.windows)
        if windows is None:
            return splits

        def ungrouped(table: Samples) -> Samples:
            kept = [name for name in table.cells if name != self.group_by or name in self.extras]
            return replace(table, cells={name: table.cells[name] for name in kept})

        return {split: {name: cut(ungrouped(t), windows) for name, t in sets.items()} for split, sets in splits.items()}

    def make_shape(self, *, training: bool) -> Shape:
        clips = self.train_clips if training else self.eval_clips
        return replace(super().make_shape(training=training), frames=self.num_frames, clips=clips)

    def make_fields(self) -> dict[str, Field]:
        spread = self.segments or bool(self.windows and not self.frame_stride and not self.fps)
        evaluated = self.num_frames, self.eval_clips
        sampling = ClipSampling(self.frame_stride or 4, self.fps, spread, self.short_videos, evaluated)
        root, views = cache_root(self.cache_dir), Views(self.views, self.image_size)
        clip = Clip(
            sampling,
            views,
            Flips.of(self.no_flip, self.flip_labels),
            crops=self.eval_crops,
            root=root,
            alpha=self.slowfast_alpha,
            time_second=self.axes == "TCHW",
        )
        hidden = {"masks": HiddenTubes(snapshot(self.masking))} if self.masking else {}
        times = Times(snapshot(self.windows), self.frame_rate, root)
        return super().make_fields() | {"inputs": clip, "times": times} | hidden
