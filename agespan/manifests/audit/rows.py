"""Check the manifest for internal consistency, one batch of rows at a time.

Memory use is proportional to the number of identities, not to the number of images.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from agespan.manifests.audit.findings import AuditCheck, format_identity_label
from agespan.manifests.audit.results import AuditFinding
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.schema import SPLITS, DatasetInfo


class RowRule(NamedTuple):
    """A condition that each manifest row must meet."""

    check_name: str
    description: str
    is_violated: pc.Expression


_SCANNED_COLUMNS = ["key", "identity", "split", "kind", "role", "reason", "shard", "sha256"]
_KEY = pc.field("key")
_SHARD = pc.field("shard")
_SHARD_MATCHES_SPLIT = reduce(
    or_, [(pc.field("split") == split) & pc.match_substring(_SHARD, f"/{split}-") for split in SPLITS]
)
_ROW_RULES = (
    RowRule(
        "keys",
        "Keys have characters that WebDataset would misread",
        _KEY.is_null() | ~pc.match_substring_regex(_KEY, r"^[\w-]+$"),
    ),
    RowRule(
        "counts",
        "Rows must have either a shard or a reason for rejection",
        pc.field("reason").is_null() == _SHARD.is_null(),
    ),
    RowRule(
        "splits",
        "Samples are in a shard of another split",
        _SHARD.is_valid() & ~_SHARD_MATCHES_SPLIT,
    ),
    RowRule(
        "splits",
        "Real photos, and only those, belong under real/",
        (pc.field("kind") == "real") != pc.starts_with(_SHARD, "real/"),
    ),
)
_VIOLATES_ANY_RULE = reduce(or_, [rule.is_violated for rule in _ROW_RULES])


@dataclass(frozen=True)
class ManifestSummary:
    """The aggregates that one pass over the manifest collects."""

    violating_keys: dict[str, list[str]]
    """The keys of the rows that violate each rule, by `RowRule.description`."""
    has_ascending_keys: bool
    identity_splits: set[tuple[int, str]]
    """Each distinct pair of identity and split."""
    sample_counts_by_shard: Counter[str]
    gallery_table: pa.Table | None
    """The columns `sha256` and `key` of the gallery photos, or None if the manifest is empty."""


def scan_manifest(dataset: Dataset) -> ManifestSummary:
    """Read the manifest once, and return the aggregates that `audit_manifest_rows` needs."""
    violating_keys = defaultdict[str, list[str]](list)
    has_ascending_keys = True
    previous_key = ""
    identity_splits = set[tuple[int, str]]()
    sample_counts_by_shard = Counter[str]()
    gallery_tables = []
    for batch in dataset.iter_manifest_batches(_SCANNED_COLUMNS):
        violating_rows = batch.filter(_VIOLATES_ANY_RULE)
        if len(violating_rows):
            for rule in _ROW_RULES:
                violating_keys[rule.description] += violating_rows.filter(rule.is_violated)["key"].to_pylist()

        batch_keys = batch["key"].combine_chunks().cast(pa.string())
        keys = pa.concat_arrays([pa.array([previous_key], pa.string()), batch_keys])
        has_ascending_keys &= _is_strictly_ascending(keys)
        previous_key = keys[-1].as_py()

        distinct_pairs = batch.group_by(["identity", "split"]).aggregate([]).to_pydict()
        identity_splits.update(zip(distinct_pairs["identity"], distinct_pairs["split"], strict=True))
        sample_counts_by_shard.update(_count_values(batch["shard"].drop_null()))
        gallery_rows = batch.filter(pc.field("role") == "gallery")
        gallery_tables.append(gallery_rows.select(["sha256", "key"]).drop_null())
    gallery_table = pa.concat_tables(gallery_tables) if gallery_tables else None
    return ManifestSummary(violating_keys, has_ascending_keys, identity_splits, sample_counts_by_shard, gallery_table)


def audit_manifest_rows(dataset: Dataset, info: DatasetInfo, summary: ManifestSummary) -> Iterator[AuditFinding]:
    """Report invalid rows, duplicate keys, inconsistent splits, and gallery photos that were used for training."""
    for rule in _ROW_RULES:
        keys = summary.violating_keys.get(rule.description, [])
        yield from AuditCheck(rule.check_name).report_samples(rule.description, keys)
    if not summary.has_ascending_keys:  # A build sorts the manifest, so the keys rarely need to be counted.
        yield from AuditCheck("keys").report_samples("Keys appear twice in the manifest", _find_duplicate_keys(dataset))
    yield from _audit_splits(dataset, info, summary.identity_splits)
    if summary.gallery_table:
        leaked_keys = _find_leaked_gallery_keys(dataset, summary.gallery_table)
        yield from AuditCheck("gallery").report_samples("Gallery photos were also trained on", leaked_keys)


def _audit_splits(dataset: Dataset, info: DatasetInfo, identity_splits: set[tuple[int, str]]) -> Iterator[AuditFinding]:
    """Report identities that are in several splits, or whose split in `identity_splits` differs from `info`."""
    check = AuditCheck("splits")
    split_counts = Counter(identity for identity, _ in identity_splits)
    multi_split_identities = [identity for identity, count in split_counts.items() if count > 1]
    if multi_split_identities:
        names_by_identity = BuildStateStore(dataset).read_identity_names()
        labels = [format_identity_label(identity, names_by_identity) for identity in multi_split_identities]
        rows = dataset.read_rows(pc.field("identity").isin(multi_split_identities))
        yield from check.report_items("Identities are in more than one split", labels, [row.key for row in rows])

    listed_splits = {(identity, split) for split, identities in info.identities.items() for identity in identities}
    mismatched_identities = {identity for identity, _ in identity_splits ^ listed_splits}
    description = "The manifest and dataset.json disagree on the split of identities"
    yield from check.report_items(description, mismatched_identities)


def _find_duplicate_keys(dataset: Dataset) -> list[str]:
    keys = pa.concat_tables(dataset.iter_manifest_batches(["key"]))["key"]
    return [key for key, count in _count_values(keys).items() if count > 1]


def _find_leaked_gallery_keys(dataset: Dataset, gallery_table: pa.Table) -> set[str]:
    """Return the keys in `gallery_table` whose image hash is also that of a row with the role `source`."""
    leaked_keys = set[str]()
    for batch in dataset.iter_manifest_batches(["role", "sha256"]):
        source_hashes = batch.filter(pc.field("role") == "source")["sha256"].combine_chunks()
        is_leaked = pc.is_in(gallery_table["sha256"], source_hashes)
        leaked_keys.update(gallery_table.filter(is_leaked)["key"].to_pylist())
    return leaked_keys


def _is_strictly_ascending(values: pa.Array) -> bool:
    """Return whether each of `values` is less than the next. A comparison with null is false."""
    is_less_than_next = pc.less(values[:-1], values[1:])
    return bool(pc.all(is_less_than_next, skip_nulls=False).as_py())


def _count_values(values: pa.ChunkedArray) -> dict[str, int]:
    return {entry["values"]: entry["counts"] for entry in pc.value_counts(values).to_pylist()}
