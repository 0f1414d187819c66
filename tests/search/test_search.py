import contextlib
from pathlib import Path

import dense_reranking
import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import normalize

import datamodules as d
import kit
from datamodules.search import (
    DatabaseAugmentation,
    QueryExpansion,
    Reranking,
    Whitening,
    embeddings,
    exact,
    memory,
    reranking,
)

COSINE, EUCLIDEAN = (d.RetrievalDataModule("never read", distance=name) for name in ("cosine", "euclidean"))
RNG = np.random.default_rng(0)
LABELS = RNG.integers(12, size=300)
POINTS = (RNG.normal(size=(12, 16))[LABELS] + 1.2 * RNG.normal(size=(300, 16)) + 1).astype(np.float32)
QUERY, GALLERY = POINTS[:40], POINTS[40:]


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """So that these few rows cross every kind of border."""
    for module in (embeddings, exact, reranking):
        monkeypatch.setattr(module, "PART_VALUES", 700)
    monkeypatch.setattr(exact, "_TILE_WIDTH", 37)
    monkeypatch.setattr(reranking, "_TILE_SIDE", 33)
    monkeypatch.setattr(reranking, "_BLOCK_ENTRIES", 5000)


def labelled(labels):
    return np.zeros((len(labels), 2, 2, 3), np.uint8), np.asarray(labels)


@pytest.mark.parametrize("dm", [COSINE, EUCLIDEAN], ids=lambda dm: dm.distance)
def test_search_and_distances_are_scipys(dm):
    expected = cdist(QUERY, GALLERY, dm.distance)
    scores, positions = dm.search(QUERY, GALLERY)
    assert positions.tolist() == expected.argsort(1)[:, :10].tolist()
    np.testing.assert_allclose(int(dm is COSINE) - scores, np.sort(expected)[:, :10], atol=1e-5)
    np.testing.assert_allclose(dm.distances(QUERY, GALLERY), expected, atol=1e-5)
    assert dm.search(POINTS, top=3)[1].tolist() == cdist(POINTS, POINTS, dm.distance).argsort(1)[:, 1:4].tolist()


