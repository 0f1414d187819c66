import io
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import jaccard_score

import datamodules as d
import kit
from datamodules.metrics import MeanIoU

PAINT = np.array([(250, 10, 10), (10, 250, 10), (10, 10, 250), (250, 250, 10)], np.uint8)
OWN = d.Augment(crop_mode="own")


def painted(count=4, store=lambda mask: mask, size=(45, 60), highest=3):
    """Images whose colours are their masks, so each shows whether the other has moved with it."""
    masks = [kit.regions(number, *size, highest) for number in range(count)]
    for split in ("train", "val"):
        for number, mask in enumerate(masks):
            kit.save(f"data/images/{split}/{number}.png", PAINT[mask])
            Path(f"data/masks/{split}").mkdir(parents=True, exist_ok=True)
            stored = store(mask)
            (stored if isinstance(stored, Image.Image) else Image.fromarray(stored)).save(
                f"data/masks/{split}/{number}.png"
            )
    return masks


def make(data="data", **options):
    return d.SegmentationDataModule(data, **{"batch_size": 4, "image_size": (32, 40), "num_workers": 0} | options)


def targets(dm):
    return [batch.targets[0].tolist() for batch in dm.val_dataloader()]


def shown(batch):
    """The class whose paint each pixel has, or 255."""
    distances = (batch.inputs.permute(0, 2, 3, 1)[..., None, :].int() - torch.tensor(PAINT)).abs().sum(-1)
    return torch.where(distances.amin(-1) < 100, distances.argmin(-1), 255)


@pytest.mark.parametrize("cache", [None, "raw"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"rescale": (0.3, 0.6), "vflip": 0.5},
        {"crop": "resized"},
        {"crop": "padded"},
        {"crop": "center", "crop_mode": "border"},
        {"crop": "center", "crop_mode": "center", "crop_pct": 0.8},
    ],
)
def test_masks_follow_all_geometry(options, cache):
    painted(16, size=(47, 61))
    augment = d.Augment(interpolation="nearest", **options)
    mixup = d.Mixup(mixup_alpha=0, cutmix_alpha=1, mode="elem")
    dm = make(augment=augment, normalize=False, mixup=mixup, cache=cache, cache_dir="cache")
    batches = [*dm.train_dataloader(), *dm.val_dataloader()]
    # A centre that falls exactly on an edge may go either way. Half a pixel's shift would move 4% of them.
    assert torch.cat([shown(batch) == batch.targets for batch in batches]).float().mean() > 0.995
    assert options.get("crop") == "resized" or options.get("crop_pct") or (batches[0].targets == 255).any()


def test_masks_follow_a_policys_rotations_and_shears():
    painted(32)
    augment = d.Augment(crop="center", interpolation="nearest", auto_augment="rand-m9-n1-tweights")
    dm = make(augment=augment, normalize=False)
    pipeline, moved = dm.planner.make_pipeline("train", training=True), 0
    for work in dm.planner.make_course().feed().works(0, 0):
        batch = pipeline.load(work)
        for row, sample in enumerate(pipeline.read(work, {})):
            if [op[0] for op in sample.views[0].ops] == ["affine"]:
                moved += 1
                assert (shown(batch)[row] == batch.targets[row]).float().mean() > 0.99
                assert (batch.targets[row] == 255).any()
    assert moved > 3


def test_evaluation_resizes_as_pytorch_does_or_keeps_each_size():
    masks = painted()
    expected = F.interpolate(torch.tensor(np.stack(masks))[None].float(), (32, 40), mode="nearest-exact")[0].long()
    assert torch.equal(next(iter(make(augment=d.Augment(crop="padded")).val_dataloader())).targets, expected)
    fitted = F.interpolate(torch.tensor(np.stack(masks))[None].float(), (30, 40), mode="nearest-exact")[0].long()
    assert torch.equal(next(iter(make().val_dataloader())).targets, F.pad(fitted, (0, 0, 1, 1), value=255))
    kit.save("data/images/val/9.png", kit.picture(0, 20, 70))
    masks.append(np.asarray(Image.open(kit.save("data/masks/val/9.png", kit.regions(9, 20, 70)))))
    assert targets(make(augment=OWN)) == [mask.tolist() for mask in masks]
    (batch,) = make(augment=OWN, eval_batch_size=5).val_dataloader()
    assert batch.inputs.shape == (5, 3, 45, 70) and (batch.targets[4, 20:] == 255).all()


