"""Text files as people save them."""

import codecs
import json
import re
from typing import Any

from datamodules.errors import DataError, MediaError
from datamodules.out_of_resources import check_machine
from datamodules.storage.stores import Store


def read_text(store: Store, key: str) -> str:
    return read_utf8(store, key).decode()


def read_utf8(store: Store, key: str, encoding: str | None = None) -> bytes:
    """Without a byte-order mark, and with every line ending as a line feed. A Unicode file needs no `encoding`."""
    try:
        path = store.local_path(key)
        if path is None:
            data = store.read(key)
        else:
            with open(path, "rb") as file:  # a list may be longer than any image
                data = file.read()
        if encoding or not data.isascii() or b"\0" in data[:4]:
            data = data.decode(encoding or json.detect_encoding(data[:4])).encode()
    except (MediaError, OSError) as error:
        check_machine(error)
        raise DataError(f"Cannot read {store.locate(key)}: {error}. Check the file and its permissions.") from None
    except LookupError:
        raise DataError(
            f"{store.locate(key)} cannot have the encoding {encoding!r}. Name one such as 'cp1252'."
        ) from None
    except UnicodeDecodeError as error:
        near = error.object[max(error.start - 20, 0) : error.start + 10]
        raise DataError(
            f"{store.locate(key)} is not {encoding or 'UTF-8'} text, near {near!r}. "
            "Save it as UTF-8 (in Excel, as 'CSV UTF-8')."
        ) from None
    return data.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def read_lines(store: Store, key: str) -> list[tuple[int, str]]:
    """The lines that hold something, with their numbers."""
    lines = map(trimmed, read_text(store, key).split("\n"))
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def trimmed(line: str) -> str:
    return line.strip().rstrip(",;\t ")


def read_fields(store: Store, key: str, pattern: str, expected: str) -> list[tuple[str, ...]]:
    """The groups of `pattern` on each line of a file in a fixed format."""
    rows = []
    for number, line in read_lines(store, key):
        if not (match := re.fullmatch(pattern, line)):
            raise DataError(
                f"{store.locate(key)}, line {number}: expected `{expected}` but found {line!r}. Correct it."
            )
        rows.append(match.groups())
    return rows


def parse_json(text: str, where: str, line: int = 1) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise DataError(f"{where}, line {line}: the JSON is nested too deeply. Save a flat list of records.") from None
    except ValueError as error:
        line += getattr(error, "lineno", 1) - 1
        raise DataError(f"{where}, line {line}: not valid JSON ({getattr(error, 'msg', error)}). Correct it.") from None
