"""Detection's scores and results, against pycocotools' whole evaluation of the annotation file."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from pycocotools import mask as coco_masks
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

import cases
import datamodules as d
import kit
import painted
from datamodules.prediction import gatherer

PARTS = "mAP mAP_50 mAP_75 mAP_small mAP_medium mAP_large mAR_1 mAR_10 mAR mAR_small mAR_medium mAR_large"
IDS = {"red": 3, "green": 7, "blue": 20}
SIDE = 128
pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation", "ignore:The state dict in")


def write(images, annotations):
    categories = [{"id": own, "name": name} for name, own in IDS.items()]
    numbered = [{"id": at, "iscrowd": 0} | each for at, each in enumerate(annotations, 1)]
    Path("data/val.json").write_text(json.dumps({"images": images, "annotations": numbered, "categories": categories}))


def cluttered(seed, count=7):
    """Overlapping objects, crowds, boxes past the edge and areas that are not the boxes'. Ids are not in file order."""
    rng, images, annotations = np.random.default_rng(seed), [], []
    for at, own in enumerate(rng.permutation(count).tolist()):
        kit.save(f"data/val/{at}.png", np.zeros((SIDE, SIDE, 3), np.uint8))
        images.append({"id": own * 5, "file_name": f"{at}.png", "height": SIDE, "width": SIDE})
        box = None
        for _ in range(rng.integers(12) * (at > 0)):
            fresh = np.r_[rng.integers(0, 40, 2), rng.integers(8, 94, 2)]
            box = fresh if box is None or rng.random() < 0.5 else box + rng.integers(1, 3, 4)
            x, y, w, h = box.tolist()
            outline = [[x, y, x + w, y, x + w, y + h, x + w / 2, y + h]]
            crowd = rng.random() < 0.15
            if crowd:
                runs = coco_masks.frPyObjects(outline, SIDE, SIDE)[0]
                outline = runs | {"counts": runs["counts"].decode()}
            facts = {"image_id": own * 5, "category_id": int(rng.choice([3, 3, 7])), "iscrowd": int(crowd)}
            annotations.append(
                facts | {"bbox": [x, y, w, h], "area": w * h * rng.uniform(0.5, 2), "segmentation": outline}
            )
    write(images, annotations)
    return images, annotations


def guesses(seed, image, annotations):
    """As COCO's results: boxes near the objects, some of another class, with few different scores."""
    rng, results = np.random.default_rng([seed, image]), []
    boxes = [each["bbox"] for each in annotations if each["image_id"] == image] + [[5, 5, 30, 30]]
    for x, y, w, h in np.repeat(boxes, rng.integers(5, size=len(boxes)), 0).tolist():
        x, y, right, bottom = (np.array([x, y, x + w, y + h]) + rng.integers(-3, 4, 4)).clip(0, SIDE).tolist()
        mask = np.tril(np.ones((SIDE, SIDE), np.uint8), rng.integers(90)).T.copy("F")
        mask[:y], mask[bottom:], mask[:, :x], mask[:, right:] = 0, 0, 0, 0
        facts = {"image_id": image, "category_id": int(rng.choice([3, 3, 3, 7, 20])), "score": rng.integers(1, 5) / 4}
        results.append(facts | {"bbox": [x, y, right - x, bottom - y], "segmentation": coco_masks.encode(mask)})
    return results


class Guesser(painted.Reader):
    def __init__(self, dm, results, stop=None):
        super().__init__()
        self.results, self.stop, self.seen = results, stop, []
        self.labels = {own: dm.classes.index(name) for name, own in IDS.items()}
        self.images = [int(Path(path).stem) for path in dm.paths("val")]

    def predict_step(self, batch, batch_idx=0):
        if batch_idx == self.stop:
            raise InterruptedError
        self.seen += batch.indices[batch.valid].tolist()
        return [self.row(self.results[self.images[index]]) for index in batch.indices.tolist()]

    def row(self, results):
        boxes = torch.tensor([each["bbox"] for each in results]).float().view(-1, 4)
        masks = np.array([coco_masks.decode(each["segmentation"]) for each in results], bool)
        return {
            "boxes": torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1),
            "scores": torch.tensor([each["score"] for each in results]),
            "labels": torch.tensor([self.labels[each["category_id"]] for each in results]),
            "masks": torch.from_numpy(masks),
        }


def make(data="data", **options):
    return d.DetectionDataModule(data, **{"batch_size": 3, "image_size": SIDE, "num_workers": 0} | options)


def scored(dm, predict, **options):
    metric = dm.metric(**options)
    for batch in dm.val_dataloader():
        metric.update(predict(batch), batch)
    return {name: float(score) for name, score in metric.compute().items()}


