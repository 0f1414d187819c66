"""Recognising a layout, and the steps that the templates share."""

import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from datamodules.discovery.class_tables import class_rule
from datamodules.discovery.drafts import Draft, Found, Search, each, remarking
from datamodules.errors import DataError, DataNotFoundError, some
from datamodules.samples.table import Note
from datamodules.storage.stores import Store

GAP = r"[\s,;]+"


@dataclass(frozen=True)
class Layout:
    """
    Attributes:
        marker: A pattern that the name of one of its files or folders matches.
        template: Takes the store, the matching keys and the request, and gives each split's sources.
        confirm: For a marker that other data could have too, a look inside the file.
    """

    marker: str
    template: Callable[[Store, list[str], Search], Found]
    confirm: Callable[[Store, str], bool] | None = None


def draft_layout(store: Store, keys: list[str], request: Search, *, given: bool = False) -> Found | None:
    """None if no layout has its marker among `keys`. A file that is `given` for a named layout needs none."""
    chosen, matches = request.layout in request.layouts, dict[str, list[str]]()
    for name, layout in request.layouts.items() if request.layout != "folders" else ():
        if not chosen or name == request.layout:
            marked = [key for key in keys if re.fullmatch(layout.marker, posixpath.basename(key), re.I)]
            marked = [key for key in marked if chosen or not layout.confirm or layout.confirm(store, key)]
            matches |= {name: keys} if chosen and given else {name: marked} if marked else {}
    if chosen and not matches:
        pattern = request.layouts[request.layout or ""].marker
        raise DataNotFoundError(f"layout={request.layout!r} needs a file named like {pattern} in {store.root}.")
    if len(matches) > 1:
        raise DataError(
            f"{store.root} has the files of {' and '.join(matches)}. Choose one, as in layout={min(matches)!r}."
        )
    if not matches:
        return None
    name, marked = matches.popitem()
    found = request.layouts[name].template(store, marked, request)
    found = each(found, lambda draft: replace(draft, published=draft.published or store.root))
    return remarking(found, [Note("read", f"{store.root}: the layout {name}, from {some(marked, 3)}")])


def table(store: Store, key: str, request: Search, **rules: Any) -> dict[str, Any]:
    return {"table": request.reader.places.keep_file(store, key), **rules}


def listed(store: Store, key: str, request: Search, **rules: Any) -> Draft:
    """The files that the list at `key` names, found under `root` or else anywhere in the list's store."""
    return Draft({"root": (request.root or store).root} | table(store, key, request)).but(**rules)


def names(column: str, **steps: Any) -> dict[str, Any]:
    """A label whose cells are class names as they stand, even if they are numbers."""
    return {"column": column, **steps, "as": "names"}


def classes_in(store: Store, key: str | None, request: Search) -> dict[str, Any] | None:
    return None if key is None else class_rule(store, key, request.reader.places)


def files_beside(store: Store, key: str) -> dict[str, str]:
    """The keys in the same folder, by their lower-case names."""
    folder = posixpath.dirname(key)
    found = dict(store.folders([folder])).get(folder, [])
    return {name.lower(): posixpath.join(folder, name) for name in sorted(found)}


def beside(store: Store, key: str, name: str) -> str:
    found = files_beside(store, key).get(name.lower())
    if found is None:
        raise DataNotFoundError(f"{store.locate(key)} needs {name} beside it. Copy it from the same download.")
    return found


def only(store: Store, keys: list[str], what: str) -> str:
    if len(keys) > 1:
        raise DataError(f"{store.root} has {what}: {some(keys)}. Pass one of them as `data`.")
    return keys[0]


def never(store: Store, key: str) -> bool:
    """For a second name of a layout."""
    return False
