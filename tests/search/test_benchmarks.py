"""Re-identification and landmark benchmarks, against rankings that are spelt out in full."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from scipy.spatial.distance import cdist
from sklearn.metrics import average_precision_score

import datamodules as d
import kit
from datamodules.search import Reranking, Whitening

R = d.RetrievalDataModule


def cameras(dm, split):
    return dm.read_catalog().table(split).column("camera").tolist()


def trapezoids(hits):
    """The area under the curve of precision against recall, which starts at (0, 1)."""
    recall, precision = (
        np.append(0, hits.cumsum() / hits.sum()),
        np.append(1, hits.cumsum() / np.arange(1, len(hits) + 1)),
    )
    return (np.diff(recall) * (precision[1:] + precision[:-1]) / 2).sum()


def test_reid_scores_with_cameras_by_pattern():
    rng = np.random.default_rng(0)
    people, lenses = rng.integers(8, size=150), rng.integers(3, size=150)
    points = rng.normal(size=(8, 6))[people] + rng.normal(size=(3, 6))[lenses] + rng.normal(size=(150, 6))
    names = [f"{at:03}-{'abc'[lens]}-who{person}.jpg" for at, (person, lens) in enumerate(zip(people, lenses))]
    kit.touch(Path(), [f"{'query' if at < 30 else 'gallery'}/{name}" for at, name in enumerate(names)])
    expected = []
    for person, lens, row in zip(people, lenses, cdist(points[:30], points[30:], "cosine")):
        order = 30 + row.argsort()
        hits = people[order[(people[order] != person) | (lenses[order] != lens)]] == person
        plain = average_precision_score(hits, -np.arange(len(hits)))
        expected.append([trapezoids(hits), plain, hits.sum() / (1 + np.flatnonzero(hits)[-1])])
    dm = R(".", camera_pattern=r"-(?P<camera>[a-c])-who(?P<person>\d+)")
    scores = dm.score(points[:30], points[30:])
    assert [scores[name] for name in ("mAP", "mAP_mean", "mINP")] == pytest.approx(np.mean(expected, 0))
    assert type(scores) is dict and {type(value) for value in scores.values()} == {float}
    assert "protocol=reid" in dm.summary() and "average_precision=trapezoid (mean in mAP_mean)" in dm.summary()
    dm.average_precision = "mean"
    assert dm.score(points[:30], points[30:])["mAP_trapezoid"] == scores["mAP"]
    dm.protocol = "class"
    assert "protocol=class" in dm.summary() and dm.score(points[:30], points[30:])["mAP"] > scores["mAP_mean"]


@pytest.mark.parametrize(
    ("query", "gallery", "why"),
    [("1_cam1", "1", "no gallery image has one"), ("1", "1_cam1", "no query has one"), ("cam1", "cam1", "same one")],
)
def test_cameras_that_cannot_be_compared_are_refused_unless_there_is_only_one(query, gallery, why):
    kit.touch(Path(), [path for n in "ab" for path in (f"query/{n}/{query}.jpg", f"gallery/{n}/{gallery}.jpg")])
    points = torch.eye(2), torch.eye(2).flip(0)
    assert R(".", protocol="class").score(*points)["recall@1"] == 0
    for protocol in ("reid", None):
        if protocol or query != gallery:
            with pytest.raises(d.SettingError, match=why):
                R(".", protocol=protocol).score(*points)
        else:
            assert "protocol=class" in R(".").describe_scores()


def test_one_stray_file_does_not_change_the_protocol():
    def listed(*rows):
        kit.touch(Path(), [f"{at}.jpg" for at in range(len(rows))])
        Path("list.csv").write_text(
            "\n".join(["path,label,split,camera", *(f"{n}.jpg,{r}" for n, r in enumerate(rows))])
        )
        return R("list.csv")

    # The query is nearest to a view without a camera, then to someone else, and only then to its match.
    dm = listed("a,query,1", "a,gallery,", "b,gallery,1", "a,gallery,2")
    scores = dm.score([[1.0, 0]], [[1.0, 0], [1, 1], [1, 2]])
    assert (scores["recall@1"], scores["mAP_mean"]) == (0, 0.5)
    dm = listed(*(f"{person},{role},1" for person in "abc" for role in ("query", "gallery")), "a,gallery,2")
    with pytest.raises(d.SettingError, match="only 1 of 3 queries have a match on another camera"):
        dm.describe_scores()


def test_cameras_that_go_unused_are_mentioned():
    kit.touch(Path(), ["q.jpg", "g.jpg", "h.jpg", "x.jpg", "deep/a/cam1/track/1.jpg", "deep/a/cam2/track/1.jpg"])
    rows = ["q.jpg,a,query,1", "g.jpg,a,gallery,2", "h.jpg,a,gallery,", "x.jpg,b,gallery,"]
    Path("list.csv").write_text("\n".join(["path,label,split,camera", *rows]))
    assert "1 queries and matches have no camera" in R("list.csv").describe_scores()
    assert R("deep").samples("gallery")["camera"].to_pylist() == [1, 2]


def test_the_gallery_may_be_left_out_only_if_it_is_the_queries():
    kit.touch(Path(), [f"{split}/{name}/1.jpg" for split in ("query", "gallery") for name in "ab"])
    for call in (R(".").score, R(".").show_results):
        with pytest.raises(d.DataError, match="Give its embeddings too"):
            call(torch.eye(2))


def test_a_camera_pattern_must_fit_all_files():
    kit.touch(Path(), ["query/a/1_cam1.jpg", "query/b/1_cam1.jpg", "gallery/a/1.jpg", "gallery/b/2.jpg"])
    assert "no gallery image has one" in R(".", protocol="reid").summary()
    for options, message in (
        ({"camera_pattern": r"cam(?P<camera>\d)"}, "such as .*gallery/a/1.jpg"),
        ({"camera_pattern": r"(?P<camera>1)"}, r"no camera in gallery/b/2\.jpg"),
        ({"camera_pattern": r"view(?P<camera>\d)"}, "finds nothing in query/a"),
        ({"camera_pattern": r"cam(\d)"}, "group called camera"),
        ({"camera_pattern": r"cam("}, "not a regular expression"),
    ):
        with pytest.raises(d.DataModulesError, match=message):
            R(".", **options).score(torch.eye(2), torch.eye(2))
    assert cameras(R(".", camera_pattern=r"(?P<camera>1)", exclude=["gallery/b/2.jpg"]), "gallery") == [1]


@pytest.mark.parametrize("folder", ["{}", "mask_{}_v2"])
def test_msmt17(folder):
    Path("MSMT17").mkdir()
    for shot, (split, part) in enumerate(
        {"train": "train", "val": "train", "query": "test", "gallery": "test"}.items()
    ):
        names = [f"000{n}/000{n}_00{shot % 2}_{9 + n + shot % 2:02}_0303morning_0015_0_ex.jpg" for n in (0, 1)]
        kit.touch(Path("MSMT17", folder.format(part)), names)  # the same names, for other people
        Path(f"MSMT17/list_{split}.txt").write_text("".join(f"{name} {n}\r\n" for n, name in enumerate(names)))
    for dm in (R("."), R("MSMT17"), R({s: f"MSMT17/list_{s}.txt" for s in ("train", "val", "query", "gallery")})):
        assert dm.classes == ["train_0000", "train_0001"] and len(dm.paths("val")) == 2
        assert [(Path(path).parts[1], label) for path, label in kit.listed(dm, "query")] == [
            (folder.format("test"), label) for label in ("0000", "0001")
        ]
        assert (cameras(dm, "query"), cameras(dm, "gallery")) == ([9, 10], [10, 11])


def test_veri():
    names = [f"000{vehicle}_c0{camera:02}_00030600_0.jpg" for vehicle in (2, 5) for camera in (2, 17)]
    kit.touch(Path(), [f"image_{split}/{name}" for split in ("train", "query", "test") for name in names])
    for name in ("name_query.txt", "name_test.txt", "name_train.txt", "test_track.txt", "gt_index.txt"):
        Path(name).write_text("\n".join(names))
    dm = R(".")
    assert cameras(dm, "gallery") == [2, 17, 2, 17] and dm.classes == ["0002", "0005"]
    assert "layout veri" in dm.summary() and "protocol=reid" in dm.summary()


@pytest.fixture
def landmarks():
    """As the revisited benchmark's download lays them out."""
    rng = np.random.default_rng(0)
    truths = []
    for query in range(6):
        easy, hard, junk, _ = np.split(rng.permutation(40), [2 + query, 2 + 2 * query, 16])
        truths.append({"easy": easy.tolist(), "hard": hard.tolist(), "junk": junk.tolist(), "bbx": [0, 0, 4, 4]})
    content = {"imlist": [f"g{at}" for at in range(40)], "qimlist": [f"q{at}" for at in range(6)], "gnd": truths}
    kit.touch(Path("roxford5k/jpg"), [f"{name}.jpg" for name in content["imlist"] + content["qimlist"]])
    Path("roxford5k/gnd_roxford5k.pkl").write_bytes(pickle.dumps(content))
    more = [f"{at % 3:03}/x{at:02}.jpg" for at in range(50)]
    kit.touch(Path("revisitop1m/jpg"), more)
    Path("revisitop1m/revisitop1m.txt").write_text("\n".join(more))
    query, others = rng.normal(size=(6, 5)), rng.normal(size=(90, 5))
    for point, truth in zip(query, truths):
        others[truth["easy"]] += 2 * point
    return truths, query, others


