"""The layout of a dataset directory, and access to its manifest, metadata and images."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import PurePosixPath
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from agespan.common.errors import InputError, wrap_input_errors
from agespan.common.grouping import group_by
from agespan.common.hashing import compute_fingerprint
from agespan.common.storage.files import open_atomic, write_json
from agespan.common.storage.listing import list_visible_names
from agespan.common.storage.paths import PathLikeOrUrl, StoragePath, read_if_present, resolve_path
from agespan.manifests.schema import FORMAT_VERSION, SPLITS, DatasetInfo, ManifestRow
from agespan.manifests.shards import get_portrait_shard_name, iter_stored_images

PARQUET_BATCH_SIZE = 20_000
_SHARD_DIRECTORIES = ("shards", "portraits", "real")
SHARD_PATH_PATTERN = re.compile(rf"({'|'.join(_SHARD_DIRECTORIES)})/({'|'.join(SPLITS)})-\d+\.tar")
"""Matches the path of a shard relative to the dataset's root."""


@dataclass(frozen=True)
class Dataset:
    """The dataset directory at `root`, which need not exist yet. Nothing is cached: each method reads the storage."""

    root: StoragePath

    @classmethod
    def open(cls, path: PathLikeOrUrl) -> Self:
        """Return the existing dataset at `path`. Raise InputError if it has no `dataset.json`."""
        dataset = cls(resolve_path(path))
        if dataset.info_path.is_file():
            return dataset
        nested_dataset = cls(dataset.root / "dataset")  # The layout of `agespan run`.
        hint = f" Did you mean {nested_dataset.root}?" if nested_dataset.info_path.is_file() else ""
        raise InputError(f"{path} is not an agespan dataset: it has no dataset.json.{hint}")

    @property
    def info_path(self) -> StoragePath:
        return self.root / "dataset.json"

    @property
    def manifest_path(self) -> StoragePath:
        return self.root / "manifest.parquet"

    @property
    def private_directory(self) -> StoragePath:
        """The directory of everything that must not be shared, such as names, source paths and build state."""
        return self.root / "private"

    @property
    def recipe_path(self) -> StoragePath:
        """The recipe including its local paths, which `dataset.json` omits."""
        return self.private_directory / "recipe.yaml"

    @property
    def status_path(self) -> StoragePath:
        return self.private_directory / "status.json"

    @property
    def audit_page_path(self) -> StoragePath:
        return self.private_directory / "audit.html"

    @property
    def study_directory(self) -> StoragePath:
        return self.private_directory / "study"

    @property
    def has_real_photos(self) -> bool:
        """False for a copy from which `real/` was removed for sharing."""
        return (self.root / "real").is_dir()

    def read_info(self) -> DatasetInfo:
        """Parse `dataset.json`. Raise InputError if it is invalid or has a newer format version."""
        with wrap_input_errors(f"Cannot read {self.info_path}"):
            document = json.loads(self.info_path.read_bytes())
            if document["format_version"] > FORMAT_VERSION:
                raise InputError(f"{self.root} is in a newer format than this agespan reads. Upgrade agespan.")
            return DatasetInfo.model_validate(document)

    def write_info(self, info: DatasetInfo) -> None:
        write_json(self.info_path, info.model_dump())

    def compute_fingerprint(self) -> str:
        """Return a hash that changes whenever the dataset's images do."""
        return compute_fingerprint(self.read_info().manifest_sha256, self.has_real_photos)

    def read_status(self) -> dict[str, Any]:
        """Return the status that a build last saved, or an empty dictionary if there is none."""
        content = read_if_present(self.status_path)
        with wrap_input_errors(f"Cannot read {self.status_path}"):
            return json.loads(content or "{}")

    def read_rows(self, row_filter: pc.Expression | None = None) -> list[ManifestRow]:
        """Return the manifest rows that satisfy `row_filter`, or all rows if it is None."""
        batches = self.iter_manifest_batches(row_filter=row_filter)
        return [ManifestRow(**record) for batch in batches for record in batch.to_pylist()]

    def read_rows_by_shard_group(
        self, *, include_real: bool, splits: Sequence[str] = SPLITS
    ) -> dict[str, list[ManifestRow]]:
        """Return the rows of `splits` that have an image, by shard group name (such as `train-000000`), sorted by name.

        All rows of an identity are in one shard group.
        """
        row_filter = pc.field("split").isin(splits) & pc.field("shard").is_valid()
        if not include_real:
            row_filter &= pc.field("kind") != "real"
        rows_by_name = group_by(self.read_rows(row_filter), lambda row: PurePosixPath(row.shard or "").stem)
        return dict(sorted(rows_by_name.items()))

    def iter_manifest_batches(
        self, columns: list[str] | None = None, row_filter: pc.Expression | None = None
    ) -> Iterator[pa.Table]:
        """Yield `columns` of the rows that satisfy `row_filter`, in tables of at most `PARQUET_BATCH_SIZE` rows."""
        with self.manifest_path.open("rb") as file, pq.ParquetFile(file, pre_buffer=False) as manifest:
            for batch in manifest.iter_batches(PARQUET_BATCH_SIZE, columns=columns, use_threads=False):
                table = pa.Table.from_batches([batch])
                yield table if row_filter is None else table.filter(row_filter)

    def list_shard_files(self) -> set[str]:
        """Return the relative paths of the files in the shard directories, whether or not `dataset.json` lists them."""
        return {
            f"{directory}/{file_name}"
            for directory in _SHARD_DIRECTORIES
            for file_name in list_visible_names(self.root / directory)
        }

    def iter_images(
        self, rows: Iterable[ManifestRow], *, full_size: bool = False
    ) -> Iterator[tuple[ManifestRow, bytes]]:
        """Yield each of `rows` that has an image, with the JPEG of its crop or, with `full_size`, of its portrait."""

        def get_shard_path(shard_name: str) -> StoragePath:
            return self.root / (get_portrait_shard_name(shard_name) if full_size else shard_name)

        return iter_stored_images(rows, get_shard_path)


def write_parquet_rows(
    path: StoragePath, records: Iterable[Mapping[str, Any]], schema: pa.Schema, batch_size: int = PARQUET_BATCH_SIZE
) -> None:
    """Write `records` to `path` atomically, with at most `batch_size` of them in memory."""
    with open_atomic(path) as file, pq.ParquetWriter(file, schema, compression="zstd") as writer:
        for batch in batched(records, batch_size):
            writer.write_table(pa.Table.from_pylist(batch, schema))


def iter_parquet_rows(path: StoragePath) -> Iterator[dict[str, Any]]:
    """Yield each row of the Parquet file at `path` as a dictionary.

    Raise InputError if the file is corrupt. Storage errors, such as FileNotFoundError, are not converted.
    """
    content = path.read_bytes()
    with wrap_input_errors(f"Cannot read {path}, which is corrupt. Restore it from a copy"):
        for batch in pq.ParquetFile(pa.BufferReader(content)).iter_batches(PARQUET_BATCH_SIZE):
            yield from batch.to_pylist()
