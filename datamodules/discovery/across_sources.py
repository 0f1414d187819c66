"""What only all sources together can say: the target, each source's split, and whether two have the same people."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from datamodules.discovery.detection.columns import with_box_forms, with_spellings
from datamodules.discovery.drafts import Doubt, Draft, Found, Search, check_settled, doubt, each
from datamodules.discovery.masks import with_masks
from datamodules.discovery.name_patterns import with_folds, with_groups, with_named_classes
from datamodules.discovery.targets import infer_targets
from datamodules.errors import DataError, DataNotFoundError, SettingError, some
from datamodules.samples import rules
from datamodules.samples.schema import LOCATION, plain
from datamodules.samples.splits import cells_of, labelled


class Given(NamedTuple):
    """What was found in a part of `data`, after the split and the set that the user gave it for."""

    split: str | None
    name: str
    found: Found


def arranged(given: list[Given], request: Search) -> Found:
    parts = [part.found for part in given]
    parts = with_spellings(with_box_forms(parts, request), request) if request.objects else parts
    parts = [each(found, lambda draft: _tried(draft, request)) for found in parts]
    parts = with_targets([_without_empty(found, request) for found in parts], request)
    parts = [_equally_wide(found, request) for found in parts]
    splits: Found = {}
    for (split, name, _), found in zip(given, parts):
        if split is None:
            splits = _as_found(found, request)
        else:
            own = _pick(found, split)
            splits.setdefault(split, []).extend(draft.but(set=name if name != split else None) for draft in own)
    if unused := request.mask_folders.keys() - splits.keys() - {None}:
        raise SettingError(
            f"`masks` has the key {min(map(str, unused))!r}, but the data has only {some(list(splits))}."
        )
    splits = _with_own_people(_with_real_classes(with_named_classes(splits, request), request), request)
    for split, drafts in splits.items():
        drafts = [with_masks(draft, str(split), request, needed=len(splits) == 1) for draft in drafts]
        drafts = with_folds(with_groups(drafts, request), request) if split == "train" else drafts
        splits[split] = [_tried(draft, request) for draft in drafts]
    check_settled(splits)
    return splits


def _tried(draft: Draft, request: Search) -> Draft:
    """An error of reading that a further rule would settle is a doubt."""
    try:
        if not draft.doubts:
            request.read(draft)
    except DataError as error:
        if not hasattr(error, "offer"):
            raise
        return draft.remarking(Doubt(error.offer[0], error.offer[1:], error))
    return draft


def _without_empty(found: Found, request: Search) -> Found:
    def has_samples(draft: Draft) -> bool:
        if draft.doubts:
            return True
        samples = request.read(draft)
        return samples.stream is not None or any(
            not request.excludes(samples.store(row), samples.key(row)) for row in range(len(samples))
        )

    # Whatever says why a source is empty goes with one that stays.
    kept = {split: list(filter(has_samples, drafts)) for split, drafts in found.items()}
    empty = [draft for split in found for draft in found[split] if not any(draft is own for own in kept[split])]
    notes = [note for draft in empty for note in request.read(draft).notes if note.serious]
    kept = {split: drafts for split, drafts in kept.items() if drafts}

    def without_gone(draft: Draft) -> Draft:
        return draft.but(without=[split for split in draft.source.get("without", ()) if split in kept] or None)

    return each(kept, lambda draft: without_gone(draft).remarking(*notes))


def with_targets(parts: Sequence[Found], request: Search) -> list[Found]:
    """The label cells of all sources decide together what they mean."""
    drafts = [draft for found in parts for own in found.values() for draft in own if not draft.doubts]
    tables = {id(draft): request.read(draft) for draft in drafts if "target" not in draft.source}
    cells = {key: cells_of(table) for key, table in tables.items() if table.written is not None and len(table)}
    targets = infer_targets(
        list(cells.values()),
        target=request.target,
        separator=request.label_separator,
        classes=request.classes,
        retrieval=request.retrieval,
        cameras=any("camera" in table.columns for table in tables.values()),
        valued=any(table.values is not None for table in tables.values()),
        chosen="label" in request.columns or any(draft.published for draft in drafts),
    )
    found = {key: {"kind": target.kind} | plain(target) for key, target in zip(cells, targets)}
    return [
        each(part, lambda draft: draft.but(target=found[id(draft)]) if id(draft) in found else draft) for part in parts
    ]


def _equally_wide(found: Found, request: Search) -> Found:
    """Splits that are found together have room for as many labels a row. A checkpoint's digest counts that room."""
    several = [
        draft
        for drafts in found.values()
        for draft in drafts
        if (target := draft.source.get("target", {})).get("kind") == "multilabel" and target.get("cells") != "marks"
    ]
    widths = {id(d): labelled(d.source, request.reader).labels.shape[-1] for d in several} if len(found) > 1 else {}
    most = max(widths.values(), default=0)
    return each(found, lambda draft: draft.but(most_labels=most) if widths.get(id(draft), most) < most else draft)


