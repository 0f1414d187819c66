"""Opens every sample of a split once, in the workers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from tqdm.auto import tqdm

from datamodules.decoding.media import Media
from datamodules.decoding.watchdog import watchdog
from datamodules.errors import DataError, MediaError, StorageError
from datamodules.fields.base import Sample
from datamodules.loading.pipeline import Pipeline
from datamodules.loading.reading import CONCURRENT_READS
from datamodules.out_of_resources import checking_machine
from datamodules.samplers.feeds import Work
from datamodules.samplers.plan import Shape
from datamodules.seeds import kept_globals
from datamodules.tasks.base import DataModule
from datamodules.workers.pool import Pool

Look = Callable[[Pipeline, Sample], Any]


def distinct_splits(dm: DataModule) -> list[str]:
    """The splits that have files of their own: retrieval lets one split stand in for another."""
    catalog, splits = (
        dm.read_catalog(),
        [split for split in ("train", "test", "val", "predict", "distractors") if split in dm.read_catalog()],
    )
    listed = [split for split in splits if not catalog.is_stream(split)]
    for split in set(splits) - set(listed):
        print(f"The {split} split is a stream, so it is passed over.")
    if not dm.open_classes:
        return listed
    return [
        split for at, split in enumerate(listed) if not any(dm.paths(split) == dm.paths(other) for other in listed[:at])
    ]


def visit(pipeline: Pipeline, shape: Shape, title: str, look: Look) -> Iterator[Any]:
    """What `look` gives for each sample in turn, or the error that the sample ended in."""
    rows, size = range(len(pipeline.table)), 2 if pipeline.image.video else 32
    pool = Pool(functools.partial(_look_at_all, pipeline, look), replace(pipeline.pool, pin=False))
    works = (Work(list(rows[start : start + size]), [], shape) for start in rows[::size])
    with contextlib.closing(pool), tqdm(total=len(rows), desc=title, unit=" files") as bar:
        for results in pool.run(works):
            if isinstance(results, Exception):
                raise results
            bar.update(len(results))
            yield from results


@checking_machine
def _look_at_all(pipeline: Pipeline, look: Look, work: Work) -> list[Any]:
    def look_at(row: int) -> Any:
        sample = Sample(pipeline.table, row, 0, work.shape)
        try:
            with watchdog(pipeline.timeout):
                pipeline.open(sample)
                return checking_machine(look)(pipeline, sample)
        except StorageError:
            raise
        except (MediaError, DataError) as error:
            return error
        finally:
            if isinstance(sample.media, Media):
                sample.media.close()

    with kept_globals(), ThreadPoolExecutor(CONCURRENT_READS) as threads:
        return list((threads.map if pipeline.remote else map)(look_at, work.rows))
