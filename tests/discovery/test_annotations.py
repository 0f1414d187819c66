"""Public annotation files, over empty files that stand for their media. Expectations come from plain parsing."""

import csv
import json
import pickle
import shutil
from pathlib import Path

import pytest

import datamodules as d
import kit


@pytest.fixture
def copy(real, tmp_path):
    return lambda name: shutil.copytree(real / "annotations" / name, tmp_path, dirs_exist_ok=True)


def fields(name, skip=0):
    return [line.split() for line in Path(name).read_text().splitlines()[skip:] if line.strip()]


def records(name):
    return list(csv.DictReader(Path(name).read_text().splitlines()))


def stand_in(rows):
    kit.touch(Path(), [path for path, _ in rows])
    return rows


def test_ucf101(copy):
    copy("ucf101")
    train, test = (
        stand_in([(f"UCF-101/{row[0]}", row[0].split("/")[0]) for row in fields(f"{name}list01.txt")])
        for name in ("train", "test")
    )
    dm = d.VideoDataModule(".")
    assert (kit.listed(dm, "train"), kit.listed(dm, "val")) == (train, test)
    assert (dm.read_catalog().table("train").labels + 1).tolist() == [int(row[1]) for row in fields("trainlist01.txt")]
    assert (
        dm.num_classes == 101
        and kit.listed(d.VideoDataModule({"test": "testlist01.txt"}, root="UCF-101"), "test") == test
    )


def test_hmdb51(copy):
    copy("hmdb51")
    rows = [
        (f"videos/{name}/{file}", name, flag)
        for name in ("brush_hair", "climb", "shoot_bow")
        for file, flag in fields(f"{name}_test_split1.txt")
    ]
    dm = d.VideoDataModule(kit.touch(Path(), [row[0] for row in rows]))
    for split, flag, count in (("train", "1", 210), ("val", "2", 90)):
        assert kit.listed(dm, split) == [row[:2] for row in rows if row[2] == flag] and len(dm.paths(split)) == count


def test_kinetics(copy):
    copy("kinetics")
    val, test = records("kinetics-400_val.csv"), records("kinetics-400_test.csv")
    cut = stand_in(
        [
            (f"val/{r['label']}/{r['youtube_id']}_{int(r['time_start']):06}_{int(r['time_end']):06}.mp4", r["label"])
            for r in val
        ]
    )
    whole = stand_in([(f"test/{row['youtube_id']}.mp4", None) for row in test])
    assert kit.listed(d.VideoDataModule("kinetics-400_val.csv"), "val") == cut
    dm = d.VideoDataModule("kinetics-400_test.csv")
    assert kit.listed(dm, "predict") == whole
    assert dm.read_catalog().table("predict").columns["start"].tolist() == [float(row["time_start"]) for row in test]


def test_something_something(copy):
    copy("something-something")
    rows = json.loads(Path("validation.json").read_text())
    expected = stand_in(
        [(f"clips/{row['id']}.webm", row["template"].replace("[", "").replace("]", "")) for row in rows]
    )
    dm = d.VideoDataModule(".")
    assert kit.listed(dm, "val") == expected
    assert {name: at for at, name in enumerate(dm.classes)} == json.loads(Path("labels.json").read_text())


