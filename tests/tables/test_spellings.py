"""Every kind of list reads the same however it was saved, and no damage to one ends in a foreign exception."""

import contextlib
import csv
import dataclasses
import io
import itertools
import json
import re
import warnings
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import datamodules as d
import kit
from datamodules.discovery.dialects import open_table
from datamodules.storage.stores import LocalFiles
from datamodules.tables.reading import read_table
from datamodules.tables.table import Dialect
from miniature import C, R, V, touch

FILES = ["img/a1.jpg", "img/b 2.jpg", "img/c3.jpg"]
# The task, the header if any, the rows, and the labels or values that they give.
LISTS = {
    "names": (C, "path,label", zip(FILES, ["cat", "big dog", "föx"]), ["cat", "big dog", "föx"]),
    "ids": (C, "id_code,diagnosis", [("a1", 2), ("b 2", 0), ("c3", 1)], ["2", "0", "1"]),
    "values": (C, "file,target", zip(FILES, [0.5, -1.25, 3]), [0.5, -1.25, 3]),
    "several": (C, "image,label", zip(FILES, ["a|b", "a", "b"]), ["a|b", "a", "b"]),
    "one_hot": (C, "filename,0,1", zip(FILES, [1, 0, 0], [0, 1, 1]), ["0", "1", "1"]),
    "bare": (C, None, zip(FILES, ["cat", "big dog", "cat"]), ["cat", "big dog", "cat"]),
    "bare_numbers": (C, None, zip(FILES, [1, 0, 2]), ["1", "0", "2"]),
    "multi_hot": (C, None, zip(FILES, [1, 0, 1], [0, 1, 1], [0, 0, 1]), ["0", "1", "0|1|2"]),
    "bare_ids": (V, None, [(1, "Thumb Up"), (2, "No gesture")], ["Thumb Up", "No gesture"]),
    "times": (V, "video_id,start_time,stop_time,label", [(1, "0:01.5", "0:03", "a"), (1, 4, 5, "b")], ["a", "b"]),
    "cameras": (R, "path,pid,camid", zip(FILES, "aab", [1, 2, 1]), ["a", "a", "b"]),
}
LISTS = {kind: (task, header, list(rows), expected) for kind, (task, header, rows, expected) in LISTS.items()}
SAVED = {
    "plain": lambda text: text,
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "cr": lambda text: text.replace("\n", "\r"),
    "no_last_newline": str.rstrip,
    "empty_rows": lambda text: "\n" + text.replace("\n", "\n\n"),
    "title": lambda text: "Labels of spring 2024\n\n" + text,
    "byte_order_mark": lambda text: "\ufeff" + text,
    "utf16": lambda text: text.encode("utf-16"),
}


@pytest.fixture(autouse=True)
def files():
    touch(FILES, ["1.mp4", "2.mp4"])


def spelt(header, rows, **dialect):
    csv.writer(text := io.StringIO(), lineterminator="\n", **dialect).writerows(
        [header.split(","), *rows] if header else rows
    )
    return text.getvalue()


def read(task, text, **options):
    Path("list.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    dm = task("list.csv", **options)
    table = dm.read_catalog().table("train")
    found = kit.listed(dm, "train")
    facts = {name: column.tolist() for name, column in table.columns.items()}
    targets = [label for _, label in found] if table.values is None else table.values.tolist()
    return targets, [path for path, _ in found], facts


@pytest.mark.parametrize("kind", LISTS)
@pytest.mark.long
def test_every_list_reads_the_same(kind):
    task, header, rows, expected = LISTS[kind]
    reference = read(task, spelt(header, rows))
    assert reference[0] == expected
    for delimiter in ",;\t":
        # Each way of saving meets each delimiter, and another style with each.
        styles = itertools.cycle(
            itertools.product((csv.QUOTE_MINIMAL, csv.QUOTE_ALL), (header, header and header.upper()))
        )
        for (form, save), (quoting, names) in zip(
            SAVED.items(), itertools.islice(styles, ",;\t".index(delimiter), None)
        ):
            text = spelt(names, rows, delimiter=delimiter, quoting=quoting)
            assert read(task, save(text)) == reference, (form, text)
        text = spelt(header, rows, delimiter=delimiter)
        padded = text.replace("\n", f"{delimiter * 2}\n") + f"{delimiter * 3}\n"
        assert read(task, f"sep={delimiter}\n{padded}") == reference, padded


@pytest.mark.parametrize("header", ["path,label", None])
def test_whole_numbers_with_exponents_stay_classes(header):
    assert read(C, spelt(header, [(path, f"{n:.18e}") for n, path in enumerate(FILES)]))[0] == ["0", "1", "2"]


@pytest.mark.parametrize("kind", LISTS)
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=15)
@given(
    st.integers(0, 40),
    st.sampled_from([*",;\t|\n\"'[]{}²\0", "", "-1", "nan", "1e999", "9" * 30, "train", "label", ".jpg"]),
    st.sampled_from([None, "class", "multilabel", "value"]),
)
def test_damage_is_read_or_explained(kind, at, junk, target):
    task, header, rows, _ = LISTS[kind]
    parts = re.findall(r"(?s)[\w./]+|.", spelt(header, rows))
    parts[at % len(parts)] = junk
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(d.DataModulesError):
        read(task, "".join(parts), target=target)


@pytest.mark.parametrize(
    "text",
    [
        "A title\n\npath;label\na.jpg;cat\nb.jpg;dog\n",
        'a.jpg,"cat"\nb.jpg,"dog"\n',
        "a1 cat\nb2 dog\n",
        '{"path": "a.jpg", "label": "cat"}\n{"path": "b.jpg", "label": "dog"}',
        '{"cat": ["a.jpg"], "dog": ["b.jpg"]}',
        '{"version": 1, "data": {"a": {"label": "cat"}, "b": {"label": "dog"}}}',
    ],
)
def test_a_dialect_is_plain_data_that_reads_the_same_table(text):
    Path("list.txt").write_text(text)
    inferred = open_table(LocalFiles("."), "list.txt", known=["path"])
    stated = Dialect(**json.loads(json.dumps(dataclasses.asdict(inferred.dialect))))
    for table in inferred, read_table(LocalFiles("."), "list.txt", stated):
        assert [column.to_pylist() for column in table.columns.values()][1:] == [["cat", "dog"]]


def test_a_stated_dialect_is_obeyed():
    Path("list.csv").write_bytes("a.jpg:föx\n".encode("cp1252"))
    dialect = Dialect(encoding="cp1252", separator=":", names=["path", "label"])
    assert read_table(LocalFiles("."), "list.csv", dialect).columns["label"].to_pylist() == ["föx"]
    for wrong in {"encoding": "klingon"}, {"separator": "::"}, {"separator": ""}, {"skip": 5, "names": ()}:
        with pytest.raises(d.DataError, match=r"list\.csv"):
            read_table(LocalFiles("."), "list.csv", dataclasses.replace(dialect, **wrong))
