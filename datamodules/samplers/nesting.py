"""Looking inside samplers that wrap others."""

from collections.abc import Iterator
from typing import Any

from datamodules.samplers.base import ShuffleSampler, Wrapper
from datamodules.samplers.chain import ChainSampler
from datamodules.samplers.placement import FullBatchSampler
from datamodules.samplers.scales import MultiScaleSampler
from datamodules.samplers.shards import ShardSampler
from datamodules.samplers.tiles import FewerEmptyTiles


def samplers_in(sampler: Any) -> Iterator[Any]:
    """The sampler, and every one inside it."""
    if sampler is not None:
        yield sampler
    if isinstance(sampler, Wrapper):
        yield from samplers_in(sampler.sampler)
    if isinstance(sampler, ChainSampler):
        for inner in (sampler.samplers or {}).values():
            yield from samplers_in(inner)


def changes_size(sampler: Any) -> bool:
    return any(isinstance(each, MultiScaleSampler) for each in samplers_in(sampler))


def gives_whole_batches(sampler: Any) -> bool:
    return any(isinstance(each, FullBatchSampler) for each in samplers_in(sampler))


def reads_shards(sampler: Any) -> bool:
    return any(getattr(each, "reads_shards", False) for each in samplers_in(sampler))


def uses_labels(sampler: Any) -> bool:
    blind = (ShuffleSampler, ShardSampler, Wrapper, ChainSampler)
    return any(
        not isinstance(each, blind) or isinstance(each, FewerEmptyTiles) or getattr(each, "per_class", None)
        for each in samplers_in(sampler)
    )


def weight_columns(sampler: Any) -> list[str]:
    return [name for each in samplers_in(sampler) if isinstance(name := getattr(each, "sample_weights", None), str)]
