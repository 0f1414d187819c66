from collections import namedtuple

import datasets
import numpy as np
import pytest
import timm.data
import torch
import torchvision
from PIL import Image

import cases
import datamodules as d
import kit


def make(data, **options):
    return d.ClassificationDataModule(data, **{"batch_size": 4, "image_size": 16, "num_workers": 0} | options)


def hub(folder, decode=True):
    paths = sorted(folder.glob("*/*"))
    features = datasets.Features(image=datasets.Image(decode=decode), label=datasets.ClassLabel(names=kit.CLASSES))
    return datasets.Dataset.from_dict(
        {"image": list(map(str, paths)), "label": [path.parent.name for path in paths]}, features
    )


KINDS = {
    "torchvision": torchvision.datasets.ImageFolder,
    "subset": lambda folder: torch.utils.data.Subset(torchvision.datasets.ImageFolder(folder), range(29)),
    "timm": lambda folder: timm.data.create_dataset("", str(folder)),
    "hub": hub,
    "hub_undecoded": lambda folder: hub(folder, decode=False),
    "hub_splits": lambda folder: datasets.DatasetDict(train=hub(folder)),
    "pairs": lambda folder: [(Image.open(path), path.parent.name) for path in sorted(folder.glob("*/*"))],
    "arrays": lambda folder: tuple(
        map(list, zip(*((np.array(Image.open(p)), p.parent.name) for p in sorted(folder.glob("*/*")))))
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_dataset_gives_the_folders_batches(images, kind):
    dm = make(KINDS[kind](images / "train"), num_workers=1)
    assert dm.classes == kit.CLASSES
    assert kit.epoch(dm.train_dataloader()) == kit.epoch(make(images).train_dataloader())


def test_finished_tensors_pass_through():
    x, y = torch.randn(8, 3, 5, 5), torch.arange(8) % 3
    for data in ((x, y), (x.numpy(), y.numpy()), torch.utils.data.TensorDataset(x, y)):
        batch = next(iter(make(data).train_dataloader()))
        assert torch.equal(batch.inputs, x[batch.indices]) and torch.equal(batch.labels, y[batch.indices])
    with pytest.raises(d.DataModulesError, match="Remove the dataset's own transform"):
        next(iter(make((x, y), augment=d.Augment()).train_dataloader()))


def test_a_dataset_downloads_once():
    class Remote(list):
        def download(self):
            self.extend((kit.picture(number), number % 2) for number in range(8))

    model = cases.Recorder()
    cases.trainer(max_epochs=1).fit(model, make(Remote()))
    assert len(model.trained) == 2


def test_the_registry(images):
    @d.register_dataset("small_animals")
    def small_animals():
        return {"train": images / "val", "test": images / "train"}

    assert (
        len(make("small_animals").paths("test"))
        == len(d.from_config(["datamodule.data=small_animals"]).paths("test"))
        == 29
    )
    with pytest.raises(d.DataModulesError, match="Did you mean 'small_animals'"):
        make("smal_animals").paths("train")
    with pytest.raises(d.DataModulesError, match="is taken"):
        d.register_dataset("small_animals")(lambda: None)


class Shuffled(torch.utils.data.IterableDataset):
    def __iter__(self):
        return ((kit.picture(number), int(number)) for number in np.random.permutation(23))


class Counted(Shuffled):
    def __len__(self):
        return 23


@pytest.mark.filterwarnings("ignore:A device had no sample")
@pytest.mark.parametrize("stream", [Shuffled(), Counted()], ids=["unknown", "known"])
@pytest.mark.parametrize("drop_last", [True, False])
def test_streams_shard_without_duplicates(stream, drop_last):
    options = {"sampler": d.ShuffleSampler(drop_last=drop_last), "batch_size": 2}
    loaders = [kit.as_rank(make(stream, num_workers=rank, **options), rank, 3).train_dataloader() for rank in range(3)]
    parts = [list(loader) for loader in loaders]
    labels = [label for part in parts for batch in part for label in batch.labels[batch.valid].tolist()]
    assert len(labels) == len(set(labels)) == (18 if drop_last else 23)
    assert {len(part) for part in parts} == {4 - drop_last}
    assert not isinstance(stream, Counted) or len(loaders[0]) == 4 - drop_last


def test_a_hub_stream(images):
    dm = make({"val": hub(images / "val").to_iterable_dataset()})
    assert dm.classes == kit.CLASSES and kit.epoch(dm.val_dataloader()) == kit.epoch(make(images).val_dataloader())


def test_a_spent_iterator_is_an_error():
    loader = make(iter(Shuffled())).train_dataloader()
    list(loader)
    with pytest.raises(d.DataModulesError, match="iterated again"):
        list(loader)


Point = namedtuple("Point", "x y")


@pytest.mark.parametrize("numpy", [False, True])
def test_the_loader_alone_collates_anything(numpy):
    items = [
        {"text": f"t{n}", "ragged": np.arange(n), "nested": [Point(n, np.ones(2)), {"flag": True}]} for n in range(5)
    ]
    first, _, last = d.Loader(items, batch_size=2, numpy=numpy, num_workers=1)
    kind = np.ndarray if numpy else torch.Tensor
    assert first["text"] == ["t0", "t1"] and [part.tolist() for part in first["ragged"]] == [[], [0]]
    assert isinstance(first["nested"][0].y, kind) and first["nested"][0].y.shape == (2, 2)
    assert last["nested"][0].x.tolist() == [4] and last["nested"][1]["flag"].tolist() == [True]


def test_the_loader_alone_rebatches_and_resumes():
    loader = d.Loader(range(10), batch_size=4, shuffle=True, drop_last=True)
    assert len(loader) == len(list(loader)) == 2
    loader.batch_size = 3
    batches = iter(loader)
    next(batches)
    resumed = d.Loader(range(10), batch_size=3, shuffle=True, drop_last=True)
    resumed.load_state_dict(loader.state_dict())
    assert len(loader) == 3 and torch.stack(list(resumed)).equal(torch.stack(list(batches)))


@pytest.mark.parametrize("labels", [[0, 1, 2, 3], ["a", "b", "c", "d"], [0.5, 1.5, 2.5, 3.5], np.eye(4).tolist()])
@pytest.mark.parametrize("kind", ["items", "arrays"])
def test_a_dataset_that_is_reordered_never_gives_its_old_labels(kind, labels):
    pictures, labels = np.stack([kit.picture(seed) for seed in range(4)]), np.array(labels)
    data = (pictures, labels) if kind == "arrays" else torch.utils.data.StackDataset(pictures, labels)
    loader = d.ClassificationDataModule({"val": data}, image_size=8, num_workers=0, on_error="raise").val_dataloader()
    assert len(kit.inputs(loader)) == 4
    pictures[:], labels[:] = pictures[::-1], labels[::-1]
    with pytest.raises(d.DataModulesError, match=r"/0: its label is now .* but was|Arrays has changed since"):
        list(loader)


@pytest.mark.parametrize("length", [3, 5])
def test_a_dataset_that_changes_its_length_is_noticed(length):
    data = torch.utils.data.Subset([(kit.picture(0), "ant")], [0] * 4)
    loader = d.ClassificationDataModule({"val": data}, image_size=8, num_workers=0).val_dataloader()
    data.indices = [0] * length
    with pytest.raises(d.DataModulesError, match=f"Subset has changed .*it had 4 items, and has {length}"):
        list(loader)
