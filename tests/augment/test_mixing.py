import numpy as np
import pytest
import torch

import datamodules as d


def flat(count, video=False, **options):
    """Sample i is all of the value 20 i and has the label i, so pixels show what was mixed."""
    pixels = np.arange(count, dtype=np.uint8).reshape(-1, 1, 1, 1, 1) * np.full((4, 16, 16, 3), 20, np.uint8)
    shared = {"batch_size": count, "image_size": 16, "num_workers": 0, "augment": d.Augment(mean=0, std=1 / 255)}
    data = (pixels if video else pixels[:, 0], np.arange(count))
    task = d.VideoDataModule if video else d.ClassificationDataModule
    return task(
        {"train": data, "val": data}, **shared | options | ({"num_frames": 4, "frame_stride": 1} if video else {})
    )


@pytest.mark.parametrize("video", [False, True])
@pytest.mark.parametrize("mode", ["batch", "pair", "elem"])
@pytest.mark.parametrize("count", [1, 2, 7, 12])
@pytest.mark.filterwarnings("ignore:All the training data is in the one class")
def test_labels_match_the_pixels_really_mixed(video, mode, count):
    loader = flat(count, video, mixup=d.Mixup(cutmix_alpha=1, mode=mode, label_smoothing=0)).train_dataloader()
    batches = [batch for _ in range(8) for batch in loader]
    for batch in batches:
        torch.testing.assert_close(
            batch.inputs.flatten(1).mean(1), batch.targets @ torch.arange(count).float() * 20, atol=1e-3, rtol=0
        )
        torch.testing.assert_close(batch.targets.gather(1, batch.labels[:, None])[:, 0], batch.mix_weights)
        assert not video or (batch.inputs == batch.inputs[:, :, :1]).all()
    most = max(len(batch.mix_weights[: count // 2 * 2].unique()) for batch in batches)
    assert most == {"batch": min(count // 2, 1), "pair": count // 2, "elem": count // 2 * 2}[mode]


def test_mixing_stops_at_off_epoch_and_never_reaches_evaluation():
    dm = flat(4, mixup=d.Mixup(off_epoch=1, label_smoothing=0.2))
    loader = dm.train_dataloader()
    (mixed,), (plain,), (evaluated,) = list(loader), list(loader), dm.val_dataloader()
    assert (mixed.mix_weights < 1).all() and (plain.mix_weights == 1).all()
    torch.testing.assert_close(plain.targets, torch.eye(4)[plain.labels] * 0.8 + 0.05)
    assert evaluated.targets.tolist() == [0, 1, 2, 3]


def test_uint8_is_the_float_batch_rounded(images):
    options = {"batch_size": 8, "image_size": 24, "num_workers": 0, "mixup": d.Mixup(cutmix_alpha=1, mode="elem")}
    augment = d.Augment(erase_prob=1, mean=0.5, std=0.1)
    floats, integers = (
        next(iter(d.ClassificationDataModule(images, augment=augment, normalize=n, **options).train_dataloader()))
        for n in (True, False)
    )
    assert integers.inputs.dtype == torch.uint8
    assert ((floats.inputs * 25.5 + 127.5).clamp(0, 255) - integers.inputs).abs().max() < 0.501


@pytest.mark.parametrize(("size", "side", "ones"), [(192, 48, 1408), (224, 56, 1920)])
def test_simmim_masks(images, size, side, ones):
    dm = d.ClassificationDataModule(images, batch_size=4, image_size=size, masking=d.Masking(), num_workers=0)
    masks = next(iter(dm.train_dataloader())).masks
    assert masks.shape == (4, side, side) and masks.sum((1, 2)).tolist() == [ones] * 4 and len(masks.unique(dim=0)) == 4
    assert torch.equal(masks, masks[:, ::8, ::8].repeat_interleave(8, 1).repeat_interleave(8, 2))


def test_views_are_augmented_apart(images):
    dm = d.ClassificationDataModule(images, batch_size=4, image_size=16, views=3, num_workers=1)
    views, _ = next(iter(dm.train_dataloader()))
    assert len(torch.cat(views).unique(dim=0)) == 12
    assert next(iter(dm.val_dataloader())).inputs.shape == (4, 3, 16, 16)
