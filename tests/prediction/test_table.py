"""Prediction tables, and the scores and pictures made from them."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from pyarrow import parquet
from sklearn import metrics

import cases
import datamodules as d
import kit
from datamodules.cli.reports import write_confusion, write_reports
from datamodules.metrics.overlap import PixelConfusion
from learners import Linear, trained

Images = d.ClassificationDataModule
SMALL = {"image_size": 16, "batch_size": 4, "num_workers": 0}


def predict(dm, model, **options):
    return dm.predict(model, cases.trainer(), **options)


def logits(model, loader):
    return model(kit.inputs(loader)).detach()


def listing(images, **columns):
    files = sorted(images.glob("train/*/*"))
    return pandas.DataFrame(
        {"path": map(str, files)} | {name: [f(at) for at in range(29)] for name, f in columns.items()}
    )


def test_a_row_for_each_file_with_unreadable_ones_marked(images):
    model = trained(Images(images, **SMALL))
    shutil.copytree(images / "val/cat", "new")
    Path("new/=bad.jpg").write_text("no picture")
    Path("new.csv").write_text("path,error,age\nnew/2.jpg,a,1.5\nnew/=bad.jpg,=1+1,2\nnew/0.jpg,c,\n")
    dm = Images({"predict": "new.csv"}, extras=["error", "age"], **SMALL | {"batch_size": 1})
    with pytest.warns(d.DataWarning):
        table, expected = predict(dm, model), logits(model, dm.predict_dataloader()).softmax(1)[[0, 2]]
    frame = table.to_pandas()
    probabilities = [f"probability {name}" for name in kit.CLASSES]
    assert list(frame) == ["path", "prediction", "confidence", *probabilities, "extra error", "age", "error"]
    assert list(frame.path) == list(dm.paths("predict")) and table.readable.tolist() == [True, False, True]
    assert np.allclose(frame[probabilities].iloc[[0, 2]], expected) and frame[probabilities].iloc[1].isna().all()
    assert list(table["prediction"]) == [kit.CLASSES[expected[0].argmax()], None, kit.CLASSES[expected[1].argmax()]]
    assert table["error"][1] == dm.failures[dm.paths("predict")[1]]
    assert "predict_step" not in vars(model) and "predict_dataloader" not in vars(dm)

    for name in ("t.csv", "t.parquet", "t.npz"):
        table.save(name)
    assert parquet.read_table("t.parquet").equals(table.to_arrow())
    assert np.array_equal(pandas.read_csv("t.csv")[probabilities].to_numpy(np.float32), table.outputs, equal_nan=True)
    assert list(csv.DictReader(Path("t.csv").read_text().splitlines()))[1]["extra error"] == "'=1+1"
    arrays = np.load("t.npz")
    assert list(arrays["classes"]) == kit.CLASSES and [bool(each) for each in arrays["errors"]] == [False, True, False]


def test_labels_go_by_name_in_named_sets_and_scores_match_scikit_learn(images):
    model = trained(Images(images, **SMALL))
    for name in ("bee", "dog"):
        shutil.copytree(images / "val" / name, f"some/{name}")
    dm = Images({"test": {"a": "some", "b": "some"}}, **SMALL)
    table = predict(dm, Linear.load_from_checkpoint("model.ckpt"))
    assert dm.classes == ["bee", "dog"] and list(table["set"]) == ["a"] * 5 + ["b"] * 5
    assert np.array_equal(
        table.confusion(), metrics.confusion_matrix(table["label"], table["prediction"], labels=kit.CLASSES)
    )

    table = predict(dm := Images(images, **SMALL), model, split="train")
    table.outputs = table.outputs.round(1)  # for ties
    scores, labels = table.class_scores().to_pandas(), table["label"]
    expected = metrics.precision_recall_fscore_support(labels, table["prediction"], zero_division=np.nan)
    assert np.allclose(scores[["precision", "recall", "f1", "samples"]].to_numpy(float).T, expected, equal_nan=True)
    marks = labels[:, None] == np.array(kit.CLASSES)
    assert np.allclose(scores.average_precision, metrics.average_precision_score(marks, table.outputs, average=None))
    assert np.allclose(scores.roc_auc, metrics.roc_auc_score(marks, table.outputs, average=None))

    wrong = table.to_pandas().query("label != prediction").sort_values("confidence", ascending=False, kind="stable")
    titles = [axes.get_title().splitlines() for axes in dm.show_mistakes(table, limit=3).axes]
    assert [title[1] for title in titles] == [f"said {r.confidence:.2f} {r.prediction}" for r in wrong[:3].itertuples()]
    assert all(path.endswith(title[2]) for path, title in zip(wrong.path, titles))
    written = write_reports(dm, table, Path("report"))
    assert sorted(path.name for path in written) == ["classes.csv", "confusion.csv", "confusion.png", "mistakes.png"]
    assert np.array_equal(pandas.read_csv("report/confusion.csv", index_col=0), table.confusion())


def test_several_labels_and_values(images):
    frame = listing(
        images, tags=lambda at: ["a|b", "c", "b|c", "a"][at % 4], x=lambda at: at / 2, y=lambda at: -at * 0.3
    )
    dm = Images(frame, columns={"label": "tags"}, label_separator="|", **SMALL)
    model = trained(dm, width=3)
    table, expected = predict(dm, model), logits(model, dm.evaluation_loader("train")).sigmoid().numpy()
    assert np.allclose(table.outputs, expected) and list(table["label"]) == list(frame.tags)
    table.threshold = 0.3
    assert list(table["prediction"]) == ["|".join(np.array([*"abc"])[row >= 0.3]) for row in expected]
    marks = frame.tags.str.get_dummies("|")
    assert np.allclose(table.class_scores()["f1"], metrics.f1_score(marks, expected >= 0.3, average=None))
    assert dm.show_mistakes(table, limit=1).axes[0].get_title().startswith("label: ")
    unlabelled = {"predict": list(frame.path)}
    assert np.allclose(predict(Images(unlabelled, **SMALL), Linear(3), ckpt_path="model.ckpt").outputs, expected)

    frame.loc[3, "y"] = np.nan
    model = trained(dm := Images(frame, columns={"label": ["x", "y"]}, **SMALL), width=2)
    expected = logits(model, dm.evaluation_loader("train")).numpy()
    table = predict(Images(frame, columns={"label": ["y", "x"]}, **SMALL), model)
    assert list(table.to_pandas()) == ["path", "x", "y", "predicted x", "predicted y", "error"]
    assert np.allclose(table["predicted y"], expected[:, 1]) and np.allclose(table["x"], frame.x)
    known, row = frame.y.notna(), table.class_scores().to_pylist()[1]
    scorers = metrics.mean_absolute_error, metrics.root_mean_squared_error, metrics.r2_score
    assert np.allclose([row["mae"], row["rmse"], row["r2"]], [f(frame.y[known], expected[known, 1]) for f in scorers])
    assert "predicted" in dm.show_mistakes(table, limit=1).axes[0].get_title()
    new = Images.load_from_checkpoint("model.ckpt", data=unlabelled, num_workers=0)
    assert np.allclose(predict(new, Linear(2))["predicted y"], expected[:, 1])


def test_outputs_are_never_misread(images):
    dm, two = Images(images, **SMALL), Images(listing(images, label=lambda at: "ab"[at % 2]), **SMALL)
    expected = logits(Linear(1), two.evaluation_loader("train")).sigmoid()[:, 0]
    assert np.allclose(predict(two, Linear(1))["probability b"], expected)

    def giving(change):
        model = Linear()
        model.predict_step = lambda batch, batch_idx: change(model(batch.inputs))
        return model

    expected = predict(dm, Linear()).outputs
    assert np.allclose(predict(dm, giving(lambda x: x.softmax(1)), outputs="probabilities").outputs, expected)
    assert np.allclose(predict(dm, torch.nn.Sequential(Linear())).outputs, expected)
    assert predict(dm, giving(lambda x: x[:, :, None]), outputs="features")["feature 3"].shape == (11,)
    with pytest.warns(d.DataWarning, match="Nothing names the model's 4 outputs"):
        predict(Images(images / "val/ant", **SMALL), Linear())
    for change, options, message in [
        (lambda x: x.argmax(1), {}, r"gave torch.int64\[4\]"),
        (lambda x: {"x": x}, {}, "gave a dict"),
        (lambda x: (x, x), {}, "gave a tuple"),
        (lambda x: x[:, :3], {}, "gives 3 outputs, but there are 4 classes"),
        (lambda x: x, {"outputs": "probabilities"}, "not from 0 to 1"),
    ]:
        with pytest.raises(d.SettingError, match=message):
            predict(dm, giving(change), **options)
    partial = dm.predict(Linear(), cases.trainer(limit_predict_batches=1))
    assert list(partial["error"]) == [None] * 4 + ["not predicted"] * 7


def test_folds_are_averaged_by_class_name(images):
    first = predict(Images(images, **SMALL), Linear())
    second = predict(Images(images, classes=kit.CLASSES[::-1], **SMALL), Linear(seed=1))
    mean = d.PredictionTable.mean([first, second], [3, 1])
    assert np.allclose(mean["probability ant"], 0.75 * first["probability ant"] + 0.25 * second["probability ant"])
    with pytest.raises(d.DataError, match="different files"):
        d.PredictionTable.mean([first, predict(Images(images, **SMALL), Linear(), split="train")])
    with pytest.raises(d.DataError, match="features"):
        d.PredictionTable.mean([predict(Images(images, **SMALL), Linear(), outputs="features")] * 2)


def test_streams_and_datasets_keep_their_labels_and_further_items():
    items = [(kit.picture(at), at % 4, f"id{at}") for at in range(7)]

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter([*items, (b"no picture", 0, "last")])

    options = SMALL | {"classes": kit.CLASSES, "extras": ["name"]}
    listed = predict(Images({"test": torch.utils.data.Subset(items, range(7))}, **options), Linear()).to_pandas()
    with pytest.warns(d.DataWarning, match="item 7"):
        streamed = predict(Images({"test": Stream()}, **options), Linear()).to_pandas()
    assert list(listed.name) == [f"id{at}" for at in range(7)] and list(listed.label) == (kit.CLASSES * 2)[:7]
    pandas.testing.assert_frame_equal(streamed[:7].drop(columns="path"), listed.drop(columns="path"))
    assert streamed.error.notna().tolist() == [False] * 7 + [True]


def test_metrics_combine_a_list_of_views_as_probabilities():
    labels = torch.tensor([1, 0])
    batch = d.Batch(None, labels, labels, torch.tensor([4, 2]), torch.ones(2, dtype=torch.bool))
    views = [torch.tensor([[20.0, 0], [3, 0]]), torch.tensor([[0, 3.0], [3, 0]]), torch.tensor([[0, 3.0], [3, 0]])]
    for kind in (d.metrics.Accuracy, d.metrics.VideoAccuracy):  # the mean of the logits would miss the first
        assert (kind()(views, batch), kind(combine="max")(views, batch)) == (1, 0.5)
    (kept := d.metrics.Predictions()).update(views, batch)
    assert torch.allclose(kept.compute()[1], torch.tensor([[3, 0], [20 / 3, 2]]))


def test_masks_get_scores_for_each_class():
    truth, guess = torch.randint(3, (2, 2, 9, 9), generator=torch.Generator().manual_seed(0))
    truth[0, 0], meter = 255, PixelConfusion(3)
    meter.update(guess, truth)
    write_confusion(["a", "b", "c"], meter.compute(), Path())
    pair = truth[truth < 3], guess[truth < 3]
    assert np.array_equal(pandas.read_csv("confusion.csv", index_col=0), metrics.confusion_matrix(*pair))
    assert np.allclose(pandas.read_csv("classes.csv").iou, metrics.jaccard_score(*pair, average=None))


def test_a_row_of_nan_says_so(images):
    model = Linear()
    model.weight.data.fill_(float("nan"))
    table = predict(Images(images, **SMALL), model)
    assert set(table["error"]) == {"the model gave NaN"} and not table.readable.any()
