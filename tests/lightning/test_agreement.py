"""Two ranks in a plain loop, in a group that has no back end for CPU tensors, as NCCL has none."""

import datetime
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

import datamodules as d
import kit
from datamodules.collectives import broadcast, gather, total
from datamodules.loading import agreement
from datamodules.world import World


def make(labels=(0, 1) * 6, **options):
    images = np.zeros((len(labels), 8, 8, 3), np.uint8), np.array(labels)
    data = {"train": images, "val": images}
    return d.ClassificationDataModule(data, batch_size=2, image_size=8, num_workers=0, **options)


def rows(loader):
    return [row for batch in loader for row in batch.indices.tolist()]


def items(loader):
    return [row for batch in loader for row in batch.tolist()]


def exchanges(rank):
    both, split = World(rank, 2), World(0, 1, copies=2)
    assert gather({"rank": rank}, both) == [{"rank": 0}, {"rank": 1}]
    assert (broadcast(rank, both), broadcast(rank, split), gather(rank, split)) == (0, 0, [0])
    counts = torch.tensor([[rank + 1, 2**40 + 1]]).T
    assert total(counts, both).flatten().tolist() == [3, 2**41 + 2] and counts[0] == rank + 1
    if rank:  # nobody else is asked
        assert (gather(rank, World()), broadcast(rank, World()), total(counts, World())[0]) == ([1], 1, 2)


def job(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("cuda:gloo", f"file://{Path('group').absolute()}", datetime.timedelta(seconds=60), 2, rank)
    both, seen = World(rank, 2), {}
    exchanges(rank)

    agreement.PATIENCE = 0.1
    for alone in (1, 0):
        if rank == alone:
            assert len(rows(make().val_dataloader())) == 6 and len(items(d.Loader(range(6), seed=9))) == 3
        gather(None, both)

    agreement.PATIENCE = 60
    for seed in (42, 43):
        os.environ["PL_GLOBAL_SEED"] = str(seed + rank)
        seen[seed] = rows(make().train_dataloader()), items(d.Loader(range(12), batch_size=2, shuffle=True))
    os.environ["PL_GLOBAL_SEED"] = "0"
    batches = iter(loader := make(seed=7 + rank).train_dataloader())
    next(batches)
    (resumed := make(seed=7 + rank).train_dataloader()).load_state_dict(broadcast(loader.state_dict(), both))
    assert rows(resumed) == rows(batches)
    assert len(items(d.Loader(range(3 + rank), shard=False))) == 3 + rank

    agreement.PATIENCE = 0.1
    for loader, cause in (
        (make((rank, 1 - rank) * 6 + (0, 1)).train_dataloader(), "digest of their names and labels: rank"),
        (make((0, 1) * (4 + rank)).val_dataloader(), f"samples: rank {rank} has {8 + 2 * rank}"),
        (d.Loader(range(8 + rank), batch_size=2), f"samples: rank {rank} has {8 + rank}"),
    ):
        with pytest.raises(d.DataError, match=f"(?s)do not load the same.*{cause}"):
            for _ in loader:
                gather(None, both)  # as the gradients are
    torch.save(gather(seen, both), f"seen{rank}.pt")


def test_ranks_take_one_seed_refuse_other_data_and_may_iterate_alone():
    ranks = [kit.forked(lambda rank=rank: job(rank)) for rank in range(2)]
    for process in ranks:
        process.join(120)
        process.kill()
    first, second = torch.load("seen0.pt")
    for seed in (42, 43):
        whole = rows(make(seed=seed).train_dataloader()), items(d.Loader(range(12), shuffle=True, seed=seed))
        for left, right, order in zip(first[seed], second[seed], whole):
            assert np.hstack([np.reshape(left, (3, 2)), np.reshape(right, (3, 2))]).flatten().tolist() == order
