"""How busy ResNet-50 keeps the card: its speed on our batches, as a share of its speed on one that is already there."""

import argparse
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image

import datamodules as d
import harness

SETTINGS = {}, {"decode": "device"}, {"cache": "compact"}, {"cache": "raw"}
FILES_PER_ROW = 8
"""So a cache is full after this many steps."""


def photos(folder, count=32):
    """Of ImageNet's usual size, with enough grain for about its 110 kB."""
    rng = np.random.default_rng(0)
    for number in range(count):
        smooth = Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize((500, 375), Image.BICUBIC)
        grainy = np.asarray(smooth) + rng.normal(0, 14, (375, 500, 1))
        Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(folder / f"{number}.jpg", quality=92)
    return list(folder.glob("*.jpg"))


def training_step(device):
    model = timm.create_model("resnet50", num_classes=10).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9)
    half = torch.bfloat16 if device == "cuda" and torch.cuda.get_device_capability()[0] >= 8 else torch.float16

    def step(batch):
        with torch.autocast("cuda", half, enabled=device == "cuda"):
            loss = torch.nn.functional.cross_entropy(model(batch.inputs), batch.targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def images_per_second(step, batches, device, seconds):
    synchronize, images = getattr(torch, device).synchronize, 0
    for batch in itertools.islice(batches, 3 * FILES_PER_ROW):
        step(batch)
    synchronize()
    began = time.perf_counter()
    while time.perf_counter() - began < seconds:
        step(batch := next(batches))
        images += len(batch.inputs)
    synchronize()
    return images / (time.perf_counter() - began)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"])
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--seconds", type=float, default=20, help="for each measurement")
    arguments = parser.parse_args()
    device, seconds = arguments.device, arguments.seconds
    torch.backends.cudnn.benchmark = True
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'No GPU'}, with {harness.machine()}")
    step, alone = training_step(device), None
    with tempfile.TemporaryDirectory() as scratch:
        folder = harness.linked(photos(Path(scratch)), FILES_PER_ROW * arguments.batch, Path(scratch, "data"))
        for settings in SETTINGS:
            loader = d.ClassificationDataModule(
                {"train": folder},
                batch_size=arguments.batch,
                image_size=arguments.size,
                augment=d.Augment(auto_augment="rand-m9-mstd0.5-inc1", erase_prob=0.25),
                mixup=d.Mixup(mixup_alpha=0.8, cutmix_alpha=1.0),
                sampler=d.EpochSampler(steps=10_000),  # one epoch, as long as a real one
                channels_last=True,
                device=device,
                cache_dir=Path(scratch, "cache"),
                **settings,
            ).train_dataloader()
            if alone is None:
                batch = next(iter(loader))
                loader.close()
                alone = images_per_second(step, itertools.repeat(batch), device, seconds)
                print(f"{'the model alone':24}{alone:8,.0f} images a second")
            fed = images_per_second(step, iter(loader), device, seconds)
            name = ", ".join(f"{key}={value}" for key, value in settings.items()) or "JPEG files"
            print(f"{name:24}{fed:8,.0f} images a second, {fed / alone:4.0%} busy, {loader.num_workers} workers")
            loader.close()
