import random
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision.transforms import v2

import datamodules as d
import kit
from datamodules.augment import drawing, policies
from datamodules.decoding.media import Box
from datamodules.decoding.pixels import Pixels

PICTURE = kit.picture(0, 24, 40)
WHOLE = {"crop": "center", "crop_pct": 1, "crop_mode": "squash", "hflip": 0}


def make(images, **options):
    return d.ClassificationDataModule(images, **{"batch_size": 8, "image_size": 16, "num_workers": 0} | options)


def drawn(augment, size, count=32, picture=PICTURE, split="train"):
    data = {split: (np.stack([picture] * count), np.arange(count) % 2)}
    dm = make(data, batch_size=count, image_size=size, augment=augment, normalize=False)
    return kit.inputs(getattr(dm, f"{split}_dataloader")()).permute(0, 2, 3, 1).numpy()


def test_each_view_has_its_own_recipe_and_size_from_one_decode(images, monkeypatch):
    opened, real = [], Pixels.open
    monkeypatch.setattr(Pixels, "open", lambda self, data: opened.append(1) or real(self, data))
    views = [d.Augment(**WHOLE), d.Augment(size=(8, 12), grayscale_prob=1, **WHOLE)]
    first, second = next(iter(make(images, views=views).train_dataloader())).inputs
    assert len(opened) == 8
    for found, options in ((first, {}), (second, {"grayscale_prob": 1, "size": (8, 12)})):
        alone = make(images, augment=d.Augment(**WHOLE, **options))
        assert torch.equal(found, next(iter(alone.train_dataloader())).inputs)


def test_views_share_the_normalisation_of_evaluation(images):
    views = [d.Augment(size=12, mean=0, std=1), d.Augment(size=8)]
    dm = make(images, views=views, image_size=None)
    assert all(view.min() >= 0 for view in next(iter(dm.train_dataloader())).inputs)
    assert kit.inputs(dm.val_dataloader()).shape == (11, 3, 12, 12) and kit.inputs(dm.val_dataloader()).min() >= 0
    for options, cause in (
        ({"views": views[::-1]}, r"views\[1\] has mean"),
        ({"views": "dino", "augment": d.Augment(erase_prob=0.5)}, "erase_prob"),
        ({"views": "dino", "mixup": d.Mixup()}, "one size"),
        ({"views": "dino", "transform": v2.ToImage()}, "a list of views"),
        ({"views": "byol"}, "simclr"),
    ):
        with pytest.raises(d.SettingError, match=cause):
            next(iter(make(images, **options).train_dataloader()))


def test_presets_have_the_papers_settings():
    def facts(view, *names):
        return tuple(getattr(view, name) for name in names)

    names = "size", "scale", "color_jitter", "color_jitter_prob", "grayscale_prob", "blur_prob", "solarize_prob"
    assert [facts(view, *names) for view in d.Augment.preset("simclr")] == [
        (224, (0.08, 1), (0.8, 0.8, 0.8, 0.2), 0.8, 0.2, 0.5, 0)
    ] * 2
    assert facts(d.Augment.preset("simclr", 32)[0], "color_jitter", "blur_prob") == ((0.4, 0.4, 0.4, 0.1), 0)
    colour = (0.4, 0.4, 0.2, 0.1), 0.8, 0.2
    assert [facts(view, *names) for view in d.Augment.preset("dino")] == [
        (224, (0.4, 1), *colour, 1, 0),
        (224, (0.4, 1), *colour, 0.1, 0.2),
        *[(96, (0.05, 0.4), *colour, 0.5, 0)] * 8,
    ]
    weak, strong = d.Augment.preset("fixmatch", 32)
    rng = random.Random(0)
    views = [drawing.training_view(weak, Box(0, 0, 32, 32), (32, 32), rng) for _ in range(200)]
    assert {view.moves[0][1].left for view in views} == set(range(-4, 5)) and not any(view.ops for view in views)
    chains = [drawing.training_view(strong, Box(0, 0, 32, 32), (32, 32), rng).ops for _ in range(2800)]
    assert len(policies.FIXMATCH) == 14 and max(chain[-1][1].width for chain in chains) == 16
    counts = Counter(op[0] for chain in chains for op in chain)
    assert counts["cutout"] == 2800
    for name, operations in {"affine": 5, "lookup": 3, "equalize": 1, "saturation": 1}.items():
        assert counts[name] == pytest.approx(400 * operations, rel=0.15)


