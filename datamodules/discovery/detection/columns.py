"""Which columns of a table hold its objects, and what the numbers of its boxes mean."""

import re
from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamodules.discovery.drafts import Doubt, Draft, Found, Search, doubt, each
from datamodules.discovery.spellings import other_spellings, visible
from datamodules.errors import SettingError, suggest
from datamodules.samples import box_forms
from datamodules.samples.annotated import upright_sizes
from datamodules.samples.box_cells import read_boxes
from datamodules.samples.formats import BOX
from datamodules.samples.label_files import objects_rule
from datamodules.samples.schema import as_list
from datamodules.storage.names import MEDIA_ENDING, normal
from datamodules.tables.cells import NUMBER, all_match, as_text, filled, is_list, is_text, matching
from datamodules.tables.table import REST, Table

_SIZES = "w|width h|height"
_BOXES = {
    "xmin|minx|x1|xtl|left ymin|miny|y1|ytl|top xmax|maxx|x2|xbr|right ymax|maxy|y2|ybr|bottom": "xyxy",
    "x0 y0 x1 y1": "xyxy",
    f"cx|xc|xcent(er|re)|cent(er|re)x cy|yc|ycent(er|re)|cent(er|re)y {_SIZES}": "cxcywh",
    f"xmin|minx|x1|x0|left ymin|miny|y1|y0|top {_SIZES}": "xywh",
    f"x y {_SIZES}": None,
    "b?box(es)?|boundingbox(es)?|rect|coordinates": None,
}
"""Patterns for the columns of a box, best first, and the form that they state."""
_OF_A_BOX = "(b?box(es)?|bndbox|boundingbox|bb)"
_OTHERS = {
    "label": "classname|categoryname|labelname labels?|class(es)?|categor(y|ies)|cls|species|tags?|objectclass|type "
    "(class|category|label)_?(ids?|index|idx) name|objectname|rectanglelabels",
    "label_id": "(class|category|label)(ids?|index|idx)",
    "crowd": "(is)?crowd|isgroupof",
    "difficult": "(is)?difficult",
    "area": "areas?",
    "shape": "segmentations?",
    "width": "(image|img)w(idth)? width",
    "height": "(image|img)h(eight)? height",
    "id": "imageid",
}
"""Patterns for each further column, best first."""
OBJECT_ROLES = ("box", *_OTHERS)
_WORDS = r"\d+|[^,;]*[^-.,;\d\s][^,;]*?"
_HEADERLESS = "a b c d class", "class a b c d", "a b c d class width height"
"""What may follow the path in a list without a header, as in RetinaNet's and SKU-110K's."""


def with_named_rest(table: Table) -> dict[str, Any]:
    """Where a number at either end could be the class, it is the one with the fewest values."""
    rest, offers = table.text(REST), []
    for names in map(str.split, _HEADERLESS) if filled(rest).any() else ():
        cells = [f"(?P<{name}>{_WORDS if name == 'class' else NUMBER})" for name in names]
        if all_match(rest, pattern := "^(?:" + r"[\s,;]+".join(cells) + ")?$"):
            objects = {"box": list("abcd"), "label": "class"} | {side: side for side in names[5:]}
            offers.append((len(pc.extract_regex(rest, pattern).field("class").unique()), pattern, objects))
    return next(({"rest": rule, "objects": objects} for _, rule, objects in sorted(offers, key=itemgetter(0))), {})


def _named(pattern: str, names: Sequence[str], prefix: str = "") -> list[str]:
    """An inner field such as `objects.bbox` goes by its own name."""
    return [name for name in names if re.fullmatch(f"{prefix}({pattern})", normal(name.rpartition(".")[2]))]


def _box_columns(names: list[str]) -> tuple[list[list[str]], str | None]:
    """The columns that could be each part of the box. `bbox_width` goes before `width`, which is the image's then."""
    for patterns, form in _BOXES.items():
        found = [
            _named(pattern, names, _OF_A_BOX)
            or _named(pattern.partition("|")[0], names) * (pattern in _SIZES.split())
            or _named(pattern, [name for name in names if "." in name])
            or _named(pattern, names)
            for pattern in patterns.split()
        ]
        if all(found):
            return found, form
    return [], None


