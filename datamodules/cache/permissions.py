"""Who may read a file. On Windows, files inherit that from their folder, and nothing here applies."""

import contextlib
import os
import stat
from pathlib import Path

_ACL = "system.posix_acl_access"


def _acl(path: str | Path) -> bytes:
    try:
        return os.getxattr(path, _ACL)
    except (OSError, AttributeError):  # it has none, or this is not Linux
        return b""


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
