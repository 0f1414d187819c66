"""Tables that are not delimited text: frames, pairs, JSON documents and Parquet with images inside."""

import json
from dataclasses import replace
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from PIL import Image

import datamodules as d
import kit
from miniature import ANIMALS, IN_FOLDERS, PHOTOS, C, column, labels, sizes, table, touch, values, write

COLUMNS = {"path": PHOTOS, "label": ANIMALS}
OBJECTS = {
    "pandas": lambda: pd.DataFrame(COLUMNS, index=range(60, 0, -10)),
    "categorical": lambda: pd.DataFrame(COLUMNS).astype({"label": "category"}),
    "index": lambda: pd.DataFrame({"label": ANIMALS}, index=PHOTOS),
    "series": lambda: pd.Series(ANIMALS, index=PHOTOS),
    "polars": lambda: pytest.importorskip("polars").DataFrame(COLUMNS),
    "arrow": lambda: pa.table(COLUMNS),
    "records": lambda: pa.table(COLUMNS).to_pylist(),
    "pair": lambda: (PHOTOS, ANIMALS),
    "pair_of_others": lambda: (list(map(Path, PHOTOS)), np.array(ANIMALS)),
    "pair_of_series": lambda: (pd.Series(PHOTOS, index=range(1, 7)), pd.Series(ANIMALS)),
}


@pytest.mark.parametrize("kind", OBJECTS)
def test_an_object_reads_as_its_file_does(kind):
    saved, dm = C(table("path,label", ANIMALS)), C(OBJECTS[kind]())
    assert kit.listed(dm, "train") == list(zip(PHOTOS, ANIMALS))
    assert dm.read_catalog().digest("train") == saved.read_catalog().digest("train")


def test_typed_columns():
    touch(PHOTOS)

    def read(cells):
        return C(pd.DataFrame({"path": PHOTOS[:3], "label": cells}))

    assert labels(read([1, None, 0])) == ["1", None, "0"]
    assert labels(read([["a", "b"], [], ["b"]])) == ["a|b", None, "b"]
    assert values(read([0.5, 1.5, 2])).tolist() == [0.5, 1.5, 2]
    assert values(C((PHOTOS[:2], torch.tensor([[0.5, 1], [2, 3]])))).tolist() == [[0.5, 1], [2, 3]]


@pytest.mark.parametrize("kind", [list, set, np.array, pd.Series])
def test_paths_alone_are_to_predict(kind):
    touch(PHOTOS)
    assert kit.listed(C(kind(PHOTOS)), "predict") == [(path, None) for path in PHOTOS]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ((PHOTOS, ANIMALS[:3]), "6 paths but 3 labels"),
        ((torch.zeros(6, 3, 4, 4), 5), "6 inputs but no list of labels"),
        ((PHOTOS, ANIMALS, ANIMALS), "tuple of 3 columns"),
        ([*PHOTOS, "gone.jpg"], r"1 of the 7 paths.*gone\.jpg"),
        (COLUMNS, "pass a DataFrame"),
        (pd.DataFrame(COLUMNS)[:0], "lists no files"),
        ({}, "names nothing"),
        ([(Image.new("RGB", (4, 4)), {"boxes": []})], "has labels such as"),
    ],
)
def test_objects_that_are_refused(data, message):
    touch(PHOTOS)
    with pytest.raises(d.DataModulesError, match=message):
        sizes(C(data))


@pytest.mark.parametrize("last", [range(6), [1.0] * 6])
def test_a_datasets_label_is_its_second_part(last):
    items = [(Image.new("RGB", (8, 8)), n % 3, each) for n, each in enumerate(last)]
    dm = C(items, batch_size=2)
    assert labels(dm) == ["0", "1", "2"] * 2 and "part 3 of the items" in dm.summary()
    with pytest.raises(d.SettingError, match=r"extras names \['b'\]"):
        sizes(C(items, extras=["a", "b"]))


def test_a_hub_dataset_with_several_labels():
    features = datasets.Features(
        image=datasets.Image(), labels=datasets.Sequence(datasets.ClassLabel(names=["fox", "dog", "cat"]))
    )
    rows = {"image": [str(kit.save(path)) for path in PHOTOS[:3]], "labels": [[0, 2], [1], [0, 1, 2]]}
    dm = C({"val": datasets.Dataset.from_dict(rows, features)}, image_size=8, num_workers=0)
    assert dm.classes == ["fox", "dog", "cat"]
    assert next(iter(dm.val_dataloader())).targets.tolist() == [[1, 0, 1], [0, 1, 0], [1, 1, 1]]


class BySite(C):
    def make_request(self):
        return replace(super().make_request(), cells=("site",))


