import math

import torch

import datamodules as d
import kit
from datamodules.augment import device_rendering


def test_the_device_gets_no_more_than_it_can_hold_or_reduce(monkeypatch):
    for at, side in enumerate([40, 40, 40, 40, 40, 150, 300]):
        kit.save(f"val/a/{at}.jpg", kit.picture(at, side, side))
    decode, calls = device_rendering._decode, []

    def recorded(files, device):
        calls.append([math.prod(image.shape[1:]) for image in decode(files, device)])
        return decode(files, device)

    def read(how):
        return kit.inputs(d.ClassificationDataModule(".", image_size=8, num_workers=0, decode=how).val_dataloader())

    monkeypatch.setattr(device_rendering, "_decode", recorded)
    monkeypatch.setattr(device_rendering, "_AT_ONCE", 4000)
    torch.testing.assert_close(read("device"), read("cpu"), atol=0.1, rtol=0)
    assert calls == [[1600] * 2, [1600] * 2, [1600], [22500]]
    calls.clear()
    monkeypatch.setattr(device_rendering, "_LARGEST", 20_000)
    read("device")
    assert len(calls) == 3
