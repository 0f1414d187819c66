"""What the name of a file, folder or column says."""

import posixpath
import re

IMAGE_SUFFIXES = (
    *("jpg", "jpeg", "jpe", "jfif", "png", "bmp", "gif", "tif", "tiff", "webp", "avif", "ppm", "pgm", "pbm"),
    *("heic", "heif"),
)
VIDEO_SUFFIXES = (
    *("mp4", "m4v", "mov", "avi", "mkv", "webm", "mpg", "mpeg", "flv", "wmv", "ts", "3gp", "ogv", "gif", "mts", "m2ts"),
    *("m2t", "mxf", "ivf", "vob", "m2v", "3g2", "asf", "f4v", "qt", "divx", "dv", "y4m", "rm", "rmvb", "ogm", "nut"),
    *("h264", "h265", "hevc"),
)
MEDIA_SUFFIXES = IMAGE_SUFFIXES + VIDEO_SUFFIXES
MEDIA_ENDING = rf"""\.(?i:{"|".join(MEDIA_SUFFIXES)})(?:\?[^\s,;|"'?]+)?"""
"""A pattern. It takes in the query of a signed URL."""

_COMPANIONS = "mask seg segment segmentation trimap matte alpha depth depthmap disparity thumb thumbnail gt groundtruth"
COMPANIONS = frozenset(word + end for word in f"{_COMPANIONS} label labelid annotation".split() for end in ("", "s"))
"""Words for an image that goes with another."""
_FILLERS = re.compile(
    "ground|truth|maps?|class|object|fine|coarse|semantic|instance|path|file|name|train|val|valid|test"
)
_MEDIA_WORDS = "image images img imgs jpg jpeg jpegs jpegimages png photos pictures pics video videos clips frames"
_FILE_WORDS = {"id", "uid", "uuid", "name", "file", "filename", "path", "image", "img", "photo", "video", "vid", "clip"}
_CONTAINERS = frozenset(f"{_MEDIA_WORDS} rawframes rgb data dataset files all part batch shard chunk fold".split())


def suffix(name: str) -> str:
    _, dot, end = name.rpartition(".")
    return end.lower() if dot else ""


def stem(key: str) -> str:
    return posixpath.splitext(posixpath.basename(key))[0]


def normal(name: str) -> str:
    """A name without regard to case, spaces or punctuation."""
    return re.sub(r"[\W_]", "", name.lower())


def words(name: str) -> list[str]:
    """`PublicTest_2` has the words public and test."""
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


def may_name_files(column: str) -> bool:
    """Whether a column is called as `id_code`, `GalaxyID` and `vid_name` are."""
    return not _FILE_WORDS.isdisjoint(words(column)) and not re.search(r"[\d/.]", column)


def is_about_the_data(key: str) -> bool:
    return bool(re.match("(?i)readme|licen[sc]e|copying|credits|attribution", posixpath.basename(key)))


def is_container(folder: str) -> bool:
    """Whether a folder is named for holding files, as `images_part_2` is, and not for what they show."""
    return not _CONTAINERS.isdisjoint(words(folder))


def is_for_companions(folder: str) -> bool:
    """Whether it, or a folder above it, has a name such as `masks` or `ground_truth`, and not `with_mask`."""
    return any(
        (not COMPANIONS.isdisjoint(named) or "truth" in named)
        and all(word in COMPANIONS or _FILLERS.fullmatch(word) or is_container(word) for word in named)
        for named in map(words, folder.split("/"))
    )
