"""CUB-200, whose labels and splits are in numbered lists. Most other image datasets are ordinary folders and lists."""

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


LAYOUTS = {"cub200": Layout(r"image_class_labels\.txt", _cub200, _has_splits)}
