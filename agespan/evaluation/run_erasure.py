"""Erase a forgotten identity from the private/ directory of each fine-tuning run on a dataset."""

import json
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from itertools import chain
from typing import NamedTuple

from agespan.common.errors import InputError
from agespan.common.storage.files import remove_tree
from agespan.common.storage.lease import acquire_lease
from agespan.common.storage.output_directory import SETTINGS_FILE_NAME
from agespan.common.storage.paths import StoragePath, read_if_present
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.build_state.tombstones import Tombstone
from agespan.manifests.dataset import Dataset
from agespan.manifests.run_record import get_sibling_run_directory, is_run_of, list_registered_runs, read_run_record


class RunErasureResult(NamedTuple):
    """Sentences for the user about each run."""

    notes: list[str]
    errors: list[str]
    """One for each run from which a repetition may still erase the identity."""


def erase_from_runs(dataset: Dataset, tombstone: Tombstone) -> RunErasureResult:
    """Erase the identity of `tombstone` from every run on `dataset`. A busy or unreachable run stops no other.

    Each registered run is named in a note or an error, whether or not the identity could be erased from it.
    """
    result = RunErasureResult(notes=[], errors=[])
    registered_runs = list_registered_runs(dataset)
    reported_directories = set()
    for directory in dict.fromkeys(chain(*registered_runs, [get_sibling_run_directory(dataset)])):
        try:
            if is_run_of(directory, dataset):
                _erase_from_run(directory, dataset, tombstone)
                result.notes.append(
                    f"Erased from {directory / 'private'}. Repeat that run's command to replace its matchers and "
                    "report."
                )
                reported_directories.add(directory)
        except (InputError, OSError) as error:
            result.errors.append(
                f"The identity is erased from the dataset, but not from {directory}: {str(error).rstrip('.')}. "
                "Repeat 'agespan forget'."
            )
            reported_directories.add(directory)
    skipped_runs = (directories for directories in registered_runs if reported_directories.isdisjoint(directories))
    result.notes.extend(dict.fromkeys(map(_describe_skipped_run, skipped_runs)))
    return result


def _describe_skipped_run(directories: Sequence[StoragePath]) -> str:
    """Return the note on a registered run, none of whose possible `directories` holds a run on the dataset."""
    for directory in directories:
        if read_run_record(directory) is not None:
            return (
                f"The run in {directory} was not changed, since it reads another dataset. If that is a copy or the "
                "original of this one, forget the identity there too."
            )
    return (
        f"The run that was in {directories[-1]} is no longer there. If it was moved, its private/ directory may still "
        "hold the identity: repeat that run's command with its new location as --out."
    )


def _erase_from_run(run_directory: StoragePath, dataset: Dataset, tombstone: Tombstone) -> None:
    from agespan.evaluation import leakage  # It imports onnxruntime.

    private_directory = run_directory / "private"
    read_remaining_names = cache(lambda: _read_names_by_crop_hash(dataset))
    with acquire_lease(run_directory):
        for path in leakage.list_training_records(run_directory):
            leakage.erase_training_identity(path, tombstone, read_remaining_names)
        remove_tree(private_directory / ".agespan-faces")
        if not _is_trained_on(run_directory, dataset.compute_fingerprint()):
            # Checkpoints contain each identity's class centre, and cannot be resumed on the changed dataset.
            remove_tree(private_directory / "checkpoints")
            (private_directory / "names.json").unlink(missing_ok=True)


def _read_names_by_crop_hash(dataset: Dataset) -> dict[str, str]:
    """Return the name of each identity of `dataset`, by the SHA-256 of each of its real crops."""
    store = BuildStateStore(dataset)
    names_by_crop_hash: dict[str, str] = {}
    for entry in store.read_identities():
        record = store.read_job_record(entry.identity)
        if record is not None:
            names_by_crop_hash |= {row.sha256: entry.name for row in record.rows if row.kind == "real" and row.sha256}
    return names_by_crop_hash


def _is_trained_on(run_directory: StoragePath, fingerprint: str) -> bool:
    """Return whether the run's settings list the data `fingerprint`. Missing or corrupt settings list none."""
    content = read_if_present(run_directory / SETTINGS_FILE_NAME)
    with suppress(ValueError, KeyError, TypeError):
        return fingerprint in json.loads(content or b"")["data"]
    return False