def object_columns(table: Table, request: Search) -> tuple[dict[str, Any] | None, list[Doubt]]:
    """A source's `objects`. Of a table without boxes, it has only the images' ids, or is None."""
    given = {
        role: _given(table, role, request.columns[role]) for role in (*OBJECT_ROLES, *BOX) if role in request.columns
    }
    names, doubts = list(table.columns), []
    parts, form = _box_columns(names)
    if box := given.get("box") or [name for role in BOX for name in given.get(role, ())]:
        parts, form = [[name] for name in box], _box_columns(box)[1] if "box" in given else "xyxy"
    if not parts or given.get("box") == []:
        return {"id": "image_id"} if "image_id" in names and not _names_files(table, "image_id") else None, []
    rule: dict[str, Any] = {"box": [own[0] for own in parts]} | ({"box_format": form} if form else {})
    if not box and _named("x2", rule["box"], f"{_OF_A_BOX}?") and _named("x3", names, f"{_OF_A_BOX}?"):
        text = f"{table.where} has more points than two corners. Add the box's xmin, ymin, xmax and ymax as columns."
        doubts.append(doubt("objects", [rule], text))
    if any(name.endswith(".original_width") for name in names):  # Label Studio's records
        rule |= {"box_format": "xywh", "unit": "percent"}
    rivals = next(({"box": own} for own in parts if len(own) > 1), {})
    for role, patterns in _OTHERS.items():
        free = [name for name in names if name not in (*rule["box"], *rule.values(), *given.get("path", ()))]
        free = [name for name in free if not _names_files(table, name)] if role in ("label", "id") else free
        found = given.get(role, next(filter(None, (_named(pattern, free) for pattern in patterns.split())), []))
        rule |= {role: found[0]} if found else {}
        rivals |= {role: found} if role == "label" and len(found) > 1 else {}
    if "label" not in rule and "label" not in given and (varying := _varying(table, rule)):
        rivals["label"] = varying
    for role, own in rivals.items():
        text = f"{table.where} could have each object's {role} in {own}. Say where: columns={{{role!r}: ...}}."
        doubts.append(doubt("objects", [rule | {role: name} for name in own] if role == "label" else [rule], text))
    return rule, doubts


def named_columns(rule: dict[str, Any], table: Table) -> set[str]:
    """The columns that are about objects, and so say nothing of an image's file, split or group."""
    inner = {name.rpartition(".")[0] for name in rule.get("box", ())} - {""}
    named = {name for role, names in rule.items() if role != "id" for name in as_list(names)}
    return named | {
        name for name, cells in table.columns.items() if name.partition(".")[0] in inner and is_list(cells.type)
    }


def _given(table: Table, role: str, value: Any) -> list[str]:
    names = list(table.columns)
    wanted = [names[name] if isinstance(name, int) and name < len(names) else name for name in as_list(value)]
    if odd := [name for name in wanted if name not in names]:
        raise SettingError(
            f"columns[{role!r}]={odd[0]!r} is not in {table.where}.{suggest(str(odd[0]), names)} It has {names}."
        )
    return wanted


def _names_files(table: Table, name: str) -> bool:
    return name in table.stores or all_match(table.text(name, 5), f".*{MEDIA_ENDING}")


def _varying(table: Table, rule: dict[str, Any]) -> list[str]:
    """Columns of words that differ between the objects of one image, and so could be their classes."""
    others = [name for name in table.columns if name not in (*rule["box"], *rule.values())]
    image = next((name for name in others if _names_files(table, name)), rule.get("id") or next(iter(others), None))

    def differs(name: str) -> bool:
        cells = table.text(name, 10_000)
        if is_list(table.columns[name].type):
            return bool(matching(cells, r"(?s).*\pL\pL.*").any())
        pairs = (
            pa.table({"image": table.text(str(image), 10_000), "cell": cells}).group_by(["image", "cell"]).aggregate([])
        )
        few = len(cells.unique()) <= max(len(cells) / 2, 20) and "id" not in normal(name)
        return few and len(pairs) > len(pairs["image"].unique()) and not all_match(cells, r"\d*\.\d+|")

    return [name for name in others if name != image and differs(name)]


def _inferred(parts: list[Found]) -> list[Draft]:
    """The sources of boxes that discovery may still add to."""
    drafts = [d for found in parts for own in found.values() for d in own if not d.doubts and d.published != "manifest"]
    return [draft for draft in drafts if "box" in (objects_rule(draft.source) or {})]


