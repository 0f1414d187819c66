"""Tables of segments, and the published datasets that are made of them. Frames come 25 to the second."""

import json
import shutil
from pathlib import Path

import counting
import pandas as pd
import pytest

import datamodules as d
import kit
from datamodules import Windows

EPIC = (
    "narration_id,participant_id,video_id,narration_timestamp,start_timestamp,stop_timestamp,start_frame,stop_frame",
    ",narration,verb,verb_class,noun,noun_class,all_nouns,all_noun_classes",
)


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    root = tmp_path_factory.mktemp("footage")
    return counting.video(root / "a.mp4"), counting.folder(root / "a", 60, "frame_{:010}.png")


@pytest.fixture
def place(footage):
    def copy(*names):
        for name in map(Path, names):
            name.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(footage[0], name) if name.suffix else name.symlink_to(footage[1])

    return copy


def write(name, *lines):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("\n".join(lines) + "\n")
    return name


def spans(dm, split="val"):
    """The first and last frame of each sample."""
    dm.num_frames, dm.frame_stride, dm.eval_clips = 1, 1, 2
    frames = [frame for (frame,) in counting.shown(dm.evaluation_loader(split))]
    return list(zip(frames[::2], frames[1::2]))


def labels(dm, split="val"):
    return [label for _, label in kit.listed(dm, split)]


@pytest.mark.parametrize("name", ["a.mp4", "a"])
@pytest.mark.parametrize(
    ("header", "cells", "options"),
    [
        ("start,end", "1.2,2", {}),
        ("start,duration", "1.17,0.82", {}),
        ("start_time,length", "0:01.2,0.8", {}),
        ("Begin (ms),Duration (ms)", "1200,800", {}),
        ("start_sec,duration_ms", "1.2,800", {}),
        ("from,to", "00:00:01.20,00:00:02.00", {}),
        ("start,end", "0 days 00:00:01.200000,0 days 00:00:02", {}),
        ("start_us,end_us", "1200000,2000000", {}),
        ("start_min,end_min", "0.02,0.0333", {}),
        ("start_frame,end_frame", "30,50", {}),
        ("start_frame,num_frames", "30,20", {}),
        ("start,end", "30,50", {"time_unit": "frames"}),
        ("a,b", "1200,800", {"time_unit": "milliseconds", "columns": {"start": "a", "duration": "b"}}),
        ("a,duration", "1.2,0.8", {"columns": {"start": "a"}}),
    ],
)
def test_every_spelling_gives_the_same_frames(place, name, header, cells, options):
    place(name)
    table = write("list.csv", f"video,label,{header}", f"{name},x,{cells}")
    assert spans(counting.module({"val": table}, frame_rate=25, **options)) == [(30, 49)]


def test_time_types_nested_records_and_whole_videos(place):
    place("a.mp4")
    frame = pd.DataFrame({"path": ["a.mp4"], "label": ["x"], "start": pd.to_timedelta([1.2], "s")})
    assert spans(counting.module({"val": frame.assign(duration=pd.to_timedelta([800], "ms"))})) == [(30, 49)]
    parts = [{"label": "x", "start": 1.2, "duration": 0.8}, {"label": "y", "start": 0, "duration": 1}]
    table = write("list.json", json.dumps([{"video": "a.mp4", "duration": 5, "events": parts}]))
    assert spans(counting.module({"val": table})) == [(30, 49), (0, 24)]
    table = write("list.csv", "video,label,start,end", "a.mp4,x,1,2")
    assert spans(counting.module({"val": table}, columns={"start": None})) == [(0, 124)]


@pytest.mark.parametrize(
    ("header", "rows", "message"),
    [
        ("label,start_ms,duration", ["a.mp4,x,1200,800"], "'milliseconds', 'no stated unit'.*`time_unit`"),
        ("label,start,end_frame", ["a.mp4,x,1,50"], "may give the end or the duration"),
        ("label,start_frame,end_frame", ["a.mp4,x,1.2,2"], "row 2.*not a range of frames"),
        ("label,start,end", ["a.mp4,x,00:00:01:05,00:00:02:00"], "row 2.*not a number or a time"),
        ("label,onset,duration", ["a.mp4,x,1,1", "a.mp4,x,1,#REF!", "a.mp4,x,1,2"], "row 3: duration='#REF!'"),
        ("label,start_ms,end_ms", ["a.mp4,x,500,1.250"], "row 2.*could mark thousands"),
        ("label,start,end", ["b,x,1,2"], "folder of frames.*`frame_rate`"),
        ("label", ["a.mp4,x 1 2;y 2 3", "a.mp4,x 1 2", "a.mp4,x 1;y 2 3"], "row 4.*`action start end`"),
    ],
)
def test_doubtful_times_are_refused(place, header, rows, message):
    place("a.mp4", "b")
    with pytest.raises(d.DataModulesError, match=message):
        counting.module(write("list.csv", f"video,{header}", *rows)).summary()


@pytest.mark.filterwarnings("ignore:A device had no sample")
@pytest.mark.parametrize("name", ["a.mp4", "a"])
def test_segments_outside_their_video_are_named(place, name):
    place(name)
    table = write("list.csv", "video,label,start,end", *(f"{name},x,{s}" for s in ("1,2", "7,8", "2,900", "2,1")))
    dm = counting.module({"val": table}, frame_rate=25, num_frames=1, frame_stride=1, eval_clips=2)
    with pytest.warns(d.DataWarning, match=f"3 of 4 segments.* 7 to 8 s of .*{name}, which is .*2 to 900 s.*2 to 1 s"):
        dm.summary()
    with pytest.warns(d.DataWarning, match="no frames from"):
        assert spans(dm) == [(25, 49), (50, 124 if "." in name else 59)]


