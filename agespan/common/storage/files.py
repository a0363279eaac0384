"""Write files atomically, read and remove them, and report storage errors, at local paths and at URLs."""

import errno
import io
import json
import os
import shutil
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import BinaryIO

from agespan.common import heartbeat
from agespan.common.errors import InputError, WorkError
from agespan.common.storage.listing import list_files_recursively
from agespan.common.storage.paths import PathLikeOrUrl, StoragePath, Url, get_file_size, map_concurrently, resolve_path

PARTIAL_SUFFIX = ".agespan-partial"
"""Marks a temporary file that is still being written."""

_READ_BLOCK_BYTES = 2**20
# `ray job submit --working-dir` runs a job in a copy below this directory, and deletes the copy afterwards.
_RAY_WORKING_DIRECTORY = "/runtime_resources/working_dir_files/"


@contextmanager
def open_atomic(path: StoragePath, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a readable and writable file that replaces `path` only if the block succeeds.

    `durable=False` skips `fsync`, which is too slow for a million small files.
    """
    partial_name = f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL_SUFFIX}"
    if isinstance(path, Url):
        # The content may be real faces, and a temporary file would remain if the process were killed.
        buffer = io.BytesIO()
        yield buffer
        _upload_atomically(buffer.getvalue(), path, path.parent / partial_name)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.parent / partial_name
    try:
        with partial_path.open("w+b") as file:
            yield file
            file.flush()
            if durable:
                os.fsync(file.fileno())
        partial_path.replace(path)
    finally:
        partial_path.unlink(missing_ok=True)
    heartbeat.record_progress()


def _upload_atomically(data: bytes, url: Url, partial_url: Url) -> None:
    """Write `data` to `url`. Except on an object store, where uploads are atomic, rename it from `partial_url`."""
    _create_parent_directory(url)
    with url.open_filesystem() as (filesystem, path), partial_url.open_filesystem() as (_, partial_path):
        if url.is_object_store:
            filesystem.pipe_file(path, data)
        else:
            filesystem.pipe_file(partial_path, data)
            filesystem.mv(partial_path, path)


def _create_parent_directory(url: Url) -> None:
    if not url.is_object_store:  # On an object store, `makedirs` would create a bucket for a misspelt name.
        with url.parent.open_filesystem() as (filesystem, path):
            filesystem.makedirs(path, exist_ok=True)


def create_exclusive_file(path: StoragePath, data: bytes) -> None:
    """Create `path` with `data`. Raise FileExistsError if it exists, so that only one concurrent caller succeeds."""
    if isinstance(path, Url):
        _create_parent_directory(path)
        try:
            with path.open_filesystem() as (filesystem, remote_path):
                filesystem.pipe_file(remote_path, data, mode="create")
        except OSError as error:
            if path.exists():  # s3fs reports a failed precondition as an invalid argument.
                raise FileExistsError(str(path)) from None
            raise error from None
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("xb", buffering=0) as file:
        try:
            file.write(data)
        except OSError:
            path.unlink()
            raise


def write_bytes(path: StoragePath, data: bytes, *, durable: bool = True) -> None:
    """Replace `path` with `data` atomically. `durable` is as for `open_atomic`."""
    with open_atomic(path, durable=durable) as file:
        file.write(data)


def write_json(path: StoragePath, value: object) -> None:
    """Replace `path` atomically with `value` as indented JSON. Raise ValueError for NaN or infinity."""
    write_bytes(path, json.dumps(value, indent=2, allow_nan=False).encode() + b"\n")


def read_limited_bytes(path: StoragePath, max_bytes: int, description: str) -> bytes:
    """Return the content of `path`. Raise InputError if it is unreadable or larger than `max_bytes`.

    `description`, such as 'a table', names the kind of file in the error.
    """
    try:
        with path.open("rb") as file:
            size = get_file_size(path)
            if size <= max_bytes:
                # A pipe reports a size of 0.
                data = file.read(size) if size else _read_stream(file, max_bytes)
                if len(data) <= max_bytes:
                    return data
    except OSError as error:
        raise InputError(f"Cannot read {path}: {describe_os_error(error)}.") from None
    raise InputError(f"{path} has more than the {max_bytes:,} bytes that {description} may have.")


def _read_stream(file: BinaryIO, max_bytes: int) -> bytes:
    """Read `file` until it ends or exceeds `max_bytes`. A single `read(max_bytes)` would allocate all of that."""
    blocks = iter(lambda: file.read(_READ_BLOCK_BYTES), b"")
    max_block_count = max_bytes // _READ_BLOCK_BYTES + 1
    return b"".join(islice(blocks, max_block_count))


def describe_os_error(error: OSError) -> str:
    """Return the operating system's description of `error`, or a substitute, since fsspec sets no `strerror`."""
    if error.strerror:
        return error.strerror
    if isinstance(error, FileNotFoundError):
        return os.strerror(errno.ENOENT)
    return str(error)


def is_disk_full(error: BaseException | None) -> bool:
    """Return whether `error` or an exception in its context chain is ENOSPC or EDQUOT.

    Writers such as `torch.save` raise another exception while they handle the OSError.
    """
    if error is None:
        return False
    return getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or is_disk_full(error.__context__)


def make_disk_full_error(detail: object) -> WorkError:
    return WorkError(f"The disk is full ({detail}). Finished work is kept: free some space, and repeat the command.")


@contextmanager
def wrap_storage_errors() -> Iterator[None]:
    """Convert an OSError or a full disk in the block to a WorkError that says how to resume."""
    try:
        yield
    except Exception as error:
        if is_disk_full(error) and not isinstance(error, WorkError):
            raise make_disk_full_error(error) from None
        if isinstance(error, OSError):
            raise WorkError(f"The storage failed ({error}). Finished work is kept: repeat the command.") from error
        raise


def remove_tree(directory: StoragePath) -> None:
    """Remove everything in `directory`, which need not exist. A local directory is itself removed too."""
    if isinstance(directory, Path):
        shutil.rmtree(directory, ignore_errors=True)
        return
    # fsspec's recursive removal would interpret brackets in the name as a glob pattern.
    relative_paths = ["/".join(parts) for parts in list_files_recursively(directory)]
    remove_files(directory, relative_paths)


def remove_files(directory: StoragePath, relative_paths: Iterable[str]) -> None:
    """Remove `relative_paths` from `directory`, and each local subdirectory that this leaves empty."""

    def remove_file(relative_path: str) -> None:
        (directory / relative_path).unlink(missing_ok=True)
        if isinstance(directory, Path):
            with suppress(OSError):  # The subdirectory is not empty.
                for parent in Path(relative_path).parents[:-1]:
                    (directory / parent).rmdir()

    deque(map_concurrently(remove_file, relative_paths, directory), maxlen=0)


def remove_partial_files(directory: StoragePath) -> None:
    """Remove the temporary files that killed processes left anywhere below `directory`."""
    for path in _list_partial_files(directory):
        path.unlink(missing_ok=True)


def _list_partial_files(directory: StoragePath) -> list[StoragePath]:
    if isinstance(directory, Path):
        return [
            parent / name
            for parent, _, file_names in directory.walk()
            for name in file_names
            if name.endswith(PARTIAL_SUFFIX)
        ]
    if directory.is_object_store:  # Uploads there use no temporary file.
        return []
    files = list_files_recursively(directory)
    return [directory.joinpath(*parts) for parts in files if parts[-1].endswith(PARTIAL_SUFFIX)]


def resolve_output_directory(location: PathLikeOrUrl) -> StoragePath:
    """Resolve `location` without creating it. Raise InputError unless it can be a writable, persistent directory."""
    path = resolve_path(location)
    if isinstance(path, Url):
        if path.is_file():
            raise InputError(f"Cannot write to {path}: it is a file.")
        bucket = Url(path.parts[0])
        if path.is_object_store and not bucket.exists():
            raise InputError(f"Cannot write to {path}: there is no bucket {bucket}.")
        return path
    if _RAY_WORKING_DIRECTORY in f"{path}/":
        raise InputError(
            f"{location} is inside this job's temporary copy of its working directory, which Ray deletes. "
            "Set --out to a URL, or to an absolute path that every node shares."
        )
    existing_ancestor = next(ancestor for ancestor in (path, *path.parents) if ancestor.exists())
    if not existing_ancestor.is_dir():
        raise InputError(f"Cannot write to {path}: {existing_ancestor} is a file.")
    if not os.access(existing_ancestor, os.W_OK):
        raise InputError(f"Cannot write to {path}: {existing_ancestor} is read-only.")
    return path
