"""Each shortcut against the long way, bit for bit."""

import shutil
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset
from torchvision import datasets, transforms
from torchvision.transforms import v2

import cases
import datamodules as d
import kit
from datamodules import compiled
from datamodules.augment import kernels, resizing

needs_native = pytest.mark.skipif(compiled.native is None, reason="the C loops are not built")
NOISE = np.random.default_rng(0).integers(0, 256, (400, 400, 4), np.uint8)
sides = st.integers(1, 9) | st.integers(1, 400)


@pytest.mark.skipif(not shutil.which("cc") or "AVX" not in torch.backends.cpu.get_cpu_capability(), reason="needs both")
def test_the_c_loops_are_built_where_there_are_a_compiler_and_avx2():
    assert compiled.native is not None


@needs_native
@settings(max_examples=400)
@given(sides, sides, sides, sides, st.sampled_from([3, 4]), st.sampled_from(["bicubic", "bilinear"]), st.data())
def test_the_c_resize_is_pytorchs(height, width, rows, columns, depth, interpolation, data):
    frame = NOISE[..., :depth].copy()[-height:, -width:]
    top, left = data.draw(st.integers(0, rows - 1)), data.draw(st.integers(0, columns - 1))
    shape = data.draw(st.integers(1, rows - top)), data.draw(st.integers(1, columns - left))
    arguments = frame, (rows, columns), interpolation, (top, left), data.draw(st.booleans())
    guarded, expected = np.zeros((shape[0] + 2, shape[1] + 20, 3), np.uint8), np.empty((*shape, 3), np.uint8)
    resizing.resize_into(guarded[1:-1, 10:-10], *arguments)
    with mock.patch.object(compiled, "native", None):
        resizing.resize_into(expected, *arguments)
    assert np.array_equal(guarded, np.pad(expected, ((1, 1), (10, 10), (0, 0))))


@needs_native
@given(sides, sides, st.floats(-3, 3), st.floats(-500, 500))
def test_the_c_shear_tables_hue_and_smoothing_are_numpys_and_opencvs(height, width, slope, offset):
    clip = NOISE[None, :height, :width, :3].copy()
    shears = (1, slope, offset, 0, 1, 0), (1, 0, 0, slope, 1, offset)
    tables = ("lookup", NOISE[height - 1, :256, 0]), ("lookup", NOISE[height - 1, :256, :3])
    colours = *tables, ("hue", slope / 6), ("sharpness", 0.0)
    for op in [*colours, *(("affine", each, "bicubic", (1, 2, 3)) for each in shears)]:
        found = kernels.apply(clip, [op])
        with mock.patch.object(compiled, "native", None):
            assert np.array_equal(found, kernels.apply(clip, [op]))


@needs_native
@pytest.mark.parametrize("task", cases.TASKS)
@pytest.mark.parametrize("channels_last", [False, True])
def test_batches_are_the_same_without_the_c_loops(media, task, channels_last, monkeypatch):
    def batches():
        dm = cases.build(f"{task}-default", media, channels_last=channels_last, image_size=(211, 233))
        return kit.epoch(dm.train_dataloader()), kit.epoch(dm.val_dataloader())

    expected = batches()
    monkeypatch.setattr(compiled, "native", None)
    assert batches() == expected


@pytest.mark.filterwarnings("ignore:Cannot read")
@pytest.mark.parametrize("options", [{}, {"pad_label": -1}, {"augment": d.Augment(color_jitter=0.4)}], ids=str)
def test_rendering_into_a_workers_batch_memory(images, options):
    shutil.copytree(images, "data")
    for path in ("data/train/ant/1.jpg", "data/val/ant/1.jpg"):
        open(path, "w").close()
    shared = {"batch_size": 4, "image_size": 20, "normalize": False, "channels_last": True} | options
    here, there = (d.ClassificationDataModule("data", num_workers=count, **shared) for count in (0, 1))
    assert kit.epoch(here.train_dataloader()) == kit.epoch(there.train_dataloader())
    assert kit.inputs(here.val_dataloader()).equal(kit.inputs(there.val_dataloader()))


IMAGES = np.stack([kit.picture(seed, 16, 16) for seed in range(23)])
LABELS = np.arange(23) % 4


def in_memory(kind, data):
    """One of torchvision's datasets, without its download."""
    dataset = object.__new__(kind)
    vars(dataset).update(data=data, targets=LABELS, labels=LABELS, transform=None, target_transform=None, classes=None)
    return dataset


