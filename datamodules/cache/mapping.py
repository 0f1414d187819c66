"""Memory-mapped files, which stay mapped in a spawned worker. A forked one shares the mapping anyway."""

import mmap
import os
import shutil
import weakref
from multiprocessing import context, reduction
from pathlib import Path
from typing import Any

import pyarrow as pa

COPIED_BYTES = 2**26
"""A mapped file that another program cuts short kills the process. Up to this size, a copy in memory costs little."""


class _Mapping(mmap.mmap):
    descriptor: int
    address: int

    def __reduce__(self) -> tuple[Any, ...]:
        # By descriptor, as another job may have replaced the file under its name.
        return _adopt, (reduction.DupFd(self.descriptor),)


_mappings: weakref.WeakSet[_Mapping] = weakref.WeakSet()


def mapped(path: Path) -> pa.Buffer:
    """Raises OSError or ValueError if the file is missing or empty."""
    with open(path, "rb") as file:
        if not hasattr(os, "memfd_create") or os.fstat(file.fileno()).st_size > COPIED_BYTES:
            return pa.py_buffer(_map(file.fileno()))
        with open(os.memfd_create(path.name), "w+b") as copy:
            shutil.copyfileobj(file, copy)
            copy.flush()
            return pa.py_buffer(_map(copy.fileno()))


def _map(descriptor: int) -> _Mapping:
    mapping = _Mapping(descriptor, 0, access=mmap.ACCESS_READ)
    mapping.descriptor, mapping.address = os.dup(descriptor), pa.py_buffer(mapping).address
    weakref.finalize(mapping, os.close, mapping.descriptor)
    _mappings.add(mapping)
    return mapping


def _adopt(descriptor: Any) -> _Mapping:
    return _map(descriptor.detach())


def _part(mapping: _Mapping, start: int, size: int) -> pa.Buffer:
    return pa.py_buffer(mapping).slice(start, size)


def _reduce(buffer: pa.Buffer) -> Any:
    for mapping in list(_mappings) if context.get_spawning_popen() and hasattr(reduction, "DupFd") else ():
        if 0 <= buffer.address - mapping.address <= len(mapping) - buffer.size:
            return _part, (mapping, buffer.address - mapping.address, buffer.size)
    return buffer.__reduce_ex__(4)


reduction.ForkingPickler.register(pa.Buffer, _reduce)
