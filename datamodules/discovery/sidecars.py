"""Columns that are asked for and that files lack may be in a table beside their shard, or in `.json` members."""

from datamodules.discovery.drafts import Draft, Search
from datamodules.samples.formats import sidecar_of
from datamodules.samples.schema import as_list
from datamodules.storage.archives import Archive
from datamodules.storage.names import suffix
from datamodules.storage.stores import Store


def with_asked_columns(store: Store, draft: Draft, request: Search) -> Draft:
    """It changes no label, split or group."""
    asked = {*request.kept, *request.filters.columns}
    if not asked or draft.doubts or draft.source.keys() & {"table", "described_by"}:
        return draft
    if not (lacking := asked - request.reader.rows(draft.source).table.columns.keys()):
        return draft
    if isinstance(store, Archive) and store.files.offers(sidecar_of(store, "parquet")):
        columns = request.reader.sidecar(store, "parquet").columns
        if "key" in columns and lacking & columns.keys():
            draft, lacking = draft.but(sidecar="parquet"), lacking - columns.keys()
    endings = as_list(draft.source.get("members"))
    if lacking.isdisjoint(request.filters.columns) or "json" in endings:
        return draft
    has_records = any(suffix(name) == "json" for names in request.other_files(store).values() for name in names)
    return draft.but(members=[*endings, "json"]) if has_records else draft