@pytest.mark.filterwarnings("ignore:The labels are read as class indices")
def test_mmaction2(copy):
    copy("mmaction2")
    videos = stand_in([tuple(row) for row in fields("ucf101_train_split_1_videos.txt")])
    assert kit.listed(d.VideoDataModule("ucf101_train_split_1_videos.txt"), "train") == videos
    folders = [(row[0].replace("\\", "/"), row[2]) for row in fields("hmdb51_val_split_1_rawframes.txt")]
    kit.touch(Path(), ["test.mp4", "imgs/img_1.jpg", *(f"{folder}/img_1.jpg" for folder, _ in folders)])
    for name, layout, expected in (
        ("hmdb51_val_split_1_rawframes", None, folders),
        ("video_test_list", None, [("test.mp4", "0")] * 2),
        ("video_test_list_multi_label", None, [("test.mp4", "0|3"), ("test.mp4", "0|2|4")]),
        ("rawframe_test_list", None, [("imgs", "127")] * 2),
        ("rawframe_test_list_multi_label", None, [("imgs", "1"), ("imgs", "3|5")]),
        ("rawframe_test_list_with_offset", "rawframes_offset", [("imgs", "127")] * 2),
    ):
        assert kit.listed(d.VideoDataModule(f"{name}.txt", layout=layout), "train") == expected, name
    with pytest.raises(d.DataModulesError, match="layout='rawframes_offset'"):
        d.VideoDataModule("rawframe_test_list_with_offset.txt").paths("train")


def test_imagenet(copy):
    copy("imagenet")
    caffe = stand_in([(f"val/{path}", label) for path, label in fields("val.txt")])
    kaggle = stand_in(
        [(f"val/{r['ImageId']}.JPEG", r["PredictionString"][:9]) for r in records("LOC_val_solution.csv")]
    )
    for name, expected in (("val.txt", caffe), ("LOC_val_solution.csv", kaggle)):
        assert kit.listed(d.ClassificationDataModule({"val": name}, root="val"), "val") == expected
    synsets = [row[0] for row in fields("LOC_synset_mapping.txt")]
    assert d.ClassificationDataModule({"predict": "val"}, classes="LOC_synset_mapping.txt").classes == synsets


def test_kaggle(copy):
    copy("kaggle")
    dogs = stand_in([(f"train/{row['id']}.jpg", row["breed"]) for row in records("dog-breed-labels.csv")])
    assert kit.listed(d.ClassificationDataModule("dog-breed-labels.csv"), "train") == dogs
    rows = records("noisy_imagenette.csv")
    kit.touch(Path(), [row["path"] for row in rows])
    with pytest.raises(d.DataModulesError, match="noisy_labels_0"):
        d.ClassificationDataModule("noisy_imagenette.csv").paths("train")
    dm = d.ClassificationDataModule("noisy_imagenette.csv", columns={"label": "noisy_labels_50"})
    for split, flag in (("train", "False"), ("val", "True")):
        assert kit.listed(dm, split) == [
            (row["path"], row["noisy_labels_50"]) for row in rows if row["is_valid"] == flag
        ]


def test_hugging_face(copy):
    copy("huggingface")
    lines = list(map(json.loads, Path("metadata.jsonl").read_text().splitlines()))
    for name, rows in (("metadata.csv", records("metadata.csv")), ("metadata.jsonl", lines)):
        expected = stand_in([(row["file_name"], row["text"].strip()) for row in rows])
        with pytest.raises(d.DataModulesError, match="no column called `label`"):
            d.ClassificationDataModule(name).paths("train")
        assert kit.listed(d.ClassificationDataModule(name, columns={"label": "text"}), "train") == expected


def test_cub200(copy):
    copy("cub200")
    expected = stand_in([(f"images/{path}", path.split("/")[0]) for _, path in fields("images.txt")])
    dm = d.RetrievalDataModule(".")
    assert kit.listed(dm, "train") == expected and dm.read_catalog().table("train").columns["box"][0].tolist() == [
        60,
        27,
        385,
        331,
    ]


@pytest.mark.parametrize("folder", ["sop", "sop-layout-shoes"])
def test_online_products(copy, folder):
    copy(folder)
    expected = {
        path.stem[5:]: stand_in([(row[3], row[1]) for row in fields(path, 1)]) for path in Path().glob("Ebay_*.txt")
    }
    dm = d.RetrievalDataModule(".")
    assert {split: kit.listed(dm, split) for split in expected} == expected
    assert set(dm.read_catalog().table("train").labels) == set(range(dm.num_classes))


