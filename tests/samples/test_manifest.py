"""The manifest as users meet it: printed, saved, edited, passed as `data`, and drafted in a refusal."""

import os
import re
import shutil
import sys
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image

import datamodules as d
import kit
from datamodules.cli.main import main
from miniature import ANIMALS, IN_FOLDERS, PHOTOS, C, R, V, column, labels, shard, sizes, table, touch, values, write

S = d.SegmentationDataModule
IN_SPLITS = [f"photos/{split}/{path}" for split in ("train", "val") for path in IN_FOLDERS]


def manifest(*lines):
    return write("data.yaml", ["version: 1", *lines])


def test_a_manifest_holds_rules_and_moves_with_its_data():
    touch(f"first/{path}" for path in IN_SPLITS)
    C("first/photos").manifest.save("first/about/data.yaml")
    assert Path("first/about/data.yaml").read_text() == (
        "version: 1\nroot: ../photos\nlabel: {folder: 2}\nsplits:\n  train:\n    files: train/**\n"
        "  val:\n    files: val/**\n"
    )
    before = C("first/photos").read_catalog().digest("train")
    shutil.move("first", "second")
    assert C("second/about/data.yaml").read_catalog().digest("train") == before
    touch(["second/photos/val/cat/new.jpg", "second/photos/test/cat/1.jpg"])
    assert sizes(C(d.Manifest.load("second/about/data.yaml"))) == {"train": 6, "val": 7}


def test_a_manifest_in_object_storage():
    files = fsspec.filesystem("memory")
    files.pipe({f"/manifests/{path}": b"" for path in IN_SPLITS})
    files.pipe("/manifests/about/a.yaml", b"version: 1\nsplits: {val: {root: ../photos/val, label: {folder: 1}}}")
    assert C("memory://manifests/about/a.yaml").paths("val")[0] == "memory://manifests/photos/val/cat/cat0.jpg"


def test_many_shards_are_one_line():
    for number in range(12):
        shard(f"shards/train-{number:02}.tar", {f"{number}.jpg": "", f"{number}.cls": str(number % 2)})
    assert "root: shards/train-*.tar\n" in str(C("shards").manifest) and len(str(C("shards").manifest)) < 300


def test_a_manifest_by_hand():
    table("file,score,site", [f"{n}.5,{'00' + str(n % 2)}" for n in range(6)])
    name = manifest(
        "table: labels.csv",
        "path: file",
        "label: score",
        "splits:",
        "  train: {rows: {column: site, is: 000}}",
        "  val: {rows: {column: site, is: [001]}, label: null}",
    )
    assert values(C(name)).tolist() == [0.5, 2.5, 4.5] and np.isnan(values(C(name), "val")).all()
    assert column(C(name, extras=["site"], exclude=["images/0.jpg"]), "site") == ["000"] * 2
    assert sizes(C(manifest("table: labels.csv", "path: file", "splits: {val: {ignore: '**/3.*'}}"))) == {"val": 5}


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (["splits:", "  train:", "    lable: x"], r"line 4: train has no key `lable`. Did you mean .*'label'"),
        (["splits:", "  trian: {}"], r"line 3: .*Did you mean 'train'"),
        (["splits:", "  train: {label: {folder: top}}"], "line 3: `folder` is 'top', which is not a whole number"),
        (["splits:", "  train:", "    files: *.jpg"], "line 4: .*quotes"),
        (["root: a", "root: b", "splits: {}"], "line 3: `root` is given twice"),
        (["splits:", "  train: {label: {pattern: '('}}"], "line 3: .*not a regular expression"),
        (["splits:", "  train:", "    dialect: {format: cvs}"], "line 4: `format` is 'cvs'. Did you mean 'csv'"),
        (["splits:", "  train:", "    label: ???"], "line 4: `label` is still open"),
        (["splits:", "  train: {root: !!python/object/apply:os.getcwd {a: b}}"], "line 3: `root` must be one value"),
        (["splits:", "  train: {files: nothing/**}"], "no images that fit nothing"),
        (["splits:", "  train: {table: labels.csv, label: lbl}"], "no column 'lbl'. Did you mean 'label'"),
        (["names: [a, b]"], "is not a manifest"),
    ],
)
def test_a_mistake_in_a_manifest_is_named(lines, message):
    table("path,label", ANIMALS)
    with pytest.raises(d.DataError, match=message):
        sizes(C(manifest(*lines)))


