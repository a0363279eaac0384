"""Parse shards, and report each sample that differs from its manifest row."""

import json
import tarfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from agespan.common.hashing import compute_sha256
from agespan.common.storage.strict_yaml import JsonObject
from agespan.manifests.audit.findings import AuditCheck
from agespan.manifests.audit.results import AuditFinding
from agespan.manifests.dataset import Dataset
from agespan.manifests.schema import DatasetInfo, to_stored_record
from agespan.manifests.shards import get_crop_shard_name, read_shard


def audit_shard_contents(dataset: Dataset, info: DatasetInfo, shard_names: Collection[str]) -> Iterator[AuditFinding]:
    """Compare the keys, image hashes and labels in each of `shard_names` with the manifest."""
    if not shard_names:
        return
    tables_by_shard = _read_manifest_by_shard(dataset, [get_crop_shard_name(name) for name in shard_names])
    for shard_name in sorted(shard_names):
        tables = tables_by_shard.get(get_crop_shard_name(shard_name), [])
        rows_by_key = {row["key"]: row for table in tables for row in table.to_pylist()}
        yield from _audit_shard(dataset, shard_name, info.shards[shard_name].samples, rows_by_key)


def _read_manifest_by_shard(dataset: Dataset, shard_names: list[str]) -> dict[str, list[pa.Table]]:
    """Return the manifest rows of each of `shard_names`, as Arrow tables to limit memory use."""
    row_filter = pc.field("shard").isin(pa.array(shard_names, pa.string()))
    tables_by_shard = defaultdict(list)
    for batch in dataset.iter_manifest_batches(row_filter=row_filter):
        for shard_name in pc.unique(batch["shard"]).to_pylist():
            tables_by_shard[shard_name].append(batch.filter(pc.field("shard") == shard_name))
    return tables_by_shard


def _audit_shard(
    dataset: Dataset, shard_name: str, expected_count: int, rows_by_key: dict[str, JsonObject]
) -> Iterator[AuditFinding]:
    """Compare one shard with its manifest rows, and with the sample count `expected_count` from `dataset.json`."""
    stored_keys = []
    altered_keys = []
    mislabelled_keys = []
    try:
        for key, files in read_shard(dataset.root / shard_name):
            stored_keys.append(key)
            row = rows_by_key.get(key)
            if row is None:
                continue
            hash_column = "sha256" if shard_name == row["shard"] else "portrait_sha256"
            if compute_sha256(files.get("jpg", b"")) != row.get(hash_column):
                altered_keys.append(key)
            if not _has_expected_labels(files, row):
                mislabelled_keys.append(key)
    except tarfile.TarError as error:
        yield AuditCheck("shards").make_finding(f"{shard_name} cannot be read to its end ({error}).")

    if not len(stored_keys) == expected_count == len(rows_by_key):
        counts = f"{len(stored_keys)} samples, dataset.json says {expected_count} and the manifest {len(rows_by_key)}"
        yield AuditCheck("counts").make_finding(f"{shard_name} holds {counts}.")
    yield from _compare_keys(shard_name, stored_keys, set(rows_by_key))
    yield from AuditCheck("hashes").report_samples(
        f"Images in {shard_name} differ from the manifest's hashes", altered_keys
    )
    yield from AuditCheck("labels").report_samples(f"Labels in {shard_name} differ from the manifest", mislabelled_keys)


def _compare_keys(shard_name: str, stored_keys: list[str], expected_keys: set[str]) -> Iterator[AuditFinding]:
    """Report the duplicate, missing and unexpected keys of a shard."""
    check = AuditCheck("keys")
    duplicate_keys = [key for key, count in Counter(stored_keys).items() if count > 1]
    missing_keys = expected_keys - set(stored_keys)
    unexpected_keys = set(stored_keys) - expected_keys
    yield from check.report_samples(f"Keys appear twice in {shard_name}", duplicate_keys)
    yield from check.report_samples(f"{shard_name} lacks samples", missing_keys)
    yield from check.report_samples(f"{shard_name} has samples that the manifest does not list for it", unexpected_keys)


def _has_expected_labels(files: dict[str, bytes], row: JsonObject) -> bool:
    """Return whether a sample's `cls` and `json` files exist and match its manifest `row`."""
    try:
        return int(files["cls"]) == row["identity"] and json.loads(files["json"]) == to_stored_record(row)
    except KeyError, ValueError:
        return False
