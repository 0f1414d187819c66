"""Each generated frame shows its own number in binary, so a test sees exactly which frames came back."""

import os
import shutil
import time
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from filming import B_FRAMES, clips, numbered, numbers, write

import datamodules as d
import kit
from datamodules.decoding.media import Box
from datamodules.decoding.video import Video

UNEVEN = np.cumsum([0] + [40, 40, 120, 20, 80, 40, 200] * 9)[:60].tolist()
ENCODINGS = {
    "b_frames.mp4": {"options": B_FRAMES},
    "open_gop.mp4": {"options": {"x264-params": B_FRAMES["x264-params"] + ":open-gop=1"}},
    "variable_rate.mp4": {"options": B_FRAMES, "stamps": UNEVEN},
    "variable_rate.mkv": {"options": B_FRAMES, "stamps": UNEVEN},
    "late_start.ts": {"options": B_FRAMES, "stamps": range(7000, 9400, 40)},
    "ten_bit.mp4": {"options": B_FRAMES, "pixels": "yuv420p10le"},
    "vp9.webm": {"codec": "libvpx-vp9", "options": {"g": "15", "deadline": "realtime"}},
    "plain.avi": {"codec": "mpeg4", "options": {"g": "12"}},
    "b_frames.avi": {"codec": "mpeg4", "options": {"g": "12", "bf": "2"}},
    "h264.avi": {"options": B_FRAMES},
    "b_frames.mpg": {"codec": "mpeg2video", "options": {"g": "12", "bf": "2"}},
    "hevc.mp4": {"codec": "libx265", "options": {"x265-params": "keyint=12:log-level=0", "preset": "ultrafast"}},
    "prores.mov": {"codec": "prores", "pixels": "yuv422p10le"},
    "animated.gif": {"codec": "gif", "pixels": "rgb8"},
    "camcorder.MTS": {"options": B_FRAMES},
    "blu_ray.m2ts": {"options": B_FRAMES},
    "tape.m2t": {"codec": "mpeg2video", "options": {"g": "12", "bf": "2"}},
    "broadcast.mxf": {"codec": "mpeg2video", "options": {"g": "12", "bf": "2"}},
    "h264.mxf": {"options": B_FRAMES},
    "vp8.ivf": {"codec": "libvpx", "options": {"g": "15", "deadline": "realtime"}},
    "vp9.ivf": {"codec": "libvpx-vp9", "options": {"g": "15", "deadline": "realtime"}, "stamps": UNEVEN},
    "disc.vob": {"codec": "mpeg2video", "options": {"g": "12", "bf": "2"}},
    "raw.m2v": {"codec": "mpeg2video", "options": {"g": "12", "bf": "2"}},
    "raw.h264": {"options": B_FRAMES},
    "raw.y4m": {"codec": "wrapped_avframe"},
    "real.rm": {"codec": "rv20", "options": {"g": "12"}},
    "windows.asf": {"codec": "wmv2", "options": {"g": "12"}},
    "flash.flv": {"options": B_FRAMES},
    "lossless.nut": {"codec": "ffv1"},
}


@pytest.mark.parametrize("name", ENCODINGS)
def test_exactly_the_frames_asked_for(tmp_path, name):
    path, rng = write(tmp_path / name, **ENCODINGS[name]), np.random.default_rng(0)
    for source in (str(path), path.read_bytes()):
        video = Video(source)
        assert video.count == 60
        for wanted in ([0], [59], [11, 12, 13], range(60), *(np.unique(rng.integers(60, size=5)) for _ in range(12))):
            assert numbers(list(video.frames(list(wanted), video.whole))) == list(wanted)
    assert clips(tmp_path, frame_stride=5) == [[22, 27, 32, 37]]


@pytest.mark.parametrize(
    ("count", "options", "expected"),
    [
        (100, {"frame_stride": 1, "eval_clips": 3}, [[0, 1, 2, 3], [48, 49, 50, 51], [96, 97, 98, 99]]),
        (100, {"frame_stride": 5}, [[42, 47, 52, 57]]),
        (100, {"fps": 5, "eval_clips": 2}, [[0, 5, 10, 15], [84, 89, 94, 99]]),
        (100, {"segments": True}, [[12, 37, 62, 87]]),
        (7, {"frame_stride": 3}, [[0, 3, 6, 2]]),
        (7, {"frame_stride": 4, "short_videos": "hold"}, [[0, 4, 6, 6]]),
        (7, {"short_videos": "stretch"}, [[0, 2, 4, 6]]),
        (1, {"fps": 3}, [[0, 0, 0, 0]]),
    ],
)
@pytest.mark.parametrize("cache", [None, "compact"])
def test_evaluation_clips(tmp_path, count, options, expected, cache):
    path = write(tmp_path / "a.mp4", count, options=B_FRAMES)
    assert clips(path, cache=cache, cache_dir="cache", cache_eval=True, **options) == expected


def test_fps_goes_by_timestamps(tmp_path):
    found = clips(write(tmp_path / "a.mkv", **ENCODINGS["variable_rate.mkv"]), fps=10, num_frames=12, eval_clips=2)[0]
    assert found == [max(n for n, stamp in enumerate(UNEVEN) if stamp <= 100 * step) for step in range(12)]


