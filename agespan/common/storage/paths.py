"""Storage paths: a local `Path`, or a `Url` of any fsspec file system with a subset of the same methods."""

import errno
import os
import posixpath
import re
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Literal, cast

from agespan.common import heartbeat
from agespan.common.errors import InputError, wrap_input_errors
from agespan.common.storage.read_ahead import MAX_BLOCK_BYTES, MIN_BLOCK_BYTES, ReadAheadFile

_SCHEME_PATTERN = re.compile(r"[A-Za-z][\w+.:-]+://")
_SINGLE_SLASH_URL_PATTERN = re.compile(r"\w{2,}:/[^/]")
_PASSWORD_PATTERN = re.compile(r"[^/:@]*:[^/]+@")
_OBJECT_STORE_SCHEMES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss"}
_MAX_CONCURRENT_REQUESTS = 16


class _LocalPath(Path):
    """A Path whose `exists`, `is_file` and `is_dir` raise I/O errors.

    Path's methods return False after any error, so an NFS outage would look like a run that never started.
    """

    def exists(self, *, follow_symlinks: bool = True) -> bool:
        return self._read_file_mode(follow_symlinks) is not None

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        mode = self._read_file_mode(follow_symlinks)
        return mode is not None and stat.S_ISREG(mode)

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        mode = self._read_file_mode(follow_symlinks)
        return mode is not None and stat.S_ISDIR(mode)

    def _read_file_mode(self, follow_symlinks: bool) -> int | None:
        """Return `st_mode`, or None if the path does not exist."""
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            return self.stat(follow_symlinks=follow_symlinks).st_mode
        return None


@dataclass(frozen=True, order=True, slots=True)
class Url:
    """A remote path, whose methods behave like those of `pathlib.Path`.

    It stores only `text`, so it keeps its host when it is sent to another process. The characters `?`, `#` and `::`
    have no special meaning in a name.
    """

    text: str

    def __str__(self) -> str:
        return self.text

    def __truediv__(self, name: str) -> Url:
        return self.joinpath(name)

    def joinpath(self, *names: str) -> Url:
        return Url("/".join((self.text, *names)))

    @property
    def parts(self) -> tuple[str, ...]:
        """`scheme://host`, followed by the components of the path."""
        scheme, _, path = self.text.partition("://")
        host, *names = path.split("/")
        return f"{scheme}://{host}", *names

    @property
    def parent(self) -> Url:
        return Url("/".join(self.parts[:-1] or self.parts))

    @property
    def name(self) -> str:
        return self.text.rpartition("/")[2]

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def is_object_store(self) -> bool:
        """Whether the storage is like S3: it has no directories, and its uploads are atomic."""
        return self.text.partition("://")[0] in _OBJECT_STORE_SCHEMES

    @contextmanager
    def open_filesystem(self) -> Iterator[tuple[Any, str]]:
        """Yield the fsspec file system and this URL's path in it. Convert client errors in the block to OSError."""
        try:
            filesystem = _get_filesystem(self.parts[0], os.getpid())
            yield filesystem, filesystem._strip_protocol(self.text)
        except FileNotFoundError, FileExistsError, MemoryError:
            raise
        except Exception as error:
            raise OSError(f"{self}: {error}") from error
        finally:
            heartbeat.record_progress()

    def exists(self) -> bool:
        return self._get_entry_type() is not None

    def is_file(self) -> bool:
        return self._get_entry_type() == "file"

    def is_dir(self) -> bool:
        return self._get_entry_type() == "directory"

    def _get_entry_type(self) -> str | None:
        """Return fsspec's type, such as `file`, or None if nothing exists at this URL.

        fsspec's `exists` returns False when a request fails, so an outage would look like an empty directory.
        """
        with suppress(FileNotFoundError), self.open_filesystem() as (filesystem, path):
            return filesystem.info(path)["type"]
        return None

    def open(self, mode: Literal["rb"], min_block_bytes: int = MIN_BLOCK_BYTES) -> BinaryIO:
        """Open for reading. A request fetches at least `min_block_bytes`, and more while reads are sequential."""
        from fsspec.caching import BaseCache
        from fsspec.spec import AbstractBufferedFile

        with self.open_filesystem() as (filesystem, path):
            source = filesystem.open(path, mode)
            if not isinstance(source, AbstractBufferedFile):  # Such a client buffers or streams by itself.
                return source
        if source.size is None:  # An HTTP server that reports no size can only be streamed.
            return cast(BinaryIO, source)
        # s3fs would add 50 MiB to every read. Not every file system accepts cache_type="none".
        source.cache = BaseCache(source.blocksize, source._fetch_range, source.size)
        fetch_range = partial(self._fetch_range, source)
        return cast(BinaryIO, ReadAheadFile(fetch_range, source.close, source.size, min_block_bytes))

    def _fetch_range(self, source: BinaryIO, offset: int, byte_count: int) -> bytes:
        """Read from `source`. Raise a failed request with `errno.EIO`, which distinguishes it from a corrupt file."""
        try:
            return _seek_and_read(source, offset, byte_count)
        except FileNotFoundError, MemoryError:
            raise
        except Exception as error:
            raise OSError(errno.EIO, f"{self}: {error}") from error
        finally:
            heartbeat.record_progress()

    def read_bytes(self) -> bytes:
        with self.open_filesystem() as (filesystem, path):
            return filesystem.cat_file(path)

    def unlink(self, missing_ok: bool = False) -> None:
        try:
            with self.open_filesystem() as (filesystem, path):
                filesystem.rm_file(path)
        except FileNotFoundError:
            if not missing_ok:
                raise


