import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from pytorch_metric_learning.losses import TripletMarginLoss
from torchvision.transforms import functional as vision

import datamodules as d
import kit

BICUBIC = vision.InterpolationMode.BICUBIC
VIEWS = {
    ("resize:20x10",): lambda image: [vision.resize(image, [20, 10], BICUBIC)],
    ("shorter_side:24", "center_crop"): lambda image: [vision.center_crop(vision.resize(image, 24, BICUBIC), 16)],
    ("pad_resize:32",): lambda image: [ImageOps.expand(image.resize((32, 24)), (0, 4), (124, 116, 104))],
    ("box", "resize"): lambda image: [image.crop((10, 5, 40, 30)).resize((16, 16))],
    ("resize", "two_flip"): lambda image: [image.resize((16, 16)), ImageOps.mirror(image.resize((16, 16)))],
    ("shorter_side:24", "ten_crop"): lambda image: vision.ten_crop(vision.resize(image, 24, BICUBIC), 16),
    ("center_crop:40", "scales:1,0.5"): lambda image: [
        vision.center_crop(image, 40),
        vision.center_crop(image, 40).resize((20, 20)),
    ],
}


def with_views(steps, **options):
    kit.save("a.png", kit.picture(0))
    Path("list.csv").write_text("path,label,x1,y1,x2,y2\na.png,x,10.7,5.2,40.9,30\n")
    dm = d.RetrievalDataModule("list.csv", image_size=16, eval_views=steps, num_workers=0, **options)
    return dm, next(iter(dm.query_dataloader()))


@pytest.mark.parametrize("steps", VIEWS, ids=str)
def test_views_are_torchvisions(steps):
    inputs = with_views(steps, normalize=False)[1].inputs
    for view, expected in zip(
        inputs if isinstance(inputs, list) else [inputs], VIEWS[steps](Image.open("a.png")), strict=True
    ):
        assert (view[0].float() - vision.pil_to_tensor(expected)).abs().mean() < 0.1


def test_caffe_input():
    expected = kit.picture(0)[..., ::-1] - np.array([104, 116, 124])
    assert np.abs(with_views(["bgr"])[1].inputs[0].permute(1, 2, 0).numpy() - expected).max() < 1e-3


def test_views_are_summed_or_joined():
    (summing, batch), (joining, _) = (with_views(["resize", "two_flip"], combine=how) for how in ("sum", "concat"))
    left, right = (view[..., 0, 0] for view in batch.inputs)
    assert torch.equal(summing.embed(lambda x: x[..., 0, 0], batch), left + right)
    assert torch.equal(joining.embed(lambda x: x[..., 0, 0], batch), torch.cat([left, right], 1))


def test_batches_suit_metric_learning_losses(images):
    x, y = next(iter(d.RetrievalDataModule(images, batch_size=12, image_size=4, num_workers=0).train_dataloader()))
    assert y.unique(return_counts=True)[1].tolist() == [4, 4, 4] and TripletMarginLoss()(x.flatten(1), y) > 0


def test_val_split_holds_out_whole_classes_or_a_share_of_each(images):
    by_class, by_sample = (
        d.RetrievalDataModule(images / "train", val_split=0.25, val_split_by=how) for how in ("class", "sample")
    )
    train, query = ({label for _, label in kit.listed(by_class, split)} for split in ("train", "query"))
    assert len(query) == 2 and not train & query and set(by_class.read_catalog().table("train").labels) == {0, 1}
    assert by_sample.class_counts == [7, 6, 5, 4] and by_sample.paths("query") == by_sample.paths("gallery")


@pytest.mark.parametrize("held", [("query", "gallery"), ("test",)], ids=str)
def test_the_test_set_never_validates(images, held):
    data = {"train": images / "train"} | dict.fromkeys(held, images / "val")
    dm = d.RetrievalDataModule(data)
    assert dm.val_dataloader() == [] and dm.metric("val") is not None and "val_split" in dm.summary()
    dm.val_split = 0.25
    assert set(dm.paths("val")).isdisjoint(dm.paths("test")) and "also the test set" not in dm.describe_scores()
    assert "the validation set is also the test set" in d.RetrievalDataModule(images).describe_scores()


def test_a_table_with_flags_and_cameras(tmp_path):
    kit.touch(tmp_path, [f"{name}.jpg" for name in "abcde"])
    rows = [
        "a.jpg,9,train,,,1",
        "b.jpg,5,validation,True,False,1",
        "c.jpg,5,validation,TRUE,true,2",
        "d.jpg,7,validation,0,1,1",
    ]
    Path("df.csv").write_text("\n".join(["path,label,split,is_query,is_gallery,camera", *rows]))
    dm = d.RetrievalDataModule("df.csv")
    assert (kit.listed(dm, "query"), kit.listed(dm, "gallery")) == (
        [("b.jpg", "5"), ("c.jpg", "5")],
        [("c.jpg", "5"), ("d.jpg", "7")],
    )
    assert dm.num_classes == 1 and dm.score(torch.eye(2), torch.eye(2))["unmatched_queries"] == 1


def test_pyretri_manifests_go_by_name_and_run_no_code(tmp_path):
    class Payload:
        def __reduce__(self):
            return open, ("ran", "w")

    for split, order in (("query", "ab"), ("gallery", "ba")):
        kit.touch(tmp_path, [f"{split}/{name}/1.jpg" for name in order])
        records = [
            {"path": f"{tmp_path}/{split}/{name}/1.jpg", "label": name, "label_idx": at}
            for at, name in enumerate(order)
        ]
        Path(f"{split}.json").write_bytes(
            pickle.dumps({"nr_class": 2, "path_type": "absolute_path", "info_dicts": records})
        )
    dm = d.RetrievalDataModule({"query": "query.json", "gallery": "gallery.json"})
    assert dm.score(torch.eye(2), torch.eye(2).flip(0))["mAP"] == 1
    Path("query.json").write_bytes(pickle.dumps({"info_dicts": Payload()}))
    with pytest.raises(d.DataModulesError, match="could run code"):
        d.RetrievalDataModule("query.json").paths("query")
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("steps", "message"),
    [(["tencrop"], "Did you mean 'ten_crop'"), (["resize:big"], "Write it like"), (["resize", "box"], "Put it first")],
)
def test_view_mistakes(steps, message):
    with pytest.raises(d.DataModulesError, match=message):
        d.RetrievalDataModule("photos", eval_views=steps)
