"""Which rows of a global batch each device takes."""

import math

from datamodules.errors import SettingError
from datamodules.samplers.plan import Step


def training_slice(step: Step, rank: int, devices: int) -> slice:
    """Equal parts where the batch divides; otherwise nearly equal, cut between whole pairs or class groups."""
    count = len(step.indices)
    if step.replicated:
        return slice(0, count)
    if step.nodes > 1:
        count //= step.nodes
        devices //= step.nodes
    node, rank = divmod(rank, devices)
    unit, pair = step.group, math.lcm(step.group, 2)
    if count % (devices * unit) and count // pair >= devices:
        unit = pair
    units = count // unit
    if units < devices and step.group > 1:
        raise SettingError(
            f"A batch of {units} class groups cannot feed {devices} devices. "
            "Raise `batch_size` or lower `samples_per_class`."
        )
    stop = count if rank == devices - 1 else (rank + 1) * units // devices * unit
    return slice(node * count + rank * units // devices * unit, node * count + stop)


def evaluation_steps(count: int, batch_size: int) -> int:
    return math.ceil(count / batch_size)


def evaluation_slice(count: int, batch_size: int, index: int, rank: int, devices: int) -> range:
    """One device's samples in one step; `batch_size` is global. Empty only where there are too few to go round."""
    steps = evaluation_steps(count, batch_size)

    def start(at: int) -> int:
        # Earlier steps give up samples where the last would otherwise leave a device with none.
        spare = (steps - at) * devices if count >= steps * devices else 0
        return min(at * batch_size, count - spare)

    first, size = start(index), start(index + 1) - start(index)
    return range(first - (-size * rank // devices), first - (-size * (rank + 1) // devices))


def evaluation_run(count: int, batch_size: int, index: int, rank: int, devices: int) -> range:
    """As `evaluation_slice`, but each step goes on where the device's last one ended."""
    steps, own = evaluation_steps(count, batch_size), range(count * rank // devices, count * (rank + 1) // devices)

    def start(at: int) -> int:
        return min(at * batch_size // devices, len(own) - (steps - at if len(own) >= steps else 0))

    return own[start(index) : start(index + 1)]
