"""The published layouts of captioned images. Each names the files that count, among others that list the images too."""

import posixpath
import re
from dataclasses import replace

from datamodules.discovery.captions import from_lists
from datamodules.discovery.drafts import Found, Search, remarking
from datamodules.discovery.layouts.common import Layout, files_beside, listed, only
from datamodules.discovery.lists import draft_list
from datamodules.samples.table import unused
from datamodules.storage.stores import Store

_ONE_IMAGE = r"\.(?i:jpg)#\d+$"


def _with_images(store: Store, request: Search) -> Search:
    """A folder such as `annotations` lies beside the images."""
    apart = re.search("(?i)annotation|caption|text", posixpath.basename(store.root))
    if request.root is not None or not apart or store.remote or request.reader.media(store):
        return request
    return replace(request, root=request.reader.places.store(posixpath.dirname(store.root)))


def _coco(store: Store, keys: list[str], request: Search) -> Found:
    request = _with_images(store, request)
    return from_lists(store, keys, request) if "/" in keys[0] or keys[1:] else draft_list(store, keys[0], request)


def _karpathy(store: Store, keys: list[str], request: Search) -> Found:
    return draft_list(store, only(store, keys, "several of Karpathy's files"), _with_images(store, request))


def _flickr8k(store: Store, keys: list[str], request: Search) -> Found:
    """As published, the token file has captions for a file `2258277193_586949ec62.jpg.1`, which does not exist."""
    key, request = only(store, keys, "several token files"), _with_images(store, request)
    whole = listed(store, key, request).but(
        dialect={"separator": "\t", "names": ["path", "caption"], "plain_quotes": True},
        rows={"column": "path", "pattern": _ONE_IMAGE},
        path={"column": "path", "replace": [r"#\d+$", ""]},
        caption="caption",
        repeats="join",
    )
    lists = [
        other for name, other in files_beside(store, key).items() if re.fullmatch(r"flickr_8k\.\w+images\.txt", name)
    ]
    odd = len(request.reader.table(whole.source)) - len(request.reader.rows(whole.source).table)
    note = unused(f"{odd:,} lines of {store.locate(key)}, which name no .jpg file.")
    return remarking(from_lists(store, lists, request, whole), [note] * bool(odd))


LAYOUTS = {
    "coco": Layout(r"captions_(train|val)\d*\.json", _coco),
    "karpathy": Layout(r"dataset_(coco|flickr8k|flickr30k)\.json", _karpathy),
    "flickr8k": Layout(r"Flickr8k\.token\.txt", _flickr8k),
}
