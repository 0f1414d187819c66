"""Our own reading of plain tar headers, against `tarfile`."""

import io
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import datamodules as d
from datamodules.storage.archives import Archive
from datamodules.storage.stores import LocalFiles

NAMES = st.sampled_from(["a.jpg", "./b", "é/c.txt", "n" * 99, "n" * 100, "deep/" * 25 + "e", "with space"])
KINDS = st.sampled_from([tarfile.REGTYPE] * 4 + [tarfile.DIRTYPE, tarfile.LNKTYPE])
ENTRIES = st.lists(
    st.tuples(NAMES, KINDS, st.sampled_from([0, 1, 511, 512, 513]), st.sampled_from([0, 1.5])), max_size=6
)
FORMATS = st.sampled_from([tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])


def pack(entries, form):
    with tarfile.open("x.tar", "w", format=form) as tar:
        for at, (name, kind, size, time) in enumerate([("first", tarfile.REGTYPE, 3, 1.5), *entries]):
            info = tarfile.TarInfo(name)
            info.type, info.mtime, info.size = kind, time, size * (kind == tarfile.REGTYPE)
            info.linkname = "first" * info.islnk()
            tar.addfile(info, io.BytesIO(bytes([at + 1]) * info.size))


@given(ENTRIES, FORMATS)
def test_members_are_those_that_tarfile_finds(entries, form):
    pack(entries, form)
    with tarfile.open("x.tar") as tar:
        expected = {info.name.removeprefix("./"): tar.extractfile(info).read() for info in tar if not info.isdir()}
    archive = Archive(LocalFiles("."), "x.tar")
    keys = [f"{folder}/{name}".lstrip("/") for folder, names in archive.folders() for name in names]
    assert {key: archive.read(key) for key in keys} == expected


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.PAX_FORMAT])
def test_a_tar_that_is_cut_or_has_a_damaged_header_is_refused(form):
    pack([(name, tarfile.REGTYPE, 600, 1.5) for name in ("second", "third")], form)
    data = Path("x.tar").read_bytes()
    cuts = [data[:end] for end in range(0, len(data.rstrip(b"\0")) + 512, 256)]
    for damaged in *cuts, bytes(2**21), data.replace(b"second", b"secund"):
        Path("x.tar").write_bytes(damaged)
        with pytest.raises(d.DataError, match="damaged"):
            Archive(LocalFiles("."), "x.tar")
