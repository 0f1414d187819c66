"""Code that was written for a DataLoader."""

import itertools
import random

import numpy as np
import pytest
import torch
from torch.optim.swa_utils import update_bn
from torch.utils import data

import cases
import datamodules as d
import kit


def make(source, **options):
    return d.ClassificationDataModule(source, **{"batch_size": 4, "image_size": 16, "num_workers": 0} | options)


def lists(loader):
    return [batch.tolist() for batch in loader]


class Stream:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return ((kit.picture(number, 8, 8), number % 2) for number in itertools.islice(itertools.count(), self.count))


def test_the_attributes_of_a_dataloader(images):
    dm = make({"train": images / "train", "val": {"a": images / "val", "b": images / "train"}}, prefetch=3)
    for loader, count, drops in ((dm.train_dataloader(), 29, True), (dm.val_dataloader()["a"], 11, False)):
        peer = data.DataLoader(range(count), 4, drop_last=drops)
        for name in ("batch_size", "drop_last", "num_workers", "pin_memory"):
            assert getattr(loader, name) == getattr(peer, name)
        assert (len(loader.dataset), loader.batch_sampler.batch_size, loader.prefetch_factor) == (count, 4, 3)
        for _ in range(2):
            planned = list(loader.batch_sampler)
            assert planned == [batch.indices.tolist() for batch in loader]
            assert len(loader.sampler) == sum(map(len, planned)) and len(loader.batch_sampler) == len(peer)
    assert kit.as_rank(make(images, batch_size=None, global_batch_size=12), 1, 4).train_dataloader().batch_size == 3
    assert make(stream := Stream(8)).train_dataloader().dataset is stream


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(
    "first", [lambda x: x, lambda x: (x - 1) / 2, lambda x: x[:, :3].view(x.size(0), *x.shape[1:])]
)
def test_update_bn(images, first, device):
    class Net(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(first(x))

    ours, theirs = (Net(torch.nn.BatchNorm2d(3)) for _ in range(2))
    update_bn(make(images).train_dataloader(), ours, device)
    update_bn([tuple(batch) for batch in make(images).train_dataloader()], theirs, device)
    assert ours[0].running_mean.any() and torch.equal(ours[0].running_mean, theirs[0].running_mean)


def test_a_compiled_step_takes_a_batch(images):
    batch = next(iter(make(images).train_dataloader()))
    step = torch.compile(lambda batch: batch.inputs.mean() + batch.targets.sum(), backend="eager", fullgraph=True)
    assert step(batch) == batch.inputs.mean() + batch.targets.sum()


def test_what_collate_makes_goes_to_the_device(images):
    dm = make(images, device="meta", collate=lambda items: {"x": [torch.stack([x for x, _ in items])], "name": "a"})
    batch = next(iter(dm.train_dataloader()))
    assert batch["x"][0].device.type == "meta" and batch["name"] == "a"


@pytest.mark.parametrize(("device", "waits"), [("mps", True), ("cuda", False)])
def test_copies_to_mps_are_waited_for(images, device, waits):
    class Uploads(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is not torch.Tensor.to:
                return function(*args, **kwargs or {})
            seen.add(not kwargs["non_blocking"])
            return args[0]

    batch, seen = next(iter(make(images).train_dataloader())), set()
    with Uploads():
        batch.to(device, non_blocking=True)
    assert seen == {waits}


class Changing(data.Dataset):
    """Item i shows the epoch and its label. Each epoch shuffles the items."""

    def __init__(self):
        self.epoch, self.order = 99, list(range(8))

    def set_epoch(self, epoch):
        self.epoch, self.order = epoch, random.sample(range(8), 8)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        label = self.order[index] % 2
        return np.full((16, 16, 3), (self.epoch, label, self.order[index]), np.uint8), ("cat", "ant")[label]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [lambda x: x, lambda x: data.ConcatDataset([data.Subset(x, range(8))])])
def test_set_epoch_reaches_every_worker(workers, wrap):
    dataset = wrap(Changing())
    dm = make({"train": dataset, "val": dataset}, batch_size=2, num_workers=workers, normalize=False)
    train, val, alone = dm.train_dataloader(), dm.val_dataloader(), d.Loader(dataset, num_workers=workers)
    for epoch in range(3):
        seen = []
        for batch, other in zip(train, val, strict=True):
            shown = batch.inputs[:, :, 0, 0]
            assert set(shown[:, 0].tolist()) == {epoch} and not other.inputs[:, 0].any()
            assert [dm.classes[label] for label in batch.labels] == [("cat", "ant")[label] for label in shown[:, 1]]
            seen += shown[:, 2].tolist()
        assert sorted(seen) == list(range(8))
        assert {int(x[0, 0, 0, 0]) for x, _ in alone} == {epoch}


def test_an_epoch_that_is_set_by_hand_is_kept():
    sampler, dataset = data.DistributedSampler(range(8), 1, 0), Changing()
    loader, peer = (kind(range(8), batch_size=4, sampler=sampler) for kind in (d.Loader, data.DataLoader))
    images = make(dataset, normalize=False).train_dataloader()
    for epoch in (5, 6, 9):
        sampler.set_epoch(epoch)
        dataset.set_epoch(epoch)
        assert lists(peer) == lists(loader)
        assert {int(batch.inputs[0, 0, 0, 0]) for batch in images} == {epoch}


class Countdown:
    """A sampler, stream or dataset that keeps its epoch where nobody would look for it."""

    def __init__(self):
        self.set_epoch(0)

    def set_epoch(self, number):
        self.items = lambda: [number + 1, number]

    def __len__(self):
        return 2

    def __iter__(self):
        return iter(self.items())


class Indexed(Countdown, data.Dataset):
    def __getitem__(self, index):
        return self.items()[index]


def with_own_function():
    sampler = Countdown()
    sampler.set_epoch = lambda number: vars(sampler).update(items=lambda: [number + 1, number])
    return sampler


@pytest.mark.parametrize(
    ("kind", "role"),
    [(Countdown, "sampler"), (with_own_function, "sampler"), (Countdown, "stream"), (Indexed, "dataset")],
)
def test_an_own_set_epoch_is_obeyed_whatever_it_stores(kind, role):
    def build():
        own = kind()
        return own, d.Loader(range(30), batch_size=2, sampler=own) if role == "sampler" else d.Loader(own, batch_size=2)

    own, loader = build()
    for given, expected in [(None, 0), (7, 7), (7, 7), (None, 8), (0, 0), (np.int64(3), 3)]:
        if given is not None:
            own.set_epoch(given)
        assert lists(loader) == [[expected + 1, expected]]

    class Model(cases.Recorder):
        def on_train_epoch_start(self):
            own.set_epoch(10 + 2 * self.current_epoch)

        def training_step(self, batch, index):
            self.trained.append(int(batch[1]))
            return self.weight.sum()

    (own, loader), model = build(), Model()
    cases.trainer(max_epochs=3).fit(model, loader)
    assert model.trained == [10, 12, 14]


def test_a_new_loader_keeps_the_epoch_of_a_distributed_sampler():
    sampler = data.DistributedSampler(range(8), 1, 0)
    for epoch in (4, 5, 0):
        sampler.set_epoch(epoch)
        assert lists(d.Loader(range(8), sampler=sampler)) == lists(data.DataLoader(range(8), sampler=sampler))


@pytest.mark.parametrize("source", ["dataset", "sampler", "stream"])
@pytest.mark.parametrize(("count", "size", "repeats"), [(7, 2, 0), (14, 4, 0), (8, 2, 0), (4, 1, 2), (2, 4, 1)])
def test_ranks_in_a_plain_loop_take_equally_many_steps(source, count, size, repeats):
    def build(rank):
        order = {"sampler": range(count)} if source == "sampler" else {"shuffle": source == "dataset"}
        loader = d.Loader(
            dict.fromkeys(range(count)).keys() if source == "stream" else range(count), batch_size=size, **order
        )
        kit.as_rank(loader._items, rank, 3)
        return loader

    parts = [lists(build(rank)) for rank in range(3)]
    seen = [item for part in parts for batch in part for item in batch]
    assert set(map(len, parts)) == {len(build(0))} and all(all(part) for part in parts)
    assert set(seen) == set(range(count)) and len(seen) == count + repeats
    for rank, part in enumerate(parts):
        stopped, resumed = build(rank), build(rank)
        list(itertools.islice(stopped, len(part) - 1))
        resumed.load_state_dict(stopped.state_dict())
        assert lists(resumed) == part[-1:]


def test_a_sampler_may_shuffle_in_place_and_misjudge_its_length():
    class Rough(list):
        def __iter__(self):
            random.shuffle(order)
            return iter(order)

    order = list(range(40))
    loader = d.Loader(range(40), batch_size=4, sampler=Rough(range(30)))
    assert sorted(index for batch in loader if len(loader.sampler) == 30 for index in batch.tolist()) == [*range(40)]


def test_a_length_that_changes_with_the_epoch_is_refused():
    class Growing(list):
        def set_epoch(self, epoch):
            self.append(epoch)

    with pytest.raises(d.DataError, match="from 2 to 3"):
        list(d.Loader(Growing([0, 1])))


def test_settings_of_a_loader_can_be_assigned():
    loader = d.Loader(range(5), batch_size=2, pin_memory=True, collate_fn=torch.tensor, prefetch_factor=4)
    assert len(loader) == 3
    loader.drop_last, loader.num_workers = True, 1
    assert (len(loader), lists(loader)) == (2, [[0, 1], [2, 3]])
    loader.shuffle = True
    assert lists(loader) != [[0, 1], [2, 3]]


@pytest.mark.parametrize(
    "options",
    [
        {"sampler": [4, 4, 0, 2, 1], "batch_size": 2},
        {"sampler": [4, 4, 0, 2, 1], "batch_size": 2, "drop_last": True},
        {"batch_sampler": [[3], [0, 1, 2], [5, 5]]},
        {"sampler": data.DistributedSampler(range(10), 2, 1), "batch_size": 2},
        {"batch_sampler": data.BatchSampler(data.DistributedSampler(range(10), 2, 1), 2, True)},
    ],
)
def test_samplers_give_what_they_give_a_dataloader(options):
    loader, peer = d.Loader(range(10, 20), num_workers=1, **options), data.DataLoader(range(10, 20), **options)
    for _ in range(2):
        planned = list(loader.batch_sampler)
        assert lists(loader) == lists(peer) == [[10 + key for key in keys] for keys in planned]
        assert len(loader) == len(peer)


@pytest.mark.parametrize("own", [False, True])
def test_a_random_sampler_differs_by_epoch_and_resumes(own):
    def build():
        generator = torch.Generator().manual_seed(1) if own else None
        sampler = data.WeightedRandomSampler(torch.ones(50), 12, generator=generator)
        return d.Loader(range(50), batch_sampler=data.BatchSampler(sampler, 3, False))

    whole, stopped, resumed = build(), build(), build()
    first, second = lists(whole), lists(whole)
    assert first != second and lists(stopped) + lists(itertools.islice(stopped, 1)) == first + second[:1]
    resumed.load_state_dict(stopped.state_dict())
    assert lists(resumed) == second[1:]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sampler": [0], "shuffle": True}, "`shuffle` and `sampler`"),
        ({"batch_sampler": [[0]], "batch_size": 2}, "batch_size=2"),
        ({"batch_sampler": [0, 1]}, "pass it as `sampler`"),
        ({"sampler": iter([0])}, "reads anew"),
        ({"sampler": d.WeightedSampler()}, "PyTorch sampler"),
    ],
)
def test_samplers_that_cannot_work(options, message):
    with pytest.raises(d.DataModulesError, match=message):
        list(d.Loader(range(4), **options))