def test_training_clips_are_random_and_keep_their_own_frames(tmp_path):
    write(tmp_path / "data/a/0.mp4", 20, options=B_FRAMES)
    found = np.array(clips(tmp_path / "data", "train", train_clips=80, frame_stride=3, target="none"))
    assert (np.diff(found) == 3).all() and set(found[:, 0]) == set(range(11))
    found = np.array(clips(tmp_path / "data", "train", train_clips=80, segments=True, target="none"))
    assert (found // 5 == range(4)).all() and set(found.flat) == set(range(20))


def test_start_and_end_times(tmp_path):
    write(tmp_path / "a.mp4", 100, options=B_FRAMES)
    (tmp_path / "list.csv").write_text("path,label,start,end\na.mp4,x,1,2\na.mp4,y,3.2,\n")
    assert clips("list.csv", num_frames=2, frame_stride=1, eval_clips=2) == [[25, 26], [48, 49], [80, 81], [98, 99]]


def test_folders_of_frames(tmp_path):
    for number in range(12):
        kit.save(tmp_path / f"data/a/video/img_{number}.jpg", numbered(number))
    assert clips(tmp_path / "data", frame_stride=3) == [[1, 4, 7, 10]]
    (tmp_path / "list.txt").write_text("data/a/video 6 4 0\n")
    assert clips("list.txt", frame_stride=1, layout="rawframes_offset") == [[6, 7, 8, 9]]


@pytest.mark.parametrize("degrees", [90, 180, 270])
def test_rotation(tmp_path, degrees):
    video = Video(str(write(tmp_path / "a.mp4", 9, prepare=lambda stream: stream.set_display_rotation(degrees))))
    box = Box(8, 16, 40, 24)
    assert (
        np.abs(next(video.frames([5], box))[..., :3] - box.cut(np.rot90(numbered(5), degrees // 90)).astype(int)).mean()
        < 5
    )


def test_pixels_that_are_not_square(tmp_path):
    def widen(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(2)

    path = write(tmp_path / "a.mp4", 64, prepare=widen)
    # The centre of a picture twice as wide shows bits 2 to 5, each twice.
    assert clips(path, num_frames=1, eval_clips=2) == [[0], [255]] and Video(str(path)).size == (64, 128)


@pytest.mark.parametrize("name", ["b_frames.mp4", "variable_rate.mkv", "plain.avi"])
def test_a_truncated_video_is_named(tmp_path, name):
    path = write(tmp_path / name, **ENCODINGS[name])
    os.truncate(path, path.stat().st_size * 4 // 5)
    with pytest.raises(d.DataModulesError, match=f"{name}.*truncated"):
        clips(path, on_error="raise")


def test_short_videos_can_be_refused(tmp_path):
    with pytest.raises(d.DataModulesError, match="its 5 frames are too few"):
        clips(write(tmp_path / "a.mp4", 5), short_videos="refuse", on_error="raise")


def test_a_playlist_opens_no_other_file(tmp_path):
    write(tmp_path / "other.mp4")
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(d.DataModulesError, match="not a video"):
        clips("a.mp4", on_error="raise")


def test_a_stalling_file_is_given_up(tmp_path):
    def stall(clip):
        time.sleep(60 if clip.max() < 128 else 0)
        return clip

    write(tmp_path / "test/a/stalls.mp4", 1)
    shutil.copy(write(tmp_path / "test/a/b.mp4"), tmp_path / "test/a/c.mp4")
    os.mkfifo(tmp_path / "test/a/pipe.mp4")
    dm = d.VideoDataModule(tmp_path, image_size=64, num_frames=2, timeout=2, num_workers=1)
    dm.add_transform(stall, position="decoded")
    with pytest.warns(d.DataWarning):
        assert torch.cat([batch.indices for batch in dm.test_dataloader()]).tolist() == [0, 1]
    assert "still loading after 2 s" in dm.failures[str(tmp_path / "test/a/stalls.mp4")]


@pytest.mark.parametrize("folder", ["ucf101", "hmdb51", "kinetics-style", "oddities"])
def test_real_clips_agree_with_a_plain_decode(real, folder):
    rng = np.random.default_rng(0)
    for path in sorted(path for path in (real / "video" / folder).rglob("*") if path.is_file()):
        with av.open(str(path), **{"metadata_errors": "ignore"} if av.__version__ < "19" else {}) as container:
            frames = list(container.decode(container.streams.best("video"))) if container.streams.video else []
        if not frames:
            with pytest.raises(d.DataModulesError, match="no video stream"):
                Video(str(path))
            continue
        video = Video(str(path))
        assert video.count == len(frames), path
        for wanted in ([len(frames) - 1], np.unique(rng.integers(len(frames), size=5)).tolist()):
            for index, found in zip(wanted, video.frames(wanted, video.whole), strict=True):
                expected = np.rot90(frames[index].to_ndarray(format="rgb24"), round(frames[index].rotation / 90))
                assert np.array_equal(found[..., :3], expected) != ("hdr" in path.name), (path, index)


@pytest.mark.parametrize("name", ["a.mkv", "a.avi", "a.mp4"])
def test_tags_that_are_not_utf8_do_no_harm(name):
    with av.open(name, "w") as container:
        stream = container.add_stream("mpeg4", rate=10, width=32, height=32)
        container.metadata["title"] = stream.metadata["title"] = "MARKER"
        for number in range(4):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(kit.picture(number, 32, 32), "rgb24")))
        container.mux(stream.encode())
    data = Path(name).read_bytes()
    video = Video(data.replace(b"MARKER", b"caf\xe9 \xff"))
    assert b"MARKER" in data and len(list(video.frames(range(video.count), video.whole))) == 4
