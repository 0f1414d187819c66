"""Accounts for the files of a folder that are not read. Those that could say otherwise leave a doubt."""

import contextlib
import io
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator

from PIL import Image

from datamodules.discovery.drafts import Doubt, Found, Search, doubt
from datamodules.discovery.folders import has_classes
from datamodules.errors import DataError, MediaError, NoLabelsError, some
from datamodules.samples import patterns
from datamodules.samples.patterns import escape
from datamodules.samples.places import Listing
from datamodules.samples.schema import as_list
from datamodules.samples.table import Note, unused
from datamodules.storage.names import IMAGE_SUFFIXES, VIDEO_SUFFIXES, is_about_the_data, stem, suffix, words
from datamodules.storage.stores import Store, by_folder
from datamodules.tables.reading import SUFFIXES

_IMAGES = re.compile(
    "apng|arw|cr2|cr3|dcm|dds|dng|dpx|eps|exr|fits?|hdr|hif|ico|j2k|jp2|jpx|jxl|mh[ad]|mpo|mrxs|ndpi|nef|nii|np[yz]|"
    f"nrrd|orf|pcx|pef|pfm|pnm|psd|raf|raw|rw2|sgi|srw|svg|svs|tga|{'|'.join(IMAGE_SUFFIXES)}"
)
_VIDEOS = re.compile(
    f"26[456]|amv|bik|dav|insv|lrv|mjpe?g|mod|mpe|mpv|obu|ogg|r3d|swf|tod|vvc|wtv|yuv|{'|'.join(VIDEO_SUFFIXES)}"
)
_VIDEO_START = re.compile(
    rb"(?s)....(ftyp(?!M4A|hei|avif|mif1|crx)|moov|mdat)|\x1aE\xdf\xa3|RIFF....AVI|(....)?G.{187}(....)?G.{187}(....)?G|"
    rb"\0\0\0?\x01[\xb3\xba\x67\x40\x09]|FLV\x01|DKIF|\x06\x0e\+4|0&\xb2u|DHAV|IMKH"
)
"""MP4, Matroska, AVI, transport and raw MPEG streams, Flash, IVF, MXF, ASF, and two makers of security cameras."""
_GLANCED_KINDS = 20
_FRAMES_A_PREVIEW = 8
_TABLES = re.compile(f"arff|cls|feather|gz|h5|labels?|mat|ods|pickle|pkl|sqlite|xlsx?|xml|{'|'.join(SUFFIXES)}")
_DOCUMENTS = re.compile("bib|cache|cfg|ckpt|db|docx?|html?|ini|ipynb|log|m|md|pdf|pth?|pyc?|rst|sh|tar|toml|ya?ml|zip")
_STRAY = 20
"""One file in so many may be of another format, as a logo is."""


def as_patterns(chosen: Listing, others: Listing) -> list[str]:
    """A few patterns that fit all the `chosen` files, and none of the `others`."""
    found, covered, tried = [], set[str](), set[str]()
    for key in sorted(patterns.keys_of(chosen)):
        for pattern in () if key in covered else _generalised(key):
            if pattern not in tried and not patterns.fits_any(others, pattern):
                found.append(pattern)
                covered.update(patterns.keys_of(patterns.select(chosen, [pattern])))
                break
            tried.add(pattern)
    return found


def _generalised(key: str) -> Iterator[str]:
    """Patterns for a file, the widest first."""
    *folders, name = escape(key).split("/")
    tail, head = re.search(r"[-_. ][A-Za-z]+\.\w+$", name), re.match(r"[A-Za-z]+[-_. ]", name)
    names = [*(f"*{end[0]}" for end in [tail] if end), *(f"{start[0]}*" for start in [head] if start)]
    names.append(f"*{posixpath.splitext(name)[1]}")
    yield from (f"{top}/**" for top in folders[:1])
    yield from (f"**/{folder}/**" for folder in folders[1:] if not re.search(r"\d", folder))
    for depth in range(len(folders) + 1):
        above = "".join(f"{folder}/" for folder in folders[:depth])
        yield from [f"{above}**"] * bool(depth) + [f"{above}**/{each}" for each in names]
    yield escape(key)


