"""Lists that name their files by URL."""

import itertools
import re
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.samples.matching import Finder, as_keys
from datamodules.samples.table import Samples, no_labels
from datamodules.storage.addresses import is_web
from datamodules.storage.opening import open_files
from datamodules.storage.stores import ByKey, hash_keys
from datamodules.storage.web import WebFiles
from datamodules.tables.cells import matching, shown
from datamodules.tables.table import Table

_URL = r"[a-z][a-z0-9+]+://"
# The parts of a query with which S3, CloudFront, Google, Azure and most others sign or date an address.
_SIGNING = (
    r"(?i)[?&](x-amz-[^=&]*|x-goog-[^=&]*|[^=&]*(signature|token|expires|accesskeyid|accessid)|key-pair-id|policy|"
    r"keyname|hmac|exp|md5|sig|s[a-z]|s[kir][a-z]{1,3}|spr)=[^&]*"
)


def has_urls(paths: Any) -> bool:
    found = paths.filter(pc.match_substring(paths, "://"))
    return bool(len(found) and (matching(found, f"(?s){_URL}.*") & ~matching(found, "(?s)file://.*")).any())


def unsigned(paths: Any, where: str) -> Any:
    plain = pc.replace_substring_regex(paths, rf"^({_URL})[^/]*@", r"\1")
    plain = pc.replace_substring_regex(plain, r"(?s)^(https?://[^?]*)\?.*", r"\1")
    if not plain.equals(paths):
        _check_told_apart(paths, plain, where)
    return plain


def remote_files(paths: Any, table: Table, finder: Finder) -> Samples:
    where, options = table.where, finder.places.options
    plain = unsigned(paths, where)
    signed = np.asarray(pc.not_equal(paths, plain))
    first = next(iter(plain.filter(matching(plain, f"(?s){_URL}.*"))[:1].to_pylist()))
    alike = "https?://" if is_web(first) else re.escape("/".join(first.split("/")[:3]) + "/")
    if not (same := matching(plain, f"(?s){alike}.*")).all():
        raise DataError(
            f"{where} names files in two kinds of place: {first!r} and {shown(plain[same.argmin().item()])}. "
            "Give a list for each, as in data={'train': [first, second]}."
        )
    ends = (end.as_py().split("/")[:-1] for end in pc.min_max(plain).values())
    root = "/".join(part for part, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(*ends)))
    root = root if root.count("/") > 1 else ""  # on several servers, a key is a whole URL
    keys = pc.utf8_slice_codeunits(plain, len(root) + bool(root))
    if not is_web(first):
        if signed.any():
            raise DataError(f"{where} has credentials in URLs such as {first}. Give them in `storage_options`.")
        store = open_files(root, options)
        return finder.match(Samples((store,), as_keys(keys), no_labels(len(keys))), table, {})
    keys = keys.cast(pa.large_binary())
    addresses = ByKey(hash_keys(keys.filter(signed).to_pylist()), paths.filter(signed)) if signed.any() else None
    files = Samples((WebFiles(root, options, addresses),), pa.chunked_array([keys]), no_labels(len(keys)))
    return finder.match(files, table, {}, listed=False)


def _check_told_apart(paths: Any, plain: Any, where: str) -> None:
    """A file is known by its URL without the query, so that a new signature leaves it the same file."""
    queries = pc.replace_substring(pc.replace_substring_regex(paths, _SIGNING, ""), "?", "&")
    kinds = pa.table({"url": plain, "query": queries}).group_by("url").aggregate([("query", "count_distinct")])
    if len(several := kinds.filter(pc.greater(kinds["query_count_distinct"], 1))):
        raise DataError(
            f"{where} names {several['url'][0].as_py()} with several queries, which may be different files. A query "
            "can only sign an address. Give each file a path of its own, or download the files."
        )
