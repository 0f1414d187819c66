"""Data that is huge, tangled or oddly named, and machines that run short."""

import csv
import io
import json
import os
import resource
import shutil
import tarfile
from pathlib import Path

import numpy as np
import psutil
import pytest

import datamodules as d
import kit
from datamodules.cache.folder import stored_caches
from datamodules.discovery.drafts import Search
from datamodules.samples import registry


def make(data, task=d.ClassificationDataModule, **options):
    return task(data, **{"batch_size": 4, "image_size": 8, "num_workers": 0} | options)


def save(*paths):
    for path in paths:
        kit.save(path)


def write(name, text):
    Path(name).write_text(text)
    return name


def short_of(limit, spare, loader):
    """What the rest of a pass raises in a process that has only so much to spare."""

    def run():
        batches = iter(loader)
        next(batches)
        used = psutil.Process().memory_info().vms if limit == resource.RLIMIT_AS else 0
        with open("raised.txt", "w") as file:
            resource.setrlimit(limit, (used + spare, resource.getrlimit(limit)[1]))
            try:
                list(batches)
            except Exception as error:
                file.write(repr(error))

    kit.forked(run).join()
    return Path("raised.txt").read_text()


@pytest.mark.parametrize("kind", ["images", "videos", "tar", "cache", "dataset"])
def test_a_lack_of_descriptors_is_not_a_bad_file(media, kind):
    data = shutil.make_archive("a", "tar", media / "images/val") if kind == "tar" else media / "images/val"
    if kind == "dataset":
        from torchvision.datasets import ImageFolder

        data = ImageFolder(data, transform=np.array)
    options = {"videos": {"task": d.VideoDataModule}, "cache": {"cache": "raw", "cache_dir": "cache"}}.get(kind, {})
    loader = make({"val": media / "videos/val" if kind == "videos" else data}, **options).val_dataloader()
    raised = short_of(resource.RLIMIT_NOFILE, 0, loader)
    assert "run out of file descriptors" in raised and "ulimit -n" in raised and "exclude" not in raised


@pytest.mark.parametrize("pattern", ["data/*/*.jpg", "data/**/*.jpg"])
def test_a_pattern_does_not_take_a_folder_that_it_cannot_open_for_an_empty_one(pattern):
    save("data/ant/0.jpg", "data/bee/0.jpg")
    assert len(make(pattern).paths("predict")) == 2
    assert "run out of file descriptors" in short_of(resource.RLIMIT_NOFILE, 0, (make(pattern).classes for _ in "12"))


@pytest.mark.parametrize(
    ("suffix", "options"), [("png", {"compress_level": 1}), ("jpg", {"progressive": True}), ("webp", {"method": 0})]
)
def test_a_lack_of_memory_is_not_a_bad_file(suffix, options):
    save("a/0.jpg")
    kit.save(f"a/1.{suffix}", np.zeros((5000, 5000), np.uint8), **options)
    raised = short_of(resource.RLIMIT_AS, 2**23, make({"predict": "a"}, batch_size=1).predict_dataloader())
    assert "run out of memory" in raised and "exclude" not in raised


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("budget", [None, float("inf")])
def test_a_deleted_cache_fills_again(images, workers, budget):
    options = {"cache": "raw", "cache_dir": "cache", "cache_gb": budget, "timeout": budget, "num_workers": workers}
    loader = make({"val": images / "val"}, **options).val_dataloader()
    expected, ((_, full),) = kit.epoch(loader), stored_caches(Path("cache"))
    shutil.rmtree("cache")
    assert kit.epoch(loader) == expected
    ((folder, again),) = stored_caches(Path("cache"))
    assert again == full and (full["entries"], full["bytes"]) == (11, (folder / "0.pack").stat().st_size)


