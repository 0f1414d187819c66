"""Predicted masks read back as the classes that were scored."""

import os
import shutil
import types
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import jaccard_score

import cases
import datamodules as d
import kit
from datamodules.prediction import gatherer

PAINT = np.array([(250, 10, 10), (10, 250, 10), (10, 10, 250)], np.uint8)
SIZES = [(45, 60), (64, 40), (32, 32), (30, 90), (50, 51)]


class Painter(torch.nn.Module):
    """Each channel is a class's score. It stops at its `stop`th batch."""

    def __init__(self, then=lambda scores: scores, stop=None):
        super().__init__()
        self.then, self.stop, self.calls = then, stop, 0

    def forward(self, inputs):
        if (calls := self.calls + 1) == self.stop:
            raise InterruptedError
        self.calls = calls
        return self.then(inputs.float())


def scenes(values=(0, 1, 2)):
    stored = np.array(values, np.uint16 if np.max(values) > 255 else np.uint8)
    masks = [kit.regions(number, *size, len(values) - 1) for number, size in enumerate(SIZES)]
    for number, mask in enumerate(masks):
        kit.save(f"data/images/val/{number}.png", PAINT[mask])
        kit.save(f"data/masks/val/{number}.png", stored[mask])
    return masks


def make(data="data", **options):
    return d.SegmentationDataModule(data, **{"batch_size": 2, "image_size": 32, "num_workers": 0} | options)


def predict(dm, model=None, folder="out", **options):
    return dm.predict(model or Painter(), cases.trainer(), save_to=folder, **options)


def read(table):
    return [np.array(Image.open(path)) for path in table["prediction"]]


def files(folder="out"):
    return sorted(str(path.relative_to(folder)) for path in Path(folder).rglob("*") if path.is_file())


def flat(masks):
    return np.concatenate([np.ravel(mask) for mask in masks])


COLOURS = [(128, 64, 128), (0, 0, 142), (7, 7, 7)]


@pytest.mark.parametrize(
    ("values", "settings", "then"),
    [
        ((0, 1, 2), {}, lambda x: {"out": x, "aux": -x}),
        ((9, 0, 300), {"mask_values": [9, 0, 300]}, lambda x: types.SimpleNamespace(logits=F.avg_pool2d(x, 4))),
        (COLOURS, {"mask_values": dict(zip("abc", COLOURS))}, lambda x: x.argmax(1)),
        ((0, 255), {}, lambda x: x[:, 1:2]),
        ((0, 255), {"mask_values": {value: int(value > 127) for value in range(256)}}, lambda x: x[:, 1].sigmoid()),
        ((0, 1, 2), {"augment": d.Augment(crop_mode="center")}, lambda x: x),
    ],
    ids=["out", "small-logits-16-bit", "colours", "one-logit", "one-probability", "cut-off"],
)
@pytest.mark.filterwarnings("ignore:MeanIoU counts as wrong")
def test_the_files_have_the_datas_values_and_the_metrics_score(values, settings, then):
    masks, dm = scenes(values), make(**settings)
    iou, table = dm.metric(per_class=True), predict(dm, Painter(then))
    for batch in dm.val_dataloader():
        iou.update(then(batch.inputs), batch)
    assert files() == [f"images/val/{number}.png" for number in range(5)]
    assert [mask.shape[:2] for mask in read(table)] == SIZES
    same = [[(mask == value).reshape(*mask.shape[:2], -1).all(2) for value in values] for mask in read(table)]
    classes = flat([np.where(np.any(each, 0), np.argmax(each, 0), 255) for each in same])
    expected = jaccard_score(flat(masks), classes, labels=range(len(values)), average=None)
    assert iou.compute().tolist() == pytest.approx(expected) and expected.min() > (
        0.3 if "augment" in settings else 0.7
    )
    again = make({"val": "data/images/val"}, **settings | {"masks": "out/images/val", "augment": None})
    assert (flat(np.repeat(*each[:2]) for batch in again.val_dataloader() for each in batch.originals) == classes).all()


def test_logits_that_begin_like_probabilities_are_read_as_logits():
    scenes((0, 1))
    model = Painter(lambda x: x[:, :1] * 0 + (0.3 if len(x) == 2 else -1))
    assert [mask.mean() for mask in read(predict(make(), model))] == [1, 1, 1, 1, 0]


