"""Remove one identity from a dataset's files. Every step is idempotent, so an interrupted erasure can be repeated."""

import tarfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from agespan.common.hashing import compute_file_sha256
from agespan.common.storage.files import remove_files, remove_tree, write_json
from agespan.common.storage.paths import StoragePath
from agespan.manifests.audit.shards import audit_shard_contents
from agespan.manifests.build_state.adapters import ADAPTER_DIRECTORY_NAME
from agespan.manifests.build_state.face_index import find_identity_detections, open_detection_journal
from agespan.manifests.build_state.sharding import ShardGroup, plan_shard_groups, write_manifest_tables
from agespan.manifests.build_state.store import BuildStateStore, JobSummary, open_summary_journal, sum_job_counts
from agespan.manifests.build_state.tombstones import Tombstone, hash_name, make_placeholder_entries, read_tombstones
from agespan.manifests.dataset import SHARD_PATH_PATTERN, Dataset
from agespan.manifests.readers.collection import escape_path
from agespan.manifests.schema import DatasetInfo, ShardInfo, Split, get_key_prefix
from agespan.manifests.shards import ShardSample, get_crop_shard_name, read_shard, write_shard


def erase_identity(
    dataset: Dataset,
    tombstone: Tombstone,
    quota_history: Sequence[Mapping[Split, int]],
    contains_name: Callable[[str], bool],
) -> list[str]:
    """Remove the identity of `tombstone` from `dataset`, and return the names of the rewritten shards.

    `quota_history` has the images per identity, which determine the shard groups, before each extension and then now.
    `contains_name` tests a path or a message for the identity's name. Reports that show images are deleted, and the
    caller must write them again.
    """
    report_paths = (dataset.root / "report.html", dataset.private_directory / "report.html", dataset.audit_page_path)
    for path in report_paths:
        path.unlink(missing_ok=True)
    if not tombstone.retired:
        (dataset.study_directory / "study.html").unlink(missing_ok=True)
        _erase_from_detections(dataset, tombstone, contains_name)
    identity = tombstone.identity
    if identity is not None:
        BuildStateStore(dataset).remove_identity(identity)
        open_summary_journal(dataset).remove_entries(lambda entry: entry[0] == identity)
    _erase_from_status(dataset, tombstone.tags, contains_name)
    if identity is None:
        return []

    info = dataset.read_info()
    shard_names: list[str] = []
    # Until an extension finishes, the identity may also be in its earlier shard groups.
    for quotas in quota_history[-1:] if info.complete else quota_history:
        shard_group = _find_shard_group(dataset, identity, quotas)
        # Without this file, the next build writes the shard group again from the remaining identities.
        shard_group.get_rows_path(dataset).unlink(missing_ok=True)
        shard_names += shard_group.shard_names
    rewritten_shards = {}
    for shard_name in dict.fromkeys(shard_names):
        shard_info = _erase_from_shard(dataset.root / shard_name, info.shards.get(shard_name), identity)
        if shard_info is not None:
            rewritten_shards[shard_name] = shard_info
    _erase_from_manifest_and_info(dataset, info, identity, rewritten_shards)
    return list(rewritten_shards)


def remove_build_outputs(dataset: Dataset) -> None:
    """Remove what a build wrote, apart from `forgotten.json`. Any other file in the directory is kept."""
    shard_names = [name for name in dataset.list_shard_files() if SHARD_PATH_PATTERN.fullmatch(name)]
    remove_files(dataset.root, shard_names)
    for directory_name in ("people", "lots", "staging", "outcomes", ADAPTER_DIRECTORY_NAME):
        remove_tree(dataset.private_directory / directory_name)
    open_detection_journal(dataset).remove_entries(lambda _: True)
    remove_files(dataset.private_directory, ["identities.parquet", "faces.parquet", "photos.parquet", "columns.json"])
    remove_files(dataset.private_directory, ["report.html", "audit.html", "study/study.html"])
    remove_files(dataset.root, ["report.html", "README.md", "croissant.json", "manifest.parquet"])


def _erase_from_detections(dataset: Dataset, tombstone: Tombstone, contains_name: Callable[[str], bool]) -> None:
    """Remove the identity's detection results, and its skipped photos from the photo index."""
    store = BuildStateStore(dataset)
    identities = set() if tombstone.identity is None else {tombstone.identity}
    detections_by_fingerprint = find_identity_detections(dataset, store.read_identities(), identities, tombstone.tags)
    skipped_paths = {
        escape_path(path)
        for detections in detections_by_fingerprint.values()
        for path in detections.skip_reasons_by_path
    }
    store.remove_skipped_photos(lambda path: path in skipped_paths or contains_name(path))
    open_detection_journal(dataset).remove_entries(lambda entry: entry[0] in detections_by_fingerprint)