def other_formats(store: Store, samples: Listing, found: Found, request: Search) -> list[Note | Doubt]:
    """Files that the task cannot read are a doubt where they lie as the samples do, and are not twins of those."""
    kinds, listing = defaultdict(list), request.listing(store)
    sources = [draft.source for drafts in found.values() for draft in drafts]
    used = {ending for source in sources for ending in as_list(source.get("members"))}
    if any(source.get("frames") for source in sources):
        used.update(IMAGE_SUFFIXES)
    for folder, names in request.other_files(store).items():
        for name in names:
            if suffix(name) not in used and not request.excludes(store, key := posixpath.join(folder, name)):
                kinds["nii" if name.lower().endswith(".nii.gz") else suffix(name)].append(key)
    if not kinds:
        return []
    # Only a folder's own files can be missed: a list names its samples.
    wanted = [each for source in sources if "table" not in source for each in as_list(source.get("files"))]
    read, classed = patterns.select(listing, wanted), any("label" in source for source in sources)
    parents = {posixpath.dirname(folder) for folder in samples if folder}
    commonest = sorted(kinds, key=lambda kind: -len(kinds[kind]))[:_GLANCED_KINDS]
    stems: dict[str, set[str]] = {}

    def is_twin(key: str) -> bool:
        folder = posixpath.dirname(key)
        if folder not in stems:
            stems[folder] = {name.partition(".")[0] for name in samples.get(folder, ())}
        return posixpath.basename(key).partition(".")[0] in stems[folder]

    def may_be_samples(kind: str) -> bool:
        if _TABLES.fullmatch(kind) or _DOCUMENTS.fullmatch(kind) or (request.linked and kind == "npy"):
            return False
        keys = [key for key in kinds[kind] if posixpath.dirname(key) in read and not is_about_the_data(key)]
        folders = {posixpath.dirname(key) for key in keys} - samples.keys()
        if classed and any(folder and posixpath.dirname(folder) in parents for folder in folders):  # a whole class
            return True
        alone = [key for key in keys if posixpath.dirname(key) in samples and not is_twin(key)]
        if len(alone) * _STRAY <= sum(map(len, samples.values())):
            return False
        if not request.video:
            return bool(_IMAGES.fullmatch(kind))
        return bool(_VIDEOS.fullmatch(kind)) or (kind in commonest and _holds_video(store, min(alone)))

    doubts, counts = list[Note | Doubt](), []
    lost = [] if store.remote else [key for key in kinds.get("", ()) if os.path.islink(store.locate(key))]
    above = {"", *parents, *map(posixpath.dirname, parents)} - samples.keys()
    lost = [key for key in lost if posixpath.dirname(key) in above]
    # A link that leads in a circle has never had anything behind it.
    if lost := [key for key in lost if not os.path.lexists(os.path.realpath(store.locate(key)))]:
        text = f"The link {store.locate(lost[0])} leads nowhere, and could be a class or a split."
        doubts.append(doubt("ignore", [list(map(escape, lost))], f"{text} Correct it, or name it in `exclude`."))
    for kind, keys in sorted(kinds.items()):
        noun = "file" if len(keys) == 1 else "files"
        counts.append(f"{len(keys):,} .{kind} {noun}" if kind else f"{len(keys):,} {noun} without an extension")
        if may_be_samples(kind):
            text = (
                f"{store.root} has {counts[-1]} ({some(sorted(keys), 2)}) among its {request.noun}, and only these are "
                f"read: {', '.join(request.suffixes)}. Convert them, or name them in `exclude`."
            )
            ignored = [f"**/*{posixpath.splitext(keys[0])[1]}"] if kind else [escape(key) for key in keys[:5]]
            doubts.append(doubt("ignore", [ignored], text))
    return [*doubts, Note("also", f"besides the {request.noun}, {some(counts, 10)} in {store.root}.")]


def _holds_video(store: Store, key: str) -> bool:
    with contextlib.suppress(MediaError):
        size, _, read, _ = store.extent(key)
        start = read(0, min(size, 512)) if read and size else store.read(key)[:512]
        return b"\0" in start and bool(_VIDEO_START.match(start))
    return False


def are_frames(store: Store, request: Search) -> bool:
    """Whether the videos are folders of frames. A few GIF files are previews of those, and still ones are frames."""
    if not request.video:
        return False
    gifs = []
    for key in patterns.keys_of(request.reader.media(store)):
        if suffix(key) != "gif":
            return False
        gifs.append(key)
    images = sum(suffix(name) in IMAGE_SUFFIXES for names in request.listing(store).values() for name in names)
    if images > _FRAMES_A_PREVIEW * len(gifs) or not gifs:
        return True
    with contextlib.suppress(MediaError, OSError, ValueError, IndexError, Image.DecompressionBombError):
        glanced = (Image.open(io.BytesIO(store.read(key))) for key in sorted(gifs)[:: len(gifs) // 4 + 1])
        return not any(getattr(image, "is_animated", False) for image in glanced)
    return False


def unread_tables(store: Store, found: Found, seen: set[str], request: Search) -> list[Note | Doubt]:
    """Files that may hold the labels or the splits that are lacking, in a form that could not be read."""
    if not (main := found.get("train") or found.get(None)) or request.layout == "folders" or request.split == "predict":
        return []
    tables = {split: request.read(drafts[0]) for split, drafts in found.items()}
    own = request.read(main[0])
    labelled = request.target == "none" or own.written is not None or has_classes(own, tables, request)
    if labelled and (request.split or len(found) > 1):
        return []
    media, members = request.reader.media(store), main[0].source.get("members", ())
    keys = [
        key
        for folder, names in request.other_files(store).items()
        for name in names
        if _TABLES.fullmatch(suffix(name)) or re.fullmatch(r"(?i).*splits?\.(ya?ml|np[yz]|pth?)", name)
        if suffix(name) not in members
        if not is_about_the_data(key := posixpath.join(folder, name)) and not request.excludes(store, key)
    ]
    if labelled:  # a sample's own file may be called `banana_split_1.xml`
        names = {stem(name) for own in media.values() for name in own} if keys else set()
        keys = [k for k in keys if stem(k) not in names and not set(k.split("/")) & set(own.names)]
        keys = [key for key in keys if speaks_of_splits(key, request)]
    if not (keys := sorted(set(keys) - seen)):
        return []
    text = f"{some(keys)} in {store.root} may hold the {'splits' if labelled else 'labels'}, and cannot be read."
    without = "To put all the files in one split" if labelled else "To do without"
    fix = f"Pass a CSV file or DataFrame that names each file. {without}, pass layout='folders'."
    if not labelled and not own.names:  # files without labels are only for prediction
        return [unused(f"{text} {fix}")]
    error = (DataError if labelled else NoLabelsError)(f"{text} {fix}")
    return [Doubt("ignore", [as_patterns(dict(by_folder(keys)), media)], error)]


def speaks_of_splits(key: str, request: Search) -> bool:
    held_out = request.split_in(stem(key)) in ("val", "test") and "submission" not in words(stem(key))
    return held_out or not {"split", "splits", "partition"}.isdisjoint(words(stem(key)))
