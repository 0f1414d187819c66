"""Which column of a table has the captions, how a cell holds several, and which rows show the same image."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

from datamodules.discovery.drafts import Draft, Search, doubt
from datamodules.discovery.roles import Roles
from datamodules.errors import MediaError
from datamodules.samples import rules
from datamodules.samples.captions import IMAGE_IDS, listed_in, usual_columns
from datamodules.samples.rules import Rows
from datamodules.samples.schema import Rule, Source, as_list
from datamodules.samples.table import Paths
from datamodules.storage.names import MEDIA_ENDING, normal
from datamodules.tables.cells import NUMBER, all_match, filled, is_list, is_text, matching, whole
from datamodules.tables.table import Table

TEXT_MEMBERS = ("txt", "caption")
_GLANCED = 100
_COMPARED = 3
_IN_A_TOKEN_FILE = r"#\d+$"


def with_caption_column(table: Table, request: Search) -> Search:
    """It is named before any other role is sought, as a caption may read like a path or a split."""
    found = usual_columns(table.columns) if request.captions else []
    return request.with_columns(caption=found[0]) if found else request


def caption_rules(roles: Roles, request: Search) -> Source:
    """Without a usual name, the captions are the one column of text that is left."""
    table, names = roles.table, as_list(request.columns.get("caption"))
    choices = [own[0] if len(own) == 1 else own for own in usual_columns(table.columns)]
    if "caption" not in roles.named:
        names = choices = [] if "caption" in request.columns else [n for n in roles.spare if _holds_words(table, n)]
        names = names[:1]
    elif len(names) == 1:
        names = [roles.named["caption"]]
    if len(choices) > 1 and "caption" not in request.reader.request.columns:
        text = f"{table.where} has the columns {choices}. Say which has the captions: columns={{'caption': ...}}."
        roles.doubts.append(doubt("caption", choices, text))
    source: Source = {"caption": names if len(names) > 1 else _rule(roles, names[0])} if names else {}
    if "path" in roles.named and all_match(table.text(roles.named["path"]), f".+{_IN_A_TOKEN_FILE}"):
        source["path"] = {"column": roles.named["path"], "replace": [_IN_A_TOKEN_FILE, ""]}
    return source


def _holds_words(table: Table, name: str) -> bool:
    kind = table.columns[name].type
    if not is_text(kind.value_type if is_list(kind) else kind) or name in table.stores:
        return False
    return not all_match(table.text(name, _GLANCED), rf"{NUMBER}|https?://\S*|.*{MEDIA_ENDING}|")


def _rule(roles: Roles, name: str) -> Rule:
    table = roles.table
    if not is_text(table.columns[name].type) or not len(cells := table.text(name).filter(filled(table.text(name)))):
        return name
    if all(listed_in(cell) for cell in cells[:_GLANCED].to_pylist() if cell != "[]"):
        return {"column": name, "as": "list"}
    # Paragraphs have empty lines between them, and a caption that merely wraps is rare.
    is_own_file = name in TEXT_MEMBERS and "path" not in roles.named
    several = is_own_file and matching(cells, r"(?s).*\n.*").mean() > 0.5
    return {"column": name, "as": "lines"} if several and not matching(cells, r"(?s).*\n\s*\n.*").any() else name


def with_shared_images(draft: Draft, request: Search) -> Draft:
    """The rows of one file become one sample. Rows that each hold a copy of an image are told by its id."""
    rows = request.reader.rows(draft.source)
    if not len(rows.files):
        return draft
    keys = whole(rows.files.keys)
    if len(keys.unique()) < len(keys) and len(set(Paths(rows.files))) < len(keys):
        return draft.but(repeats="join")
    rule = next((rule for rule in _ids(rows) if _repeats_with_copies(rule, rows)), None)
    return draft.but(image_id=rule, group=draft.source.get("group", rule))


def _ids(rows: Rows) -> Iterator[Rule]:
    yield from (name for name in rows.table.columns if normal(name) in (*IMAGE_IDS, "filename", "url", "imageurl"))
    if rows.table.stores:  # the key of an image inside a table ends in its file's name
        yield {"pattern": "/(.+)"}


def _repeats_with_copies(rule: Rule, rows: Rows) -> bool:
    cells: Any = rules.as_bytes(rules.value(rule, rows.table, rows.files)).fill_null(b"")
    firsts = pc.index_in(cells, cells).to_numpy()
    later = np.flatnonzero((firsts != np.arange(len(cells))) & filled(cells))
    files, compared = rows.files, later[:: -(-len(later) // _COMPARED) or 1].tolist()
    with contextlib.suppress(MediaError):
        contents = ([bytes(files.store(at).read(files.key(at))) for at in (row, firsts[row])] for row in compared)
        return bool(compared) and all(own == first for own, first in contents)
    return False
