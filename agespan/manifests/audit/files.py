"""Check that a dataset's shards, its manifest and `dataset.json` agree, and that no identity is in two splits.

A build writes the shards and the manifest from the same rows, and stores a hash of their hashes as `DatasetInfo.seal`.
If the seal is valid and a shard matches its hash, the shard still agrees with the manifest. Only the other shards need
to be parsed.
"""

import os
from collections.abc import Callable, Iterator, Mapping, Set
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa

from agespan.common import heartbeat
from agespan.common.hashing import compute_file_sha256
from agespan.common.storage.paths import Url, get_file_size
from agespan.manifests.audit.adapters import audit_adapters
from agespan.manifests.audit.findings import AuditCheck
from agespan.manifests.audit.results import AuditFinding
from agespan.manifests.audit.rows import audit_manifest_rows, scan_manifest
from agespan.manifests.audit.shards import audit_shard_contents
from agespan.manifests.build_state.tombstones import read_tombstones
from agespan.manifests.dataset import SHARD_PATH_PATTERN, Dataset
from agespan.manifests.schema import DatasetInfo, select_manifest_schema
from agespan.manifests.shards import get_portrait_shard_name

_MAX_THREAD_COUNT = 8


def audit_dataset_files(dataset: Dataset, *, read_all_shards: bool = False) -> list[AuditFinding]:
    """Return the inconsistencies in `dataset`, or an empty list if there are none.

    With `read_all_shards`, also compare every sample of the shards that match their hashes.
    """
    heartbeat.record_progress(heartbeat.LONG_CALL_GRACE_SECONDS)
    info = dataset.read_info()
    if not info.complete:
        check = AuditCheck("complete", "Repeat its command to resume it.")
        return [check.make_finding("The build is unfinished.")]
    pending_erasure_count = sum(not tombstone.erased for tombstone in read_tombstones(dataset))
    if pending_erasure_count:
        check = AuditCheck("complete", "Repeat 'agespan forget'.")
        return [check.make_finding(f"{pending_erasure_count} removal(s) of an identity are unfinished.")]

    # The clients of other remote file systems may not be thread-safe.
    is_thread_safe = not isinstance(dataset.root, Url) or dataset.root.is_object_store
    executor = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREAD_COUNT))
    try:
        return list(_iter_findings(dataset, info, executor.map if is_thread_safe else map, read_all_shards))
    finally:
        executor.shutdown(cancel_futures=True)


def _iter_findings(
    dataset: Dataset, info: DatasetInfo, map_function: Callable[..., Iterator[bool]], read_all_shards: bool
) -> Iterator[AuditFinding]:
    """Audit a complete dataset. `map_function` hashes the shards, in the background if it uses threads."""
    listed_shards = {name for name in info.shards if SHARD_PATH_PATTERN.fullmatch(name)}
    existing_files = dataset.list_shard_files()
    shard_names = sorted(listed_shards & existing_files)
    hash_results = map_function(partial(_is_shard_intact, dataset, info), shard_names)

    if not dataset.manifest_path.exists():
        yield AuditCheck("manifest").make_finding("manifest.parquet is missing.")
        return
    is_manifest_intact = compute_file_sha256(dataset.manifest_path) == info.manifest_sha256
    if not is_manifest_intact:
        yield AuditCheck("hashes").make_finding("manifest.parquet differs from its hash in dataset.json.")
    is_sealed = is_manifest_intact and info.has_valid_seal
    parse_error = None if is_sealed else _find_manifest_parse_error(dataset)
    if parse_error:
        yield AuditCheck("manifest").make_finding(f"manifest.parquet cannot be read ({parse_error}).")
        return

    summary = scan_manifest(dataset)
    yield from audit_manifest_rows(dataset, info, summary)
    sample_counts = _add_portrait_shards(summary.sample_counts_by_shard)
    yield from _compare_shard_lists(dataset, sample_counts.keys(), listed_shards, existing_files)

    altered_shards = [name for name, is_intact in zip(shard_names, hash_results, strict=True) if not is_intact]
    for name in altered_shards:
        yield AuditCheck("hashes").make_finding(f"{name} differs from its size or hash in dataset.json.")
    if read_all_shards or not is_sealed:
        yield from audit_shard_contents(dataset, info, shard_names)
    else:
        miscounted_shards = [name for name in shard_names if sample_counts.get(name) != info.shards[name].samples]
        yield from audit_shard_contents(dataset, info, {*altered_shards, *miscounted_shards})
    yield from audit_adapters(dataset, info, verify_hashes=read_all_shards)


def _add_portrait_shards(sample_counts_by_shard: Mapping[str, int]) -> dict[str, int]:
    """Return a copy that also has the portrait shard of each crop shard, which the manifest does not list."""
    portrait_counts = {get_portrait_shard_name(name): count for name, count in sample_counts_by_shard.items()}
    return {**sample_counts_by_shard, **portrait_counts}


def _compare_shard_lists(
    dataset: Dataset, manifest_shards: Set[str], listed_shards: Set[str], existing_files: Set[str]
) -> Iterator[AuditFinding]:
    """Compare the shards in `dataset.json` (`listed_shards`) with those in the manifest and in the storage."""
    check = AuditCheck("shards")
    yield from check.report_items("The manifest and dataset.json disagree on shards", manifest_shards ^ listed_shards)

    missing_shards = listed_shards - existing_files
    if not dataset.has_real_photos:  # They were removed for sharing.
        missing_shards = {name for name in missing_shards if not name.startswith("real/")}
    yield from check.report_items("Shards are missing", missing_shards)

    unlisted_files = existing_files - listed_shards
    yield from AuditCheck("shards", "Move them out.").report_items("Files are not part of the dataset", unlisted_files)


def _find_manifest_parse_error(dataset: Dataset) -> str | None:
    """Parse the whole manifest, and return the first line of the error, or None if it has the expected schema."""
    try:
        for batch in dataset.iter_manifest_batches():
            batch.validate(full=True)
            batch.cast(select_manifest_schema(batch.column_names))
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        return str(error).partition("\n")[0]
    return None


def _is_shard_intact(dataset: Dataset, info: DatasetInfo, shard_name: str) -> bool:
    """Return whether the shard has the size and the hash that `info` records."""
    path = dataset.root / shard_name
    expected = info.shards[shard_name]
    return get_file_size(path) == expected.bytes and compute_file_sha256(path) == expected.sha256
