"""`datamodules bench`."""

import contextlib
import cProfile
import itertools
import pstats
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Generator
from typing import Any

import torch
from omegaconf import DictConfig

from datamodules.batch import Batch
from datamodules.cli.config import build_datamodule
from datamodules.cli.models import Reference, build_model, count_outputs
from datamodules.cli.own_models import set_pretrained
from datamodules.settings import check_number
from datamodules.tasks.base import DataModule
from datamodules.world import usable_cores

_TOGETHER = "decode and resize, in C"
# A stage is the time under calls from one function, or from any, to another.
_STAGES = {
    ("_opened", "open"): "read",
    ("_opened", "result"): "read",
    ("place", "frames"): "decode",
    (None, "place_jpegs"): _TOGETHER,
    (None, "resize_into"): "resize",
    (None, "training_view"): "augment",
    (None, "apply"): "augment",
    (None, "transformed"): "your transform",
    (None, "stack_clips"): "stack, normalise and mix",
}
_WORTH_A_WORKER, _NEGLIGIBLE = 1.05, 0.002


def run(config: DictConfig) -> None:
    """Find the bottleneck, and the best worker and prefetch counts."""
    check_number("seconds", config.seconds, 0.01)
    dm = build_datamodule(config)
    dm.device = dm.device or ("cuda" if torch.cuda.is_available() else "cpu")
    dm.prepare_data()
    print(dm.summary())
    print("\nMilliseconds a sample, in one process" + (", once cached:" if dm.cache else ":"))
    stages = stage_times(dm, config.seconds)
    for name, seconds in stages.items():
        print(f"  {name:<26}{seconds * 1000:8.2f}{seconds / sum(stages.values()):6.0%}")

    print("\nworkers  prefetch  samples/s")
    cores = usable_cores(dm.planner.find_world())
    counts = sorted({2**power for power in range(cores.bit_length())} | {cores, 2 * cores if cores <= 8 else cores})
    best, costs = (0.0, 0, 0), []
    for workers, dm.prefetch in itertools.product(counts, (2, 4)):
        dm.num_workers = workers
        rate, _, *cost = _time(dm, config.seconds, lambda batch: None)
        costs.append(cost)
        print(f"{dm.num_workers:7}{dm.prefetch:10}{rate:11,.0f}")
        if rate > best[0] * _WORTH_A_WORKER:
            best = rate, workers, dm.prefetch

    seconds, samples = min(costs)
    print(
        f"\nThe main process spends {seconds * 1000:.2f} ms of CPU time on a batch, so any number of workers gives at "
        f"most about {samples / seconds:,.0f} samples/s for each device."
    )
    _, dm.num_workers, dm.prefetch = best
    name, waiting = config.model.get("_target_") or config.model.name, 0.0
    try:
        if dm.make_request().captions and not config.model.get("_target_"):
            print("\nThe command has no model for captions, so training is not timed. Give one as model._target_=.")
        else:
            rate, waiting, *_ = _time(dm, config.seconds, _training_step(config, dm))
            print(
                f"\nTraining {name} on {dm.device}: {rate:,.0f} samples/s, {waiting:.0%} of each step waiting for data."
            )
    except RuntimeError as error:
        if "not attached to a `Trainer`" not in str(error):
            raise
        print(f"\nThe training step of {name} needs a Trainer, so it is not timed.")
    avoidable = sum(stages.get(name, 0) for name in ("read", "decode", _TOGETHER))
    if waiting > 0.1 and dm.cache is None and avoidable > sum(stages.values()) / 2:
        print("Most loading time is reading and decoding, which datamodule.cache=raw or compact saves.")
    print(f"Best: datamodule.num_workers={dm.num_workers} datamodule.prefetch={dm.prefetch}")


def stage_times(dm: DataModule, seconds: float) -> dict[str, float]:
    feed, decode = dm.planner.make_course().feed(), dm.decode.replace("device", "cpu")
    pipeline = dm.planner.make_pipeline("train", training=True, substitutes=feed.substitutes)
    pipeline = pipeline.changed(device=torch.device("cpu"), decode=decode)
    profile, samples, total, threads = cProfile.Profile(), 0, 0.0, torch.get_num_threads()
    torch.set_num_threads(1)
    for work in feed.works(0, 0):
        if dm.cache or not samples:
            pipeline(work)
        began = time.perf_counter()
        profile.runcall(pipeline, work)
        samples, total = samples + len(work.rows), total + time.perf_counter() - began
        if total > seconds:
            break
    torch.set_num_threads(threads)
    spent: dict[str, float] = defaultdict(float)
    calls = pstats.Stats(profile).stats  # type: ignore[attr-defined]
    for (caller, callee), stage in _STAGES.items():
        spent[stage] += sum(
            times[3]
            for key, entry in calls.items()
            if key[2] == callee
            for by, times in entry[4].items()
            if caller in (None, by[2])
        )
    spent["other"] = max(total - sum(spent.values()), 0)
    return {name: value / samples for name, value in spent.items() if value > total * _NEGLIGIBLE}


def _training_step(config: DictConfig, dm: DataModule) -> Callable[[Batch], None]:
    set_pretrained(config, False)
    model = build_model(config, dm, count_outputs(dm)).to(dm.device)
    warnings.filterwarnings("ignore", "You are trying to `self.log")
    optimizer = torch.optim.AdamW(model.parameters())
    precision = str(config.trainer.precision)

    def step(batch: Batch) -> None:
        with torch.autocast(
            model.device.type, torch.bfloat16 if "bf" in precision else torch.float16, "16" in precision
        ):
            loss = model.batch_loss(batch) if isinstance(model, Reference) else model.training_step(batch, 0)
        (loss["loss"] if isinstance(loss, dict) else loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        if model.device.type == "cuda":
            torch.cuda.current_stream().synchronize()

    return step


def _time(dm: DataModule, seconds: float, step: Callable[[Batch], None]) -> tuple[float, float, float, float]:
    """Once the workers' head start is used up: samples a second, the share of the time spent waiting, and for each
    batch this process's CPU seconds and the samples.
    """
    loader = dm.train_dataloader()
    workers = loader.num_workers

    def endless() -> Generator[Any, None, None]:
        while True:
            yield from loader

    with contextlib.closing(loader), contextlib.closing(endless()) as batches:
        step(next(batches))
        for _ in range(workers * dm.prefetch):
            next(batches)
        began, samples, waited, steps = time.perf_counter(), 0, 0.0, 0
        used = time.process_time()
        while time.perf_counter() - began < seconds or steps % (workers or 1):  # workers finish in rounds
            asked = time.perf_counter()
            batch = next(batches)
            waited += time.perf_counter() - asked
            step(batch)
            samples, steps = samples + len(batch.labels), steps + 1
        elapsed, used = time.perf_counter() - began, time.process_time() - used
    return samples / elapsed, waited / elapsed, max(used, 1e-6) / steps, samples / steps
