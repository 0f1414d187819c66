"""Each published recipe against its source's own transform or numbers."""

import json

import counting
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torchvision.models.video import MViT_V2_S_Weights, R3D_18_Weights

import datamodules as d
import kit
from datamodules.augment.flips import Flips

SOMETHING = [
    "Pulling something from left to right",
    "Pulling something from right to left",
    "Putting something upright on the table",
    "Turning the camera left while filming something",
    "Turning the camera right while filming something",
]


def module(clips, labels=None, **options):
    data = np.stack(clips), np.arange(len(clips)) if labels is None else labels
    settings = {"image_size": 16, "num_frames": 4, "frame_stride": 1, "batch_size": len(clips), "num_workers": 0}
    return d.VideoDataModule({"train": data, "val": data}, **settings | options)


def drift(frames=4, height=16, width=16):
    return np.stack([np.roll(kit.picture(0, height, width), time, 1) for time in range(frames)])


def slowfast(data, **changes):
    dm = d.from_config(["experiment=slowfast", "datamodule.data=x", "datamodule.num_workers=0"])
    for name, value in (changes | {"data": data}).items():
        setattr(dm, name, value)
    return dm


def test_slowfast_evaluates_three_crops_of_the_short_side():
    clip = drift(4, 120, 165)
    dm = slowfast({"val": (clip[None], [0])}, num_frames=4, fps=None, frame_stride=1, eval_clips=1)
    (slow, fast), _ = next(iter(dm.val_dataloader()))
    whole = (torch.from_numpy(clip).permute(3, 0, 1, 2) / 255 - 0.45) / 0.225
    whole = F.interpolate(whole, (256, 165 * 256 // 120), mode="bilinear", align_corners=False)
    expected = torch.stack([whole[..., left : left + 256] for left in (0, 48, 96)])
    assert (fast - expected).abs().max() * 0.225 * 255 < 1.1 and torch.equal(slow, fast[:, :, :1])


def test_slowfast_trains_on_a_fixed_crop_of_a_jittered_short_side():
    rows, columns = np.mgrid[:120, :160]
    ramp = np.stack([2 * rows, columns, rows], axis=2).astype(np.uint8)
    data = {"train": (np.broadcast_to(ramp, (48, 1, *ramp.shape)), [0, 1] * 24)}
    dm = slowfast(data, num_frames=1, slowfast_alpha=None, fps=None, normalize=False)
    crops = kit.inputs(dm.train_dataloader())[:, :, 0].float()
    sides = 120 * 2 * 200 / (crops[:, 0, 210] - crops[:, 0, 10]).mean(1)
    across = 120 * 200 / (crops[:, 1, :, 210] - crops[:, 1, :, 10]).mean(1)
    assert crops.shape[2:] == (224, 224) and 253 < sides.min() < 264 and 312 < sides.max() < 323
    assert (across.abs() - sides).abs().max() < 8 and 12 < (across < 0).sum() < 36


@pytest.mark.parametrize("options", [{}, {"axes": "TCHW"}, {"channels_last": True}])
def test_slowfast_takes_its_two_pathways_from_one_clip(options):
    video = counting.video("a.mp4", [round(number * 1000 / 30) for number in range(100)])
    plain = d.Augment(crop_pct=1)
    dm = slowfast(video, augment=plain, image_size=32, normalize=False, eval_crops=1, **options)
    slow, fast = (x.transpose(1, 2) if "axes" in options else x for x in next(iter(dm.predict_dataloader())).inputs)
    assert slow.is_contiguous(memory_format=torch.channels_last_3d) == ("channels_last" in options)
    assert counting.numbers(fast)[0] == list(range(0, 64, 2)) and counting.numbers(fast)[9][-1] == 99
    assert counting.numbers(slow)[0] == [2 * at for at in (0, 4, 8, 13, 17, 22, 26, 31)]


def test_slowfast_holds_the_last_frame_of_a_short_video():
    video = counting.video("a.mp4", [round(number * 1000 / 30) for number in range(21)])
    dm = slowfast(video, augment=d.Augment(crop_pct=1), image_size=32, normalize=False, eval_crops=1, eval_clips=1)
    _, fast = next(iter(dm.predict_dataloader())).inputs
    assert counting.numbers(fast) == [[min(at, 20) for at in range(0, 64, 2)]]


@pytest.mark.parametrize("weights", [R3D_18_Weights.KINETICS400_V1, MViT_V2_S_Weights.KINETICS400_V1])
def test_torchvisions_weights_get_their_own_transform(weights):
    clip = drift(3, 48, 64)
    dm = module([clip], num_frames=3, transform={"eval": weights.transforms()})
    expected = weights.transforms()(torch.from_numpy(clip).permute(0, 3, 1, 2))
    assert torch.equal(kit.inputs(dm.val_dataloader())[0], expected)


def test_videomae_hides_176_of_196_tubes():
    masking = d.Masking(ratio=0.9, cell_size=16, patch_size=16)
    dm = module([drift(16)] * 2, image_size=224, num_frames=16, train_clips=2, masking=masking, normalize=False)
    masks = next(iter(dm.train_dataloader())).masks
    assert masks.shape == (4, 8, 14, 14) and masks.flatten(1).sum(1).tolist() == [1408] * 4
    assert (masks == masks[:, :1]).all() and len(masks.unique(dim=0)) == 4
    drawn = dm.show_batch(limit=1).axes[0].images[0].get_array()
    assert np.array_equal(drawn[8::16, 8:224:16].max(2) < 64, masks[0, 0]) and drawn.shape == (224, 8 * 224, 3)


def test_views_show_the_same_frames_by_their_own_recipes():
    views = [d.Augment(crop="center", crop_pct=1, hflip=flip) for flip in (0, 1)] + [d.Augment(size=8)]
    batch = next(iter(module([drift(12)] * 3, views=views, train_clips=2).train_dataloader()))
    plain, flipped, small = batch.inputs
    assert torch.equal(plain, flipped.flip(4)) and small.shape == (6, 3, 4, 8, 8) and len(batch.labels) == 6
    assert len(plain.unique(dim=0)) > 1
    first, second = next(iter(module([drift()], views=2, target="none").train_dataloader())).inputs
    assert first.shape == second.shape and not torch.equal(first, second)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [None, None, 2, None, None]),
        ({"flip_labels": True}, [1, 0, 2, 4, 3]),
        ({"flip_labels": True, "no_flip": SOMETHING[2:4]}, [1, 0, None, None, 3]),
        ({"flip_labels": True, "train_clips": 2}, [None, None, 2, None, None]),
        ({"flip_labels": {SOMETHING[0]: SOMETHING[2], SOMETHING[1]: SOMETHING[1]}}, [2, 1, 0, None, None]),
    ],
)
def test_a_flip_never_leaves_a_wrong_label(options, expected):
    dm = module([drift()] * 5, SOMETHING, augment=d.Augment(crop="center", hflip=1), **options)
    batch, plain = next(iter(dm.train_dataloader())), next(iter(dm.val_dataloader()))
    assert plain.labels.tolist() == list(range(5))
    for row, clip, label in zip(batch.indices.tolist(), *batch):
        flipped = expected[row] is not None
        assert torch.equal(clip, plain.inputs[0].flip(3) if flipped else plain.inputs[0])
        assert label == (expected[row] if flipped else row)


def test_something_something_has_three_pairs(real):
    classes = list(json.loads((real / "annotations/something-something/labels.json").read_text()))
    pairs = {name: to for name, to in Flips((), True).by_class(classes).items() if to}
    assert sorted(name.split()[0] for name in pairs) == ["Pulling"] * 2 + ["Pushing"] * 2 + ["Turning"] * 2
    names = ["SwipeLeft", "SwipeRight", "turn_LEFT", "Turn_right", "bright", "leftover", "left hook"]
    assert list(Flips((), True).by_class(names).values()) == [names[1], names[0], names[3], names[2], None]
