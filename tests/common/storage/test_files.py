"""Atomic writes, removal and output directories, on a local path, on S3 and on another fsspec file system."""

import pytest

from agespan import InputError
from agespan.common.storage.files import (
    create_exclusive_file,
    open_atomic,
    read_limited_bytes,
    remove_tree,
    resolve_output_directory,
    write_bytes,
)
from agespan.common.storage.listing import list_entry_names
from agespan.common.storage.paths import read_if_present


def write_and_raise(path, error):
    with open_atomic(path) as file:
        file.write(b"incomplete")
        raise error


@pytest.mark.parametrize("error_type", [OSError, KeyboardInterrupt])
def test_failed_write_leaves_only_previous_file(storage_directory, error_type):
    path = storage_directory / "subdirectory" / "file"
    write_bytes(path, b"previous")
    with pytest.raises(error_type, match="write failed"):
        write_and_raise(path, error_type("write failed"))
    assert list_entry_names(path.parent) == {"file"}
    assert path.read_bytes() == b"previous"


def test_exclusive_creation_does_not_overwrite(storage_directory):
    path = storage_directory / "file"
    create_exclusive_file(path, b"first")
    with pytest.raises(FileExistsError):
        create_exclusive_file(path, b"second")
    assert path.read_bytes() == b"first"


def test_remove_tree_removes_only_its_directory(storage_directory):
    names = ["a/x y/1?.jpg", "a/x y/[2].jpg", "a/z.jpg", "a/.hidden/3.jpg", "a/Thumbs.db", "ab/4.jpg"]
    for name in names:
        write_bytes(storage_directory / name, b"")
    remove_tree(storage_directory / "a")
    remaining_names = [name for name in names if read_if_present(storage_directory / name) is not None]
    assert remaining_names == ["ab/4.jpg"]


def test_reading_empty_file_does_not_allocate_max_bytes(tmp_path):
    path = tmp_path / "empty"
    path.touch()
    assert read_limited_bytes(path, 2**60, "a table") == b""


def test_output_directory_below_file_is_rejected(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="is a file"):
        resolve_output_directory(tmp_path / "file" / "output")


def test_output_directory_in_ray_working_directory_is_rejected(tmp_path):
    with pytest.raises(InputError, match="temporary copy"):
        resolve_output_directory(tmp_path / "session_1/runtime_resources/working_dir_files/_ray_pkg_1/out")


@pytest.mark.usefixtures("s3")
def test_output_directory_in_missing_bucket_is_rejected():
    with pytest.raises(InputError, match="no bucket s3://no-such-bucket"):
        resolve_output_directory("s3://no-such-bucket/a")
