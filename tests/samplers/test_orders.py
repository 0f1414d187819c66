from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import datamodules as d
import kit
from datamodules.samplers.sharding import training_slice

LONG_TAIL = np.repeat([0, 1, 2], [9000, 900, 100])


def steps(sampler, labels, size, epoch=0, **more):
    plan = sampler.make_plan(kit.job(labels, size, **more))
    return [plan.step(epoch, index) for index in range(len(plan))]


def drawn(*arguments, **more):
    return np.concatenate([step.indices for step in steps(*arguments, **more)])


@given(st.integers(1, 300), st.integers(1, 40))
def test_shuffle_shows_each_sample_once(count, size):
    assert sorted(drawn(d.ShuffleSampler(drop_last=False), [0] * count, size, 3)) == list(range(count))
    assert drawn(d.ShuffleSampler(shuffle=False, drop_last=False), [0] * count, size, 3).tolist() == list(range(count))
    if size <= count:
        assert len(set(drawn(d.ShuffleSampler(), [0] * count, size))) == count // size * size


@given(st.integers(4, 100), st.integers(2, 5), st.integers(2, 16))
def test_repeats_are_never_mixup_partners(blocks, repeats, pairs):
    size = 2 * pairs
    count = blocks * size
    full, cut = (drawn(d.RepeatedSampler(repeats=repeats, truncate=t), [0] * count, size) for t in (False, True))
    assert Counter(full) == dict.fromkeys(range(count), repeats)
    assert len(cut) == count and abs(len(set(cut)) - count / repeats) < 2
    assert (full[::2] != full[1::2]).all() and (cut[::2] != cut[1::2]).all()


def test_repeats_are_augmented_differently(images):
    sampler = d.RepeatedSampler(truncate=False)
    dm = d.ClassificationDataModule(images, batch_size=29, image_size=16, sampler=sampler, num_workers=0)
    assert len({row for step in kit.epoch(dm.train_dataloader()) for row in step}) == 87


@given(st.integers(2, 40), st.integers(1, 6), st.integers(1, 4), st.integers(1, 3))
def test_balanced_batches_are_p_by_k(classes, k, devices, groups):
    sizes = np.random.default_rng(classes).integers(1, 12, classes) + [k * devices * groups, *[0] * (classes - 1)]
    labels = np.repeat(np.arange(classes), sizes)
    for step in steps(d.BalancedSampler(samples_per_class=k), labels, k * devices * groups, 1):
        assert len(set(labels[step.indices])) == min(devices * groups, classes)
        for rank in range(devices):
            for group in step.indices[training_slice(step, rank, devices)].reshape(groups, k):
                assert len(set(labels[group])) == 1 and len(set(group)) == min(k, sizes[labels[group[0]]])


def test_hard_negatives_follow_their_anchors():
    labels = np.repeat(np.arange(100), 4)
    negatives = ((np.arange(400) + 200) % 400)[:, None]
    groups = drawn(d.BalancedSampler(), labels, 16, negatives=lambda: negatives).reshape(-1, 4)
    assert np.mean(labels[groups[1::2, 0]] == (labels[groups[::2, 0]] + 50) % 100) > 0.9
    assert all(len(set(labels[batch])) == 4 for batch in groups.reshape(-1, 16))


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 1, 1]),
        ({"power": 0.5}, np.sqrt([9000, 900, 100])),
        ({"class_weights": {"c": 90, "a": 0}}, [0, 900, 9000]),
        ({"sample_weights": [1] * 100 + [0] * 9800 + [3] * 100}, [1, 0, 3]),
    ],
)
def test_weights(options, weights):
    shares = np.bincount(LONG_TAIL[drawn(d.WeightedSampler(**options), LONG_TAIL, 100, classes=list("abc"))]) / 10_000
    assert shares == pytest.approx(np.divide(weights, sum(weights)), abs=0.015)


def test_each_sample_is_drawn_by_its_own_weight():
    weights = np.random.default_rng(0).random(100) ** 4 * (np.arange(100) % 3 > 0)
    sampler = d.EpochSampler(d.WeightedSampler(sample_weights=weights), passes=200)
    counts = np.bincount(drawn(sampler, [0] * 100, 100), minlength=100)
    assert not counts[weights == 0].any()
    assert counts / counts.sum() == pytest.approx(weights / weights.sum(), abs=0.008)


@pytest.mark.parametrize(("mode", "order"), [("sequential", "aabbbbc"), ("interleave", "abcabbb")])
def test_a_chain_names_each_source(mode, order):
    sources = {"a": range(10), "b": range(10, 18), "c": range(18, 23)}
    found = steps(d.ChainSampler(batch_sizes={"b": 2}, mode=mode), [0] * 23, 5, sources=sources)
    assert "".join(step.source for step in found) == order
    assert all(set(step.indices) <= set(sources[step.source]) for step in found)
    assert sorted(np.concatenate([step.indices for step in found])) == list(range(23))


SOURCES = {"web": range(600), "clean": range(600, 650), "idle": range(650, 660)}
MIXTURE = d.ChainSampler(weights={"web": 0.75, "clean": 0.25, "idle": 0})


