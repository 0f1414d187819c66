"""Every way to a remote file, against a server that fails, and sources that change while they are read."""

import asyncio
import contextlib
import email.utils
import hashlib
import os
import pickle
import shutil
import tarfile
import time
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
import pytest
import s3fs

import datamodules as d
import kit
import serving
from datamodules.cache import indexes
from datamodules.cache.folder import stored_caches
from datamodules.errors import StorageError
from datamodules.storage import network, stores, web

FILES = [f"{name}/{number}.bmp" for name in ("ant", "bee") for number in range(2)]
"""All are of one size."""
CONTAINERS = ["photos.tar", "photos.zip", "photos.parquet"]
SOURCES = ["photos", "photos/list.csv", "*.tar", *CONTAINERS]
each_cache = pytest.mark.parametrize("cache", [None, "raw"])


def pack(files=FILES, folder="bucket"):
    """Each container is written in place."""
    with tarfile.open(f"{folder}/photos.tar", "w") as tar, zipfile.ZipFile(f"{folder}/photos.zip", "w") as archive:
        for name in files:
            tar.add(f"bucket/photos/{name}", name)
            archive.write(f"bucket/photos/{name}", name)
    columns = {"image": [Path("bucket/photos", name).read_bytes() for name in files], "label": [n[:3] for n in files]}
    pyarrow.parquet.write_table(pa.table(columns), f"{folder}/photos.parquet", row_group_size=2)


@pytest.fixture(scope="module")
def bucket_server():
    """An S3 client takes long to make, so those tests share an address."""
    with contextlib.closing(serving.Server()) as made:
        yield made


@pytest.fixture
def server(monkeypatch, request, bucket_server):
    os.environ.update(AWS_EC2_METADATA_DISABLED="true", AWS_DEFAULT_REGION="us-east-1", NO_PROXY="127.0.0.1")
    monkeypatch.setattr(stores, "RETRY_WAITS", (0.001,) * 5)
    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)
    monkeypatch.setattr(asyncio, "sleep", lambda _, sleep=asyncio.sleep: sleep(0.001))  # s3fs's own waits
    for name in FILES:
        kit.save(f"bucket/photos/{name}")
    Path("bucket/photos/list.csv").write_text("path,label\n" + "".join(f"{name},{name[:3]}\n" for name in FILES))
    pack()
    bucket_server.reset()
    with contextlib.closing(serving.Server()) as made:
        yield bucket_server if "at" in request.fixturenames and request.getfixturevalue("at") == "s3" else made


def make(server, source, at="web", task=d.ClassificationDataModule, **options):
    data = {"web": f"{server.url}/bucket/", "s3": "s3://bucket/", "disk": "bucket/", "": ""}[at] + source
    options |= {"storage_options": server.s3} if at == "s3" else {}
    return task({"val": data}, **{"batch_size": 2, "image_size": 8, "num_workers": 0, "cache_dir": "cache"} | options)


def epoch(dm):
    return kit.epoch(dm.val_dataloader())


def entries():
    return sum(about["entries"] for _, about in stored_caches(Path("cache")))


@each_cache
@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("at", ["web", "s3"])
def test_passing_faults_change_nothing(server, at, source, cache):
    dm = make(server, source, at, cache=cache)
    server.fail(429, 503, *["cut", "drop"] * (at == "web"))
    assert len(dm.paths("val")) == 4
    server.fail(503, 429, "cut")
    assert epoch(dm) == epoch(make(server, "photos", "disk")) and not dm.failures
    assert entries() == (4 if cache else 0)


@each_cache
@pytest.mark.parametrize("source", ["photos", "photos.tar"])
@pytest.mark.parametrize("at", ["web", "s3"])
def test_a_stall_is_given_up_and_tried_again(server, monkeypatch, at, source, cache):
    monkeypatch.setattr(web, "STALL_SECONDS", 0.15)
    server.s3["config_kwargs"]["read_timeout"] = 0.15
    dm = make(server, source, at, cache=cache, batch_size=4)
    loader = dm.val_dataloader()
    server.fail("stall", where=".bmp" if source == "photos" else "GET")
    assert kit.epoch(loader) == epoch(make(server, "photos", "disk", batch_size=4)) and not dm.failures
    assert max(server.tries.values()) > 1


@each_cache
@pytest.mark.parametrize("source", ["photos", *CONTAINERS])
@pytest.mark.parametrize(("at", "fault"), [("web", 503), ("web", "cut"), ("s3", 429)])
def test_a_lasting_fault_is_an_error_and_never_a_bad_file(server, monkeypatch, at, fault, source, cache):
    monkeypatch.setattr(stores, "RETRY_WAITS", (0.001,))
    dm = make(server, source, at, cache=cache)
    loader = dm.val_dataloader()
    server.fail(*[fault] * 99)
    with pytest.raises(StorageError, match=r"Could not read \S+/bucket/photos\S* in 2 tries"):
        kit.epoch(loader)
    assert not dm.failures and not entries()


