"""Which gallery images count as a query's matches, and which are removed before ranking."""

from abc import ABC, abstractmethod
from collections import defaultdict

import numpy as np

from datamodules.errors import DataError, SettingError, some
from datamodules.samples.table import Paths, Samples
from datamodules.storage.names import stem

_GRADES = {
    "oxford": (("good", "ok", "easy", "hard"), ("junk",)),
    "easy": (("easy",), ("junk", "hard")),
    "medium": (("easy", "hard"), ("junk",)),
    "hard": (("hard",), ("junk", "easy")),
}
REVISITED = ("easy", "medium", "hard")
PROTOCOLS = {
    "class": "any image of the same class matches; no cameras",
    "reid": "the same person on another camera matches",
    "oxford": "good and ok images match",
    "easy": "revisited: easy images match",
    "medium": "revisited: easy and hard images match",
    "hard": "revisited: hard images match",
}
_CAMERA_FIX = "Set `camera_pattern`, add a `camera` column, or choose `protocol`: 'class' ignores cameras."


class Protocol(ABC):
    name: str
    is_one_set = False
    """Whether the queries are the gallery's own images, in its order."""
    twins: np.ndarray | None = None
    """Each query's own position in the gallery, or -1, where the files say so."""
    queries: int
    gallery: int

    @abstractmethod
    def judge(self, query: int) -> tuple[np.ndarray, np.ndarray]:
        """The gallery positions of a query's matches, and of the images to remove."""

    def variants(self) -> dict[str, "Protocol"]:
        """Other protocols whose scores are customarily reported alongside."""
        return {}


class _ByLabel(Protocol):
    """The same class. Under "reid", views that are not known to be from another camera are removed, as is person -1."""

    def __init__(self, name: str, query: Samples, gallery: Samples) -> None:
        self.name, self.queries, self.gallery = name, len(query), len(gallery)
        if query.labels.ndim == 2:
            raise DataError("Retrieval needs one label for each image, but the data has several. Give each one.")
        if not (np.isin(query.labels, gallery.labels) & (query.labels >= 0)).any():
            found = [
                some([table.names[label] for label in table.used_labels()]) or "none" for table in (query, gallery)
            ]
            raise DataError(
                f"The queries and the gallery share no label (queries: {found[0]}; gallery: {found[1]}). "
                "Spell the labels alike in both."
            )
        self._labels, self._order = query.labels, np.argsort(gallery.labels, kind="stable")
        self._sorted = gallery.labels[self._order]
        self._cameras = query.column("camera"), gallery.column("camera")
        asked, held = _identities(query), _identities(gallery)
        positions = {path: at for at, path in enumerate(held)}
        self.twins: np.ndarray = np.array([positions.get(path, -1) for path in asked], np.int64)
        self.is_one_set = asked == held
        self._junk = np.array([], int)
        if name == "reid":
            self._junk = np.flatnonzero(gallery.labels == (gallery.names.index("-1") if "-1" in gallery.names else -2))

    def judge(self, query: int) -> tuple[np.ndarray, np.ndarray]:
        label, itself = self._labels[query], self.twins[query]
        same = self._order[
            self._sorted.searchsorted(label) : self._sorted.searchsorted(label, "right") if label >= 0 else 0
        ]
        removed = same == itself
        if self.name == "class":
            return same[~removed], same[removed]
        camera, others = self._cameras[0][query], self._cameras[1][same]
        removed |= (others == camera) | (others < 0) | (camera < 0) | np.isin(same, self._junk)
        return same[~removed], np.concatenate([same[removed], self._junk])


class Unjudged(Protocol):
    """For queries without labels, which can be searched but not scored."""

    def __init__(self, queries: int, gallery: int) -> None:
        self.name, self.queries, self.gallery = "class", queries, gallery

    def judge(self, query: int) -> tuple[np.ndarray, np.ndarray]:
        return np.zeros(0, int), np.zeros(0, int)


class _ByTruth(Protocol):
    def __init__(self, name: str, truths: np.ndarray, positions: dict[str, list[int]], gallery: int) -> None:
        self.name, self.queries, self.gallery = name, len(truths), gallery
        self._truths, self._positions = truths, positions

    def judge(self, query: int) -> tuple[np.ndarray, np.ndarray]:
        matches, removed = (
            {
                at
                for grade in grades
                for name in self._truths[query].get(grade, ())
                for at in self._positions.get(name, ())
            }
            for grades in _GRADES[self.name]
        )
        return np.array(sorted(matches - removed), int), np.array(sorted(removed), int)

    def variants(self) -> dict[str, Protocol]:
        names = REVISITED if self.name in REVISITED else ()
        return {name: _ByTruth(name, self._truths, self._positions, self.gallery) for name in names}


