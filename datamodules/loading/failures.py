"""Reports bad files, and stops every rank together when there are too many."""

from datamodules.errors import MediaError, some, warn
from datamodules.loading.parcel import Parcel
from datamodules.loading.world import gather_from_ranks, sum_over_ranks

MOST_FAILURES = 20
MOST_FAILED_SHARE = 0.05


class Ledger:
    """Counts one pass. `known` holds every failure so far, so that each file is named once."""

    def __init__(self, known: dict[str, str], noticed: set[str], *, training: bool, shared: bool) -> None:
        self._known, self._noticed, self._training, self._shared = known, noticed, training, shared
        self._failed: set[str] = set()
        self._read = 0

    def enter(self, result: Parcel | Exception | None) -> int:
        """Record a step, or None at the end. Returns how many ranks have come to their end."""
        if isinstance(result, Parcel):
            self.record(result)
        error = result if isinstance(result, Exception) else None
        counts = [len(self._failed), self._read, int(error is not None), int(result is None)]
        failed, read, errors, ended = sum_over_ranks(counts) if self._shared else counts
        if errors and self._shared:
            first = next(filter(None, gather_from_ranks(error)))
            error = error or first
        if error is not None:
            raise error
        if failed > MOST_FAILURES and failed > MOST_FAILED_SHARE * read:
            examples = some([f"{path} ({self._known[path]})" for path in sorted(self._failed)], 3)
            raise MediaError(
                f"{failed:,} files have failed in {read:,} reads, past the limit of {MOST_FAILURES} files and "
                f"{MOST_FAILED_SHARE:.0%}. {examples}. Run `datamodules check` and pass its list as `exclude`."
            )
        return ended

    def record(self, parcel: Parcel) -> None:
        self._read += len(parcel.work.rows)
        self._failed.update(parcel.failures)
        for path, cause in parcel.failures.items():
            if path not in self._known:
                self._known[path] = cause
                warn(
                    f"Cannot read {path}: {cause}. "
                    + ("Another sample stands in." if self._training else "It is left out.")
                )
        for notice in set(parcel.notices) - self._noticed:
            self._noticed.add(notice)
            warn(notice)