def test_a_full_cache_has_room_again_once_it_is_deleted(images):
    loader = make({"val": images / "val"}, cache="raw", cache_dir="cache", cache_gb=3e-5).val_dataloader()
    with pytest.warns(d.DataWarning, match="budget"):
        batches = iter(loader)
        next(batches), next(batches)
        shutil.rmtree("cache")
        next(batches)
    ((_, held),) = stored_caches(Path("cache"))
    assert held["entries"] and held["bytes"] <= 30_000


def test_a_looping_link_is_named():
    save("data/ant/0.jpg", "data/bee/0.jpg")
    os.symlink("loop", "data/ant/loop")
    os.symlink("loop.jpg", "data/bee/loop.jpg")
    dm = make({"val": "data"})
    with pytest.warns(d.DataWarning) as caught:
        assert sum(map(len, kit.epoch(dm.val_dataloader()))) == 2
    assert "data/ant/loop:" in str(caught[0].message) and list(dm.failures) == [os.path.abspath("data/bee/loop.jpg")]


def test_a_looping_link_as_data_or_root_is_named():
    os.symlink("loop", "loop")
    for dm in (make("loop"), make(write("a.txt", "a.jpg ant\n"), root="loop")):
        with pytest.raises(d.DataModulesError, match=r"/loop is a link to loop, which .* leads in a circle"):
            dm.paths("train")


@pytest.mark.parametrize("real", ["data", "elsewhere"])
@pytest.mark.parametrize("below", ["", "/inner"])
def test_class_folders_that_link_to_each_other_keep_their_own_files(real, below):
    names = "abcdefgh"
    save(*(f"{real}/{name}{below}/0.jpg" for name in names))
    os.makedirs("data", exist_ok=True)
    for name in names:
        real == "data" or os.symlink(f"../{real}/{name}", f"data/{name}")
        for other in names:
            os.symlink(os.path.abspath(f"{real}/{other}"), f"{real}/{name}{below}/to_{other}")
    assert kit.listed(make("data", layout="folders"), "train") == [(f"data/{n}{below}/0.jpg", n) for n in names]


def test_two_classes_that_are_one_folder_are_refused():
    save("elsewhere/0.jpg", "data/cat/0.jpg")
    for name in ("ant", "bee"):
        os.symlink("../elsewhere", f"data/{name}")
    with pytest.raises(d.DataModulesError, match=r"data/ant and \S+/data/bee are links to one folder"):
        make("data").paths("train")
    assert make("data", exclude=["bee"]).classes == ["ant", "cat"]


def test_links_that_leave_no_doubt_are_followed():
    save("elsewhere/ant/0.jpg", "data/train/bee/0.jpg", "data/test/bee/0.jpg")
    os.symlink("../../elsewhere/ant", "data/train/ant")
    os.symlink("../..", "data/train/bee/up")
    os.mkdir("data/val")
    for name in ("ant", "bee"):
        os.symlink(f"../train/{name}", f"data/val/{name}")
    for data, split in (("data", "train"), ("data", "val"), ("data/train", "train")):
        assert [label for _, label in kit.listed(make(data), split)] == ["ant", "bee"]


def test_hard_links_are_found_without_a_search(monkeypatch):
    save("0.jpg")
    with tarfile.open("a.tar", "w") as tar:
        tar.add("0.jpg", "ant/0.jpg")
        for number in range(300):
            link = tarfile.TarInfo(f"bee/{number}.jpg")
            link.type, link.linkname = tarfile.LNKTYPE, "ant/0.jpg"
            tar.addfile(link)
    looks, name = [], tarfile.TarInfo.name
    counted = property(lambda member: looks.append(1) or name.__get__(member), name.__set__)
    monkeypatch.setattr(tarfile.TarInfo, "name", counted)
    dm = make({"val": "a.tar"}, batch_size=301)
    assert len(dm.paths("val")) == 301 and 0 < len(looks) < 20 * 301
    assert len(kit.inputs(dm.val_dataloader()).unique(dim=0)) == 1


