"""When each shard is needed. Every running pass keeps its plan in the shard folder, and those decide what may go."""

import contextlib
import os
import uuid
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from datamodules.storage.atomic_files import hold, is_abandoned

_NEED = np.dtype([("key", "<u8"), ("first", "<i8")])
_SUFFIX = ".plan"


class PlanFile:
    """The pass's step as an int64, then each shard's key and first step. It is locked while its process lives."""

    def __init__(self, folder: Path, firsts: Mapping[int, int], step: int) -> None:
        self.path = folder / f"{uuid.uuid4().hex}{_SUFFIX}"
        self.file = open(self.path, "xb", buffering=0)  # noqa: SIM115
        try:
            hold(self.file)
            self.file.write(_packed(step) + np.array(list(firsts.items()), _NEED).tobytes())
        except BaseException:
            self.close()
            raise

    def advance(self, step: int) -> bool:
        """False if the file is gone, or cannot be written."""
        with contextlib.suppress(OSError):
            self.file.seek(0)
            self.file.write(_packed(step))
            return self.path.exists()
        return False

    def close(self) -> None:
        self.file.close()
        with contextlib.suppress(OSError):
            self.path.unlink()


def _packed(step: int) -> bytes:
    return step.to_bytes(8, "little")


def _is_live(plan: Path) -> bool:
    """A killed job's is removed. Windows refuses that for a running one's."""
    if is_abandoned(plan):
        with contextlib.suppress(OSError):
            plan.unlink()
    return os.path.exists(plan)


def live_plans(folder: Path) -> list[Path]:
    return list(filter(_is_live, folder.glob(f"{'[0-9a-f]' * 32}{_SUFFIX}")))


def steps_until(folder: Path) -> dict[int, int]:
    """For each shard that a pass needs: how soon the first does. 0 means that one is reading it."""
    soonest: dict[int, int] = {}
    for plan in live_plans(folder):
        with contextlib.suppress(OSError, ValueError):  # it has just ended, or was cut short by a full disk
            data = plan.read_bytes()
            step = int.from_bytes(data[:8], "little")
            for key, first in np.frombuffer(data, _NEED, offset=8).tolist():
                soonest[key] = min(steps := max(first - step, 0), soonest.get(key, steps))
    return soonest
