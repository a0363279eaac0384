"""Local paths and URLs behave alike, and a storage error never looks like a missing file."""

import errno
import os
from importlib.util import find_spec

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agespan import InputError
from agespan.common.storage.files import write_bytes
from agespan.common.storage.listing import list_entry_names
from agespan.common.storage.paths import Url, is_subpath, parse_path, read_if_present, read_ranges, resolve_path
from agespan.manifests.images import read_photo
from tests.support.local_cluster import find_free_ports

BUCKET_URL = Url("s3://bucket")
file_names = st.text("ab.#?: é", min_size=1).filter(lambda name: name.strip("."))
path_parts = st.lists(file_names, max_size=3)


@pytest.fixture
def closed_address():
    """The `host:port` on loopback at which nothing listens, so that connections are refused."""
    [port] = find_free_ports(1)
    return f"127.0.0.1:{port}"


def test_ranges_are_read_in_order(storage_directory):
    path = storage_directory / "file"
    write_bytes(path, b"0123456789")
    assert read_ranges([(path, 7, 2), (path, 0, 1)]) == [b"78", b"0"]


def test_files_are_distinguished_from_directories(storage_directory):
    path = storage_directory / "subdirectory" / "file"
    write_bytes(path, b"content")
    assert path.is_file()
    assert not path.is_dir()
    assert path.parent.is_dir()


@pytest.mark.parametrize("access_path", [Url.exists, read_if_present, list_entry_names, read_photo])
def test_remote_outage_raises_os_error(closed_address, access_path):
    with pytest.raises(OSError, match="refused"):
        access_path(Url(f"ftp://{closed_address}/photo.jpg"))


@pytest.mark.parametrize("method_name", ["exists", "is_file", "is_dir"])
@pytest.mark.parametrize("create_path", [resolve_path, parse_path])
def test_local_io_error_is_distinguished_from_missing_file(tmp_path, monkeypatch, create_path, method_name):
    def raise_stale_handle(*_, **__):
        raise OSError(errno.ESTALE, "Stale file handle")

    predicate = getattr(create_path(str(tmp_path)) / "private" / "state.pt", method_name)
    assert not predicate()
    with monkeypatch.context() as patch:
        patch.setattr(os, "stat", raise_stale_handle)
        with pytest.raises(OSError, match="Stale"):
            predicate()


def test_unreachable_url_is_rejected(closed_address):
    with pytest.raises(InputError, match="Cannot reach the storage"):
        resolve_path(f"ftp://{closed_address}/photo.jpg")


@pytest.mark.usefixtures("s3")
@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s4://bucket/a", "Protocol not known"),
        ("s3:/bucket/a", "lacks a slash"),
        ("simplecache::s3://bucket/a", "chains"),
    ],
)
def test_malformed_url_is_rejected(url, message):
    with pytest.raises(InputError, match=message):
        resolve_path(url)


@pytest.mark.skipif(find_spec("gcsfs") is not None, reason="gcsfs is installed, and would use the network")
def test_missing_filesystem_package_is_named():
    with pytest.raises(InputError, match="gcsfs"):
        resolve_path("gs://bucket/a")


def test_url_with_password_is_rejected_without_revealing_it(closed_address):
    with pytest.raises(InputError, match="contains a password") as raised:
        resolve_path(f"sftp://ada:hunter2@{closed_address}/a")
    assert "hunter2" not in str(raised.value)


@pytest.mark.usefixtures("s3")
@pytest.mark.parametrize("url", ["s3://photos/a/b", "S3://photos/a//b/", "s3://photos/a/./c/../b"])
def test_url_is_normalized(url):
    assert resolve_path(url) == Url("s3://photos/a/b")


def test_file_url_resolves_to_local_path(tmp_path):
    assert resolve_path(f"file://{tmp_path}") == tmp_path


@given(path_parts, path_parts)
def test_subpath_of_url_is_prefix_of_parts(parts, ancestor_parts):
    expected = parts[: len(ancestor_parts)] == ancestor_parts
    assert is_subpath(BUCKET_URL.joinpath(*parts), BUCKET_URL.joinpath(*ancestor_parts)) == expected


@given(path_parts)
def test_parent_of_url_omits_last_part(parts):
    assert BUCKET_URL.joinpath(*parts).parent == BUCKET_URL.joinpath(*parts[:-1])
