"""Tells datasets and samplers the epoch, in whichever process reads them, and hears when the user does."""

import contextlib
import functools
import inspect
import operator
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from datamodules.errors import DataError
from datamodules.seeds import derive, kept_globals, seed_globals


@dataclass(eq=False)
class _Call:
    epoch: int
    teller: object = None
    """None for the user."""
    obeyed: bool = False


_last: dict[int, _Call] = {}
"""The last call of `set_epoch`, by its object's id. Two splits may share a dataset, and take turns."""
_telling = ContextVar("telling", default=False)


def listeners(datasets: Iterable[Any]) -> list[Any]:
    """Those of the datasets, or of those inside them, that have `set_epoch`."""
    found = []
    for dataset in datasets:
        if callable(getattr(dataset, "set_epoch", None)):
            found.append(dataset)
        elif isinstance(dataset, Subset | ConcatDataset):
            found += listeners([dataset.dataset] if isinstance(dataset, Subset) else dataset.datasets)
    return found


def _receiver(listener: Any) -> Any:
    """A wrapper may hand out the method of what it wraps."""
    return getattr(listener.set_epoch, "__self__", listener)


def _note(receiver: Any, call: _Call) -> None:
    if id(receiver) not in _last:
        with contextlib.suppress(TypeError):
            weakref.finalize(receiver, _last.pop, id(receiver), None)
    _last[id(receiver)] = call


def tell(listener: Any, epoch: int, teller: object = True) -> None:
    token = _telling.set(True)
    try:
        listener.set_epoch(epoch)
    finally:
        _telling.reset(token)
    _note(_receiver(listener), _Call(epoch, teller))


def _overheard(set_epoch: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(set_epoch)
    def overheard(receiver: Any, *args: Any, **kwargs: Any) -> Any:
        result = set_epoch(receiver, *args, **kwargs)
        _heard(receiver, *args, *kwargs.values())
        return result

    overheard.is_overheard = True  # type: ignore[attr-defined]
    return overheard


def _heard(receiver: Any, epoch: Any = None, *_: Any) -> None:
    if not _telling.get() and hasattr(epoch, "__index__"):
        _note(receiver, _Call(operator.index(epoch)))


@dataclass
class _Relay:
    function: Callable[..., Any]

    @_overheard
    def set_epoch(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _listen_to(listener: Any) -> None:
    """Nothing shows from outside which number an object was given, so its `set_epoch` has to say.

    A method is wrapped in its class, which leaves the object as it is to copy and pickle.
    """
    if hasattr(method := listener.set_epoch, "is_overheard"):
        return
    if "set_epoch" in getattr(listener, "__dict__", ()):
        listener.set_epoch = _Relay(method).set_epoch
    elif inspect.ismethod(method) and not isinstance(method.__self__, type):
        type(method.__self__).set_epoch = _overheard(method.__func__)  # type: ignore[attr-defined]


class ChosenEpoch:
    """The epoch that the user gives to the `set_epoch` of a loader's sampler or dataset."""

    def __init__(self, sampled: Iterable[Any], read: Iterable[Any]) -> None:
        for sampler in sampled:  # a call from before there was any loader shows only in PyTorch's own attribute
            if id(_receiver(sampler)) not in _last:
                _heard(_receiver(sampler), getattr(sampler, "epoch", None))
        # A constructor that calls `set_epoch(0)` chooses nothing.
        self._seen = [call for call in self._calls([*sampled, *read]) if call.obeyed or call.epoch <= 0]

    def _calls(self, listening: Iterable[Any]) -> list[_Call]:
        calls = []
        for listener in listening:
            _listen_to(listener)
            if (call := _last.get(id(_receiver(listener)))) and call.teller is None:
                calls.append(call)
        return calls

    def take(self, listening: Iterable[Any]) -> int | None:
        """That of the first listener which has been given one since the last time."""
        seen, self._seen = self._seen, self._calls(listening)
        for call in self._seen:
            call.obeyed = True
        return next((call.epoch for call in self._seen if call not in seen), None)


class Epochs:
    def __init__(self, datasets: Iterable[Any], seed: int) -> None:
        self._datasets = listeners(datasets)
        self._seed, self._name = seed, object()

    def __bool__(self) -> bool:
        return bool(self._datasets)

    def tell(self, epoch: int) -> None:
        for dataset in self._datasets:
            if (last := _last.get(id(_receiver(dataset)))) and (last.teller, last.epoch) == (self._name, epoch):
                continue
            count = len(dataset)
            with kept_globals():
                seed_globals(derive(self._seed, "epoch", epoch))
                tell(dataset, epoch, self._name)
            if len(dataset) != count:
                raise DataError(
                    f"{type(dataset).__name__}.set_epoch({epoch}) changed its length from {count} to {len(dataset)}, "
                    "after the epoch was planned. Keep the length fixed, or make it an iterable dataset. To choose the "
                    "epoch, call the loader's `set_epoch`."
                )
