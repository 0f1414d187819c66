"""What a label cell means."""

import ast
import re

import numpy as np
import pytest

import datamodules as d
import kit
from miniature import ANIMALS, PHOTOS, C, column, labels, sizes, table, touch, values, write

PAIRS = ["cat|dog", "cat", "dog", "fox", "dog|fox", "fox"]


@pytest.mark.parametrize("header", ["label", "labels"])
def test_a_name_may_have_spaces(header):
    breeds = ["golden retriever", "border collie", "pug"] * 2
    dm = C(table(f"filepaths,{header}", breeds))
    assert labels(dm) == breeds and dm.read_catalog().target == "class"


@pytest.mark.parametrize(
    ("header", "spell"),
    [
        ("label", "|".join),
        ("label", ";".join),
        ("label", ",".join),
        ("labels", " ".join),
        ("label", lambda names: str(names)),
        ("label", lambda names: str(tuple(names))),
        ("label", lambda names: "{" + str(names)[1:-1] + "}"),
        ("label", lambda names: str(names).replace("'", '""')),
    ],
)
def test_several_labels_in_a_cell(header, spell):
    dm = C(table(f"path,{header}", [f'"{spell(cell.split("|"))}"' for cell in PAIRS]))
    assert labels(dm) == PAIRS and dm.classes == ["cat", "dog", "fox"] and dm.read_catalog().target == "multilabel"


def test_words_that_change_places_are_labels():
    cells = ["cat dog", "dog fox", "cat fox", "cat", "dog fox", "cat dog"]
    assert C(table("path,labels", cells)).classes == ["cat", "dog", "fox"]


@pytest.mark.parametrize(
    ("header", "cells", "separator"),
    [
        ("label", [cell.replace("|", "+") for cell in PAIRS], "+"),
        ("label", ["a;b", "c;d", "e;f"] * 2, ";"),
        ("labels", ["golden retriever", "labrador retriever", "collie", "border collie", "pug", "pug"], " "),
    ],
)
def test_doubt_shows_both_readings_and_each_works(header, cells, separator):
    name = table(f"path,{header}", cells)
    with pytest.raises(
        d.DataError, match=rf"'{header}'.*cells such as.*target='class'.*label_separator='\{separator}'"
    ):
        sizes(C(name))
    assert labels(C(name, target="class")) == cells
    assert labels(C(name, label_separator=separator)) == [cell.replace(separator, "|") for cell in cells]


def test_fractions_are_values_and_may_be_missing():
    dm = C(table("path,target", [0.25, "", 3.75, "NaN", -2.5, 7]))
    np.testing.assert_array_equal(values(dm), np.float32([0.25, np.nan, 3.75, np.nan, -2.5, 7]), strict=True)
    assert dm.classes == [] and dm.read_catalog().target == "value"


def test_several_columns_of_values_follow_their_names_in_every_split():
    train = table("path,x,y", [f"{n}.5,{n}" for n in range(6)])
    val = table("path,y,x", ["1,2", "3,4"], "val.csv")
    dm = C({"train": train, "val": val, "predict": "images"}, columns={"label": ["x", "y"]})
    assert values(dm)[1].tolist() == [1.5, 1] and values(dm, "val").tolist() == [[2, 1], [4, 3]]
    assert np.isnan(values(dm, "predict")).all() and values(dm, "predict").shape == (6, 2)


def test_target_says_what_whole_numbers_are():
    name = table("path,label", [3, 1, 2] * 2)
    assert C(name).num_classes == 4 and values(C(name, target="value")).tolist() == [3, 1, 2] * 2
    assert labels(C(name, target="none")) == [None] * 6


def test_changed_values_change_the_digest():
    digests = {C(table("path,target", [0.5, last])).read_catalog().digest("train") for last in (1.5, 2.5, 1.5)}
    assert len(digests) == 2


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (["1.1", "1.10", "1.2"] * 2, {}, "target='class'.*target='value'"),
        (['"0,5"', '"1,75"', '"2,25"'], {}, "decimal comma"),
        (["1 234.5", "2 100.25"], {}, "'1 234.5'.*one number or two"),
        (['"1,234"', '"2,100"', "7"], {"target": "value"}, "'1,234'.*without a mark for thousands"),
        ([0.5, "heavy", 2.5], {"target": "value"}, "label='heavy' for images/1.jpg, which is not a number"),
        (['"1,234"', "7"], {}, "thousands"),
        ([-2, 0, 1], {}, "'-2'.*target='class'"),
        ([0, 1, "inf"], {}, "'inf'.*not a number"),
        ([0.5, "1e+60"], {}, "too large for float32"),
        (['"{""a"": 1}"'] * 2, {}, "looks like a record"),
        (["masks/0.png", "masks/1.png"], {}, "looks like a file"),
        (['"[""a"", ""b""]"'], {"target": "class"}, "in one row, but target='class'"),
    ],
)
def test_cells_that_are_refused(cells, options, message):
    with pytest.raises(d.DataError, match=message):
        sizes(C(table("path,label", cells), **options))


