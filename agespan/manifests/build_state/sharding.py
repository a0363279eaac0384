"""Write the images of finished identities to shards, and assemble the manifest.

The unit of work is a shard group. Any worker can write one, and adding identities rewrites only the last of each split.
"""

import json
import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import batched, chain, islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from agespan.common.grouping import group_by
from agespan.common.hashing import compute_file_sha256, compute_fingerprint, compute_sha256, compute_stream_sha256
from agespan.common.storage.files import open_atomic
from agespan.common.storage.paths import StoragePath, map_concurrently, read_if_present
from agespan.manifests.build_state.store import BuildStateStore, JobRecord, get_crop_file_name, get_portrait_file_name
from agespan.manifests.dataset import PARQUET_BATCH_SIZE, Dataset
from agespan.manifests.schema import SPLITS, ManifestRow, ShardInfo, Split, select_manifest_schema, to_stored_record
from agespan.manifests.shards import ShardSample, get_portrait_shard_name, read_shard, write_shard
from agespan.manifests.splits import IdentityEntry

SAMPLES_PER_SHARD = 4000
IDENTITIES_PER_SHARD_BOUNDS = (16, 256)
"""The minimum gives a good shuffle. The maximum limits the real photos in a worker's memory."""

_METADATA_KEY = b"lot"

_ImagesByFileName = dict[str, bytes]
"""JPEGs by the result of `get_crop_file_name` or `get_portrait_file_name`."""


@dataclass(frozen=True)
class ShardGroup:
    """The identities of one shard under `shards/` and of its companion shards under `portraits/` and `real/`."""

    split: Split
    index: int
    digests_by_identity: dict[int, str]
    """The expected `JobRecord.rows_digest` of each identity."""

    @property
    def name(self) -> str:
        return f"{self.split}-{self.index:06d}"

    def get_shard_name(self, kind: str) -> str:
        """Return the relative path of the shard for crops whose `ManifestRow.kind` is `kind`."""
        directory = "real" if kind == "real" else "shards"
        return f"{directory}/{self.name}.tar"

    @property
    def shard_names(self) -> tuple[str, str, str]:
        """The relative paths of the shards for generated crops, for portraits and for real crops."""
        crop_shard_name = self.get_shard_name("synthetic")
        return crop_shard_name, get_portrait_shard_name(crop_shard_name), self.get_shard_name("real")

    def get_rows_path(self, dataset: Dataset) -> StoragePath:
        """Return the path of the group's manifest rows. The file is written last, and so marks the group complete."""
        return dataset.private_directory / "lots" / f"{self.name}.parquet"


class ShardWriteResult(NamedTuple):
    """The outcome of `write_shard_group`."""

    shards: dict[str, ShardInfo]
    """By relative path."""
    missing_identities: list[int]
    """The identities whose job record or images are missing. No shard is written until their jobs are repeated."""


class _ExpectedImage(NamedTuple):
    identity: int
    sha256: str