def with_spellings(parts: list[Found], request: Search) -> list[Found]:
    """Where each object's class was typed, and no file lists the classes, `Car` is a slip for `car`."""
    written, counts, where = {}, list[Counter[str]](), ""
    for draft in _inferred(parts):
        table, rule = request.reader.annotated(draft.source).table, objects_rule(draft.source) or {}
        if rule.get("label") in table.columns.keys() - table.classes.keys() and "classes" not in draft.source:
            labels = read_boxes(table, rule["box"]).column(rule["label"])
            counted = pc.value_counts(as_text(labels)).to_pylist() if is_text(labels.type) else []
            written[id(draft)], where = [each["values"] for each in counted], where or table.where
            counts.append(Counter())
            for one in counted:
                counts[-1][visible(one["values"])] += one["counts"]
    meant = other_spellings(counts, where, request.classes, to_keep_both="list all classes in `classes`")

    def spelt(draft: Draft) -> Draft:
        names = {name: meant.get(visible(name), visible(name)) for name in written.get(id(draft), ())}
        names = {name: other for name, other in names.items() if name != other}
        return _stating(draft, spellings=names) if names else draft

    return [each(found, spelt) for found in parts]


def with_box_forms(parts: list[Found], request: Search) -> list[Found]:
    """The boxes of all splits decide together what their numbers mean."""
    drafts = _inferred(parts)
    changed = {id(draft): _stating(draft, box_format=request.box_format) for draft in drafts}
    voc = [draft for draft in drafts if draft.source.get("format") == "voc"]
    if any((_numbers(draft, request)[0][:, :2] == 0).any() for draft in voc):  # VOC itself counts pixels from 1
        changed |= {id(draft): _stating(changed[id(draft)], first_pixel=0) for draft in voc}
    if tables := [draft for draft in drafts if "format" not in draft.source]:
        numbers = np.concatenate([_numbers(draft, request)[0] for draft in tables])
        unit = "shares" if box_forms.are_shares(numbers) else None
        changed |= {id(draft): _stating(changed[id(draft)], unit=unit) for draft in tables}
        if unstated := [draft for draft in tables if "box_format" not in changed[id(draft)].source["objects"]]:
            forms = _fitting_forms(unstated, unit or "pixels", request)
            changed |= {id(draft): _with_form(changed[id(draft)], forms, request) for draft in unstated}
    return [each(found, lambda draft: changed.get(id(draft), draft)) for found in parts]


def _stating(draft: Draft, **rules: Any) -> Draft:
    stated = {key: rule for key, rule in rules.items() if rule is not None}
    return draft.but(objects=draft.source.get("objects", {}) | stated or None)


def _numbers(draft: Draft, request: Search) -> tuple[np.ndarray, np.ndarray]:
    """Each box as it is written, and the size of the image that it was drawn on."""
    found, rule = request.reader.annotated(draft.source), objects_rule(draft.source) or {}
    boxes = read_boxes(found.table, rule["box"])
    sizes, sideways = upright_sizes(found, rule)
    return boxes.numbers, np.where(sideways[:, None], sizes[:, ::-1], sizes)[found.images[boxes.rows]]


def _fitting_forms(drafts: list[Draft], unit: str, request: Search) -> list[str]:
    """The forms under which about as many boxes lie in their images as under the best. All, if none fits most."""
    numbers, sizes = map(np.concatenate, zip(*(_numbers(draft, request) for draft in drafts)))
    numbers, sizes = numbers[sizes[:, 0] > 0], sizes[sizes[:, 0] > 0]
    numbers = numbers * np.tile(box_forms.scales(sizes, unit), 2)
    sized = all(_named("w|width", draft.source["objects"]["box"], f"{_OF_A_BOX}?") for draft in drafts)
    forms = [form for form in box_forms.FORMS if form != "xyxy" or not sized]
    misfits = {form: (~box_forms.fit(box_forms.as_corners(numbers, form), sizes)).sum() for form in forms}
    least = min(misfits.values())
    return [form for form in forms if misfits[form] <= least * 3] if len(numbers) else forms[:1]


def _with_form(draft: Draft, forms: list[str], request: Search) -> Draft:
    rule, meanings = draft.source["objects"], " or ".join(f"{box_forms.FORMS[form]} ({form})" for form in forms)
    if "xyxy" in forms and rule.get("unit") == "shares" and len(rule["box"]) == 1:  # both ways always fit
        meanings += " or corners with y first, as TensorFlow has them (swap those yourself)"
    elif len(forms) == 1:
        return _stating(draft, box_format=forms[0])
    text = (
        f"The boxes in {', '.join(rule['box'])} of {request.reader.table(draft.source).where} could be {meanings}, "
        f"which fit the images about as well. Say which, as in box_format={forms[0]!r}."
    )
    return draft.remarking(doubt("objects", [rule | {"box_format": form} for form in forms], text))
