"""Columns that are asked for and that files lack may be in a table beside their shard, or in `.json` members."""

from datamodules.discovery.drafts import Draft, Search
from datamodules.samples.formats import sidecar_of
from datamodules.samples.schema import as_list
from datamodules.storage.archives import Archive
from datamodules.storage.names import suffix
from datamodules.storage.stores import Store


def sidecar_columns(store: Store, request: Search) -> list[str]:
    """Those of the table beside a shard, if it has one that names its samples."""
    if not isinstance(store, Archive) or not store.files.offers(sidecar_of(store, "parquet")):
        return []
    names = list(request.reader.sidecar(store, "parquet").columns)
    return names if "key" in names else []


def with_asked_columns(store: Store, draft: Draft, request: Search) -> Draft:
    """It changes no label, split or group."""
    asked = {*request.kept, *request.filters.columns}
    if not asked or draft.doubts or draft.source.keys() & {"table", "described_by"}:
        return draft
    if not (lacking := asked - request.reader.rows(draft.source).table.columns.keys()):
        return draft
    if beside := lacking.intersection(sidecar_columns(store, request)):
        draft, lacking = draft.but(sidecar="parquet"), lacking - beside
    endings = as_list(draft.source.get("members"))
    if lacking.isdisjoint(request.filters.columns) or "json" in endings:
        return draft
    has_records = any(suffix(name) == "json" for names in request.other_files(store).values() for name in names)
    return draft.but(members=[*endings, "json"]) if has_records else draft
