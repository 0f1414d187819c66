"""Opens every sample of a split once, in the workers."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from tqdm.auto import tqdm

from datamodules.base import DataModule
from datamodules.decoding.media import Media
from datamodules.errors import MediaError
from datamodules.loading.feeds import Work
from datamodules.loading.opening import Opener
from datamodules.loading.reading import CONCURRENT_READS
from datamodules.loading.watchdog import watchdog
from datamodules.loading.workers import Pool
from datamodules.supply import SplitSupplier

Look = Callable[[Any, Callable[[], object]], Any]
"""Takes the opened sample, and a function to call whenever it has made progress."""


def distinct_splits(dm: DataModule) -> list[str]:
    """The splits that have files of their own: retrieval lets one split stand in for another."""
    catalog, splits = dm._catalog, [split for split in ("train", "test", "val", "predict") if split in dm._catalog]
    listed = [split for split in splits if not catalog.is_stream(split)]
    for split in set(splits) - set(listed):
        print(f"The {split} split is a stream, so it is passed over.")
    if not dm._open_classes:
        return listed
    return [
        split for at, split in enumerate(listed) if not any(dm.paths(split) == dm.paths(other) for other in listed[:at])
    ]


def visit(supplier: SplitSupplier, opener: Opener, look: Look | None = None) -> Iterator[Any]:
    """What `look` gives for each sample in turn, or the MediaError that it ended in."""
    dm, rows = supplier.dm, range(len(opener.samples))
    size, shape = 2 if opener.video else 32, dm._shape(training=False)
    pool = Pool(_Visitor(opener, look, dm.timeout), replace(supplier.pool_options(), pin=False))
    works = (Work(list(rows[start : start + size]), [], shape) for start in rows[::size])
    with (
        contextlib.closing(pool),
        tqdm(total=len(rows), desc=supplier.split, unit=f" {dm._request().noun}") as progress,
    ):
        for results in pool.run(works):
            if isinstance(results, Exception):
                raise results
            progress.update(len(results))
            yield from results


@dataclass
class _Visitor:
    opener: Opener
    look: Look | None
    timeout: float | None

    def __call__(self, work: Work) -> list[Any]:
        if any(store.remote for store in self.opener.samples.stores):
            with ThreadPoolExecutor(CONCURRENT_READS) as threads:
                return list(threads.map(self._one, work.rows))
        return list(map(self._one, work.rows))

    def _one(self, row: int) -> Any:
        media = None
        try:
            with watchdog(self.timeout) as restart:
                restart()
                media = self.opener.open(row)
                return self.look and self.look(media, restart)
        except MediaError as error:
            return error
        finally:
            if isinstance(media, Media):
                media.close()
