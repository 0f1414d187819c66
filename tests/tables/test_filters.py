import datetime

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import datamodules as d
from datamodules.storage.stores import LocalFiles
from datamodules.tables.filters import Filter
from datamodules.tables.reading import read_table
from datamodules.tables.table import Dialect

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "row": range(60),
        "similarity": np.where(np.arange(60) % 7, RNG.random(60).round(2), np.nan),
        "width": RNG.choice([9, 80, 700], 60),
        "id": 2**60 + np.arange(60),
        "code": RNG.choice(["007", "7", "de"], 60),
        "safe": RNG.random(60) < 0.5,
        "day": [datetime.date(2020, 1, 1 + at % 20) for at in range(60)],
    }
)
FILTERS = [
    *([("similarity", operator, 0.28)] for operator in ("==", "=", "!=", "<", "<=", ">", ">=")),
    [("width", ">", 10), ("safe", "==", True)],
    [["width", ">=", 79.5]],
    [[("width", "in", {9, 700}), ("code", "!=", "7")], [("similarity", "not in", [0.5])]],
    [("code", "in", np.array(["007", "de"]))],
    [("id", "==", 2**60 + 3)],
    [("width", "in", range(100)), ("row", "not in", [])],
    [("day", "<", datetime.date(2020, 1, 5))],
    (pc.field("similarity") > 0.28) & ~pc.field("code").isin(["007"]) | (pc.field("width") == 9),
    pc.field("similarity").is_null() | (pc.field("similarity") > 0.9),
    pc.field("code") == "007",
]


@pytest.mark.parametrize("filters", FILTERS, ids=range(len(FILTERS)))
def test_the_rows_are_those_that_pandas_keeps_from_parquet_and_from_text_too(filters):
    FRAME.to_parquet("t.parquet")
    FRAME.to_csv("t.csv", index=False)
    expected = pd.read_parquet("t.parquet", filters=filters)["row"].tolist()
    for table in (pq.read_table("t.parquet"), read_table(LocalFiles("."), "t.csv", Dialect()).columns):
        assert np.flatnonzero(Filter.of(filters).mask(table, "t")).tolist() == expected


def test_a_filter_is_named_by_all_of_its_values():
    for make in (lambda values: pc.field("a").isin(values), lambda values: [("a", "in", np.array(values))]):
        first, same, other = (Filter.of(make([*range(900), middle, *range(900)])) for middle in (1, 1, 2))
        assert first == same != other and repr(first) == repr(same) != repr(other)


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        ([("simlarity", ">", 0)], "'simlarity', which t lacks. Did you mean 'similarity'"),
        (pc.field("simlarity") > 0, "Did you mean 'similarity'"),
        ([("similarity", ">", "0.2")], "compares 'similarity' with '0.2'.* the type double"),
        ([("code", ">", 3)], "compares 'code' with 3.* holds 'de'"),
        (pc.field("code") > 3, "does not fit the columns of t"),
        ([("width", "=>", 3)], "the operator '=>'"),
        ([("code", "in", "de")], "'in' takes a list"),
        ([("code", "==", ["de"])], "'==' takes one value"),
        *((shape, "Give a list of") for shape in ("width > 3", ("width", ">", 3), [("width", ">")], [[]])),
    ],
)
def test_mistakes_are_named(filters, message):
    with pytest.raises(d.SettingError, match=message):
        Filter.of(filters).mask(pa.table(FRAME), "t")
