"""The folder in which a node keeps whole shards, for all its ranks, workers and jobs.

Nothing that is read depends on a lock: a copy gets its name only when it is whole, and the name says which version of
which file it is. The lock and the plans only keep transfers from being repeated, and the folder within its budget.
"""

import contextlib
import functools
import json
import math
import os
import re
import shutil
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import pyarrow as pa
import xxhash

from datamodules.cache import cells, locks, shard_plans
from datamodules.cache.folder import name_for
from datamodules.cache.shard_files import ShardFiles
from datamodules.cache.shard_plans import PlanFile
from datamodules.decoding.watchdog import progress
from datamodules.errors import DataError, DataModulesError, StorageError, redact
from datamodules.out_of_resources import check_machine
from datamodules.storage.atomic_files import UNFINISHED, is_abandoned, replacing
from datamodules.storage.network import is_dated
from datamodules.storage.permissions import Readers, narrow, usable
from datamodules.storage.shards import Shard, how_to_exclude, slowness, transfer
from datamodules.storage.stores import FileSystem

VERSION = 1
HEAD_START_SECONDS = 2.0
"""A reader leaves a planned shard to the look-ahead for this long, which has its connections open already."""
ROOM_SECONDS = 120.0
"""How long a reader waits for room while no shard is arriving."""
_FOLDER = re.compile(r"v\d+-shards-[0-9a-f]{16}(-u\d+)?")
_COPY = re.compile(
    rf"\.?([0-9a-f]{{32}})-(\d+)\.(shard|table|cells|\w+\.index)(\.[0-9a-f]{{32}}{re.escape(UNFINISHED)})?"
)
_POLL_SECONDS = 0.01, 0.2
_TRIES = 8

Pulse = Callable[[], None]
_Fill = Callable[[Callable[[int, Any], None], Pulse], None]

_turn = threading.RLock()
"""Held with the folder's lock, and by a fork, so that no worker starts with that lock in its hands."""
_held_open: weakref.WeakSet[IO[bytes]] = weakref.WeakSet()


def _after_fork() -> None:
    """A worker would keep its parent's locks, and the room of shards that are long deleted."""
    for file in list(_held_open):
        getattr(file, "raw", file).close()  # a buffer's lock may be held by a thread that is not here
    _turn.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_turn.acquire, after_in_parent=_turn.release, after_in_child=_after_fork)


class _Stored(NamedTuple):
    """A file of the folder. One that is still arriving counts with all that it will hold."""

    path: Path
    name: str
    key: int
    size: int
    changed: float
    whole: bool

    @property
    def is_arriving(self) -> bool:
        return not self.whole and time.time() - self.changed < locks.PATIENCE_SECONDS


def _look_at(path: str) -> _Stored | None:
    if not (name := _COPY.fullmatch(os.path.basename(path))):
        return None
    status, whole = os.stat(path), not name[4]
    size = max(status.st_size, 0 if whole else int(name[2]))
    return _Stored(Path(path), f"{name[1]}-{name[2]}.{name[3]}", int(name[1][:16], 16), size, status.st_mtime, whole)


@functools.lru_cache(2**15)
def _look_once(path: str, inode: int) -> _Stored | None:
    """A whole file never changes, and the folder may hold thousands."""
    return _look_at(path)


def _stored_in(folder: Path) -> list[_Stored]:
    """What killed writers have left is removed on the way."""
    found = []
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        for entry in entries:
            with contextlib.suppress(OSError):
                each = _look_at(entry.path) if entry.name[0] == "." else _look_once(entry.path, entry.inode())
                if each and (each.whole or each.is_arriving or not is_abandoned(each.path)):
                    found.append(each)
                elif each:
                    each.path.unlink()
    return found


