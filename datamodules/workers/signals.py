"""Keeps a job's signals from its workers.

A scheduler may signal every process of a job. A worker would die of that, or under fork run the main process's
handler, which writes a checkpoint of the weights as they were when the worker started.
"""

import contextlib
import signal
from collections.abc import Iterator


def _named(*names: str) -> set[int]:
    return {getattr(signal, name) for name in names if hasattr(signal, name)}


_REQUEUE = _named("SIGUSR1", "SIGUSR2", "SIGHUP")
"""Ignored in any case, as workers may start before Lightning has set its handlers."""
_NEEDED = _named("SIGINT", "SIGTERM", "SIGCHLD", "SIGALRM")
"""What stops a worker, and what it uses itself."""


def _handled() -> set[int]:
    return {number for number in signal.valid_signals() if callable(signal.getsignal(number))}


def of_main_process() -> set[int]:
    return (_REQUEUE | _handled()) - _NEEDED


@contextlib.contextmanager
def held_back() -> Iterator[None]:
    """Processes that start meanwhile inherit this, so they are safe from the first: the fork server too."""
    with contextlib.ExitStack() as stack:
        if hasattr(signal, "pthread_sigmask"):
            before = signal.pthread_sigmask(signal.SIG_BLOCK, of_main_process())
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        yield


def leave_to_main_process(numbers: set[int]) -> None:
    """In a new worker: ignore these signals, and drop the handlers that it has inherited for any other."""
    signal.set_wakeup_fd(-1)
    for number in _handled() - numbers:
        signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    for number in numbers:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
