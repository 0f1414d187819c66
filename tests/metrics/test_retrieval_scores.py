from pathlib import Path

import numpy as np
import pytest
import torch
from pytorch_metric_learning.distances import CosineSimilarity, LpDistance
from pytorch_metric_learning.utils.accuracy_calculator import AccuracyCalculator
from pytorch_metric_learning.utils.inference import CustomKNN
from sklearn.metrics import average_precision_score
from sklearn.metrics.pairwise import cosine_similarity

import datamodules as d
import kit


def labelled(labels):
    return np.zeros((len(labels), 2, 2, 3), np.uint8), np.asarray(labels)


def in_order(count):
    """A query, and a gallery that it ranks as listed."""
    return [[1.0, 0.0]], [[1.0, at] for at in range(count)]


@pytest.mark.parametrize(("average", "expected"), [(None, 1 / 2), ("trapezoid", 1 / 3)])
def test_two_matches_at_ranks_2_and_4(average, expected):
    dm = d.RetrievalDataModule(
        {"query": labelled([1]), "gallery": labelled([0, 1, 0, 1, 0])}, average_precision=average, recall_at=[1, 2]
    )
    assert dm.score(*in_order(5)) == pytest.approx(
        {"mAP": expected, "recall@1": 0, "recall@2": 1, "MAP@R": 0.25, "unmatched_queries": 0}
    )


def test_reid_removes_the_same_camera_and_junk(tmp_path):
    gallery = ["-1_c2", "0000_c2", "0001_c1", "0001_c12", "0002_c1", "0001_c3"]
    kit.touch(
        tmp_path,
        ["query/0001_c1s1_0.jpg", "query/0002_c1s1_0.jpg", *(f"bounding_box_test/{name}s1_0.jpg" for name in gallery)],
    )
    dm = d.RetrievalDataModule(tmp_path)
    embeddings = [[1.0, gallery.index(Path(path).name.partition("s")[0])] for path in dm.paths("gallery")]
    scores = dm.score([[1.0, 0.0]] * 2, embeddings)
    assert (scores["mAP"], scores["unmatched_queries"]) == (pytest.approx(1 / 3), 1)


def test_oxford_removes_junk(tmp_path):
    kit.touch(tmp_path, [f"images/{name}.jpg" for name in "abcdef"])
    for grade, text in {"query": "oxc1_e 0 0 5 5", "good": "e", "ok": "c", "junk": "a\nf"}.items():
        Path(f"tower_1_{grade}.txt").write_text(text)
    assert d.RetrievalDataModule(tmp_path).score(*in_order(6))["mAP"] == pytest.approx(1 / 3)


@pytest.mark.parametrize("distance", ["cosine", "euclidean"])
@pytest.mark.parametrize("one_set", [False, True])
def test_against_metric_learning(distance, one_set):
    rng = np.random.default_rng(0)
    labels = torch.from_numpy(rng.integers(40, size=900))
    embeddings = torch.from_numpy(rng.normal(size=(40, 8))[labels] + rng.normal(size=(900, 8))).float()
    query, gallery = (slice(None),) * 2 if one_set else (slice(100), slice(100, None))
    data = (
        {"test": labelled(labels)}
        if one_set
        else {"query": labelled(labels[query]), "gallery": labelled(labels[gallery])}
    )
    search = CustomKNN(CosineSimilarity() if distance == "cosine" else LpDistance(normalize_embeddings=False))
    names = {"mAP": "mean_average_precision", "MAP@R": "mean_average_precision_at_r", "recall@1": "precision_at_1"}
    expected = AccuracyCalculator(tuple(names.values()), knn_func=search, device=torch.device("cpu")).get_accuracy(
        embeddings[query], labels[query], embeddings[gallery], labels[gallery], ref_includes_query=one_set
    )
    dm = d.RetrievalDataModule(data, distance=distance)
    scores, quick = (
        dm.score(embeddings[query], embeddings[gallery], **options)
        for options in ({}, {"measures": ["recall", "MAP@R"]})
    )
    assert {name: scores[name] for name in names} == pytest.approx(
        {name: expected[key] for name, key in names.items()}, abs=1e-5
    )
    assert quick | {"mAP": scores["mAP"]} == scores


def test_against_scikit_learn():
    rng = np.random.default_rng(1)
    query, gallery, asked, held = (
        rng.normal(size=(30, 6)),
        rng.normal(size=(200, 6)),
        rng.integers(7, size=30),
        rng.integers(5, size=200),
    )
    pairs = [(label == held, row) for label, row in zip(asked, cosine_similarity(query, gallery)) if label < 5]
    scores = d.RetrievalDataModule({"query": labelled(asked), "gallery": labelled(held)}).score(query, gallery)
    assert scores["mAP"] == pytest.approx(np.mean([average_precision_score(*pair) for pair in pairs]))
    assert scores["recall@4"] == np.mean([hits[np.argsort(-row)[:4]].any() for hits, row in pairs])
    assert scores["unmatched_queries"] == 30 - len(pairs) > 0