@settings(max_examples=40)
@given(st.integers(0, 5), st.integers(1, 150), st.integers(1, 150), st.integers(1, 30))
def test_ties_keep_gallery_order(queries, count, top, spread):
    rng, top = np.random.default_rng(count), min(top // spread + 1, count)
    query, gallery = rng.integers(spread, size=(queries, 2)), rng.integers(spread, size=(count, 2))
    expected = cdist(query, gallery).argsort(1, kind="stable")[:, :top]
    assert np.array_equal(EUCLIDEAN.search(query, gallery, top)[1], expected)


def test_awkward_embeddings_give_the_same_results():
    half = GALLERY.astype(np.float16)
    np.save("gallery.npy", half)
    expected = cdist(QUERY, half, "cosine").argsort(1)[:, :10]
    assert np.array_equal(COSINE.search(QUERY[::-1], np.load("gallery.npy", mmap_mode="r"))[1].flip(0), expected)
    with torch.autocast("cpu"):
        assert np.array_equal(COSINE.search(torch.tensor(QUERY, requires_grad=True), half.tolist())[1], expected)
    far = [each.astype(float) + 1e6 for each in (QUERY, GALLERY)]
    assert np.array_equal(EUCLIDEAN.search(*far)[1], cdist(QUERY, GALLERY).argsort(1)[:, :10])


@pytest.mark.parametrize("kind", [bool, np.uint8, np.uint16])
def test_binary_codes_are_searched(kind):
    query, gallery = (QUERY > 1).astype(kind), (GALLERY > 1).astype(kind)
    np.testing.assert_allclose(EUCLIDEAN.distances(query, gallery), cdist(QUERY > 1, GALLERY > 1), atol=1e-5)


def test_whitening_is_scikit_learns():
    for whitening, learned, whiten in (
        (Whitening(dimensions=6), GALLERY, True),
        (Whitening(dimensions=6, strength=0).fit(POINTS[::2]), POINTS[::2], False),
        (Whitening(dimensions=6).fit(POINTS[:12]), POINTS[:12], True),
    ):
        COSINE.search(QUERY, QUERY, refine=whitening)  # which it must not remember
        pca = PCA(6, whiten=whiten).fit(normalize(learned))
        expected = cdist(*(pca.transform(normalize(each)) for each in (QUERY, GALLERY)), "cosine")
        np.testing.assert_allclose(COSINE.distances(QUERY, GALLERY, refine=whitening), expected, atol=1e-4)
    repeated = np.hstack([GALLERY, GALLERY])
    assert Whitening()(repeated[:2], repeated)[0].shape == (2, 16)
    with pytest.warns(d.DataWarning, match="magnifies noise"):
        Whitening().fit(GALLERY[:30])


def blended(rows, gallery, count, alpha, skip):
    rows, gallery = normalize(rows), normalize(gallery)
    nearest = [np.argsort(-gallery @ row)[skip : skip + count] for row in rows]
    return normalize([row + (gallery[at] @ row).clip(0) ** alpha @ gallery[at] for row, at in zip(rows, nearest)])


@pytest.mark.parametrize("alpha", [0, 3])
def test_expansion_and_augmentation_follow_their_formulas(alpha):
    expansion, augmentation = (kind(neighbours=5, alpha=alpha) for kind in (QueryExpansion, DatabaseAugmentation))
    gallery = blended(GALLERY, GALLERY, 5, alpha, 1)
    expected = cdist(blended(QUERY, gallery, 5, alpha, 0), gallery, "cosine")
    np.testing.assert_allclose(COSINE.distances(QUERY, GALLERY, refine=[augmentation, expansion]), expected, atol=1e-5)
    np.testing.assert_allclose(expansion(GALLERY.copy(), GALLERY)[0], gallery, atol=1e-5)
    np.testing.assert_allclose(
        expansion(QUERY[:3], QUERY[:3])[0], blended(QUERY[:3], QUERY[:3], 2, alpha, 1), atol=1e-5
    )


@pytest.mark.parametrize(
    ("dm", "options", "kept"),
    [
        (COSINE, {}, True),
        (EUCLIDEAN, {"k1": 7, "k2": 1, "original_weight": 0.6}, False),
        (COSINE, {"k1": 1, "k2": 9, "original_weight": 0}, False),
    ],
)
def test_reranking_is_the_dense_methods(dm, options, kept, monkeypatch):
    monkeypatch.setattr(reranking, "_MOST_KEPT", 10**6 * kept)
    for count, queries in ((300, 40), (9, 2), (120, 0)):
        points = POINTS[:count]
        squared = cdist(*[normalize(points) if dm is COSINE else points] * 2, "sqeuclidean")
        expected = dense_reranking.rerank(squared, queries or count, **options)[:, queries:]
        found = dm.distances(points[: queries or count], points[queries:], refine=Reranking(**options))
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_search_score_and_pictures_take_the_same_refinements():
    dm = d.RetrievalDataModule({"query": labelled(LABELS[:40]), "gallery": labelled(LABELS[40:])}, image_size=4)
    refine = [Whitening(dimensions=8), lambda *pair: [each[:, :7] for each in pair], "query_expansion:4", Reranking()]
    distances, positions = dm.distances(QUERY, GALLERY, refine=refine), dm.search(QUERY, GALLERY, 3, refine=refine)[1]
    assert torch.equal(positions, distances.argsort(dim=1, stable=True)[:, :3])
    expected = [average_precision_score(label == LABELS[40:], -row) for label, row in zip(LABELS, distances)]
    assert dm.score(QUERY, GALLERY, refine=refine)["mAP"] == pytest.approx(np.mean(expected), abs=1e-4)
    shown = [LABELS[40:][each] for each in (positions, dm.search(QUERY, GALLERY, 3)[1])]
    at = int((shown[0] != shown[1]).any(1).argmax())
    axes = dm.show_results(QUERY, GALLERY, queries=[at], top=3, refine=refine).axes
    assert [int(each.get_title().split()[-1]) for each in axes[1:]] == shown[0][at].tolist() != shown[1][at].tolist()
    assert dm.describe_scores(refine=refine).endswith("<lambda>, QueryExpansion(neighbours=4), Reranking()]")
    assert dm.paths_at([[3, -1]]) == [[dm.paths("gallery")[3], None]]


ALL = [Whitening(dimensions=8), DatabaseAugmentation(neighbours=3), QueryExpansion(neighbours=3), Reranking(k1=8, k2=3)]


def test_a_set_that_searches_itself_counts_each_image_once():
    points, dm = POINTS[:90], d.RetrievalDataModule({"test": labelled(LABELS[:90])})
    again = points + 1e-5 * np.random.default_rng(1).normal(size=points.shape)
    for refine in (ALL[2], ALL[3], ALL[2:], ALL):
        assert dm.score(again, points, refine=refine) == pytest.approx(dm.score(points, refine=refine), abs=1e-4)
        np.testing.assert_allclose(*(dm.distances(each, points, refine=refine) for each in (again, points)), atol=1e-3)
    expected = dense_reranking.rerank(cdist(*[blended(points, points, 3, 3, 1)] * 2, "sqeuclidean"), 90, k1=8, k2=3)
    for step in ALL[1:3]:
        np.testing.assert_allclose(dm.distances(points, refine=[step, ALL[3]]), expected, atol=1e-5)


def test_queries_that_are_also_in_the_gallery_count_once():
    kit.touch(Path(), names := [f"{at}.jpg" for at in range(60)])
    rows = [f"{name},{LABELS[at]},test,{at < 20},{at >= 10}" for at, name in enumerate(names)]
    Path("list.csv").write_text("\n".join(["path,label,split,is_query,is_gallery", *rows]))
    distances = dense_reranking.rerank(cdist(*[normalize(POINTS[:60])] * 2, "sqeuclidean"), 60, k1=8, k2=3)
    others = [[other for other in range(10, 60) if other != at] for at in range(20)]
    pairs = [(LABELS[each] == LABELS[at], -distances[at, each]) for at, each in enumerate(others)]
    expected = np.mean([average_precision_score(*pair) for pair in pairs if pair[0].any()])
    found = d.RetrievalDataModule("list.csv").score(POINTS[:20], POINTS[10:60], refine=ALL[3])
    assert found["mAP"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("dm", [COSINE, EUCLIDEAN], ids=lambda dm: dm.distance)
def test_rows_without_an_answer_change_no_other_distance(dm):
    query, gallery = QUERY.copy(), GALLERY[:90].copy()
    query[3, 2], gallery[0], gallery[50, 1] = np.nan, np.nan, np.inf
    rest = np.delete(query, 3, 0), np.delete(gallery, [0, 50], 0)
    for refine in ((), ALL[3], ALL):
        found = dm.distances(query, gallery, refine=refine).numpy()
        assert np.isposinf(found[3]).all() and np.isposinf(found[:, [0, 50]]).all()
        found = np.delete(np.delete(found, 3, 0), [0, 50], 1)
        np.testing.assert_allclose(found, dm.distances(*rest, refine=refine), atol=1e-4)


@pytest.mark.parametrize("way", ["high", "medium", "all back ends"])
def test_products_are_true_float32_and_the_users_settings_stay(way, monkeypatch):
    if way == "all back ends" and not hasattr(torch.backends, "fp32_precision"):
        pytest.skip("PyTorch before 2.9")
    expected, seen = COSINE.distances(QUERY, GALLERY, refine=ALL), set()

    def watched(function):
        def call(*factors, out):
            seen.add((torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.allow_tf32, out.dtype))
            return function(*factors, out=out)

        return call

    for name in ("mm", "mv"):
        monkeypatch.setattr(torch, name, watched(getattr(torch, name)))
    with contextlib.ExitStack() as stack:
        if way == "all back ends":
            for backend in (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul):
                backend.fp32_precision = "none"
            stack.callback(setattr, torch.backends, "fp32_precision", torch.backends.fp32_precision)
            torch.backends.fp32_precision = "tf32"
        else:
            stack.callback(torch.set_float32_matmul_precision, "highest")
            torch.set_float32_matmul_precision(way)
        with pl.plugins.HalfPrecision("bf16-true").forward_context(), torch.autocast("cpu"):
            assert torch.equal(COSINE.distances(QUERY, GALLERY, refine=ALL), expected)
        assert seen == {("highest", False, torch.float32)}
        if way == "all back ends":
            assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        else:
            assert torch.get_float32_matmul_precision() == way and torch.backends.cuda.matmul.allow_tf32
    assert not torch.backends.cuda.matmul.allow_tf32


def test_what_cannot_fit_is_refused_at_once():
    huge = torch.zeros(1, 2048).expand(10**9, -1)
    for refine in (Whitening(), QueryExpansion(), DatabaseAugmentation(), Reranking()):
        assert refine.memory(3368, 15913, 2048) < 1e9
        with pytest.raises(d.SettingError, match=rf"{type(refine).__name__}\(\) for 5 queries .* needs about .* GB"):
            COSINE.search(huge[:5], huge, refine=refine)
    with pytest.raises(d.SettingError, match="A matrix of 5,000 by 1,000,000,000 distances"):
        COSINE.distances(huge[:5000], huge)


def test_a_containers_limit_counts(tmp_path):
    files = {"proc/meminfo": "MemAvailable:  9000 kB", "sys/fs/cgroup/memory.stat": "anon 1000\nfile 5"}
    for limit, free in (("max", 9_216_000), ("5000", 4000)):
        for name, text in (files | {"sys/fs/cgroup/memory.max": limit}).items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")
        assert memory.free_bytes(torch.device("cpu"), tmp_path) == free


@pytest.mark.parametrize(
    ("query", "gallery", "options", "message"),
    [
        (QUERY[0], GALLERY, {}, r"shape \[16\]. Give \[N, D\]"),
        ("photo.jpg", GALLERY, {}, "no table of numbers"),
        (QUERY[:, :3], GALLERY, {}, "Use one model"),
        (QUERY, GALLERY[:0], {}, "no rows"),
        (QUERY, GALLERY * 1e30, {}, "gallery embeddings hold values too huge"),
        (QUERY[:10], None, {}, "more than the 9 images"),
        (QUERY, GALLERY, {"refine": [Reranking(), Whitening()]}, "Put it last"),
        (QUERY, GALLERY, {"refine": Whitening}, "Give objects"),
        (QUERY, GALLERY, {"refine": "rerank"}, "Did you mean 'reranking'"),
        (QUERY, GALLERY, {"refine": "whitening:1:1:1"}, "whitening:dimensions:strength"),
        (QUERY, GALLERY, {"refine": "reranking:0"}, "k1=0"),
        (QUERY, GALLERY, {"refine": lambda query, gallery: query}, "must return"),
        (QUERY, GALLERY, {"refine": Whitening(dimensions=17)}, "only 16 directions"),
        (QUERY, GALLERY[:12], {"refine": Whitening()}, "equally far apart"),
    ],
)
def test_mistakes(query, gallery, options, message):
    with pytest.raises(d.DataModulesError, match=message):
        COSINE.search(query, gallery, **options)
