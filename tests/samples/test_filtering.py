import io
import json
import os
import tarfile

import pandas as pd
import pyarrow.compute as pc
import pytest

import cases
import datamodules as d
import kit
from datamodules.cli.config import build_datamodule, compose_config

GOOD = [("similarity", ">", 0.28)]


@pytest.fixture
def frame(images):
    files = sorted(images.rglob("*.jpg"))
    columns = {"path": map(str, files), "label": [f.parent.name for f in files], "split": [f.parts[-3] for f in files]}
    return pd.DataFrame(columns | {"similarity": [at * 7 % 10 / 10 for at in range(len(files))]})


def part(frame, split):
    return frame[frame["split"] == split].drop(columns="split")


def make(data, filters=GOOD, **settings):
    return d.ClassificationDataModule(data, filters=filters, batch_size=4, image_size=8, num_workers=0, **settings)


@pytest.mark.parametrize("filters", [GOOD, [("label", "in", {"bee", "dog"})], pc.field("similarity") > 0.28])
def test_it_is_as_if_the_other_rows_were_not_there(frame, filters):
    import datasets

    frame = part(frame, "train")
    frame.to_parquet("t.parquet", index=False)
    expected = make(pd.read_parquet("t.parquet", filters=filters), None, val_split=0.3)
    frame.loc[len(frame)] = ["gone.jpg", "unknown", 0.0]
    frame.to_csv("t.csv", index=False)
    frame.to_json("t.jsonl", orient="records", lines=True)
    for data in ("t.parquet", "t.csv", "t.jsonl", frame):
        dm = make(data, filters, val_split=0.3)
        assert dm.classes == expected.classes and len(dm.train_dataloader()) == len(expected.paths("train")) // 4
        assert all(dm.samples(split) == expected.samples(split) for split in ("train", "val"))
    dm = make(datasets.Dataset.from_pandas(frame.rename(columns={"path": "image"})), filters)
    assert sum(dm.class_counts) == len(expected.paths("train")) + len(expected.paths("val"))


@pytest.mark.parametrize("place", ["json", "parquet"])
def test_shards_are_filtered_by_their_members_or_by_the_table_beside_them(frame, place):
    frame = part(frame, "train").assign(key=[f"{at:05}" for at in range(29)])
    for shard in range(3):
        rows = frame[shard::3]
        with tarfile.open(f"{shard}.tar", "w") as tar:
            for row in rows.itertuples():
                tar.add(row.path, f"{row.key}.jpg")
                members = {"cls": row.label, "json": json.dumps({"similarity": row.similarity})}
                for ending in members.keys() & {"cls", place}:
                    info = tarfile.TarInfo(f"{row.key}.{ending}")
                    info.size = len(members[ending])
                    tar.addfile(info, io.BytesIO(members[ending].encode()))
        if place == "parquet":  # in another order, and with a download that failed
            pd.concat([rows[::-1], rows[:1].assign(key="9")])[["key", "similarity"]].to_parquet(f"{shard}.parquet")
    kept = frame[frame["similarity"] > 0.8]
    found = [
        (os.path.basename(p), label) for p, label in kit.listed(make("*.tar", [("similarity", ">", 0.8)]), "train")
    ]
    assert sorted(found) == [(f"{row.key}.jpg", row.label) for row in kept.itertuples()]


def test_a_table_beside_class_folders_gives_the_columns_and_loses_no_image(frame, images):
    os.mkdir("own")
    for name in kit.CLASSES:
        os.symlink(images / "train" / name, f"own/{name}")
    frame = part(frame, "train")
    frame.assign(path=frame["path"].str.extract(r"(\w+/\w+.jpg)")[0]).drop(columns="label").to_csv("own/scores.csv")
    assert make("own").class_counts == frame[frame["similarity"] > 0.28].groupby("label").size().tolist()


def test_no_score_covers_less_without_a_word(frame):
    train, val = part(frame, "train"), part(frame, "val")
    kept = [int((each["similarity"] > 0.28).sum()) for each in (train, val)]

    def counts(dm):
        return [len(dm.paths(split)) for split in ("train", "val")]

    with pytest.warns(d.DataWarning, match=f"keeps {kept[1]} of the 11 rows of val. Results cover only those"):
        assert counts(make(frame)) == kept
    assert counts(make(frame, {"train": GOOD, "val": GOOD})) == kept
    for dm in (make(frame, {"train": GOOD}), make({"train": train, "val": val.drop(columns="similarity")})):
        assert counts(dm) == [kept[0], 11]
        assert f"keeps {kept[0]} of the 29 rows of train" in dm.summary() and "val is not filtered" in dm.summary()

    mixed = {"train": {"web": train, "clean": val.drop(columns="similarity")}}
    assert len(make(mixed, {"train": {"web": GOOD}}).paths("train")) == kept[0] + 11
    for data, filters, message in [
        (mixed, GOOD, "the column 'similarity', which the DataFrame lacks"),
        ({"val": val}, [("simlarity", ">", 0)], "Did you mean 'similarity'"),
        (frame, [("split", "==", "train")], "None of the 11 rows of val"),
        (frame, {"trian": GOOD}, "Did you mean 'train'"),
        (mixed, {"train": {"www": GOOD}}, "'train/www', but the data has only clean, web"),
        (os.path.dirname(train["path"][0]), GOOD, "It has no columns"),
    ]:
        with pytest.raises(d.DataModulesError, match=message):
            make(data, filters).summary()


def test_a_checkpoint_keeps_the_filters_and_its_held_out_samples(frame, images):
    part(frame, "train").to_csv("t.csv", index=False)
    dm, trainer = make("t.csv", [*GOOD, ("label", "not in", {"ant"})], val_split=0.3), cases.trainer(max_steps=1)
    trainer.fit(cases.Recorder(), dm)
    trainer.save_checkpoint("m.ckpt")
    load = d.ClassificationDataModule.load_from_checkpoint
    assert load("m.ckpt").paths("val") == dm.paths("val") and load("m.ckpt").paths("train") == dm.paths("train")
    assert load("m.ckpt", data=images / "val" / "bee").filters is None

    looser = load("m.ckpt", filters=[("label", "!=", "ant")])
    with pytest.warns(d.DataWarning, match="filters were .*, so val has only the samples that were held out"):
        looser.val_dataloader().__iter__().__next__()
    assert looser.paths("val") == dm.paths("val")
    with pytest.raises(d.DataError, match="Cannot resume exactly"):
        changed = make("t.csv", [("label", "!=", "ant")], val_split=0.3)
        cases.trainer(max_steps=2).fit(cases.Recorder(), changed, ckpt_path="m.ckpt")


def test_the_command_takes_them(frame):
    part(frame, "train").to_csv("t.csv", index=False)
    config = compose_config(
        ["datamodule.data=t.csv", "datamodule.filters=[[similarity,'>',0.28],[label,in,[bee,cat]]]"]
    )
    expected = part(frame, "train").query("similarity > 0.28 and label in ['bee', 'cat']")["path"].tolist()
    assert build_datamodule(config).paths("train") == expected