class ShardFolder:
    def __init__(self, root: Path, data: str, budget_gb: float | None) -> None:
        self._root, self._data, self._budget_gb = root, data, budget_gb
        self._is_slow: dict[str, bool] = {}
        self._held: set[Shard] = set()

    @functools.cached_property
    def path(self) -> Path:
        return usable(self._root / f"v{VERSION}-shards-{name_for(self._data)}", os.R_OK | os.W_OK)

    def files(self, shard: Shard) -> FileSystem:
        """What takes the place of `shard.files` for reading the shard."""
        return ShardFiles(self, shard)

    def copies(self, shard: Shard) -> bool:
        """Whether it is read from a copy. That gains nothing where it lies on a disk as fast as this folder's."""
        if shard.files.remote:
            return True
        if (folder := os.path.dirname(shard.location)) not in self._is_slow:
            self._is_slow[folder] = slowness(shard.location) > slowness(self._root)
        return self._is_slow[folder]

    def room_for(self, shard: Shard) -> int:
        """The bytes that it takes here. A Parquet file's images take about its size again."""
        return shard.size * len(self._kinds(shard))

    @staticmethod
    def key(shard: Shard) -> int:
        return int(_digest(shard)[:16], 16)

    def budget(self) -> float:
        return self._budget(_stored_in(self.path))

    def _budget(self, stored: list[_Stored]) -> float:
        disk = next(filter(os.path.exists, (self.path, *self.path.parents)))
        most = shutil.disk_usage(disk).free + sum(each.size for each in stored if each.whole)
        return most // 2 if self._budget_gb is None else min(self._budget_gb * 1e9, most)

    def describe_budget(self) -> str:
        budget = self.budget()
        if self._budget_gb is not None and budget == self._budget_gb * 1e9:
            return f"cache_gb={self._budget_gb:g} allows {gigabytes(budget)}"
        if self._budget_gb is not None:
            return f"the disk of {self._root} has room for only {gigabytes(budget)}"
        return f"`cache_gb` allows {gigabytes(budget)} by default, half of what is free in {self._root}"

    # Reading

    def open(self, shard: Shard) -> IO[bytes]:
        """The copy. An open file stays whole, even if it is evicted."""
        return self._open(shard, "shard", progress)

    def open_cells(self, shard: Shard) -> IO[bytes]:
        return self._open(shard, "cells", progress)

    def _open(self, shard: Shard, kind: str, pulse: Pulse) -> IO[bytes]:
        for _ in range(_TRIES):
            if file := self._find(shard, kind):
                return file
            self._obtain(shard, kind, pulse, ahead=False)
        raise StorageError(
            f"The copy of {shard.location} keeps vanishing from {self.path}. Raise `cache_gb`, or set `cache_dir` to a "
            "folder that nothing else empties."
        )

    def _kinds(self, shard: Shard) -> list[str]:
        return ["shard"] * self.copies(shard) + ["cells"] * _is_parquet(shard)

    def has(self, shard: Shard) -> bool:
        """Whether it can be read without a wait."""
        return all(self._has(shard, kind) for kind in self._kinds(shard))

    def wait(self, shard: Shard) -> None:
        """Until it can be read. It is fetched here if no other process does that."""
        for kind in self._kinds(shard):
            self._open(shard, kind, progress).close()

    @contextlib.contextmanager
    def holding(self, shard: Shard) -> Iterator[None]:
        """While it is indexed: it can be read, and is not evicted, even if no pass has planned it."""
        with contextlib.ExitStack() as held:
            with self._on_disk(), self._locked(shard):
                is_planned = self.key(shard) in shard_plans.steps_until(self.path)
            if self.room_for(shard) and not is_planned:
                held.callback(self.announce({shard: 0}, 0).close)
                held.callback(self._held.discard, shard)
                self._held.add(shard)
            self.wait(shard)
            yield
            with self._on_disk(), self._locked(shard):  # an index takes its room without asking
                self._make_room(_stored_in(self.path), 0, self.key(shard), is_due=False)

    def index_path(self, shard: Shard, name: str) -> Path:
        """For what a reader makes of the shard. It is evicted with the shard. `name` has only letters and digits."""
        with self._on_disk(), self._locked(shard):
            return self.path / f"{_digest(shard)}-0.{name}.index"

    def fetch(self, shard: Shard, pulse: Pulse) -> None:
        """Ahead of need, unless another process is at it."""
        for kind in self._kinds(shard):
            if not self._has(shard, kind) and not self._obtain(shard, kind, pulse, ahead=True):
                return

    def _find(self, shard: Shard, kind: str) -> IO[bytes] | None:
        path = f"{self.path}/{_name(shard, kind)}"
        with (
            self._on_disk(),
            contextlib.suppress(FileNotFoundError, NotADirectoryError),
            contextlib.ExitStack() as ends,
        ):
            status = os.fstat((file := ends.enter_context(open(path, "rb"))).fileno())
            size = shard.size if kind == "shard" else int.from_bytes(file.read(cells.SIZE.size), "little") or None
            # Where a server tells only sizes, a change may go unseen, so an earlier job's copy says nothing.
            if status.st_size == size and (is_dated(shard.version) or status.st_mtime > _asked_at(shard)):
                ends.pop_all()
                return file
        return None

    def _has(self, shard: Shard, kind: str) -> bool:
        file = self._find(shard, kind)
        return file is not None and not file.close()  # type: ignore[func-returns-value]

    # Filling

    def _obtain(self, shard: Shard, kind: str, pulse: Pulse, *, ahead: bool) -> bool:
        if kind == "shard":
            return self._store(shard, kind, shard.size, functools.partial(transfer, shard), pulse, ahead=ahead)
        try:
            with self._open(shard, "shard", pulse) if self.copies(shard) else shard.files.open(shard.name) as file:
                _held_open.add(file)
                unpacker = cells.Unpacker(file)

                def unpack(write: Callable[[int, Any], None], pulse: Pulse) -> None:
                    unpacker.unpack(write, pulse)
                    self.files(shard).version(shard.name)

                return self._store(shard, kind, unpacker.size, unpack, pulse, ahead=ahead)
        except (pa.ArrowException, OSError, MemoryError) as error:
            check_machine(error)
            self.files(shard).version(shard.name)
            raise DataError(f"Cannot read the shard {shard.location}: {error}. {how_to_exclude(shard)}") from None

    def _store(self, shard: Shard, kind: str, size: int, fill: _Fill, pulse: Pulse, *, ahead: bool) -> bool:
        """Write the file once there is room, unless another process does. False if that was not waited for."""
        name, (poll, slowest) = _name(shard, kind), _POLL_SECONDS
        steps: int | None = None
        room = self.room_for(shard) if kind == "shard" else size
        head_start = 0 if ahead or shard in self._held else HEAD_START_SECONDS
        waited = idle = 0.0  # counted, as the clock goes on while a job is suspended
        limited = pulse if ahead else _limited(pulse, shard)
        with (
            self._on_disk(),
            contextlib.suppress(FileNotFoundError),  # if the folder is cleared
            contextlib.ExitStack() as naming,
            contextlib.ExitStack() as writing,
        ):
            while True:
                # A worker that is ahead of training waits for as long as that takes, as through a validation.
                pulse() if steps else limited()
                with self._locked(shard):
                    if self._has(shard, kind):
                        return True
                    stored = _stored_in(self.path)
                    arriving = {each.name for each in stored if each.is_arriving}
                    if name in arriving and ahead:
                        return False
                    steps = shard_plans.steps_until(self.path).get(self.key(shard))
                    leaves_it = name in arriving or (steps is not None and waited < head_start)
                    if not leaves_it and self._make_room(stored, room, self.key(shard), is_due=not steps):
                        file = writing.enter_context(replacing(self.path / name, buffering=0))
                        _held_open.add(file)
                        break
                idle = 0 if arriving or ahead or steps else idle + poll
                if idle > ROOM_SECONDS + HEAD_START_SECONDS or room > self._budget(stored):
                    raise StorageError(
                        f"There is no room for the {gigabytes(room)} of {shard.location} beside the shards that are "
                        f"being read from {self.path}: {self.describe_budget()}. Raise `cache_gb`, set `cache_dir` to "
                        "a larger disk, or end the other jobs that read this data."
                    )
                time.sleep(poll)
                waited, poll = waited + poll, min(max(waited / 8, poll), slowest)
            writing.enter_context(locks.beating(Path(file.name)))
            fill(functools.partial(self._write, file), limited)
            naming.enter_context(self._locked(shard))  # or a listing could miss the file under both its names
        return True

    def _write(self, file: IO[bytes], start: int, data: Any) -> None:
        with self._on_disk():
            file.seek(start)
            rest = memoryview(data)
            while rest:
                rest = rest[file.write(rest) :]

    def _make_room(self, stored: list[_Stored], size: int, key: int, *, is_due: bool) -> bool:
        """Evict what no pass needs, the oldest first. For a shard that `is_due`, also what is needed last."""
        budget = self._budget(stored)
        # A Parquet file keeps room for its cells. Otherwise such files could fill the folder, and all wait for it.
        unpacked = {key} | {each.key for each in stored if each.name.endswith(".cells")}
        stored = [
            each._replace(size=2 * each.size) if each.name.endswith(".table") and each.key not in unpacked else each
            for each in stored
        ]
        lacking = sum(each.size for each in stored) + size - budget
        if lacking <= 0:
            return True
        until = shard_plans.steps_until(self.path)
        kept = {key} | {each for each, steps in until.items() if not (is_due and steps)}
        spare = [each for each in stored if each.whole and each.key not in kept]
        if sum(each.size for each in spare) < lacking:
            return False
        by_shard = defaultdict(list)
        for each in sorted(spare, key=lambda each: (-until.get(each.key, math.inf), each.changed)):
            by_shard[each.key].append(each)
        for files in by_shard.values():
            for each in files:
                with contextlib.suppress(PermissionError):  # Windows deletes no file that is open
                    each.path.unlink(missing_ok=True)
                    lacking -= each.size
            if lacking <= 0:
                return True
        return False

    def announce(self, firsts: Mapping[Shard, int], step: int) -> PlanFile:
        """Tell all who use the folder which shards a pass needs, and from which steps on."""
        with self._on_disk(), self._locked(next(iter(firsts))):
            plan = PlanFile(self.path, {self.key(shard): first for shard, first in firsts.items()}, step)
            _held_open.add(plan.file)
        return plan

    @contextlib.contextmanager
    def _locked(self, shard: Shard) -> Iterator[None]:
        """The folder is there then, and closed to all who may not read the shard."""
        with _turn, contextlib.ExitStack() as held:
            self.path.mkdir(parents=True, exist_ok=True)
            if not narrow(self.path, Readers(self._root).of(shard.files, shard.name)) and self.path.is_dir():
                raise StorageError(
                    f"{self.path} cannot be closed to those who may not read {shard.location}. Set `cache_dir` to a "
                    "folder of your own."
                )
            with contextlib.suppress(OSError, NotImplementedError):  # a suspended holder, or a folder without locks
                held.enter_context(locks.locked(self.path / "folder.lock", lambda: self.path.stat().st_mtime_ns, 0.002))
            if not (about := self.path / "about.json").exists():
                with contextlib.suppress(PermissionError), replacing(about) as file:
                    file.write(json.dumps({"version": VERSION, "data": redact(self._data)}).encode())
            yield

    @contextlib.contextmanager
    def _on_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, DataModulesError) or not error.errno:
                raise
            check_machine(error)
            raise StorageError(
                f"Cannot keep shards in {self.path}: {error.strerror}. Free some space, or set `cache_dir` to a folder "
                "on a local disk."
            ) from None


