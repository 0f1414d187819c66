"""A fixture for the tests that find samples."""

from dataclasses import replace

import numpy as np
import pytest

from datamodules.discovery import data as discovery
from datamodules.samples.table import Paths
from datamodules.tasks import catalog_reader, data_lookup

DESCRIBING = {"columns": {}, "mask_folders": {}} | dict.fromkeys(
    ("layout", "label_separator", "time_unit", "camera_pattern", "box_format")
)


def facts(table):
    return (
        list(Paths(table)),
        (table.digest(), table.names, table.naming, table.codes, table.class_ids),
        {name: repr(np.asarray(column).tolist()) for name, column in table.columns.items() if name != "store"},
        {name: repr(column.to_pylist()) for name, column in table.cells.items()},
        {name: list(Paths(files)) for name, files in table.linked.items()},
    )


def described(found):
    splits = [(split, name, facts(table)) for split, sets in found.splits.items() for name, table in sets.items()]
    return splits, found.classes


@pytest.fixture(autouse=True)
def manifests_read_back(monkeypatch, tmp_path_factory):
    """Whatever files a test reads, their saved manifest must give the same samples with discovery switched off."""

    def find(source, asked, *, cache, **settings):
        found = data_lookup.find(source, asked, cache=cache, **settings)
        if not found.manifest.objects:
            found.manifest.save(path := tmp_path_factory.getbasetemp() / "manifests" / "saved.yaml")
            with monkeypatch.context() as patch:
                patch.setattr(data_lookup, "discover", None)
                patch.setattr(data_lookup, "class_rule", None)
                patch.setattr(discovery, "with_targets", None)
                patch.setattr(data_lookup, "warn", lambda text: None)
                plain = {"root": None, "classes": None, "exclude": None, "cache": path.parent}
                again = data_lookup.find(path, replace(asked, **DESCRIBING), **plain)
            assert described(again) == described(found), path.read_text()
            assert again.manifest.text(path.parent) == path.read_text()
        return found

    monkeypatch.setattr(catalog_reader, "find", find)
