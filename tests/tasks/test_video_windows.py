import os
import shutil
import warnings
from pathlib import Path

import counting
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import datamodules as d
import kit
from datamodules import Windows
from datamodules.decoding.decoder import Decoder
from datamodules.samples.table import from_names
from datamodules.samples.windows import bounds, cut
from datamodules.storage.stores import LocalFiles

ROWS = "path,label,start,end\na.mp4,sit,0,2.2\na.mp4,run,3,3.3\n"


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """Five seconds at 25 frames each."""
    return counting.video(tmp_path_factory.mktemp("film") / "a.mp4")


def table(film, text, names=("a.mp4",)):
    for name in names:
        Path(name).parent.mkdir(exist_ok=True)
        shutil.copy(film, name)
    Path("list.csv").write_text(text)
    return "list.csv"


def times(loader):
    return torch.cat([batch.times[batch.valid] for batch in loader]).double().round(decimals=4).tolist()


def labels(dm, split="train"):
    return [label for _, label in kit.listed(dm, split)]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"seconds": 2}, [[0, 2], [2, 4], [3, 5]]),
        ({"seconds": 2, "last": "keep"}, [[0, 2], [2, 4], [4, 5]]),
        ({"seconds": 2, "last": "drop"}, [[0, 2], [2, 4]]),
        ({"seconds": 2, "hop": 1.5}, [[0, 2], [1.5, 3.5], [3, 5]]),
        ({"seconds": 1, "hop": 3}, [[0, 1], [3, 4]]),
        ({"seconds": 9, "last": "drop"}, [[0, 5]]),
    ],
)
def test_the_last_window(film, options, expected):
    assert times(counting.module(film, windows=Windows(**options)).predict_dataloader()) == expected


@pytest.mark.parametrize("cache", [None, "raw"])
@pytest.mark.parametrize("name", ["steady.mp4", "uneven.mp4", "uneven.mkv", "folder"])
def test_a_window_holds_exactly_its_frames(name, cache):
    stamps = np.array(counting.UNEVEN if "uneven" in name else counting.STEADY[:70])
    counting.folder("data/folder", 70) if name == "folder" else counting.video(f"data/{name}", stamps.tolist())
    windows = Windows(seconds=0.5, hop=0.3, last="keep")
    dm = counting.module("data", windows=windows, num_frames=16, frame_rate=25, cache=cache, cache_dir="cache")
    found, spans = counting.shown(dm.predict_dataloader()), np.round(1000 * np.array(times(dm.predict_dataloader())))
    assert spans[:, 0].tolist() == list(range(0, 300 * len(spans), 300)) and spans[-1, 1] > stamps[-1]
    for frames, (start, end) in zip(found, spans, strict=True):
        begun = np.flatnonzero((start <= stamps) & (stamps < end)).tolist()
        assert frames == (begun or [np.flatnonzero(stamps < start)[-1]])


@pytest.mark.parametrize(
    ("name", "columns", "cells", "cache"),
    [
        ("a.mp4", "start,end", lambda a, b: f"{a / 1000},{b / 1000}", None),
        ("a.mp4", "start,duration", lambda a, b: f"{a / 1000},{(b - a) / 1000}", "raw"),
        ("a.mkv", "start_ms,end_ms", lambda a, b: f"{a},{b}", None),
        ("a.ts", "start,end", lambda a, b: f"00:00:{a / 1000:06.3f},00:00:{b / 1000:06.3f}", None),
        ("a.mkv", "start_frame,end_frame", lambda *span: "{},{}".format(*np.searchsorted(counting.UNEVEN, span)), None),
    ],
)
def test_a_segment_holds_exactly_its_frames_at_a_variable_rate(name, columns, cells, cache):
    stamps = counting.UNEVEN
    counting.video(name, stamps)
    # Each bound falls on a frame's timestamp, a millisecond before it and a millisecond after it.
    spans = [(stamps[at] + a, stamps[at + 5] + b) for at in (1, 7, 20, 43) for a in (-1, 0, 1) for b in (-1, 0, 1)]
    Path("list.csv").write_text("\n".join([f"path,label,{columns}", *(f"{name},x,{cells(*span)}" for span in spans)]))
    dm = counting.module({"val": "list.csv"}, segments=True, num_frames=8, cache=cache, cache_dir="cache")
    expected = [[number for number, stamp in enumerate(stamps) if start <= stamp < end] for start, end in spans]
    assert counting.shown(dm.val_dataloader()) == expected


@pytest.mark.parametrize("short", ["loop", "refuse"])
def test_a_window_that_ends_in_a_pause_keeps_the_frame_on_screen(short):
    path = counting.video("a.mp4", counting.UNEVEN[:20])  # frame 6 stays from 0.34 s to 1.04 s
    dm = counting.module(path, windows=Windows(seconds=1), fps=8, num_frames=8, short_videos=short)
    found = counting.numbers(next(iter(dm.predict_dataloader())).inputs)
    assert found[:2] == [[0, 2, 4, 6, 6, 6, 6, 6], [7, 10, 12, 14, 14, 14, 14, 14]]


