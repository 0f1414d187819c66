import dense_reranking
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.metrics import average_precision_score
from sklearn.preprocessing import normalize

import datamodules as d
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
        (QUERY, GALLERY * np.nan, {}, "gallery embeddings hold NaN"),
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