def reference(results, kind="bbox"):
    truth = COCO("data/val.json")
    if not isinstance(results, str):  # with a box, its area would be taken for the mask's
        results = [{k: v for k, v in each.items() if kind == "bbox" or k != "bbox"} for row in results for each in row]
    judge = COCOeval(truth, truth.loadRes(results), kind)
    judge.evaluate(), judge.accumulate(), judge.summarize()
    scores = dict(zip(PARTS.split(), judge.stats)) | {
        f"mAP/{name}": judge.eval["precision"][:, :, at, 0, 2].mean() for at, name in enumerate(IDS)
    }
    prefix = "mask_" * (kind == "segm")
    return {prefix + name: np.nan if score < 0 else score for name, score in scores.items()}


def near(scores):
    return pytest.approx(scores | {"max_detections": 100}, abs=1e-6, nan_ok=True)


@pytest.mark.parametrize(("seed", "style"), [(0, "torchvision"), (1, "detr"), (2, "plain")])
def test_scores_and_saved_results_are_pycocotools(seed, style):
    images, annotations = cluttered(seed)
    results = [guesses(seed, image["id"], annotations) for image in images]
    results[1] = [results[1][0] | {"bbox": [0, 0, 2, 2], "score": 0.5}] * 95 + results[1]  # past the limit
    dm = make(style=style, instance_masks=True, pad_label=-1)
    model, boxes, masks = Guesser(dm, results), reference(results), reference(results, "segm")
    assert scored(dm, model.predict_step, per_class=True) == near(boxes | masks)
    assert 0 < masks["mask_mAP"] < boxes["mAP"] < 0.9
    (table := dm.predict(model, cases.trainer())).save("results.json")
    assert table.scores() == near({name: score for name, score in (boxes | masks).items() if "/" not in name})
    assert reference("results.json") == pytest.approx(boxes, nan_ok=True)
    assert reference("results.json", "segm")["mask_mAP"] == pytest.approx(masks["mask_mAP"])


@pytest.mark.filterwarnings("ignore:Cannot read", "ignore:A device had no sample")
def test_unreadable_files_and_nan_miss_their_objects():
    images, annotations = cluttered(0)
    results = [guesses(0, image["id"], annotations) for image in images]
    expected, dm = reference(results[:5]), make()
    results[5][0]["score"] = np.nan
    model, metric = Guesser(dm, results), dm.metric(per_class=True)
    Path("data/val/6.png").write_text("no")
    steps = [metric(model.predict_step(batch), batch) for batch in dm.val_dataloader()]
    with pytest.warns(d.DataWarning, match="counts as wrong 2 images"):
        assert {name: float(score) for name, score in metric.compute().items()} == near(expected | {"unanswered": 2})
    assert steps[0]["mAP"] > 0 and steps[2]["mAP"] == 0
    assert metric.class_scores()["AP"].to_pylist() == pytest.approx([expected["mAP/red"], expected["mAP/green"], None])
    table = dm.predict(model, cases.trainer())
    assert table.readable.tolist() == [True] * 5 + [False] * 2 and list(table["boxes"][5:]) == [None, None]


def perfect(batch):
    return [each | {"scores": torch.ones(len(each["labels"]))} for each in batch.targets]


