"""Which rank this is, and how ranks agree on something."""

import os
import weakref
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

_group: Any = lambda: None  # noqa: E731


@dataclass(frozen=True)
class World:
    rank: int = 0
    devices: int = 1
    nodes: int = 1

    @property
    def per_node(self) -> int:
        return max(self.devices // self.nodes, 1)


def current_world(trainer: Any) -> World:
    """From the running Trainer, else from `torch.distributed`."""
    if trainer is not None:
        shares = trainer.distributed_sampler_kwargs
        return World(shares["rank"], shares["num_replicas"], trainer.num_nodes) if shares else World()
    if not is_distributed():
        return World()
    devices = dist.get_world_size()
    return World(dist.get_rank(), devices, max(devices // int(os.environ.get("LOCAL_WORLD_SIZE", devices)), 1))


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def sum_over_ranks(counts: list[int]) -> list[int]:
    values = torch.tensor(counts)
    dist.all_reduce(values, group=_cpu_group())
    return values.tolist()


def gather_from_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value, group=_cpu_group())
    return values


def _cpu_group() -> Any:
    """A group of our own on the CPU, so that agreeing neither waits for the GPU nor mixes with the model's traffic."""
    global _group
    group = _group()
    if group is None or group not in dist.distributed_c10d._world.pg_map:
        group = dist.new_group(backend="gloo")
        _group = weakref.ref(group)
    return group
