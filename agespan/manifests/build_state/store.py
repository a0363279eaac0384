"""The private files from which a build resumes: identities, source photos, job records and staged images."""

import io
import json
import zipfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import chain
from statistics import median
from typing import NamedTuple, TypedDict, cast

import pyarrow as pa

from agespan.common.errors import wrap_input_errors
from agespan.common.hashing import compute_fingerprint
from agespan.common.storage.files import open_atomic, remove_tree, write_bytes, write_json
from agespan.common.storage.journal import Journal
from agespan.common.storage.paths import StoragePath, read_if_present
from agespan.manifests.build_state.adapters import AdapterFile
from agespan.manifests.build_state.detections import NO_FACE_REASON
from agespan.manifests.build_state.face_index import (
    read_packed_faces,
    write_packed_faces,
)
from agespan.manifests.dataset import Dataset, iter_parquet_rows, write_parquet_rows
from agespan.manifests.readers.collection import escape_path
from agespan.manifests.schema import ManifestRow, get_key_prefix, to_stored_record
from agespan.manifests.splits import IdentityEntry

_DIGEST_LENGTH = 32
_IDENTITIES_SCHEMA = pa.schema({"identity": pa.int64(), "name": pa.string(), "split": pa.string(), "twin": pa.int64()})
_PHOTOS_SCHEMA = pa.schema({"path": pa.string(), "key": pa.string(), "skipped": pa.string(), "stranger": pa.bool_()})


class _PhotoRow(TypedDict):
    """A row of `photos.parquet`. A used photo has `key` and `stranger`, and a skipped one has `skipped`."""

    path: str
    key: str | None
    skipped: str | None
    """The skip reason."""
    stranger: bool | None
    """Whether the photo is an outlier."""


class JobSummary(NamedTuple):
    """The part of a `JobRecord` that the driver needs. A journal stores the fields in this order."""

    identity: int
    fingerprint: str
    rows_digest: str
    generated_count: int
    passed_count: int
    median_similarity: float | None
    """Includes rejected images. An image without a face counts as 0."""
    duration_seconds: float
    failure: str | None


def sum_job_counts(summaries: Iterable[JobSummary]) -> dict[str, float]:
    """Return the totals of the successful jobs in `summaries`, under the keys that `status.json` uses."""
    successful_jobs = [summary for summary in summaries if not summary.failure]
    return {
        "done": len(successful_jobs),
        "drawn": sum(summary.generated_count for summary in successful_jobs),
        "passed": sum(summary.passed_count for summary in successful_jobs),
        "job_seconds": sum(summary.duration_seconds for summary in successful_jobs),
    }


@dataclass(frozen=True)
class JobRecord:
    """The result of one identity job. The field names are part of the stored format."""

    identity: int
    fingerprint: str
    """A hash of the job's inputs. The record is valid only for a job with the same fingerprint."""
    rows: list[ManifestRow]
    failure: str | None = None
    seconds: float = field(default=0, compare=False)
    """The worker time that the job used."""

    def get_image_hashes(self) -> dict[str, str]:
        """Return the SHA-256 hash of each of the job's images, by staged file name."""
        crop_hashes = {get_crop_file_name(row.key): row.sha256 for row in self.rows if row.sha256}
        portrait_hashes = {
            get_portrait_file_name(row.key): row.portrait_sha256 for row in self.rows if row.portrait_sha256
        }
        return crop_hashes | portrait_hashes

    @property
    def rows_digest(self) -> str:
        """A hash of `rows`."""
        return compute_fingerprint([to_stored_record(vars(row)) for row in self.rows])[:_DIGEST_LENGTH]

    def to_summary(self) -> JobSummary:
        """Summarize the record. A failed job counts as having generated no images."""
        generated_rows = [] if self.failure else [row for row in self.rows if row.kind != "real"]
        similarities = [
            row.similarity or 0 for row in generated_rows if row.similarity is not None or row.reason == NO_FACE_REASON
        ]
        return JobSummary(
            identity=self.identity,
            fingerprint=self.fingerprint,
            rows_digest=self.rows_digest,
            generated_count=len(generated_rows),
            passed_count=sum(row.passed for row in generated_rows),
            median_similarity=median(similarities) if similarities else None,
            duration_seconds=round(self.seconds, 3),
            failure=self.failure,
        )


