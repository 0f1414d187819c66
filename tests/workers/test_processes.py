"""How workers start and end under each start method."""

import functools
import gc
import json
import os
import re
import signal
import threading
from pathlib import Path

import psutil
import pytest
import torch

import datamodules as d
import kit
from datamodules.workers import shared_memory


def make(data, **options):
    return d.ClassificationDataModule(data, **{"batch_size": 2, "image_size": 16, "num_workers": 1} | options)


UNGUARDED = """
import functools, json, os, signal, sys
import datamodules as d, kit, mine, psutil
from PIL import Image

Image.MAX_IMAGE_PIXELS = 12345678
mine.SIZE, mine.Options.name, mine.table['a'], mine.step = 2, 'new', 1, lambda: 'patched'
if type(d).__name__ == "module":  # not a guard
    same = functools.cache(lambda value: value)

print("the script runs", flush=True)
HEAVY = "pytorch_lightning", "lightning", "lightning_fabric", "timm", "matplotlib", "torchvision", "torchmetrics"

def imported(items):
    return [name for name in HEAVY if name in sys.modules] + [same(Image.MAX_IMAGE_PIXELS), *mine.state()], os.getpid()

def make(**options):
    augment = d.Augment(auto_augment="rand-m9", erase_prob=0.5)
    options |= {"batch_size": 2, "eval_batch_size": 1, "image_size": 16}
    return d.ClassificationDataModule(sys.argv[1], augment=augment, **options)

expected, found = kit.epoch(make(num_workers=0).train_dataloader()), {}
for method in ("forkserver", "spawn"):
    dm = make(num_workers=1, start_method=method, collate={"val": imported})
    equal, batches = kit.epoch(dm.train_dataloader()) == expected, iter(dm.val_dataloader())
    heavy, worker = next(batches)
    for process in psutil.Process().children(recursive=True):  # as SLURM does, and so to the fork server too
        process.send_signal(signal.SIGUSR1)
    equal = equal and {next(batches)[1] for _ in range(4)} == {worker}
    os.kill(worker, signal.SIGKILL)
    try:
        list(batches)
    except d.WorkerError as error:
        found[method] = equal, heavy, "SIGKILL" in str(error) and "memory" in str(error)
print(json.dumps(found))
"""
MINE = """
import threading

SIZE, table, lock, MISSING, step = 1, {}, threading.Lock(), object(), None

class Options:
    name = "old"

def state(default=MISSING):
    return SIZE, Options.name, table, step(), default is MISSING
"""


def test_a_script_without_a_main_guard_gets_light_workers_that_have_its_changes_and_whose_death_is_noticed(images):
    Path("script.py").write_text(UNGUARDED)
    Path("mine.py").write_text(MINE)
    Path("lightning.py").write_text("raise SystemExit('the user's own lightning.py was run')")
    output = kit.python("script.py", images)
    expected = [True, [12345678, 2, "new", {"a": 1}, "patched", True], True]
    assert output.count("the script runs") == 1
    assert json.loads(re.search("^{.*", output, re.M)[0]) == dict.fromkeys(["forkserver", "spawn"], expected)


@pytest.mark.parametrize(
    ("end", "cause"),
    [
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL.*out of memory"),
        (lambda: os._exit(3), "code 3"),
        (lambda: (number for number in ()), "could not pickle"),
    ],
)
def test_a_dead_worker_is_an_error_with_its_cause_and_the_next_pass_works(images, end, cause):
    def collate(items):
        return len(items) if Path("mended").exists() else end()

    loader = make(images, collate=collate, num_workers=2).val_dataloader()
    with pytest.raises(d.WorkerError, match=cause):
        list(loader)
    Path("mended").touch()
    assert sum(loader) == 11


@pytest.mark.parametrize("handled", [True, False])
def test_a_forked_worker_leaves_the_jobs_signals_to_the_main_process(handled):
    """Lightning's handler would write a checkpoint. It is not yet set if the number of steps is asked for early."""
    numbers = [signal.SIGUSR1, signal.SIGHUP, *([signal.SIGXCPU] if handled else [])]
    before = {number: signal.getsignal(number) for number in numbers}
    try:
        for number in numbers if handled else ():
            signal.signal(number, lambda *_: Path("handled").touch())
        batches = iter(d.Loader(range(9), collate=lambda _: os.getpid(), num_workers=1))
        worker = next(batches)
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
    for number in numbers:
        os.kill(worker, number)
    assert list(batches) == [worker] * 8 and not Path("handled").exists()
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_a_forked_rank_leaves_its_parents_workers_alone(images):
    def rank():
        assert kit.epoch(loader) == expected
        loader.close()

    loader = make(images).val_dataloader()
    expected, workers = kit.epoch(loader), kit.workers()
    (child := kit.forked(rank)).join()
    assert child.exitcode == 0 and kit.epoch(loader) == expected and kit.workers() == workers


@pytest.fixture
def pinning(monkeypatch):
    """Makes a loader with PyTorch's own pinning thread. Only the calls that need a GPU are taken away."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
        calls = {"is_available": True, "current_device_index": 0, "set_device_index": None}
        for name, value in (calls | {"current_accelerator": torch.device("cpu")}).items():
            if hasattr(torch, "accelerator"):
                monkeypatch.setattr(torch.accelerator, name, lambda *_, value=value, **__: value)
    return functools.partial(d.Loader, range(50), collate=lambda _: os.getpid(), num_workers=2, pin_memory=True)


def test_pinning_workers_leave_no_open_files(pinning):
    """They did on PyTorch 2.4, on which `make test-oldest` runs this."""
    loader, counts = pinning(persistent_workers=False), []
    for _ in range(3):
        list(loader)
        gc.collect()
        counts.append(psutil.Process().num_fds())
    assert counts[-1] <= counts[0] + 2  # a queue's thread closes its pipe a moment later


@pytest.mark.filterwarnings("ignore:Exception in thread")
def test_a_dead_worker_is_noticed_behind_a_pinning_thread(pinning):
    loader = pinning()
    before, batches = set(threading.enumerate()), iter(loader)
    worker = next(batches)
    assert any("pin_memory" in thread.name for thread in set(threading.enumerate()) - before)
    os.kill(worker, signal.SIGKILL)
    with pytest.raises(d.WorkerError, match="SIGKILL"):
        list(batches)


@pytest.mark.parametrize("collate", [None, torch.utils.data.default_collate])
def test_too_little_shared_memory_gives_the_same_batches_and_names_the_fix(images, monkeypatch, collate):
    expected = [x for x, _ in make(images, collate=collate).train_dataloader()]
    monkeypatch.setattr(shared_memory, "_FOLDER", "/proc")  # a file system with no room
    with pytest.warns(d.DataWarning, match="--shm-size"):
        found = [x for x, _ in make(images, collate=collate).train_dataloader()]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert not any(x.is_shared() for x in found)


@pytest.mark.parametrize("collate", [None, torch.utils.data.default_collate])
def test_named_shared_memory_ends_with_its_loader(images, collate):
    def left():
        return [path for worker in workers for path in Path("/dev/shm").glob(f"torch_{worker.pid}_*")]

    torch.multiprocessing.set_sharing_strategy("file_system")
    try:
        loader, workers = make(images, collate=collate, num_workers=2).train_dataloader(), set()
        for stop in (None, 3):
            for step, _ in enumerate(loader):
                workers.update(psutil.Process().children())
                if step == stop:
                    break
        assert left()
        del _
        loader.close()
        assert not left()
    finally:
        torch.multiprocessing.set_sharing_strategy("file_descriptor")