@pytest.mark.parametrize(
    ("at", "source", "where"),
    [("s3", "photos", "prefix=photos%2Fbee"), ("s3", "p*/b*/*.bmp", "bee"), ("web", "photos", "/bee/")],
)
@pytest.mark.parametrize("status", [503, 404])
def test_a_folder_that_cannot_be_listed_is_not_left_out(server, at, source, where, status):
    server.fail(*[status] * 99, where=where)
    with pytest.raises(StorageError, match=r"(Could not read|Cannot list) \S+/photos/bee"):
        make(server, source, at).paths("val")


@pytest.mark.parametrize("at", ["s3"])
def test_empty_objects_lose_nothing(server, at):
    server.markers = "photos", "photos/ant", "photos/bee/"
    os.remove("bucket/photos/list.csv")
    Path("bucket/photos/notes.txt").touch()
    assert epoch(make(server, "photos", at)) == epoch(make(server, "photos", "disk"))


@pytest.mark.parametrize("asked", ["40", "date"])
def test_a_busy_server_is_given_the_time_that_it_asks_for(server, monkeypatch, asked):
    server.retry_after = email.utils.formatdate(time.time() + 40, usegmt=True) if asked == "date" else asked
    monkeypatch.setattr(network, "back_off", lambda wait, *_: waits.append(wait))
    server.fail(429, where="HEAD /bucket/photos.zip")
    waits = []
    assert len(make(server, "photos.zip").paths("val")) == 4 and 30 < waits[0] <= 40


def test_a_redirect_is_followed_byte_for_byte(server):
    query = "?name=inline%3B+a%2A%3DUTF-8%27%27a&type=image%2Fbmp"
    server.redirects = {"/a.bmp": f"/bucket/my photo.bmp{query}"}
    path = kit.save("bucket/my photo.bmp")
    assert web.WebFiles(server.url, {}).read("a.bmp") == path.read_bytes()
    assert server.requests[-1][1] == f"/bucket/my%20photo.bmp{query}"


def test_a_proxy_is_used_unless_the_host_is_exempt(server):
    os.environ.update(http_proxy=server.url, no_proxy="", NO_PROXY="")
    for exempt, asked in ("", server.url), ("127.0.0.1", ""):
        os.environ["no_proxy"] = exempt
        assert web.WebFiles(server.url, {}).read("bucket/photos.zip") == Path("bucket/photos.zip").read_bytes()
        assert server.requests[-1][1] == f"{asked}/bucket/photos.zip"


@pytest.mark.parametrize(("at", "signed"), [("web", False), ("web", True), ("s3", False), ("s3", True)])
def test_what_took_credentials_is_stored_for_its_owner_alone(server, at, signed):
    server.s3 |= {"anon": False, "key": "dummy-key", "secret": "dummy-secret"} if signed else {}
    epoch(make(server, "photos.tar" + "?sig=1" * (signed and at == "web"), at, cache="raw"))
    (folder,) = Path("cache").glob("v2-*")
    assert entries() == 4 and folder.stat().st_mode & 0o77 == (0 if signed else Path("bucket").stat().st_mode & 0o77)


@each_cache
def test_a_missing_file_is_bad_but_a_refused_one_is_an_error(server, cache):
    dm = make(server, "photos", cache=cache)
    loader = dm.val_dataloader()
    os.remove("bucket/photos/ant/0.bmp")
    with pytest.warns(d.DataWarning):
        assert sum(map(len, kit.epoch(loader))) == 3
    assert list(dm.failures) == [f"{server.url}/bucket/photos/ant/0.bmp"]
    server.fail(403, 403, where=".bmp")
    with pytest.raises(StorageError, match=r"No access to .*HTTP 403"):
        epoch(make(server, "photos", cache=cache))


@each_cache
@pytest.mark.parametrize("source", ["photos/list.csv", *CONTAINERS])
def test_a_bare_server_will_do(server, source, cache):
    server.ranges = server.lists = server.heads = server.dates = False
    dm = make(server, source, cache=cache, num_workers=int(source == "photos.tar"))
    assert len(dm.paths("val")) == 4
    server.requests.clear()
    assert epoch(dm) == epoch(make(server, "photos", "disk"))
    assert source.endswith("csv") or all(span for method, _, span in server.requests if method == "GET")


@pytest.mark.parametrize("kind", ["videos", "frames", "masks"])
@each_cache
def test_other_media_come_through_faults(server, media, kind, cache):
    shutil.copytree(media / "videos/val", "bucket/videos")
    for name in FILES:
        kit.save(f"bucket/frames/{name[:-4]}/0.png")
        kit.save(f"bucket/masks/{name[:-4]}.png", kit.regions(1, 48, 64))

    def read(at, **options):
        if kind != "masks":
            return epoch(make(server, kind, at, d.VideoDataModule, num_frames=2, **options))
        masks = f"{server.url}/bucket/masks" if at == "web" else "bucket/masks"
        os.path.exists(path := "bucket/photos/list.csv") and os.remove(path)
        return epoch(make(server, "photos", at, d.SegmentationDataModule, masks=masks, **options))

    server.fail(503, "cut")
    assert read("web", cache=cache) == read("disk")


