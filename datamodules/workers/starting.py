"""How a worker process starts. It imports only the standard library, so that a new process takes its orders at once.

Under spawn and forkserver, Python would run the user's script again in each worker. That fails without a main guard,
and imports Lightning and the model. So the script is hidden, and what the workers need from it travels by value.
"""

import ast
import contextlib
import copy
import functools
import io
import multiprocessing
import os
import pickle
import sys
import traceback
import types
from collections.abc import Callable, Iterator
from multiprocessing import queues, spawn
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import cloudpickle

from datamodules.errors import SettingError
from datamodules.workers import signals, variables

UNSENT = 70
"""The exit code of a worker whose result could not be pickled."""
_NAME = "datamodules-worker"
_PRELOADED = ("torch", "cv2", "pyarrow.compute", "av", "fsspec")
_SELF_CONTAINED = {"datamodules", "torch", "numpy", "pyarrow", "PIL", "fsspec", "cloudpickle", "filelock"}
"""Code that does not depend on what a script sets up, other than through `_switches`."""
_CACHED: Any = type(functools.cache(len))
at_exit: list[Callable[[], None]] = []
"""What a worker does last. Python runs no exit handlers of its own there."""


def in_worker() -> bool:
    return multiprocessing.current_process().name == _NAME


def make_context(method: str | None) -> Any:
    context: Any = copy.copy(multiprocessing.get_context(method or multiprocessing.get_start_method()))
    context.Process = functools.partial(_process, context.Process)
    if context.get_start_method() == "forkserver":
        from multiprocessing import forkserver

        # Imported once in the server, so that its workers start at once and share that memory.
        asked = forkserver._forkserver._preload_modules  # type: ignore[attr-defined]
        context.set_forkserver_preload(list(dict.fromkeys([*asked, *_PRELOADED])))
    return context


def _process(kind: Any, target: Callable[..., None], args: tuple[Any, ...]) -> Any:
    return kind(target=_enter, args=(Sealed(functools.partial(target, *args)), signals.of_main_process()), name=_NAME)


def _enter(loop: "Sealed", ignored: set[int]) -> None:
    signals.leave_to_main_process(ignored)
    queues.Queue._on_queue_feeder_error = staticmethod(_give_up)  # type: ignore[attr-defined]
    try:
        loop.open()()
    finally:
        for function in at_exit:
            function()


def _give_up(error: Exception, value: object) -> None:
    """Python would print the error and go on, and leave the main process waiting for that batch."""
    if not isinstance(error, BrokenPipeError):
        traceback.print_exception(error)
    os._exit(UNSENT)


class Script:
    """The user's main script."""

    def __init__(self) -> None:
        self.module = sys.modules["__main__"]
        self._file = getattr(self.module, "__file__", None) or ""
        self.origin = {key: value for key, value in spawn.get_preparation_data("").items() if "init_main" in key}

    @functools.cached_property
    def _body(self) -> list[ast.stmt]:
        try:
            return ast.parse(Path(self._file).read_bytes()).body
        except (OSError, SyntaxError, ValueError):  # a notebook, or `python -c`
            return []

    @property
    def _lacks_guard(self) -> bool:
        tests = (ast.walk(node.test) for node in self._body if isinstance(node, ast.If))
        return bool(self._body) and not any(getattr(part, "id", "") == "__name__" for test in tests for part in test)

    @property
    def definitions(self) -> set[str] | None:
        """What a worker gains by running it. None if it cannot be run."""
        is_package = self.origin.get("init_main_from_name", "").endswith("__main__")
        if not self._body or self._lacks_guard or not self.origin or is_package:
            return None
        return {node.name for node in self._body if isinstance(node, ast.FunctionDef | ast.ClassDef)}

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        known, names = vars(self.module), ("__spec__", "__file__")
        kept = {name: known.pop(name) for name in names if name in known}
        known["__spec__"] = None
        try:
            yield
        finally:
            known.update(kept)


class _Pickler(cloudpickle.Pickler):
    """Multiprocessing's own rules first, which share tensors, locks and queues instead of copying them."""

    def __init__(self, file: io.BytesIO, importable: set[str] | None, reducers: dict[type, Any]) -> None:
        super().__init__(file, pickle.DEFAULT_PROTOCOL)
        self._importable = importable or ()
        self._reducers = ForkingPickler._extra_reducers | reducers  # type: ignore[attr-defined]
        self.foreign: set[str] = set()
        self.copied: dict[str, type] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | types.FunctionType | _CACHED):
            module, name = value.__module__ or "", value.__qualname__
            self.foreign |= {module.partition(".")[0]} - _SELF_CONTAINED - sys.stdlib_module_names
            if module in ("__main__", "__mp_main__"):
                if name in self._importable and getattr(sys.modules[module], name, None) is value:
                    return NotImplemented
                if isinstance(value, _CACHED):
                    return _cached, (value.__wrapped__, value.cache_parameters())
                if isinstance(value, type):
                    self.copied[name] = value
        elif type(value) in self._reducers and not isinstance(value, types.MethodType | functools.partial):
            return self._reducers[type(value)](value)
        return super().reducer_override(value)


def _cached(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    return functools.lru_cache(**options)(function)


def _switches(given: tuple[Any, ...] | None = None) -> tuple[Any, ...]:
    """The global settings that scripts often make, and that change what is read."""
    import torch
    from PIL import Image, ImageFile

    if given is not None:
        ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS, dtype = given
        torch.set_default_dtype(dtype)
    return ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS, torch.get_default_dtype()


class Sealed:
    """A value that a new process receives as bytes, and unpickles only when it opens it."""

    def __init__(self, value: Any, script: Script | None = None, reducers: dict[type, Any] | None = None) -> None:
        self._value, self._script, self._reducers = value, script, reducers or {}
        self._data: bytes | None = None
        self._origin: dict[str, str] = {}

    def __getstate__(self) -> dict[str, Any]:
        importable = self._script.definitions if self._script else None
        pickler = _Pickler(file := io.BytesIO(), importable, self._reducers)
        try:
            pickler.dump(self._value)
            # A worker that does not run the script would miss what that has changed in the user's modules.
            misses = self._script is not None and importable is None and pickler.foreign
            pickler.dump((dict(pickler.copied), _switches(), variables.own_variables() if misses else {}))
        except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
            raise SettingError(
                f"The dataset, transform or collate function cannot be sent to a new worker process: {error}. Open "
                "such an object on first use instead, use the start method 'fork' (on Linux), or set num_workers=0."
            ) from error
        runs = self._script is not None and importable is not None and pickler.foreign
        return {"_data": file.getvalue(), "_origin": self._script.origin if self._script and runs else {}}

    def open(self) -> Any:
        if self._data is None:
            return self._value
        try:
            spawn.prepare(self._origin)
        except Exception as error:
            raise SettingError(
                f"A worker ran your script to find its code, which failed with {error!r}. Move whatever loads data or "
                "trains under `if __name__ == '__main__':`."
            ) from None
        unpickler, self._data = pickle.Unpickler(io.BytesIO(self._data)), None
        self._value = unpickler.load()
        classes, switches, changed = unpickler.load()
        vars(sys.modules["__main__"]).update(classes)  # so that their instances can be sent back
        _switches(switches)
        variables.take_over(changed)
        return self._value