def test_new_photos_get_upright_masks_with_the_checkpoints_values_and_names_of_their_own():
    masks = scenes((0, 255))
    state = make({"train": "data/images/val"}, masks="data/masks/val").state_dict()
    torch.save({"state_dict": {}, "SegmentationDataModule": state}, "model.ckpt")
    turned = Image.Exif()
    turned[0x0112] = 6
    kit.save("new/a.jpg", np.rot90(PAINT[masks[0]]), exif=turned, quality=98)
    for name in ("a.bmp", "a.jpg.bmp", "b.bmp", "b.png/C.bmp", "b.png/c.png"):
        kit.save(f"new/{name}", PAINT[masks[0]])
    dm = d.SegmentationDataModule.load_from_checkpoint("model.ckpt", data={"predict": "new"}, num_workers=0)
    table = predict(dm, Painter(lambda x: x[:, :2]))
    assert files() == ["a.bmp.png", "a.jpg.2.png", "a.jpg.png", "b.bmp.png", "b.png/C.bmp.png", "b.png/c.png.png"]
    assert all((mask == masks[0] * 255).mean() > 0.9 for mask in read(table))
    assert np.unique(read(predict(make({"predict": "new"})))).tolist() == [0, 1]


def test_nothing_is_written_outside_the_folder_or_over_a_users_file():
    scenes()
    Path("lists").mkdir()
    Path("lists/new.csv").write_text(f"path\n../data/images/val/0.png\n{Path('data/masks/val/1.png').absolute()}\n")
    predict(make({"predict": "lists/new.csv"}))
    assert [name.removeprefix("data/") for name in files()] == ["images/val/0.png", "masks/val/1.png"]
    with pytest.raises(d.SettingError, match="one of the data's own files"):
        predict(make(), folder="data")
    kit.save("mine/images/val/4.png")
    with pytest.raises(d.SettingError, match=r"4\.png already exists"):
        predict(make(), folder="mine")
    os.makedirs("linked")
    os.symlink("../lists", "linked/images")
    with pytest.raises(d.SettingError, match="A link leads"):
        predict(make(), folder="linked")
    assert (files("mine"), files("lists")) == (["images/val/4.png"], ["new.csv"])


@pytest.mark.filterwarnings("ignore:Cannot read")
def test_an_image_without_an_answer_has_an_error_and_no_mask():
    scenes((0, 255))
    predict(make(), Painter(lambda x: x[:, :2]))
    Path("data/images/val/1.png").write_text("no")
    model = Painter(lambda x: x[:, :2] * (torch.nan if model.calls == 3 else 1))
    table = predict(make(), model)
    assert table.readable.tolist() == [True, False, True, True, False] and table["error"][4] == "the model gave NaN"
    assert files() == [f"images/val/{number}.png" for number in (0, 2, 3)]
    with pytest.raises(d.SettingError, match=r"pixels that evaluation cuts off.*mask_values"):
        predict(make(augment=d.Augment(crop_mode="center")), Painter(lambda x: x[:, :2]))


def test_it_goes_on_only_with_masks_that_still_hold(monkeypatch):
    monkeypatch.setattr(gatherer, "SAVE_EVERY", 0)
    scenes()

    def calls(meanwhile=lambda: None, **options):
        with pytest.raises(InterruptedError):
            predict(make(batch_size=1), Painter(stop=5))
        meanwhile()
        table = predict(make(batch_size=1), model := Painter(**options))
        assert (flat(read(table)) == flat(read(predict(make(), Painter(**options), "whole")))).all()
        assert files() == files("whole")
        return model.calls

    assert calls() == 2
    assert calls(lambda: os.remove("out/images/val/0.png")) == 3
    assert calls(lambda: [shutil.copy(f"data/{k}/val/0.png", f"data/{k}/val/1.png") for k in ("images", "masks")]) == 3
    assert calls(then=lambda scores: -scores) == 5


@pytest.mark.filterwarnings("ignore:Cannot read")
def test_a_streams_masks_are_numbered():
    mask = kit.regions(0, 32, 32, 2)

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([(PAINT[mask], mask), (b"no", mask), (PAINT[2 - mask], mask)])

    table = predict(make({"val": Stream()}, classes=list("abc")))
    assert files() == ["0.png", "2.png"] and (np.array(Image.open(table["prediction"][2])) == 2 - mask).all()
