"""Names the files of a folder that were not read, and could have changed the result."""

import contextlib
import io
import posixpath
import re
from collections import defaultdict

from PIL import Image

from datamodules.errors import MediaError, some
from datamodules.sources.folders import has_classes
from datamodules.sources.lists.reading import SUFFIXES
from datamodules.sources.names import IMAGE_SUFFIXES, MEDIA_SUFFIXES, is_about_the_data, stem, suffix, words
from datamodules.sources.request import Found, Request
from datamodules.sources.samples import Note, passed_over
from datamodules.sources.stores import Store

_OTHER_MEDIA = re.compile(
    "26[456]|amv|bik|dav|insv|lrv|mod|mpe|mpv|obu|r3d|swf|tod|vvc|wtv|3g2|apng|arw|asf|cr2|cr3|dcm|dds|divx|dng|dpx|dv|eps|exr|f4v|fits?|h26[45]|hdr|hevc|hif|ico|j2k|jp2|jpx|jxl|"
    "m2ts|m2v|mh[ad]|mjpe?g|mpo|mrxs|mts|mxf|ndpi|nef|nii|np[yz]|nrrd|ogg|orf|pcx|pef|pfm|pnm|psd|qt|raf|raw|"
    f"rm|rmvb|rw2|sgi|srw|svg|svs|tga|vob|y4m|yuv|{'|'.join(MEDIA_SUFFIXES)}"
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


def skipped_media(store: Store, listing: dict[str, list[str]], request: Request, *, frames: bool) -> list[Note]:
    """A count of each kind of file that the task does not read. `frames` says that videos are folders."""
    kinds, read = defaultdict(list), set()
    wanted = tuple(f".{kind}" for kind in (MEDIA_SUFFIXES if frames else request.suffixes))
    for folder, files in listing.items():
        others = [name for name in files if not name.lower().endswith(wanted)]
        if len(others) < len(files):
            read.add(folder)
        for name in others:
            if not request.excludes(store, key := posixpath.join(folder, name)):
                kinds["nii" if name.lower().endswith(".nii.gz") else suffix(name)].append(key)
    parents = {posixpath.dirname(folder) for folder in read if folder}
    commonest = sorted(kinds, key=lambda kind: -len(kinds[kind]))[:_GLANCED_KINDS]

    def may_be_samples(kind: str) -> bool:
        """An unknown kind may be, where it has a folder to itself beside those of the samples, or holds a video."""
        if _OTHER_MEDIA.fullmatch(kind) or _TABLES.fullmatch(kind) or _DOCUMENTS.fullmatch(kind):
            return bool(_OTHER_MEDIA.fullmatch(kind))
        folders = {posixpath.dirname(key) for key in kinds[kind] if not is_about_the_data(key)}
        if any(folder and posixpath.dirname(folder) in parents for folder in folders - read):
            return True
        return request.video and kind in commonest and _holds_video(store, min(kinds[kind]))

    notes, counts = [], []
    for kind, keys in sorted(kinds.items()):
        noun = "file" if len(keys) == 1 else "files"
        count = f"{len(keys):,} .{kind} {noun}" if kind else f"{len(keys):,} {noun} without an extension"
        if not may_be_samples(kind):
            counts.append(count)
            continue
        notes.append(
            passed_over(
                f"Not reading {count} in {store.root} ({some(sorted(keys), 2)}), as only these are read as "
                f"{request.noun}: {', '.join(request.suffixes)}. Convert them, or name them in `exclude`."
            )
        )
    return notes + [Note("also", f"besides the {request.noun}, {some(counts, 10)} in {store.root}.")] * bool(counts)


def _holds_video(store: Store, key: str) -> bool:
    with contextlib.suppress(MediaError):
        size, _, read, _ = store.extent(key)
        start = read(0, min(size, 512)) if read and size else store.read(key)[:512]
        return b"\0" in start and bool(_VIDEO_START.match(start))
    return False


def without_previews(
    store: Store, listing: dict[str, list[str]], request: Request
) -> tuple[dict[str, list[str]], list[Note]]:
    """A few GIF files among folders of frames are not the videos."""
    gifs = _only_gifs(listing, request)
    images = sum(suffix(name) in IMAGE_SUFFIXES for files in listing.values() for name in files) if gifs else 0
    if images <= _FRAMES_A_PREVIEW * len(gifs):
        return listing, []
    left = [key for key in gifs if not request.excludes(store, key)]
    text = (
        f"Not reading {len(left):,} .gif file{'s' * (len(left) > 1)} in {store.root} ({some(left, 2)}) as videos, "
        "as the folders of frames are. Give a list of them to read them, or name them in `exclude`."
    )
    rest = {folder: [name for name in files if suffix(name) != "gif"] for folder, files in listing.items()}
    return rest, [passed_over(text)] * bool(left)


def has_gifs_for_frames(store: Store, listing: dict[str, list[str]], request: Request) -> bool:
    """Whether the only videos would be GIF files that do not move."""
    gifs = _only_gifs(listing, request)
    with contextlib.suppress(MediaError, OSError, ValueError, IndexError, Image.DecompressionBombError):
        glanced = (Image.open(io.BytesIO(store.read(key))) for key in gifs[:: len(gifs) // 4 + 1])
        return bool(gifs) and not any(getattr(image, "is_animated", False) for image in glanced)
    return False


def _only_gifs(listing: dict[str, list[str]], request: Request) -> list[str]:
    keys = []
    for folder, files in listing.items() if request.video else ():
        for name in filter(request.is_media, files):
            if suffix(name) != "gif":
                return []
            keys.append(posixpath.join(folder, name))
    return sorted(keys)


def unread_files(store: Store, listing: dict[str, list[str]], found: Found, request: Request) -> list[Note]:
    """Files that may hold the labels or the splits that are lacking, in a form that could not be read."""
    main = found.get("train") or found.get(None)
    if not main or request.layout == "folders" or request.target == "none" or request.linked:
        return []
    labelled = main.written is not None or has_classes(main, found, request)
    if request.split == "predict" or (labelled and (request.split or len(found) > 1)):
        return []
    named = " ".join(note.text for table in found.values() for note in table.notes if note.heading != "also")
    keys = [
        key
        for folder, files in listing.items()
        for name in files
        if not request.is_media(name) and _TABLES.fullmatch(suffix(name))
        if not is_about_the_data(key := posixpath.join(folder, name)) and not request.excludes(store, key)
    ]
    if labelled:  # a sample's own file may be called `banana_split_1.xml`
        keys = [key for key in keys if not set(key.split("/")) & set(main.names) and _speaks_of_splits(key, request)]
    if not (keys := sorted(key for key in keys if key not in named)):
        return []
    return [
        passed_over(
            f"Not reading {some(keys)} in {store.root}, which may hold the {'splits' if labelled else 'labels'}. "
            "To use them, pass a CSV file or DataFrame that names each file. To do without, pass layout='folders'."
        )
    ]


def _speaks_of_splits(key: str, request: Request) -> bool:
    held_out = request.split_in(stem(key)) in ("val", "test") and "submission" not in words(stem(key))
    return held_out or not {"split", "splits", "partition"}.isdisjoint(words(stem(key)))
