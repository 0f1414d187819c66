"""The captions of a folder or an archive: in a file beside each image, or in tables, with lists for the splits."""

from collections import defaultdict
from dataclasses import replace

from datamodules.discovery.caption_columns import TEXT_MEMBERS, with_caption_column
from datamodules.discovery.drafts import Draft, Found, Search, merge, remarking
from datamodules.discovery.folders import draft_folders
from datamodules.discovery.label_files import description, lists_among, unlisted
from datamodules.discovery.lists import draft_list
from datamodules.discovery.members import by_roles, usual_members
from datamodules.discovery.sidecars import sidecar_columns
from datamodules.errors import DataError, DataModulesError, StorageError, some
from datamodules.samples import patterns
from datamodules.samples.captions import usual_columns
from datamodules.samples.formats import member_table
from datamodules.samples.places import Listing
from datamodules.samples.table import unused
from datamodules.storage.names import normal, suffix
from datamodules.storage.stores import Store

_GLANCED = 20


def draft_captions(store: Store, samples: Listing, base: Draft, request: Search) -> tuple[Found, set[str]]:
    """With the files that were looked into."""
    folders = draft_folders(store, samples, base, request, unwrap=True)
    folders = {None: [base]} if None in folders else folders  # every shard of a set is then read by the same rules
    parts = [_by_members(store, samples, draft, split, request) for split, (draft,) in folders.items()]
    found = merge(parts)
    keys = [] if request.layout == "folders" else lists_among(store, folders, request)
    if not any(_is_captioned(draft) for drafts in found.values() for draft in drafts):
        return from_lists(store, keys, request) or found, set(keys)
    keys = [key for key in keys if list(found) == [None] and not request.split and request.split_of_file(key)]
    if "test" in found and "predict" not in found and not _is_captioned(found["test"][0]):
        found["predict"] = found.pop("test")
    return from_lists(store, keys, request, found[None][0]) if keys else found, set(keys)


def _is_captioned(draft: Draft) -> bool:
    return "caption" in draft.source


def _by_members(store: Store, samples: Listing, draft: Draft, split: str | None, request: Search) -> Found:
    """A text file goes before a record's field. Records are read only if they have something to add."""
    members = [key for key in patterns.keys_of(request.other_files(store)) if suffix(key) in (*TEXT_MEMBERS, "json")]
    keys, owned, usual = usual_members(samples, draft, members, (*TEXT_MEMBERS, "json"))
    endings, given = [kind for kind in usual if kind != "json"][:1], request.columns.get("caption")
    if "json" in usual:
        fields = member_table(store, keys[:_GLANCED], [key for key in members if suffix(key) == "json"], ()).columns
        wanted = not endings or request.kept or given not in (None, *endings) or "split" in map(normal, fields)
        endings += ["json"] * bool(wanted)
    draft = draft.but(members=endings, order="path") if endings else draft
    table = request.reader.rows(draft.source).table
    if not (given in table.columns if isinstance(given, str) else usual_columns(table.columns)):
        beside = sidecar_columns(store, request)
        if not (given in beside if isinstance(given, str) else usual_columns(beside)) and not (given and endings):
            return {split: [draft.but(members=None, order=None)]}
        draft = draft.but(sidecar="parquet" if beside else None)
    if endings and endings[0] in TEXT_MEMBERS:
        request = request.with_columns(caption=endings[0])
    found = by_roles(draft, owned, with_caption_column(request.reader.rows(draft.source).table, request))
    return {name or split: drafts for name, drafts in found.items()}


def from_lists(store: Store, keys: list[str], request: Search, whole: Draft | None = None) -> Found:
    """A table of captions for each split; or one for all, such as `whole`, and lists of each split's files."""
    tables, lists, errors = defaultdict(dict), defaultdict(dict), {}  # type: ignore[var-annotated]
    for key in keys:
        try:
            for split, (draft,) in draft_list(store, key, request).items():
                split = split or request.split_of_file(key)
                (tables if _is_captioned(draft) and whole is None else lists)[split][key] = draft
        except DataModulesError as error:
            if isinstance(error, StorageError) or request.split_of_file(key):
                raise
            errors[key] = error
    if not tables and whole is None:
        if errors:
            raise next(iter(errors.values()))
        return {}
    found: Found = {None: [whole]} if whole else {split: [_only(store, drafts)] for split, drafts in tables.items()}
    divides = list(found) == [None] and not request.split
    held = {split: _only(store, drafts) for split, drafts in lists.items() if split and divides}
    if held:
        (whole,) = found[None]
        found = {split: [draft.but(caption=None, described_by=description(whole))] for split, draft in held.items()}
        found = found if "train" in found else {"train": [whole.but(without=list(held))]} | found
        found = remarking(found, whole.doubts)
    elif len(found) > 1 and None in found:
        found = merge([{split or "train": drafts} for split, drafts in found.items()])
    used = {key for own in (*tables.values(), *(lists[split] for split in held)) for key in own}
    idle = [unused(f"{some(left)} in {store.root}, with nothing to add.")] if (left := sorted({*keys} - used)) else []
    listed = [request.reader.rows(draft.source).files for drafts in found.values() for draft in drafts]
    return remarking(found, [*idle, *unlisted(request.root or store, listed, replace(request, root=None))])


def _only(store: Store, drafts: dict[str, Draft]) -> Draft:
    """`train.txt` goes before `trainval.txt`, which only joins two others."""
    keys = [key for key in drafts if "trainval" not in normal(key)] or list(drafts)
    if len(keys) > 1:
        raise DataError(
            f"{store.root} has several files that could list one split: {some(keys, 12)}. Pass one as `data`, or a "
            "list of them to join them, with this folder as `root`."
        )
    return drafts[keys[0]]