def test_epic_kitchens(place):
    place("P01/videos/P01_01.MP4", "P01/rgb_frames/P01_01", "P01/rgb_frames/P01_11", "P02/rgb_frames/P02_101")

    def row(video, verb=None):
        start = f"{video}_0,{video[:3]},{video},00:00:00.560,00:00:00.20,00:00:00.80,12,48"
        return start if verb is None else f'''{start},get it,get,{verb},bin,1,"['bin', 'tap']","[1, 0]"'''

    write("notes/EPIC_100_train.csv", "".join(EPIC), row("P01_01", 2), row("P01_01", 0), row("P09_01", 1))
    write("notes/EPIC_100_validation.csv", "".join(EPIC), row("P01_11", 1), row("P02_101", 0))
    write("notes/EPIC_100_test_timestamps.csv", EPIC[0], row("P02_101"))
    for kind, names in (("verb", ["take", "put", "wash"]), ("noun", ["tap", "bin"])):
        rows = (f"{at},{name},\"['{name}', 'x']\",any" for at, name in enumerate(names))
        write(f"notes/EPIC_100_{kind}_classes.csv", "id,key,instances,category", *rows)
    dm = counting.module(".", extras=["noun_class"])
    with pytest.warns(d.DataWarning, match=r"Leaving out 1 videos.*P09_01"):
        assert dm.classes == ["take", "put", "wash"] and labels(dm, "train") == ["wash", "take"]
    assert next(iter(dm.val_dataloader())).extras["noun_class"].tolist() == [1, 1]
    with pytest.warns(d.DataWarning, match="Leaving out"):  # the file has 25 frames a second, the folders 60 and 50
        assert [spans(dm, split) for split in ("train", "val", "predict")] == [
            [(5, 19)] * 2,
            [(12, 47), (10, 39)],
            [(10, 39)],
        ]
    nouns = counting.module("notes/EPIC_100_validation.csv", root=".", columns={"label": "noun_class"})
    assert nouns.classes == ["tap", "bin"] and labels(nouns) == ["bin", "bin"]


def test_charades(place):
    place("Charades_v1_480/AB12C.mp4", "Charades_v1_480/00607.mp4", "Charades_v1_rgb/ZZ9")
    header = "id,subject,scene,quality,relevance,verified,script,objects,descriptions,actions,length"
    row = '{},S1,Kitchen,6,7,Yes,"One sits, then eats.",cup;door,One sits.;One eats.,{},5.00'
    write(
        "Charades/Charades_v1_train.csv",
        header,
        row.format("AB12C", "c002 0.00 3.00;c000 2.00 6.40"),
        row.format("00607", ""),
    )
    write("Charades/Charades_v1_test.csv", header, row.format("ZZ9", "c001 0.50 1.00"))
    names = ["Holding a cup/glass/bottle", "Sitting", "Someone is eating, or drinking"]
    write("Charades/Charades_v1_classes.txt", *(f"c{at:03} {name}" for at, name in enumerate(names)))
    dm = counting.module(".")
    assert dm.classes == names and labels(dm, "train") == [f"{names[2]}|{names[0]}", None]
    assert next(iter(dm.val_dataloader())).targets.tolist() == [[0, 1, 0]]
    assert spans(counting.module(".", target="class")) == [(12, 23)]
    dm = counting.module(".", windows=Windows(seconds=2))
    assert labels(dm, "train") == [names[2], f"{names[0]}|{names[2]}", names[0], *["background"] * 3]
    place("Charades_v1/AB12C.mp4")
    with pytest.raises(d.DataError, match="could be Charades_v1/AB12C"):
        counting.module(".").summary()


def test_activitynet(place):
    place("v1-2/train/v_-a_1.mp4", "v1-3/train_val/v_b.mkv", "v1-3/test/v_c.mp4")

    def video(subset, *parts):
        found = [{"segment": [start, end], "label": label} for label, start, end in parts]
        return {
            "duration": 5.0,
            "subset": subset,
            "resolution": "32x32",
            "url": "https://a.invalid/watch?v=a",
            "annotations": found,
        }

    database = {
        "-a_1": video("training", ("Playing polo", 0.01, 1), ("Playing polo", 3, 5)),
        "b": video("validation", ("Playing piano", 2, 3)),
        "c": video("testing"),
    }
    taxonomy = [{"parentName": "Sports", "nodeName": "Playing polo", "nodeId": 2, "parentId": 1}]
    write(
        "activity_net.v1-3.min.json", json.dumps({"database": database, "taxonomy": taxonomy, "version": "VERSION 1.3"})
    )
    dm = counting.module(".")
    assert dm.classes == ["Playing piano", "Playing polo"] and labels(dm) == ["Playing piano"]
    assert [spans(dm, split) for split in ("train", "val", "predict")] == [[(1, 24), (75, 124)], [(50, 74)], [(0, 124)]]
    dm = counting.module("activity_net.v1-3.min.json", windows=Windows(seconds=2.5))
    assert labels(dm) == ["Playing piano"] * 2 and labels(dm, "predict") == [None] * 2
    with pytest.raises(d.DataNotFoundError, match=r"None of the videos.*`root`"):
        counting.module("activity_net.v1-3.min.json", root=kit.touch(Path("empty"), ["x.txt"])).summary()
