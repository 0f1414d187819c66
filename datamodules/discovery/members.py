"""Files beside each sample that have its name and hold its label, as WebDataset's `.cls` and `.json` members do."""

from collections import Counter

from datamodules.discovery.drafts import Draft, Found, Search
from datamodules.discovery.lists import field_rules, split_cells
from datamodules.discovery.roles import find_roles
from datamodules.errors import DataError, some
from datamodules.samples import patterns
from datamodules.samples.formats import companions_of, member_table
from datamodules.samples.places import Listing
from datamodules.storage.names import suffix
from datamodules.storage.stores import Store
from datamodules.tables.cells import filled

_LABELS = ("cls", "label", "class")
_GLANCED = 20


def with_members(store: Store, samples: Listing, draft: Draft, request: Search) -> Found:
    """Nothing if most samples have no such file, or if those have nothing that is asked for."""
    members = [key for key in patterns.keys_of(request.other_files(store)) if suffix(key) in ("cls", "json")]
    if not members:
        return {}
    keys, found, endings = usual_members(samples, draft, members, ("cls", "json"))
    asked = request.kept or request.columns.get("label")
    if "cls" in endings and not asked:
        endings = ["cls"]
    elif endings and not asked:
        first = member_table(store, keys[:_GLANCED], members, ())
        endings = endings if request.target != "none" and first.columns.keys() & set(_LABELS) else []
    if not endings or (request.target == "none" and not request.kept):
        return {}
    draft = draft.but(members=endings, order="path", label=None)
    table = request.reader.rows(draft.source).table
    usual = ("cls",) if "cls" in endings else ("label", "cls", "class")
    label = next((name for name in usual if name in table.columns and filled(table.text(name)).any()), None)
    if label and "label" not in request.columns and not (labelled := filled(table.text(label))).all():
        bare = [key for key, has in zip(keys, labelled) if not has and not request.excludes(store, key)]
        if bare:
            raise DataError(f"{store.root} has no .{endings[0]} label for {some(bare)}. Add them, or `exclude` those.")
    return by_roles(draft, found, request.with_columns(label=label))


def usual_members(
    samples: Listing, draft: Draft, members: list[str], endings: tuple[str, ...]
) -> tuple[list[str], dict[str, list[str]], list[str]]:
    """The draft's samples, the members of each, and those of the `endings` that most samples have."""
    keys = sorted(patterns.keys_of(patterns.select(samples, [draft.source.get("files", "**")])))
    found = companions_of(keys, members)
    counts = Counter(kind for own in found.values() for kind in set(map(suffix, own)))
    return keys, found, [kind for kind in endings if counts[kind] * 2 > len(keys)]


def by_roles(draft: Draft, members: dict[str, list[str]], request: Search) -> Found:
    """With the fields and the splits that the columns of its `members` give."""
    table = request.reader.rows(draft.source).table
    # A record often says where in its source a clip was cut from.
    roles = find_roles(table, request.with_columns(path=None, start=None, end=None))
    draft = draft.but(**field_rules(roles, request))
    draft = draft.remarking(*(each for each in roles.doubts if each.key == "caption"))
    if "group" not in draft.source and max(Counter(m for own in members.values() for m in own).values(), default=0) > 1:
        draft = draft.but(group={"pattern": r"^(?P<group>(?:.*/)?[^/.]+)"})  # several images of one sample
    splits = split_cells(table, roles.named.get("split"), request)
    return {
        split: [draft.but(rows={"column": roles.named["split"], "is": cells}) if split else draft]
        for split, cells in splits.items()
    }
