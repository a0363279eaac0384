"""Listings and file versions, on a local path, on S3 and on another fsspec file system."""

import pytest

from agespan.common.storage.files import write_bytes
from agespan.common.storage.listing import ListingCache


@pytest.fixture
def file_path(storage_directory):
    """A file of 3 bytes in a subdirectory of `storage_directory`."""
    path = storage_directory / "a" / "file"
    write_bytes(path, b"one")
    return path


@pytest.fixture
def populated_cache(storage_directory, file_path):
    """A cache that has listed `storage_directory` recursively."""
    cache = ListingCache()
    cache.list_files(storage_directory)
    return cache


def test_listing_has_only_visible_files_of_its_directory(storage_directory):
    for name in ["a/x y/1?.jpg", "a/x y/[2].jpg", "a/z.jpg", "a/.hidden/3.jpg", "a/Thumbs.db", "ab/4.jpg"]:
        write_bytes(storage_directory / name, b"")
    assert ListingCache().list_files(storage_directory / "a") == [("x y", "1?.jpg"), ("x y", "[2].jpg"), ("z.jpg",)]


def test_version_is_independent_of_previous_listing(populated_cache, file_path):
    assert populated_cache.get_version(str(file_path)) == ListingCache().get_version(str(file_path))


def test_version_changes_with_content(file_path):
    previous_version = ListingCache().get_version(str(file_path))
    write_bytes(file_path, b"two")
    assert ListingCache().get_version(str(file_path)) not in (previous_version, None)


def test_size_is_in_bytes(populated_cache, file_path):
    assert populated_cache.get_size(str(file_path)) == 3


def test_missing_file_has_no_version(populated_cache, storage_directory):
    assert populated_cache.get_version(str(storage_directory / "b" / "missing")) is None