def _limited(pulse: Pulse, shard: Shard) -> Pulse:
    """However long a job is suspended, that counts as a second."""
    last, spent = time.monotonic(), 0.0

    def limited() -> None:
        nonlocal last, spent
        pulse()
        last, spent = (now := time.monotonic()), spent + min(now - last, 1)
        if spent > locks.LONGEST_WAIT_SECONDS:
            raise StorageError(
                f"{shard.location} has not arrived in {locks.LONGEST_WAIT_SECONDS:.0f} s. Check the storage, then "
                "resume from the last checkpoint."
            )

    return limited


def _digest(shard: Shard) -> str:
    return xxhash.xxh3_128_hexdigest(os.fsencode(f"{shard.location}\0{shard.version}"))


def _name(shard: Shard, kind: str) -> str:
    return f"{_digest(shard)}-{shard.size}.{'table' if kind == 'shard' and _is_parquet(shard) else kind}"


def _is_parquet(shard: Shard) -> bool:
    return shard.name.lower().endswith(".parquet")


def _asked_at(shard: Shard) -> float:
    return (shard.files.asks_since or 0) - 0.05  # files are dated by a coarser clock


def stored_shards(root: Path) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Our folders under `root`, with what each holds, as `stored_caches` gives the others."""
    for folder in sorted(root.glob("v*-shards-*")):
        if _FOLDER.fullmatch(folder.name) and os.access(folder, os.R_OK):
            about: dict[str, Any] = {"data": "Unknown data", "mode": "shards", "max_side": None}
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                about["data"] = str(json.loads((folder / "about.json").read_bytes())["data"])
            stored = _stored_in(folder)
            yield folder, about | {"entries": len({each.key for each in stored}), "bytes": sum(e.size for e in stored)}


def shard_files_of(folder: Path) -> list[Path]:
    """Those that we wrote. The description comes last, to be deleted last."""
    return [*(each.path for each in _stored_in(folder)), *sorted(folder.glob("*.lock")), folder / "about.json"]


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.3g} GB" if size < 1e12 else f"{size / 1e9:,.0f} GB"