def read(cells, header="label", separator=",", **options):
    """A table with a row for each cell."""
    files = [f"many/{number}.jpg" for number in range(len(cells))]
    name = table(f"path{separator}{header}", [f'"{cell}"' for cell in cells], separator=separator, files=files)
    return C(name, **({} if header in ("label", "labels") else {"columns": {"label": header}}), **options)


@pytest.mark.parametrize(
    ("cells", "separator", "expected"),
    [
        (["\u22121.5", "2.25", "?"], ",", [-1.5, 2.25, np.nan]),
        (["1,234.5", "987.25", "2,500"], ",", [1234.5, 987.25, 2500]),
        (["1,234.5", "2,100.25"], ",", [1234.5, 2100.25]),
        (["1.234,5", "2.100,25", "7,5"], ",", [1234.5, 2100.25, 7.5]),
        (["1'234.5", "\uff17.5"], ",", [1234.5, 7.5]),
        (["1\xa0234,5", "7,5", "NA"], ";", [1234.5, 7.5, np.nan]),
        (["0,05", "1,5", "2"], ",", [0.05, 1.5, 2]),
        (["1,5", "-2,25", "13"], ";", [1.5, -2.25, 13]),
        (["1,125", "2,375"], ";", [1.125, 2.375]),
    ],
)
def test_numbers_with_one_reading_are_read(cells, separator, expected):
    np.testing.assert_array_equal(values(read(cells, separator=separator)), np.float32(expected))


def test_a_rare_pair_of_class_numbers_is_no_mistake():
    assert labels(read([*"012"] * 8 + ["0 2"]))[-1] == "0|2"


def test_semicolons_do_not_turn_lists_of_classes_into_numbers():
    cells = ["0,2", "1", "1,2", "0", "2"]
    assert labels(read(cells, "labels", ";")) == [cell.replace(",", "|") for cell in cells]
    with pytest.raises(d.DataError, match="decimal comma"):
        sizes(read(cells, separator=";"))
    assert values(read(cells, separator=";", target="value")).tolist() == pytest.approx([0.2, 1, 1.2, 0, 2])


@pytest.mark.parametrize(
    ("header", "cells", "expected"),
    [
        ("age", [31, 45, 27, 60], None),
        ("label", [*range(1990, 2010)] * 2, None),
        ("rent", [400 + 35 * n for n in range(20)], None),
        ("label", [*range(5)] * 4 + [2.5], None),
        ("label", [f"{n}.5 kg" for n in range(6)], [n + 0.5 for n in range(6)]),
        ("label", [f"${n}" for n in range(20)] * 2, [*range(20)] * 2),
        ("label", ["15%", "20.5%", "2%", "1%", "11%", "3%"], [15, 20.5, 2, 1, 11, 3]),
    ],
)
def test_measurements_are_not_classes_unasked_and_each_offer_works(header, cells, expected):
    with pytest.raises(d.DataError, match=f"'{header}'.*target='class'.*target='value'"):
        sizes(read(cells, header))
    assert values(read(cells, header, target="value")).tolist() == (expected or cells)
    assert labels(read(cells, header, target="class", classes=sorted(set(cells)))) == list(map(str, cells))


@pytest.mark.parametrize(
    "cells",
    [
        [*"012"] * 8 + ["l"],
        [f"{n} cm" for n in range(4)] + [f"{n} m" for n in range(4)],
        [f"a photo of bird {n}" for n in "abcdef"],
    ],
)
def test_no_regression_is_offered_where_it_would_fail(cells):
    with pytest.raises(d.DataError, match="target='class'") as caught:
        sizes(read(cells))
    assert "'value'" not in str(caught.value) and labels(read(cells, target="class")) == cells


@pytest.mark.parametrize(
    "cells",
    [
        ["EU", "NA", "AS"],
        ["none", "mild", "severe"],
        ["a", "A", "?", "-"],
        ["Iris-A", "Iris-B", "A+", "A-", "AB-", "AB"],
        ["5 euro", "10 euro", "20 euro"] * 2,
        ["1-2", "12", "1_2"],
        ["3", "9", "1", "0"],
    ],
)
def test_names_that_only_look_like_mistakes_are_classes(cells):
    assert labels(read(cells)) == cells


