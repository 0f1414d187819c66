"""Zip and tar files, read in place. A member is a byte range, so any worker can read any member."""

import functools
import os
import posixpath
import re
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from datamodules.errors import DataError, MediaError
from datamodules.storage.addresses import MAX_PATH
from datamodules.storage.stores import Extent, FileSystem, Inside, Listing, by_folder, check_file_size, hash_keys

SUFFIXES = (".zip", ".tar")
COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".7z", ".rar")
_MEMBER = np.dtype([("offset", "i8"), ("stored", "i8"), ("size", "i8"), ("method", "i2"), ("crc", "u4")])
_TAR = -1
_ZIP_HEADER = 30
_MOST_PADDING = 2**20
_NOTHING = 0, 0, 0, _TAR, 0
_PLAIN = re.compile(rb"(?s)(.{100}).{24}([0-7]{11})[\0 ].{12}([0-7]{6})\0 ([05x]).{188}\0.{166}")
"""A tar header's name, size, checksum and kind, where the name has no prefix."""
_TIMES = re.compile(rb"(?:\d+ [acm]time=[\d.]+\n)*")

_Member = tuple[int, int, int, int, int]
_Members = Iterator[tuple[str, _Member]]


class Archive(Inside):
    files: FileSystem

    def __init__(self, files: FileSystem, name: str) -> None:
        try:
            super().__init__(files, name, files.version(name))
            members = files.guarded(name, self._index) if not files.remote else self._index()
        except MediaError as error:
            raise DataError(f"Cannot read {files.locate(name)}: {error}. Check the file and its permissions.") from None
        self._names = pa.array(members, pa.large_binary())
        self._listing: dict[str, list[str]] = {}
        hashes = hash_keys(members)
        order = np.argsort(hashes)
        self._hashes = hashes[order]
        self._members = np.array(list(members.values()), _MEMBER)[order]

    def _index(self) -> dict[bytes, tuple[int, ...]]:
        # A zip has its index at the end, and a tar is read from end to end.
        read, ahead = (self._zip_members, 2**16) if self.name.lower().endswith(".zip") else (self._tar_members, 2**25)
        try:
            with self.files.open(self.name, ahead) as file:
                self._size = file.seek(0, os.SEEK_END)
                file.seek(0)
                return {os.fsencode(self._clean(name)): member for name, member in read(file)}
        except (zipfile.BadZipFile, tarfile.TarError) as error:
            self.files.check_unchanged(self.name, self.indexed)
            raise DataError(f"{self.root} is damaged or compressed ({error}). Copy or pack it again.") from None

    def _zip_members(self, file: IO[bytes]) -> _Members:
        for info in zipfile.ZipFile(file).infolist():
            if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise DataError(f"{self.root} is encrypted or uses a rare compression. Pack it again with `zip -0 -r`.")
            if not info.is_dir():
                yield (
                    info.filename,
                    (info.header_offset, info.compress_size, info.file_size, info.compress_type, info.CRC),
                )

    def _tar_members(self, file: IO[bytes]) -> _Members:
        yield from (plain := list(_plain_members(file)))
        with tarfile.open(fileobj=file, mode="r:") as tar:
            earlier = {self._clean(name): member for name, member in plain} if tar.firstmember else {}  # type: ignore[attr-defined]
            for info in tar:
                if info.isfile():
                    member = info.offset_data, info.size, info.size, _TAR, 0
                elif info.islnk() or info.issym():  # one that leads nowhere is listed, and so reported as a bad file
                    member = earlier.get(self._clean(info.linkname), _NOTHING) if info.islnk() else _NOTHING
                else:
                    continue
                earlier[self._clean(info.name)] = member
                yield info.name, member
            file.seek(tar.offset)
            if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile stops silently at a bad header
                raise tarfile.ReadError("it ends early")
            if not tar.offset and self._size > _MOST_PADDING:  # as a download that has only reserved its room
                raise tarfile.ReadError("it begins with zeros")

    def _member(self, key: str) -> _Member:
        wanted = hash_keys([os.fsencode(key)])[0]
        at = int(np.searchsorted(self._hashes, wanted))
        if at == len(self._hashes) or self._hashes[at] != wanted:
            raise MediaError("the archive has no such member")
        return self._members[at].item()

    def extent(self, key: str) -> Extent:
        offset, _, size, method, _ = self._member(key)
        if method == zipfile.ZIP_DEFLATED:
            return Extent(size, self.indexed, None)

        @functools.cache
        def first() -> int:
            return offset if method == _TAR else offset + _header_size(self._range(offset, _ZIP_HEADER))

        return Extent(size, self.indexed, lambda start, stop: self._range(first() + start, stop - start), self.remote)

    def read(self, key: str) -> bytes:
        offset, stored, size, method, crc = self._member(key)
        check_file_size(max(size, stored))
        if method == _TAR:
            return self._range(offset, size)
        # The header's length is in the header. Guess generously, so that one read nearly always does.
        block = self._range(offset, stored + 1024)
        try:
            start = _header_size(block)
            data = block[start : start + stored]
            if len(data) < stored:
                data = self._range(offset + start, stored)
            if method == zipfile.ZIP_DEFLATED:
                data = zlib.decompressobj(-zlib.MAX_WBITS).decompress(data, size + 1)
        except zlib.error as error:
            raise MediaError(f"the zip member is damaged ({error})") from None
        if zlib.crc32(data) != crc:
            raise MediaError("the zip member fails its checksum")
        return data

    def _range(self, start: int, size: int) -> bytes:
        stop = min(start + size, self._size)
        return self.files.read_unchanged(self.name, start, stop, self.indexed) if 0 <= start < stop else b""

    def folders(self, only: Collection[str] | None = None) -> Listing:
        if only is None:
            return by_folder(map(os.fsdecode, self._names.to_pylist()))
        if not self._listing:  # folders of frames are asked for one at a time
            self._listing = dict(self.folders())
        return ((folder, self._listing[folder]) for folder in only if folder in self._listing)

    def _clean(self, name: str) -> str:
        if len(name) > MAX_PATH:
            raise DataError(
                f"{self.root} has the member {name[:60]!r}..., whose path has {len(name):,} characters, past the limit "
                f"of {MAX_PATH:,}. Pack it again."
            )
        return posixpath.normpath(name.replace("\\", "/")).lstrip("/")


def _plain_members(file: IO[bytes]) -> _Members:
    """Up to the first entry that is in any way unusual, where the file is left. `tarfile` takes ten times as long."""
    entry = at = 0
    while header := _PLAIN.fullmatch(file.read(tarfile.BLOCKSIZE)):
        name, size, checksum, kind = header[1].partition(b"\0")[0], int(header[2], 8), header[3], header[4]
        if sum(header[0]) - sum(checksum) + 7 * ord(" ") != int(checksum, 8) or (kind == b"5" and size):
            break
        if kind == b"x" and (size > tarfile.BLOCKSIZE or not _TIMES.fullmatch(file.read(size))):
            break
        if kind == b"0":
            yield os.fsdecode(name), (at + tarfile.BLOCKSIZE, size, size, _TAR, 0)
        file.seek(at := at + tarfile.BLOCKSIZE + size + -size % tarfile.BLOCKSIZE)
        entry = entry if kind == b"x" else at
    file.seek(entry)


def _header_size(header: bytes) -> int:
    if len(header) < _ZIP_HEADER:
        raise MediaError("the zip member is damaged (its header is cut short)")
    return _ZIP_HEADER + sum(struct.unpack_from("<HH", header, _ZIP_HEADER - 4))
