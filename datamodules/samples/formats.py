"""Files that are no ordinary tables, as tables: lines of a fixed form, members beside samples, and ground truths."""

import io
import pickle
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError, DataNotFoundError, MediaError
from datamodules.storage.archives import Archive
from datamodules.storage.names import stem, suffix
from datamodules.storage.stores import Store
from datamodules.tables.cells import TEXT
from datamodules.tables.documents import from_records
from datamodules.tables.table import Table, numbered
from datamodules.tables.text import parse_json, read_lines, read_text

BOX = ("x1", "y1", "x2", "y2")


def fixed_lines(store: Store, key: str, pattern: str) -> Table:
    """Each named group of `pattern` is a column."""
    form, lines = re.compile(pattern), read_lines(store, key)
    matches = [form.fullmatch(line) for _, line in lines]
    for (number, line), match in zip(lines, matches):
        if match is None:
            expected = " ".join(form.groupindex)
            raise DataError(
                f"{store.locate(key)}, line {number}: expected `{expected}` but found {line!r}. Correct it."
            )
    columns = {name: pa.array([match and (match[name] or "") for match in matches], TEXT) for name in form.groupindex}
    return Table(store.locate(key), columns, np.array([number for number, _ in lines], np.int32))


def companions_of(samples: Sequence[str], members: Sequence[str]) -> dict[str, list[str]]:
    """Each sample's members. A member goes with the samples that share the most of its name, counted in dots."""

    def stems(key: str) -> Iterator[str]:
        while "." in posixpath.basename(key):
            yield (key := key.rpartition(".")[0])

    owners, found = defaultdict(list), defaultdict(list)
    for sample in samples:
        for start in stems(sample):
            owners[start].append(sample)
    for member in members:
        for sample in next((owners[start] for start in stems(member) if start in owners), ()):
            found[sample].append(member)
    return found


def member_table(store: Store, samples: Sequence[str], members: Sequence[str], used: Collection[str]) -> Table:
    """The fields of each sample's JSON members are columns, and any other member is one, named for its ending."""
    found = companions_of(samples, members)

    def record(sample: str) -> dict[str, Any]:
        joined: dict[str, Any] = {}
        for member in found.get(sample, ()):
            text = read_text(store, member)
            own = parse_json(text, store.locate(member)) if suffix(member) == "json" else {}
            if suffix(member) != "json" and joined.setdefault(suffix(member), text.strip()) != text.strip():
                raise _disagree(store, found[sample], suffix(member))
            for name, cell in own.items() if isinstance(own, dict) else ():
                if joined.setdefault(name, cell) != cell and name in used:
                    raise _disagree(store, found[sample], name)
        return joined

    return from_records(enumerate(map(record, samples), 1), store.root)


def sidecar_of(archive: Archive, ending: str) -> str:
    """The name of the table beside a shard, as img2dataset writes one."""
    return f"{posixpath.splitext(archive.name)[0]}.{ending}"


def _disagree(store: Store, members: list[str], name: str) -> DataError:
    return DataError(f"{' and '.join(members)} in {store.root} give one sample different {name!r}. Remove one of them.")


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and loading that could run code")


def _read_pickle(store: Store, key: str) -> Any:
    """Load a pickle of dicts, lists, strings and numbers. Anything else is refused."""
    try:
        return _PlainUnpickler(io.BytesIO(store.read(key)), encoding="latin1").load()
    except (pickle.UnpicklingError, EOFError, ValueError, IndexError, MediaError) as error:
        raise DataError(
            f"Cannot load {store.locate(key)}: {error}. Save it again with plain lists and dicts."
        ) from None


def _corners(boxes: Sequence[Sequence[Any] | None]) -> dict[str, Any]:
    corners = np.array([[np.nan] * 4 if box is None else list(map(float, box)) for box in boxes]).reshape(-1, 4)
    return {name: pa.array(corners[:, at]) for at, name in enumerate(BOX)}


def _oxford(store: Store, key: str) -> Table:
    """One query, with the names in the three files beside it."""
    corners = "".join(rf"\s+(?P<{name}>-?[\d.]+)" for name in BOX)
    table = fixed_lines(store, key, rf"(?:oxc1_)?(?P<path>\S+){corners}")
    if len(table) != 1:
        raise DataError(f"{table.where} has {len(table)} lines. A query file has one: `image x1 y1 x2 y2`.")
    folder, grades = posixpath.dirname(key), {}
    beside = {name.lower(): posixpath.join(folder, name) for name in dict(store.folders([folder])).get(folder, ())}
    for grade in ("good", "ok", "junk"):
        if (name := f"{stem(key).lower().removesuffix('_query')}_{grade}.txt") not in beside:
            raise DataNotFoundError(f"{table.where} needs {name} beside it. Copy it from the same download.")
        grades[grade] = pa.array([[line for _, line in read_lines(store, beside[name])]], pa.list_(TEXT))
    return replace(table, columns=table.columns | grades)


def _revisited(store: Store, key: str) -> Table:
    """The queries, and then the gallery."""
    content = _read_pickle(store, key)
    try:
        images, queries, records = content["imlist"], content["qimlist"], content["gnd"]
        columns = {
            "path": pa.array([*queries, *images], TEXT),
            "role": pa.array(["query"] * len(queries) + ["gallery"] * len(images), TEXT),
        }
        for grade in ("easy", "hard", "junk") if "easy" in records[0] else ("ok", "junk"):
            names = [[posixpath.basename(images[at]) for at in record[grade]] for record in records]
            columns[grade] = pa.array(names + [[]] * len(images), pa.list_(TEXT))
        columns |= _corners([record.get("bbx") for record in records] + [None] * len(images))
    except (KeyError, IndexError, TypeError) as error:
        raise DataError(f"{store.locate(key)} is not a revisited ground truth ({error!r}). Copy it again.") from None
    return numbered(store.locate(key), columns)


def _pyretri(store: Store, key: str) -> Table:
    """PyRetri's "data json" is a pickle. Its `label_idx` differs between files, so it is left out."""
    try:
        records = _read_pickle(store, key)["info_dicts"]
        columns = {name: pa.array([str(record[name]) for record in records], TEXT) for name in ("path", "label")}
    except (KeyError, TypeError) as error:
        raise DataError(f"{store.locate(key)} is not a PyRetri manifest ({error!r}). Make it again.") from None
    for name in ("cam", "query_name"):
        if any(name in record for record in records):
            columns[name] = pa.array([str(record.get(name, "")) for record in records], TEXT)
    if any("bbox" in record for record in records):
        columns |= _corners([record.get("bbox") for record in records])
    return numbered(store.locate(key), columns)


FORMATS = {"oxford": _oxford, "revisited": _revisited, "pyretri": _pyretri}
