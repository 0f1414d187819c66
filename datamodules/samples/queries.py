"""Which rows of retrieval data are queries, and which are the gallery."""

import numpy as np

from datamodules.errors import DataError, SettingError
from datamodules.samples.table import Samples, Splits, concatenate

ROLES = ("query", "gallery")


def split_by_flags(splits: Splits) -> Splits:
    """In a table with flags and no split column, rows with neither flag are for training."""
    if ("query" in splits) != ("gallery" in splits):
        raise DataError(f"The data has the splits {', '.join(splits)}. Give both query and gallery, or neither.")
    if list(splits) != ["train"] or len(splits["train"]) != 1:
        return splits
    (table,) = splits["train"].values()
    if not (flags := [table.columns[role] for role in ROLES if role in table.columns]):
        return splits
    flagged = np.any(flags, axis=0) | (len(flags) == 1)
    return {name: {name: table.take(rows)} for name, rows in (("train", ~flagged), ("test", flagged)) if rows.any()}


def scored_tables(splits: Splits) -> dict[str, Samples]:
    """Single "val" and "test" tables whose rows are marked with their roles, and the test set's rows in each role.

    The test set never stands in for "val", as checkpoints and early stopping would then be chosen on it.
    """
    for split in {"val", "test", *ROLES} & splits.keys():
        if len(splits[split]) > 1:
            raise SettingError(
                f"Retrieval takes one {split} set, not {list(splits[split])}. Use a DataModule for each."
            )
    tables = {
        split: _with_roles(concatenate(list(sets.values()))) for split, sets in splits.items() if split != "predict"
    }
    if "query" in tables:
        test = concatenate(
            [tables[role].with_columns(query=role == "query", gallery=role == "gallery") for role in ROLES]
        )
    elif "test" in tables or "val" in tables:
        test = tables.get("test") or tables["val"]
    elif "train" in tables:
        test = tables["train"].with_columns(query=True, gallery=True)
    else:
        return {}
    arranged = {"test": test} | {role: test.take(test.columns[role]) for role in ROLES}
    if "val" in tables:
        arranged["val"] = tables["val"]
    if not len(arranged["query"]) or not len(arranged["gallery"]):
        raise DataError(
            f"The data has {len(arranged['query'])} queries and {len(arranged['gallery'])} gallery images. "
            "Flag some of each."
        )
    return arranged


def _with_roles(table: Samples) -> Samples:
    """With one flag, the other is its opposite. With none, every row is both."""
    query, gallery = (table.columns.get(role) for role in ROLES)
    return table.with_columns(
        query=query if query is not None else True if gallery is None else ~gallery,
        gallery=gallery if gallery is not None else True if query is None else ~query,
    )
