"""Batch memory that a worker shares with the main process, and uses again once the main process has let go of it.

Fresh shared memory costs a page fault for every 4 kB, which takes longer than resizing the images that fill it. And
handing a buffer over would be most of the main process's work for a batch, so that is done only once.
"""

import gc
import itertools
import math
import os
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamodules.workers import shared_memory

_IN_USE, _RECEIVED, _RETIRED = range(3)
_HEADER = 64
"""It holds those flags, and keeps the pixels aligned."""
_SPARES = 4
_Name = tuple[int, int]
"""A worker's process and a count."""
_received: dict[_Name, np.ndarray] = {}
_made = itertools.count()
_owners: "weakref.WeakSet[Buffers]" = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_received.clear)


@dataclass
class _Buffer:
    name: _Name
    shared: Tensor
    memory: np.ndarray


@dataclass
class Lease:
    """A tensor in a worker's buffer. It unpickles as a plain tensor that frees the buffer when its last view goes."""

    tensor: Tensor
    buffer: _Buffer

    def cancel(self) -> None:
        self.buffer.memory[_IN_USE] = 0

    def __reduce__(self) -> tuple[Any, ...]:
        if not self.tensor.is_shared():
            return torch.as_tensor, (self.tensor,)
        shared, tensor = None if self.buffer.memory[_RECEIVED] else self.buffer.shared, self.tensor
        return _arrive, (self.buffer.name, shared, tensor.dtype, tuple(tensor.shape), tensor.stride())


def _arrive(name: _Name, shared: Tensor | None, dtype: torch.dtype, shape: Sequence[int], strides: Any) -> Tensor:
    for other, memory in list(_received.items()):
        if memory[_RETIRED]:
            _received.pop(other, None)
    if shared is not None:
        _received[name] = shared.numpy()
    memory = _received[name]
    memory[_RECEIVED] = 1
    payload = memory[_HEADER : _HEADER + math.prod(shape) * dtype.itemsize]
    weakref.finalize(payload, _release, memory, os.getpid()).atexit = False
    return torch.from_numpy(payload).view(dtype).as_strided(shape, strides)


def _release(memory: np.ndarray, owner: int) -> None:
    if os.getpid() == owner:  # a forked child's copy says nothing about the original
        memory[_IN_USE] = 0


def forget_buffers(workers: Collection[int | None]) -> None:
    """Let go of the buffers of these processes, which have ended. Batches that are still held stay whole."""
    for name in list(_received):
        if name[0] in workers:
            _received.pop(name, None)


def free_buffers() -> None:
    """For a worker that ends. Named shared memory would otherwise stay until the main process ends too."""
    for owner in _owners:
        owner.clear()
    gc.collect()


class Buffers:
    def __init__(self) -> None:
        self._buffers: list[_Buffer] = []

    def clear(self) -> None:
        self._buffers = []

    def lease(self, shape: Sequence[int], order: Sequence[int], dtype: torch.dtype) -> Lease:
        """A tensor of `shape` whose axes lie in memory in `order`."""
        size = _HEADER + math.prod(shape) * dtype.itemsize
        free = [each for each in self._buffers if not each.memory[_IN_USE]]
        fitting = [each for each in free if len(each.memory) >= size][-_SPARES - 1 :]
        for each in free:
            each.memory[_RETIRED] = not any(each is kept for kept in fitting)
        self._buffers = [each for each in self._buffers if not each.memory[_RETIRED]]
        if not fitting:
            storage = shared_memory.allocate(size)
            shared = torch.empty(0, dtype=torch.uint8).set_(torch.UntypedStorage(size) if storage is None else storage)
            fitting = [_Buffer((os.getpid(), next(_made)), shared, shared.numpy())]
            self._buffers += fitting if storage is not None else []
            _owners.add(self)
        buffer = fitting[-1]
        buffer.memory[_IN_USE] = 1
        return Lease(laid_out(buffer.shared[_HEADER:size], shape, order, dtype), buffer)


def laid_out(memory: Tensor, shape: Sequence[int], order: Sequence[int], dtype: torch.dtype) -> Tensor:
    """These bytes as a tensor of `shape` whose axes lie in `order`."""
    stored = memory.view(dtype).view([shape[axis] for axis in order])
    return stored.permute([order.index(axis) for axis in range(len(order))])
