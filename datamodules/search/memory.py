"""Refuses a job that cannot fit, before the system would kill it."""

import contextlib
import math
import os
import re
from pathlib import Path

import torch

from datamodules.errors import SettingError

WORKING_BYTES = 2**28
"""More than the tiles of a search take at any one time."""
# A container's limit, and what its processes hold, under each version of control groups.
_GROUPS = (("memory.max", "memory.stat", "anon"), ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"))


def check_fits(needed: int, device: torch.device, job: str, fix: str) -> None:
    if needed > (free := free_bytes(device)):
        raise SettingError(
            f"{job} needs about {needed / 1e9:,.1f} GB, but {free / 1e9:,.1f} GB of {device} memory are free. {fix}"
        )


def free_bytes(device: torch.device, system: Path = Path("/")) -> float:
    if device.type == "cuda":
        idle = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + idle
    limits, groups = [math.inf], system / "sys/fs/cgroup"
    with contextlib.suppress(AttributeError, ValueError):  # Windows does not say
        limits.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    with contextlib.suppress(OSError, ValueError):
        limits.append(1024 * _entry(system / "proc/meminfo", "MemAvailable:"))
    for limit, usage, name in _GROUPS:
        with contextlib.suppress(OSError, ValueError):
            limits.append(int((groups / limit).read_text()) - _entry(groups / usage, name))
    return min(limits)


def _entry(file: Path, name: str) -> int:
    (value,) = re.findall(rf"^{name}\s+(\d+)", file.read_text(), re.M)
    return int(value)
