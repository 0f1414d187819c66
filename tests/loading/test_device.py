"""The code that runs on the training device: on the CPU everywhere, and on a GPU where there is one."""

import io
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import cases
import datamodules as d
import kit
import operations
from datamodules.augment import device_rendering
from datamodules.fields.stacking import Stacker
from datamodules.loading import block

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]


def make(data, **options):
    augment = d.Augment(auto_augment="rand-m9-mstd0.5-inc1", erase_prob=0.5, mean=0, std=1 / 255)
    mixup = d.Mixup(cutmix_alpha=1, mode="elem")
    return d.ClassificationDataModule(
        data, batch_size=7, image_size=32, augment=augment, mixup=mixup, num_workers=1, **options
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("channels_last", [False, True])
def test_device_decoding_applies_the_same_draws(images, device, channels_last):
    shutil.copytree(images, "data")
    kit.save("data/train/ant/0.jpg", format="PNG")
    usual, moved = make("data"), make("data", decode="device", device=device, channels_last=channels_last)
    for split in ("train_dataloader", "val_dataloader"):
        for expected, found in zip(getattr(usual, split)(), getattr(moved, split)(), strict=True):
            assert found.inputs.device.type == device and found.targets.cpu().equal(expected.targets)
            assert 0 < (found.inputs.cpu() - expected.inputs).abs().mean() < (1 if device == "cpu" else 3)


@pytest.mark.parametrize(
    "options",
    [
        {"crop": "padded"},
        {"crop": "rescaled", "vflip": 0.5},
        {"crop": "center", "crop_mode": "border"},
        {"crop_mode": "own", "interpolation": "random"},
        {"color_jitter": (0.4, 0.4, 0.4, 0.2), "grayscale_prob": 0.3, "blur_prob": 0.3},
        {"auto_augment": "augmix-m5-w2"},
    ],
    ids=str,
)
def test_device_decoding_serves_every_recipe(images, options):
    shared = {"augment": d.Augment(**options), "normalize": False, "batch_size": 9, "eval_batch_size": 4}
    usual, moved = (
        d.ClassificationDataModule(images, image_size=32, num_workers=0, decode=decode, **shared)
        for decode in ("cpu", "device")
    )
    for split in ("train_dataloader", "val_dataloader"):
        for expected, found in zip(getattr(usual, split)(), getattr(moved, split)(), strict=True):
            assert found.inputs.is_contiguous()
            assert (found.inputs.float() - expected.inputs).abs().mean((1, 2, 3)).max() < 1.5


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("fault", ["no tables", "cut short", "cut short and closed"])
def test_device_decoding_names_a_bad_file(images, tmp_path, device, fault):
    shutil.copytree(images, "data")
    data = (path := tmp_path / "data/val/bee/1.jpg").read_bytes()
    assert len(kit.inputs(make("data", decode="device", device=device).val_dataloader())) == 11
    damaged = {"no tables": data.replace(b"\xff\xdb", b"\xff\xfe"), "cut short": data[:-150]}
    path.write_bytes(damaged.get(fault, data[:-150] + data[-2:]))
    with pytest.warns(d.DataWarning, match="bee/1.jpg"):
        assert len(kit.inputs(make("data", decode="device", device=device).val_dataloader())) == 10


def test_the_devices_own_errors_pass_through_and_a_refused_file_is_made_on_the_cpu(images, monkeypatch):
    def failing(error, more_than):
        def decode(files, device):
            if len(files) > more_than:
                raise error

        monkeypatch.setattr(device_rendering, "jpeg_decoder", lambda: decode)
        return kit.inputs(make(images, decode="device").val_dataloader())

    for error, more_than in ((torch.OutOfMemoryError("no room"), 1), (RuntimeError("no driver"), 0)):
        with pytest.raises(RuntimeError, match=str(error)):
            failing(error, more_than)
    with pytest.warns(d.DataWarning, match="refused a JPEG .odd sampling"):
        assert failing(RuntimeError("odd sampling"), 1).equal(kit.inputs(make(images).val_dataloader()))


@pytest.mark.parametrize("mode", ["pixel", "rand", "const"])
@pytest.mark.parametrize(
    "options", [{}, {"views": 2, "channels_last": True}, {"normalize": False}, {"num_frames": 3}], ids=str
)
def test_the_device_finishes_as_a_worker_does(media, monkeypatch, mode, options):
    task, data = (
        (d.VideoDataModule, media / "videos")
        if "num_frames" in options
        else (d.ClassificationDataModule, media / "images")
    )
    shared = {"batch_size": 7, "image_size": (20, 28), "num_workers": 1, "mixup": d.Mixup(cutmix_alpha=1, mode="elem")}
    found = []
    for on_device in (False, True):
        monkeypatch.setattr(Stacker, "_defers", on_device)
        augment = d.Augment(erase_prob=0.8, erase_mode=mode, erase_count=3)
        dm = task(data, augment=augment, **shared, **options)
        found.append(next(iter(dm.train_dataloader())).inputs)
    torch.testing.assert_close(*found, atol=1 if "normalize" in options else 1e-5, rtol=0, check_stride=True)


def full_recipe(size, **options):
    kit.save("data/a/0.jpg")
    Path("list.csv").write_text("path,label\n" + "".join(f"data/a/0.jpg,c{row % 9}\n" for row in range(size)))
    augment = d.Augment(auto_augment="rand-m9-mstd0.5-inc1", erase_prob=0.25)
    mixup = d.Mixup(mixup_alpha=0.8, cutmix_alpha=1)
    return d.ClassificationDataModule(
        "list.csv", target="class", batch_size=size, image_size=32, augment=augment, mixup=mixup, **options
    )


@pytest.mark.parametrize("size", [32, 256])
def test_the_full_recipe_takes_few_device_operations_at_any_batch_size(size):
    dm = full_recipe(size)
    assert operations.count(dm, 3) == {"operations": 17, "uploads": 2, "blocking": 0}
    parcel = dm.planner.make_pipeline("train", training=True)(next(dm.planner.make_course().feed().works(0, 0)))
    assert len(pickle.dumps(parcel.block)) < 1000 + 200 * size


def test_device_decoding_takes_under_four_operations_an_image_and_none_blocks():
    counts = operations.count(full_recipe(256, decode="device"), 2)
    assert 2 * 256 < counts["operations"] <= 3.2 * 256 and (counts["uploads"], counts["blocking"]) == (1, 0)


def test_a_block_gives_its_arrays_back():
    arrays = {"a": np.arange(6).reshape(2, 3).T, "b": (np.array([True]), [np.float32(2)[...], np.zeros((0, 2))])}
    notes, packed = block.pack(arrays)
    uploaded = torch.from_numpy(packed)
    found = block.apart_from(block.unpack(notes, uploaded), uploaded)
    torch.testing.assert_close(found, block.as_tensors(arrays), atol=0, rtol=0)
    torch.save(found, io.BytesIO())


@needs_gpu
@pytest.mark.parametrize("task", cases.TASKS)
def test_a_gpu_finishes_the_same_batches(media, task):
    on_cpu, on_gpu = (
        cases.build(f"{task}-multi_scale", media, device=device, num_workers=2) for device in ("cpu", "cuda")
    )
    for expected, found in zip(on_cpu.train_dataloader(), on_gpu.train_dataloader(), strict=True):
        assert found.inputs.is_cuda and (found.targets[0]["boxes"] if task == "detection" else found.targets).is_cuda
        torch.testing.assert_close(found.inputs.cpu(), expected.inputs, atol=1e-4, rtol=0)


@needs_gpu
def test_a_gpu_trainer_resumes(media):
    whole, resumed, case = cases.Recorder(), cases.Recorder(), "classification-default"
    options = {"accelerator": "gpu", "devices": 1, "max_epochs": 2}
    cases.trainer(callbacks=cases.SaveEverywhere(), **options).fit(whole, cases.build(case, media, num_workers=2))
    cases.trainer(**options).fit(resumed, cases.build(case, media, num_workers=2), ckpt_path="step-2.ckpt")
    assert resumed.trained == whole.trained[2:]