def test_an_iterable_is_counted_on_request():
    loader = d.Loader(Stream(7), batch_size=2)
    with pytest.raises(TypeError):
        len(loader)
    assert loader.count() == len(loader) == len(list(loader)) == 4
    with pytest.raises(d.SettingError, match="use up"):
        d.Loader(iter(range(3))).count()


def test_a_stream_is_limited_to_some_training_samples():
    endless = {"train": Stream(None), "val": Stream(13)}
    model, sampler = cases.Recorder(), d.SubsetSampler(d.ShuffleSampler(drop_last=False), count=10)
    cases.trainer(max_epochs=2).fit(model, dm := make(endless, sampler=sampler))
    assert [index for step in model.trained for index, _ in step] == [*range(10)] * 2 and len(
        dm.train_dataloader()
    ) == 3
    assert sum(map(len, model.evaluated)) == 26
    with pytest.raises(d.SettingError, match="count=10 is more than the stream's 6"):
        list(make(Stream(6), sampler=sampler).train_dataloader())


@pytest.mark.parametrize("name", [name for name in cases.SAMPLERS if name != "variable_sequence"])
def test_an_absurd_batch_size_is_refused(media, name):
    dm = cases.build(f"classification-{name}", media, global_batch_size=10**9, eval_batch_size=10**9, pad_label=-100)
    for make_loader in (dm.train_dataloader, dm.val_dataloader):
        with pytest.raises(d.SettingError, match="batch_size=1000000000 is past the limit"):
            next(iter(make_loader()))
