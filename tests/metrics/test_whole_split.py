"""A score covers every sample, and all scorers read a model's outputs alike."""

import shutil
import tracemalloc
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from sklearn import metrics

import cases
import datamodules as d
import kit
from datamodules.cli.meters import MultilabelScores, ValueScores
from datamodules.cli.reports import write_reports
from datamodules.metrics import Accuracy, VideoAccuracy

pytestmark = pytest.mark.filterwarnings("ignore:Cannot read", "ignore:A device had no sample")
COUNT = 12


def listed(labels, batch_size=4, bad=(), **options):
    paths = [str(kit.save(f"files/{at}.png", kit.picture(at, 8, 8))) for at in range(COUNT)]
    for at in bad:
        Path(paths[at]).write_text("no picture")
    frame = pandas.DataFrame({"path": paths, "label": labels})
    return d.ClassificationDataModule({"val": frame}, batch_size=batch_size, image_size=8, num_workers=0, **options)


def scored(dm, views, *meters):
    """The table and the meters' results, for a model that gives these outputs."""
    model = type("Known", (cases.pl.LightningModule,), {})()
    model.predict_step = lambda batch, batch_idx: [view[batch.indices] for view in views]
    for batch in dm.val_dataloader():
        for meter in meters:
            outputs = model.predict_step(batch, 0)
            meter.update(outputs if len(views) > 1 else outputs[0], batch)
    return dm.predict(model, cases.trainer()), *(meter.compute() for meter in meters)


@pytest.mark.parametrize("kind", ["classes", "single", "several"])
def test_any_form_of_outputs_gives_the_same_table_and_accuracy(kind):
    width = 1 if kind == "single" else 3
    logits = 3 * torch.randn(2, COUNT, width, generator=torch.Generator().manual_seed(1))
    logits[:, :2] = torch.tensor([0.2, 0.45, 0.35])[:width]  # batches that could be probabilities, were they alone
    each = logits.softmax(2) if kind == "classes" else logits.sigmoid()
    expected = each.mean(0) if width > 1 else torch.cat([1 - each, each], 2).mean(0)
    labels = {"classes": [*"abc"] * 4, "single": [*"ab"] * 6, "several": ["a|b", "c", "b"] * 4}[kind]
    right = np.mean(["abc"[best] in label for best, label in zip(expected.argmax(1), labels)])
    for outputs, size in [(logits, 1), (each, 5), *[(each.log(), COUNT)] * (kind == "classes")]:
        table, *accuracies = scored(listed(labels, size), list(outputs), Accuracy(), VideoAccuracy())
        assert np.allclose(table.outputs, expected, atol=1e-6) and accuracies == pytest.approx([right] * 2)


def test_unreadable_files_and_nan_are_wrong_classes():
    dm, outputs = listed([*"abc"] * 4, 2, bad=(0, 1, 3)), torch.eye(3).repeat(4, 1) * 5
    outputs[5, 0] = torch.nan
    with pytest.warns(d.DataWarning, match="Accuracy counts as wrong 4 samples"):
        table, *accuracies = scored(dm, [outputs], Accuracy(), Accuracy(top_k=3), VideoAccuracy())
        alone = Accuracy()
        for batch in dm.val_dataloader():
            alone.update(outputs[batch.indices], batch[1])
        assert [*accuracies, alone.compute()] == pytest.approx([8 / 12] * 4)
    scores = table.class_scores().to_pydict()
    assert scores["recall"] == scores["average_precision"] == [0.5, 0.75, 0.75] and scores["unanswered"] == [2, 1, 1]
    assert dm.plot_confusion(table).axes[0].get_title() == "66.7% right, 33.3% without an answer"
    write_reports(dm, table, Path("report"))
    assert pandas.read_csv("report/confusion.csv", index_col=0).sum(axis=1).tolist() == [4, 4, 4]


def test_unreadable_files_and_nan_are_wrong_labels_and_values():
    outputs = torch.tensor([[0.9, 0.8], [0.1, 0.7]]).repeat(6, 1)
    outputs[2, 1] = torch.nan
    table, found = scored(listed(["a|b", "b"] * 6, bad=(0,)), [outputs], MultilabelScores())
    truth, said = np.array([[1, 1], [0, 1]] * 6), outputs.numpy() > 0.5
    said[[0, 2]] = False
    assert table.class_scores()["f1"].to_pylist() == pytest.approx(metrics.f1_score(truth, said, average=None))
    assert found["f1"] == pytest.approx(metrics.f1_score(truth, said, average="macro"))
    assert found["mAP"] == pytest.approx((4 / 6 + 10 / 12) / 2) and table["error"][2] == "the model gave NaN"

    shutil.rmtree("files")
    values = torch.arange(COUNT)[:, None] + 0.5
    outputs = (values + 1).index_fill(0, torch.tensor(9), torch.inf)
    table, found = scored(listed(values[:, 0].tolist(), 1, bad=(1,)), [outputs], ValueScores([]))
    assert table.class_scores()["mae"][0].as_py() == pytest.approx((10 * 1 + 10 + 9) / 12) == found["mae"]


def test_a_stream_keeps_the_labels_of_its_unreadable_items():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((b"no" if at in (1, 3) else kit.picture(at, 8, 8), at % 2) for at in range(6))

    dm = d.ClassificationDataModule({"val": Stream()}, classes=[*"ab"], batch_size=3, image_size=8, num_workers=0)
    with pytest.warns(d.DataWarning, match="counts as wrong 2"):
        table, accuracy = scored(dm, [torch.eye(2).repeat(3, 1)], Accuracy())
    assert accuracy == pytest.approx(4 / 6) and table.class_scores()["recall"].to_pylist() == [1, 1 / 3]


def test_reports_on_many_classes_cost_what_their_rows_do():
    names = [f"class {at}" for at in range(20_000)]
    dm = listed([names[at * 999] for at in range(COUNT)], classes=names)
    (table,) = scored(dm, [torch.nn.functional.one_hot(torch.arange(COUNT) * 999 // 1998 * 1998, len(names)) * 9.0])
    tracemalloc.start()
    figure, peak = dm.plot_confusion(table), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**8 and figure.axes[0].get_title().startswith("50.0% right")
    write_reports(dm, table, Path("report"))
    assert pandas.read_csv("report/confusion.csv", index_col=0).shape == (COUNT, COUNT)
