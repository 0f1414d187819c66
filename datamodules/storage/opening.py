"""From a path or URL to the store that serves it."""

from collections.abc import Mapping
from typing import Any

from datamodules.storage.addresses import check_length, is_url, is_web, parent_and_name
from datamodules.storage.remote import RemoteFiles
from datamodules.storage.stores import FileSystem, LocalFiles
from datamodules.storage.web import WebFiles


def open_files(location: str, options: Mapping[str, Any] | None = None) -> FileSystem:
    """The folder or URL prefix at `location`."""
    check_length(location)
    if is_url(location):
        return (WebFiles if is_web(location) else RemoteFiles)(location, options or {})
    return LocalFiles(location)


def open_parent(location: str, options: Mapping[str, Any]) -> tuple[FileSystem, str]:
    """The folder that holds `location`, and its name there."""
    check_length(location)
    parent, name = parent_and_name(location)
    return open_files(parent, options), name
