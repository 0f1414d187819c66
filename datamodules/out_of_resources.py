"""Tells a machine that has run out of memory or file descriptors from a file that is bad."""

import errno
import functools
import mmap
import os
import re
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from datamodules.errors import MediaError, StorageError

P = ParamSpec("P")
T = TypeVar("T")
_SPARE_BYTES = 2**28
_NO_FILES = (
    "file descriptors ({}). Raise the limit, as with `ulimit -n 65536`, lower `num_workers`, or close the files that "
    "your own code leaves open."
)
_NO_MEMORY = "memory ({}). Lower `num_workers`, `prefetch` or `batch_size`, or give the job more memory."
# As OpenCV, libjpeg, Pillow, PyTorch, Arrow and Python's threads say it.
_SAYS_MEMORY = re.compile("(?i)insufficient memory|out of memory|can't allocate memory|bad_alloc|start new thread")


def _shortage(error: BaseException | None) -> str | None:
    """Errors are often raised again in other words, so those behind it count too."""
    while error is not None:
        number, library = getattr(error, "errno", None), type(error).__module__.partition(".")[0]
        if number in (errno.EMFILE, errno.ENFILE):
            return _NO_FILES.format(os.strerror(number))
        said = library != "datamodules" and not number and _SAYS_MEMORY.search(str(error)[:1000])
        # FFmpeg also reports a damaged header's sizes as a lack of memory.
        if library != "av" and (isinstance(error, MemoryError) or number == errno.ENOMEM or said):
            return _NO_MEMORY.format(str(error).strip()[-200:] or type(error).__name__)
        error = error.__context__
    return None


def _shortage_now(needed: int) -> str | None:
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
        mmap.mmap(-1, needed, access=mmap.ACCESS_COPY).close()  # never touched, so it costs nothing
    except OSError as error:
        return _shortage(error)
    return None


def check_machine(error: BaseException, needed: int = 0) -> None:
    """Raise StorageError if the machine is to blame for `error`.

    Many decoders call a file damaged when they get no memory. So before a file is blamed, the machine must show that
    it can open one more, and give the bytes `needed` with some to spare.
    """
    if isinstance(error, StorageError):
        return
    blames_a_file = needed or isinstance(error, MediaError)
    if cause := _shortage(error) or (blames_a_file and _shortage_now(needed + _SPARE_BYTES)):
        raise StorageError(f"This process has run out of {cause}") from None


def checking_machine(function: Callable[P, T]) -> Callable[P, T]:
    """Apply `check_machine` to whatever the function raises."""

    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except Exception as error:
            check_machine(error)
            raise

    checked.__code__ = checked.__code__.replace(co_name=function.__name__)  # profiles, as `bench` takes, go by this
    return functools.wraps(function)(checked)
