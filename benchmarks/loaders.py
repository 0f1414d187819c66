"""Our loader, from today's code or from an earlier commit's. Settings are plain data, so that both understand them."""

import io
import os
import pickle
import subprocess
import sys
import tarfile
from pathlib import Path

import torch

import datamodules as d
import harness
import peers


def build(data, task="ClassificationDataModule", **settings):
    kinds = {"augment": d.Augment, "mixup": d.Mixup}
    settings |= {name: kind(**settings[name]) for name, kind in kinds.items() if name in settings}
    return getattr(d, task)(data, **{"batch_size": peers.BATCH, "num_workers": peers.WORKERS} | settings)


class Ours:
    """Calling it yields an epoch's inputs, or of several views the last."""

    def __init__(self, data, split="train", **settings):
        self.loader = getattr(build({split: data}, **settings), f"{split}_dataloader")()

    def __call__(self):
        return (batch.inputs[-1] if isinstance(batch.inputs, list) else batch.inputs for batch in self.loader)


def check_out(commit, folder):
    archive = subprocess.check_output(["git", "-C", Path(__file__).parent.parent, "archive", commit])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
    return folder


def installed(commit, folder):
    """Where that commit now is, C loops and all."""
    install = "pip", "install", "-q", "--no-deps", "--no-build-isolation", "--no-index", "--target", folder / "site"
    subprocess.run([sys.executable, "-m", *install, check_out(commit, folder / "source")], check=True)
    return folder / "site"


class Release:
    """A process that imports the package from `site`. It holds one loader at a time."""

    def __init__(self, site):
        environment, pipes = os.environ | {"PYTHONPATH": str(site)}, subprocess.PIPE
        self._process = subprocess.Popen([sys.executable, __file__], env=environment, stdin=pipes, stdout=pipes)
        assert self.ask("where").startswith(str(site)), f"the package was not imported from {site}"

    def ask(self, *request):
        pickle.dump(request, self._process.stdin)
        self._process.stdin.flush()
        return pickle.load(self._process.stdout)

    def close(self):
        self._process.communicate()


def serve():
    from datamodules import native  # without it, the comparison would flatter today's code

    torch.set_num_threads(1)
    answers, ours = os.fdopen(os.dup(1), "wb"), None
    os.dup2(2, 1)  # whatever a loader prints is no answer
    while sys.stdin.buffer.peek():
        match pickle.load(sys.stdin.buffer):
            case ("where",):
                answer = native.__file__
            case ("open", arguments, settings):
                ours, answer = Ours(*arguments, **settings), None
            case ("close",):
                answer = ours and ours.loader.close()
            case (measure,):
                answer = getattr(harness, measure)(ours)
        pickle.dump(answer, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