def _as_found(found: Found, request: Search) -> Found:
    if None in found and "train" in found:
        raise DataError("`data` has samples with and without a split. Pass it as a mapping from splits to sources.")
    if not found:
        raise DataNotFoundError("`data` holds no samples, or `exclude` names them all.")
    found, names = with_named_classes(found, request), {split: split or "train" for split in found}
    if "query" in found and "test" in found and "gallery" not in found:  # the test set is what the queries search
        names["test"] = "gallery"
    found = dict(zip(found, _with_real_classes({names[split]: found[split] for split in found}, request).values()))
    for split in (None, "test") if request.target != "none" and "predict" not in found else ():
        if split in found and names[split] != "gallery" and not any(_has_labels(d, request) for d in found[split]):
            names[split] = "predict"

    def renamed(draft: Draft) -> Draft:
        return draft.but(without=[names[split] for split in draft.source.get("without", ())] or None)

    splits: Found = {}
    for split, drafts in each(found, renamed).items():
        splits.setdefault(names[split], []).extend(drafts)
    return splits


def _has_labels(draft: Draft, request: Search) -> bool:
    if draft.doubts:
        return bool(draft.source.keys() & {"label", "objects", "format"}) or any(
            each.key == "label" for each in draft.doubts
        )
    samples = labelled(draft.source, request.reader)
    return samples.stream is not None or bool(samples.has_target.any())


def _pick(found: Found, split: str) -> list[Draft]:
    """The user has said which split a source is, so its own idea counts only where it holds several."""
    if not found:
        raise DataNotFoundError(f"data[{split!r}] holds no samples, or `exclude` names them all.")
    if len(found) > 1 and split not in found:
        raise DataError(f"data[{split!r}] holds the splits {some(list(found))} but not {split}. Point at one of them.")
    drafts = found.get(split) or next(iter(found.values()))

    def alone(draft: Draft) -> Draft:
        """The splits that it does without may not be among the user's, so it names their sources."""
        held = [other.source for name in draft.source.get("without", ()) for other in found[name]]
        return draft.but(without=[{k: v for k, v in own.items() if k in LOCATION} for own in held] or None)

    return list(map(alone, drafts))


def _with_real_classes(splits: Found, request: Search) -> Found:
    """The folders of an unlabelled list's files are its classes, if training has several and the same."""

    def used(drafts: Sequence[Draft]) -> set[str]:
        tables = [labelled(draft.source, request.reader) for draft in drafts if not draft.doubts]
        return {table.names[label] for table in tables for label in table.used_labels()}

    def checked(draft: Draft) -> Draft:
        if not draft.implied:
            return draft
        classes = set(request.classes) or used(splits.get("train") or [draft])
        real = len(classes) > 1 and (not classes.isdisjoint(used([draft])) or "query" in splits)
        return replace(draft if real else draft.but(label=None), implied=False)

    return each(splits, checked)


def _with_own_people(splits: Found, request: Search) -> Found:
    """Each re-identification dataset numbers its own people, so where several are joined, its name goes first."""
    for together in (["train"], ["val"], ["test", "query", "gallery"]) if request.retrieval else ():
        drafts = [d for split in together for d in splits.get(split, ()) if _numbers_people(d, request)]
        if any(len(splits.get(split, ())) > 1 for split in together) and not any(draft.doubts for draft in drafts):
            changed = dict(zip(map(id, drafts), _told_apart(drafts, request)))
            splits = each(splits, lambda draft, changed=changed: changed.get(id(draft), draft))  # type: ignore[misc]
    return splits


def _numbers_people(draft: Draft, request: Search) -> bool:
    """Whether it has cameras, or folders such as `0001`."""
    if "label" not in draft.source or "camera" in draft.source or draft.doubts:
        return {"camera", "label"} <= draft.source.keys()
    names = request.read(draft).names if "files" in draft.source else []
    return bool(names) and all(map(str.isdecimal, names)) and bool(re.match(r"0\d", names[0]))


def _told_apart(drafts: list[Draft], request: Search) -> list[Draft]:
    origins = [
        draft.published or posixpath.dirname(draft.source.get("table") or draft.source["root"]) for draft in drafts
    ]
    if len(set(origins)) < 2:
        return drafts
    start = len(posixpath.commonpath([f"/{origin}" for origin in origins]).strip("/").split("/"))
    names = ["/".join(list(filter(None, origin.split("/")))[start:]) or "." for origin in origins]
    labels = [
        {**rules.steps_of(d.source["label"]), "replace": ["^([^-])", rf"{n}/\1"], "as": "names"}
        for d, n in zip(drafts, names)
    ]
    if all(draft.published for draft in drafts):
        return [draft.but(label=label, target=None) for draft, label in zip(drafts, labels)]
    owners: dict[str, str] = {}
    for draft, origin in zip(drafts, origins):
        table = labelled(draft.source, request.reader)
        for person in (table.names[label] for label in table.used_labels()):
            if person != "-1" and owners.setdefault(person, origin) != origin:
                text = (
                    f"{owners[person]} and {origin} both have a person {person}, who may be two people. Pass each "
                    "dataset's top folder, or a table whose labels tell them apart."
                )
                return [
                    d.remarking(doubt("label", [label, d.source["label"]], text)) for d, label in zip(drafts, labels)
                ]
    return drafts
