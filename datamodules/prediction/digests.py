"""Digests of a model and of samples, which change whenever an answer could."""

import contextlib
import functools
import inspect
import os
import types
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from datamodules.errors import MediaError
from datamodules.fields.image import Image
from datamodules.samples.datasets import Items
from datamodules.samples.table import Samples
from datamodules.seeds import kept_globals
from datamodules.storage import parallel
from datamodules.storage.network import is_dated
from datamodules.storage.stores import LocalFiles, Store

UNKNOWN = 0
"""The stamp of a sample that could change unseen."""
_FRAMEWORKS = "torch", "pytorch_lightning", "lightning", "lightning_fabric", "builtins"


def weights_digest(model: nn.Module, dtype: torch.dtype | None = None) -> str:
    digest = xxhash.xxh3_64()
    for weights in (*model.parameters(), *model.buffers()):
        if not (nn.parameter.is_lazy(weights) or weights.is_meta):
            own = getattr(weights, "to_local", weights.detach)().detach()  # of a sharded tensor, this rank's part
            plain = own.to_dense().to("cpu", dtype if weights.is_floating_point() else None)
            digest.update(plain.contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def code_digests(model: nn.Module) -> dict[str, str]:
    """For the methods of each part's class, and for each function that a part holds."""
    found = {}
    for name, part in model.named_modules():
        kinds = [kind for kind in type(part).__mro__ if kind.__module__.partition(".")[0] not in _FRAMEWORKS]
        found[name] = f"{type(part).__qualname__}({part.extra_repr()})"
        for owner, prefix in [(part, name), *((kind, kind.__qualname__) for kind in kinds)]:
            functions = {key: each for key, each in vars(owner).items() if inspect.isfunction(each)}
            found |= {f"{prefix}:{key}": each for key, each in functions.items()}  # type: ignore[misc]
    spelt = functools.cache(lambda each: each if isinstance(each, str) else repr(list(_code(each, set()))))
    return {name: xxhash.xxh3_64_hexdigest(os.fsencode(spelt(each))) for name, each in found.items()}


def _code(function: Any, seen: set[Any]) -> Iterator[object]:
    """Its instructions and constants, and those of the functions of its own module that it calls."""
    seen.add(function := inspect.unwrap(function))
    codes = [function.__code__] if inspect.isfunction(function) else []
    for code in codes:
        yield code.co_code, code.co_names
        codes += [each for each in code.co_consts if isinstance(each, types.CodeType)]
        yield [each for each in code.co_consts if isinstance(each, str | int | float | tuple)]
        for other in map(function.__globals__.get, code.co_names):
            if inspect.isfunction(other) and other.__module__ == function.__module__ and other not in seen:
                seen.add(other)
                yield from _code(other, seen)


def stamps(table: Samples, image: Image, rows: Sequence[int]) -> Tensor:
    """For each of the table's rows, a number that changes with its files. It is UNKNOWN but for these `rows`."""
    table = table.for_caching({})

    def stamp(row: int) -> int:
        with contextlib.suppress(MediaError, OSError):
            store, key = table.store(row), table.key(row)
            keys = [key] if isinstance(store, Items) else image.source(store, key, table, row)[1]
            files = [(store, each) for each in keys] + [(t.store(row), t.key(row)) for t in table.linked.values()]
            versions = [_version(*file) for file in files if file[1]]
            if all(map(is_dated, versions)):
                return xxhash.xxh3_64_intdigest(os.fsencode("/".join(versions))) >> 1
        return UNKNOWN

    found = torch.full((len(table),), UNKNOWN)
    with kept_globals():  # a dataset of the user's need not be safe in threads
        own = any(isinstance(store, Items) for store in table.stores)
        values = list(map(stamp, rows) if own else parallel.each(stamp, rows, "Checking files"))
    found[list(rows)] = torch.tensor(values, dtype=torch.int64)
    return found


def _version(store: Store, key: str) -> str:
    """A dataset does not say when it changes, so its items are known by their content."""
    if not isinstance(store, Items):
        return store.version(key)
    digest = xxhash.xxh3_64()
    for part in tree_leaves(store.read(key)):
        if isinstance(part, Tensor):
            part = part.detach().cpu().contiguous().view(-1).view(torch.uint8)
        if isinstance(part, str | os.PathLike) and os.path.isfile(part):
            part = LocalFiles("").version(os.path.abspath(part))
        array = np.asarray(part)
        digest.update(os.fsencode(repr(part)) if array.dtype == object else array.tobytes())
    return digest.hexdigest()
