"""The link between a fine-tuning run and its datasets: the run's command line, and each dataset's list of runs."""

import logging

from pydantic import BaseModel

from agespan.common.errors import wrap_input_errors
from agespan.common.hashing import compute_fingerprint
from agespan.common.storage.files import write_bytes, write_json
from agespan.common.storage.listing import list_visible_names
from agespan.common.storage.output_directory import SETTINGS_FILE_NAME
from agespan.common.storage.output_guard import get_relative_location, resolve_relative_location
from agespan.common.storage.paths import StoragePath, read_if_present
from agespan.manifests.dataset import Dataset

log = logging.getLogger(__name__)

_LOCATION_SEPARATOR = "\0"  # No path contains it.
_REGISTRATION_NAME_LENGTH = 16


class RunRecord(BaseModel):
    """The command line of a run. Locations are relative to the run's directory."""

    sources: list[str]
    source_settings: str
    """The hash of the settings that select, align and split the faces of `sources`."""
    benchmarks: list[str]
    breakdown: list[str]
    min_quality: float


def read_run_record(run_directory: StoragePath) -> RunRecord | None:
    """Return the run's record, or None for a new directory and for a run of agespan 0.1.0."""
    path = _get_record_path(run_directory)
    stored = read_if_present(path)
    with wrap_input_errors(f"Cannot read {path}"):
        return None if stored is None else RunRecord.model_validate_json(stored)


def write_run_record(run_directory: StoragePath, record: RunRecord) -> None:
    """Store `record`. An equal record is left untouched, so that repeating a finished run changes no file."""
    if read_run_record(run_directory) != record:
        write_json(_get_record_path(run_directory), record.model_dump())


def register_run(dataset: Dataset, run_directory: StoragePath) -> None:
    """Record the location of a run in `dataset`, so that `forget` finds the run.

    The relative location stays valid if both directories move together, and the absolute one if only the dataset
    moves. A dataset without private/ is skipped: it has no names, so no identity can be forgotten in it.
    """
    locations = [get_relative_location(run_directory, dataset.root), str(run_directory)]
    content = _LOCATION_SEPARATOR.join(locations)
    path = _get_registry_path(dataset) / compute_fingerprint(content)[:_REGISTRATION_NAME_LENGTH]
    try:
        if dataset.private_directory.exists() and not path.exists():
            write_bytes(path, content.encode(errors="surrogateescape"))
    except OSError as error:
        log.warning(
            "Cannot record this run in %s, so 'agespan forget' will not find it: %s", dataset.private_directory, error
        )


def list_registered_runs(dataset: Dataset) -> list[list[StoragePath]]:
    """Return the possible directories of each registered run. The last is its directory at registration."""
    registry = _get_registry_path(dataset)
    runs = []
    for name in sorted(list_visible_names(registry)):
        locations = (registry / name).read_bytes().decode(errors="surrogateescape").split(_LOCATION_SEPARATOR)
        runs.append([resolve_relative_location(location, dataset.root) for location in locations])
    return runs


def get_sibling_run_directory(dataset: Dataset) -> StoragePath:
    """Return the directory in which `agespan run` fine-tunes on `dataset`. agespan 0.1.0 did not register it."""
    return dataset.root.parent / "finetune"


def is_run_of(run_directory: StoragePath, dataset: Dataset) -> bool:
    """Return whether `run_directory` holds a run on `dataset`, and not on the original from which it was copied.

    A copy includes the original's list of runs. If a run's source no longer exists, the dataset was moved instead.
    """
    record = read_run_record(run_directory)
    if record is not None:
        sources = [resolve_relative_location(location, run_directory) for location in record.sources]
        return any(source == dataset.root or not source.exists() for source in sources)
    return has_run_layout(run_directory, dataset.root) and (run_directory / SETTINGS_FILE_NAME).exists()


def has_run_layout(run_directory: StoragePath, dataset_directory: StoragePath) -> bool:
    """Return whether these are the two directories that `agespan run` writes."""
    return run_directory.name == "finetune" and dataset_directory == run_directory.parent / "dataset"


def _get_registry_path(dataset: Dataset) -> StoragePath:
    return dataset.private_directory / "runs"


def _get_record_path(run_directory: StoragePath) -> StoragePath:
    return run_directory / "private" / "command.json"
