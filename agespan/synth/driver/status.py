"""Read the progress of a build from its dataset directory."""

from typing import Literal

import pyarrow.parquet as pq

from agespan.common.storage import lease
from agespan.common.storage.paths import PathLikeOrUrl, resolve_path
from agespan.common.storage.strict_yaml import JsonObject
from agespan.manifests.dataset import Dataset
from agespan.synth.results import BuildStatus

# A build counts as running until it has missed four renewals of its lease.
_MAX_LEASE_AGE_SECONDS = 4 * lease.RENEW_INTERVAL_SECONDS


def read_build_status(location: PathLikeOrUrl) -> BuildStatus:
    """Read the status of the dataset at `location`, or raise InputError if there is none."""
    dataset = Dataset(resolve_path(location))
    is_running = bool(lease.get_lease_holder(dataset.root, _MAX_LEASE_AGE_SECONDS))
    stored = dataset.read_status()
    info = dataset.read_info() if dataset.info_path.is_file() else None
    if not (is_running or stored):
        Dataset.open(location)  # It names what the location holds instead.
    # A build that adds identities leaves the dataset complete until its first job begins.
    is_complete = bool(info and info.complete and stored.get("finished", True))
    if is_complete and not stored:
        stored = _count_manifest_rows(dataset)

    state: Literal["running", "stopped", "finished"]
    if is_running:
        state = "running"
        remaining_seconds = stored.get("seconds_left")
    elif is_complete:
        state = "finished"
        remaining_seconds = 0
    else:
        state = "stopped"
        remaining_seconds = None
    return {
        "dataset": str(dataset.root),
        "state": state,
        "stage": None if state == "finished" else stored.get("stage"),
        "people": stored.get("people"),
        "done": stored.get("done", 0),
        "failed": stored.get("failed", []),
        "yield": stored["passed"] / stored["drawn"] if stored.get("drawn") else None,
        "workers": stored.get("workers", 0) if is_running else 0,
        "worker_hours": stored.get("worker_hours"),
        "gpu_hours": stored.get("gpu_hours"),
        "seconds_left": remaining_seconds,
        "error": stored.get("error") if state == "stopped" else None,
    }


def _count_manifest_rows(dataset: Dataset) -> JsonObject:
    """Recompute the counts of `status.json`, which a copy without `private/` lacks."""
    with dataset.manifest_path.open("rb") as file, pq.ParquetFile(file, pre_buffer=False) as manifest:
        columns = manifest.read(["identity", "kind", "reason", "failed_gate"], use_threads=False).to_pydict()
    finished_identities = set()
    generated_count = 0
    passed_count = 0
    for identity, kind, reason, failed_gate in zip(*columns.values(), strict=True):
        if kind == "real":
            continue
        generated_count += 1
        if not reason:
            finished_identities.add(identity)
            if not failed_gate:
                passed_count += 1
    return {
        "people": len(set(columns["identity"])),
        "done": len(finished_identities),
        "drawn": generated_count,
        "passed": passed_count,
    }
