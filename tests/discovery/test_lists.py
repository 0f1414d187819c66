import csv
import json

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import datamodules as d
import kit

ROWS = [("img/a 1.jpg", "007"), ("img/b.jpg", "N.A"), ("img/é.png", "big cat")]
CLEAN = "path,label\n" + "".join(f"{path},{label}\n" for path, label in ROWS)
RECORDS = [{"file_name": path, "label": label} for path, label in ROWS]
SPELLINGS = {
    "clean.csv": CLEAN,
    "semicolons.csv": CLEAN.replace(",", ";"),
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "excel.csv": "\ufeffsep=;\r\n" + CLEAN.replace(",", ";").replace("\n", ";;\r\n") + ";;;\r\n",
    "utf16.txt": CLEAN.replace(",", "\t").encode("utf-16"),
    "old_mac.csv": CLEAN.replace("\n", "\r"),
    "title.csv": "Image list, spring\n\n" + CLEAN,
    "gaps.csv": CLEAN.replace("\n", "\n\n").replace(",", " , "),
    "UPPER.CSV": CLEAN.replace("path,label", "Image Path,LABEL"),
    "windows.csv": CLEAN.replace("img/", ".\\img\\"),
    "other_machine.csv": CLEAN.replace("img/", "C:\\Users\\me\\img\\"),
    "letter_case.csv": CLEAN.replace("b.jpg", "B.JPG"),
    "ids.csv": "id,breed\na 1,007\nb,N.A\né,big cat\n",
    "index_column.csv": ",label,file\n" + "".join(f"{at},{label},{path}\n" for at, (path, label) in enumerate(ROWS)),
    "no_header.csv": CLEAN.partition("\n")[2],
    "spaces.txt": "".join(f"{path} {label}\n" for path, label in ROWS),
    "records.json": json.dumps(RECORDS, indent=1),
    "wrapped.json": json.dumps({"version": 1, "images": RECORDS}),
    "mapping.json": json.dumps(dict(ROWS)),
    "pairs_map.txt": json.dumps(ROWS),
    "lines.jsonl": "\n".join(map(json.dumps, RECORDS)),
}


@pytest.fixture(autouse=True)
def files(tmp_path):
    kit.touch(tmp_path, dict(ROWS))


def read(text, name="list.csv", **options):
    with open(name, "wb") as file:
        file.write(text if isinstance(text, bytes) else text.encode())
    return d.ClassificationDataModule(name, num_workers=0, **options)


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_list_reads_the_same_however_it_was_saved(name):
    assert kit.listed(read(SPELLINGS[name], name), "train") == ROWS


def test_parquet():
    pyarrow.parquet.write_table(pa.Table.from_pylist(RECORDS), "list.parquet")
    assert kit.listed(d.ClassificationDataModule("list.parquet"), "train") == ROWS


LABELS = st.text("aB0 ,;\"'é.-", min_size=1, max_size=6).map(str.strip).filter(bool)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(
    st.lists(LABELS, min_size=3, max_size=3),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_labels_stay_as_written(labels, delimiter, quoting):
    rows = list(zip(dict(ROWS), labels))
    with open("list.csv", "w", newline="") as file:
        csv.writer(file, delimiter=delimiter, quoting=quoting).writerows([("path", "label"), *rows])
    assert kit.listed(d.ClassificationDataModule("list.csv", target="class"), "train") == rows


def test_an_empty_cell_is_unlabelled():
    dm = read(CLEAN.replace("N.A", ""))
    assert kit.listed(dm, "train") == [ROWS[0], ("img/b.jpg", None), ROWS[2]]
    assert "1 of 3 in train have none" in dm.summary()


def test_columns_splits_and_root():
    text = "photo,kind,label,fold\na 1.jpg,x,no,Training\nb.jpg,y,no,train\né.png,y,no,Valid\n"
    dm = read(text, root="img", columns={"path": "photo", "label": "Kind", "split": "fold"})
    assert dm.classes == ["x", "y"] and kit.listed(dm, "val") == [("img/é.png", "y")]


@pytest.mark.parametrize("point", ["", ".0"])
def test_whole_numbers_are_class_indices(point):
    dm = read(f"img/b.jpg 10{point}\nimg/é.png 2{point}\n", "list.txt")
    assert dm.num_classes == 11 and dm.read_catalog().table("train").labels.tolist() == [10, 2]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", "path,tags\nimg/b.jpg,0 2\nimg/é.png,1\n"),
        ("a.txt", "img/b.jpg 0 2\nimg/é.png 1\n"),
        ("a.json", '[["img/b.jpg", [0, 2]], ["img/é.png", [1]]]'),
    ],
)
def test_several_labels(name, text):
    for path, _ in ROWS:
        kit.save(path)
    dm = read(text, name, batch_size=2, sampler=d.ShuffleSampler(shuffle=False))
    assert next(iter(dm.train_dataloader())).targets.tolist() == [[1, 0, 1], [0, 1, 0]]


def test_hugging_face_metadata(tmp_path):
    kit.touch(tmp_path / "hub", ["train/x/1.jpg", "train/2.jpg", "validation/3.jpg"])
    (tmp_path / "hub/train/metadata.csv").write_text("file_name,label\nx/1.jpg,b\n2.jpg,a\n")
    (tmp_path / "hub/validation/metadata.jsonl").write_text('{"file_name": "3.jpg", "label": "b"}\n')
    dm = d.ClassificationDataModule("hub")
    assert kit.listed(dm, "train") + kit.listed(dm, "val") == [
        ("hub/train/x/1.jpg", "b"),
        ("hub/train/2.jpg", "a"),
        ("hub/validation/3.jpg", "b"),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "img/x.jpg,a\nimg/y.jpg,a\n", "2 of the 5 files.*row 5: img/x.jpg, row 6: img/y.jpg"),
        (CLEAN.replace("N.A", "a,b"), "line 3: 3 values"),
        (CLEAN.replace("N.A", '"open'), "Check its quotes"),
        (CLEAN.encode("cp1252"), "not UTF-8.*CSV UTF-8"),
        (CLEAN.replace("label", "text"), "no column called `label`"),
        ("path,class,category\nimg/b.jpg,a,b\n", "Say which is the label"),
        ("path,label,split\nimg/b.jpg,a,tran\n", "row 2: split='tran' is not one of"),
        ("path,label\n", "lists no files"),
    ],
)
def test_doubt_gets_a_message(text, message):
    with pytest.raises(d.DataModulesError, match=message):
        read(text).paths("train")


def test_numbers_with_a_decimal_comma():
    def box(cells):
        read(f"path;label;x1;y1;x2;y2\nimg/b.jpg;a;{cells}\n")
        return d.RetrievalDataModule("list.csv").read_catalog().table("query").columns["box"].tolist()

    assert box("1,5;2;30,25;40.5") == [[1.5, 2, 30.25, 40.5]]
    for cells, message in (("1,500;2;3;4", "row 2: x1='1,500' is not a number"), (";2;3;4", "row 2: its box lacks")):
        with pytest.raises(d.DataModulesError, match=message):
            box(cells)


def test_an_id_that_fits_two_files_is_refused(tmp_path):
    kit.touch(tmp_path, ["other/b.jpg"])
    with pytest.raises(d.DataModulesError, match=r"'b' could be img/b\.jpg, other/b\.jpg"):
        read("id,label\nb,x\n").paths("train")