@pytest.mark.parametrize("unit", ["a/", "/a,"])
def test_a_long_line_above_a_list_is_passed_over(unit):
    """A search whose time grows as the square would take hours."""
    save("a.jpg", "b.jpg")
    assert make(write("list.txt", f"{unit * 300_000}x\na.jpg ant\nb.jpg bee\n")).classes == ["ant", "bee"]


def test_a_long_label_that_looks_like_urls_is_summarised():
    save("a.jpg", "b.jpg")
    assert "a.jpg: http://http://" in make((["a.jpg", "b.jpg"], ["http://" * 140_000, "bee"])).summary()


def test_a_row_may_end_in_any_number_of_separators():
    save("a.jpg", "b.jpg")
    assert make(write("list.csv", f"path,label\na.jpg,ant{',' * 10**6}\nb.jpg,bee\n")).classes == ["ant", "bee"]


@pytest.mark.parametrize(
    ("names", "cell"), [("a1.jpg b2.jpg", "x" * 9_000_000), ("a1 b2", '"' + "a long,\ttext " * 16_000 + '"')], ids=len
)
def test_a_long_cell_in_an_unused_column_reads(names, cell):
    save("a1.jpg", "b2.jpg")
    (first, second), limit = names.split(), csv.field_size_limit()
    dm = make(write("list.csv", f"id,note,label\n{first},{cell},ant\n{second},{cell},bee,\n"))
    assert kit.listed(dm, "train") == [("a1.jpg", "ant"), ("b2.jpg", "bee")]
    assert csv.field_size_limit() == limit == 131_072


def shard(name, label):
    with tarfile.open("a.tar", "w") as tar:
        tar.add("a.jpg", f"{name}.jpg")
        member = tarfile.TarInfo("a.cls")
        member.size = len(label)
        tar.addfile(member, io.BytesIO(label.encode()))
    return "a.tar"


DEEP = "[" * 900 + "]" * 900
COCO = '{"images": [], "categories": [{"id": 1, "name": %s}]}'
TOO_MUCH = {
    r"a.csv, line 2: 'xxx.*limit": lambda huge: make(write("a.csv", f"path,label\n{huge}.jpg,ant\n")),
    r"a.csv: line 2 has 500,002 values under 2": lambda _: make(write("a.csv", f"path,label\na.jpg,0{',1' * 500_000}")),
    r"a.csv, row 2: the label": lambda huge: make(write("a.csv", f"path,label\na.jpg,{huge[:2_000_000]}\n")),
    r"a.json, row 1: the path": lambda huge: make(write("a.json", json.dumps([[f"{huge}.jpg", "ant"]]))),
    r"labels\), row 1: the label": lambda huge: make((["a.jpg"], [huge])),
    r"The path 'xxx.*limit": lambda huge: make(huge),
    r"The path 'yxx.*limit": lambda huge: make([f"y{huge}.jpg"]),
    r"`classes` has the label": lambda huge: make(["a.jpg"], classes=[huge]),
    r"a.tar, row 1: the label": lambda huge: make(shard("a", huge)),
    r"a.tar has the member": lambda huge: make(shard(huge, "0")),
    r"a.json, line 1: .*nested too deeply": lambda _: make(write("a.json", "[" * 10**6)),
    r"a.jsonl.* nested too deeply": lambda _: make(write("a.jsonl", f'{{"path": "a.jpg", "label": {DEEP}}}')),
    r"a.json is not in COCO's form": lambda _: make(write("a.json", COCO % DEEP)),
}


@pytest.mark.parametrize("message", TOO_MUCH)
def test_too_much_gets_a_short_named_refusal(message):
    save("a.jpg")
    with pytest.raises(d.DataModulesError, match=message) as caught:
        TOO_MUCH[message]("x" * 17_000_000).summary()
    assert len(str(caught.value)) < 500


