import os
from collections import Counter

import pytest
import torchvision

import datamodules as d
import kit


def make(data, **options):
    return d.ClassificationDataModule(data, num_workers=0, **options)


def test_order_and_labels_are_torchvisions(tmp_path):
    kit.touch(
        tmp_path,
        ["10/b.JPG", "10/a.jpeg", "2/deep/er/x.png", "2/z.webp", "2/deep-er/y.bmp", "Zoo/1.jpg", "ant/é 1.jpg"],
    )
    expected = torchvision.datasets.ImageFolder(tmp_path)
    kit.touch(
        tmp_path,
        [
            "2/.hidden.jpg",
            "2/notes.txt",
            ".ipynb_checkpoints/a.jpg",
            "__MACOSX/2/._z.jpg",
            "2/.ipynb_checkpoints/a.jpg",
        ],
    )
    dm = make(tmp_path)
    assert dm.classes == expected.classes and dm.class_counts == [2, 3, 1, 1]
    assert kit.listed(dm, "train") == [
        (os.path.relpath(path), expected.classes[label]) for path, label in expected.samples
    ]


@pytest.mark.parametrize("name", ["val", "Valid", "VALIDATION"])
def test_one_class_map_serves_all_splits(tmp_path, name):
    dm = make(kit.touch(tmp_path, ["Train/a/1.jpg", "Train/b/1.jpg", f"{name}/b/1.jpg", "test/1.jpg"]))
    assert dm.read_catalog().table("val").labels.tolist() == [1] and len(dm.paths("predict")) == 1


def test_train_may_be_a_class(tmp_path):
    assert make(kit.touch(tmp_path, ["train/1.jpg", "car/1.jpg"])).classes == ["car", "train"]


@pytest.mark.parametrize("classes", [["b", "c", "a"], {"a": 2, "b": 0, "c": 1}, "classes.txt"])
def test_the_users_class_map(tmp_path, classes):
    (tmp_path / "classes.txt").write_text("\ufeffb\r\nc\r\n\r\na\r\n")
    dm = make(kit.touch(tmp_path / "data", ["a/1.jpg", "a/2.jpg", "b/1.jpg"]), classes=classes)
    assert (dm.classes, dm.class_counts) == (["b", "c", "a"], [1, 0, 2])


def test_val_split_is_stratified_and_apart_from_the_seed(tmp_path):
    kit.touch(tmp_path, [f"{name}/{number}.jpg" for name, count in (("a", 50), ("b", 10)) for number in range(count)])
    first, second = (make(tmp_path, val_split=0.3, seed=seed) for seed in (1, 2))
    assert first.paths("val") == second.paths("val") and len({*first.paths("val"), *first.paths("train")}) == 60
    assert Counter(label for _, label in kit.listed(first, "val")) == {"a": 15, "b": 3}
    assert "val_split=0.1" in make(tmp_path).summary()


def test_video_groups_stay_together(tmp_path):
    names = [f"Dive/v_Dive_g{group:02}_c{clip:02}.avi" for group in range(10) for clip in range(3)]
    kit.touch(tmp_path, [*names, "Row/v_Row_g01_c01.avi", "Row/v_Row_g01_c02.avi"])
    for group_by, key in ((None, slice(-11, -8)), (r"(\w+?)_g\d+_c(\d)(\d)", slice(-7, -4))):
        dm = d.VideoDataModule(tmp_path, val_split=0.3, group_by=group_by)
        if group_by is None:
            with pytest.warns(d.DataWarning, match="Not validating Row"):
                assert len(dm.paths("val")) == 9
        train, val = ({path[key] for path in dm.paths(split) if "Dive" in path} for split in ("train", "val"))
        assert val and not train & val


def test_exclusions(tmp_path):
    kit.touch(tmp_path / "data", ["a/1.jpg", "a/2.jpg", "a/3.jpg", "b/1.jpg", "c/1.jpg"])
    dm = make("data", exclude=["a\\1.jpg", tmp_path / "data/a/2.jpg", "data/b/"])
    assert kit.listed(dm, "train") == [("data/a/3.jpg", "a"), ("data/c/1.jpg", "c")] and dm.classes == ["a", "c"]


def test_links_are_followed_once(tmp_path):
    kit.touch(tmp_path, ["data/a/1.jpg", "elsewhere/1.jpg"])
    (tmp_path / "data/b").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "data/a/loop").symlink_to(tmp_path / "data")
    assert make("data").class_counts == [1, 1]


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        (["photo/a/1.jpg"], {}, "does not exist. Did you mean 'photo'"),
        (["photos/a/notes.txt"], {}, "holds no images"),
        (["photos/1.jpg"], {}, "no labels. Put them in class folders"),
        (["photos/a/1.jpg"], {}, "batch of 32.*larger than the 1 training samples"),
        (["photos/a/1.jpg"], {"batchsize": 1}, "Did you mean 'batch_size'"),
        (
            ["photos/train/cat/1.jpg", "photos/train/dog/1.jpg", "photos/val/Cat/1.jpg"],
            {"batch_size": 1},
            "val split has the class 'Cat'.*Did you mean 'cat'",
        ),
        (["photos/train/a/1.jpg", "photos/extra/a/1.jpg"], {}, "could be a split or a class"),
        (["photos/a/1.jpg"], {"cache": "fast"}, "Use one of None, 'raw', 'compact'"),
    ],
)
def test_mistakes_name_their_fix(tmp_path, files, options, message):
    kit.touch(tmp_path, files)
    with pytest.raises(d.DataModulesError, match=message):
        dm = make("photos", **options)
        dm.train_dataloader()
        dm.val_dataloader()


@pytest.mark.parametrize("task", [d.ClassificationDataModule, d.VideoDataModule, d.RetrievalDataModule])
def test_the_constructor_reads_nothing(task):
    assert repr(task("missing", classes="missing.txt", exclude="missing.txt")) == f"{task.__name__}('missing')"
