"""A file as a table."""

from datamodules.storage.stores import Store
from datamodules.tables.coco_captions import read_coco_captions
from datamodules.tables.delimited import read_delimited
from datamodules.tables.documents import read_document, read_json_lines
from datamodules.tables.parquet import read_parquet
from datamodules.tables.table import Dialect, Table
from datamodules.tables.text import parse_json, read_utf8

SUFFIXES = ("csv", "tsv", "txt", "lst", "list", "token", "json", "jsonl", "ndjson", "parquet")


def read_table(store: Store, key: str, dialect: Dialect) -> Table:
    if dialect.format == "parquet":
        return read_parquet(store, key)
    data, where = read_utf8(store, key, dialect.encoding), store.locate(key)
    if dialect.format == "coco_captions":
        return read_coco_captions(parse_json(data.decode(), where), where)
    if dialect.format in ("json", "coco"):
        return read_document(parse_json(data.decode(), where), where, dialect)
    return (read_json_lines if dialect.format == "jsonl" else read_delimited)(data, where, dialect)