@pytest.mark.parametrize("shape", [(1, 20_000), (20_000, 1)])
@pytest.mark.parametrize("mode", ["center", "border", "squash"])
def test_a_thin_image_is_refused_where_timm_cannot_take_it(shape, mode):
    kit.save("a/thin.png", np.zeros(shape, np.uint8))
    options = {"image_size": 224, "batch_size": 1, "on_error": "raise", "target": "none"}
    dm = make({"train": "a", "val": "a"}, augment=d.Augment(backend="timm", crop_mode=mode), **options)
    assert kit.inputs(dm.train_dataloader()).shape == (1, 3, 224, 224)
    if mode == "squash":
        assert kit.inputs(dm.val_dataloader()).shape == (1, 3, 224, 224)
        return
    with pytest.raises(d.DataModulesError, match=r"thin.png: at .*20,000.* too thin for backend='timm'"):
        kit.inputs(dm.val_dataloader())


def test_eval_is_the_validation_split():
    files = [f"data/{split}/{name}/0.jpg" for split in ("train", "eval") for name in ("ant", "bee")]
    save(*files)
    rows = [f"{path},{path.split('/')[2]},{path.split('/')[1]}\n" for path in files]
    write("short.txt", "ant/0.jpg ant\nbee/0.jpg bee\n")
    for dm in (
        make("data"),
        make({"train": "data/train", "eval": "data/eval"}),
        make({"train": "short.txt", "eval": "short.txt"}, root={"train": "data/train", "eval": "data/eval"}),
        make(write("all.csv", "path,label,split\n" + "".join(rows))),
        make(
            [write(f"{s}_0.csv", "path,label,a\n" + "".join(r)) for s, r in (("train", rows[:2]), ("eval", rows[2:]))]
        ),
    ):
        assert kit.listed(dm, "val") == [("data/eval/ant/0.jpg", "ant"), ("data/eval/bee/0.jpg", "bee")]
    assert list(map(Search(reader=None).split_in, ["eval_test", "list_eval_partition"])) == ["test", None]


def test_eval_beside_val_is_not_guessed():
    files = [f"data/{split}/{name}/0.jpg" for split in ("train", "val", "eval") for name in ("ant", "bee")]
    save(*files)
    with pytest.raises(d.DataError, match="has eval beside its splits"):
        make("data").paths("val")
    assert [path for path, _ in kit.listed(make("data", exclude=["eval"]), "val")] == files[2:4]
    table = write("all.csv", "path,label,split\n" + "".join(f"{path},ant,{path.split('/')[1]}\n" for path in files))
    archives = [shutil.make_archive(split, "tar", f"data/{split}") for split in ("train", "val", "eval")]
    for data in (table, archives, {"val": "data/val", "eval": "data/eval"}):
        with pytest.raises(d.DataModulesError, match=r"eval\S* beside a validation split|both the val split"):
            make(data).paths("val")


def test_a_registered_dataset_takes_arguments(images, monkeypatch):
    monkeypatch.setitem(registry.providers, "some", None)
    del registry.providers["some"]

    @d.register_dataset("some")
    def some(count, name="ant"):
        paths = sorted(images.glob(f"train/{name}/*"))[:count]
        return {"train": (paths, [name] * count), "eval": (paths[:1], [name])}

    dm = make({"some": {"count": 3, "name": "bee"}})
    assert (len(dm.paths("train")), len(dm.paths("val")), dm.classes) == (3, 1, ["bee"])
    dm.data["some"]["count"] = 4
    assert len(dm.paths("train")) == 4
    mixed = make({"train": {"some": {"count": 2}}, "val": {"named": {"some": {"count": 5}}}})
    assert (len(mixed.paths("train")), len(mixed.paths("val"))) == (2, 1)
    for data, problem in (("some", "missing.*count"), ({"some": {"count": 1, "size": 2}}, "unexpected.*size")):
        with pytest.raises(d.DataModulesError, match=rf"'some' takes \(count, name='ant'\).*{problem}"):
            make(data).paths("train")
