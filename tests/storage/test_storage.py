"""The same files in folders, lists, archives and on an S3 server that runs on loopback."""

import io
import os
import pickle
import shutil
import subprocess
import tarfile
import threading
import zipfile
from pathlib import Path

import botocore.session
import pytest
import s3fs

import datamodules as d
import kit
from datamodules.cache import indexes
from datamodules.storage import stores
from datamodules.storage.opening import open_files

SECRET = "dummy-secret-value"


# In a process of its own, or forked workers would keep its socket open. It keeps its objects while it is stopped.
SERVER = """
import logging, sys
from moto.server import ThreadedMotoServer
logging.disable()
for line in sys.stdin:
    if line == "start\\n":
        server = ThreadedMotoServer("127.0.0.1", int(sys.argv[1]), verbose=False)
        server.start()
    else:
        server.stop()
        server._server.server_close()
    print("done", flush=True)
"""


class Server:
    def __init__(self):
        port = kit.free_port()
        self.process = kit.start("-c", SERVER, port, stdin=subprocess.PIPE)
        key, url = "dummy-key-value", f"http://127.0.0.1:{port}"
        self.options = {
            "key": key,
            "secret": SECRET,
            "endpoint_url": url,
            "config_kwargs": {"retries": {"max_attempts": 0}},
        }
        self.client = botocore.session.Session().create_client(
            "s3", endpoint_url=url, aws_access_key_id=key, aws_secret_access_key=SECRET
        )

    def tell(self, command):
        print(command, file=self.process.stdin, flush=True)
        assert "done\n" in self.process.stdout

    def put(self, key, path):
        self.client.put_object(Bucket="bucket", Key=key, Body=Path(path).read_bytes())


@pytest.fixture
def s3(media):
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1", NO_PROXY="127.0.0.1")
    server = Server()
    try:
        server.tell("start")
        server.client.create_bucket(Bucket="bucket")
        for path in (media / "images").rglob("*.jpg"):
            server.put(path.relative_to(media).as_posix(), path)
        yield server
    finally:
        server.process.kill()
        server.process.wait()


def make(data, task=d.ClassificationDataModule, **options):
    return task(data, **{"batch_size": 4, "image_size": 16, "num_workers": 0} | options)


def batches(data, **options):
    dm = make(data, **options)
    return kit.epoch(dm.train_dataloader()), kit.epoch(dm.val_dataloader())


@pytest.mark.parametrize(
    ("kind", "task"),
    [("images", d.ClassificationDataModule), ("videos", d.VideoDataModule), ("images", d.RetrievalDataModule)],
)
def test_every_container_gives_identical_batches(media, s3, kind, task):
    folder, files = media / kind, sorted((media / kind).glob("*/*/*"))
    rows = "".join(f"{path},{path.parent.name},{path.parts[-3]}\n" for path in files)
    Path("list.csv").write_text("path,label,split\n" + rows)
    Path("relative.csv").write_text("path,label,split\n" + rows.replace(f"{folder}/", ""))
    for archive in ("zip", "tar"):
        s3.put(f"packed.{archive}", shutil.make_archive("packed", archive, media, kind))
    for path in files:
        s3.put(path.relative_to(media).as_posix(), path)
    expected, before = batches(folder, task=task), sorted(Path().rglob("*"))
    for data in (
        "list.csv",
        "packed.zip",
        "packed.tar",
        f"s3://bucket/{kind}",
        "s3://bucket/packed.zip",
        "s3://bucket/packed.tar",
    ):
        assert batches(data, task=task, storage_options=s3.options, num_workers=int("zip" not in data)) == expected, (
            data
        )
    assert batches("relative.csv", task=task, root=f"s3://bucket/{kind}/", storage_options=s3.options) == expected
    assert batches("relative.csv", task=task, root="packed.zip") == expected
    assert sorted(Path().rglob("*")) == before


def test_zip_with_a_map_file(images):
    for split in ("train", "val"):
        files = sorted((images / split).glob("*/*"))
        with zipfile.ZipFile(f"{split}.zip", "w") as archive:
            for number, path in enumerate(files):
                archive.write(path, f"{number}.jpg")
        Path(f"{split}_map.txt").write_text(
            "".join(f"{n}.jpg\t{kit.CLASSES.index(p.parent.name)}\n" for n, p in enumerate(files))
        )
    assert batches(".") == batches({"train": "train.zip", "val": "val.zip"}) == batches(images)


def test_webdataset_shards_shuffle_and_resume(images):
    for split in ("train", "val"):
        for number, path in enumerate(sorted((images / split).glob("*/*"))):
            with tarfile.open(f"{split}-{number // 10:03}.tar", "a") as shard:
                shard.add(path, f"{number:04}.jpg")
                label = tarfile.TarInfo(f"{number:04}.cls")
                label.size = 1
                shard.addfile(label, io.BytesIO(b"%d" % kit.CLASSES.index(path.parent.name)))
    expected = batches(images)
    assert batches(".") == batches({"train": "train-{000..002}.tar", "val": "val-*.tar"}) == expected
    loader, resumed = make(".").train_dataloader(), make(".").train_dataloader()
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert kit.epoch(resumed) == expected[0][1:]