def revisited_scores(truths, distances):
    scores = {}
    for name, good, ignored in (
        ("easy", ["easy"], ["hard"]),
        ("medium", ["easy", "hard"], []),
        ("hard", ["hard"], ["easy"]),
    ):
        rows = []
        for truth, order in zip(truths, distances.argsort(1)):
            order = [at for at in order if not any(at in truth[grade] for grade in ("junk", *ignored))]
            if (hits := np.array([any(at in truth[grade] for grade in good) for at in order])).any():
                listed = np.trim_zeros(hits, "b")
                rows.append([trapezoids(hits), listed[:1].mean(), listed[:5].mean(), listed[:60].mean()])
        scores |= dict(zip((f"{key}_{name}" for key in ("mAP", "mP@1", "mP@5", "mP@60")), np.mean(rows, 0)))
    return scores


@pytest.mark.parametrize("distance", ["cosine", "euclidean"])
def test_revisited_scores_with_and_without_distractors(landmarks, distance):
    (truths, query, others), options = landmarks, {"recall_at": [1, 5, 60], "distance": distance}
    distances, gallery, more = cdist(query, others, distance), others[:40], others[40:]
    listed = R({"query": "roxford5k", "gallery": ["roxford5k", "revisitop1m/jpg"]}, **options)
    dm = R("roxford5k", distractors="revisitop1m", **options)
    for scores, count in (
        (R("roxford5k", **options).score(query, gallery), 40),
        (listed.score(query, others), 90),
        (dm.score(query, gallery, distractors=more), 90),
        (dm.score(query, gallery, distractors=iter(np.array_split(more, 7))), 90),
    ):
        expected = revisited_scores(truths, distances[:, :count])
        assert {name: scores[name] for name in expected} == pytest.approx(expected)
    whitening = Whitening(dimensions=3).fit(gallery)
    assert dm.score(query, gallery, distractors=more, refine=Whitening(dimensions=3)) == pytest.approx(
        listed.score(query, others, refine=whitening)
    )
    assert "protocol=medium" in dm.summary() and "50 distractors" in dm.summary()
    assert sorted(R("roxford5k", distractors="revisitop1m/revisitop1m.txt").paths("distractors")) == dm.paths(
        "distractors"
    )