def test_weights_share_out_the_steps_and_the_smaller_source_goes_round():
    epochs = [steps(MIXTURE, [0] * 660, 4, epoch, sources=SOURCES) for epoch in range(2)]
    orders = [[step.source for step in found] for found in epochs]
    assert [Counter(order) for order in orders] == [{"web": 150, "clean": 50}] * 2 and orders[0] != orders[1]
    assert all(5 < orders[0][start : start + 50].count("clean") < 20 for start in range(0, 200, 50))
    for found in epochs:
        assert sorted(index for step in found if step.source == "web" for index in step.indices) == list(range(600))
    rounds = np.concatenate([step.indices for found in epochs for step in found if step.source == "clean"])
    assert (np.sort(rounds.reshape(8, 50)) == range(600, 650)).all() and (rounds[:50] != rounds[50:100]).any()


def test_a_mixture_goes_on_from_the_same_samples_with_another_batch_size():
    def drawn(plan, epoch, indices):
        found = [plan.step(epoch, index) for index in indices]
        return [index for step in found if step.source == "clean" for index in step.indices]

    plan, other = (MIXTURE.make_plan(kit.job([0] * 660, size, sources=SOURCES)) for size in (4, 7))
    other.resume(place := other.convert(plan.place(1, 77)))
    whole = [index for epoch in range(1, 4) for index in drawn(plan, epoch, range(200))]
    joined = drawn(plan, 1, range(77)) + drawn(other, 1, range(sum(place.steps), len(other)))
    joined += drawn(other, 2, range(len(other)))
    assert joined == whole[: len(joined)] and len(joined) > 380


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"weights": {"web": 1}}, "lacks clean, idle"),
        ({"weights": {"wbe": 1}}, "names wbe"),
        ({"weights": [1, 2]}, "must be a Mapping"),
        ({"weights": {"web": -1}}, "must be a number"),
        ({"weights": {"web": 0}}, "draws from no source"),
        ({"weights": {"web": 1}, "mode": "interleave"}, "Give one"),
        ({"weights": {"web": 1e-9, "clean": 1, "idle": 1}}, "past the limit"),
    ],
)
def test_weights_that_cannot_work_are_refused(settings, message):
    with pytest.raises(d.SettingError, match=message):
        steps(d.ChainSampler(**settings), [0] * 660, 4, sources=SOURCES)


@given(st.integers(2, 5), st.integers(1, 4), st.integers(0, 50))
def test_each_node_keeps_to_its_part(nodes, per_node, spare):
    devices, count, seen = nodes * per_node, 100 + spare, [set() for _ in range(nodes)]
    for epoch in range(3):
        found = steps(d.NodeLocalSampler(), [0] * count, 2 * devices, epoch, nodes=nodes, devices=devices)
        assert (
            len({index for step in found for index in step.indices}) == len(found) * 2 * devices > count - 3 * devices
        )
        for step in found:
            for rank in range(devices):
                seen[rank // per_node].update(step.indices[training_slice(step, rank, devices)] % nodes)
    assert seen == [{node} for node in range(nodes)]


def test_epoch_length():
    short = np.concatenate([drawn(d.EpochSampler(steps=3), [0] * 60, 4, epoch) for epoch in range(5)])
    assert sorted(short) == list(range(60))
    assert Counter(drawn(d.EpochSampler(passes=3), [0] * 20, 4)) == dict.fromkeys(range(20), 3)


def test_subsets_are_fixed_stratified_and_nested():
    def subset(epoch=0, seed=0, **options):
        return set(drawn(d.SubsetSampler(**options), LONG_TAIL, 10, epoch, seed=seed).tolist())

    assert subset(count=1000) == subset(epoch=2, seed=5, share=0.1) < subset(count=2000)
    assert Counter(LONG_TAIL[list(subset(count=1000))]) == {0: 900, 1: 90, 2: 10}
    assert Counter(LONG_TAIL[list(subset(per_class=200))]) == {0: 200, 1: 200, 2: 100}


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 2), st.floats(0, 0.99), st.booleans())
def test_another_batch_size_neither_repeats_nor_skips(before, after, epoch, share, drop_last):
    job, sampler = kit.job([0] * 101, before), d.ShuffleSampler(drop_last=drop_last)
    old, new = sampler.make_plan(job), sampler.make_plan(replace(job, batch_size=after))
    done = int(share * len(old))
    place = new.convert(old.place(epoch, done))
    new.resume(place)
    seen = [index for at in range(done) for index in old.step(epoch, at).indices]
    seen += [index for at in range(place.steps[0], len(new)) for index in new.step(epoch, at).indices]
    assert seen == drawn(d.ShuffleSampler(), [0] * 101, 101, epoch)[: len(seen)].tolist()
    assert 101 - len(seen) < (after if drop_last else 1)


class Faulty(d.Sampler):
    def __init__(self, order):
        self.order = order


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Faulty(lambda labels, rng: [0.5]), "list of integers"),
        (lambda: Faulty(lambda labels, rng: [12] * 8), "Stay in 0 to 11"),
        (lambda: Faulty(lambda labels, rng: [0] * rng.integers(4, 99)), "Keep the number fixed"),
        (lambda: d.BalancedSampler(samples_per_class=3), "multiple of 3"),
        (lambda: d.SubsetSampler(count=3, share=0.5), "exactly one"),
        (lambda: d.SubsetSampler(count=3), "larger than the 3 training samples"),
        (lambda: d.WeightedSampler(sample_weights=[1, 2]), "Give 12"),
        (lambda: d.ChainSampler({"nope": None}), "names nope"),
        (lambda: d.RepeatedSampler(d.ChainSampler()), "cannot be wrapped"),
        (lambda: d.MultiScaleSampler(min_sise=3), "Did you mean 'min_size'"),
    ],
)
def test_mistakes_name_their_fix(make, message):
    with pytest.raises(d.DataModulesError, match=message):
        steps(make(), [0, 1] * 6, 4, 1)
