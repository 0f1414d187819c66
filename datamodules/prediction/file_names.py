"""The name of the file that is written for each sample."""

import collections
import itertools
import os
import posixpath
import unicodedata

from datamodules.samples.table import Samples
from datamodules.writing.signatures import unsigned


def relative_paths(table: Samples) -> list[str]:
    """From the data's root, or else from the deepest folder that holds all files. None of them leads upwards."""
    paths = [unsigned(table.path(row)) for row in range(len(table))]
    roots = {root for row, path in enumerate(paths) if (root := table.store(row).root.rstrip("/")) and root in path}
    split = list(map(_parts, paths))
    levels = zip(*map(_parts, roots), *(parts[:-1] for parts in split))
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return ["/".join(parts[shared:]) for parts in split]


def _parts(path: str) -> list[str]:
    return [part for part in posixpath.normpath(path.replace(os.sep, "/")).split("/") if part not in ("", ".", "..")]


def output_names(table: Samples, ending: str) -> list[str]:
    """Each row's relative path with this ending. Files that would share a name keep their own ending before it."""
    paths = relative_paths(table)
    plain = {path: posixpath.splitext(path)[0] + ending for path in paths}
    folders = {_folded(path[:at]) for path in plain for at, letter in enumerate(path) if letter == "/"}
    wanted = collections.Counter([*map(_folded, plain.values()), *folders])
    names = {path: name for path, name in plain.items() if wanted[_folded(name)] == 1}
    taken = folders | set(map(_folded, names.values()))
    for path in sorted(plain.keys() - names.keys()):
        name, number = path + ending, 1
        while _folded(name) in taken:
            name = f"{path}.{(number := number + 1)}{ending}"
        names[path] = name
        taken.add(_folded(name))
    return [names[path] for path in paths]


def _folded(name: str) -> str:
    """As the file systems of macOS and Windows compare names."""
    return unicodedata.normalize("NFC", name).casefold()