def test_a_preset_by_name_follows_the_image_size(images):
    batch = next(iter(make(images, views="dino", image_size=28).train_dataloader()))
    assert [view.shape[-1] for view in batch.inputs] == [28] * 2 + [12] * 8
    listed = make(images, views=d.Augment.preset("dino", 28), image_size=None)
    assert kit.rows(next(iter(listed.train_dataloader()))) == kit.rows(batch)
    assert len(listed.show_batch().axes) == 60


def test_solarising_and_reflected_padding_equal_pillows_and_numpys():
    (found,) = np.unique(drawn(d.Augment(solarize_prob=1, **WHOLE), (24, 40), 2), axis=0)
    assert np.array_equal(found, ImageOps.solarize(Image.fromarray(PICTURE)))
    padded = np.pad(PICTURE, ((2, 2), (2, 2), (0, 0)), "reflect")
    expected = {padded[y : y + 24, x : x + 40].tobytes() for y in range(5) for x in range(5)}
    found = drawn(d.Augment(crop="padded", padding=2, padding_mode="reflect", hflip=0), (24, 40))
    assert len(set(map(np.ndarray.tobytes, found)) & expected) > 10 and set(map(np.ndarray.tobytes, found)) <= expected


def test_quarter_turns_are_numpys_and_keep_the_size():
    square = PICTURE[:, :24]
    found = drawn(d.Augment(quarter_turns=True, **WHOLE), 24, picture=square)
    assert set(map(np.ndarray.tobytes, found)) == {np.rot90(square, turns).tobytes() for turns in range(4)}
    assert drawn(d.Augment(quarter_turns=True), (8, 12)).shape == (32, 8, 12, 3)


@pytest.mark.parametrize("options", [{"quarter_turns": True}, {"rotate": 180}, {"crop": "letterbox", "rotate": 30}])
def test_masks_and_points_follow_turns(tmp_path, options):
    mask = kit.regions(0, 48, 64)
    for number in range(8):
        kit.save(tmp_path / f"images/{number}.png", np.dstack([mask * 60] * 3))
        kit.save(tmp_path / f"masks/{number}.png", mask)
    augment = d.Augment(**{"crop": "resized", "interpolation": "nearest"} | options)
    dm = d.SegmentationDataModule(
        tmp_path, image_size=(24, 32), batch_size=8, augment=augment, normalize=False, num_workers=0
    )
    x, y = next(iter(dm.train_dataloader()))
    assert (x[:, 0] == y * 60)[y != 255].float().mean() > 0.98 and (y == 255).any() == ("rotate" in options)
    views = [drawing.training_view(augment, Box(0, 0, 48, 64), (24, 32), random.Random(seed)) for seed in range(200)]
    corners = [view.points([(0, 0), (1, 0), (0, 1)])[0] for view in views]
    assert [np.linalg.det(each[1:] - each[0]) < 0 for each in corners] == [view.flipped for view in views]
    if options == {"rotate": 180}:
        assert len({int(np.angle(complex(*(each[1] - each[0])), deg=True) // 30) for each in corners}) == 12


def test_letterboxing_keeps_the_whole_picture_in_both_splits():
    for split in ("train", "val"):
        found = drawn(d.Augment(crop="letterbox", hflip=0), 40, 2, split=split)[0]
        assert np.array_equal(found[8:32], PICTURE) and (np.delete(found, range(8, 32), 0) == (124, 116, 104)).all()


def test_short_sides_are_in_pixels():
    augment = d.Augment(short_side=(256, 320), eval_size=256)
    views = [
        drawing.training_view(augment, Box(0, 0, 720, 1280), (224, 224), random.Random(seed)) for seed in range(500)
    ]
    sides = [720 * 224 / view.box.height for view in views]
    assert (round(min(sides)), round(max(sides))) == (256, 320) and np.mean(sides) == pytest.approx(288, abs=3)
    found = drawn(d.Augment(short_side=(12, 20), eval_size=10), 8, 2, split="val")[0]
    expected = v2.Compose([v2.Resize(12, v2.InterpolationMode.BICUBIC), v2.CenterCrop(10)])(Image.fromarray(PICTURE))
    assert np.abs(found.astype(int) - np.array(expected)).max() <= 1


def test_evaluation_views_are_torchvisions_ten_crops():
    dm = make({"val": (PICTURE[None], [0])}, eval_views=["ten_crop"], normalize=False)
    found = {view[0].numpy().tobytes() for view in next(iter(dm.val_dataloader())).inputs}
    assert found == {
        crop.numpy().tobytes() for crop in v2.functional.ten_crop(torch.tensor(PICTURE).permute(2, 0, 1), 16)
    }
