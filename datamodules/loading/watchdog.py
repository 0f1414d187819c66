"""Interrupts a read or decode that stalls."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from datamodules.errors import MediaError


@contextlib.contextmanager
def watchdog(seconds: float | None) -> Iterator[Callable[[], object]]:
    """Yields a function that starts the countdown anew. It does nothing where the alarm signal is not ours to use."""
    usable = hasattr(signal, "SIGALRM") and threading.current_thread() is threading.main_thread()
    if not seconds or not usable or signal.getsignal(signal.SIGALRM) != signal.SIG_DFL:
        yield lambda: None
        return

    def expire(*_: Any) -> None:
        raise MediaError(f"it was still loading after {seconds:g} s; raise `timeout` if the storage is that slow")

    slack, stale_at = seconds / 100, 0.0  # setting the timer at every call would cost 3% of a cached epoch

    def restart() -> None:
        nonlocal stale_at
        if (now := time.monotonic()) >= stale_at:
            stale_at = now + slack
            signal.setitimer(signal.ITIMER_REAL, seconds + slack)

    signal.signal(signal.SIGALRM, expire)
    try:
        yield restart
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
