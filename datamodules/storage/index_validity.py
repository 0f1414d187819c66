"""What indexing saw of the storage. An index holds for as long as every one of these answers stays the same."""

import contextlib
import functools
import os
import re
import stat
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

import xxhash

Question = tuple[str, str, str]
"""A store's root, one of its methods, and that method's argument."""
Answers = dict[Question, str | None]
"""None stands for an answer that could change unseen."""

# Those that change a folder's times whenever its names change. Mounted buckets and FAT do not.
_RELIABLE = "ext2 ext3 ext4 xfs btrfs zfs f2fs tmpfs overlay squashfs nfs nfs4 lustre gpfs beegfs ceph wekafs".split()  # noqa: SIM905
_INVENT_INODES = "fuse", "vfat", "exfat", "msdos", "9p", "cifs", "virtiofs", "vboxsf"
"""A file may have another number each time that it is looked up."""
_watching: list[Answers] = []


@contextlib.contextmanager
def watching() -> Iterator[Answers]:
    _watching.append(answers := {})  # type: ignore[var-annotated]
    try:
        yield answers
    finally:
        _watching[:] = [other for other in _watching if other is not answers]


@contextlib.contextmanager
def unwatched() -> Iterator[None]:
    watchers, _watching[:] = list(_watching), []
    try:
        yield
    finally:
        _watching.extend(watchers)


def is_watched() -> bool:
    return bool(_watching)


def has_seen(question: Question) -> bool:
    return all(answers.get(question) for answers in _watching)


def saw(question: Question, answer: Any, *, sure: bool = True) -> None:
    for answers in _watching:
        if answers.setdefault(question, told := str(answer) if sure else None) != told:
            answers[question] = None


def digest(names: Iterable[str]) -> str:
    return xxhash.xxh3_128_hexdigest(os.fsencode("\0".join(sorted(names))))


def stamp(status: os.stat_result) -> str:
    """The one fingerprint of a local file or folder.

    The change time catches copies that keep the size and the modification time. The inode tells apart files that were
    unpacked in one instant, once their folders are renamed.
    """
    size = status.st_size if stat.S_ISREG(status.st_mode) else 0
    inode = "" if file_system(status.st_dev).startswith(_INVENT_INODES) else f"#{status.st_ino}"
    return f"{size}/{status.st_mtime_ns}/{status.st_ctime_ns}{inode}"


def without_inode(version: str) -> str:
    """A version that ends in a `stamp`, as earlier releases spelt it."""
    return re.sub(r"#\d+$", "", version)


def has_settled(status: os.stat_result) -> bool:
    """Within one tick of the file system's clock, a further change would leave the same times."""
    changed = status.st_mtime_ns if os.name == "nt" else status.st_ctime_ns  # there, ctime is when it was made
    return time.time() - changed / 1e9 > (0.05 if changed % 10**9 else 2)


def dates_its_folders(device: int) -> bool:
    return file_system(device) in _RELIABLE


@functools.cache
def file_system(device: int) -> str:
    """Its type, such as "ext4", where that is known."""
    if sys.platform != "linux":
        return ""
    with contextlib.suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        for line in mounts:
            if line.split()[2] == f"{os.major(device)}:{os.minor(device)}":
                return line.partition(" - ")[2].split()[0]
    return ""
