"""Waits for workers, and notices when one dies or is stuck."""

import atexit
import contextlib
import os
import signal
import threading
from multiprocessing import connection, util
from typing import Any

import torch
from torch.utils.data._utils import MP_STATUS_CHECK_INTERVAL, signal_handling
from torch.utils.data._utils.worker import _ResumeIteration
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

from datamodules.errors import StorageError, WorkerError
from datamodules.workers.buffers import forget_buffers
from datamodules.workers.starting import UNSENT

_SILENCE_SECONDS = 1800
"""Ends a job whose worker is stuck where no signal reaches it."""
_CRASH = (
    "That is a crash in a decoder or other compiled code. Run with num_workers=0 and PYTHONFAULTHANDLER=1 to see where"
)
_CAUSES = {
    "SIGKILL": "Most likely the system ran out of memory. Lower `num_workers`, `prefetch` or the batch size",
    "SIGBUS": "Most likely shared memory ran out (with Docker, use --shm-size=8g), or a mapped file was cut short",
    "SIGSEGV": _CRASH,
    "SIGABRT": _CRASH,
    "SIGILL": _CRASH,
}


class Watched(_MultiProcessingDataLoaderIter):
    """It counts PyTorch's short waits instead of the clock, which goes on while a job is suspended."""

    _silent = 0
    _is_started = False

    @property
    def _persistent_workers(self) -> bool:
        """Not while they start: older PyTorch would then keep a pinning loader's workers and pipes until exit."""
        return self._is_started

    @_persistent_workers.setter
    def _persistent_workers(self, _: bool) -> None:
        pass

    def __init__(self, loader: Any) -> None:
        self._shutdown, self._workers = False, []
        self.dead: list[Any] = []
        self._starter = os.getpid()
        try:
            super().__init__(loader)
        except BaseException:
            self._shutdown = True
            for worker in self._workers:
                worker.kill()
            raise
        self._is_started = True
        atexit.register(self.stop)  # before the workers are killed, of which a pinning thread could read half a batch
        # PyTorch's signal handler would raise wherever the main process happens to be, and only under fork.
        signal_handling._remove_worker_pids(id(self))
        self._worker_pids_set = False
        writer = self._worker_result_queue._writer  # type: ignore[attr-defined]
        util.register_after_fork(writer, type(writer).close)
        self._closing = threading.Event()
        threading.Thread(target=_watch, args=(self._workers, self.dead, writer, self._closing), daemon=True).start()

    @property
    def is_usable(self) -> bool:
        return not self.dead and self._starter == os.getpid()

    def _get_data(self) -> Any:
        try:
            return super()._get_data()
        except Exception:
            ended = connection.wait([worker.sentinel for worker in self._workers], 0.5)
            if dead := self.dead or [worker for worker in self._workers if worker.sentinel in ended]:
                raise WorkerError(_obituary(dead[0])) from None
            raise

    def _try_get_data(self, *args: Any, **kwargs: Any) -> Any:
        arrived, data = super()._try_get_data(*args, **kwargs)
        self._silent = 0 if arrived else self._silent + 1
        if self._silent * MP_STATUS_CHECK_INTERVAL > _SILENCE_SECONDS:
            raise StorageError(f"A worker has been stuck for {_SILENCE_SECONDS} s. Check the storage, then resume.")
        return arrived, data

    def stop(self) -> None:
        """Not named `close`, which `yield from` would call when a pass is left early."""
        atexit.unregister(self.stop)
        if self._starter != os.getpid():  # a forked copy must leave the workers to their parent
            self._shutdown = True
            return
        self._closing.set()
        if self.dead and self._pin_memory:  # PyTorch would wake that thread through the pipe, which is closed
            self._pin_memory_thread_done_event.set()
            del self._pin_memory_thread
        elif not self.dead and not self._shutdown and torch.multiprocessing.get_sharing_strategy() == "file_system":
            self._drain()
        self._shutdown_workers()
        forget_buffers([worker.pid for worker in self._workers])

    def _drain(self) -> None:
        """Named shared memory that was sent is freed only once it has been received."""
        self._workers_done_event.set()
        for queue in self._index_queues:
            queue.put(_ResumeIteration())  # which a worker answers after all else
        waiting, arrived = len(self._workers), True
        with contextlib.suppress(Exception):
            while waiting and arrived:
                arrived, data = self._try_get_data()
                waiting -= arrived and isinstance(data[0], _ResumeIteration)


def _watch(workers: list[Any], dead: list[Any], writer: Any, closing: threading.Event) -> None:
    """A worker may die in the middle of a message. Whoever reads that waits until the pipe has no writer left."""
    ended = connection.wait([worker.sentinel for worker in workers])
    if not closing.is_set():
        dead.extend(worker for worker in workers if worker.sentinel in ended)
        for worker in workers:
            if worker not in dead:
                worker.kill()
        writer.close()


def _obituary(worker: Any) -> str:
    worker.join(5)
    code = worker.exitcode or 0
    if code < 0:
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        cause = _CAUSES.get(name, "Another process sent it")
        return f"A loading worker (process {worker.pid}) was killed by {name}. {cause}."
    if code == UNSENT:
        return (
            "A loading worker could not pickle a batch, for the reason printed above. Let the dataset, transform and "
            "collate function give only values that can be pickled, or set num_workers=0."
        )
    return (
        f"A loading worker (process {worker.pid}) ended with the code {code}. Its error, if any, is printed above. "
        "Run with num_workers=0 to see where it comes from."
    )