@pytest.mark.parametrize(
    "odd", ["Big Cat", "big_cat", "big  cat.", "big cat\0", "\x1b[31mbig cat\x1b[0m", "big\xa0cat"]
)
def test_a_slip_of_spelling_makes_no_class(odd):
    dm = read(["big cat", "dog"] * 5 + [odd])
    assert dm.classes == ["big cat", "dog"] and labels(dm)[-1] == "big cat"


def test_spellings_are_joined_across_splits_lists_and_given_classes():
    data = {"train": table("path,label", ["föx", "dog"]), "val": table("path,label", ["Fo\u0308x", "DOG"], "val.csv")}
    assert len(C(data).classes) == 2 and C(data).read_catalog().table("val").labels.tolist() == [1, 0]
    assert labels(read(["cat|dog"] * 5 + ["Cat|N/A", "dog"], "labels"))[-2] == "cat"
    assert labels(read(["CAT", "Cat", "dog", "NA"], classes=["cat", "dog"])) == ["cat", "cat", "dog", None]


def test_two_common_spellings_may_be_two_classes():
    cells = ["Cardigan", "cardigan", "pug"] * 2
    with pytest.raises(d.DataError, match=r"'Cardigan' and 'cardigan'.*target='class'"):
        sizes(read(cells))
    assert labels(read(cells, target="class")) == labels(read(cells, classes=cells[:3])) == cells


@pytest.mark.parametrize("gap", ["NA", "n/a", "NaN", "null", "None", "?", "-", "#N/A", "#VALUE!", "<NA>"])
def test_a_word_for_a_missing_value_is_no_class_unless_it_is_listed(gap):
    assert labels(read(["cat", "dog", gap])) == ["cat", "dog", None]
    assert labels(read(["cat", "dog", gap], classes=["cat", "dog", gap])) == ["cat", "dog", gap]


def test_minus_one_beside_zero_and_one():
    cells = ["-1", "0", "1"] * 2
    with pytest.raises(d.DataError, match="-1 could be a class") as caught:
        sizes(read(cells))
    three, two = map(ast.literal_eval, re.findall(r"classes=(\[.*?\])", str(caught.value)))
    assert labels(read(cells, classes=three)) == cells and labels(read(cells, classes=two))[:3] == [None, "0", "1"]
    assert labels(read([0, 1] * 5 + [-1]))[-1] is None
    withheld = C(table("path,label,split", ["0,train", "1,train", "-1,val"] * 2))
    assert withheld.classes == ["0", "1"]


@pytest.mark.parametrize("ids", [[123456789, 123456790], [2**53 + 1, 2**53 + 2]])
@pytest.mark.parametrize("name", ["a.csv", "a.json", "pandas.csv"])
def test_large_ids_with_a_gap_stay_exact(name, ids):
    rows = [{"path": str(kit.save(path)), "label": "cat", "visit": each} for path, each in zip(PHOTOS, [*ids, None])]
    point = ".0" * (name == "pandas.csv")
    lines = [f"{row['path']},cat," + (f"{row['visit']}{point}" if row["visit"] else "") for row in rows]
    write(name, rows if name == "a.json" else ["path,label,visit", *lines])
    dm = C({"val": name}, extras=["visit"], image_size=8, num_workers=0)
    assert next(iter(dm.val_dataloader())).extras["visit"].tolist() == [*ids, -100]


def test_lists_stay_lists_and_a_wrapped_list_joins_its_field():
    touch(PHOTOS)
    choices = ["cat", {"choices": ["cat", "dog"]}, None]
    rows = [{"image": p, "label": c, "point": [n, 0.5]} for n, (p, c) in enumerate(zip(PHOTOS, choices))]
    dm = C(write("export.json", rows), extras=["point"])
    assert labels(dm) == ["cat", "cat|dog", None] and column(dm, "point") == [[0, 0.5], [1, 0.5], [2, 0.5]]


@pytest.mark.parametrize("options", [{}, {"columns": {"label": ["rust", "healthy", "scab"]}}])
def test_one_hot_columns(options):
    dm = C(table("image_id,rust,healthy,scab", ["1,0,0", "0,1,0", "0.0,0.0,1.0"] * 2), **options)
    assert dm.classes == labels(dm)[:3] == ["rust", "healthy", "scab"] and dm.read_catalog().target == "class"


def test_multi_hot_rows():
    dm = C(table(None, ["0 1 0 1", "1 0 0 0", "0 0 1 0"], "train.txt", " "))
    assert dm.num_classes == 4 and labels(dm) == ["1|3", "0", "2"]


def test_uncertain_marks_are_not_guessed():
    name = table("path,a,b", ["1,0", "-1,1", ",1"])
    with pytest.raises(d.DataError, match=r"a='-1' for images/1\.jpg"):
        sizes(C(name))
    assert labels(C(name, target="multilabel")) == ["a", "b", "b"]


