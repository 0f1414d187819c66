"""Samplers that change which device sees what."""

from dataclasses import replace

import numpy as np

from datamodules.errors import SettingError
from datamodules.samplers.base import Wrapper
from datamodules.samplers.plan import Job, Runs, Schedule
from datamodules.samplers.streams import Stream
from datamodules.settings import settings


@settings
class FullBatchSampler(Wrapper):
    """Gives every device the whole global batch, in training and evaluation, as model-parallel jobs need."""

    def make_schedule(self, job: Job) -> Schedule:
        return replace(super().make_schedule(replace(job, devices=1)), replicated=True)


@settings
class NodeLocalSampler(Wrapper):
    """Keeps each of N nodes to every N-th sample, so its page cache or `cache` holds only that part.

    Batches then depend on the number of nodes, though not on the devices in each.
    """

    def make_schedule(self, job: Job) -> Schedule:
        nodes, plan_part = job.nodes, super().make_schedule
        if isinstance(job.rows, Runs):
            raise SettingError("ShardSampler already keeps each node to its own shards. Remove NodeLocalSampler.")
        if nodes == 1:
            return plan_part(job)
        if job.batch_size % nodes or len(job.rows) < nodes:
            raise SettingError(
                f"A batch of {job.batch_size} from {len(job.rows)} samples does not divide among {nodes} nodes. "
                "Give `batch_size` per device, or use fewer nodes."
            )
        part = replace(job, batch_size=job.batch_size // nodes, devices=job.devices // nodes, nodes=1, node=0)
        schedules = [plan_part(replace(part, rows=job.rows[node::nodes])) for node in range(nodes)]
        streams = [schedule.stream for schedule in schedules]
        shortest = min(stream.length for stream in streams)

        def take(start: int, stop: int) -> np.ndarray:
            start, stop = start // nodes, stop // nodes
            spans = [
                (number, max(start - number * shortest, 0), min(stop - number * shortest, shortest))
                for number in range(start // shortest, (stop - 1) // shortest + 1)
            ]
            return np.concatenate([s.take(n * s.length + a, n * s.length + b) for s in streams for n, a, b in spans])

        return replace(
            schedules[0],
            stream=Stream(take, shortest * nodes, streams[job.node].rows, streams[0].group, nodes),
            choices=lambda epoch: [(shape, count * nodes) for shape, count in schedules[0].choices(epoch)],
        )
