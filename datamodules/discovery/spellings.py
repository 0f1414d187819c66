"""Which labels are no class of their own: marks for a missing label, and other spellings of a class."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from datamodules.errors import DataError
from datamodules.tables.cells import MISSING, TEXT

MARK = r"-(1|100|99+)(\.0*)?"
"""The numbers that stand for no label."""
_INVISIBLE = re.compile(r"\x1b\[[0-9;]*[A-Za-z]|[\x00-\x08\x0e-\x1f\x7f-\x9f\xad\u200b\u200e\u200f\u2060\ufeff]")
_NO_LABEL = re.compile(rf"{MISSING}|#(?:VALUE|REF|NAME|DIV/0|NUM|NULL)[!?]")
_INTEGER = re.compile(r"[-+]?(0|[1-9]\d*)(\.0*)?")
_RARE = 4
"""What another label outnumbers so many times is a slip or a mark, and not its peer."""


def visible(name: str) -> str:
    """Without what no reader sees: control characters, a terminal's colours, and the choice of code points."""
    if name.isascii() and name.isprintable():
        return name
    return unicodedata.normalize("NFC", _INVISIBLE.sub("", name)).replace("\xa0", " ").replace("\u2212", "-").strip()


def missing_labels(
    counts: Sequence[Mapping[str, int]], where: str, classes: Collection[str], *, literal: bool, junk: bool
) -> set[str]:
    """The labels that mean none, from their `counts` in each split.

    If `literal`, a word that could be a name is one. With `junk`, -1 is re-identification's class for false detections.
    """
    names = {name for each in counts for name in each}
    words = {name for name in names if _NO_LABEL.fullmatch(name) and name not in classes}
    marks = {name for name in names if name[0] == "-" and re.fullmatch(MARK, name) and name not in classes}
    rest = names - words - marks
    if not all(map(_INTEGER.fullmatch, rest)):
        words = {word for word in words if classes or not _could_be_name(word, rest, literal=literal)}
    elif not classes and marks and not junk and _is_peer(marks, rest, counts, where):
        return words
    return words if junk else words | marks


def _could_be_name(word: str, names: set[str], *, literal: bool) -> bool:
    """`NA` is a class beside `EU` and `AS`, `?` beside `a` and `b`, and `none` beside `mild` and `severe`."""
    if len(word) <= 2:
        return bool(word) and (literal or 2 * sum(len(name) <= len(word) for name in names) > len(names))
    return word.lower() == "none" and (literal or any(name[:1].isupper() == word[0].isupper() for name in names))


def _is_peer(marks: set[str], rest: set[str], counts: Sequence[Mapping[str, int]], where: str) -> bool:
    """Whether -1 is a class: the other one of -1 and 1, or part of a scale."""
    numbers, mark = {float(name) for name in rest}, min(marks)
    if numbers and (min(numbers) < 0 or (numbers == {1} and float(mark) == -1)):
        return True
    # A split that has nothing but the mark is one whose labels are withheld.
    mixed = [each for each in counts if not rest.isdisjoint(each)]
    marked, *others = (sum(each.get(name, 0) for each in mixed) for name in (mark, *rest))
    if numbers == {0, 1} and float(mark) == -1 and min(others) < marked * _RARE and marked < max(others) * _RARE:
        raise DataError(
            f"The labels in {where} are -1, 0 and 1, so -1 could be a class or mean no label. For three classes, "
            f"pass classes={sorted(marks | rest, key=float)}. For two, pass classes=['0', '1']."
        )
    return False


def other_spellings(
    counts: Sequence[Mapping[str, int]],
    where: str,
    classes: Collection[str],
    *,
    literal: bool = False,
    to_keep_both: str = "set target='class'",
) -> dict[str, str]:
    """The class that each label stands for, where it differs only by letter case, spacing or a full stop."""
    totals = Counter(dict.fromkeys(classes, 0))
    for each in counts:
        totals.update(each)
    names = pa.array(totals, TEXT)
    spaced = pc.replace_substring_regex(pc.utf8_normalize(names, "NFKC"), r"(\pL\pL)\.$", r"\1")
    spaced = pc.replace_substring_regex(spaced, r"(\pL)[\s_-]+(\pN)|(.)[\s_-]+(\pL)", r"\1\3 \2\4")  # not in `1-2`
    folded = pc.if_else(pc.greater(pc.utf8_length(spaced), 2), pc.utf8_lower(spaced), names)  # `a` is not `A`
    if len(folded.unique()) == len(totals):
        return {}
    plain, alike = dict(zip(totals, spaced.to_pylist())), defaultdict(list)
    for name, key in zip(totals, folded.to_pylist()):
        alike[key].append(name)
    meant = {}
    for group in (group for group in alike.values() if len(group) > 1):
        listed = [name for name in group if name in classes]
        main = max(listed or sorted(group), key=totals.__getitem__)
        for name in (name for name in group if name != main and name not in listed):
            # ImageNet has `Cardigan` and `cardigan`, so only a rare spelling, or another split's, is surely a slip.
            common = totals[name] * _RARE > totals[main] and any(name in each and main in each for each in counts)
            if not common or len(listed) == 1 or (plain[name] == plain[main] and not literal):
                meant[name] = main
            elif not literal:
                raise DataError(
                    f"The labels {main!r} and {name!r} in {where} could be one class or two. "
                    f"If they are one, spell them alike. If not, {to_keep_both}."
                )
    return meant