@pytest.mark.parametrize("kind", ["list", "folder", "frame", "hub", "items"])
def test_a_column_that_the_task_asks_for_is_kept(kind):
    rows = {"image": IN_FOLDERS, "label": [path[:3] for path in IN_FOLDERS], "site": list(range(6))}
    name = table("image,label,site", map("{},{}".format, rows["label"], rows["site"]), files=IN_FOLDERS)
    data = {"list": name, "folder": ".", "frame": pa.table(rows), "hub": datasets.Dataset.from_dict(rows)}
    dm = BySite(data.get(kind, pa.table(rows).to_pylist()))
    assert column(dm, "site") == rows["site"]
    assert not [text for heading, text in dm.read_catalog().understood() if heading == "unused"]


def test_coco_links_are_followed():
    touch(PHOTOS)
    document = {
        "images": [{"id": 100 + n, "file_name": path, "width": 8} for n, path in enumerate(PHOTOS)],
        "annotations": [{"id": n, "image_id": 100 + n, "category_id": 7 + n % 3} for n in reversed(range(6))],
        "categories": [{"id": 9, "name": "a fox"}, {"id": 7, "name": "the cat"}, {"id": 8, "name": "a dog"}],
        "licenses": [{"id": 1}],
    }
    dm = C(write("train.json", document))
    assert dm.classes == ["the cat", "a dog", "a fox"] and labels(dm) == dm.classes * 2
    document["annotations"].append({"image_id": 100, "category_id": 9})
    assert labels(C(write("train.json", document)))[:2] == ["the cat|a fox", "a dog"]
    document["annotations"].append({"image_id": 100, "category_id": 3})
    with pytest.raises(d.DataError, match="annotation 8: category_id=3 is not listed"):
        sizes(C(write("train.json", document)))


def test_a_mapping_beside_its_classes():
    touch(["data/a1.jpg", "data/a2.jpg"])
    write("labels.json", {"classes": ["dog", "cat"], "labels": {"a1": 1, "a2": 0}})
    assert C(".").classes == ["dog", "cat"] and labels(C(".")) == ["cat", "dog"]


def test_inner_fields_are_columns():
    touch(PHOTOS)
    tasks = [{"data": {"image": p}, "answers": [{"choices": [name]}]} for p, name in zip(PHOTOS, ANIMALS)]
    with pytest.raises(d.DataError, match=r"columns=\{'label': 'answers\.choices'\}"):
        sizes(C(write("export.json", tasks)))
    assert kit.listed(C("export.json", columns={"label": "answers.choices"}), "train") == list(zip(PHOTOS, ANIMALS))


def test_a_parquet_folder_gives_the_batches_of_its_files(images):
    features = {"image": {"_type": "Image"}, "label": {"names": kit.CLASSES, "_type": "ClassLabel"}}
    Path("hub/data").mkdir(parents=True)
    for split, name in (("train", "train"), ("val", "validation")):
        files = sorted((images / split).glob("*/*"))
        rows = pa.table(
            {
                "image": [{"bytes": path.read_bytes(), "path": path.name} for path in files],
                "label": [kit.CLASSES.index(path.parent.name) for path in files],
            },
            metadata={"huggingface": json.dumps({"info": {"features": features}})},
        )
        for at, part in enumerate((rows[:7], rows[7:])):
            pyarrow.parquet.write_table(part, f"hub/data/{name}-0000{at}-of-00002.parquet", row_group_size=3)
    before = sorted(Path().rglob("*"))
    packed, plain = (C(data, batch_size=4, image_size=16, num_workers=1) for data in ("hub", images))
    assert packed.classes == kit.CLASSES and sorted(Path().rglob("*")) == before
    assert kit.epoch(packed.train_dataloader()) == kit.epoch(plain.train_dataloader())
    assert kit.epoch(packed.val_dataloader()) == kit.epoch(plain.val_dataloader())


def test_parquet_whose_images_are_files():
    touch(PHOTOS)
    kind = pa.struct([("bytes", pa.binary()), ("path", pa.string())])
    rows = pa.table({"image": pa.array([{"path": path} for path in PHOTOS], kind), "label": ANIMALS})
    pyarrow.parquet.write_table(rows, "list.parquet")
    assert kit.listed(C("list.parquet"), "train") == list(zip(PHOTOS, ANIMALS))


def test_parquet_that_is_refused():
    pyarrow.parquet.write_table(pa.table({"image": [b"a"], "label": [b"b"]}), "masks.parquet")
    for name, message in (("masks.parquet", "holds images, not labels"), (write("a.parquet", ["x"]), "not Parquet")):
        with pytest.raises(d.DataError, match=message):
            sizes(C(name))
