import pytest
import torch
from sklearn.metrics import top_k_accuracy_score

import datamodules as d
from datamodules.metrics import Accuracy, Predictions, VideoAccuracy


def batch(indices, labels):
    indices, labels = torch.tensor(indices), torch.tensor(labels)
    return d.Batch(None, labels, labels, indices, indices >= 0)


@pytest.mark.parametrize("top_k", [1, 2])
@pytest.mark.parametrize("pad_label", [-1, 0])
def test_padded_batches_score_as_scikit_learn_does(images, top_k, pad_label):
    dm = d.ClassificationDataModule(
        {"val": images / "train"}, batch_size=8, image_size=2, pad_label=pad_label, num_workers=0
    )
    batches, accuracy, predictions = list(dm.val_dataloader()), Accuracy(top_k=top_k), Predictions()
    assert {each.inputs.shape for each in batches} == {(8, 3, 2, 2)} and batches[-1].labels[5:].tolist() == [
        pad_label
    ] * 3
    for each in reversed(batches):
        for metric in (accuracy, predictions):
            metric.update(each.inputs[:, 0].flatten(1), each)
    indices, scores = predictions.compute()
    assert indices.tolist() == list(range(29))
    assert accuracy.compute() == pytest.approx(
        top_k_accuracy_score(torch.cat([each.labels for each in batches])[:29], scores, k=top_k)
    )


@pytest.mark.parametrize(("combine", "expected"), [("mean", 1), ("max", 0.5)])
def test_a_video_counts_once(combine, expected):
    probabilities = torch.tensor([[0.8, 0.2], [0.8, 0.2], [0.1, 0.9], [0.3, 0.7], [1.0, 0.0]])
    metric = VideoAccuracy(combine=combine)
    metric.update(probabilities.log(), batch([4, 4, 4, 7, -1], [0, 0, 0, 1, 1]))
    assert metric.compute() == expected


def test_a_single_prediction_keeps_its_axis():
    predictions = Predictions()
    predictions.update(torch.ones(1, 1), batch([3], [0]))
    assert [part.tolist() for part in predictions.compute()] == [[3], [[1]]]
