"""A listing is whole or an error, and each back end's faults mean the same."""

import errno
import os

import pytest

import datamodules as d
import kit
from datamodules.cache import indexes
from datamodules.errors import StorageError
from datamodules.storage import faults, index_validity, stores


@pytest.fixture
def classes():
    for name in ("ant", "bee"):
        kit.save(f"data/{name}/0.jpg")
    return lambda **options: list(d.ClassificationDataModule("data", cache_dir="cache", **options).classes)


@pytest.mark.parametrize("target", ["fox", "../deleted"])
def test_a_link_to_nothing_is_named_at_every_start(classes, monkeypatch, target):
    monkeypatch.setattr(indexes, "LARGE_ROWS", 0)
    monkeypatch.setattr(index_validity, "has_settled", lambda status: True)
    os.symlink(target, "data/fox")
    for _ in range(2):
        with pytest.warns(d.DataWarning, match=r"Not following the link \S+/fox"):
            assert classes(exclude=["fox"]) == ["ant", "bee"]
    with pytest.warns(d.DataWarning):
        if target == "fox":  # a circle hides nothing
            assert classes() == ["ant", "bee"]
        else:
            with pytest.raises(d.DataError, match="could be a class or a split"):
                classes()


def test_a_link_to_storage_that_is_not_mounted_is_an_error(classes):
    os.mkdir("mnt")
    os.symlink("../mnt/fox", "data/fox")
    with pytest.raises(StorageError, match=r"link \S+/data/fox to \S+/mnt/fox.*Mount"):
        classes()


@pytest.mark.parametrize(("number", "times"), [(errno.ESTALE, 1), (errno.ESTALE, 99), (errno.EACCES, 1)])
def test_a_local_folder_that_cannot_be_listed(classes, monkeypatch, number, times):
    def scandir(path, real=os.scandir, left=[times]):  # noqa: B006
        if str(path).endswith("bee") and left[0]:
            left[0] -= 1
            raise OSError(number, os.strerror(number))
        return real(path)

    monkeypatch.setattr(stores, "RETRY_WAITS", (0.001,))
    monkeypatch.setattr(os, "scandir", scandir)
    if (number, times) == (errno.ESTALE, 1):
        assert classes() == ["ant", "bee"]
    else:
        with pytest.raises(StorageError, match="data/bee"):
            classes()


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (OSError("Forbidden: b/bucket/o/a.jpg"), 403),
        (type("HttpError", (Exception,), {"code": 401})(), 401),
        (type("HttpResponseError", (Exception,), {"status_code": 503})(), 503),
        (ConnectionResetError(errno.ECONNRESET, "reset"), 0),
    ],
)
def test_errors_as_google_and_azure_give_them(error, status):
    assert faults.status_of(error) == status