def test_a_weight_beside_one_hot_columns_is_no_class():
    data = {"train": table("path,a,b", ["1,0", "0,1"]), "test": table("path,a,b,weight", ["1,0,1", "0,1,1"], "t.csv")}
    with pytest.raises(d.DataError, match=r"\['weight'\].*columns=\{'label': \['a', 'b'\]\}"):
        sizes(C(data))
    assert labels(C(data, columns={"label": ["a", "b"]}), "test") == ["a", "b"]


def test_a_files_labels_one_to_a_row():
    files = [PHOTOS[0], PHOTOS[1], PHOTOS[0]]
    with pytest.raises(d.DataError, match="with 'cat' and with 'fox'"):
        sizes(C(table("path,label", ANIMALS, files=files)))
    assert labels(C("labels.csv", target="multilabel")) == ["cat|fox", "dog"]
    for target in (None, "multilabel"):
        with pytest.raises(d.DataError, match="'Confidence' may say that a row's label is absent"):
            sizes(C(table("path,label,Confidence", ["cat,1", "dog,1", "fox,0"], files=files), target=target))


@pytest.mark.parametrize("gap", ["-1", "", "NaN", "NA", "?", "-100"])
def test_unlabelled_rows_move_no_class(gap):
    dm = C(table("path,label", [0, 1, 2, gap]))
    assert dm.read_catalog().table("train").labels.tolist() == [0, 1, 2, -1] and dm.num_classes == 3


def test_minus_one_is_a_class_beside_one_alone():
    assert C(table("path,label", [1, -1] * 3)).classes == ["-1", "1"]


def test_gaps_between_indices_warn_and_name_the_way_out():
    name = table("path,label", [17, 402, 89446] * 2)
    with pytest.warns(d.DataWarning, match=r"classes=\[17, 402, 89446\]"):
        assert C(name).num_classes == 89447
    assert C(name, classes=[17, 402, 89446]).read_catalog().table("train").labels.tolist() == [0, 1, 2] * 2


def test_a_number_means_the_folder_of_that_name():
    touch(f"train/{number}/a.jpg" for number in range(12))
    data = {"train": "train", "val": table(None, [10, 2], "val.txt", " ")}
    with pytest.warns(d.DataWarning, match=r"class '10' has the label 2.*`classes`"):
        assert labels(C(data), "val") == ["10", "2"]
    assert C(data, classes=list(range(12))).read_catalog().table("val").labels.tolist() == [10, 2]


def test_numbers_beside_padded_folders():
    touch(f"train/00{number}/a.jpg" for number in (1, 2, 3))

    def read(*numbers):
        return labels(C({"train": "train", "val": table("path,label", numbers)}), "val")

    assert read(1, 3) == read(0, 2) == ["001", "003"]
    with pytest.raises(d.DataError, match=r"numbers in the names of the class folders.*or positions"):
        read(1, 2)


@pytest.mark.parametrize("lines", [["1 fox", "2 dog", "3 cat"], ["fox,0", "dog,1", "cat,2"]])
def test_a_file_of_classes_may_number_its_lines(lines):
    assert C(table("path,label", ANIMALS), classes=write("classes.txt", lines)).classes == ["fox", "dog", "cat"]


def test_extras_have_one_type_in_all_splits():
    data = {
        "train": table("path,label,Age,code", ["cat,3,007", "dog,4,12"]),
        "val": table("path,label,Age,code", ["cat,,1"], "val.csv"),
    }
    dm = C(data, extras=["age", "id"], columns={"id": "code"})
    assert column(dm, "age") == [3.0, 4.0] and np.isnan(column(dm, "age", "val")[0])
    assert column(dm, "id") == ["007", "12"] and column(dm, "id", "val") == ["1"]
    with pytest.raises(d.SettingError, match=r"extras names \['height'\]"):
        sizes(C(data, extras=["height"]))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "regression"}, "Use one of"),
        ({"target": "class", "label_separator": "|"}, "Drop one"),
        ({"extras": [3]}, "list of names"),
        ({"columns": {"path": ["a", "b"]}}, "Only a label, caption or box takes a list"),
    ],
)
def test_settings_that_cannot_work(options, message):
    with pytest.raises(d.SettingError, match=message):
        C("photos", **options)


@pytest.mark.parametrize(("folder", "message"), [("images", "has no labels"), (".", "one class 'images'")])
def test_training_with_nothing_to_learn_warns_unless_it_is_meant(folder, message):
    touch(PHOTOS)
    with pytest.warns(d.DataWarning, match=message):
        C({"train": folder}, batch_size=2).train_dataloader()
    for options in ({"target": "none"}, {"views": 2}, {"masking": d.Masking()}):
        C({"train": folder}, batch_size=2, **options).train_dataloader()
