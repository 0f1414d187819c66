import gc
import os
from pathlib import Path

import hypothesis
import pytest
import torch

import kit

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"


def pytest_collection_finish():
    gc.freeze()  # or every collection, ours and Lightning's, would walk all of PyTorch's objects


@pytest.fixture(autouse=True)
def isolated(tmp_path, tmp_path_factory, monkeypatch, request):
    """Lightning and the commands write to the working directory and the environment."""
    monkeypatch.chdir(tmp_path)
    if "tuner" in request.node.name:  # Lightning's tuners collect garbage after every trial
        gc.collect()
        gc.freeze()
    before = dict(os.environ)
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.getbasetemp() / "user-cache")
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="session")
def media(tmp_path_factory):
    """`images/`, their `masks/`, `captioned/`, `objects/` and `videos/`: 4 classes, 29 in `train/`, 11 in `val/`."""
    root = tmp_path_factory.mktemp("media")
    kit.make_media(root)
    return root


@pytest.fixture(scope="session")
def images(media):
    return media / "images"


@pytest.fixture(scope="session")
def videos(media):
    return media / "videos"


@pytest.fixture(scope="session")
def real():
    if "DATAMODULES_TEST_DATA" not in os.environ:
        pytest.skip("DATAMODULES_TEST_DATA is not set")
    return Path(os.environ["DATAMODULES_TEST_DATA"])
