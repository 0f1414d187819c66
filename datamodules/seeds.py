"""Every random draw is keyed by what it is for, so no generator state is ever carried or saved."""

import contextlib
import os
import random
from collections.abc import Iterable, Iterator

import numpy as np
import torch
import xxhash


def default_seed(given: int | None) -> int:
    """The given seed, else the one that `seed_everything` recorded, else 0."""
    return int(os.environ.get("PL_GLOBAL_SEED", 0) if given is None else given)


def derive(*key: int | str) -> int:
    return xxhash.xxh3_64_intdigest("/".join(map(str, key)).encode())


def derive_each(*key: int | str, numbers: Iterable[int]) -> list[int]:
    """`derive(*key, number)` for each number."""
    digest, template = xxhash.xxh3_64_intdigest, "/".join(map(str, key)).replace("%", "%%").encode() + b"/%d"
    return [digest(template % number) for number in numbers]


def generator(*key: int | str) -> np.random.Generator:
    return np.random.default_rng(derive(*key))


def seed_globals(seed: int) -> None:
    """Seed the generators that other people's code draws from. Call inside `kept_globals`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def kept_globals() -> Iterator[None]:
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])