def test_distractors_are_never_dropped_unseen(landmarks):
    (_, query, others), dm = landmarks, R("roxford5k", distractors="revisitop1m")
    for call, message in (
        (lambda: dm.score(query, others[:40]), "must rank the 50 `distractors`"),
        (lambda: dm.metric("test"), "Pass model="),
        (lambda: dm.score(query, others[:40], distractors=others[41:]), "gave 49 embeddings"),
        (lambda: dm.score(query, others[:40], distractors=others[40:], refine=Reranking()), "whole gallery"),
        (lambda: R("roxford5k").score(query, others[:40], distractors=iter([])), "only once"),
        (lambda: R("roxford5k", distractors="roxford5k/jpg").summary(), "both in the gallery"),
    ):
        with pytest.raises(d.DataModulesError, match=message):
            call()


def test_saved_distractors_may_have_the_rows_of_unreadable_files(landmarks):
    (_, query, others), dm = landmarks, R("roxford5k", distractors="revisitop1m")
    gallery, more = others[:40], others[40:]
    expected = R("roxford5k").score(query, gallery, distractors=more[10:])
    more[:10] = np.nan
    more[9, 1:], more[9, 0] = 0, np.inf
    with pytest.warns(d.DataWarning, match="10 gallery images or distractors"):
        scores = dm.score(query, gallery, distractors=np.split(more, 5))
    distances = np.nan_to_num(cdist(query, others, "cosine"), nan=9)
    assert scores["mAP_hard"] == pytest.approx(revisited_scores(landmarks[0], distances)["mAP_hard"])
    assert scores["unanswered_gallery"] == 10 and scores["mAP"] == expected["mAP"]