@pytest.mark.parametrize("span", ["-1,0", "-1.5,-0.5"])
def test_a_segment_before_its_video_is_named_and_labels_no_window(film, span):
    dm = counting.module(table(film, f"{ROWS}a.mp4,eat,{span}\n"), windows=Windows(seconds=1), target="multilabel")
    with pytest.warns(d.DataWarning, match="1 of 3 segments do not lie within"):
        assert labels(dm) == ["sit", "sit", "background", "run", "background"]


def test_segments_of_which_most_do_not_fit_are_refused(film):
    with pytest.raises(d.DataError, match=r"2 of 3 segments do not lie within.*time_unit"):
        counting.module(table(film, "path,label,start,end\na.mp4,x,0,2\na.mp4,y,2,48\na.mp4,y,50,90\n")).summary()


def test_milliseconds_among_clock_times_are_not_taken_for_seconds(film):
    dm = counting.module(table(film, "path,label,start_ms,end_ms\na.mp4,x,0,00:00:02\na.mp4,y,3000,4000\n"))
    with pytest.raises(d.DataError, match="end_ms='4000' among clock times could be seconds or milliseconds"):
        dm.summary()


@pytest.mark.filterwarnings("ignore:A device had no sample")
@pytest.mark.parametrize("devices", [1, 3, 23])
def test_every_window_once_on_any_number_of_devices(film, devices):
    table(film, "", ["data/a.mp4", "data/b.mp4"])
    options, seen = {"windows": Windows(seconds=1, hop=0.5), "eval_clips": 2, "frame_stride": 1, "num_frames": 2}, []
    for rank in range(devices):
        dm = kit.as_rank(counting.module("data", **options), rank, devices)
        for batch in dm.predict_dataloader():
            assert batch.times.shape == (len(batch.inputs), 2) and batch.times[~batch.valid].isnan().all()
            rows = zip(batch.indices.tolist(), batch.times[:, 0].tolist(), counting.numbers(batch.inputs))
            seen += [(dm.paths("predict")[row][-5], start, clip[0]) for row, start, clip in rows if row >= 0]
    firsts = [(at / 2, (25 * at + 1) // 2 + clip) for at in range(9) for clip in (0, 23)]
    assert sorted(seen) == [(name, *first) for name in "ab" for first in firsts]


@pytest.mark.parametrize("options", [{}, {"eval_crops": 3, "eval_clips": 2}, {"cache": "raw", "cache_dir": "cache"}])
def test_evaluation_decodes_each_stretch_once(film, monkeypatch, options):
    decode, decoded = Decoder._decode, []
    monkeypatch.setattr(Decoder, "_decode", lambda *args: (decoded.append(each[0]) or each for each in decode(*args)))
    list(counting.module(film, windows=Windows(seconds=2, hop=0.2), **options).predict_dataloader())
    assert len(decoded) == len(set(decoded)) > 40


def test_training_draws_within_each_window(film):
    dm = counting.module(table(film, ROWS), windows=Windows(seconds=1), batch_size=5, num_workers=1)
    (batch,) = dm.train_dataloader()
    assert (torch.tensor(counting.numbers(batch.inputs)) // 25 == batch.times[:, :1]).all()
    assert batch.labels[batch.times[:, 0].argsort()].tolist() == [1, 1, 2, 0, 2]


@pytest.mark.parametrize(
    ("more", "windows", "options", "expected"),
    [
        ("", {}, {}, ["sit", "sit", "background", "run", "background"]),
        ("", {"min_overlap": 0}, {}, ["sit", "sit", "sit", "run", "background"]),
        ("", {"background": None}, {"target": "multilabel"}, ["sit", "sit", None, "run", None]),
        ("a.mp4,eat,1.4,3\n", {}, {}, ["sit", "sit|eat", "eat", "run", "background"]),
        ("a.mp4,eat,1.4,3\n", {"background": "run"}, {"target": "class"}, ["sit", "sit", "eat", "run", "run"]),
        ("a.mp4,eat,4,4\n", {}, {}, ["sit", "sit", "background", "run", "eat"]),
    ],
)
def test_labels_come_from_the_segments(film, more, windows, options, expected):
    dm = counting.module({"val": table(film, ROWS + more)}, windows=Windows(seconds=1, **windows), **options)
    assert labels(dm, "val") == expected
    targets = torch.cat([batch.targets for batch in dm.val_dataloader()])
    if "|" in str(expected) or None in expected:
        assert targets.tolist() == [[name in (cell or "") for name in dm.classes] for cell in expected]
    else:
        assert [dm.classes[label] for label in targets] == expected


@given(st.data())
def test_labels_agree_with_counting_tenths_of_a_second(data):
    draw, count = data.draw, st.integers(1, 12)
    length, size, hop, share = 5 * draw(count), draw(count), draw(count), draw(st.sampled_from([0, 0.5, 1]))
    rows = draw(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, length - 1), count), min_size=1, max_size=6))
    names, starts, sizes = map(np.array, zip(*rows))
    source = from_names(LocalFiles("."), ["a.mp4"] * len(rows), names.tolist())
    source = source.with_columns(start=starts / 10, end=(starts + sizes) / 10, length=length / 10)
    object.__setattr__(source, "labels", source.labels[:, None])
    windows = Windows(seconds=size / 10, hop=hop / 10, min_overlap=share)
    result, spans = cut(source, windows), (bounds(windows, length / 10) * 10).round().astype(int)
    assert hop > size or {tick for span in spans for tick in range(*span)} == set(range(length))
    for span, found in zip(spans, result.labels, strict=True):
        ticks, expected = set(range(*span)), set()
        for name in source.names:
            parts = []
            for start, extent in sorted(row[1:] for row in rows if row[0] == name):
                part = set(range(start, min(start + extent, length)))
                parts.append(part | parts.pop() if parts and part & parts[-1] else part)
            for whole, held in [(ticks, ticks & set().union(*parts)), *((part, part & ticks) for part in parts)]:
                expected |= {name} if held and len(held) >= share * len(whole) else set()
        assert {source.names[label] for label in found if label >= 0} == expected