def palette(mask):
    image = Image.fromarray(mask).convert("P")
    image.putpalette(PAINT.ravel().tolist())
    return image


@pytest.mark.parametrize(
    ("store", "options"),
    [
        (palette, {}),
        (lambda mask: mask.astype(np.uint16), {}),
        (lambda mask: np.dstack([mask] * 3), {}),
        (lambda mask: mask * 60, {"mask_values": [0, 60, 120, 180]}),
        (lambda mask: 3 - mask, {"mask_values": {3: "a", 2: "b", 1: "c", 0: "d"}}),
        (lambda mask: mask, {"mask_values": {1: "b", 0: "a", 2: "c", 3: "d"}, "classes": list("abcd")}),
        (PAINT.__getitem__, {"mask_values": PAINT.tolist()}),
        (palette, {"mask_values": dict(zip("abcd", ["#fa0a0a", "#0AFA0A", "#0a0afa", "#fafa0a"]))}),
    ],
)
def test_each_way_of_storing_a_mask_gives_the_indices(store, options):
    masks = painted(store=store)
    dm = make(augment=OWN, **options)
    assert targets(dm) == [mask.tolist() for mask in masks] and dm.num_classes == 4


def white_first(mask):
    image = Image.fromarray(1 - mask).convert("P")
    image.putpalette([255, 255, 255, 0, 0, 0])
    return image


THRESHOLD = {value: int(value >= 128) for value in range(256)}


@pytest.mark.parametrize("options", [{}, {"classes": ["road", "crack"]}, {"mask_values": THRESHOLD}])
@pytest.mark.parametrize(
    "store", [lambda mask: mask * 255, lambda mask: mask > 0, lambda mask: np.dstack([mask * 255] * 3), white_first]
)
def test_black_and_white_masks_have_two_classes(store, options):
    masks = painted(store=store, highest=1)
    kit.save("data/masks/val/1.png", masks[1] > 0)
    dm = make(augment=OWN, **options)
    assert targets(dm) == [mask.tolist() for mask in masks] and dm.num_classes == 2


def test_masks_that_disagree_or_a_mapping_that_flattens_them_are_named():
    masks = painted(store=lambda mask: mask * 255, highest=1)
    kit.save("data/masks/val/1.png", masks[1])
    with pytest.raises(d.DataError, match=r"val/1.png holds 1 and .* holds 255"):
        make().summary()
    painted(store=lambda mask: mask * 76, highest=1)
    with pytest.raises(d.SettingError, match=r"in one class, though .* from 0 to 76"):
        make(mask_values=THRESHOLD).summary()


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ({"image": PAINT[None], "annotation": np.zeros((1, 4), int)}, r"\['image', 'annotation'\], and no mask"),
        ((PAINT[None], torch.full((1, 1, 4), 1 / 255)), "float32.*Remove its transform"),
        ((PAINT[None], (np.zeros((1, 4), int), 1)), "unlike parts"),
    ],
)
def test_a_dataset_without_usable_masks_is_refused(item, message):
    with pytest.raises(d.DataError, match=message):
        make({"val": [item]}, classes=list("abc")).summary()


class Depth(d.Field):
    is_file = True

    def load(self, sample):
        return np.asarray(Image.open(io.BytesIO(sample.files[self.column])))

    def follow(self, value, view):
        return view.mask(value, 0)


def test_mistakes_in_a_field_of_ones_own_are_named():
    def batches(column, split="val", name="targets"):
        class Task(d.DataModule):
            def make_fields(self):
                return {"inputs": super().make_fields()["inputs"], name: Depth(column)}

        return list(Task({split: "list.csv"}, num_workers=0).evaluation_loader(split))

    painted()
    rows = [f"data/images/val/{at}.png,data/masks/val/{at}.png" for at in range(4)]
    Path("list.csv").write_text("\n".join(["file,far", *rows]))
    Path("data/masks/val/0.png").write_text("no")
    with pytest.warns(d.DataWarning, match="val/0.png: its far"):
        assert batches("far")[0].targets.shape == (3, 224, 224)
    kit.save("data/masks/val/0.png", np.zeros((9, 9), np.uint8))
    with pytest.raises(d.DataError, match=r"far of .*val/0.png.*\(9, 9\), but the image is \(45, 60\)"):
        batches("far")
    with pytest.raises(d.DataModulesError, match="'near'"):
        batches("near")
    with pytest.raises(d.DataError, match="no 'near' file"):
        batches("near", "predict")
    with pytest.raises(d.SettingError, match="'targets'"):
        batches("far", name="depth")