def test_distractors_are_prepared_as_the_gallery_is(images):
    kit.save("more/1.jpg")
    dm = R(images, distractors="more", image_size=2, num_workers=0)
    dm.add_transform(torch.zeros_like, splits=["query", "gallery"], position="normalized")
    assert not dm.embed_split(torch.nn.Flatten(), "distractors").any()


def views(data, steps, **options):
    inputs = next(iter(R(data, eval_views=steps, image_size=16, num_workers=0, **options).query_dataloader())).inputs
    return [view[0].permute(1, 2, 0).numpy() for view in (inputs if isinstance(inputs, list) else [inputs])]


def test_a_query_crop_keeps_the_scale_of_its_image():
    image = Image.open(kit.save("images/a.png", kit.picture(0, 48, 64)))
    for grade, text in {"query": "a 8 4 40 28", "good": "a", "ok": "", "junk": ""}.items():
        Path(f"tower_1_{grade}.txt").write_text(text)
    for step, scale in (("max_side:32", 0.5), ("longer_side:32", 0.5), ("max_side:1024", 1), ("longer_side:64", 1)):
        (expected := image.crop((8, 4, 40, 28))).thumbnail((32 * scale,) * 2, reducing_gap=None)
        assert np.abs(views(".", ["box", step], normalize=False)[0] - np.array(expected, float)).mean() < 0.1
    # A product's box is all that matters of its image, so it fills the size.
    Path("list.csv").write_text("path,label,x1,y1,x2,y2\nimages/a.png,x,8,4,40,28\n")
    assert views("list.csv", ["box", "longer_side:64"])[0].shape == (48, 64, 3)


def test_own_steps_run_in_their_place():
    image = Image.open(kit.save("a/x/a.png", kit.picture(0)))
    steps = ["resize:20", "two_flip", lambda view: [view.rotate(90), ImageOps.invert(view)], "center_crop:10"]
    sides = image.resize((20, 20)), ImageOps.mirror(image.resize((20, 20)))
    expected = [each.crop((5, 5, 15, 15)) for side in sides for each in steps[2](side)]
    assert np.abs(np.array(views("a", steps, normalize=False), float) - np.array(expected)).mean() < 0.1
    turned = [lambda view: view.rotate(np.random.uniform(0, 90))]
    assert np.array_equal(views("a", turned), views("a", turned))
    with pytest.raises(d.SettingError, match="returned NoneType"):
        views("a", [lambda view: None])


def test_bgr_turns_the_users_mean_round_too():
    kit.save("a/x/a.png", pixels := kit.picture(0))
    mean, std = np.array([0.1, 0.5, 0.7]), np.array([0.2, 0.3, 0.4])
    for augment, expected in (
        (d.Augment(mean=mean.tolist(), std=std.tolist()), (pixels / 255 - mean) / std),
        (d.Augment(mean=mean.tolist()), pixels - 255 * mean),
    ):
        np.testing.assert_allclose(views("a", ["bgr"], augment=augment)[0], expected[..., ::-1], atol=1e-3)
