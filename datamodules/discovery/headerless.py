"""What follows the path in a list without a header. Every part of it must be explained."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from datamodules.discovery.drafts import Search
from datamodules.discovery.times import has_actions
from datamodules.errors import SettingError
from datamodules.samples.schema import Source
from datamodules.storage.names import MEDIA_ENDING, stem, words
from datamodules.tables.cells import NUMBER, SEVERAL, all_match, filled, matching, shown
from datamodules.tables.table import REST, Table

RAWFRAME_LAYOUTS = ("rawframes_offset", "rawframes_multilabel")
_GAP = r"[\s,;|]+"
_SPLIT = r"(?P<split>[A-Za-z]+)"


class _Line:
    """A pattern for the rest of each line, built from its ends inwards. The label is what is left in the middle."""

    def __init__(self, cells: Any) -> None:
        self.middle, self._before, self._after = cells, "", ""

    def parts(self, before: str = "", after: str = "", rows: int | None = None) -> Any:
        return pc.extract_regex(self.middle[:rows], f"^{before}(?P<label>.*?){after}$")

    def peel(self, before: str = "", after: str = "") -> None:
        self.middle = self.parts(before, after).field("label")
        self._before, self._after = self._before + before, after + self._after

    def rules(self) -> Source:
        return {"rest": f"^{self._before}(?P<label>.*?){self._after}$"} if self._before or self._after else {}


def rest_rules(table: Table, request: Search) -> Source:
    """The rules that name the parts of a line, and those for its label and its frames."""
    if any(request.columns.values()) and request.split != "predict":
        raise SettingError(
            f"columns={dict(request.columns)} needs a header that names the path column in {table.where}. Without "
            "one, count the columns from 0, as in columns={'path': 0, 'label': 1}."
        )
    _check_first_is_path(table)
    gap = r"\s+" if table.separator == " " else rf"""["']?\s*[{table.separator or SEVERAL}] *["']?"""
    line, rules = _Line(table.columns[REST]), Source()
    if request.linked and all_match(line.middle, rf".+{MEDIA_ENDING}({_GAP}.*)?"):
        line.peel(rf"(?P<{request.linked[0]}>.+?\.[A-Za-z]\w+(?:\?\S*)?)(?:{_GAP}|$)")
    for ends in (("", rf"(?:{gap})?\b{_SPLIT}"), (_SPLIT + gap, "")) if "split" not in request.columns else ():
        if _are_splits(line.parts(*ends, rows=1), request) and _are_splits(found := line.parts(*ends), request):
            apart = all_match(line.middle, rf"(.*{gap})?\pL+({gap}.*)?")
            if apart and (len(found.field("split").unique()) > 1 or table.separator != " "):
                line.peel(*ends)
                break
    if not filled(line.middle).any() or request.target == "none" or request.columns.get("label", "") is None:
        return line.rules()
    first = table.columns["path"][0].as_py()
    if request.video and not request.is_media(first) and all_match(line.middle, rf"\d+({_GAP}-?\d+)+"):
        rules = _rawframes(table, line, request)
    elif not request.video and all_match(line.middle, rf".*\pL.*({gap}{NUMBER}){{4}}"):
        line.peel(after=rf"(?P<box>(?:{gap}[-+.\deE]+){{4}})")
        _check_explained(table, line.middle, gap, request)
    elif not (request.video and has_actions(table, REST)):
        _check_explained(table, line.middle, gap, request)
    rest = line.middle
    if request.target is None and _divides(table.where, request) and all_match(rest, "[0-3]"):
        raise table.fault(
            0,
            f"{shown(rest[0])} could be a class (set target='class') or, as the file's name suggests, a split. For "
            "splits, write train, val or test instead",
        )
    rules["label"] = "label"
    if table.separator and all_match(rest, rf"-?\d+({_GAP}-?\d+)*|"):
        if matching(rest, r".*([\t,;|]|  ).*").any():
            rules["label"] = {"column": "label", "replace": [_GAP, " "]}
    elif table.separator == "\t" and pc.match_substring(rest, "\t").true_count:
        rules["label"] = {"column": "label", "replace": ["\t", "|"]}
    return line.rules() | rules


def _check_first_is_path(table: Table) -> None:
    """What stands before the path could be a label, or only the row's number."""
    paths = table.columns["path"]
    for separator in "\t,;":
        if table.separator in ("", separator) and all_match(paths, rf"([^{separator}/]*{separator})+\S.*"):
            at = paths[0].as_py().count(separator)
            raise table.fault(
                0,
                f"{shown(paths[0])} has columns before the path, and no header says what they are. Add one, or count "
                f"them from 0, as in columns={{'path': {at}, 'label': {at + 1 if table.separator else at - 1}}}",
            )


def _divides(where: str, request: Search) -> bool:
    """Whether a file is named as `partition.txt` and `train_test_split.txt` are, and not as `train_split.txt` is."""
    named = words(stem(where))
    return not {"split", "partition"}.isdisjoint(named) and len(set(map(request.split_in, named)) - {None}) != 1


def _are_splits(found: Any, request: Search) -> bool:
    return not found.null_count and all(map(request.split_named, found.field("split").unique()[:9].to_pylist()))


def _check_explained(table: Table, rest: Any, gap: str, request: Search) -> None:
    """Several labels a row come in varying numbers. The same number in every row could be further columns."""
    spaced = table.separator == " "
    if request.target in ("multilabel", "value") or request.label_separator or (request.target == "class" and spaced):
        return
    cells = rest.filter(filled(rest)).unique()
    if not matching(cells, f".+(?:{gap}).+").all() or set(cells[:1000].to_pylist()) <= set(request.classes):
        return
    widths = np.unique(pc.count_substring_regex(cells, gap))
    if all_match(cells, f"{NUMBER}(?:(?:{gap}){NUMBER})+"):
        decimals = not request.video and all_match(cells, rf"-?\d*\.\d+(?:(?:{gap})-?\d*\.\d+)+")
        doubt = len(widths) == 1 and len(rest) > 1 and not decimals and not all_match(cells, rf"(-?[01](\.0*)?|{gap})+")
    elif spaced:  # `big cat` is a name, and so is `class 3`, but `cat 3` beside `dog 7` is two columns
        names = pc.replace_substring_regex(cells, rf"(^|\s){NUMBER}(\s+{NUMBER})*(\s|$)", "")
        mixed = all_match(cells, rf"{NUMBER}\s.*|.*\s{NUMBER}") and len(names.unique()) > 1
        doubt = mixed or all_match(cells, f".*{MEDIA_ENDING}.*")
    else:
        doubt = len(widths) == 1
    if doubt:
        row = filled(rest).argmax().item()
        raise table.fault(
            row,
            f"the path is followed by {shown(rest[row])}, and no header says what these columns are. Add one, or count "
            "them from 0, as in columns={'path': 0, 'label': 1}. If they are all labels, set target='multilabel'"
            + (", or target='class' if they are one name" if spaced else "")
            + ". If they are numbers to regress, set target='value'",
        )


def _rawframes(table: Table, line: _Line, request: Search) -> Source:
    """MMAction2 writes `folder frames label`, `folder frames label label...` and `folder first frames label`."""
    if all_match(line.middle, rf"\d+({_GAP}-?\d+){{2}}") and request.layout not in RAWFRAME_LAYOUTS:
        raise table.fault(
            0,
            f"{shown(line.middle[0])} could be `first frames label` or `frames label label`. "
            "Set layout='rawframes_offset' or layout='rawframes_multilabel'",
        )
    names = ["first_frame"] * (request.layout == "rawframes_offset") + ["frame_count"]
    line.peel("".join(rf"(?P<{name}>-?\d+)(?:{_GAP}|$)" for name in names))
    return {name: name for name in names}