def _erase_from_status(dataset: Dataset, name_hashes: list[str], contains_name: Callable[[str], bool]) -> None:
    """Remove the identity's name from the failures and the error in `status.json`, and recompute the counts."""
    status = dataset.read_status()
    if not status:
        return
    summaries = (JobSummary(*entry) for entry in open_summary_journal(dataset).iter_previous_entries())
    latest_summaries = {summary.identity: summary for summary in summaries}
    status |= sum_job_counts(latest_summaries.values())
    status["people"] = len(BuildStateStore(dataset).read_identities())
    status["failed"] = [failure for failure in status["failed"] if hash_name(failure["name"]) not in name_hashes]
    if contains_name(status["error"] or ""):
        status["error"] = None
    write_json(dataset.status_path, status)


def _find_shard_group(dataset: Dataset, identity: int, quotas: Mapping[Split, int]) -> ShardGroup:
    """Return the shard group of `identity`, which must have a tombstone. The group's digests are empty."""
    stored_entries = BuildStateStore(dataset).read_identities()
    placeholders = make_placeholder_entries(read_tombstones(dataset))
    # An identity whose erasure is unfinished may be in both lists.
    entries_by_identity = {entry.identity: entry for entry in (*stored_entries, *placeholders)}
    empty_digests = dict.fromkeys(entries_by_identity, "")
    shard_groups = plan_shard_groups(list(entries_by_identity.values()), empty_digests, quotas)
    [shard_group] = [group for group in shard_groups if identity in group.digests_by_identity]
    return shard_group


def _erase_from_shard(path: StoragePath, recorded_info: ShardInfo | None, identity: int) -> ShardInfo | None:
    """Rewrite the shard at `path` without `identity`. Return None if it was left unchanged, or deleted as empty.

    The other samples keep their order, so the result equals that of a build without `identity`. A shard that differs
    from `recorded_info` is always rewritten, since the identity's samples may follow the corrupt part.
    """
    samples = list(_iter_readable_samples(path))
    key_prefix = get_key_prefix(identity)
    remaining_samples = [(key, files) for key, files in samples if not key.startswith(key_prefix)]
    if not remaining_samples:
        path.unlink(missing_ok=True)
        return None
    contains_identity = len(remaining_samples) < len(samples)
    if contains_identity or recorded_info is None or compute_file_sha256(path) != recorded_info.sha256:
        return write_shard(path, remaining_samples)
    return None


def _iter_readable_samples(path: StoragePath) -> Iterator[ShardSample]:
    """Yield the samples of a shard that may be missing or corrupt, up to the first error."""
    with suppress(FileNotFoundError, tarfile.TarError):
        yield from read_shard(path)


def _erase_from_manifest_and_info(
    dataset: Dataset, info: DatasetInfo, identity: int, rewritten_shards: Mapping[str, ShardInfo]
) -> None:
    """Rewrite the manifest and `dataset.json` without `identity`. An unreadable manifest is deleted.

    Earlier corruption must remain visible to an audit, so the new hashes are sealed only if the shards that the old
    seal does not cover agree with the manifest.
    """
    manifest_sha256 = None
    was_sealed = False
    try:
        was_sealed = info.has_valid_seal and compute_file_sha256(dataset.manifest_path) == info.manifest_sha256
        remaining_rows = dataset.iter_manifest_batches(row_filter=pc.field("identity") != identity)
        manifest_sha256 = write_manifest_tables(dataset, remaining_rows)
    except FileNotFoundError, pa.ArrowException:
        dataset.manifest_path.unlink(missing_ok=True)
    if not info.complete:
        return

    referenced_shards = _read_referenced_shards(dataset) if manifest_sha256 else set()
    all_shards = {**info.shards, **rewritten_shards}
    shards = {name: shard for name, shard in all_shards.items() if get_crop_shard_name(name) in referenced_shards}
    identities_by_split = {
        split: [other for other in identities if other != identity] for split, identities in info.identities.items()
    }
    updated_info = info.model_copy(
        update={
            "shards": shards,
            "identities": identities_by_split,
            "manifest_sha256": manifest_sha256,
            "measures": {},
            "seal": None,
        }
    )
    unverified_shards = shards.keys() & dataset.list_shard_files()
    if was_sealed:
        unverified_shards &= rewritten_shards.keys()
    if manifest_sha256 and not any(audit_shard_contents(dataset, updated_info, unverified_shards)):
        updated_info = updated_info.with_seal()
    dataset.write_info(updated_info)


def _read_referenced_shards(dataset: Dataset) -> set[str]:
    """Return the distinct values in the manifest's `shard` column."""
    batches = dataset.iter_manifest_batches(["shard"])
    return {shard_name for batch in batches for shard_name in pc.unique(batch["shard"]).to_pylist()}