def test_a_collapsed_model_does_not_score_perfectly():
    scores = d.RetrievalDataModule({"test": labelled(np.arange(100) % 10)}).score(np.ones((100, 4)))
    assert scores["recall@1"] < 0.11 and scores["mAP"] < 0.15


@pytest.mark.filterwarnings("ignore:.*have no embedding")
@pytest.mark.parametrize("distance", ["cosine", "euclidean"])
def test_a_missing_query_never_raises_a_score(distance):
    rng = np.random.default_rng(0)
    labels = np.arange(24) % 4
    points = rng.normal(size=(4, 5))[labels] + rng.normal(size=(24, 5))
    dm = d.RetrievalDataModule({"query": labelled(labels[:8]), "gallery": labelled(labels[8:])}, distance=distance)
    measures = ["mAP", "recall", "MAP@R", "mINP", "mP"]
    whole = dm.score(points[:8], points[8:], measures=measures)
    for row in range(24):
        broken = points.copy()
        broken[row, row % 5] = (np.nan, np.inf, -np.inf)[row % 3]
        scores = dm.score(broken[:8], broken[8:], measures=measures)
        assert row >= 8 or all(scores[name] <= whole[name] for name in whole), row
        assert (scores["unanswered_queries"], scores["unanswered_gallery"]) == (row < 8, row >= 8)
    for refine in ((), ["whitening:3", "query_expansion", "database_augmentation", "reranking"]):
        assert dm.score(points[:8] * np.nan, points[8:], refine=refine)["mAP"] == 0
    assert dm.score(points[:8], points[8:] * np.nan, refine="reranking")["recall@10"] == 0


def test_unreadable_files_count_as_wrong_and_stop_nothing():
    for role, count in (("query", 1), ("gallery", 2), ("more", 1)):
        for at, name in enumerate("ab"):
            for copy in range(count):
                kit.save(f"{role}/{name}/{copy}.png", kit.picture(at + 5 * (role == "more"), 8, 8))
    for path in ("query/a/0.png", "gallery/b/0.png", "more/a/0.png"):
        Path(path).write_text("cut off")
    data, model = {"query": "query", "gallery": "gallery"}, torch.nn.Flatten()
    dm = d.RetrievalDataModule(data, distractors="more", image_size=4, batch_size=1, num_workers=0)
    metric = dm.metric("test", model=model)
    with pytest.warns(d.DataWarning):
        for batch in dm.test_dataloader():
            metric.update(model(batch.inputs), batch)
        query, gallery = dm.embed_split(model, "query"), dm.embed_split(model, "gallery")
        scores = dm.score(query, gallery, distractors=model)
        assert metric.compute() == pytest.approx(scores)
    # One query finds nothing. The other finds one of its two matches.
    assert (scores["mAP"], scores["recall@1"]) == (1 / 4, 1 / 2)
    assert (scores["unanswered_queries"], scores["unanswered_gallery"]) == (1, 2)
    assert dm.search(query, gallery, top=4)[1].tolist() == [[-1] * 4, [3, 0, 1, -1]]


def test_the_metric_equals_score(images):
    dm = d.RetrievalDataModule(
        {"query": images / "val", "gallery": images / "train"}, image_size=4, batch_size=7, pad_label=-1, num_workers=0
    )
    metric = dm.metric("test")
    for batch in dm.test_dataloader():
        metric.update(batch.inputs.flatten(1), batch)
    query, gallery = (
        torch.cat([b.inputs[b.valid].flatten(1) for b in loader])
        for loader in (dm.query_dataloader(), dm.gallery_dataloader())
    )
    assert metric.compute() == pytest.approx(dm.score(query, gallery))


@pytest.mark.parametrize(
    ("gallery", "embeddings", "message"),
    [
        ([2, 3], [[1.0], [2.0]], "share no label"),
        ([1, 3], [[1.0]], r"Give \[2, D\]"),
        ([1, 3], [[1.0, 0], [3e38, 3e38]], "huge"),
    ],
)
def test_scores_that_would_mean_nothing_are_errors(gallery, embeddings, message):
    with pytest.raises(d.DataModulesError, match=message):
        d.RetrievalDataModule({"query": labelled([1]), "gallery": labelled(gallery)}).score([[1.0, 0]], embeddings)
