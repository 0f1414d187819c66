"""The full recipe delivered to a GPU, against timm's prefetching loader."""

import argparse
import tempfile
from pathlib import Path

import torch

import harness
import peers
import speed


def finished(epoch, device):
    def waiting():
        yield from epoch()
        if device != "cpu":
            torch.cuda.synchronize()

    return waiting


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of JPEGs")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--workers", type=int, default=8)
    parser.add_argument("--batch", type=int, default=128)
    arguments = parser.parse_args()
    device, workers, batch = arguments.device, arguments.workers, arguments.batch
    card = "no GPU" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"{harness.machine()}, {card}. Pairs are ours / timm's.")
    with tempfile.TemporaryDirectory() as scratch:
        photos = [path for path in arguments.photos.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg")]
        folder = harness.linked(photos, 6 * workers * batch, Path(scratch, "data"))
        peer = finished(peers.timm_loader(folder, True, True, device, workers, batch), device)
        shared = {"device": device, "num_workers": workers, "batch_size": batch, "cache_dir": Path(scratch, "cache")}
        for settings in ({}, {"decode": "device"}, {"cache": "compact"}, {"cache": "raw"}):
            ours = finished(speed.ours(folder, **speed.RECIPE, **shared, **settings), device)
            print(settings, harness.compare(ours, peer, Path(scratch)))
