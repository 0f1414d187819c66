"""Knows an output that has no seal by its content. Releases before the seals wrote such, and so does copying."""

import contextlib
import re
import zipfile
from pathlib import Path

import pyarrow as pa

_SCORE = rb"(-?[\d.]+(e[-+]\d+)?|NaN|nan|-?Infinity|-?inf)"
_BEGINNINGS = {
    r".*\.csv": rb"(path,(?=.*\b(prediction|predicted|feature)\b).*,error|query,rank,path,label,score)\r\n",
    r".*\.json": rb'\[\n\{"image_id": .*, "category_id": .*, "bbox": .*, "score": .*\},?\n',
    r"classes\.csv": rb"(class,samples,predicted,precision,recall,f1,.*|value,samples,mae,rmse,r2)\r\n",
    r"confusion\.csv": rb"label,\"?predicted ",
    r"metrics\.csv": rb"(.*,)?step(,.*)?\r\n",
    r"config\.yaml": rb"(?s)(?=.*^seconds:)(?=.*^  _target_: \S*Trainer$)seed: \S+\nckpt_path: [^#]*\Z",
    r"scores\.json": rb"\{(\n  \"[^\"]+\": " + _SCORE + rb",?)+\n\}\Z",
    r"[\d_]+-[0-9a-f]{16}": rb".+\Z",  # a SLURM job's note of its folder
    r"scores\.txt": rb"protocol=\w+ \(.*\n(.+: " + _SCORE + rb"\n)+\Z",
}
"""For each pattern of names, how such a file begins."""
_PICTURES = {"confusion.png": "confusion.csv", "mistakes.png": "classes.csv", "results.png": "results.csv"}
"""A picture is known by the table that is written beside it."""


def has_our_format(path: Path) -> bool:
    with contextlib.suppress(OSError, zipfile.BadZipFile, pa.ArrowException):
        if path.suffix.lower() == ".parquet":
            import pyarrow.parquet

            return b"datamodules version" in (pyarrow.parquet.read_schema(path).metadata or {})
        if path.suffix.lower() == ".npz":
            with zipfile.ZipFile(path) as archive:
                names = {name.removesuffix(".npy") for name in archive.namelist()}
            return {"version", "paths"} <= names and bool(names & {"errors", "is_gallery"})
        with open(path, "rb") as file:
            start = file.read(2**24)
        if path.name in _PICTURES:
            return b"Software\0Matplotlib" in start[:200] and has_our_format(path.with_name(_PICTURES[path.name]))
        patterns = (pattern for name, pattern in _BEGINNINGS.items() if re.fullmatch(name, path.name, re.I))
        return any(re.match(pattern, start, re.MULTILINE) for pattern in patterns)
    return False
