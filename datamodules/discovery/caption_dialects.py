"""How a text file of captions is written. Any character may be part of a caption, quotes and separators too."""

import contextlib
import re
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.storage.names import MEDIA_ENDING
from datamodules.tables.cells import TEXT, matching
from datamodules.tables.delimited import first_lines, read_delimited
from datamodules.tables.table import Dialect, Table

_FILE = re.compile(rf"""\s*"?(?:https?://\S+|.*{MEDIA_ENDING}(?:#\d+)?)"?\s*""")
"""Flickr's token files number an image's captions, as in `dog.jpg#0`."""
_GLANCED = 50


def read_caption_table(data: bytes, where: str, usual: Dialect, *, by_position: bool) -> Table:
    """`usual` is the dialect that the file would have as a list of labels."""
    head = first_lines(data, _GLANCED + usual.skip)
    # The words of a first caption may pass for a header.
    for skip in dict.fromkeys([0, *[usual.skip] * (usual.format == "lines" or bool(usual.names))]):
        if found := _without_header([line for line in head[skip:] if line.strip(",;\t| ")], where, by_position):
            usual = replace(found, skip=skip)
            break
    if usual.format != "csv" or (usual.separator == " " and not usual.names):
        return read_delimited(data, where, usual)
    if usual.separator != " " and _has_csv_quotes(data, usual.separator):
        with contextlib.suppress(*[DataError] * (tuple(usual.names) == ("path", "caption") and b'"' not in data)):
            return read_delimited(data, where, usual)
    return read_delimited(data, where, replace(usual, plain_quotes=True))


def _without_header(lines: list[str], where: str, by_position: bool) -> Dialect | None:
    """Each line has a file and a caption, in either order."""
    for separator in "\t|,; ":
        rows = [line.rstrip(separator).split(separator) for line in lines]
        if not rows or max(map(len, rows)) < 2:
            continue
        for at, names in ((0, ("path", "caption")), (-1, ("caption", "path"))):
            if not all(_FILE.fullmatch(row[at]) for row in rows) or (at and separator == " "):
                continue
            widths = set(map(len, rows))
            # In a sentence, a space follows a comma.
            is_prose = separator == " " or (separator in ",;" and re.search(f'[{separator}][ "]|"', "".join(lines)))
            if by_position:
                return Dialect(separator=separator, names=tuple(map(str, range(2 if is_prose else len(rows[0])))))
            if min(widths) > 2 and len(widths) == 1 and not is_prose:
                raise DataError(
                    f"{where} has {min(widths)} columns, and no header says what they are. Add one, or count them from "
                    "0, as in columns={'path': 0, 'caption': 1}."
                )
            return Dialect(separator=separator, names=names)
    return None


def _has_csv_quotes(data: bytes, separator: str) -> bool:
    """Whether quotes are around cells, as a CSV writer puts them. In CC3M's and Flickr's files they are plain text."""
    if b'"' not in data:
        return True
    text, gap = pa.array([data], pa.large_binary()).cast(TEXT), rf"\x{ord(separator):02x}"
    if separator in ",;":
        cell = rf' *"([^"]|"")*" *| *([^" {gap}\n][^{gap}\n]*)?'
        return bool(matching(text, rf"({cell})([{gap}\n]({cell}))*")[0])
    # Two stray quotes would enclose whole rows, and so both line ends and separators.
    cell = rf' *"([^"\n]*|[^"{gap}]*|[^"]*(""[^"]*)+)" *|[^"{gap}\n]*'
    if not matching(text, rf"({cell})([{gap}\n]({cell}))*")[0]:
        return False
    # A writer quotes only the cells that need it, or else some in every row.
    needed = pc.match_substring_regex(text, rf'""|(^|[{gap}\n]) *"[^"{gap}\n][^"]*[,{gap}\n][^"]*[^"{gap}\n]"')[
        0
    ].as_py()
    return needed or not re.search(rb'(?m)^[^"\n]*\w[^"\n]*$', data.partition(b"\n")[2])
