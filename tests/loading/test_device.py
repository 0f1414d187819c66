"""The code that runs on the training device: on the CPU everywhere, and on a GPU where there is one."""

import shutil

import pytest
import torch

import cases
import datamodules as d
import kit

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


@pytest.mark.parametrize("device", DEVICES)
def test_device_decoding_names_a_bad_file(images, tmp_path, device):
    shutil.copytree(images, "data")
    path = tmp_path / "data/val/bee/1.jpg"
    path.write_bytes(path.read_bytes().replace(b"\xff\xdb", b"\xff\xfe"))  # no quantisation tables
    with pytest.warns(d.DataWarning, match="bee/1.jpg"):
        assert len(kit.inputs(make("data", decode="device", device=device).val_dataloader())) == 10


@needs_gpu
@pytest.mark.parametrize("task", cases.TASKS)
def test_a_gpu_finishes_the_same_batches(media, task):
    on_cpu, on_gpu = (
        cases.build(f"{task}-multi_scale", media, device=device, num_workers=2) for device in ("cpu", "cuda")
    )
    for expected, found in zip(on_cpu.train_dataloader(), on_gpu.train_dataloader(), strict=True):
        assert found.inputs.is_cuda and found.targets.is_cuda
        torch.testing.assert_close(found.inputs.cpu(), expected.inputs, atol=1e-4, rtol=0)


@needs_gpu
def test_a_gpu_trainer_resumes(media):
    whole, resumed, case = cases.Recorder(), cases.Recorder(), "classification-default"
    options = {"accelerator": "gpu", "devices": 1, "max_epochs": 2}
    cases.trainer(callbacks=cases.SaveEverywhere(), **options).fit(whole, cases.build(case, media, num_workers=2))
    cases.trainer(**options).fit(resumed, cases.build(case, media, num_workers=2), ckpt_path="step-2.ckpt")
    assert resumed.trained == whole.trained[2:]
