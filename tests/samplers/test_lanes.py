"""The order of ShardSampler, from counts alone."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import datamodules as d
from datamodules.samplers.feeds import ShardEvaluationFeed, TrainingFeed
from datamodules.samplers.plan import Job, Runs, Shape
from datamodules.world import World

COUNTS = st.lists(st.integers(1, 40), min_size=1, max_size=30)
SHAPE = Shape((20, 20))


def feed(sampler, counts, size, rank=0, devices=1, seed=0, pairs=False):
    counts = np.asarray(counts)
    job = Job(np.zeros(0), Runs(counts.cumsum() - counts, counts), size, SHAPE, seed, devices=devices)
    return TrainingFeed(sampler, job, World(rank, devices), pairs=pairs)


def steps(feed, epoch=0, first=0):
    return [work.rows[slice(*work.keep)] for work in feed.works(epoch, first)]


def shards_of(counts, rows):
    return np.cumsum(counts).searchsorted(rows, "right")


@given(COUNTS, st.integers(1, 70), st.integers(1, 5), st.integers(1, 90), st.integers(1, 5), st.integers(0, 3))
def test_each_sample_comes_once_in_the_same_order_on_any_devices(counts, lanes, window, size, devices, epoch):
    sampler, total = d.ShardSampler(lanes=lanes, window=window, drop_last=False), sum(counts)
    alone = steps(own := feed(sampler, counts, size), epoch)
    assert sorted(row for step in alone for row in step) == list(range(total))
    assert len(alone) == own.length == -(-total // size) and all(len(step) == size for step in alone[:-1])
    parts = [steps(feed(sampler, counts, size, rank, devices, pairs=True), epoch) for rank in range(devices)]
    assert [[row for part in step for row in part] for step in zip(*parts, strict=True)] == alone
    assert steps(feed(sampler, counts, size), epoch, len(alone) // 2) == alone[len(alone) // 2 :]
    if size <= total:
        assert steps(feed(d.ShardSampler(lanes=lanes, window=window), counts, size), epoch) == alone[: total // size]


@given(COUNTS, st.integers(1, 20), st.integers(1, 30), st.integers(1, 30), st.floats(0, 0.99))
def test_another_batch_size_goes_on_with_the_samples_that_are_left(counts, lanes, before, after, share):
    sampler = d.ShardSampler(lanes=lanes, drop_last=False)
    first, second = feed(sampler, counts, before), feed(sampler, counts, after)
    done = int(first.length * share)
    second.resume(place := second.convert(first.place(1, done)))
    seen = steps(first, 1)[:done] + steps(second, 1, place.steps[0])
    assert sorted(row for step in seen for row in step) == list(range(sum(counts)))


@pytest.mark.parametrize(("size", "nodes", "most"), [(256, 8, 1.01), (200, 8, 1.01), (24, 2, 1.01), (300, 3, 1.08)])
def test_nodes_read_each_shard_about_once_and_few_at_a_time(size, nodes, most):
    counts = np.random.default_rng(0).integers(10, 30, 1500)
    batches = shards_of(counts, steps(feed(d.ShardSampler(window=2), counts, size)))
    parts = np.split(batches, nodes, axis=1)
    assert sum(len(np.unique(part)) for part in parts) <= most * len(counts)
    for part in parts[:: nodes - 1]:
        first = {shard: step for step, row in reversed(list(enumerate(part.tolist()))) for shard in row}
        last = {shard: step for step, row in enumerate(part.tolist()) for shard in row}
        widest = max(sum(first[shard] <= step <= last[shard] for shard in first) for step in range(0, len(part), 9))
        assert widest <= (64 / nodes + 2) * 3


def test_epochs_and_seeds_differ_and_batches_mix_shards_that_are_sorted():
    counts = [100] * 10
    orders = [steps(feed(d.ShardSampler(), counts, 50, seed=seed), epoch) for seed in (0, 1) for epoch in (0, 1)]
    assert len({frozenset(order[0]) for order in orders}) == 4
    for step in orders[0]:  # fewer shards than lanes: every batch has all, and of each both halves
        assert len(set(shards_of(counts, step))) == 10 and 12 < sum(row % 100 < 50 for row in step) < 38


def test_wrappers_compose_or_refuse():
    counts, shards = [7, 12, 9, 20, 12], d.ShardSampler(lanes=6, window=2, drop_last=False)

    def seen(sampler, epochs=1):
        made = feed(sampler, counts, 10)
        return Counter(row for epoch in range(epochs) for step in steps(made, epoch) for row in step)

    assert seen(d.EpochSampler(shards, passes=2)) == dict.fromkeys(range(60), 2)
    assert seen(d.EpochSampler(shards, steps=4), epochs=3) == dict.fromkeys(range(60), 2)
    assert seen(d.RepeatedSampler(shards, truncate=False)) == dict.fromkeys(range(60), 3)
    assert seen(d.FullBatchSampler(shards)) == dict.fromkeys(range(60), 1)
    assert set(seen(d.MultiScaleSampler(shards, min_size=20, max_size=32, divisor=4)).values()) == {1}
    small, large = (seen(d.SubsetSampler(shards, count=count)) for count in (15, 40))
    assert (len(small), len(large)) == (15, 40) and small <= large and len(set(shards_of(counts, list(small)))) <= 2
    for sampler in d.NodeLocalSampler(shards), d.SubsetSampler(shards, per_class=1), d.WeightedSampler():
        with pytest.raises(d.SettingError, match="ShardSampler"):
            seen(sampler)


@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 7))
def test_evaluation_gives_each_rank_one_run_of_rows_in_as_many_steps(count, size, devices):
    feeds = [
        ShardEvaluationFeed(range(5, 5 + count), size, SHAPE, 0, World(r, devices), full=False) for r in range(devices)
    ]
    parts = list(map(steps, feeds))
    assert [row for part in parts for step in part for row in step] == list(range(5, 5 + count))
    assert {len(part) for part in parts} == {feeds[0].length} == {-(-count // (size * devices))}
    sizes = [len(step) for part in parts for step in part]
    assert max(sizes) <= size and (min(sizes) > 0 or count < len(sizes))