def signer(secret):
    return lambda path: f"X-Amz-Expires=60&X-Amz-Signature={secret}%2F{hashlib.md5(path.encode()).hexdigest()}"


@pytest.mark.parametrize("source", [*CONTAINERS, "my%20photos.tar", "urls.csv", "photos"])
def test_a_signature_opens_the_data_and_is_kept_nowhere(server, monkeypatch, source):
    def signed(secret):
        server.signature = (lambda _: f"sig={secret}") if source == "photos" else signer(secret)
        path, urls = f"/bucket/{source}", (f"/bucket/photos/{name}" for name in FILES)
        rows = (f"{server.url}{url}?{server.signature(url)},{url[-9:-6]}\n" for url in urls)
        Path("urls.csv").write_text("path,label\n" + "".join(rows))
        url = f"{server.url}{path.replace('%20', ' ')}?{server.signature(path)}"
        return make(server, source if source == "urls.csv" else url, "", cache="raw")

    monkeypatch.setattr(indexes, "LARGE_ROWS", 0)
    shutil.copy("bucket/photos.tar", "bucket/my photos.tar")
    loader, server.signature = signed("expired-secret").val_dataloader(), signer("unknown")
    with pytest.raises(StorageError, match=r"No access to .*may have expired") as caught:
        kit.epoch(loader)
    expected, first = epoch(make(server, "photos", "disk")), signed("old-secret")
    assert epoch(first) == expected
    second = signed("new-secret")
    assert epoch(second) == expected and entries() == 4
    shown = [str(caught.value), repr(first), first.summary(), first.state_dict(), list(first.paths("val"))]
    stored = [(str(path), path.read_bytes()) for path in Path("cache").rglob("*") if path.is_file()]
    assert b"-secret" not in pickle.dumps([shown, stored, dict(first.hparams)])


def test_urls_that_differ_only_by_their_query_are_refused(server):
    Path("urls.csv").write_text(f"path,label\n{server.url}/a.jpg?id=1,ant\n{server.url}/a.jpg?id=2,bee\n")
    with pytest.raises(d.DataModulesError, match="several queries"):
        make(server, "urls.csv", "").paths("val")


def test_a_web_server_is_asked_for_each_cached_file_once_a_job(server):
    dm = make(server, "photos", cache="raw", num_workers=1)
    before = epoch(dm)
    server.requests.clear()
    dm.num_workers = 0
    assert epoch(dm) == before and not server.requests
    kit.save("bucket/photos/ant/0.bmp", kit.picture(1))
    assert epoch(make(server, "photos", cache="raw")) == epoch(make(server, "photos", "disk")) != before
    assert sum(method == "GET" and ".bmp" in path for method, path, _ in server.requests) == 1


@each_cache
@pytest.mark.parametrize("source", CONTAINERS)
@pytest.mark.parametrize(
    ("at", "change"), [("disk", "rewritten"), ("disk", "renamed"), ("disk", "cut"), ("web", "rewritten"), ("s3", "cut")]
)
def test_a_container_that_changes_is_noticed_and_never_cached(server, at, change, source, cache):
    dm, path = make(server, source, at, cache=cache), Path("bucket", source)
    batches, before = iter(dm.val_dataloader()), path.stat()
    next(batches)
    if change == "cut":
        os.truncate(path, 100)
    else:
        pack(FILES[::-1], "bucket" if change == "rewritten" else ".")
        change == "renamed" and os.replace(source, path)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(d.DataModulesError, match=f"{source} has changed since it was indexed"):
        next(batches)
    assert not dm.failures and entries() == (2 if cache else 0)
    pack(FILES[::-1])
    assert epoch(make(server, source, at, cache=cache)) == epoch(make(server, source, "disk"))


@pytest.mark.parametrize("at", ["web", "s3"])
def test_a_newer_object_is_not_cached_as_the_one_that_was_asked_for(server, at):
    expected, path = epoch(make(server, "photos", "disk")), Path("bucket/photos/bee/1.bmp")
    dm = make(server, "photos", at, cache="raw", cache_gb=0)
    with pytest.warns(d.DataWarning, match="budget"):
        epoch(dm)
    dm.cache_gb = None
    batches = iter(dm.val_dataloader())
    next(batches)
    path.rename("earlier.bmp")
    kit.save(path, kit.picture(1))
    assert kit.rows(next(batches)) != expected[1]
    os.replace("earlier.bmp", path)  # as when a bucket's newest version is deleted
    assert epoch(make(server, "photos", at, cache="raw")) == expected


@pytest.mark.parametrize("at", ["web", "s3"])
def test_a_remote_file_past_the_size_limit_is_not_downloaded(server, monkeypatch, at):
    monkeypatch.setattr(stores, "MAX_FILE_BYTES", 20_000)
    kit.save("bucket/photos/bee/1.bmp", kit.picture(0, 100, 100))
    with pytest.raises(d.DataModulesError, match=r"bee/1.bmp: it holds .* past the limit of 20,000"):
        epoch(make(server, "photos", at, on_error="raise"))
