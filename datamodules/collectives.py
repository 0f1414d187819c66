"""Every exchange between ranks.

Each follows the `World` that it is given, so a Trainer of one device inside a larger group asks nobody. Every process
of that world has to call it.
"""

import weakref
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from datamodules.errors import SettingError
from datamodules.world import World, is_distributed

T = TypeVar("T")
_hosts: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""Our gloo group beside each default group. Both end with `destroy_process_group`."""


def gather(value: T, world: World) -> list[T]:
    """One value for each share of the data, in rank order. They are pickled, so move tensors to the CPU first."""
    if world.processes == 1:
        return [value]
    group, pairs = _group_and_device(world)[0], list[Any]([None] * world.processes)
    dist.all_gather_object(pairs, (world.rank, value), group)
    shares = dict(reversed(pairs))  # of the processes that have one share, the first speaks for all
    return [shares[rank] for rank in range(world.devices)]


def total(tensor: Tensor, world: World) -> Tensor:
    """The sum over the shares of the data, on the tensor's own device. The tensor is left as it is."""
    if world.devices == 1:
        return tensor
    group, device = _group_and_device(world, tensor.device)
    summed = tensor.to(device, copy=True, memory_format=torch.contiguous_format)
    dist.all_reduce(summed, group=group)
    return summed.div(world.copies, rounding_mode=None if summed.is_floating_point() else "floor").to(tensor.device)


def broadcast(value: T, world: World) -> T:
    """The first process's value."""
    if world.processes == 1:
        return value
    values = [value]
    dist.broadcast_object_list(values, 0, _group_and_device(world)[0])
    return values[0]


def count_ranks(flag: bool) -> tuple[int, int]:
    """How many of all processes raise the flag, and of how many. It never waits for a GPU, so it suits every step."""
    count = torch.tensor(int(flag))
    dist.all_reduce(count, group=_host_group())
    return int(count), dist.get_world_size()


def _group_and_device(world: World, preferred: torch.device | None = None) -> tuple[Any, torch.device]:
    """The default group and a device that it supports: NCCL refuses CPU tensors. Failing that, gloo on the CPU."""
    if not is_distributed():
        raise SettingError(
            f"This step joins the results of {world.devices} devices through torch.distributed, which the strategy "
            "does not use. Run it on one device."
        )
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config().split(",")]
    if preferred is not None and preferred.type in kinds:
        return None, preferred
    for kind in sorted(kinds, key="cpu".__ne__):
        if hasattr(torch, kind) and getattr(torch, kind).is_available():
            return None, torch.device(kind)
    return _host_group(), torch.device("cpu")


def _host_group() -> Any:
    if dist.group.WORLD not in _hosts:
        _hosts[dist.group.WORLD] = weakref.ref(dist.new_group(backend="gloo"))
    return _hosts[dist.group.WORLD]()