def test_the_limit_is_raised_for_images_with_more_objects():
    kit.save("data/val/0.png", np.zeros((SIDE, SIDE, 3), np.uint8))
    boxes = [[at % 20 * 6, at // 20 * 6, 5, 5] for at in range(250)]
    write(
        [{"id": 1, "file_name": "0.png", "height": SIDE, "width": SIDE}],
        [{"image_id": 1, "category_id": 3, "bbox": box, "area": 25} for box in boxes],
    )
    raised, usual = scored(make(), perfect), scored(make(), perfect, max_detections=100)
    assert (raised["mAP"], raised["max_detections"]) == (1, 300)
    assert (usual["mAP"], usual["mAR"]) == pytest.approx((41 / 101, 0.4))


def test_a_difficult_object_is_neither_hit_nor_miss():
    kit.save("voc/JPEGImages/0.jpg", np.zeros((SIDE, SIDE, 3), np.uint8))
    corners = "<xmin>{0}</xmin><ymin>{0}</ymin><xmax>{1}</xmax><ymax>{1}</ymax>"
    one = f"<object><name>cat</name><bndbox>{corners}</bndbox><difficult>{{2}}</difficult></object>"
    objects = one.format(1, 60, 0) + one.format(64, 124, 1)
    Path("voc/Annotations").mkdir()
    Path("voc/Annotations/0.xml").write_text(f"<annotation><filename>0.jpg</filename>{objects}</annotation>")
    dm = make({"val": "voc"})

    def score(*chosen):
        plain, difficult = next(iter(dm.val_dataloader())).targets[0]["boxes"]
        boxes = torch.stack([plain, difficult, torch.tensor([70.0, 70, 80, 80])])[list(chosen)]
        found = {"boxes": boxes, "scores": -torch.arange(len(boxes)), "labels": [1] * len(boxes)}
        return scored(dm, lambda batch: [found])["mAP"]

    assert score(0) == score(1, 1, 0) == 1
    assert score(2, 0) == 0.5  # unlike a crowd, it does not excuse a box inside it


def shapes():
    """Letterboxed photos, halved or doubled, of which one is stored on its side and one has no objects."""
    images, annotations = [], []
    for at, (height, width) in enumerate([(128, 256), (64, 32), (256, 192), (128, 96)]):
        pixels = np.zeros((height, width, 3), np.uint8)
        for label in range(3 * (at < 3)):
            x, y, w, h = label * width // 4 + 2, 4 * label + 2, width // 8, height // 2
            pixels[y : y + h, x : x + w] = painted.PAINT[label]
            facts = {"image_id": 10 + at, "category_id": IDS[painted.NAMES[label]], "area": w * h}
            annotations.append(
                facts | {"bbox": [x, y, w, h], "segmentation": [[x, y, x + w, y, x + w, y + h, x, y + h]]}
            )
        exif = b"Exif\0\0II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x06\0\0\0\0\0\0\0" if at == 0 else b""
        kit.save(f"data/val/{10 + at}.png", np.rot90(pixels) if exif else pixels, exif=exif)
        images.append({"id": 10 + at, "file_name": f"{10 + at}.png", "height": height, "width": width})
    write(images, annotations)
    return annotations


def test_a_model_that_reads_the_paint_scores_1_and_predicts_new_files_with_its_ids():
    annotations, trainer, model = shapes(), cases.trainer(), painted.Detector()
    (logged,) = trainer.validate(model, dm := make(instance_masks=True), verbose=False)
    assert logged["mAP"] == logged["mask_mAP"] == 1
    trainer.save_checkpoint("model.ckpt")
    shutil.copytree("data/val", "new")
    model = painted.Detector.load_from_checkpoint("model.ckpt")
    for dm in (make({"predict": "new"}), d.DetectionDataModule.load_from_checkpoint("model.ckpt", data="new")):
        dm.num_workers = 0
        table = dm.predict(model, cases.trainer())
        for name in ("results.json", "boxes.csv", "boxes.parquet") * 2:
            table.save(name)
        keys = "image_id", "category_id", "bbox"
        saved = json.loads(Path("results.json").read_text())
        assert [[each[key] for key in keys] for each in saved] == [[each[key] for key in keys] for each in annotations]
    csv, parquet = pandas.read_csv("boxes.csv"), pandas.read_parquet("boxes.parquet")
    assert json.loads(csv.prediction[0]) == list(parquet.prediction[0]) == painted.NAMES
    assert json.loads(csv.boxes[0])[0] == list(parquet.boxes[0][0]) == [2, 2, 34, 66] and csv.scores[3] == "[]"


@pytest.mark.parametrize("no_object", [0, 1])
def test_detrs_queries_are_read_as_they_are(no_object):
    shapes()

    def queries(batch):
        logits, boxes = torch.full((len(batch.valid), 5, 3 + no_object), -9.0), torch.rand(len(batch.valid), 5, 4)
        logits[..., 3:], masks = 0, torch.full((len(boxes), 5, 96, 128), -0.5)
        for row, target in enumerate(batch.targets):
            own = torch.arange(len(target["boxes"])) + 2
            logits[row, own, target["class_labels"]], boxes[row, own] = 9, target["boxes"]
            masks[row, own] += target["masks"]
        return {"logits": logits, "pred_boxes": boxes, "pred_masks": masks}

    scores = scored(make(style="detr", image_size=(96, 128), instance_masks=True), queries)
    assert scores["mAP"] == scores["mask_mAP_75"] == 1


@pytest.mark.parametrize(
    ("predict", "message"),
    [
        (lambda rows: {"loss_classifier": 0}, "eval"),
        (lambda rows: rows[1:], "2 results for a batch of 3"),
        (lambda rows: [row | {"labels": row["labels"] + 1} for row in rows], "the label 4"),
        (lambda rows: [row | {"boxes": row["boxes"] / SIDE} for row in rows], "shares"),
        (lambda rows: [row | {"masks": row["masks"][:, ::2]} for row in rows], "masks of"),
    ],
)
def test_outputs_that_would_be_misread_are_refused(predict, message):
    shapes()
    with pytest.raises(d.SettingError, match=message):
        scored(make(instance_masks=True), lambda batch: predict(perfect(batch)))


def test_a_prediction_goes_on_with_the_same_models_boxes(monkeypatch):
    monkeypatch.setattr(gatherer, "SAVE_EVERY", 0)
    images, annotations = cluttered(1)
    results, dm = [guesses(1, image["id"], annotations) for image in images], make(batch_size=2, instance_masks=True)
    with pytest.raises(InterruptedError):
        dm.predict(Guesser(dm, results, stop=3), cases.trainer(), progress="kept")
    for given, seen in [(results, [4, 5, 6]), ([row[1:] for row in results], [6, *range(6)])]:
        table = dm.predict(model := Guesser(dm, given), cases.trainer(), progress="kept")
        assert sorted({*model.seen}) == sorted(seen)
        assert table.to_arrow() == dm.predict(model, cases.trainer()).to_arrow()