class Among(Protocol):
    """A protocol for only some of its queries and gallery images."""

    def __init__(self, whole: Protocol, queries: np.ndarray, gallery: np.ndarray) -> None:
        self.name, self.queries, self.gallery = whole.name, int(queries.sum()), int(gallery.sum())
        self._whole, self._masks = whole, (queries, gallery)
        self._queries, self._positions = np.flatnonzero(queries), np.cumsum(gallery) - 1

    def judge(self, query: int) -> tuple[np.ndarray, np.ndarray]:
        matches, removed = (
            self._positions[rows[self._masks[1][rows]]] for rows in self._whole.judge(self._queries[query])
        )
        return matches, removed

    def variants(self) -> dict[str, Protocol]:
        return {name: Among(variant, *self._masks) for name, variant in self._whole.variants().items()}


def choose_protocol(name: str | None, query: Samples, gallery: Samples) -> str:
    """The user's choice if it fits the data, or else the one that the data calls for."""
    if (truths := query.columns.get("truth")) is not None:
        usable = ("medium", "easy", "hard", "oxford") if "easy" in truths[0] else ("oxford",)
        if name not in (None, *usable):
            raise SettingError(
                f"protocol={name!r} does not fit this ground truth. Use {' or '.join(map(repr, usable))}."
            )
        return name or usable[0]
    if name in _GRADES:
        raise SettingError(f"protocol={name!r} needs Oxford or Paris ground-truth files. Use 'class' or 'reid'.")
    if name == "class" or (name is None and not _has_several_cameras(query, gallery)):
        return "class"
    if lack := _lacks_cameras(query, gallery, chosen=name is not None):
        needs = "protocol='reid' needs cameras" if name else "The data has cameras, which call for protocol='reid'"
        raise SettingError(f"{needs}, but {lack}. {_CAMERA_FIX}")
    return "reid"


def _has_several_cameras(query: Samples, gallery: Samples) -> bool:
    """A role without any counts as another, as its images may well be from the same ones."""
    cameras = [set(table.column("camera").tolist()) - {-1} or {-1} for table in (query, gallery)]
    return len(cameras[0] | cameras[1]) > 1


def _lacks_cameras(query: Samples, gallery: Samples, *, chosen: bool) -> str | None:
    """Why the queries cannot be matched on other cameras. Unless the user has `chosen` so, a few will not do."""
    for role, table in (("query", query), ("gallery image", gallery)):
        if len(table) and (table.column("camera") < 0).all():
            return f"no {role} has one, such as {table.path(0)}"
    if not _has_several_cameras(query, gallery):
        return "all images have the same one"
    asked, held = (zip(table.first_labels.tolist(), table.column("camera").tolist()) for table in (query, gallery))
    cameras: dict[int, set[int]] = defaultdict(set)
    for label, camera in held:
        cameras[label].add(camera)
    found = [camera >= 0 and bool(cameras[label] - {camera, -1}) for label, camera in asked if label in cameras]
    if not chosen and 2 * sum(found) < len(found):
        return f"only {sum(found):,} of {len(found):,} queries have a match on another camera"
    return None


def camera_remark(name: str, query: Samples, gallery: Samples) -> str | None:
    asked = gallery.column("camera")[np.isin(gallery.labels, query.labels)]
    count = (query.column("camera") < 0).sum() + (asked < 0).sum() if name == "reid" else 0
    return f"{count:,} queries and matches have no camera, and are left out" if count else None


def protocol_for(name: str | None, query: Samples, gallery: Samples) -> Protocol:
    name = choose_protocol(name, query, gallery)
    if name not in _GRADES:
        return _ByLabel(name, query, gallery)
    positions = defaultdict(list)
    for at, path in enumerate(Paths(gallery)):
        positions[stem(path)].append(at)
    return _ByTruth(name, query.columns["truth"], dict(positions), len(gallery))


def are_same_images(first: Samples, second: Samples) -> bool:
    return len(first) == len(second) and _identities(first) == _identities(second)


def _identities(table: Samples) -> list[object]:
    """What makes a query and a gallery image the same image. Datasets share names, so they go by the object."""
    boxes = [str(box) for box in table.columns["box"]] if "box" in table.columns else [""] * len(table)
    owners = [id(getattr(table.store(row), "dataset", None)) for row in range(len(table))]
    return list(zip(owners, Paths(table), boxes))
