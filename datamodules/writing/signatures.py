"""Takes the credentials out of URLs among the user's own cells, and leaves the rest of those as it is."""

import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from torch.utils._pytree import tree_map_only

_PASSWORD = re.compile(r"(?<=://)[^/\s?]*@")
_QUERY = re.compile(r"""\?[^\s'"]*""")
_SIGNED = re.compile(
    r"[?&;]([^=&]*(sig|key|secret|token|pass|auth|credential|hmac|expires)[^=&]*|s|st|exp|md5)=|[^?&=]{16}", re.I
)
"""A parameter that is named like a credential, or long enough to be one. `watch?v=ID` has neither."""


def unsigned(cell: Any) -> Any:
    return tree_map_only(str, _unsigned, cell)


def _unsigned(text: str) -> str:
    before, mark, rest = text.partition("://")
    rest = _QUERY.sub(lambda query: "" if _SIGNED.search(query[0]) else query[0], rest)
    return before + _PASSWORD.sub("", mark + rest)


def unsigned_column(column: Any) -> Any:
    """Of an Arrow array."""
    if pa.types.is_primitive(column.type):
        return column
    text = pa.types.is_string(column.type) or pa.types.is_large_string(column.type)
    if text and not pc.any(pc.match_substring(column, "://")).as_py():
        return column
    cells = list(map(unsigned, given := column.to_pylist()))
    return column if cells == given else pa.array(cells, column.type)  # pyarrow 18 cannot make every type from cells
