"""Makes the user's code follow a sample's seed where it has random generators of its own."""

import contextlib
import copy
import pickle
import random
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import numpy as np
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves

from datamodules.callables import reachable
from datamodules.seeds import derive, kept_globals, seed_globals

_KINDS = random.Random, np.random.Generator, np.random.RandomState, torch.Generator
_GLOBAL = random.seed.__self__, np.random.rand.__self__, torch.default_generator  # type: ignore[attr-defined]
_TRIALS = 3


class Caller:
    """Calls the user's functions under a seed. A copy of each is first tried twice, to see that it follows one."""

    def __init__(self, notices: dict[object, str]) -> None:
        self.notices = notices
        self.has_seen_output = False
        self.in_place: set[int] = set()
        """The steps that were found to move no pixel."""
        self._generators: dict[int, list[Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Caller, (self.notices,)  # another process has other generators

    def __call__(self, function: Any, run: Callable[..., Any], given: tuple[Any, ...], seed: int) -> Any:
        """`run` takes the function and what it is `given`, which it may change."""
        if id(function) not in self._generators:
            with kept_globals():
                self._try(function, lambda each: run(each, *copy.deepcopy(given)))
            self._generators[id(function)] = generators_in(function)
        with seeded(self._generators[id(function)], seed):
            return run(function, *given)

    def _try(self, function: Any, run: Callable[[Any], Any]) -> None:
        try:
            run(twin := twin_of(function))
        except Exception:  # the real call reports whatever is the function's own fault
            return
        if len(generators := generators_in(twin)) > len(generators_in(function)):
            run(function)  # it makes them in its first call

        def result(seed: int) -> list[bytes]:
            seed_globals(seed)
            with seeded(generators, seed):
                return _pixels_in(run(twin))

        if any(result(seed) != result(seed) for seed in range(_TRIALS)):
            self.notices[id(function)] = (
                f"The transform {name_of(function)} gave two results for one "
                "image and seed, so batches will not repeat. Let it draw from `random`, `numpy.random` or `torch`, or "
                "from a generator or pipeline that it keeps, and not from one that it makes in each call."
            )


def name_of(function: Any) -> str:
    return getattr(function, "__name__", type(function).__name__)


def twin_of(function: Any) -> Any:
    """A copy to try out, as the function may count or record its calls."""
    return pickle.loads(cloudpickle.dumps(function))


@contextlib.contextmanager
def trying(function: Any, run: Callable[[Any, Any, int], Any]) -> Iterator[Callable[[Any, int], Any]]:
    """Gives a way to `run` the function on a made-up value under a seed, which leaves no trace."""
    with contextlib.suppress(Exception):  # one that cannot be copied is tried itself
        function = twin_of(function)
    generators = generators_in(function)

    def attempt(value: Any, seed: int) -> Any:
        seed_globals(seed)
        with seeded(generators, seed):
            return run(function, value, seed)

    with kept_globals():
        yield attempt


def is_albumentations(value: Any) -> bool:
    return any(kind.__module__.startswith("albumentations") for kind in type(value).__mro__)


def generators_in(function: Any) -> list[Any]:
    """Those inside it, such as an Albumentations pipeline's in a lambda or a class."""
    if is_albumentations(function):  # `foreign.call` seeds it, which replaces its generators
        return []
    own = (
        each for each in reachable(function) if isinstance(each, _KINDS) and not isinstance(each, random.SystemRandom)
    )
    return [each for each in own if not any(each is other for other in _GLOBAL)]


@contextlib.contextmanager
def seeded(generators: list[Any], seed: int) -> Iterator[None]:
    """They are put back afterwards, as the user's other code may draw from them too."""
    with contextlib.ExitStack() as stack:
        for at, each in enumerate(generators):
            own = derive(seed, "generator", at)
            if isinstance(each, np.random.Generator):
                stack.callback(setattr, each.bit_generator, "state", each.bit_generator.state)
                each.bit_generator.state = type(each.bit_generator)(own).state
            elif isinstance(each, random.Random):
                stack.callback(each.setstate, each.getstate())
                each.seed(own)
            else:
                stack.callback(each.set_state, each.get_state())
                each.manual_seed(own) if isinstance(each, torch.Generator) else each.seed(own % 2**32)
        yield


def _pixels_in(result: Any) -> list[bytes]:
    found = (each for each in tree_leaves(result) if isinstance(each, torch.Tensor | np.ndarray | Image.Image))
    arrays = (np.asarray(each.detach().cpu().double() if isinstance(each, torch.Tensor) else each) for each in found)
    return [array.tobytes() for array in arrays if not array.dtype.hasobject]