def test_inshop(copy):
    copy("inshop")
    rows = fields("list_eval_partition.rebuilt.txt", 2)
    lists = {
        name: stand_in([(path, label) for (path,), (label,) in zip(fields(f"{name}.txt"), fields(f"{name}_id.txt"))])
        for name in ("query", "gallery")
    }
    kit.touch(Path(), [row[0] for row in rows])
    with pytest.raises(d.DataModulesError, match="files of inshop and id_lists"):
        d.RetrievalDataModule(".").paths("query")
    for split in ("train", "query", "gallery"):
        assert kit.listed(d.RetrievalDataModule(".", layout="inshop"), split) == [
            (path, item) for path, item, part in rows if part == split
        ]
    assert {split: kit.listed(d.RetrievalDataModule(".", layout="id_lists"), split) for split in lists} == lists


def test_market1501(copy):
    copy("market1501")
    names = {"train": "train", "query": "query", "gallery": "test"}
    expected = {
        split: stand_in([(path, Path(path).name.split("_")[0]) for (path,) in fields(f"{name}_names.txt")])
        for split, name in names.items()
    }
    for _ in ("with lists", "folders alone"):
        dm = d.RetrievalDataModule(".")
        assert {split: kit.listed(dm, split) for split in names} == expected
        assert (
            dm.read_catalog().table("query").columns["camera"][:3].tolist() == [1, 2, 6]
            and dm._scoring("test").protocol.name == "reid"
        )
        for path in Path().glob("*.txt"):
            path.unlink()


def test_oxford(copy):
    copy("oxford5k")
    graded = {
        path.stem: {name for (name,) in fields(path)} for path in Path().glob("*.txt") if "query" not in path.name
    }
    kit.touch(Path(), [f"images/{name}.jpg" for names in graded.values() for name in names])
    dm = d.RetrievalDataModule(".")
    assert [Path(path).stem for path in dm.paths("query")] == [
        "all_souls_000013",
        "ashmolean_000058",
        "cornmarket_000047",
    ]
    assert dm.read_catalog().table("query").columns["box"][0].tolist() == [136.5, 34.1, 648.5, 955.7]
    matches, junk = (
        {Path(dm.paths("gallery")[row]).stem for row in rows} for rows in dm._scoring("test").protocol.judge(1)
    )
    assert matches == graded["ashmolean_1_good"] | graded["ashmolean_1_ok"] and junk == graded["ashmolean_1_junk"]


def test_revisited_oxford(copy):
    copy("revisited")
    truth = pickle.loads(Path("gnd_roxford5k.pkl").read_bytes())
    kit.touch(Path(), [f"jpg/{name}.jpg" for name in truth["imlist"] + truth["qimlist"]])
    dm, first = d.RetrievalDataModule("."), truth["gnd"][0]
    assert (len(dm.paths("query")), len(dm.paths("gallery"))) == (70, 4993)
    judged = {
        name: [set(rows) for rows in variant.judge(0)]
        for name, variant in dm._scoring("test").protocol.variants().items()
    }
    easy, hard, junk = (set(first[grade]) for grade in ("easy", "hard", "junk"))
    assert judged == {"easy": [easy, junk | hard], "medium": [easy | hard, junk], "hard": [hard, junk | easy]}


def test_pyretri_splits(copy):
    copy("pyretri")
    for name in ("cub_split.txt", "caltech_split.txt"):
        rows = [line.rsplit(maxsplit=1) for line in Path(name).read_text().splitlines()]
        kit.touch(Path(), [path for path, _ in rows])
        for split, flag in (("query", "0"), ("gallery", "1")):
            assert kit.listed(d.RetrievalDataModule(name), split) == [
                (path, path.split("/")[-2]) for path, mark in rows if mark == flag
            ]
    with pytest.raises(d.DataModulesError, match="pass the ground-truth folder"):
        d.RetrievalDataModule("oxford_split.txt").paths("query")
