"""Who may read a file. On Windows, files inherit that from their folder, and nothing here applies."""

import contextlib
import os
import stat
import struct
from collections.abc import Iterable
from pathlib import Path

from datamodules.storage.stores import Store

EVERYONE, OWNER = -1, -2
"""Readers are one of these, or the number of a group."""
_ACL = "system.posix_acl_access"
_ACL_ENTRY, _ACL_OTHERS = struct.Struct("<HHI"), 0x20
_READ, _ENTER = 4, 1


def _acl(path: str | Path) -> bytes:
    try:
        return os.getxattr(path, _ACL)
    except (OSError, AttributeError):  # it has none, or this is not Linux
        return b""


def common(readers: Iterable[int]) -> int:
    """Those who may read all of several things. Where nothing is known, that is the owner alone."""
    kinds = set(readers)
    kinds = kinds - {EVERYONE} or kinds
    return kinds.pop() if len(kinds) == 1 else OWNER


def _allowed(path: str, status: os.stat_result, right: int) -> int:
    entries = _ACL_ENTRY.iter_unpack(_acl(path)[4:])
    if not status.st_mode >> 3 & right or any(tag != _ACL_OTHERS and not given & right for tag, given, _ in entries):
        return OWNER
    return EVERYONE if status.st_mode & right else status.st_gid


class Readers:
    """Who may read a source, and so what is made of it under `root`. A folder above both guards them alike."""

    def __init__(self, root: Path) -> None:
        self._root = os.path.join(os.path.realpath(root), "")
        self._folders: dict[str, int] = {}

    def of(self, store: Store, key: str) -> int:
        """Of a file, or of the names in a folder."""
        if (path := store.holder(key)) is None:
            return self.at_most(store, key)
        try:
            status = os.lstat(path)
            ways = [self._reach(os.path.dirname(path))]
            if stat.S_ISLNK(status.st_mode):
                status = os.stat(path := os.path.realpath(path))
                ways.append(self._reach(os.path.dirname(path)))
        except OSError:
            return OWNER
        return common([*ways, _allowed(path, status, _READ)])

    def at_most(self, store: Store, key: str) -> int:
        """Without a look at the file itself."""
        if (path := store.holder(key)) is None:
            return EVERYONE if store.is_anonymous else OWNER
        return self._reach(path.rpartition("/")[0] or "/")

    def _reach(self, folder: str) -> int:
        if folder not in self._folders:
            above, real = os.path.dirname(folder), os.path.realpath(folder)
            ways = [EVERYONE, *(self._reach(each) for each in {above, real} - {folder})]
            if real == folder and not self._root.startswith(os.path.join(folder, "")):
                try:
                    ways.append(_allowed(folder, os.stat(folder), _ENTER))
                except FileNotFoundError:
                    pass  # that it is missing is known to those who reach its parent
                except OSError:
                    ways.append(OWNER)
            self._folders[folder] = common(ways)
        return self._folders[folder]


def narrow(path: str | Path, readers: int) -> bool:
    """Close a file or folder to all but `readers`. False if that cannot be done, as when it is another user's."""
    if readers == EVERYONE or os.name == "nt":
        return True
    try:
        status = os.stat(path)
        if readers != OWNER and status.st_gid != readers and status.st_mode & 0o007:
            with contextlib.suppress(OSError):
                os.chown(path, -1, readers)
                status = os.stat(path)
        closed = 0o007 if status.st_gid == readers and not _acl(path) else 0o077
        if status.st_mode & closed:
            os.chmod(path, stat.S_IMODE(status.st_mode) & ~closed)
            status = os.stat(path)  # some file systems ignore it
    except OSError:
        return False
    return not status.st_mode & closed


def usable(path: Path, rights: int = os.R_OK) -> Path:
    """`path`, or if another user has closed that, a name of this user's own beside it."""
    if os.name == "nt" or not os.path.exists(path) or os.access(path, rights, effective_ids=True):
        return path
    return path.with_stem(f"{path.stem}-u{os.geteuid()}")


def copy_permissions(old: Path, new: Path) -> None:
    """`new` starts as its owner's alone, and stays so if it cannot be given the same readers as `old`."""
    if os.name == "nt":
        return
    with contextlib.suppress(OSError):
        status = old.stat()
        mode = stat.S_IMODE(status.st_mode) & 0o777
        try:
            os.chown(new, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
        except OSError:  # the group is another now, so it gets what everyone had
            mode &= 0o707 | mode << 3 & 0o070
        else:
            if acl := _acl(old):
                os.setxattr(new, _ACL, acl)
            elif _acl(new):  # from its folder
                os.removexattr(new, _ACL)
        new.chmod(mode)
