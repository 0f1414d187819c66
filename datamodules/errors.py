"""What the library raises and warns with."""

import difflib
import re
import warnings
from collections.abc import Iterable, Sequence

_LONGEST_MESSAGE = 8000


class DataModulesError(Exception):
    """Base of every error that names a cause and a fix."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(_presentable(arg) if isinstance(arg, str) else arg for arg in args))


class SettingError(DataModulesError, ValueError):
    """A setting has a value that cannot work."""


class UnknownOptionError(SettingError, TypeError):
    """A constructor was given an option that it does not have."""


class DataError(DataModulesError, ValueError):
    """The data cannot be understood, or no longer matches a checkpoint."""


class DataNotFoundError(DataError, FileNotFoundError):
    """A folder, list or listed file is missing or empty."""


class MissingFilesError(DataNotFoundError):
    """Some of a list's files are missing. `files` says where each is listed."""

    files: dict[str, str]


class NoLabelsError(DataError, SettingError):
    """The data has no labels or masks, or none where a setting says. A trained model can do without them."""


class MediaError(DataModulesError):
    """An image or video cannot be decoded, or too many could not."""


class StorageError(DataModulesError):
    """Storage stayed unreachable after every retry, or has no room. Or the machine ran out of memory or open files."""


class AccessError(StorageError):
    """The storage refused the credentials."""


class ChangedError(DataError, StorageError):
    """An archive, Parquet file or dataset is no longer the one that was indexed."""


class WorkerError(DataModulesError, RuntimeError):
    """A worker process has died."""


class DataWarning(UserWarning):
    """Something was skipped, padded or approximated."""


def warn(message: str) -> None:
    warnings.warn(_presentable(message), DataWarning, stacklevel=3)


def _presentable(message: str) -> str:
    """Messages quote the user's data, which may be huge or hold a signed URL."""
    if len(message) <= _LONGEST_MESSAGE:
        return redact(message)
    end = re.sub(r"^\S*", "", message[-600:])  # the fix, without what is left of a URL
    return f"{redact(message[:1000])} [...] {redact(end.lstrip())}"


def redact(text: str) -> str:
    """Remove passwords and signed queries from the URLs in `text`."""
    if "://" not in text:
        return text
    # The query is optional, or a word without one would be searched again from each "://" in it.
    text = re.sub(r"""(://[^\s?'"]*)(?:\?[^\s'"]*)?""", r"\1", re.sub(r"(?<=://)[^/\s?]*@", "", text))
    return re.sub(r"""\?[\w.~-]+=[^\s'"]*""", "", text)  # after a name with a space or a quote in it


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers near matches, or nothing."""
    near = difflib.get_close_matches(word, list(choices), n=3)
    return f" Did you mean {' or '.join(map(repr, near))}?" if near else ""


def some(items: Sequence[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    more = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(str(item) for item in items[:limit]) + more
