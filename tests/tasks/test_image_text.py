import os
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import cases
import datamodules as d
import kit

COUNTS = [1 + at % 4 for at in range(30)]
OWNERS = np.arange(30).repeat(COUNTS)


@pytest.fixture
def frame():
    rows = [
        (str(kit.save(f"p/{at}.jpg")), f"{at} {'x' * turn}".strip()) for at in range(30) for turn in range(COUNTS[at])
    ]
    return pd.DataFrame(rows, columns=["path", "caption"])


def make(data, **settings):
    return d.ImageTextDataModule(data, **{"batch_size": 6, "image_size": 16, "num_workers": 0} | settings)


def recalls(images, texts, owners):
    """By sorting the whole matrix. A row with NaN finds nothing, and is never found."""
    near = torch.nn.functional.normalize(images.double()) @ torch.nn.functional.normalize(texts.double()).T
    right = (torch.arange(len(images))[:, None] == torch.as_tensor(owners)) & ~near.isnan()
    near, found = near.nan_to_num(-9), {}
    for name, (scores, hits) in {"image_to_text": (near, right), "text_to_image": (near.T, right.T)}.items():
        ranked = hits.gather(1, scores.argsort(dim=1, descending=True))
        found |= {f"{name}/recall@{k}": ranked[:, :k].any(1).double().mean().item() for k in (1, 5, 10)}
    return found


def noisy(owners=OWNERS):
    torch.manual_seed(0)
    images = torch.randn(owners.max() + 1, 8)
    return images, images[owners] * 3 + 4 * torch.randn(len(owners), 8)


def test_training_draws_each_caption_and_evaluation_takes_the_first(frame):
    dm, drawn = make({"train": frame, "val": frame}), Counter()
    loader = dm.train_dataloader()
    for batch in (batch for _ in range(30) for batch in loader):
        assert [int(text.split()[0]) for text in batch.targets] == batch.indices.tolist()
        drawn.update(batch.targets)
    assert drawn.keys() == set(frame["caption"]) and 2 < drawn["3 xxx"] < 15
    assert [text for _, y in dm.val_dataloader() for text in y] == list(map(str, range(30)))
    assert dm.captions("val") == frame["caption"].tolist()


@pytest.mark.parametrize("augment", [None, d.Augment(mean=0.5, std=0.5)])
def test_by_default_sides_and_colours_stay(augment):
    pixels = np.full((32, 32, 3), (0, 0, 255), np.uint8)
    pixels[:, :16] = 255, 0, 0
    x, _ = next(
        iter(
            make([(pixels, "red, then blue")] * 40, batch_size=40, normalize=False, augment=augment).train_dataloader()
        )
    )
    assert (x[..., :6].permute(0, 2, 3, 1) == torch.tensor([255, 0, 0])).all()
    assert (x[..., -6:].permute(0, 2, 3, 1) == torch.tensor([0, 0, 255])).all()
    assert len(x.unique(dim=0)) > 1


def test_a_tokenizer_runs_in_the_workers_and_is_seeded(frame):
    def tokenizer(captions):
        return {"ids": kit.tokens(captions), "pid": os.getpid(), "noise": torch.rand(len(captions))}

    here, there = (list(make(frame, tokenizer=tokenizer, num_workers=count).train_dataloader()) for count in (0, 1))
    for (_, texts), (_, own), (_, y) in zip(make(frame).train_dataloader(), here, there, strict=True):
        assert y["ids"].equal(kit.tokens(texts)) and y["noise"].equal(own["noise"]) and y["pid"] != os.getpid()


def test_show_batch_writes_the_captions_behind_the_tokens(frame):
    dm = make(frame, tokenizer=kit.tokens)
    titles = [axes.get_title() for axes in dm.show_batch().axes]
    assert titles == next(iter(make(frame).train_dataloader())).targets


