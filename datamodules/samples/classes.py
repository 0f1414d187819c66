"""Tables of classes: their names in order, and the numbers, codes or colours that stand for them."""

import csv
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from datamodules.errors import DataError, some, suggest
from datamodules.samples.exclusions import from_line
from datamodules.samples.places import Places
from datamodules.samples.published import MASK_VALUES
from datamodules.samples.table import Codes, Samples, pack
from datamodules.storage.names import suffix
from datamodules.storage.stores import Store
from datamodules.tables.text import parse_json, read_lines, read_text

COLUMNS = ("name", "index", "code", "colour", "red", "green", "blue", "unused", "rest")
COLOUR = r"#[0-9a-fA-F]{6}|[(\[]?\d{1,3}(?:[,\s]+\d{1,3}){2}[)\]]?"


@dataclass(frozen=True)
class ClassTable:
    """
    Attributes:
        codes: The name that each index or code stands for.
        colours: The same for colours.
    """

    names: list[str]
    where: str = "the manifest"
    codes: dict[str, str] = field(default_factory=dict)
    colours: Codes = field(default_factory=dict)

    @property
    def mask_values(self) -> Codes:
        return self.colours or {int(code): name for code, name in self.codes.items() if code.isdecimal()}

    def named(self, samples: Samples) -> Samples:
        """Labels that are all codes become names."""
        used = {samples.names[label] for label in samples.used_labels()}
        if not used or not used <= self.codes.keys() or used <= set(self.names):
            return samples
        position = {name: at for at, name in enumerate(self.names)}
        mapping = [position.get(self.codes.get(name, ""), -1) for name in samples.names]
        return replace(samples.relabelled(self.names, mapping), naming="given")

    def ordered(self, samples: Samples) -> Samples:
        samples, position = self.named(samples), {name: at for at, name in enumerate(self.names)}
        if unknown := [samples.names[label] for label in samples.used_labels() if samples.names[label] not in position]:
            unknown = [name for name in unknown if name not in self.codes]
            raise DataError(f"The class {some(unknown)} is not in {self.where}. Use the list that came with the data.")
        mapping = [position.get(name, -1) for name in samples.names]
        return replace(samples.relabelled(self.names, mapping), naming="given")


def class_lines(store: Store, key: str) -> list[tuple[int, str]]:
    """A JSON file's classes count as lines of a name, or of an index, a tab and a name."""
    if suffix(key) != "json":
        return [(number, from_line(line)) for number, line in read_lines(store, key)]
    found = parse_json(read_text(store, key), store.locate(key))
    if isinstance(found, dict):
        by_name = all(str(value).isdecimal() for value in found.values())
        pairs = [pair[::-1] if by_name else pair for pair in found.items()]
        found = [f"{index}\t{name[0] if isinstance(name, list) and name else name}" for index, name in pairs]
    if not isinstance(found, list) or not all(isinstance(line, str | int) for line in found):
        raise DataError(f"{store.locate(key)} is no list of classes. Save their names, or a mapping to their indices.")
    return list(enumerate(map(str, found), 1))


def cells_of(line: str, separator: str | None, columns: Sequence[str]) -> list[str]:
    """Where spaces separate the cells, the name may hold some too, unless the `rest` of the line follows it."""
    if separator != " ":
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True)) if separator else [line]
        return [cell.strip() for cell in cells]
    at = columns.index("name") if "rest" not in columns else len(columns) - 1
    *before, rest = line.split(maxsplit=at)
    return [*before, *rest.rsplit(maxsplit=len(columns) - at - 1)]


def read_classes(rule: Sequence[str] | Mapping[str, Any], places: Places) -> ClassTable:
    if not isinstance(rule, Mapping):
        return ClassTable(list(rule))
    store, key = places.file(rule.get("file", ""))
    where, columns, separator = store.locate(key), rule.get("columns", ["name"]), rule.get("separator")
    if "name" not in columns or not set(columns) <= set(COLUMNS) or len(separator or " ") != 1:
        raise DataError(f"The `columns` of {where} must be among {COLUMNS}, with a name, and `separator` one letter.")
    rows = []
    for number, line in class_lines(store, key)[rule.get("skip", 0) :]:
        row = dict(zip(columns, cells_of(line, separator, columns)))
        row |= {"colour": f"{row.get('red')} {row.get('green')} {row.get('blue')}"} if "red" in columns else {}
        fits = re.fullmatch(r"-?\d{1,9}", row.get("index", "0")) and re.fullmatch(COLOUR, row.get("colour", "0 0 0"))
        if not fits or not set(columns) - {"unused", "rest"} <= row.keys():
            raise DataError(f"{where}, line {number}: expected `{' '.join(columns)}` but found {line!r}. Correct it.")
        rows.append(row)
    rows.sort(key=lambda row: int(row.get("index", 0)))
    codes = {row.get("code") or str(int(row["index"])): row["name"] for row in rows if {"code", "index"} & row.keys()}
    colours: Codes = {_packed(row["colour"]): row["name"] for row in rows if "colour" in row}
    return ClassTable([row["name"] for row in rows], where, codes, colours)


def _packed(colour: str) -> int:
    return pack(*(bytes.fromhex(colour[1:]) if colour[0] == "#" else map(int, re.findall(r"\d+", colour))))


def read_mask_values(rule: str | Mapping[str, Any], places: Places) -> Codes:
    """Written out, or those of a published dataset, or of a table, whose lines count from 0 unless it says."""
    if not isinstance(rule, str) and "values" in rule:
        if odd := [value for value in rule["values"] if not re.fullmatch(rf"-?\d{{1,7}}|{COLOUR}", value)]:
            raise DataError(f"`mask_values` has {some(odd)}. Give whole numbers, or colours such as '#ff0000'.")
        return {_packed(at) if re.fullmatch(COLOUR, at) else int(at): name for at, name in rule["values"].items()}
    if not isinstance(rule, str):
        table = read_classes(rule, places)
        return table.mask_values or dict(enumerate(table.names))
    if rule not in MASK_VALUES:
        raise DataError(
            f"mask_values is {rule!r}.{suggest(rule, MASK_VALUES)} Use one of {list(MASK_VALUES)}, or a file."
        )
    return MASK_VALUES[rule]