@pytest.mark.parametrize(
    ("store", "options", "message"),
    [
        (PAINT.__getitem__, {}, r"\d.png is a colour mask.*'#0a0afa', '#0afa0a'"),
        (PAINT.__getitem__, {"mask_values": PAINT[:3].tolist()}, r"val/0.png has the value '#fafa0a'"),
        (lambda mask: mask * 60, {}, r"mask_values=\[0, 60, 120, 180\]"),
        (lambda mask: mask, {"classes": list("abc")}, r"masks/val/0.png has the value 3, which is none of the 3"),
        (lambda mask: mask[1:], {}, r"masks/val/0.png is 60 x 44 pixels.*images/val/0.png is 60 x 45"),
        (lambda mask: mask // 3 * 255, {"classes": list("abc")}, "only 0 and 255"),
        (lambda mask: mask, {"mask_values": [0, "#ff0000"]}, "Do not mix"),
        (lambda mask: mask, {"transform": lambda image: image}, "cannot know where `transform` moves it"),
    ],
)
def test_a_doubtful_or_wrong_mask_is_named(store, options, message):
    painted(store=store)
    with pytest.raises(d.DataModulesError, match=message):
        targets(make(**options))


def test_a_missing_mask_is_named_and_a_damaged_one_is_a_bad_file():
    painted()
    Path("data/masks/val/1.png").write_text("no")
    with pytest.warns(d.DataWarning, match="its mask .*masks/val/1.png: it is not an image"):
        assert next(iter(make().val_dataloader())).indices.tolist() == [0, 2, 3]
    Path("data/masks/val/1.png").unlink()
    with pytest.raises(d.DataNotFoundError, match=r"1 of 4 images have no mask.*images/val/1.png"):
        make().summary()
    assert len(make(exclude=["data/images/val/1.png"]).paths("val")) == 3


def test_blending_is_refused():
    painted()
    with pytest.raises(d.SettingError, match="cannot be blended"):
        next(iter(make(mixup=d.Mixup(cutmix_alpha=1)).train_dataloader()))


def test_another_ignore_index_and_images_without_masks():
    masks = painted(store=lambda mask: np.where(mask == 3, 255, mask))
    kit.save("data/images/test/0.png")
    dm = make(augment=OWN, ignore_index=-100, mask_values={0: 0, 1: 1, 2: 2, 255: None})
    assert targets(dm) == [np.where(mask == 3, -100, mask.astype(int)).tolist() for mask in masks]
    assert (next(iter(dm.predict_dataloader())).targets == -100).all()


@pytest.mark.parametrize("kind", ["tuples", "arrays", "paths", "records"])
def test_datasets_and_arrays(kind):
    masks = painted()
    paths = [(f"data/images/val/{at}.png", f"data/masks/val/{at}.png") for at in range(4)]
    data = {
        "tuples": [(Image.fromarray(PAINT[mask]), palette(mask)) for mask in masks],
        "arrays": (PAINT[np.stack(masks)], np.stack(masks)),
        "paths": tuple(map(list, zip(*paths))),
        "records": [{"image": PAINT[mask], "mask": torch.tensor(mask).long()} for mask in masks],
    }[kind]
    dm = make({"val": data}, augment=OWN)
    assert targets(dm) == [mask.tolist() for mask in masks] and dm.num_classes == 4


def test_samplers_and_folds_see_the_classes_in_each_mask():
    painted(20, highest=1)
    for number in (0, 1):
        kit.save(f"data/masks/train/{number}.png", kit.regions(0, 45, 60, 2))
    dm = make(sampler=d.EpochSampler(d.WeightedSampler(), steps=100), image_size=4)
    assert dm.class_counts == [20, 20, 2]
    drawn = torch.cat([batch.indices for batch in dm.train_dataloader()])
    assert torch.isin(drawn, torch.tensor([0, 1])).float().mean() == pytest.approx((1 + 2 * 0.1) / 3, abs=0.07)
    for fold in range(2):
        assert make("data/images/train", masks="data/masks/train", folds=2, fold=fold).class_counts == [10, 10, 1]


def test_mean_iou_is_scikit_learns():
    generator = torch.Generator().manual_seed(0)
    masks, scores = torch.randint(5, (6, 9, 9), generator=generator), torch.rand(6, 6, 9, 9, generator=generator)
    masks[masks == 4], scores[:, 5] = 255, -1
    mean, each = MeanIoU(6), MeanIoU(6, per_class=True)
    for part in (slice(2), slice(2, 6)):
        mean.update(scores[part], masks[part])
        each.update(scores[part].argmax(1), masks[part])
    expected = jaccard_score(masks[masks != 255], scores.argmax(1)[masks != 255], average=None)
    assert each.compute()[:5].tolist() == pytest.approx(expected) and each.compute()[5].isnan()
    assert mean.compute() == pytest.approx(expected.mean())


def iou_of(dm, predict, **options):
    iou = MeanIoU(dm.num_classes, per_class=True, **options)
    for batch in dm.val_dataloader():
        iou.update(predict(batch), batch.targets if options else batch)
    return iou.compute().tolist()


def test_mean_iou_counts_the_pixels_of_the_files_however_they_are_predicted():
    masks = np.stack(painted(store=lambda mask: mask, size=(45, 90), highest=1))
    masks[:, :, 31] = 1  # too thin for the inputs
    for number, mask in enumerate(masks):
        kit.save(f"data/masks/val/{number}.png", mask)
    dm = make(image_size=30, batch_size=3, pad_label=0)
    small = torch.cat([batch.targets[batch.valid] for batch in dm.val_dataloader()])[:, 7:23]
    small = small[:, (small != 255).all(2).all(0)]
    expected = jaccard_score(masks.ravel(), small.repeat_interleave(3, 1).repeat_interleave(3, 2).ravel(), average=None)
    assert small.shape == (4, 15, 30) and expected.max() < 1
    for predict in (
        lambda batch: batch.targets,
        lambda batch: F.one_hot((batch.targets == 1).long(), 2).movedim(3, 1).float().log_softmax(1),
        lambda batch: (batch.targets == 1)[:, None] * 0.6 - 0.3,
        lambda batch: (batch.targets == 1) * 0.6 + 0.2,
    ):
        assert iou_of(dm, predict) == pytest.approx(expected)
    assert iou_of(dm, lambda batch: batch.targets, ignore_index=255) == pytest.approx(expected)
    assert iou_of(dm, lambda batch: list(torch.tensor(masks)[batch.indices])) == [1, 1]


@pytest.mark.filterwarnings("ignore:Cannot read", "ignore:A device had no sample")
def test_pixels_without_an_answer_are_missed():
    masks = np.stack(painted(highest=1))
    share = [(masks[1:] == value).sum() / (masks == value).sum() for value in (0, 1)]

    def scores(batch):
        return F.one_hot(batch.targets.clamp(max=1), 2).movedim(3, 1).float()

    with pytest.warns(d.DataWarning, match="MeanIoU counts as wrong 1 images"):
        lost = iou_of(make(augment=OWN), lambda batch: scores(batch) * (torch.nan if batch.indices[0] == 0 else 1))
        Path("data/images/val/0.png").write_bytes(Path("data/images/val/0.png").read_bytes()[:90])
        assert lost == iou_of(make(augment=OWN), scores) == pytest.approx(share)
        Path("data/masks/val/0.png").write_text("no mask")
        assert iou_of(make(augment=OWN), scores) == pytest.approx([0.75, 0.75], abs=1e-3)


def test_the_overlay_names_its_classes():
    painted()
    figure = make(classes=["sky", "$ea", "sand", "rock"]).show_batch()
    assert [text.get_text() for text in figure.legends[0].get_texts()] == ["sky", "$ea", "sand", "rock", "ignored"]
    assert figure.axes[0].images[0].get_array().shape == (32, 80, 3) and figure._repr_png_()