def test_scores_equal_a_sort_of_the_whole_matrix(frame):
    images, texts = noisy()
    scores = make({"val": frame}).score(images, texts.numpy())
    assert scores == pytest.approx(recalls(images, texts, OWNERS)) and len(set(scores.values())) > 4

    sets = make({"test": {"few": frame[:20], "more": frame[20:]}}).score(images, texts)
    expected = {
        "few": recalls(images[:8], texts[:20], OWNERS[:20]),
        "more": recalls(images[8:], texts[20:], OWNERS[20:] - 8),
    }
    assert sets == pytest.approx({f"{name}/{key}": value for name in expected for key, value in expected[name].items()})


def test_embeddings_that_do_not_fit_are_refused(frame):
    images, texts = noisy()
    dm = make({"val": frame, "test": frame[::-1]})
    assert dm.score(images, texts, "val") == pytest.approx(recalls(images, texts, OWNERS))
    for arguments, message in [
        ((images, texts), "could be those of test or val"),
        ((texts, images), "There are 73 image embeddings .* test has 30 images"),
        ((images, texts[:30]), "test has 30 images and 73 captions"),
        ((images, texts[:, :4]), "have 8 values and the text embeddings 4"),
    ]:
        with pytest.raises(d.DataModulesError, match=message):
            dm.score(*arguments)


def test_embed_split_gives_both_in_order_and_bad_files_are_misses(frame):
    frame.loc[frame["caption"] == "4", "caption"] = ""
    os.truncate("p/7.jpg", 9)
    dm, model, kept = make({"val": frame}, tokenizer=kit.tokens), cases.Towers(), frame[frame["caption"] != ""]
    with pytest.warns(d.DataWarning, match="p/4.jpg: it has no caption|p/7.jpg"):
        images, texts = dm.embed_split(model)
    assert model.training and images.isnan().any(1).nonzero().flatten().tolist() == [4, 7]
    torch.testing.assert_close(texts, model.eval().encode_text(kit.tokens(kept["caption"])))
    torch.testing.assert_close(images[9], model.encode_image(dm.eval_transform()("p/9.jpg")[None])[0])
    with pytest.warns(d.DataWarning, match="2 images and 0 captions have no embedding"):
        scores = dm.score(images, texts)
    assert scores == pytest.approx(
        recalls(images, texts, OWNERS[kept.index]) | {"unanswered_images": 2, "unanswered_texts": 0}
    )


@pytest.mark.parametrize("kind", ["files", "parquet", "dataset"])
def test_an_images_rows_stay_on_one_side_and_are_scored_as_one_image(frame, kind):
    import datasets

    data = frame
    if kind != "files":
        rows = {"image": [{"bytes": Path(path).read_bytes(), "path": path} for path in frame["path"]]}
        rows |= {"caption": frame["caption"]} | ({"image_id": OWNERS} if kind == "dataset" else {})
        data = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())
    if kind == "parquet":
        data.to_parquet(data := "rows.parquet")
    dm = make(data, val_split=0.3)
    train, val = ({text.split()[0] for text in dm.captions(split)} for split in ("train", "val"))
    assert len(train) == 21 and len(val) == 9 and not train & val
    images, texts = noisy()
    scores = make({"val": data}).score(images if kind == "files" else images[OWNERS], texts)
    assert scores == pytest.approx(recalls(images, texts, OWNERS))


def test_other_captions_do_not_resume(frame):
    state = (loader := make(frame).train_dataloader()).state_dict()
    loader.load_state_dict(state)
    with pytest.raises(d.DataError, match="Cannot resume exactly"):
        make(frame[:-1]).train_dataloader().load_state_dict(state)


@pytest.mark.parametrize(
    "settings", [{"tokenizer": "bert"}, {"mixup": d.Mixup()}, {"classes": ["a"]}, {"tokenizer": len, "collate": len}]
)
def test_settings_that_cannot_work(settings):
    with pytest.raises(d.SettingError, match=next(iter(settings))):
        next(iter(make([(kit.picture(0), "a")] * 6, **settings).train_dataloader()))
