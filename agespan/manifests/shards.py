"""Read and write WebDataset shards with `tarfile`, since the webdataset package imports torch."""

import io
import tarfile
from collections.abc import Callable, Collection, Iterable, Iterator

from agespan.common.grouping import group_by
from agespan.common.hashing import compute_stream_sha256
from agespan.common.storage.files import open_atomic
from agespan.common.storage.paths import StoragePath, open_sequential, parse_path
from agespan.manifests.schema import ManifestRow, ShardInfo

ShardSample = tuple[str, dict[str, bytes]]
"""A sample's key, and the content of its files by extension."""


def write_shard(path: StoragePath, samples: Iterable[ShardSample]) -> ShardInfo:
    """Write `samples` to `path` atomically. The bytes are reproducible, since members have no timestamp or owner."""
    sample_count = 0
    with open_atomic(path) as file:
        with tarfile.open(fileobj=file, mode="w", format=tarfile.USTAR_FORMAT) as archive:
            for key, files in samples:
                sample_count += 1
                for extension, content in files.items():
                    member = tarfile.TarInfo(f"{key}.{extension}")
                    member.size = len(content)
                    archive.addfile(member, io.BytesIO(content))
        return ShardInfo(bytes=file.tell(), sha256=compute_stream_sha256(file), samples=sample_count)


def read_shard(path: StoragePath, selected_keys: Collection[str] | None = None) -> Iterator[ShardSample]:
    """Yield the samples whose key is in `selected_keys`, or all samples if it is None, in stored order.

    A tar file has no index, so it is scanned until every selected key has been read.
    """
    current_key = ""
    current_files: dict[str, bytes] = {}
    remaining_keys = set(selected_keys or ())
    with (
        open_sequential(path) if selected_keys is None else path.open("rb") as file,
        tarfile.open(fileobj=file, mode="r:") as archive,
    ):
        for member in archive:
            key, _, extension = member.name.partition(".")
            if selected_keys is not None and key not in selected_keys:
                if not remaining_keys:
                    break
                continue
            remaining_keys.discard(key)
            # A repeated extension starts a new sample, so that an audit can detect a duplicate key.
            starts_new_sample = key != current_key or extension in current_files
            if current_files and starts_new_sample:
                yield current_key, current_files
                current_files = {}
            current_key = key
            current_files[extension] = _read_member(archive, member)
    if current_files:
        yield current_key, current_files


def _read_member(archive: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    """Return the content of `member`, or empty bytes if it is not a regular file."""
    file = archive.extractfile(member) if member.isfile() else None
    return file.read() if file else b""


def iter_stored_images(
    rows: Iterable[ManifestRow], get_shard_path: Callable[[str], StoragePath] = parse_path
) -> Iterator[tuple[ManifestRow, bytes]]:
    """Yield each of `rows` that has a shard with its JPEG, in stored order. `get_shard_path` resolves `row.shard`."""
    rows_by_shard = group_by((row for row in rows if row.shard), lambda row: row.shard or "")
    for shard_name, shard_rows in sorted(rows_by_shard.items()):
        rows_by_key = {row.stored_key: row for row in shard_rows}
        for key, files in read_shard(get_shard_path(shard_name), rows_by_key):
            yield rows_by_key[key], files["jpg"]


def read_image_extents(path: StoragePath) -> dict[str, tuple[int, int]]:
    """Return the byte offset and size of each JPEG in the shard at `path`, by sample key."""
    with path.open("rb") as file, tarfile.open(fileobj=file, mode="r:") as archive:
        return {
            member.name.removesuffix(".jpg"): (member.offset_data, member.size)
            for member in archive
            if member.name.endswith(".jpg")
        }


def get_portrait_shard_name(shard_name: str) -> str:
    """Map `shards/NAME` to `portraits/NAME`, which has the same keys at full size. Other names are unchanged."""
    return shard_name.replace("shards/", "portraits/", 1)


def get_crop_shard_name(shard_name: str) -> str:
    """Map `portraits/NAME` to `shards/NAME`, which the manifest lists for its samples. Other names are unchanged."""
    return shard_name.replace("portraits/", "shards/", 1)