def plan_shard_groups(
    entries: Sequence[IdentityEntry], digests_by_identity: Mapping[int, str], quotas: Mapping[Split, int]
) -> list[ShardGroup]:
    """Partition the `entries` of each split into shard groups, in order of identity number.

    The group size depends only on `quotas`, the images requested per identity, so neither a failed job nor a new
    identity moves an identity to another group. An identity that is not in `digests_by_identity` leaves its slot empty.
    """
    min_group_size, max_group_size = IDENTITIES_PER_SHARD_BOUNDS
    shard_groups = []
    for split in SPLITS:
        identities = sorted(entry.identity for entry in entries if entry.split == split)
        group_size = min(max(SAMPLES_PER_SHARD // quotas[split], min_group_size), max_group_size)
        for index, group_identities in enumerate(batched(identities, group_size)):
            group_digests = {
                identity: digests_by_identity[identity]
                for identity in group_identities
                if identity in digests_by_identity
            }
            shard_groups.append(ShardGroup(split, index, group_digests))
    return shard_groups


class ShardGroupMove(NamedTuple):
    """A shard group with identities that were in other groups before an extension."""

    shard_group: ShardGroup
    earlier_shard_groups: list[ShardGroup]


def plan_shard_group_moves(
    shard_groups: Sequence[ShardGroup], earlier_plans: Iterable[Sequence[ShardGroup]]
) -> list[ShardGroupMove]:
    """Return those of `shard_groups` with an identity that one of `earlier_plans` assigned to another group."""
    indices_by_identity = defaultdict[int, set[int]](set)
    for earlier_group in chain.from_iterable(earlier_plans):
        for identity in earlier_group.digests_by_identity:
            indices_by_identity[identity].add(earlier_group.index)
    moves = []
    for group in shard_groups:
        indices = {index for identity in group.digests_by_identity for index in indices_by_identity[identity]}
        if other_indices := sorted(indices - {group.index}):
            moves.append(ShardGroupMove(group, [ShardGroup(group.split, index, {}) for index in other_indices]))
    return moves


def stage_moved_images(dataset: Dataset, move: ShardGroupMove) -> None:
    """Stage the images that a shard group takes from other groups' shards. No group may be written until all have."""
    if _read_current_shards(dataset, move.shard_group) is not None:
        return
    store = BuildStateStore(dataset)
    stored_records = map_concurrently(store.read_job_record, move.shard_group.digests_by_identity, dataset.root)
    records = [record for record in stored_records if record]
    for identity, images in _collect_images(store, move.earlier_shard_groups, records).items():
        store.write_staged_images(identity, images)


def write_shard_group(dataset: Dataset, shard_group: ShardGroup) -> ShardWriteResult:
    """Write the shards of `shard_group` unless they are already intact. It is safe to interrupt and repeat."""
    intact_shards = _find_intact_shards(dataset, shard_group)
    if intact_shards is not None:
        return ShardWriteResult(intact_shards, [])

    store = BuildStateStore(dataset)
    expected_digests = shard_group.digests_by_identity
    stored_records = map_concurrently(store.read_job_record, expected_digests, dataset.root)
    records = [
        record for record in stored_records if record and record.rows_digest == expected_digests[record.identity]
    ]
    images_by_identity = _collect_images(store, [shard_group], records)
    missing_identities = expected_digests.keys() - images_by_identity.keys()
    for record in records:
        available_images = images_by_identity[record.identity]
        if len(available_images) < len(record.get_image_hashes()):
            missing_identities.add(record.identity)
            # The repeated job reuses these, and may need only to crop the real photos again.
            store.write_staged_images(record.identity, available_images)
    if missing_identities:
        return ShardWriteResult({}, sorted(missing_identities))

    rows = [row for record in records for row in record.rows]
    all_images = {file_name: jpeg for images in images_by_identity.values() for file_name, jpeg in images.items()}
    shards = write_shards_and_rows(dataset, shard_group, rows, all_images)
    list(map_concurrently(store.remove_staged_images, expected_digests, dataset.root))
    return ShardWriteResult(shards, [])


def write_shards_and_rows(
    dataset: Dataset, shard_group: ShardGroup, rows: Iterable[ManifestRow], images: _ImagesByFileName
) -> dict[str, ShardInfo]:
    """Write the accepted `rows` to the shards of `shard_group`, and then all `rows` to its rows file.

    Return the shards by relative path.
    """
    # Sorting by the hash of the key is a shuffle that does not depend on the order in which jobs finish.
    shuffled_rows = sorted(rows, key=lambda row: compute_sha256(row.key.encode()))
    manifest_rows = [
        row if row.reason else replace(row, shard=shard_group.get_shard_name(row.kind)) for row in shuffled_rows
    ]
    rows_by_shard = group_by((row for row in manifest_rows if row.shard), lambda row: row.shard or "")
    shards = {}
    for shard_name, shard_rows in rows_by_shard.items():
        crop_samples = _iter_samples(shard_rows, images, get_crop_file_name)
        shards[shard_name] = write_shard(dataset.root / shard_name, crop_samples)
        portrait_shard_name = get_portrait_shard_name(shard_name)
        if portrait_shard_name != shard_name:  # Real photos have no portraits.
            portrait_samples = _iter_samples(shard_rows, images, get_portrait_file_name)
            shards[portrait_shard_name] = write_shard(dataset.root / portrait_shard_name, portrait_samples)
    _write_rows_file(dataset, shard_group, manifest_rows, shards)
    return shards


def write_manifest(dataset: Dataset, shard_groups: Sequence[ShardGroup]) -> str:
    """Write the rows of all `shard_groups` as the manifest, sorted by key, and return its SHA-256 hash."""

    def read_rows_table(shard_group: ShardGroup) -> pa.Table:
        content = shard_group.get_rows_path(dataset).read_bytes()
        return pq.ParquetFile(pa.BufferReader(content)).read()

    tables = map_concurrently(read_rows_table, shard_groups, dataset.root)
    # A shard group whose jobs all failed has no sex columns.
    manifest = pa.concat_tables(tables, promote_options="default").replace_schema_metadata().sort_by("key")
    return write_manifest_tables(dataset, [manifest])


def write_manifest_tables(dataset: Dataset, tables: Iterable[pa.Table]) -> str:
    """Replace the manifest atomically with the rows of `tables`, and return its SHA-256 hash."""
    remaining_tables = iter(tables)
    first_tables = list(islice(remaining_tables, 1))
    schema = select_manifest_schema(column for table in first_tables for column in table.column_names)
    with open_atomic(dataset.manifest_path) as file:
        with pq.ParquetWriter(file, schema, compression="zstd") as writer:
            for table in chain(first_tables, remaining_tables):
                writer.write_table(table, PARQUET_BATCH_SIZE)
        return compute_stream_sha256(file)


def _iter_samples(
    rows: list[ManifestRow], images: _ImagesByFileName, get_file_name: Callable[[str], str]
) -> Iterator[ShardSample]:
    """Yield the WebDataset sample of each row. `get_file_name` maps a row's key to its entry in `images`."""
    for row in rows:
        files = {
            "jpg": images[get_file_name(row.key)],
            "cls": str(row.identity).encode(),
            "json": json.dumps(to_stored_record(vars(row))).encode(),
        }
        yield row.key, files


def _write_rows_file(
    dataset: Dataset, shard_group: ShardGroup, rows: list[ManifestRow], shards: Mapping[str, ShardInfo]
) -> None:
    """Write `rows` as Parquet, with the hashes that `_find_intact_shards` verifies in the schema metadata."""
    records = [to_stored_record(vars(row)) for row in rows]
    table = pa.Table.from_pylist(records, select_manifest_schema(chain.from_iterable(records)))
    metadata = {
        "people": compute_fingerprint(shard_group.digests_by_identity),
        "shards": {shard_name: vars(info) for shard_name, info in shards.items()},
        "rows": compute_fingerprint(table.to_pydict()),
    }
    table = table.replace_schema_metadata({_METADATA_KEY: json.dumps(metadata)})
    with open_atomic(shard_group.get_rows_path(dataset)) as file:
        pq.write_table(table, file, compression="zstd")


def _find_intact_shards(dataset: Dataset, shard_group: ShardGroup) -> dict[str, ShardInfo] | None:
    """Return the shards of `shard_group` if all are current and match their hashes, and otherwise None."""
    shards = _read_current_shards(dataset, shard_group)
    if shards is None:
        return None
    with suppress(FileNotFoundError):
        if all(compute_file_sha256(dataset.root / name) == info.sha256 for name, info in shards.items()):
            return shards
    return None


def _read_current_shards(dataset: Dataset, shard_group: ShardGroup) -> dict[str, ShardInfo] | None:
    """Return the shards that the rows file of `shard_group` lists, or None if it was written for other job records.

    The rows file is verified too, since the dataset's seal will assert that its rows agree with the shards.
    """
    content = read_if_present(shard_group.get_rows_path(dataset)) or b""
    try:
        table = pq.ParquetFile(pa.BufferReader(content)).read()
        metadata = json.loads(table.schema.metadata[_METADATA_KEY])
        shards = {shard_name: ShardInfo(**fields) for shard_name, fields in metadata["shards"].items()}
        is_current = metadata["people"] == compute_fingerprint(shard_group.digests_by_identity)
        are_rows_intact = metadata["rows"] == compute_fingerprint(table.to_pydict())
    except OSError, ValueError, KeyError, TypeError, pa.ArrowException:
        return None
    return shards if is_current and are_rows_intact else None


def _collect_images(
    store: BuildStateStore, shard_groups: Sequence[ShardGroup], records: Sequence[JobRecord]
) -> dict[int, _ImagesByFileName]:
    """Return the images of `records` that match their recorded hashes, by identity.

    They are read from the staging area or, failing that, from the existing shards of `shard_groups`.
    """
    remaining_images = {
        file_name: _ExpectedImage(record.identity, sha256)
        for record in records
        for file_name, sha256 in record.get_image_hashes().items()
    }
    images_by_identity: dict[int, _ImagesByFileName] = {record.identity: {} for record in records}

    def add_if_expected(file_name: str, jpeg: bytes) -> None:
        expected = remaining_images.get(file_name)
        if expected is not None and expected.sha256 == compute_sha256(jpeg):
            images_by_identity[expected.identity][file_name] = jpeg
            del remaining_images[file_name]

    root = store.dataset.root
    for staged_images in map_concurrently(store.read_staged_images, list(images_by_identity), root):
        for file_name, jpeg in staged_images.items():
            add_if_expected(file_name, jpeg)

    file_name_functions = (get_crop_file_name, get_portrait_file_name, get_crop_file_name)
    shards = (zip(group.shard_names, file_name_functions, strict=True) for group in shard_groups)
    for shard_name, get_file_name in chain.from_iterable(shards):
        if not remaining_images:
            break
        with suppress(FileNotFoundError, tarfile.TarError):  # The samples before a truncation are still usable.
            for key, files in read_shard(root / shard_name):
                add_if_expected(get_file_name(key), files.get("jpg", b""))
    return images_by_identity
