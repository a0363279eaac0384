"""The page of an audit: its findings, with the images of the affected samples that can still be read."""

import tarfile
from contextlib import suppress

import pyarrow as pa
import pyarrow.compute as pc

from agespan.common.storage.paths import StoragePath
from agespan.manifests.audit.results import AuditSummary
from agespan.manifests.dataset import SHARD_PATH_PATTERN, Dataset
from agespan.manifests.shards import read_shard
from agespan.reports.contact_sheet import ContactSheetCell, to_jpeg_data_url
from agespan.reports.rendering import write_template

_MAX_FINDING_COUNT = 200
_MAX_IMAGES_PER_FINDING = 8


def write_audit_page(path: StoragePath, dataset: Dataset, result: AuditSummary) -> None:
    findings = result["findings"][:_MAX_FINDING_COUNT]
    keys_by_finding = [finding["samples"][:_MAX_IMAGES_PER_FINDING] for finding in findings]
    images_by_key = _read_images(dataset, {key for keys in keys_by_finding for key in keys})
    cells_by_finding = [[ContactSheetCell(images_by_key.get(key), key) for key in keys] for keys in keys_by_finding]
    write_template(
        path,
        "audit.html",
        banner="This page may show real photos and names.",
        ok=result["ok"],
        findings=list(zip(findings, cells_by_finding, strict=True)),
    )


def _read_images(dataset: Dataset, keys: set[str]) -> dict[str, str]:
    """Return a data URL for each of `keys` that can be read. The manifest and any shard may be damaged."""
    rows = []
    with suppress(OSError, KeyError, pa.ArrowException):
        batches = dataset.iter_manifest_batches(["key", "shard"], pc.field("key").isin(pa.array(keys, pa.string())))
        rows = [row for batch in batches for row in batch.to_pylist()]
    images_by_key = {}
    for shard in dict.fromkeys(row["shard"] for row in rows):
        if shard and SHARD_PATH_PATTERN.fullmatch(shard):
            with suppress(OSError, tarfile.TarError):
                for key, files in read_shard(dataset.root / shard, keys):
                    images_by_key[key] = to_jpeg_data_url(files.get("jpg", b""))
    return images_by_key
