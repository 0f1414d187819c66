"""The bad files of a job. Ranks tell each other through the process group's store, so that none ever waits."""

import contextlib
import json
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from datamodules.errors import MediaError, some, warn
from datamodules.world import is_distributed

MOST_FAILURES = 20
MOST_FAILED_SHARE = 0.05
_HOPELESS = 1000
"""Failures that end a pass early, if they are also most of its reads."""
_FEW = 2
"""Failures that stop nothing, however small the split."""
_sharing: Counter[str] = Counter()


class Failures:
    def __init__(self) -> None:
        self.causes: dict[str, str] = {}
        self._topic: str | None = None
        self._heard: dict[str, set[str]] = defaultdict(set)
        self._read: dict[int, int] = {}
        """For each process group, how many of its messages have been read."""

    def share(self, location: str) -> None:
        """Join the other ranks' DataModule that reads this location, and was as early in doing so."""
        if self._topic is None and is_distributed():
            _sharing[location] += 1
            self._topic = f"datamodules/{location}/{_sharing[location]}"

    def of_all_ranks(self) -> dict[str, str]:
        with contextlib.suppress(RuntimeError):  # the store ends with the rank that serves it
            if (store := self._store()) is not None:
                group, count = id(dist.group.WORLD), store.add(self._topic, 0)
                for number in range(self._read.get(group, 0), count):
                    part, causes = json.loads(store.get(f"{self._topic}/{number + 1}"))
                    self._heard[part].update(causes)
                    self.causes.update(causes)
                    self._read[group] = number + 1
        return self.causes

    def _store(self) -> Any:
        return dist.distributed_c10d._get_default_store() if self._topic and is_distributed() else None

    def add(self, part: str, causes: Mapping[str, str], consequence: str) -> set[str]:
        """Name each new file once. Gives those that any rank has told of in this part of the data."""
        for path, cause in causes.items():
            if path not in self.causes:
                self.causes[path] = cause
                warn(f"Cannot read {path}: {cause}. {consequence}.")
        if (store := self._store()) is not None and not causes.keys() <= self._heard[part]:
            with contextlib.suppress(RuntimeError):
                store.set(f"{self._topic}/{store.add(self._topic, 1)}", json.dumps([part, causes]))
        self.of_all_ranks()
        return self._heard[part]

    def check(self, failed: set[str], read: int, samples: int | None) -> None:
        """The limit is a share of all `samples`, as bad files often lie side by side. A stream's comes at its end."""
        causes = {path: self.causes.get(path, "") for path in failed}
        if samples is not None and len(failed) > max(MOST_FAILURES, MOST_FAILED_SHARE * samples):
            raise _too_many(causes, f"{MOST_FAILURES} files and {MOST_FAILED_SHARE:.0%} of the {samples:,} samples")
        least = MOST_FAILURES if samples is None else _HOPELESS  # a stream may be left before its end
        if len(failed) > max(least, read / 2):
            raise _too_many(causes, f"{least:,} files and half of the {read:,} reads so far")
        if samples is not None:
            check_most(causes, samples)


def check_most(causes: Mapping[str, str], tried: int) -> None:
    if len(causes) > max(_FEW, tried / 2):
        raise _too_many(causes, f"half of the {tried:,} that were tried")


def _too_many(causes: Mapping[str, str], limit: str) -> MediaError:
    examples = some([f"{path} ({cause})" for path, cause in sorted(causes.items())], 3)
    return MediaError(
        f"{len(causes):,} files have failed, past the limit of {limit}. {examples}. "
        "Run `datamodules check` and pass its list as `exclude`."
    )
