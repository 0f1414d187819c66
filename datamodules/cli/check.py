"""`datamodules check`."""

import io
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash
from omegaconf import DictConfig

from datamodules.augment.resizing import as_rgb
from datamodules.cli.config import build_datamodule
from datamodules.cli.outputs import output_path
from datamodules.cli.scan import distinct_splits, visit
from datamodules.decoding.media import Loss, Media
from datamodules.decoding.pixels import LOSSES
from datamodules.decoding.watchdog import progress
from datamodules.errors import MissingFilesError, some
from datamodules.fields.base import Sample
from datamodules.fields.objects import Boxes
from datamodules.loading.pipeline import Pipeline
from datamodules.samples.exclusions import as_line, read_names
from datamodules.samples.table import Samples
from datamodules.samples.tiles import REGION, rows_by_image
from datamodules.tasks.base import DataModule
from datamodules.writing.files import writing

_MOST_LINES = 50


def run(config: DictConfig) -> None:
    """Read everything once; report bad files, class counts and duplicates."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name need not be UTF-8
    dm = build_datamodule(config)
    path = output_path(config, "exclude.txt", (".txt",))
    dm.cache = None  # the files themselves are checked
    dm.prepare_data()
    before = read_names(dm.exclude, "exclude", dm.storage_options or {}) if dm.exclude else []
    faults = _missing(dm, before)
    splits, digests, lost = distinct_splits(dm), {}, defaultdict[Loss, dict[str, None]](dict)
    counts: dict[str, dict[str, int]] = {}
    for split in splits:
        pipeline = dm.planner.make_pipeline(split, training=False)
        table, digests[split] = pipeline.table, np.zeros(len(pipeline.table), np.uint64)
        seen = Counter[int]()
        for row, result in enumerate(visit(pipeline, dm.make_shape(training=False), split, _digest)):
            if isinstance(result, Exception):
                faults[table.path(row)] = str(result)
                continue
            digests[split][row], loss, count, labels = result
            if table.shards is not None and table.names:  # any other table has its own counts
                seen.update(np.ravel(labels).tolist())
            for kind in Loss(loss):
                lost[kind][table.path(row)] = None
            if count and count != dm.num_channels:
                faults[table.path(row)] = f"it has {count} bands, where the first file has {dm.num_channels}"
        digests[split] = _of_images(digests[split], table)
        if table.shards is None:  # or they would all be read again
            table = dm.catalog_reader.labelled(split)
            seen = Counter(dict(enumerate(table.label_counts().tolist())))
        if any((own := {name: seen[at] for at, name in enumerate(table.names)}).values()):
            counts[split] = own
    print("\n".join(f"{heading:<9}{text}" for heading, text in dm.read_catalog().understood()))
    _print_classes(dm, counts)
    for kind, files in lost.items():
        print(f"\n{len(files):,} of the files, such as {as_line(next(iter(files)))}: each {LOSSES[kind]}")
    faults = dict(_duplicates(dm, digests)) | faults
    if not faults:
        unused = dm.read_catalog().passed_over() or lost
        print("Every sample is readable, but see what is unused above." if unused else "No faults.")
        return
    print(f"\n{len(faults):,} {'fault' if len(faults) == 1 else 'faults'}:")
    print("\n".join(f"  {as_line(file)}: {cause}" for file, cause in sorted(faults.items())))
    with writing(path) as file:
        file.writelines(f"{as_line(name)}\n" for name in [*before, *sorted(faults)])
    print(f"Leave them out with datamodule.exclude={path}")
    sys.exit(1)


def _missing(dm: DataModule, excluded: list[str]) -> dict[str, str]:
    """Exclude listed files that are not there, so that the rest can be checked."""
    missing: dict[str, str] = {}
    while True:
        try:
            dm.read_catalog().splits()
            return missing
        except MissingFilesError as error:
            if not error.files.keys() - missing.keys():
                raise
            missing |= error.files
            dm.exclude = [*excluded, *missing]


def _digest(pipeline: Pipeline, sample: Sample) -> tuple[int, int, int | None, Any]:
    """Of the pixels, so that every frame is decoded and renamed or retagged copies are found. 0 for other inputs.

    With it come what the reading loses, the bands and the label.
    """
    for field in pipeline.fields.values():
        if field.column:
            field.load(sample)
        elif isinstance(field, Boxes):  # the image's size and the objects' outlines are checked as they are used
            sample.views = [pipeline.recipe.augment.evaluation_view(sample.media.whole, sample.shape.size)]
            field.follow(field.load(sample), sample.views[0])
    if not isinstance(media := sample.media, Media):
        return 0, 0, None, sample.label
    digest = xxhash.xxh3_64(str(media.size).encode())
    for frame in media.frames(range(media.count), media.whole):
        digest.update((np.ascontiguousarray(frame) if media.bands else as_rgb(frame)).data)
        progress()
    return digest.intdigest(), pipeline.recipe.pixels.scaled(media, sample.path).loss, media.bands, sample.label


def _of_images(digests: np.ndarray, table: Samples) -> np.ndarray:
    """An image's first tile gets the digest of them all, since blank tiles are alike in any image."""
    if REGION not in table.columns:
        return digests
    joined = np.zeros_like(digests)
    for rows in rows_by_image(table):
        joined[rows[0]] = xxhash.xxh3_64_intdigest(digests[rows].tobytes()) if digests[rows].all() else 0
    return joined