@pytest.mark.parametrize(("kind", "message"), [("zip", "damaged"), ("tar", "damaged"), ("gztar", "Decompress it")])
def test_unusable_archives_are_refused(images, kind, message):
    path = shutil.make_archive("packed", kind, images)
    os.truncate(path, os.path.getsize(path) // 2048 * 1024)
    with pytest.raises(d.DataModulesError, match=message):
        make(path).paths("train")


def test_training_survives_an_outage(images, s3):
    dm = make("s3://bucket/images", storage_options=s3.options, num_workers=1, prefetch=1)
    found = []
    for batch in dm.train_dataloader():
        found.append(kit.rows(batch))
        if len(found) == 1:
            s3.tell("stop")
            back = threading.Timer(3, s3.tell, ["start"])
            back.start()
    assert not back.is_alive() and not dm.failures and found == batches(images)[0]


def test_a_lasting_outage_is_an_error_without_credentials(s3, monkeypatch):
    monkeypatch.setattr(stores, "RETRY_WAITS", (0.1,))
    dm = make("s3://bucket/images", storage_options=s3.options)
    loader = dm.train_dataloader()
    s3.tell("stop")
    with pytest.raises(d.DataModulesError, match=r"Could not read s3://bucket/images/train/.* in 2 tries") as caught:
        next(iter(loader))
    assert not dm.failures
    assert SECRET.encode() not in pickle.dumps([dm.state_dict(), dm.summary(), repr(dm), str(caught.value)])
    assert repr(make(f"ftp://me:{SECRET}@host/a?token={SECRET}")) == "ClassificationDataModule('ftp://host/a')"


def test_a_remote_cache_sees_changed_objects(images, s3):
    options = {"storage_options": s3.options, "cache": "raw", "cache_dir": "cache"}
    before = kit.inputs(make("s3://bucket/images", **options).val_dataloader())
    s3.put("images/val/ant/0.jpg", images / "val/dog/1.jpg")
    after = kit.inputs(make("s3://bucket/images", **options).val_dataloader())
    assert after.equal(before[[10, *range(1, 11)]])
    assert not any(SECRET.encode() in path.read_bytes() for path in Path("cache").rglob("*") if path.is_file())


@pytest.fixture
def requests(monkeypatch):
    """The names of the requests that reach S3 from this process."""
    made, prepare = [], s3fs.S3FileSystem._get_s3_method_kwargs

    def noted(self, method, *arguments, **options):
        made.append(method.__name__)
        return prepare(self, method, *arguments, **options)

    monkeypatch.setattr(s3fs.S3FileSystem, "_get_s3_method_kwargs", noted)
    return made


@pytest.mark.parametrize("kind", ["folder", "archive", "masks", "frames"])
def test_a_cached_epoch_makes_no_request_for_each_sample(media, s3, requests, kind):
    s3.put("packed.tar", shutil.make_archive("packed", "tar", media / "images"))
    for path in (media / "masks/train").glob("*/*") if kind == "masks" else ():
        s3.put(path.relative_to(media).as_posix(), path)
    for path in (media / "images/train").glob("*/*") if kind == "frames" else ():
        s3.put(f"frames/{path.parent.name}/{path.stem}/0.jpg", path)
    data, options = {
        "folder": ("images", {}),
        "archive": ("packed.tar", {}),
        "masks": ("images/train", {"task": d.SegmentationDataModule, "masks": "s3://bucket/masks/train"}),
        "frames": ("frames", {"task": d.VideoDataModule}),
    }[kind]
    options |= {"storage_options": s3.options, "sampler": d.ShuffleSampler(drop_last=False)}
    cached, plain = (
        make(f"s3://bucket/{data}", cache=cache, cache_dir="cache", **options).train_dataloader()
        for cache in ("raw", None)
    )
    expected = kit.epoch(plain), kit.epoch(plain)
    assert kit.epoch(cached) == expected[0]
    requests.clear()
    assert kit.epoch(cached) == expected[1]
    assert "get_object" not in requests and 0 < len(requests) <= 16, requests


def test_a_listing_gives_the_stamp_that_version_1_asked_each_object_for(s3, requests):
    files = open_files("s3://bucket/images", s3.options)
    head, listed = s3.client.head_object(Bucket="bucket", Key="images/val/ant/0.jpg"), files.for_caching({})
    asked = str([head["ContentLength"], head["ETag"], head["LastModified"], None, None, None])
    requests.clear()
    assert listed.version("val/ant/0.jpg") == asked and not requests


def test_running_workers_see_a_changed_object_at_the_next_pass(images, s3):
    options = {"storage_options": s3.options, "cache": "raw", "cache_dir": "cache", "num_workers": 1}
    loader = make("s3://bucket/images", **options).val_dataloader()
    before = kit.inputs(loader)
    s3.put("images/val/ant/0.jpg", images / "val/dog/1.jpg")
    assert kit.inputs(loader).equal(before[[10, *range(1, 11)]])


@pytest.mark.parametrize("data", ["shards", "shards/train-{0..1}.tar"])
def test_a_remote_index_is_kept_until_an_object_changes(images, s3, requests, monkeypatch, data):
    def count():
        requests.clear()
        return len(make(f"s3://bucket/{data}", storage_options=s3.options, cache_dir="cache").paths("train"))

    monkeypatch.setattr(indexes, "LARGE_ROWS", 0)
    small, large = (shutil.make_archive(split, "tar", images / split) for split in ("val", "train"))
    for name in ("shards/train-0.tar", "shards/train-1.tar"):
        s3.put(name, small)
    assert count() == 22 and "get_object" in requests
    assert count() == 22 and "get_object" not in requests
    s3.put("shards/train-1.tar", large)
    assert count() == 40
    assert not any(SECRET.encode() in path.read_bytes() for path in Path("cache").rglob("*") if path.is_file())
