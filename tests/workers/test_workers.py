import os
import signal
import time
import types
from pathlib import Path

import psutil
import pytest
import torch

import datamodules as d
import kit
from datamodules import world
from datamodules.workers import tuning
from datamodules.world import World


def make(data, **options):
    return d.ClassificationDataModule(data, **{"batch_size": 2, "image_size": 16, "num_workers": 1} | options)


def test_batches_that_are_kept_are_never_overwritten(images):
    loader = make(images).train_dataloader()
    kept = [
        (batch.inputs[1, 0], batch.inputs[1, 0].clone()) for _ in range(3) for at, batch in enumerate(loader) if at % 3
    ]
    assert all(torch.equal(view, copy) for view, copy in kept)


@pytest.mark.parametrize("persistent", [True, False])
def test_persistence(images, persistent):
    before, loader = set(psutil.Process().children()), make(images, persistent_workers=persistent).train_dataloader()
    next(iter(loader))
    workers = [{child for _ in loader for child in psutil.Process().children()} - before for _ in range(2)]
    assert (workers[0] == workers[1]) == persistent and len(workers[0]) == 1
    loader.close()
    assert set(psutil.Process().children()) <= before


def test_workers_follow_affinity_and_are_shared_among_ranks():
    allowed = os.sched_getaffinity(0)
    assert world.usable_cores(World(0, 4, 2)) == max(world.usable_cores(World()) // 2, 1)
    try:
        os.sched_setaffinity(0, {min(allowed)})
        assert world.usable_cores(World()) == 1
    finally:
        os.sched_setaffinity(0, allowed)


@pytest.mark.parametrize(
    ("affinity", "processes", "slurm", "expected"),
    [
        (12, 8, {"NTASKS": 16, "NNODES": 2, "CPUS_ON_NODE": 96, "CPUS_PER_TASK": 12}, 12),
        (96, 8, {"NTASKS": 16, "NNODES": 2, "CPUS_ON_NODE": 96, "CPUS_PER_TASK": 12}, 12),  # tasks are not bound
        (12, 8, {"NTASKS": 8, "NNODES": 1, "CPUS_ON_NODE": 96}, 12),  # --cpus-per-gpu
        (96, 8, {"NTASKS": 2, "NNODES": 2, "CPUS_ON_NODE": 96, "CPUS_PER_TASK": 96}, 12),  # srun torchrun
        (128, 1, {"NTASKS": 1, "NNODES": 1, "CPUS_ON_NODE": 6, "CPUS_PER_TASK": 6}, 6),
        (8, 1, {"NTASKS": 8, "NNODES": 1, "CPUS_ON_NODE": 8}, 8),  # sbatch -n 8, and one process
    ],
)
def test_workers_under_slurm(monkeypatch, affinity, processes, slurm, expected):
    monkeypatch.setattr(world.loky, "cpu_count", lambda: affinity)
    os.environ.update({f"SLURM_{name}": str(value) for name, value in slurm.items()})
    assert world.usable_cores(World(0, processes * slurm["NNODES"], slurm["NNODES"])) == expected


@pytest.mark.parametrize(
    ("step", "batch", "most", "expected"),
    [(1, 0.1, 4, (1, 2)), (1, 1.5, 4, (2, 2)), (0.01, 1, 4, (4, 2)), (0.01, 1, 64, (16, 2))],
)
def test_tuning_finds_the_fewest_workers_that_help(step, batch, most, expected):
    """A model takes `step` seconds, and a worker `batch` seconds; at most `most` of them run at once."""
    search = tuning.Tuning(tuning.Choice(4, 2))
    while search.state()[1] is not None:
        total = max(step, batch / min(search.state()[0].workers, most))
        search.record(tuning.Timing(total, total - step))
    assert search.state()[0] == expected


def test_tuned_workers_change_no_batch(images, monkeypatch):
    monkeypatch.setattr(world.loky, "cpu_count", lambda: 2)
    tuned, fixed = (make(images, num_workers=count, batch_size=1).train_dataloader() for count in ("auto", 0))
    for _ in range(4):
        assert kit.epoch(tuned) == kit.epoch(fixed)
    assert len(tuned._owner.tunings["train"].trials) >= 2
    with pytest.raises(d.SettingError, match=r"num_workers='many'.*'auto'"):
        make(images, num_workers="many")


def test_each_rank_gets_its_numa_node(tmp_path, images, monkeypatch):
    first, *others = sorted(os.sched_getaffinity(0))
    files = {"devices/system/node/node0/cpulist": first, "devices/system/node/node1/cpulist": f"{first + 1}-4000,4002"}
    for name, text in (files | {"bus/pci/devices/0000:3b:00.0/numa_node": 1}).items():
        (kit.touch(tmp_path, [name]) / name).write_text(f"{text}\n")
    found = [world.numa_cores(World(rank, 4), torch.device("cpu"), tmp_path) for rank in range(4)]
    assert found == [{first}] * 2 + [set(others)] * 2

    new, old = types.SimpleNamespace(pci_domain_id=0, pci_bus_id=0x3B, pci_device_id=0), types.SimpleNamespace()
    for card, expected in ((new, set(others)), (old, {first})):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device, card=card: card)
        assert world.numa_cores(World(0, 4), torch.device("cuda:0"), tmp_path) == expected

    monkeypatch.setattr(world.numa_cores, "__defaults__", (tmp_path,))
    for numa, expected in ((True, {first}), (False, {first, *others})):
        assert (
            next(iter(make(images, numa=numa, collate=lambda _: os.sched_getaffinity(0)).val_dataloader())) == expected
        )


def test_batch_memory_is_used_again_once_a_batch_is_dropped(images):
    def buffers_of(process):
        return {
            line.split()[4] for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines() if "/torch_" in line
        }

    before, loader = set(psutil.Process().children()), make(images).train_dataloader()
    counts = [len(buffers_of(*set(psutil.Process().children()) - before)) for _ in range(4) for _ in loader]
    assert len(counts) == 56 and 0 < max(counts) <= 8


PAUSED = """
import os, signal, sys, datamodules as d, cases

def pause(image):
    if not os.path.exists("paused"):
        open("paused", "w").close()
        os.killpg(0, signal.SIGSTOP)
    return image

dm = d.ClassificationDataModule(sys.argv[1], batch_size=8, timeout=1, on_error="raise", num_workers=int(sys.argv[2]))
dm.add_transform(pause)
cases.trainer(max_epochs=1).fit(cases.Recorder(), dm)
"""


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.long
def test_a_job_that_is_suspended_while_it_loads_blames_no_file(images, workers):
    job = kit.start("-c", PAUSED, images, workers, start_new_session=True)
    while job.poll() is None and psutil.Process(job.pid).status() != psutil.STATUS_STOPPED:
        time.sleep(0.1)
    time.sleep(2)
    os.killpg(job.pid, signal.SIGCONT)
    kit.finish(job)
    assert Path("paused").exists()