def compare(data, items, *, gathered=True, **options):
    found = []
    for source in (data, items):
        settings = {"batch_size": 5, "image_size": 16, "num_workers": 0} | options
        dm = d.ClassificationDataModule({"train": source, "val": source}, **settings)
        with mock.patch("datamodules.loading.reading.Reader.open", None) if gathered else mock.patch("os.altsep"):
            found.append([vars(batch) for batch in (*dm.train_dataloader(), *dm.val_dataloader())])
        gathered = False
    for ours, expected in zip(*found, strict=True):
        tensors = [{name: x for name, x in each.items() if isinstance(x, torch.Tensor)} for each in (ours, expected)]
        torch.testing.assert_close(*tensors, atol=0, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"augment": d.Augment(crop="padded")},
        {"augment": d.Augment(crop="padded", vflip=0.5, erase_prob=0.5), "num_workers": 1, "channels_last": True},
        {"augment": d.Augment(crop="padded", auto_augment="rand-m9"), "mixup": d.Mixup(cutmix_alpha=1, mode="elem")},
        {"augment": d.Augment(crop="padded"), "image_size": (12, 24), "normalize": False},
        {"augment": d.Augment(crop="center", crop_pct=1, crop_mode="border"), "image_size": (16, 20)},
        {"augment": d.Augment(crop="rescaled", rescale=(1, 1)), "val_split": 0},
        {"transform": transforms.Compose([transforms.RandomCrop(16, 2), transforms.ToTensor()]), "mixup": d.Mixup()},
        {"transform": v2.RandomHorizontalFlip()},
    ],
    ids=str,
)
def test_arrays_give_the_batches_of_their_items(options):
    compare((IMAGES, LABELS), list(zip(IMAGES, LABELS)), **options)


@pytest.mark.parametrize(
    "dataset",
    [
        in_memory(datasets.CIFAR100, IMAGES),
        in_memory(datasets.FashionMNIST, torch.from_numpy(IMAGES[..., 0].copy())),
        in_memory(datasets.SVHN, IMAGES.transpose(0, 3, 1, 2)),
        TensorDataset(torch.from_numpy(IMAGES).permute(0, 3, 1, 2), torch.from_numpy(LABELS)),
        Subset(Subset(in_memory(datasets.CIFAR10, IMAGES), range(22, 2, -1)), [7, 1, 0, 5, 12, 3, 19, 8, 9, 2]),
    ],
    ids=lambda dataset: type(dataset).__name__,
)
def test_datasets_that_hold_an_array_are_gathered(dataset):
    compare(dataset, [dataset[row] for row in range(len(dataset))], augment=d.Augment(crop="padded"))


def test_a_subclass_that_changes_its_items_is_read_item_by_item():
    class Darker(datasets.CIFAR10):
        def __getitem__(self, index):
            return self.data[index] // 2, self.targets[index]

    compare(in_memory(Darker, IMAGES), list(zip(IMAGES // 2, LABELS)), gathered=False)


def test_seeding_only_pytorch_gives_a_transform_the_same_draws():
    steps = [v2.RandomResizedCrop(16), v2.ColorJitter(0.4), v2.RandAugment(), transforms.RandomRotation(20)]
    for transform in (v2.Compose(steps), transforms.RandomOrder(steps), v2.Compose([transforms.RandomChoice(steps)])):
        ours, expected = (
            d.ClassificationDataModule((IMAGES, LABELS), batch_size=8, num_workers=0, transform=each).train_dataloader()
            for each in (transform, lambda image, inner=transform: inner(image))
        )
        assert kit.epoch(ours) == kit.epoch(expected)


def test_workers_are_skipped_only_by_default_and_only_for_copies():
    def workers(training=False, **options):
        dm = d.ClassificationDataModule({"train": (IMAGES, LABELS)}, augment=d.Augment(crop="padded"), **options)
        return dm.planner.make_pipeline("train", training=training).pool.workers

    assert workers(image_size=16) == 0 and workers(image_size=16, num_workers=3) == 3
    assert workers(image_size=64) > 0 and workers(True, image_size=16) > 0


def test_a_state_of_the_first_version_goes_on_with_todays_noise(images):
    augment = d.Augment(erase_prob=1, erase_count=2)
    dm = d.ClassificationDataModule(images, batch_size=24, image_size=64, num_workers=0, augment=augment)
    state, erased = dm.state_dict(), next(iter(dm.train_dataloader())).inputs
    dm.load_state_dict(state | {"version": 1})
    assert dm.state_dict()["version"] == state["version"] and next(iter(dm.train_dataloader())).inputs.equal(erased)
    dm.augment = None
    dm.load_state_dict(state)
    noise = erased[erased != next(iter(dm.train_dataloader())).inputs]
    assert noise.mean().abs() < 0.03 and noise.std() == pytest.approx(1, abs=0.03)
