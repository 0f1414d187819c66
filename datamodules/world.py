"""Which rank this is, and which cores are its own."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import loky
import torch
import torch.distributed as dist


@dataclass(frozen=True)
class World:
    """
    Attributes:
        rank: Which of the `devices` shares of each batch this process takes. Tensor-parallel ranks take the same.
        local: This process's position among all on its node, and their number, where the rest does not imply them.
        copies: How many processes take each share.
    """

    rank: int = 0
    devices: int = 1
    nodes: int = 1
    local: tuple[int, int] | None = None
    copies: int = 1

    @property
    def processes(self) -> int:
        return self.devices * self.copies

    @property
    def per_node(self) -> int:
        return max(self.devices // self.nodes, 1)

    @property
    def on_node(self) -> tuple[int, int]:
        return self.local or (self.rank % self.per_node, self.per_node)


def strategy_world(strategy: Any) -> World | None:
    """That of a Trainer's or Fabric's strategy, if it has several processes."""
    if not (shares := getattr(strategy, "distributed_sampler_kwargs", None)):
        return None
    nodes, devices = getattr(strategy, "num_nodes", 1), shares["num_replicas"]
    local = strategy.local_rank, max(strategy.world_size // nodes, 1)
    return World(shares["rank"], devices, min(nodes, devices), local, max(strategy.world_size // devices, 1))


def launched_world() -> World:
    """That of `torch.distributed`. Only the launcher knows the nodes: torchrun, DeepSpeed, Open MPI or srun."""
    if not is_distributed():
        return World()
    devices, here = dist.get_world_size(), _count("LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    nodes = devices // here if here else _count("SLURM_STEP_NUM_NODES")
    if not nodes and _count("SLURM_NTASKS") == devices:
        nodes = _count("SLURM_NNODES", "SLURM_JOB_NUM_NODES")
    return World(dist.get_rank(), devices, min(max(nodes, 1), devices))


def _count(*variables: str) -> int:
    """The first of these that is set, or 0."""
    return next((int(value) for name in variables if (value := os.environ.get(name, "")).isdecimal()), 0)


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def usable_cores(world: World) -> int:
    """This process's share of the cores that affinity, container quotas and SLURM allow."""
    cores, processes = loky.cpu_count(), world.on_node[1]
    nodes = _count("SLURM_STEP_NUM_NODES", "SLURM_NNODES", "SLURM_JOB_NUM_NODES") or world.nodes
    tasks = min(_count("SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") // nodes, processes)
    on_node = _count("SLURM_CPUS_ON_NODE") or os.cpu_count() or cores
    if tasks <= 1:
        return max(min(cores, on_node) // processes, 1)
    # Where SLURM binds each task to cores of its own, the affinity is a task's share already.
    return max(min(cores, _count("SLURM_CPUS_PER_TASK") or on_node // tasks) // (processes // tasks), 1)


def numa_cores(world: World, device: torch.device, system: Path = Path("/sys")) -> set[int]:
    """The allowed cores of the NUMA node nearest this rank's GPU, or of its share of the nodes. Empty if unknown."""
    nodes = sorted(int(path.name[4:]) for path in (system / "devices/system/node").glob("node[0-9]*"))
    if not nodes:
        return set()
    node = nodes[world.on_node[0] * len(nodes) // world.on_node[1]]
    card: Any = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    if hasattr(card, "pci_domain_id"):  # older PyTorch does not give the address
        address = f"{card.pci_domain_id:04x}:{card.pci_bus_id:02x}:{card.pci_device_id:02x}.0"
        if (nearest := system / f"bus/pci/devices/{address}/numa_node").exists() and int(nearest.read_text()) >= 0:
            node = int(nearest.read_text())
    spans = (system / f"devices/system/node/node{node}/cpulist").read_text().strip().split(",")
    ends = [[int(end) for end in span.split("-")] for span in spans if span]
    return {core for span in ends for core in range(span[0], span[-1] + 1)} & os.sched_getaffinity(0)