def test_what_a_manifest_refuses():
    touch(IN_FOLDERS)
    with pytest.raises(d.DataError, match="line 1: this release reads version 1"):
        d.Manifest("version: 2\nsplits: {}")
    with pytest.raises(d.SettingError, match="`root` is set too"):
        sizes(C(C(".").manifest, root="."))
    (dm := C(".")).manifest.save("data.yaml")
    dm.manifest.save("data.yaml")
    with pytest.raises(d.SettingError, match="already exists"):
        dm.manifest.save(manifest("splits: {}  # edited"))
    in_memory = C((IN_FOLDERS, ANIMALS)).manifest
    assert labels(C(in_memory)) == ANIMALS
    with pytest.raises(d.SettingError, match=r"in memory.*dm\.samples"):
        in_memory.save("data.yaml")


def test_a_manifest_has_no_signature():
    signed = "version: 1\nsplits: {train: {root: 'https://user:pw@host.invalid/a.tar?Signature=secret'}}"
    assert "root: https://host.invalid/a.tar\n" in str(d.Manifest(signed))


def test_a_checkpoint_keeps_a_manifest(images):
    class Model(pl.LightningModule):
        def training_step(self, batch):
            return None

        def configure_optimizers(self):
            return torch.optim.SGD([torch.zeros(1, requires_grad=True)])

    given = d.Manifest("version: 1\nsplits: {train: {files: val/**, label: {folder: 2}}}", images)
    trainer = pl.Trainer(max_steps=1, logger=False, enable_checkpointing=False, barebones=True)
    trainer.fit(Model(), dm := C(given, batch_size=2, image_size=8, num_workers=0))
    trainer.save_checkpoint("a.ckpt")
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    again = C.load_from_checkpoint("../a.ckpt")
    assert again.data == given and again.paths("train") == dm.paths("train")


def test_describe_prints_and_saves(monkeypatch, capsys):
    touch(IN_SPLITS)
    for arguments in (["datamodule.data=photos", "output=data.yaml"], ["datamodule.data=data.yaml"]):
        monkeypatch.setattr(sys, "argv", ["datamodules", "describe", *arguments])
        main()
        assert d.Manifest(capsys.readouterr().out) == C("photos").manifest == d.Manifest.load("data.yaml")


def in_parquet():
    pyarrow.parquet.write_table(pa.table({"image": [b"a", b"b", b"c"], "label": ["x", "y", "x"]}), "rows.parquet")
    return "rows.parquet"


@pytest.mark.parametrize(
    ("task", "data", "options"),
    [
        (C, lambda: table("path,label", ["b", "", "a"]), {"classes": ["b", "c", "a"]}),
        (C, lambda: table("path,label", ["a|b", "b", ""]), {}),
        (C, lambda: table("path,label,age", ["0.5,3", ",4", "2,5"]), {"extras": ["age"]}),
        (C, lambda: [shard(f"{n}.tar", {"0.jpg": "", "0.cls": "1", "1.jpg": "", "1.cls": n}) for n in "02"], {}),
        (C, in_parquet, {}),
        (C, lambda: table("path,label,patient_id", ["a,1", "b,1", "a,2"]), {}),
        (V, lambda: table("video,label,start,end", ["a,1,2", "b,2,3"], files=["a.mp4"] * 2), {}),
        (R, lambda: table("path,label,camera", ["a,1", "a,2", "b,"]), {}),
    ],
)
def test_data_takes_samples_back(task, data, options):
    first = task(data(), **options)
    rows = first.samples("train")
    second = task(rows.take(list(range(len(rows)))[::-1]), extras=options.get("extras", ()))
    assert second.classes == first.classes and kit.listed(second, "train") == kit.listed(first, "train")[::-1]
    back = second.samples("train").take(list(range(len(rows)))[::-1])
    assert back.column_names == rows.column_names
    assert all(back[name].equals(rows[name]) for name in rows.column_names if name != "group_id")


def masks(files):
    for name, stripes in files.items():
        kit.save(name, kit.picture(0, 4, 4) if stripes is None else np.tile(np.array(stripes, np.uint8), (4, 1)))
    return "."


def mask_rows(data, **options):
    dm = S(data, image_size=4, num_workers=0, **options)
    return [mask[0].tolist() for batch in dm.evaluation_loader("train") for mask in batch.targets]