StoragePath = Path | Url
PathLikeOrUrl = str | os.PathLike[str] | Url
"""A path or URL as a user provides it, before `resolve_path`."""
FileRange = tuple[StoragePath, int, int]
"""A file, an offset and a byte count."""


@cache
def _get_filesystem(root_url: str, _process_id: int) -> Any:
    """Return the fsspec file system of `root_url`. `_process_id` is a cache key: a forked process needs a new one."""
    import fsspec

    filesystem, _ = fsspec.url_to_fs(f"{root_url}/")
    filesystem.dircache.use_listings_cache = False  # Other machines write to the same storage.
    return filesystem


def _seek_and_read(source: BinaryIO, offset: int, byte_count: int) -> bytes:
    source.seek(offset)
    try:
        return source.read(byte_count)
    except ValueError:  # fsspec raises it for an HTTP server that does not support range requests.
        source.seek(0)
        return source.read(offset + byte_count)[offset:]


def is_url(text: str) -> bool:
    return "://" in text and bool(_SCHEME_PATTERN.match(text))


def parse_path(text: str) -> StoragePath:
    """Return the StoragePath whose `str` is `text`, without validating it or accessing the storage."""
    return Url(text) if is_url(text) else _LocalPath(text)


def resolve_local_path(path: str | os.PathLike[str], base: Path = Path()) -> Path:
    """Return `path` as an absolute path, with `~` expanded. A relative `path` starts at the directory `base`."""
    # Path.expanduser raises for a name such as ~draft, which is not a user's home directory.
    return _LocalPath(base, os.path.expanduser(path)).resolve()  # noqa: PTH111


def resolve_path(location: PathLikeOrUrl) -> StoragePath:
    """Return `location` as an absolute path or a normalized URL. A `Url` is returned unchanged.

    Raise InputError if a URL is malformed or its storage is unreachable.
    """
    if isinstance(location, Url):
        return location
    text = os.fspath(location)
    if not is_url(text) or text.startswith("file://"):
        if _SINGLE_SLASH_URL_PATTERN.match(text):  # pathlib collapses the two slashes of a URL.
            corrected_url = text.replace(":/", "://", 1)
            raise InputError(f"{text} looks like a URL that lacks a slash. Pass {corrected_url}, as a string.")
        return resolve_local_path(text.removeprefix("file://"))
    url = Url(normalize_url(text))
    with wrap_input_errors("Cannot reach the storage"):
        url.exists()
    return url


def normalize_url(url: str) -> str:
    """Return `url` with a lower-case scheme and a normalized path. Call this on every URL that a user provides.

    Raise InputError if `url` contains a password or chains several file systems.
    """
    scheme, _, path = url.partition("://")
    if _PASSWORD_PATTERN.match(path):  # It would be logged, and stored with each photo's path.
        raise InputError("Cannot use that URL: it contains a password. Set the password in fsspec's configuration.")
    host = path.partition("/")[0]
    if "::" in scheme + host:
        raise InputError("Cannot use that URL: it chains several file systems with '::'. Use the files' direct URL.")
    normalized_path = posixpath.normpath(path) if path else ""
    return f"{scheme.lower()}://{normalized_path}"


def is_subpath(path: StoragePath, ancestor: StoragePath) -> bool:
    """Return whether `path` equals `ancestor` or is below it."""
    return path.parts[: len(ancestor.parts)] == ancestor.parts


def get_file_size(path: StoragePath) -> int:
    """Return the size of `path` in bytes."""
    if isinstance(path, Path):
        return path.stat().st_size
    with path.open_filesystem() as (filesystem, remote_path):
        return filesystem.size(remote_path)


def open_sequential(path: StoragePath) -> BinaryIO:
    """Open a file that will be read to its end. At a URL, even the first request fetches `MAX_BLOCK_BYTES`."""
    return path.open("rb", MAX_BLOCK_BYTES) if isinstance(path, Url) else path.open("rb")


def read_if_present(path: StoragePath) -> bytes | None:
    """Return the content of `path`, or None if it does not exist."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return path.read_bytes()
    return None


def read_ranges(ranges: Sequence[FileRange]) -> list[bytes]:
    """Return the bytes of each of `ranges`, in order. They are read concurrently if the first is on an object store."""
    if not ranges:
        return []
    first_path, _, _ = ranges[0]
    return list(map_concurrently(_read_range, ranges, first_path))


def _read_range(file_range: FileRange) -> bytes:
    path, offset, byte_count = file_range
    if isinstance(path, Url):
        with path.open_filesystem() as (filesystem, remote_path):
            return filesystem.cat_file(remote_path, start=offset, end=offset + byte_count)
    with path.open("rb", buffering=0) as file:
        file.seek(offset)
        return file.read(byte_count)


def map_concurrently[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], storage_path: StoragePath
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items` in order, using threads if `storage_path` is on an object store.

    The clients of other file systems may not be thread-safe.
    """
    if isinstance(storage_path, Url) and storage_path.is_object_store:
        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as executor:
            yield from executor.map(function, items)
    else:
        yield from map(function, items)
