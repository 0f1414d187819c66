"""What each back end's errors mean. All are put as HTTP would put them."""

import contextlib
import email.utils
import time

_LONGEST_WAIT = 60
_GOOGLE_SAYS = {"Forbidden": 403, "Bad Request": 400}


def status_of(error: BaseException) -> int:
    """0 for a fault of the connection, or of an unknown kind."""
    cause = error.__cause__
    if isinstance(error, FileNotFoundError):
        # fsspec calls every failure to reach a web page a missing file.
        unreached = isinstance(cause, TimeoutError) or type(cause).__module__.startswith("aiohttp")
        return status_of(cause) if cause and unreached else 404
    if isinstance(error, PermissionError) or "Credentials" in type(error).__name__:
        return 403
    if isinstance(reply := getattr(cause or error, "response", None), dict):  # botocore, or s3fs on its behalf
        timed_out = reply.get("Error", {}).get("Code") == "RequestTimeout"
        status = 408 if timed_out else reply.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:  # aiohttp, Azure, and gcsfs, which gives some only in words
        stated = getattr(error, "status", None) or getattr(error, "status_code", None) or getattr(error, "code", None)
        status = stated or _GOOGLE_SAYS.get(str(error).partition(":")[0])
    return status if isinstance(status, int) and 400 <= status < 600 else 0


def asked_wait(error: BaseException) -> float:
    """The seconds that `Retry-After` gives, as a number or as a date on the server's clock."""
    headers = getattr(error, "headers", None) or {}
    asked = headers.get("Retry-After", "")
    seconds = int(asked) if asked.isdecimal() else (_moment(asked) or 0) - (_moment(headers.get("Date")) or time.time())
    return min(max(seconds, 0), _LONGEST_WAIT)


def _moment(date: str | None) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        return (parts := email.utils.parsedate_tz(date)) and email.utils.mktime_tz(parts)
    return None
