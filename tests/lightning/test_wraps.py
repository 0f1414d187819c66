"""What importing the library does to the process, and what its wraps take for granted in Lightning."""

import inspect
import json
import re
import tomllib

import lightning.pytorch
import pytest
import pytorch_lightning as pl

import cases
import kit
from datamodules.lightning import wraps
from datamodules.lightning.callback import Run

PARAMETERS = {
    "_load_state": ["cls", "checkpoint", "strict", "cls_kwargs_new"],
    "restore_model": ["self"],
    "launch": ["self", "function", "args", "trainer", "kwargs"],
    "_wrap_with_setup": ["self", "to_run", "args", "kwargs"],
    "setup_dataloaders": ["self", "dataloaders", "use_distributed_sampler", "move_to_device"],
    "convert_input": ["self", "data"],
    "_apply_to_tensors": ["fn", "container"],
    "_wrap_update": ["self", "update"],
    "forward": ["self", "args", "kwargs"],
    "update": ["self", "args", "kwargs"],
}

BEFORE_THE_IMPORT = """
import json, os, random, signal, sys, threading
import av, cv2, lightning.fabric, lightning.pytorch, numpy, PIL.Image, pytorch_lightning, torch, torch.distributed.utils

def attributes():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.split(".")[0] in ("pytorch_lightning", "lightning", "lightning_fabric", "torch", "torchmetrics", "PIL"):
            for holder in [module, *(value for value in vars(module).values() if type(value) is not type(os))]:
                if holder is module or issubclass(type(holder), type):
                    found |= {(id(holder), key): value for key, value in vars(holder).items()}
    return found

def state():
    return {
        "generators": (random.getstate(), numpy.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "threads": (threading.active_count(), torch.get_num_threads(), cv2.getNumThreads()),
        "environment": dict(os.environ),
        "files": os.listdir(),
    }

before, was = attributes(), state()
assert "datamodules" not in sys.modules
import datamodules

changed = {key[1] for key, value in attributes().items() if before.get(key, value) is not value}
print(json.dumps([sorted(changed), [name for name, value in state().items() if value != was[name]]]))
"""


def test_importing_the_library_changes_only_what_it_says():
    changed, state = json.loads(re.search(r"^\[\[.*", kit.python("-c", BEFORE_THE_IMPORT), re.M)[0])
    assert set(changed) == PARAMETERS.keys() and state == []


def test_lightning_still_has_what_is_wrapped():
    for holder, name, _ in wraps._wraps():
        assert list(inspect.signature(getattr(holder, name)).parameters) == PARAMETERS[name], (holder, name)


@pytest.mark.parametrize("namespace", [pl, lightning.pytorch])
def test_every_trainer_gets_the_callback_once(namespace):
    declared = tomllib.loads((kit.REPOSITORY / "pyproject.toml").read_text())["project"]["entry-points"]
    assert declared[f"{namespace.__name__}.callbacks_factory"] == {"datamodules": f"{Run.__module__}:Run"}
    assert list(map(type, cases.trainer(namespace).callbacks)) == [Run]


@pytest.mark.parametrize("kept", [True, False])
def test_a_fit_resumes_whatever_becomes_of_the_list_of_callbacks(media, kept):
    """Lightning adds to the list that it is given, and a script may assign another."""
    callbacks, whole, resumed, case = [cases.SaveAt(4)], cases.Recorder(), cases.Recorder(), "classification-default"
    cases.trainer(max_epochs=2, callbacks=callbacks).fit(whole, cases.build(case, media))
    trainer, dm = cases.trainer(max_epochs=2, callbacks=callbacks), cases.build(case, media)
    trainer.callbacks = trainer.callbacks if kept else []
    trainer.fit(resumed, dm.train_dataloader() if kept else dm, ckpt_path="saved.ckpt")
    assert resumed.trained == whole.trained[4:] and sum(isinstance(each, Run) for each in trainer.callbacks) == 1