def _duplicates(dm: DataModule, digests: dict[str, np.ndarray]) -> Iterator[tuple[str, str]]:
    """Copies under different labels are all at fault. Of copies in different splits, the one evaluated is kept."""
    values, counts = np.unique(np.concatenate([np.zeros(1, np.uint64), *digests.values()]), return_counts=True)
    groups: dict[int, list[tuple[str, frozenset[str], str]]] = defaultdict(list)
    for split, found in digests.items():
        table = dm.read_catalog().table(split)
        repeated = np.flatnonzero(np.isin(found, values[1:][counts[1:] > 1])).tolist()
        for row in () if split in ("predict", "distractors") else repeated:
            labels = frozenset(table.names[label] for label in np.ravel(table.labels[row]) if label >= 0)
            if "start" not in table.columns or all(table.path(row) != copy[2] for copy in groups[found[row]]):
                groups[found[row]].append((split, labels, table.path(row)))  # a still video's parts are all alike
    for copies in groups.values():
        kept = min(copies, key=lambda copy: ("test", "val", "train").index(copy[0]))
        by_labels = {copy[1]: copy for copy in copies if copy[1]}
        for split, labels, path in copies:
            if other := next((copy for copy in by_labels.values() if labels and copy[1] != labels), None):
                yield (
                    path,
                    f"it is labelled {some(sorted(labels))}, but its copy {other[2]} is labelled "
                    f"{some(sorted(other[1]))}",
                )
            elif split != kept[0]:
                yield path, f"it is in {split}, and its copy {kept[2]} is in {kept[0]}"


def _print_classes(dm: DataModule, counts: dict[str, dict[str, int]]) -> None:
    names = list(dict.fromkeys(name for each in counts.values() for name in each))
    if not names:
        return
    width = min(max(5, *map(len, names)), 40)
    print(f"\n{'class':<{width}}" + "".join(f"{split:>10}" for split in counts))
    totals = {name: sum(each.get(name, 0) for each in counts.values()) for name in names}
    for name in names if len(names) <= _MOST_LINES else sorted(names, key=totals.__getitem__)[:_MOST_LINES]:
        print(f"{name:<{width}}" + "".join(f"{each.get(name, 0):>10,}" for each in counts.values()))
    if len(names) > _MOST_LINES:
        print(f"These are the smallest of {len(names):,} classes. The largest has {max(totals.values()):,}.")
    for split, each in counts.items() if not dm.open_classes else ():
        if absent := [name for name in names if not each.get(name)]:
            print(f"Missing from {split}: {some(absent, _MOST_LINES)}")
