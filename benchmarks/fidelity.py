"""How far each path's pixels, and a pretrained model's predictions, lie from timm's."""

import argparse
import tempfile
from pathlib import Path

import timm
import torch

import datamodules as d
import speed

MODEL = "resnet18.a1_in1k"


def inputs(folder, split, **settings):
    augment = d.Augment(model=MODEL, backend=settings.pop("backend", "fast"))
    dm = d.ClassificationDataModule({split: folder}, augment=augment, batch_size=1, cache_eval=True, **settings)
    return torch.cat([batch.inputs for batch in getattr(dm, f"{split}_dataloader")()])


def difference(found, expected):
    return ((found - expected).abs() * torch.tensor(timm.data.IMAGENET_DEFAULT_STD)[:, None, None]).mean() * 255


@torch.inference_mode()
def report(title, folder, **settings):
    found, expected = inputs(folder, "val", **settings), inputs(folder, "val", backend="timm")
    ours, theirs = (torch.cat([model(part).argmax(1) for part in x.split(16)]) for x in (found, expected))
    training = difference(inputs(folder, "train", **settings), inputs(folder, "train"))
    print(f"| {title} | {difference(found, expected):.2f} | {(ours == theirs).sum()} of {len(ours)} | {training:.2f} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of ImageNet JPEGs")
    photos, model = parser.parse_args().photos, timm.create_model(MODEL, pretrained=True).eval()
    print("| Path | Evaluation pixels, of 255 | Same top-1 | Training crops against the default's |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        report("Default", photos)
        for cache in ("raw", "compact"):
            report(f'`cache="{cache}"`', photos, cache=cache, cache_dir=Path(scratch, "cache"))
        report('`decode="device"`, on the CPU', photos, decode="device")
        report('`decode="reduced"`', photos, decode="reduced")
        (large := Path(scratch, "large")).mkdir()
        speed.large_photos(photos.glob("*.JPEG"), large, 24)
        report('`decode="reduced"`, 12 MP', large, decode="reduced")
