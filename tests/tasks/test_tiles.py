"""Tiles, from the files to scores and predictions for whole images. Run as a script, it is one of three ranks."""

import itertools
import json
import os
import shutil
import warnings
import weakref
from collections import Counter
from pathlib import Path

import cv2
import hypothesis
import numpy as np
import pytest
import tifffile
import torch
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_masks

import cases
import datamodules as d
import kit
import painted
from datamodules.cli.config import build_datamodule, compose_config
from datamodules.decoding.media import Box
from datamodules.fields.objects import OriginalObjects
from datamodules.metrics.detections import Detections
from datamodules.metrics.merging import merged
from datamodules.metrics.run_lengths import in_file
from datamodules.samples.table import from_names
from datamodules.samples.tiles import FILE_SIZE, cut, tile_of
from datamodules.storage.stores import LocalFiles

SIZES = (100, 130), (70, 96), (20, 50), (64, 64), (33, 31)
STILL = d.Augment(crop="center", hflip=0, mean=0, std=1)


def paint(root, sizes=SIZES, blank=(3,)):
    """Boxes, discs and triangles, some larger than a tile, with their masks and COCO's annotations."""
    rng, images, annotations = np.random.default_rng(0), [], []
    for number, size in enumerate(sizes):
        mask = np.zeros(size, np.uint8)
        for _ in range(0 if number in blank else 40):
            height, width = (int(rng.integers(5, min(side, 45))) for side in size)
            top, left = int(rng.integers(size[0] - height + 1)), int(rng.integers(size[1] - width + 1))
            if mask[max(top - 3, 0) : top + height + 3, max(left - 3, 0) : left + width + 3].any():
                continue
            shape, label = np.zeros((height, width), np.uint8), int(rng.integers(3))
            corners = np.array([(0, height - 1), (width - 1, height - 1), (width // 2, 0)])
            middle = (width - 1) // 2, (height - 1) // 2
            disc = cv2.ellipse(shape.copy(), middle, middle, 0, 0, 360, 1, -1)
            shape = (np.ones_like(shape), disc, cv2.fillPoly(shape, [corners], 1))[len(annotations) % 3]
            mask[top : top + height, left : left + width] = shape * (label + 1)
            alone = np.zeros(size, np.uint8)
            alone[top : top + height, left : left + width] = shape
            counts = np.diff(np.flatnonzero(np.diff(alone.ravel("F"), prepend=0)), prepend=0, append=alone.size)
            facts = {"bbox": cv2.boundingRect(alone), "segmentation": {"size": size, "counts": counts.tolist()}}
            annotations.append({"id": len(annotations) + 1, "image_id": number + 1, "category_id": label + 5} | facts)
        kit.save(f"{root}/images/{number}.png", np.vstack([(0, 0, 0), painted.PAINT]).astype(np.uint8)[mask])
        kit.save(f"{root}/masks/{number}.png", mask)
        images.append({"id": number + 1, "file_name": f"images/{number}.png", "height": size[0], "width": size[1]})
    categories = [{"id": label + 5, "name": name} for label, name in enumerate(painted.NAMES)]
    Path(f"{root}.json").write_text(
        json.dumps({"images": images, "annotations": annotations, "categories": categories})
    )
    return annotations


def segmentation(tiles, split="val", root="data", **settings):
    usual = {"classes": ["background", *painted.NAMES], "augment": STILL, "batch_size": 5, "num_workers": 0}
    return d.SegmentationDataModule({split: f"{root}/images"}, masks=f"{root}/masks", tiles=tiles, **usual | settings)


def detection(tiles, split="val", root="data", **settings):
    usual = {"root": root, "augment": STILL, "batch_size": 5, "num_workers": 0}
    return d.DetectionDataModule({split: f"{root}.json"}, tiles=tiles, **usual | settings)


def pngs(folder):
    return [np.array(Image.open(path)) for path in sorted(Path(folder).glob("*.png"))]


class Blurred(painted.Segmenter):
    """It errs, and more so near a tile's edge. It may fail after some batches."""

    def __init__(self, batches=None):
        super().__init__()
        self.left, self.seen = batches, 0

    def forward(self, inputs):
        if self.seen == self.left:
            raise RuntimeError("planned")
        self.seen += 1
        scores = super().forward(inputs)
        return torch.cat([scores[:, :1], torch.nn.functional.avg_pool2d(scores[:, 1:], 7, 1, 3)], 1)


class Plain(painted.Detector):
    first_label = 0


def scored(model, dm, trainer=None):
    (trainer or cases.trainer()).validate(model, dm, verbose=False)
    return model.scores


# The cut

SIDE = st.integers(1, 40)


@hypothesis.given(st.tuples(SIDE, SIDE), st.tuples(SIDE, SIDE), st.tuples(SIDE, SIDE))
def test_each_pixel_belongs_to_a_tile_in_which_it_is_most_central(file, size, hop):
    table = from_names(LocalFiles(""), ["a"], None).with_columns(**{FILE_SIZE: [file]})
    table = cut(table, d.Tiles(size, tuple(map(min, size, hop))))
    tiles, owners = [tile_of(table, row) for row in range(len(table))], np.zeros(file, int)
    assert len({tile.region for tile in tiles}) == len(tiles)
    middles = np.array([np.add(tile.region[:2], np.divide(tile.region[2:], 2)) for tile in tiles])
    for tile, middle in zip(tiles, middles):
        region, core = Box(*tile.region), Box(*tile.core)
        assert region.cut(owners).shape == region[2:] == tuple(map(min, file, size)) and core.shared(region) == core
        core.cut(owners)[:] += 1
        corners = np.array([core[:2], np.add(core[:2], core[2:]) - 1]) + 0.5
        assert (np.abs(corners - middle) <= np.abs(corners[:, None] - middles).min(1)).all()
    assert (owners == 1).all()


@pytest.mark.parametrize("augment", [STILL, d.Augment(mean=0, std=1, quarter_turns=True, rotate=30, mosaic=0.5)])
def test_masks_follow_their_tiles_and_a_small_image_keeps_its_scale(augment):
    paint("data")
    dm = segmentation(d.Tiles(48, 40), "train", augment=augment, sampler=d.ShuffleSampler(drop_last=False))
    dm.add_transform(lambda image: image, position="decoded")
    for batch in dm.train_dataloader():
        known = batch.targets != 255
        assert (painted.Segmenter()(batch.inputs).argmax(1) == batch.targets)[known].float().mean() > 0.96
        for index, region, target in (
            zip(batch.indices, batch.regions.tolist(), batch.targets) if augment is STILL else ()
        ):
            expected = np.full((48, 48), 255)
            expected[: region[2], : region[3]] = Box(*region).cut(
                pngs("data/masks")[int(Path(dm.paths("train")[index]).stem)]
            )
            assert np.array_equal(target, expected)


def test_tiles_are_cut_from_the_upright_image():
    (exif := Image.Exif())[274] = 6
    path = kit.save("data/a.jpg", kit.picture(0, 40, 70), exif=exif)
    upright = np.rot90(np.asarray(Image.open(path)), -1)
    dm = d.SegmentationDataModule({"predict": "data"}, tiles=d.Tiles((32, 24)), normalize=False, num_workers=0)
    (batch,) = dm.predict_dataloader()
    assert batch.regions.tolist() == [[top, left, 32, 24] for top in (0, 32, 38) for left in (0, 16)]
    for pixels, region in zip(batch.inputs, batch.regions.tolist()):
        assert np.array_equal(pixels.permute(1, 2, 0), Box(*region).cut(upright))


def test_dark_tiles_of_a_deep_image_are_scaled_like_the_rest():
    values = np.tile(np.arange(64, dtype=np.uint16) * 1000, (16, 1))
    Path("data").mkdir()
    tifffile.imwrite("data/a.tif", values, tile=(16, 16))
    for span, top in (None, 65535), ("image", 63000):
        settings = {"pixels": d.Pixels(channels=1, range=span), "normalize": False, "num_workers": 0}
        (batch,) = d.SegmentationDataModule({"predict": "data"}, tiles=d.Tiles(16), **settings).predict_dataloader()
        assert np.allclose(np.hstack(list(batch.inputs[:, 0])), values / top, atol=1e-5)


def test_an_images_tiles_stay_on_one_side():
    paint("data")
    whole, tiled = (segmentation(tiles, "train", val_split=0.4) for tiles in (None, d.Tiles(32)))
    for split in "train", "val":
        assert list(dict.fromkeys(tiled.paths(split))) == list(whole.paths(split)) != list(tiled.paths(split))


@pytest.mark.parametrize("make", [segmentation, detection])
@pytest.mark.parametrize("sampler", [d.ShuffleSampler(drop_last=False), d.ChainSampler(batch_sizes={"train": 1})])
def test_each_epoch_draws_its_share_of_empty_tiles_anew(make, sampler):
    boxes = [(each["image_id"] - 1, *each["bbox"]) for each in paint("data")]
    dm, masks = make(d.Tiles(16, empty=0.25), "train", sampler=sampler), pngs("data/masks")
    if make is detection:
        for number, left, top, width, height in boxes:
            masks[number][top : top + height, left : left + width] = 1
    table = dm.read_catalog().table("train")
    full = {
        r for r in range(len(table)) if Box(*tile_of(table, r).region).cut(masks[int(Path(table.path(r)).stem)]).any()
    }
    loader, drawn = dm.train_dataloader(), []
    for epoch in range(2):
        loader.set_epoch(epoch)
        rows = Counter(loader.sampler)
        assert max(rows.values()) == 1 and full <= rows.keys()
        drawn.append(rows.keys() - full)
        assert len(drawn[-1]) == round(0.25 * (len(table) - len(full))) > 3
    assert drawn[0] != drawn[1]


def test_mistakes_are_refused():
    paint("data")
    with pytest.raises(d.SettingError, match="hop=33 would leave gaps"):
        d.Tiles(32, 33)
    with pytest.raises(d.SettingError, match="Use cache='raw'"):
        segmentation(d.Tiles(32), cache="compact")
    with pytest.raises(d.SettingError, match="needs image files"):
        d.SegmentationDataModule([(kit.picture(0), kit.regions(0, 48, 64))], tiles=d.Tiles(32)).paths("train")
    with pytest.raises(d.SettingError, match="larger than one of"):
        segmentation(d.Tiles(32)).eval_transform()("data/images/0.png")
    kit.save("data/masks/1.png", np.zeros((96, 70), np.uint8))
    with pytest.raises(d.DataError, match=r"is 70 x 96 pixels, but its image .* is 96 x 70"):
        list(segmentation(d.Tiles(32)).val_dataloader())


def test_a_config_and_a_checkpoint_give_the_tiles():
    paint("data")
    words = ["datamodule=segmentation", "datamodule.data=data", "datamodule.tiles={size: 32, hop: 20, empty: 0.5}"]
    dm, trainer = build_datamodule(compose_config([*words, "datamodule.num_workers=0"])), cases.trainer(max_steps=1)
    trainer.fit(cases.Recorder(), dm)
    trainer.save_checkpoint("model.ckpt")
    loaded = d.SegmentationDataModule.load_from_checkpoint("model.ckpt", data={"predict": "data/images"})
    told = d.SegmentationDataModule({"predict": "data/images"})
    told.checkpoint_memory.recall(torch.load("model.ckpt"))
    for each in dm, loaded, told:
        assert repr(each.tiles) == "Tiles(size=32, hop=20, empty=0.5)" and each.make_shape(training=False).size == (
            32,
            32,
        )
    dm.tiles.hop = 16
    with pytest.raises(d.DataError, match="Cannot resume exactly"):
        cases.trainer(max_steps=2).fit(cases.Recorder(), dm, ckpt_path="model.ckpt")


@pytest.mark.parametrize("how", ["ckpt_path", "model", pytest.param("spawned", marks=pytest.mark.long)])
@pytest.mark.filterwarnings("ignore:The state dict in")
def test_predictions_take_the_tiles_and_style_from_the_models_checkpoint(how):
    paint("data", SIZES[:2])
    dm, trainer = detection(d.Tiles(32, 20), style="plain", instance_masks=True), cases.trainer()
    trainer.validate(model := Plain(), dm, verbose=False)
    trainer.save_checkpoint("model.ckpt")
    expected, fresh = (
        dm.predict(model).to_arrow(),
        d.DetectionDataModule({"val": "data.json"}, root="data", num_workers=0),
    )
    if how == "model":
        table = fresh.predict(Plain.load_from_checkpoint("model.ckpt"))
    else:
        trainer = cases.trainer(**{"strategy": "ddp_fork", "devices": 2} if how == "spawned" else {})
        table = fresh.predict(model, trainer, ckpt_path="model.ckpt")
    assert table.to_arrow() == expected and table.scores()["mask_mAP"] == 1


# Whole images


@pytest.mark.parametrize(("tiles", "size"), [(d.Tiles(32), None), (d.Tiles((40, 24), (25, 7)), (80, 48))])
def test_mean_iou_counts_each_pixel_once_and_is_that_of_the_saved_masks(tiles, size):
    paint("data")
    assert scored(painted.Segmenter(), segmentation(tiles, image_size=size)) == 1
    score = scored(Blurred(), segmentation(tiles, image_size=size))
    table = segmentation(tiles, image_size=size, batch_size=7).predict(Blurred(), save_to="out")
    assert [Path(path).name for path in table["prediction"]] == [f"{number}.png" for number in range(5)]
    truth, guess = (np.concatenate([mask.ravel() for mask in pngs(folder)]) for folder in ("data/masks", "out"))
    ious = [((truth == at) & (guess == at)).sum() / ((truth == at) | (guess == at)).sum() for at in range(4)]
    assert score == pytest.approx(np.mean(ious)) and score < 0.99


@pytest.mark.parametrize("batches", [2, 6])
def test_masks_go_on_after_an_interruption(batches):
    paint("data")
    dm = segmentation(d.Tiles(32), batch_size=3)
    dm.predict(whole := Blurred(), save_to="whole")
    with pytest.raises(RuntimeError, match="planned"):
        dm.predict(Blurred(batches + 2), save_to="out")
    table = dm.predict(rest := Blurred(), save_to="out")
    assert table.readable.all() and all(map(np.array_equal, pngs("out"), pngs("whole"))) and len(pngs("out")) == 5
    # The first image has 20 tiles. Once it is saved, only its last step and one for a check are run again.
    assert rest.seen == whole.seen - (5 if batches == 6 else 0)


@pytest.mark.filterwarnings("ignore:Cannot read", "ignore:.* counts as wrong", "ignore:A device had no sample")
@pytest.mark.parametrize("kept", [0, 0.5])
def test_an_unreadable_image_is_missed_once(kept):
    annotations = paint("data")
    boxes = detection(d.Tiles(32, 20))
    boxes.paths("val")
    os.truncate("data/images/1.png", int(kept * os.path.getsize("data/images/1.png")))
    dm, masks = segmentation(d.Tiles(32, 20)), pngs("data/masks")
    counts, lost = (np.bincount(np.concatenate(each, None), minlength=4) for each in (masks, masks[1:2]))
    assert scored(painted.Segmenter(), dm) == pytest.approx((1 - lost / counts).mean())
    table = dm.predict(painted.Segmenter(), save_to="out")
    assert table.readable.tolist() == [True, False, True, True, True] and len(pngs("out")) == 4
    assert scored(painted.Detector(), boxes)["unanswered"] == 1
    found = boxes.predict(painted.Detector())["scores"]
    assert found[1] is None and len(found[0]) == sum(each["image_id"] == 1 for each in annotations)


@pytest.mark.parametrize("tiles", [d.Tiles(32), d.Tiles(16), d.Tiles(32, 20), d.Tiles((24, 40), (23, 10))], ids=repr)
def test_objects_come_out_once_and_whole(tiles):
    annotations = paint("data")
    dm = detection(tiles, instance_masks=True, batch_size=16)
    scores = scored(painted.Detector(), dm)
    assert scores["mAP"] == scores["mask_mAP"] == 1
    dm.predict(painted.Detector()).save("results.json")
    found, expected = (
        sorted((each["image_id"], each["category_id"], *each["bbox"]) for each in objects)
        for objects in (json.loads(Path("results.json").read_text()), annotations)
    )
    assert found == expected


@pytest.mark.parametrize(
    ("hop", "left", "right", "expected"),
    [
        # The whole box wins over a cut one, which still lends its score. Another class stays apart.
        (80, [(70, 100, 0.9, 0)], [(80, 110, 0.5, 0), (80, 100, 0.4, 1)], [(70, 110, 0.9, 0), (80, 100, 0.4, 1)]),
        (80, [(85, 100, 0.9, 0)], [(84, 110, 0.5, 0)], [(84, 110, 0.9, 0)]),
        # A model may stop short of the edge.
        (80, [(85, 97, 0.9, 0)], [(84, 130, 0.5, 0)], [(84, 130, 0.9, 0)]),
        # One tile's boxes are never merged, and the sure ones find each other before a closer but faint one.
        (80, [(82, 96, 0.9, 0), (83, 97, 0.1, 0)], [(83, 97, 0.8, 0)], [(82, 96, 0.9, 0), (83, 97, 0.1, 0)]),
        (100, [(60, 100, 0.9, 0)], [(100, 190, 0.1, 0)], [(60, 100, 0.9, 0)]),
        (100, [(60, 100, 0.9, 0)], [(105, 140, 0.8, 0)], [(60, 100, 0.9, 0), (105, 140, 0.8, 0)]),
        (100, [], [], []),
    ],
)
def test_which_boxes_of_two_tiles_are_one(hop, left, right, expected):
    """Each is its left, right, score and label."""
    table = from_names(LocalFiles(""), ["a"], None).with_columns(**{FILE_SIZE: [(100, 100 + hop)]})
    table, found = cut(table, d.Tiles(100, hop)), []
    for rows in (np.array(each, np.float32).reshape(-1, 4) for each in (left, right)):
        found.append(Detections(np.insert(rows[:, :2], [1, 2], [20, 60], 1), rows[:, 2], rows[:, 3].astype(int)))
    boxes, scores, labels, _ = merged([tile_of(table, 0), tile_of(table, 1)], found)
    assert np.column_stack([boxes[:, ::2], scores, labels]) == pytest.approx(np.reshape(expected, (-1, 4)))


def test_masks_of_huge_images_are_exact_or_refused():
    def square(at, side):
        return in_file(torch.ones(1, 8, 8), OriginalObjects(None, (side, side), np.c_[np.eye(2), (at, at)], None))[0]

    corners = coco_masks.merge([square(0, 23_170), square(23_162, 23_170)])
    assert coco_masks.toBbox(corners).tolist() == [0, 0, 23_170, 23_170] and coco_masks.area(corners) == 128
    with pytest.raises(d.SettingError, match="23,171 x 23,171 pixels"):
        square(0, 23_171)


def test_scoring_holds_the_tiles_of_one_image_and_leaves_out_an_unfinished_one():
    paint("data")
    dm, held = detection(d.Tiles(32), batch_size=1), weakref.WeakValueDictionary()
    metric, counts = dm.metric(), []
    for step, batch in enumerate(itertools.islice(dm.val_dataloader(), 25)):
        metric.update(painted.Detector()(batch.inputs), batch)
        held[step] = batch.originals[0].back
        counts.append(len(held))
    assert counts[18] == 19 and counts[24] <= 6 and metric.compute()["mAP"] == 1  # the first image has 20


def test_painted_objects_fill_their_boxes_in_augmented_tiles():
    paint("data")
    augment = d.Augment(quarter_turns=True, rotate=30, mosaic=0.5, interpolation="bilinear")
    dm, seen = detection(d.Tiles(48, 40), "train", augment=augment, instance_masks=True), 0
    for batch in dm.train_dataloader():
        for paints, target in zip(painted.Detector().shown(batch.inputs), batch.targets):
            near = torch.max_pool2d(paints.float(), 5, 1, 2) > 0
            for box, label, mask in zip(target["boxes"], target["labels"] - 1, target["masks"]):
                left, top, width, height = cv2.boundingRect((mask & near[label]).numpy().astype(np.uint8))
                assert near[label][mask].all() and box.tolist() == pytest.approx(
                    [left, top, left + width, top + height], abs=1.5
                )
                seen += 1
    assert seen > 20


def test_boxes_go_on_after_an_interruption():
    class Failing(painted.Detector):
        left = None

        def forward(self, inputs):
            if (left := self.left) is not None:
                self.left = left - 1 if left else 1 / 0
            return super().forward(inputs)

    paint("data")
    dm, model = detection(d.Tiles(32)), Failing()
    expected, model.left = dm.predict(model).to_arrow(), 3
    with pytest.raises(ZeroDivisionError):
        dm.predict(model, progress="progress")
    model.left = len(dm.val_dataloader()) - 2
    assert dm.predict(model, progress="progress").to_arrow() == expected


def results(trainer, batch_size):
    """Scores and predictions with and without tiles, for five images and for two."""
    found = []
    for root in "data", "few":
        for tiles in None, d.Tiles(32), d.Tiles(32, 20):
            settings = {"root": root, "batch_size": batch_size, "image_size": 32 if tiles else 130}
            settings |= {"augment": STILL if tiles else d.Augment(crop_mode="own", mean=0, std=1)}
            boxes, masks = detection(tiles, **settings), segmentation(tiles, **settings)
            assert scored(painted.Detector(), boxes, trainer)["mAP"] == scored(painted.Segmenter(), masks, trainer) == 1
            masks.predict(Blurred(), trainer, save_to=(out := f"out{len(found)}"))
            saved = [mask.tolist() for mask in pngs(out)]
            table = boxes.predict(painted.Detector(), trainer).to_arrow().to_pylist()
            found.append([float(scored(Blurred(), masks, trainer)), saved, table])
    return found


@pytest.mark.long
def test_three_ranks_give_what_one_does():
    paint("data", blank=(2, 3))
    paint("few", SIZES[:2], blank=(1,))
    alone = results(cases.trainer(), 7)
    for out in Path().glob("out*"):
        shutil.rmtree(out)
    torchrun = "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={kit.free_port()}"
    kit.python(*torchrun, "--nproc-per-node=3", __file__)
    assert [json.loads(Path(f"rank{rank}.json").read_text()) for rank in range(3)] == [alone] * 3


if __name__ == "__main__":
    warnings.filterwarnings("ignore")
    ranks = cases.trainer(devices=3, strategy="ddp")
    found = results(ranks, 3)
    Path(f"rank{ranks.global_rank}.json").write_text(json.dumps(found))
