"""List directories and detect changed files, with as few requests as the storage allows."""

import errno
import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from agespan.common.errors import InputError
from agespan.common.storage.paths import StoragePath, Url, is_url

MAX_DEPTH = 16

PathParts = tuple[str, ...]
"""The components of a relative path."""
_FileInfo = Mapping[str, Any]
"""fsspec's metadata of a file or directory. Its keys depend on the file system."""

_IGNORED_NAMES = ("__macosx", "@eadir", "thumbs.db", "desktop.ini")
_INACCESSIBLE_FILE_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EACCES, errno.ELOOP)
# `ListingCache.get_size` requires that "size" is first.
_VERSION_FIELDS = ("size", "ETag", "etag", "generation", "mtime", "modify", "last_modified", "modification_time")


def is_visible_name(name: str) -> bool:
    """Return False for hidden files, and for the metadata that file browsers and archivers create."""
    return not name.startswith(".") and name.lower() not in _IGNORED_NAMES


def list_entry_names(directory: StoragePath) -> set[str]:
    """Return the names of the files and subdirectories in `directory`, or an empty set if it does not exist."""
    with suppress(FileNotFoundError, NotADirectoryError):
        if isinstance(directory, Path):
            return set(os.listdir(directory))  # noqa: PTH208
        return set(_list_remote_entries(directory))
    return set()


def list_visible_names(directory: StoragePath) -> set[str]:
    """Return the names from `list_entry_names` that satisfy `is_visible_name`."""
    return {name for name in list_entry_names(directory) if is_visible_name(name)}


def list_files_recursively(directory: Url) -> dict[PathParts, _FileInfo]:
    """Return the metadata of every file below `directory`, including hidden files, by relative path."""
    with directory.open_filesystem() as (filesystem, directory_path):
        info_by_path = filesystem.find(directory_path, detail=True)
    prefix = directory_path.rstrip("/") + "/"
    info_by_parts = {}
    for path, info in info_by_path.items():
        # The web consoles of object stores represent an empty directory as an object whose name ends in a slash.
        if path.startswith(prefix) and not path.endswith("/"):
            parts = tuple(path.removeprefix(prefix).split("/"))
            info_by_parts[parts] = info
    return info_by_parts


def _list_remote_entries(directory: Url) -> dict[str, _FileInfo]:
    """Return the metadata of the files and subdirectories in `directory`, by name."""
    with directory.open_filesystem() as (filesystem, directory_path):
        info_by_path = {info["name"].rstrip("/"): info for info in filesystem.ls(directory_path, detail=True)}
    info_by_path.pop(directory_path.rstrip("/"), None)
    return {path.rpartition("/")[2]: info for path, info in info_by_path.items()}


class ListingCache:
    """Caches the listings of remote directories, so that a million files do not need a million requests.

    Local files are never cached.
    """

    def __init__(self) -> None:
        self._versions_by_directory: dict[str, dict[str, str]] = {}
        """By the directory's URL, and then by file name."""

    def list_files(self, directory: StoragePath) -> list[PathParts]:
        """Return the sorted relative paths of the visible files below `directory`.

        Raise InputError if subdirectories are nested more than `MAX_DEPTH` deep.
        """
        if isinstance(directory, Path):
            return list(_walk_local_directory(str(directory), ()))
        info_by_parts = list_files_recursively(directory)
        visible_files = sorted(parts for parts in info_by_parts if all(map(is_visible_name, parts)))
        versions_by_directory = defaultdict[str, dict[str, str]](dict)
        for parts in visible_files:
            parent_parts = parts[:-1]
            _check_depth(str(directory.joinpath(*parts)), parent_parts)
            parent_url = str(directory.joinpath(*parent_parts))
            versions_by_directory[parent_url][parts[-1]] = _format_version(info_by_parts[parts])
        self._versions_by_directory |= versions_by_directory
        return visible_files

    def get_version(self, path: str) -> str | None:
        """Return a string that changes whenever the file at `path` does, or None if there is no such file."""
        if not is_url(path):
            return _get_local_version(path)
        parent_url, _, name = path.rpartition("/")
        if parent_url not in self._versions_by_directory:
            self._versions_by_directory[parent_url] = _list_remote_versions(Url(parent_url))
        return self._versions_by_directory[parent_url].get(name)

    def is_readable(self, path: str) -> bool:
        """Return whether a local `path` has read permission, or whether a remote one exists."""
        if is_url(path):
            return self.get_version(path) is not None
        return os.access(path, os.R_OK)

    def get_size(self, path: str) -> int | None:
        """Return the size of `path` in bytes, or None if there is no such file."""
        version = self.get_version(path)
        return int(version.split()[0]) if version else None


def _get_local_version(path: str) -> str | None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError as error:
        if error.errno not in _INACCESSIBLE_FILE_ERRNOS:
            raise
        return None
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def _list_remote_versions(directory: Url) -> dict[str, str]:
    """Return the version of each file in `directory` by name, or an empty dictionary if it does not exist."""
    try:
        entries = _list_remote_entries(directory)
    except FileNotFoundError:
        return {}
    return {name: _format_version(info) for name, info in entries.items() if info["type"] == "file"}


def _format_version(info: _FileInfo) -> str:
    return " ".join(str(info[field] or 0) for field in _VERSION_FIELDS if field in info)


def _walk_local_directory(directory: str, directory_parts: PathParts) -> Iterator[PathParts]:
    """Yield the visible files below `directory` in sorted order, as paths that start with `directory_parts`."""
    _check_depth(directory, directory_parts)
    try:
        entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
    except OSError as error:
        raise InputError(f"Cannot read {directory}: {error.strerror}.") from None
    for entry in entries:
        if not is_visible_name(entry.name):
            continue
        parts = (*directory_parts, entry.name)
        if entry.is_dir():
            yield from _walk_local_directory(entry.path, parts)
        else:
            yield parts


def _check_depth(path: str, directory_parts: PathParts) -> None:
    if len(directory_parts) > MAX_DEPTH:
        raise InputError(f"{path} is more than {MAX_DEPTH} directories deep. Check for a cycle of symbolic links.")
