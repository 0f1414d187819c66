"""Locks between jobs. One is waited for only while its holder shows signs of life, as a suspended job does not."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from datamodules.decoding.watchdog import progress

PATIENCE_SECONDS = 3.0
LONGEST_WAIT_SECONDS = 1800.0
"""For a holder that lives, but hangs on its storage."""
_given_up: dict[Path, object] = {}
"""The last sign of each holder that has stalled, so that it costs the wait once."""


@contextlib.contextmanager
def locked(path: Path, sign: Callable[[], object], poll: float) -> Iterator[None]:
    """Raises TimeoutError once `sign`, which the holder's work changes, has stayed the same for a while."""
    lock, began, last = FileLock(path), time.monotonic(), _given_up.get(path)
    deadline = wait = 0.0
    while True:
        with contextlib.suppress(Timeout):
            lock.acquire(timeout=wait, poll_interval=poll)
            break
        progress()  # the wait is no fault of the file that is being loaded
        now, wait = time.monotonic(), 0.2
        if (seen := sign()) != last:
            last, deadline = seen, now + PATIENCE_SECONDS
        if now > min(deadline, began + LONGEST_WAIT_SECONDS):
            _given_up[path] = last
            raise TimeoutError(path)
    _given_up.pop(path, None)
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def turn(path: Path) -> Iterator[bool]:
    """True for the process that came first. The others wait for it, and then go on side by side."""
    beats: set[int] = set()

    def beat() -> int:
        # The holder sets the time of access, as an attempt to lock may change the other times.
        beats.add(seen := path.stat().st_atime_ns)
        return seen

    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError, NotImplementedError):  # a stalled holder, or a folder that takes no lock
            held.enter_context(locked(path, beat, 0.05))
            held.close() if beats else held.enter_context(beating(path))
        yield not beats


@contextlib.contextmanager
def beating(path: Path) -> Iterator[None]:
    """Keeps the file's times fresh for as long as this process runs."""
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(PATIENCE_SECONDS / 10):
            with contextlib.suppress(OSError):
                os.utime(path)

    (thread := threading.Thread(target=beat, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
