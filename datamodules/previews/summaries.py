"""A DataModule in a few lines."""

import html
import os
from collections.abc import Callable, Mapping
from typing import Any

from datamodules import compiled
from datamodules.errors import DataModulesError, redact, some
from datamodules.loading.position import Course
from datamodules.samplers.base import Sampler
from datamodules.samplers.nesting import changes_size
from datamodules.samples.catalog import Catalog
from datamodules.samples.request import Request
from datamodules.settings import Size

Rows = list[tuple[str, str]]


def name_of(data: Any) -> str:
    if isinstance(data, Mapping):
        return "{" + ", ".join(f"{key!r}: {name_of(value)}" for key, value in data.items()) + "}"
    return repr(redact(os.fspath(data))) if isinstance(data, str | os.PathLike) else type(data).__name__


def as_text(title: str, rows: Rows) -> str:
    return "\n".join([title, *(f"  {name:<8} {text}" for name, text in rows)])


def as_html(title: str, make_rows: Callable[[], Rows]) -> str:
    try:
        rows = make_rows()
    except DataModulesError as error:
        rows = [("error", str(error))]
    cell = '<{0} style="text-align:left">{1}</{0}>'.format
    body = "".join(f"<tr>{cell('th', name)}{cell('td', html.escape(text))}</tr>" for name, text in rows)
    return f"<b>{html.escape(title)}</b><table>{body}</table>"


def of_data(catalog: Catalog, request: Request) -> Rows:
    rows = []
    for split in sorted(catalog.splits(), key=(*request.splits, "distractors").index):
        if split == "test" and "query" in catalog:  # it is the queries and the gallery together
            continue
        sets = catalog.sets(split)
        if catalog.is_stream(split):
            rows.append((split, "a stream"))
            continue
        parts = f" ({', '.join(f'{name} {len(part):,}' for name, part in sets.items())})" if len(sets) > 1 else ""
        rows.append((split, f"{sum(map(len, sets.values())):,} {request.sample_noun}{parts}"))
    if "train" in catalog and "val" not in catalog:
        rows.insert(1, ("val", "none; add a val folder, or hold data out with val_split=0.1"))
    if catalog.classes:
        counts = (
            catalog.table("train").label_counts() if "train" in catalog and not catalog.is_sharded("train") else None
        )
        empty = int((counts == 0).sum()) if counts is not None and counts.any() else 0
        lacking = f"; {empty:,} with no training sample" if empty else ""
        rows.append(("classes", f"{len(catalog.classes):,}: {some(catalog.classes)}{lacking}"))
    return rows + catalog.understood()


def of_training(sampler: Sampler, make_course: Callable[[], Course], devices: int) -> Rows:
    try:
        feed = make_course().feed()
    except DataModulesError as error:  # the other splits may still be of use
        return [("sampler", repr(sampler)), ("steps", f"none. {error}")]
    batch = f"batches of {', '.join(map(str, feed.batch_sizes))}" + (f" over {devices} devices" if devices > 1 else "")
    batch += " at the base size" if changes_size(sampler) else ""
    steps = "unknown" if feed.length is None else f"{feed.length:,}"
    return [("sampler", repr(sampler)), ("steps", f"{steps} an epoch, in {batch}")]


def of_loading(size: Size, workers: int, cache: str | None, *, tuned: bool) -> Rows:
    cached = f", {cache} cache" if cache else ""
    loading = f"{size[0]} x {size[1]} pixels, num_workers={workers} a device{' (auto)' * tuned}{cached}"
    return [("loading", loading), ("JPEGs", compiled.describe())]