def test_whole_videos_numbers_and_frames_label_windows_too(film):
    table(film, "", ["data/a.mp4"])
    options = {"windows": Windows(seconds=2.5)}
    dm = counting.module(table(film, "path,label,age\na.mp4,sit,7\ndata/a.mp4,run,9\n"), extras=["age"], **options)
    assert labels(dm) == ["sit", "sit", "run", "run"] and dm.classes == ["run", "sit"]
    assert dm.read_catalog().table("train").cells["age"].to_pylist() == [7, 7, 9, 9]
    dm = counting.module({"val": table(film, "path,label,start,end\na.mp4,0.25,3,5\n")}, **options)
    assert next(iter(dm.val_dataloader())).targets.nan_to_num(9).tolist() == [9, 0.25]
    dm = counting.module(table(film, "path,label,start,end\na.mp4,2,3,5\n"), **options)
    assert dm.classes == ["0", "1", "2", "background"] and labels(dm) == ["background", "2"]
    counting.video("b.mp4", counting.UNEVEN)  # its frame 24 comes at 3.21 s
    dm = counting.module(table(film, "path,label,start_frame,end_frame\nb.mp4,sit,24,32\n"), **options)
    assert labels(dm) == ["background", "sit", "background"]


@pytest.mark.parametrize(
    "options", [{"val_split": 0.25}, {"folds": 4, "fold": 1}, {"val_split": 0.25, "group_by": "by"}]
)
def test_a_videos_windows_stay_on_one_side(film, options):
    names = [f"{n}.mp4" for n in range(8)]
    rows = [f"{name},c{(n + at) % 8},{at},{at + 1},{n}-{at}" for n, name in enumerate(names) for at in range(3)]
    table(film, "\n".join(["path,label,start,end,by", *rows]), names)
    for name in names:  # copies would stay together
        Path(name).write_bytes(Path(name).read_bytes() + b"\0\0\0\x0dfree" + name.encode())
    modules = [counting.module("list.csv", windows=Windows(seconds=size), **options) for size in (1, 2)]
    held = [set(dm.paths("val")) for dm in modules]
    assert held[0] == held[1] and len(held[0]) == 2 and held[0].isdisjoint(modules[0].paths("train"))
    assert (len(modules[0].paths("train")), len(modules[0].paths("val")), modules[0].num_classes) == (30, 10, 9)


def test_changed_windows_are_cut_again_and_do_not_resume(film):
    dm = counting.module(table(film, "path,label\na.mp4,x\n"), windows=Windows(seconds=2), target="none")
    state = dm.state_dict()
    dm.windows.last = "keep"
    assert [4, 5] in times(dm.train_dataloader())
    with pytest.raises(d.DataError, match="Cannot resume"):
        dm.load_state_dict(state)


def test_a_bad_video_is_named_and_the_others_are_read(film):
    table(film, "", ["data/a.mp4", "data/b.mp4"])
    os.truncate("data/a.mp4", 100)
    dm = counting.module("data", windows=Windows(seconds=2.5))
    with pytest.warns(d.DataWarning, match="Cannot read .*a.mp4"):
        assert times(dm.predict_dataloader()) == [[0, 2.5], [2.5, 5]]


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (ROWS, {"classes": ["run", "sit"]}, "lacks 'background'"),
        (ROWS, {"extras": ["start"]}, "'start' differs between the segments of .*a.mp4"),
        (ROWS, {"fps": 2}, "do not fit in a window"),
        (ROWS.replace("a.mp4", "frames"), {}, "frames is a folder of frames.*`frame_rate`"),
    ],
)
def test_what_windows_refuse(film, text, options, message):
    counting.folder("frames", 1)
    with pytest.raises(d.SettingError, match=message), warnings.catch_warnings(action="ignore"):
        counting.module(table(film, text), windows=Windows(seconds=1), **options).summary()