def get_crop_file_name(key: str) -> str:
    """Return the name under which the aligned crop of sample `key` is staged."""
    return f"{key}.jpg"


def get_portrait_file_name(key: str) -> str:
    """Return the name under which the full-size image of sample `key` is staged."""
    return f"{key}.portrait.jpg"


@dataclass(frozen=True)
class BuildStateStore:
    """Reads and writes the build state in the private directory of `dataset`.

    A missing file reads as empty. A corrupt table of identities, photos or extra columns raises InputError.
    """

    dataset: Dataset

    def read_identities(self) -> list[IdentityEntry]:
        with suppress(FileNotFoundError):
            return [IdentityEntry(**row) for row in iter_parquet_rows(self._identities_path)]
        return []

    def read_identity_names(self) -> dict[int, str]:
        """Return the name of each identity, by number."""
        return {entry.identity: entry.name for entry in self.read_identities()}

    def write_identities(self, identity_entries: Iterable[IdentityEntry]) -> None:
        write_parquet_rows(self._identities_path, (vars(entry) for entry in identity_entries), _IDENTITIES_SCHEMA)

    def write_photo_index(
        self,
        path_key_pairs: Iterable[tuple[str, str]],
        skip_reasons_by_path: Mapping[str, str],
        outlier_paths: Set[str],
    ) -> None:
        """Write the path of each source file, with its manifest key or the reason why it was skipped."""
        used_rows = (
            {"path": escape_path(path), "key": key, "stranger": path in outlier_paths} for path, key in path_key_pairs
        )
        skipped_rows = (
            {"path": escape_path(path), "skipped": escape_path(reason)} for path, reason in skip_reasons_by_path.items()
        )
        write_parquet_rows(self._photos_path, chain(used_rows, skipped_rows), _PHOTOS_SCHEMA)

    def read_skip_reasons(self) -> dict[str, str]:
        """Return the reason why each skipped source file was skipped, by path."""
        return {row["path"]: row["skipped"] for row in self._iter_photo_rows() if row["skipped"]}

    def iter_photo_paths(self) -> Iterator[str]:
        """Yield the path of each source photo that has a manifest row."""
        return (row["path"] for row in self._iter_photo_rows() if row["key"])

    def read_outlier_paths(self) -> list[str]:
        """Return the paths of the used photos that appear to show another identity."""
        return [row["path"] for row in self._iter_photo_rows() if row["stranger"]]

    def remove_skipped_photos(self, should_remove: Callable[[str], bool]) -> None:
        """Remove from the photo index each skipped file whose path satisfies `should_remove`."""
        self._remove_photo_rows(lambda row: not row["key"] and should_remove(row["path"]))

    def remove_identity(self, identity: int) -> None:
        """Remove the photo rows, extra columns, faces, entry, staged images, adapter and job record of `identity`."""
        AdapterFile(self.dataset, identity).remove_files()
        key_prefix = get_key_prefix(identity)
        self._remove_photo_rows(lambda row: (row["key"] or "").startswith(key_prefix))
        columns_by_key = self.read_extra_columns()
        self.write_extra_columns(
            {key: cells for key, cells in columns_by_key.items() if not key.startswith(key_prefix)}
        )

        remaining_entries = [entry for entry in self.read_identities() if entry.identity != identity]
        write_packed_faces(self.dataset, read_packed_faces(self.dataset, remaining_entries))
        self.write_identities(
            replace(entry, twin=None) if entry.twin == identity else entry for entry in remaining_entries
        )
        self.remove_staged_images(identity)
        self._get_record_path(identity).unlink(missing_ok=True)

    def read_extra_columns(self) -> dict[str, dict[str, str]]:
        """Return the additional cells of the user's photo table, by the key of a real photo and then by column."""
        content = read_if_present(self._columns_path)
        with wrap_input_errors(f"Cannot read {self._columns_path}, which is corrupt. Restore it from a copy"):
            return json.loads(content or "{}")

    def write_extra_columns(self, columns_by_key: dict[str, dict[str, str]]) -> None:
        write_json(self._columns_path, columns_by_key)

    def read_job_record(self, identity: int) -> JobRecord | None:
        """Return the last committed record of `identity`, or None if there is none."""
        path = self._get_record_path(identity)
        content = read_if_present(path)
        if not content:
            return None
        with wrap_input_errors(f"Cannot read {path}"):
            fields = json.loads(content)
            fields["rows"] = [ManifestRow(**row) for row in fields["rows"]]
            return JobRecord(**fields)

    def commit_job(self, record: JobRecord, images: Mapping[str, bytes]) -> JobSummary:
        """Stage `images` and then write `record`, which marks the job as finished.

        A record has the hash of each image, so after an interruption it cannot be paired with another job's images.
        """
        self.write_staged_images(record.identity, images)
        fields = {**vars(record), "rows": [to_stored_record(vars(row)) for row in record.rows]}
        write_bytes(self._get_record_path(record.identity), json.dumps(fields, allow_nan=False).encode())
        return record.to_summary()

    def read_completed_record(self, identity: int, *fingerprints: str) -> JobRecord | None:
        """Return the record of `identity` if its job succeeded and has one of `fingerprints`, and otherwise None."""
        record = self.read_job_record(identity)
        if record is None or record.fingerprint not in fingerprints or record.failure:
            return None
        return record

    def write_staged_images(self, identity: int, images: Mapping[str, bytes]) -> None:
        """Store the `images` of `identity`, by file name, until they are written to shards."""
        with open_atomic(self._get_staging_path(identity)) as file, zipfile.ZipFile(file, "w") as archive:
            for file_name, jpeg in images.items():
                archive.writestr(file_name, jpeg)

    def read_staged_images(self, identity: int) -> dict[str, bytes]:
        """Return the staged images by file name. A corrupt archive reads as empty, so that the job is repeated."""
        content = read_if_present(self._get_staging_path(identity)) or b""
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(io.BytesIO(content)) as archive:
            return {file_name: archive.read(file_name) for file_name in archive.namelist()}
        return {}

    def remove_staged_images(self, identity: int) -> None:
        self._get_staging_path(identity).unlink(missing_ok=True)

    def clear_staging(self) -> None:
        """Remove the staged images of all identities."""
        remove_tree(self.dataset.private_directory / "staging")

    def _iter_photo_rows(self) -> Iterator[_PhotoRow]:
        with suppress(FileNotFoundError):
            yield from cast(Iterator[_PhotoRow], iter_parquet_rows(self._photos_path))

    def _remove_photo_rows(self, should_remove: Callable[[_PhotoRow], bool]) -> None:
        remaining_rows = (row for row in self._iter_photo_rows() if not should_remove(row))
        write_parquet_rows(self._photos_path, remaining_rows, _PHOTOS_SCHEMA)

    @property
    def _identities_path(self) -> StoragePath:
        return self.dataset.private_directory / "identities.parquet"

    @property
    def _photos_path(self) -> StoragePath:
        return self.dataset.private_directory / "photos.parquet"

    @property
    def _columns_path(self) -> StoragePath:
        return self.dataset.private_directory / "columns.json"

    def _get_record_path(self, identity: int) -> StoragePath:
        return self.dataset.private_directory / "people" / f"{identity:06d}.json"

    def _get_staging_path(self, identity: int) -> StoragePath:
        return self.dataset.private_directory / "staging" / f"{identity:06d}.zip"


def open_summary_journal(dataset: Dataset) -> Journal:
    """Return the journal whose entries are the fields of a `JobSummary`, of which the first is the identity."""
    return Journal(dataset.private_directory / "outcomes")
