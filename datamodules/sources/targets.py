"""The label cells of every source, read."""

from collections.abc import Sequence
from dataclasses import replace

from datamodules.discovery.targets import infer_targets
from datamodules.samples.targets import YES_OR_NO, Cells, marked, read_labels  # noqa: F401
from datamodules.sources.request import Found, Request


def settle(sources: Sequence[Found], request: Request) -> list[Found]:
    tables = [table for found in sources for table in found.values()]
    parts = {
        table: Cells(
            table.written.schema.metadata[b""].decode(),
            dict(zip(table.written.column_names, table.written.columns)),
            table.key,
            table.names if table.naming == "given" else (),
            table.written.schema.metadata.get(b"separator", b"").decode(),
        )
        for table in tables
        if table.written is not None
    }
    targets = infer_targets(
        list(parts.values()),
        target=request.target,
        separator=request.label_separator,
        classes=request.classes,
        retrieval=request.retrieval,
        cameras=any("camera" in table.columns for table in tables),
        valued=any(table.values is not None for table in tables),
        chosen="label" in request.columns,
    )
    read = {}
    for (table, cells), target in zip(parts.items(), targets):
        labels = read_labels(cells, target)._asdict()
        read[table] = replace(table, labels=labels.pop("codes"), written=None, **labels)
    return [{split: read.get(table, table) for split, table in found.items()} for found in sources]
