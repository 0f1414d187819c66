"""Times loaders against each other, and measures memory."""

import functools
import itertools
import json
import os
import platform
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROUNDS = 9


def machine():
    names = [
        line.partition(":")[2].strip()
        for line in Path("/proc/cpuinfo").read_text().splitlines()
        if "model name" in line
    ]
    return f"{len(os.sched_getaffinity(0))} cores of {names[0] if names else platform.machine()}"


def linked(files, count, folder):
    """Class folders of `count` links to these files."""
    files = sorted(files)
    for number in range(count):
        source = files[number % len(files)]
        link = folder / f"class{number % 10}" / f"{number:06}{source.suffix}"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(source.absolute())
    return folder


def disk_bytes(path):
    return sum(file.stat().st_blocks * 512 for file in [path, *path.rglob("*")])


def _cpu_seconds():
    me = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in [me, *me.children(recursive=True)])


def time_epoch(epoch):
    """Milliseconds an item: of the clock, of all processes' CPU, and of this one's. `epoch()` yields the inputs."""
    used, began, own = _cpu_seconds(), time.perf_counter(), time.process_time()
    items = sum(map(len, epoch()))
    wall, own = time.perf_counter() - began, time.process_time() - own
    return [seconds * 1000 / items for seconds in (wall, _cpu_seconds() - used, own)]


def warm(folder):
    """Read every file, as a machine may drop idle pages while the other loader has its turn."""
    buffer = bytearray(2**20)
    for path in filter(Path.is_file, folder.rglob("*")):
        with open(path, "rb", buffering=0) as file:
            while file.readinto(buffer):
                pass


def first_epoch(epoch):
    """The kinds of output in an epoch that is not counted, and the workers that it started."""
    before = set(psutil.Process().children())
    kinds = {(tuple(inputs.shape[1:]), inputs.dtype) for inputs in epoch()}
    workers = [worker.pid for worker in set(psutil.Process().children()) - before]
    for pid in workers:
        _forget_peak(pid)
    return kinds, workers


def _private_mb(workers):
    """Of the largest, at its peak. Whether an idle worker has given a batch's memory back is up to the allocator.

    Batches in shared memory are left out, as their number depends on timing.
    """

    def peak(pid):
        own = (part for part in psutil.Process(pid).memory_maps() if not part.path.startswith("/dev/shm"))
        return sum(part.private_dirty for part in own) / 1e6 + _status_mb("VmHWM", pid) - _status_mb("VmRSS", pid)

    return round(max(map(peak, workers), default=0))


def _ratios(ours, theirs):
    ratios = [other[0] / own[0] for own, other in zip(ours, theirs)]
    return {"ratio": round(statistics.median(ratios), 2), "range": [round(min(ratios), 2), round(max(ratios), 2)]}


def compare(ours, peers, folder, rounds=ROUNDS, releases=()):
    """Alternate the loaders after an epoch of each that is not counted. All their files are in `folder`.

    `peers` is one, or a list of which the quickest counts. `releases` are today's code and an earlier commit's,
    each in a process of its own, as a peer's threads and memory would count against whichever shared a process with it.
    """
    (kinds, _), trials, workers = first_epoch(ours), [], []
    for peer in peers if isinstance(peers, list) else [peers]:
        inputs = iter(peer())
        kinds.add((tuple((first := next(inputs)).shape[1:]), first.dtype))
        trials.append((time_epoch(lambda rest=inputs: rest)[0], peer))
    timers = [functools.partial(time_epoch, each) for each in (ours, min(trials, key=lambda trial: trial[0])[1])]
    for release in releases:
        its_kinds, its_workers = release.ask("first_epoch")
        kinds, workers = kinds | its_kinds, [*workers, its_workers]
        timers.append(functools.partial(release.ask, "time_epoch"))
    assert len(kinds) == 1, f"The loaders give different outputs: {kinds}"
    times = [[] for _ in timers]
    for _, (own, timer) in itertools.product(range(rounds), zip(times, timers)):
        warm(folder)
        own.append(timer())
    (wall, cpu, main), (peer_wall, peer_cpu, _) = (map(statistics.median, zip(*each)) for each in times[:2])
    result = _ratios(*times[:2]) | {
        "items_per_second": [round(1000 / wall), round(1000 / peer_wall)],
        "cpu_ms": [float(f"{each:.3g}") for each in (cpu, peer_cpu)],
        "cap": int(float(f"{1000 / main:.2g}")),
    }
    if releases:
        result |= {"earlier": _ratios(*times[2:]), "worker_mb": list(map(_private_mb, workers))}
    return result


def _status_mb(field, pid="self"):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def _forget_peak(pid="self"):
    Path(f"/proc/{pid}/clear_refs").write_text("5")


def cost(function):
    """Its result, its seconds, and how many MB its peak lay above the memory in use before."""
    _forget_peak()
    before, began = _status_mb("VmRSS"), time.perf_counter()
    result = function()
    return result, time.perf_counter() - began, _status_mb("VmHWM") - before


def in_own_process(*arguments):
    """Run this script again, so that no measurement inherits another's memory or threads. It prints JSON last."""
    output = subprocess.run(
        [sys.executable, sys.argv[0], *map(str, arguments)], stdout=subprocess.PIPE, text=True, check=True
    )
    return json.loads(output.stdout.splitlines()[-1])
