import numpy as np
import pytest
import torch

import datamodules as d
import kit


def stills(count=8, **options):
    """Videos whose frames are all alike."""
    data = (np.stack([kit.picture(0, 16, 48)] * 4 * count).reshape(count, 4, 16, 48, 3), np.arange(count) % 2)
    settings = {"image_size": 16, "num_frames": 4, "frame_stride": 1, "batch_size": count, "num_workers": 0}
    return d.VideoDataModule({"train": data, "val": data}, **settings | options)


def test_one_draw_serves_the_whole_clip():
    augment = d.Augment(auto_augment="rand-m9-n4-mstd0.5-inc1", erase_prob=1, erase_mode="rand")
    clips = kit.inputs(stills(40, augment=augment, mixup=d.Mixup(cutmix_alpha=1, mode="elem")).train_dataloader())
    assert (clips - clips[:, :, :1]).abs().max() < 1e-5 and len(clips.unique(dim=0)) == 40


def test_classes_that_depend_on_direction_are_not_flipped():
    dm = stills(augment=d.Augment(crop="center", hflip=1), no_flip=["1"])
    batch, plain = next(iter(dm.train_dataloader())), kit.inputs(dm.val_dataloader())[0]
    assert all(torch.equal(clip, plain if label else plain.flip(3)) for clip, label in zip(*batch))


def test_three_crops_cover_the_longer_side():
    batch = next(
        iter(stills(2, eval_clips=2, eval_crops=3, normalize=False, augment=d.Augment(crop_pct=1)).val_dataloader())
    )
    assert batch.indices.tolist() == batch.labels.tolist() == [0] * 6 + [1] * 6
    assert np.array_equal(torch.cat(list(batch.inputs[3:6, :, 0]), 2).permute(1, 2, 0), kit.picture(0, 16, 48))


@pytest.mark.parametrize("workers", [0, 1])
def test_layouts(videos, workers):
    def first(**options):
        dm = d.VideoDataModule(
            videos, batch_size=2, num_frames=5, image_size=(8, 12), train_clips=2, num_workers=workers, **options
        )
        return next(iter(dm.train_dataloader())).inputs

    usual, time_second, last = first(), first(axes="TCHW"), first(channels_last=True)
    assert usual.shape == (4, 3, 5, 8, 12) and usual.is_contiguous() and time_second.is_contiguous()
    assert torch.equal(usual, time_second.transpose(1, 2)) and torch.equal(usual, last)
    assert last.is_contiguous(memory_format=torch.channels_last_3d)