DOUBTS = {
    "two levels": (C, lambda: touch(f"{site}/{path}" for site in "ab" for path in IN_FOLDERS) or "."),
    "a rival list": (C, lambda: table("path,label", ["young", "old"] * 3, files=IN_FOLDERS) and "."),
    "no label column": (C, lambda: table("path,kind,colour", ["a,red", "b,blue"])),
    "two label columns": (C, lambda: table("path,class,category", ["a,red", "b,blue"])),
    "two path columns": (C, lambda: table("left,right,label", [f"{PHOTOS[3]},a", f"{PHOTOS[4]},b"])),
    "other words for splits": (C, lambda: table("path,label,data_split", ["a,internal", "b,external"])),
    "two labels of a file": (C, lambda: table("path,label", "abc", files=[*PHOTOS[:2], PHOTOS[0]])),
    "two splits of a file": (
        C,
        lambda: table("path,label,split", ["a,train", "b,train", "a,val"], files=PHOTOS[:2] * 2),
    ),
    "another format": (C, lambda: touch(IN_FOLDERS, ["owl/1.jp2"]) or "."),
    "loose files": (C, lambda: touch(IN_FOLDERS, ["1.jpg", "2.jpg"]) or "."),
    "a further split": (C, lambda: touch(IN_SPLITS, ["photos/train_extra/cat/1.jpg"]) or "photos"),
    "an unread table": (C, lambda: touch(IN_FOLDERS, ["splits.mat"]) or "."),
    "times": (V, lambda: table("video,label,part", ["a,1.5-4", "b,2-3"], files=["a.mp4", "b.mp4"])),
    "cameras": (R, lambda: touch(f"{person}/c{camera}/1.jpg" for person in "ab" for camera in (1, 2)) or "."),
    "no mask": (S, lambda: masks({"images/1.png": None, "images/2.png": None, "masks/1.png": [0, 1, 1, 0]})),
    "run lengths": (S, lambda: table("path,mask", ["1 4", "5 2"])),
}


def drafted(task, data):
    """The manifests that a refusal offers."""
    with pytest.raises(d.DataError, match=r"make the choice in this manifest") as refusal:
        sizes(task(data))
    draft = str(refusal.value).split("\n\n")[-1]
    ((mark, choices),) = re.findall(r"(\?\?\?  # (.*))", draft)
    return [write(f"{at}.yaml", [draft.replace(mark, choice)]) for at, choice in enumerate(choices.split("  or  "))]


@pytest.mark.parametrize("doubt", DOUBTS)
def test_each_choice_that_a_refusal_offers_works_and_differs(doubt):
    task, data = DOUBTS[doubt]
    results = []
    for name in drafted(task, data()):
        catalog = task(name).read_catalog()
        results.append(repr((kit.listed(task(name), "train"), catalog.table("train").columns)))
    assert len(set(results)) == len(results)


def test_an_image_has_none_one_or_several_masks():
    masks({"a.png": None, "a_mask.png": [255, 0, 0, 0], "a_mask_1.png": [0, 0, 0, 255], "b.png": None})
    (joined,) = drafted(S, ".")
    with pytest.raises(d.DataError, match=r"b\.png.*no_mask: background"):
        mask_rows(joined)
    Path(joined).write_text("no_mask: background\n" + Path(joined).read_text())
    assert mask_rows(joined) == [[1, 0, 0, 1], [0, 0, 0, 0]] and S(joined).class_counts == [2, 1]


def test_run_lengths_go_down_the_columns():
    masks({"a.png": None, "b.png": None})
    write("train.csv", ["ImageId,EncodedPixels", "a.png,1 4", "b.png,", "a.png,13 1"])
    assert mask_rows("train.csv") == [[1, 0, 0, 1], [0, 0, 0, 0]]


@pytest.mark.parametrize(
    ("stored", "options"),
    [([0, 255, 0, 0], {}), ([0, 2, 255, 1], {}), ([7, 9, 9, 3], {"mask_values": {7: 1, 9: 0, 3: None}})],
)
def test_a_manifest_says_what_the_masks_values_mean(stored, options, monkeypatch):
    first = S(masks({"images/a.png": None, "masks/a.png": stored}), **options)
    first.manifest.save("data.yaml")
    expected = mask_rows(".", **options)
    monkeypatch.setattr("datamodules.fields.mask_codes.infer", None)
    assert mask_rows("data.yaml") == expected and S("data.yaml").classes == first.classes


def test_what_masks_store():
    planes = np.eye(5, dtype=np.uint8)[np.tile([3, 0, 4, 1], (1, 4, 1))]
    assert mask_rows((kit.picture(0, 4, 4)[None], planes)) == [[3, 0, 4, 1]]
    masks({"images/a.png": None, "images/b.png": None, "masks/a.png": [0, 1, 0, 0], "masks/b.png": [0, 1, 0, 0]})
    for name, colour in (("a", [255, 0, 0]), ("b", [0, 255, 0])):
        mask = Image.open(f"masks/{name}.png").copy()
        mask.putpalette([0, 0, 0, *colour])
        mask.save(f"masks/{name}.png")
    with pytest.raises(d.DataError, match=r"palette index 1 is '#ff0000' in .*'#00ff00'"):
        mask_rows(".")
    write("classes.csv", ["name,r,g,b", "soil,0,0,0", "leaf,0,255,0", "fruit,255,0,0"])
    assert mask_rows(".") == [[0, 2, 0, 0], [0, 1, 0, 0]] and S(".").classes == ["soil", "leaf", "fruit"]
