"""Cache local copies of models that are stored at URLs."""

import os
import shutil
from pathlib import Path

import filelock

from agespan.common.hashing import compute_fingerprint
from agespan.common.storage.files import open_atomic
from agespan.common.storage.listing import ListingCache
from agespan.common.storage.paths import Url, open_sequential, parse_path

_CACHE_KEY_LENGTH = 32


def fetch_local_copy(source: str) -> Path:
    """Return a local path with the content of the file or directory `source`. A local `source` is not copied.

    A URL is downloaded once per machine, and again whenever any of its files changes.
    """
    source_path = parse_path(source)
    if not isinstance(source_path, Url):
        return source_path
    listing = ListingCache()
    relative_paths = listing.list_files(source_path) if source_path.is_dir() else [()]
    urls_by_parts = {parts: source_path.joinpath(*parts) for parts in relative_paths}
    versions = {str(url): listing.get_version(str(url)) for url in urls_by_parts.values()}
    cache_directory = _get_cache_root() / compute_fingerprint(versions)[:_CACHE_KEY_LENGTH]
    cache_directory.mkdir(parents=True, exist_ok=True)
    local_path = cache_directory / source_path.name
    with filelock.FileLock(cache_directory / ".lock"):  # A node's workers start concurrently.
        for parts, url in urls_by_parts.items():
            destination_path = local_path.joinpath(*parts)
            if not destination_path.exists() and url.is_file():
                with open_sequential(url) as source_file, open_atomic(destination_path) as destination_file:
                    shutil.copyfileobj(source_file, destination_file)
    return local_path


def _get_cache_root() -> Path:
    user_cache_directory = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(user_cache_directory, "agespan")
