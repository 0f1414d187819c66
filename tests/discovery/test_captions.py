import csv
import io
import json
import os
import shutil
import tarfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import datamodules as d
import kit
import serving

TEXTS = [
    ["NA", "007"],
    ['"Stop", says the sign', 'a 12" record, or two,'],
    ["一只猫 on a ковёр 🐈", "a train"],
    ["image of name.jpg", "1e+05"],
]
FILES = [f"{at}.jpg" for at in range(4)]
ALL = dict(zip(FILES, TEXTS))
FIRSTS = {file: own[:1] for file, own in ALL.items()}
ROWS = [(file, own[at]) for at in range(2) for file, own in ALL.items()]


def read(data, split="train", **options):
    rows = d.ImageTextDataModule(data, **options).samples(split).to_pylist()
    found = {os.path.basename(row["path"]): row["caption"] for row in rows}
    assert len(found) == len(rows)
    return found


def only(*numbers):
    return {FILES[at]: TEXTS[at] for at in numbers}


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text if isinstance(text, str) else json.dumps(text))


def as_csv(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


def lines(form, rows=ROWS):
    return "".join(form.format(file=file, text=text, at=at // 4) + "\n" for at, (file, text) in enumerate(rows))


@pytest.fixture(autouse=True)
def pictures():
    for file in FILES:
        kit.save(f"data/images/{file}")


TABLES = {
    "captions.txt": as_csv([("image", "caption"), *ROWS]),
    "open_clip.tsv": as_csv([("filepath", "title"), *ROWS], delimiter="\t"),
    "quoted.csv": as_csv([("file", "what it shows"), *ROWS], delimiter=";", quoting=csv.QUOTE_ALL),
    "bare.csv": as_csv(ROWS),
    "wide.csv": as_csv([("path", "caption_1", "caption_2"), *((file, *own) for file, own in ALL.items())]),
    "lists.csv": as_csv([("filename", "raw"), *((file, json.dumps(own)) for file, own in ALL.items())]),
    "pandas.csv": pd.DataFrame({"path": FILES, "captions": TEXTS}).to_csv(),
    "results.csv": "image_name| comment_number| comment\n" + lines("{file}| {at}| {text}"),
    "results_20130124.token": lines("{file}#{at}\t{text}"),
    "caption_first.tsv": lines("{text}\t{file}"),
    "spaced.txt": lines("{file} {text}"),
    "mapping.json": ALL,
    "records.json": [{"image": file, "caption": text, "image_id": file[0]} for file, text in ROWS],
    "metadata.jsonl": "\n".join(json.dumps({"file_name": f"images/{file}", "text": own}) for file, own in ALL.items()),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_gives_each_image_its_captions_exactly(name):
    write(f"data/{name}", TABLES[name])
    assert read(f"data/{name}") == read("data") == ALL


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.text("ab7 ,;|\"'\t\né").map(lambda text: f'"{text}x'), min_size=4, max_size=4), st.sampled_from(",\t;|")
)
def test_any_text_survives_a_csv_writer(texts, separator):
    write("data/t.csv", as_csv([("path", "caption"), *zip(FILES, texts)], delimiter=separator))
    assert read("data/t.csv") == {file: [text] for file, text in zip(FILES, texts)}


def test_without_a_header_or_quotes_the_caption_is_the_rest_of_the_line():
    write("data/t.txt", "0.jpg,a dog, running, barking\n1.jpg,a cat\n")
    assert read("data/t.txt") == {"0.jpg": ["a dog, running, barking"], "1.jpg": ["a cat"]}


def test_cc3m_names_its_images_by_url():
    server = serving.Server()
    try:
        for at in range(4):
            shutil.copy(f"data/images/{at}.jpg", f"photo{at}")
        write("cc3m.tsv", "".join(f"{own[0]}\t{server.url}/photo{at}\n" for at, own in enumerate(TEXTS[::-1])))
        dm = d.ImageTextDataModule({"val": "cc3m.tsv"}, num_workers=0)
        assert next(iter(dm.val_dataloader())).targets == [own[0] for own in TEXTS[::-1]]
    finally:
        server.close()


def test_objects_in_memory():
    import datasets

    paths = [f"data/images/{file}" for file in FILES]
    assert read((paths, TEXTS)) == read(pd.DataFrame({"path": paths, "caption": TEXTS})) == ALL
    rows = datasets.Dataset.from_dict({"image": paths, "sentences": [[{"raw": t} for t in own] for own in TEXTS]})
    pairs = [(kit.picture(at), own) for at, own in enumerate(TEXTS)]
    for data in (rows.cast_column("image", datasets.Image()), pairs, [{"image": x, "txt": y} for x, y in pairs]):
        dm = d.ImageTextDataModule({"val": data}, num_workers=0)
        assert dm.captions("val") == [text for own in TEXTS for text in own]
        assert next(iter(dm.val_dataloader())).targets == [own[0] for own in TEXTS]


@pytest.mark.parametrize(
    ("ending", "content", "expected"),
    [
        ("txt", lambda own: f"{own[0]}\n", FIRSTS),
        ("txt", "\r\n".join, ALL),
        ("caption", "\n\n".join, {file: ["\n\n".join(own)] for file, own in ALL.items()}),
        ("json", lambda own: {"caption": own[0], "width": 3}, FIRSTS),
        ("json", lambda own: {"captions": own}, ALL),
    ],
)
def test_a_file_beside_each_image_in_a_folder_or_a_shard(ending, content, expected):
    for at, own in enumerate(TEXTS):
        write(f"data/images/{at}.{ending}", content(own))
    with tarfile.open("shard.tar", "w") as tar:
        tar.add("data/images", "")
    assert read("data") == read("shard.tar") == expected


def test_img2datasets_shards():
    with tarfile.open("00000.tar", "w") as tar:
        for at, own in enumerate(TEXTS):
            write(f"data/images/{at}.txt", own[0])
            write(f"data/images/{at}.json", {"caption": own[0], "better": own[1], "key": str(at)})
        tar.add("data/images", "")
    pd.DataFrame({"key": list("01234"), "similarity": [0.1, 0.5, 0.5, 0.5, 0.5], "best": list("abcde")}).to_parquet(
        "00000.parquet"
    )
    assert read("00000.tar") == FIRSTS
    assert read("00000.tar", columns={"caption": "better"}) == {file: own[1:] for file, own in ALL.items()}
    best = read("00000.tar", columns={"caption": "best"}, filters=[("similarity", ">", 0.28)])
    assert best == {"1.jpg": ["b"], "2.jpg": ["c"], "3.jpg": ["d"]}


def test_splits_come_from_folders_tables_or_lists():
    write("data/captions.csv", TABLES["captions.txt"])
    write("data/val.txt", "3\n2\n1\n")
    assert (read("data"), read("data", "val")) == (only(0), only(1, 2, 3))
    for at, split in enumerate(["train", "train", "val", "test"]):
        kit.save(f"own/{split}/{at}.jpg")
        if split != "test":
            write(f"own/{split}/{at}.txt", "\n".join(TEXTS[at]))
    assert (read("own"), read("own", "val")) == (only(0, 1), only(2))
    assert len(d.ImageTextDataModule("own").paths("predict")) == 1


def test_coco_and_karpathy():
    for split, numbers in (("train", [0, 1]), ("val", [2, 3])):
        images = [{"id": at, "file_name": kit.save(f"coco/{split}2014/{at}.jpg").name} for at in numbers]
        notes = [{"image_id": at, "caption": TEXTS[at][turn]} for turn in range(2) for at in numbers]
        write(f"coco/annotations/captions_{split}2014.json", {"images": images, "annotations": notes})
        write(f"coco/annotations/instances_{split}2014.json", {"images": images, "annotations": []})
    assert (read("coco"), read("coco", "val")) == (only(0, 1), only(2, 3))
    assert read({"test": "coco/annotations/captions_val2014.json"}, "test") == only(2, 3)

    records = [
        {"filepath": f"{'val' if at > 1 else 'train'}2014", "filename": FILES[at], "split": split, "imgid": at}
        | {"sentences": [{"raw": text, "tokens": text.split(), "imgid": at} for text in TEXTS[at]]}
        for at, split in enumerate(["train", "test", "restval", "val"])
    ]
    write("coco/dataset_coco.json", {"images": records, "dataset": "coco"})
    found = [read("coco/dataset_coco.json", split) for split in ("train", "val", "test")]
    assert found == [only(0, 2), only(3), only(1)] and read("coco", layout="karpathy") == found[0]
    with pytest.raises(d.DataError, match="the files of coco and karpathy"):
        read("coco")


def test_flickr8k_as_published():
    write("data/Flickr8k_text/Flickr8k.token.txt", lines("{file}#{at}\t{text}", [*ROWS, ("9.jpg.1", "lost")]))
    write("data/Flickr8k_text/Flickr8k.lemma.token.txt", lines("{file}#{at}\tlemma"))
    for split, files in (("train", "1.jpg\n0.jpg"), ("dev", "2.jpg"), ("test", "3.jpg")):
        write(f"data/Flickr8k_text/Flickr_8k.{split}Images.txt", files)
    for data in ("data", "data/Flickr8k_text"):
        assert [read(data, split) for split in ("train", "val", "test")] == [only(0, 1), only(2), only(3)]


def test_a_filter_keeps_single_captions_and_the_rows_come_back():
    frame = pd.DataFrame(ROWS, columns=["path", "caption"]).assign(score=[1, 0, 1, 0, 1, 1, 0, 0])
    found = read(frame, root="data/images", filters=[("score", "==", 1)])
    assert found == {"0.jpg": TEXTS[0], "2.jpg": TEXTS[2][:1], "1.jpg": TEXTS[1][1:]}
    assert read(d.ImageTextDataModule(frame, root="data/images").samples("train")) == ALL


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({}, "The train split has no captions. Put a .txt file"),
        ({"t.csv": "path,title,description\n0.jpg,a,b\n"}, r"\['description', 'title'\]. Say which has the captions"),
        ({"t.tsv": lines("{file}\t{at}\t{text}")}, "has 3 columns, and no header"),
        ({"t.csv": "path,caption\n0.jpg,a dog, running\n"}, "line 2: 3 values"),
        ({"a.csv": TABLES["bare.csv"], "b.csv": TABLES["bare.csv"]}, "several files that could list one split"),
        ({"train.csv": TABLES["bare.csv"], "val.csv": TABLES["bare.csv"]}, "listed for both train and val"),
    ],
)
def test_what_is_unclear_is_refused(files, message):
    for name, text in files.items():
        write(f"data/{name}", text)
    with pytest.raises(d.DataError, match=message):
        read("data")
