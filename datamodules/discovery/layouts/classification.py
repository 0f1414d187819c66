"""CUB-200 and Oxford Pets. Most other image datasets are ordinary folders and lists."""

import posixpath

from datamodules.discovery.drafts import Draft, Found, Search
from datamodules.discovery.layouts.common import GAP, Layout, beside, files_beside, listed, names, table
from datamodules.storage.stores import Store


def birds(store: Store, key: str, request: Search, **more: str) -> Draft:
    """All images with their species. `more` are further lists by image, each with the pattern of its cells."""

    def by(column: str, name: str, cells: str) -> dict[str, str]:
        return table(store, beside(store, key, name), request, lines=rf"(?P<{column}>\d+){GAP}{cells}", by=column)

    join = [by("id", "image_class_labels.txt", r"(?P<class_id>\d+)"), by("class_id", "classes.txt", "(?P<class>.+)")]
    join += [by("id", f"{name}.txt", cells) for name, cells in more.items()]
    images = beside(store, key, "images.txt")
    return listed(store, images, request, lines=rf"(?P<id>\d+){GAP}(?P<path>.+)", join=join, label=names("class"))


def _cub200(store: Store, keys: list[str], request: Search) -> Found:
    draft = birds(store, keys[0], request, train_test_split="(?P<is_training>[01])")
    return {
        split: [draft.but(rows={"column": "is_training", "is": flag})]
        for split, flag in (("train", "1"), ("test", "0"))
    }


def _has_splits(store: Store, key: str) -> bool:
    return {"images.txt", "classes.txt", "train_test_split.txt"} <= files_beside(store, key).keys()


def _oxford_pets(store: Store, keys: list[str], request: Search) -> Found:
    lines = rf"(?P<name>(?P<breed>.+)_\d+){GAP}(?P<number>\d+){GAP}[12]{GAP}\d+"
    path = {"text": posixpath.join(posixpath.dirname(posixpath.dirname(keys[0])), "images/{name}.jpg")}
    train, test = (
        listed(store, beside(store, keys[0], name), request, lines=lines, path=path, label=names("breed"))
        for name in ("trainval.txt", "test.txt")
    )
    rows = request.reader.table(train.source)
    numbers = dict(zip(rows.text("breed").to_pylist(), map(int, rows.text("number").to_pylist())))
    classes = sorted(numbers, key=numbers.__getitem__)
    return {"train": [train.but(classes=classes)], "test": [test.but(classes=classes)]}


def _is_oxford_pets(store: Store, key: str) -> bool:
    files = files_beside(store, key)
    return "/" in key and {"list.txt", "trainval.txt", "test.txt"} <= files.keys()


LAYOUTS = {
    "cub200": Layout(r"image_class_labels\.txt", _cub200, _has_splits),
    "oxford_pets": Layout("trimaps", _oxford_pets, _is_oxford_pets),
}
