"""Which column of a file of classes is what: the name, an index, a code or a colour."""

import re
from collections.abc import Collection
from typing import Any

from datamodules.errors import DataError
from datamodules.samples.classes import COLOUR, cells_of, class_lines
from datamodules.samples.places import Places
from datamodules.storage.names import normal, suffix, words
from datamodules.storage.stores import Store

_NUMBER = r"-?\d{1,9}"
_NAME_WORDS = {"name", "class", "label", "category", "key", "classes", "labels"}
_TITLE_LINES = 4
_SPACED = {
    r"n\d{8}\s.*": ["name", "rest"],  # ImageNet describes each synset after its id
    r"c\d{3}\s.+": ["code", "name"],
    r"(\d{1,3}\s+){3}\D.*": ["red", "green", "blue", "name"],
    r"\d+\s+\D.*(\s+\d{1,3}){3}": ["index", "name", "red", "green", "blue"],
    r"\D.*(\s+\d{1,3}){3}": ["name", "red", "green", "blue"],
    r"\d{1,9}\s+.+": ["index", "name"],
    r".+\s\d{1,9}": ["name", "index"],
}
"""What lines with only spaces between their cells may look like, and their columns."""


def class_rule(store: Store, key: str, places: Places, used: Collection[str] = ()) -> dict[str, Any]:
    """`used` are the names that the data has. Lines that are those names need no taking apart."""
    rule: dict[str, Any] = {"file": places.keep_file(store, key)}
    lines = [line for _, line in class_lines(store, key)]
    comments = next((at for at, line in enumerate(lines) if not re.match(r"#(?![0-9a-fA-F]{6})", line)), 0)
    titled = suffix(key) in ("csv", "tsv") and len(lines) > 1 and _is_heading(lines[0]) and lines[0] not in used
    if not lines or (used and set(used) <= set(lines)):
        return rule | ({"skip": 1} if titled and len(words(lines[0])) < 3 else {})
    for skip in (comments, comments + 1):
        heading = lines[skip - 1] if skip > comments else ""
        if skip < len(lines) and (not heading or (_is_heading(heading) and not re.search(r"\d", heading))):
            for separator in (each for each in "\t;:, " if each in f"{heading} " or not heading):
                if columns := _columns(lines[skip:], separator, heading, used):
                    return rule | ({"skip": skip} if skip else {}) | {"separator": separator, "columns": columns}
    for at, heading in enumerate(lines[:_TITLE_LINES]):  # a header of several cells may stand below a title
        separator = next((each for each in "\t;," if re.search(f"\\w{each}.*\\w", heading)), "")
        if separator and _is_heading(heading) and not re.search(r"\d", heading):
            if at + 2 < len(lines) and (columns := _columns(lines[at + 1 :], separator, heading, used)):
                return rule | {"skip": at + 1, "separator": separator, "columns": columns}
            if suffix(key) in ("csv", "tsv"):
                raise DataError(
                    f"{store.locate(key)} has the header {heading!r}, but the lines below do not all fit it. "
                    "Correct them, or pass `classes` as a list."
                )
    return rule | ({"skip": 1} if titled and len(words(lines[0])) < 3 else {})


def _is_heading(line: str) -> bool:
    return not _NAME_WORDS.isdisjoint(words(line))


def _columns(lines: list[str], separator: str, heading: str, used: Collection[str]) -> list[str] | None:
    if separator == " ":
        columns = next((own for form, own in _SPACED.items() if all(re.fullmatch(form, line) for line in lines)), [])
    else:
        columns = _separated(lines, separator, heading)
    if len(columns) < 2:
        return None
    rows = [dict(zip(columns, cells_of(line, separator, columns))) for line in lines]
    names, indices = {row["name"] for row in rows}, sorted(int(row["index"]) for row in rows if "index" in row)
    # `Boeing 707` and `class 1` are names.
    counted = indices in ([], list(range(len(rows))), list(range(1, len(rows) + 1)))
    if separator in ": " and (len(names) < len(rows) or not (counted or heading or (used and set(used) <= names))):
        return None
    return columns


def _separated(lines: list[str], separator: str, heading: str) -> list[str]:
    cells = list(zip(*(cells_of(line, separator, ()) for line in lines)))
    headings = [normal(name) for name in cells_of(heading, separator, ())] if heading else []

    def fitting(pattern: str) -> list[int]:
        return [at for at, column in enumerate(cells) if all(re.fullmatch(pattern, cell) for cell in column)]

    numbers, colours, codes = fitting(_NUMBER), fitting(COLOUR), fitting(r"c\d{3}|/[mg]/\w+")
    texts = [at for at in fitting(".+") if at not in (*numbers, *colours, *codes)]
    named = [at for at in texts if at < len(headings) and re.search("name|class|label|key", headings[at])]
    found = {
        at: role for role, own in (("name", named or texts), ("colour", colours), ("code", codes)) for at in own[:1]
    }
    channels = [headings.index(n) for pair in ("r red", "g green", "b blue") for n in pair.split() if n in headings]
    runs = [[at, at + 1, at + 2] for at in numbers if {at + 1, at + 2} <= set(numbers) and not heading]
    if len(channels := channels or next(reversed(runs), [])) == 3 and set(channels) <= set(numbers):
        found |= dict(zip(channels, ("red", "green", "blue")))
    indices = [at for at in numbers if at not in found and len(set(cells[at])) == len(lines)]
    if heading:  # and not a count of samples
        indices = [
            at for at in indices if at < len(headings) and re.search("^$|id|ind|val|label|class|num$", headings[at])
        ]
    found |= dict.fromkeys(indices[:1], "index")
    if "name" not in found.values() or len(cells) < 2 or (len(found) < 2 and not named):
        return []
    return [found.get(at, "unused") for at in range(max(*found, 1) + 1)]
