"""Small datasets in the working directory. Their media are empty files, unless a test needs pixels."""

import json
from pathlib import Path

import numpy as np
from packing import write_tar

import datamodules as d
import kit

C, V, R = d.ClassificationDataModule, d.VideoDataModule, d.RetrievalDataModule
PHOTOS = [f"images/{number}.jpg" for number in range(6)]
ANIMALS = ["cat", "dog", "fox"] * 2
IN_FOLDERS = [f"{name}/{name}{number}.jpg" for name in ("cat", "dog") for number in range(3)]


def touch(*groups):
    for paths in groups:
        kit.touch(Path(), paths)


def write(name, content):
    """Lines, or whatever a `.json` file should hold."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    text = json.dumps(content) if name.endswith(".json") else "".join(f"{line}\n" for line in content)
    Path(name).write_text(text, encoding="utf-8")
    return name


def table(header, cells, name="labels.csv", separator=",", files=PHOTOS):
    """A list with one of `cells` after each file."""
    touch(files)
    rows = [f"{path}{separator}{cell}" for path, cell in zip(files, cells)]
    return write(name, [header, *rows] if header else rows)


def shard(name, members):
    write_tar(name, {member: content.encode() for member, content in members.items()})
    return name


def labels(dm, split="train"):
    return [label for _, label in kit.listed(dm, split)]


def sizes(dm):
    return {split: len(dm.paths(split)) for split in dm.read_catalog().splits()}


def column(dm, name, split="train"):
    """One of the table's facts or cells."""
    found = dm.read_catalog().table(split)
    return found.cells[name].to_pylist() if name in found.cells else np.asarray(found.columns[name]).tolist()


def values(dm, split="train"):
    return dm.read_catalog().table(split).values
