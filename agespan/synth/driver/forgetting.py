"""Erase an identity from a dataset and from the fine-tuning runs on it."""

import difflib
import logging
from collections.abc import Callable
from dataclasses import replace

from agespan.common.errors import InputError, WorkError
from agespan.common.storage.files import wrap_storage_errors
from agespan.common.storage.lease import acquire_lease
from agespan.evaluation.run_erasure import erase_from_runs
from agespan.manifests.build_state.erasure import erase_identity
from agespan.manifests.build_state.face_index import find_identity_detections
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.build_state.tombstones import (
    Tombstone,
    hash_crop,
    hash_name,
    make_name_predicate,
    read_tombstones,
    save_tombstone,
    write_tombstones,
)
from agespan.manifests.dataset import Dataset
from agespan.manifests.readers.collection import escape_path
from agespan.manifests.splits import IdentityEntry
from agespan.synth.driver.build_plan import ReportWriter
from agespan.synth.driver.extension import list_image_counts
from agespan.synth.results import ForgetResult

log = logging.getLogger(__name__)

_EXTERNAL_COPIES_NOTE = (
    "Earlier exports, copies and study pages still hold this person, as do reports, and matchers and editors trained "
    "on the dataset. Delete those or make them again. The source photos were not touched."
)


def forget_identity(dataset: Dataset, name: str, write_report: ReportWriter) -> ForgetResult:
    """Erase the identity `name`, and rewrite the reports. Repeating it finishes an interrupted erasure."""
    if not dataset.private_directory.exists():
        raise InputError(
            f"{dataset.root} has no private/ directory, so it knows no names. Run 'agespan forget' on the original."
        )
    with wrap_storage_errors(), acquire_lease(dataset.root):
        duplicate_names = _list_duplicate_names(dataset, name)
        tombstone = _find_tombstone(dataset, name) or _create_tombstone(dataset, name)
        has_pending_erasure = bool(_list_pending_tombstones(dataset))
        rewritten_shards = _erase_pending_identities(dataset, make_name_predicate([name]))
        if has_pending_erasure:
            info = dataset.read_info()
            if info.complete and info.seal:
                write_report(dataset, info, BuildStateStore(dataset).read_skip_reasons(), [], None)
        run_erasure = erase_from_runs(dataset, tombstone)
        _mark_tombstones_erased(dataset)
    if run_erasure.errors:
        raise WorkError(" ".join(run_erasure.errors))

    notes = [
        f"'{duplicate_name}' seems to be the same person, and is still there. If so, forget them too."
        for duplicate_name in duplicate_names
    ]
    notes += [*run_erasure.notes, _EXTERNAL_COPIES_NOTE]
    return {"identity": tombstone.identity, "split": tombstone.split, "rewritten": rewritten_shards, "notes": notes}


def finish_pending_erasures(dataset: Dataset, contains_name: Callable[[str], bool]) -> None:
    """Erase each pending tombstone's identity from `dataset` and, unless it was retired, from its fine-tuning runs.

    Errors from runs are only logged. The reports are not rewritten, since the build that calls this does so.
    `contains_name` returns whether a text names one of the erased identities.
    """
    pending_tombstones = _list_pending_tombstones(dataset)
    _erase_pending_identities(dataset, contains_name)
    for tombstone in pending_tombstones:
        if not tombstone.retired:
            for error in erase_from_runs(dataset, tombstone).errors:
                log.warning("%s", error)
    _mark_tombstones_erased(dataset)


def _list_pending_tombstones(dataset: Dataset) -> list[Tombstone]:
    return [tombstone for tombstone in read_tombstones(dataset) if not tombstone.erased]


def _erase_pending_identities(dataset: Dataset, contains_name: Callable[[str], bool]) -> list[str]:
    """Return the shards that were rewritten."""
    rewritten_shards = []
    for tombstone in _list_pending_tombstones(dataset):
        rewritten_shards += erase_identity(dataset, tombstone, list_image_counts(dataset.read_info()), contains_name)
    return list(dict.fromkeys(rewritten_shards))


def _mark_tombstones_erased(dataset: Dataset) -> None:
    tombstones = read_tombstones(dataset)
    if not all(tombstone.erased for tombstone in tombstones):
        write_tombstones(dataset, [replace(tombstone, erased=True) for tombstone in tombstones])


def _list_remaining_identities(dataset: Dataset) -> list[IdentityEntry]:
    """Return the stored identities, without those whose erasure was interrupted."""
    removed_identities = {tombstone.identity for tombstone in read_tombstones(dataset)}
    return [entry for entry in BuildStateStore(dataset).read_identities() if entry.identity not in removed_identities]


def _find_tombstone(dataset: Dataset, name: str) -> Tombstone | None:
    """Return the latest tombstone for `name`, or None if there is none or another identity now has that name."""
    name_hash = hash_name(name)
    if any(hash_name(entry.name) == name_hash for entry in _list_remaining_identities(dataset)):
        return None
    return next((tombstone for tombstone in reversed(read_tombstones(dataset)) if name_hash in tombstone.tags), None)


def _list_duplicate_names(dataset: Dataset, name: str) -> list[str]:
    """Return the other names whose faces matched those of `name` in the build."""
    entries = BuildStateStore(dataset).read_identities()
    name_hash = hash_name(name)
    named_entries = [entry for entry in entries if hash_name(entry.name) == name_hash]
    return [
        other.name
        for entry in named_entries
        for other in entries
        if other.identity == entry.twin or other.twin == entry.identity
    ]


def _create_tombstone(dataset: Dataset, name: str) -> Tombstone:
    """Store a tombstone for `name`. It precedes the erasure, so that no build can restore the identity meanwhile."""
    entries_by_hash = {hash_name(entry.name): entry for entry in _list_remaining_identities(dataset)}
    name_hash = hash_name(name)
    entry = entries_by_hash.get(name_hash)
    identities = {entry.identity} if entry else set()
    all_detections = find_identity_detections(dataset, entries_by_hash.values(), identities, [name_hash]).values()
    has_failed = any(hash_name(failure["name"]) == name_hash for failure in dataset.read_status().get("failed", []))
    if not (entry or all_detections or has_failed):
        names = [entry.name for entry in entries_by_hash.values()]
        close_names = difflib.get_close_matches(escape_path(name), names, n=1)
        hint = f"Did you mean '{close_names[0]}'?" if close_names else "private/identities.parquet has the names."
        raise InputError(f"There is no identity named '{escape_path(name)}' in {dataset.root}. {hint}")

    face_hashes = {face.face_hash for detections in all_detections for face in detections.face_detections}
    tombstone = Tombstone([name_hash], sorted(face_hashes))
    if entry:
        record = BuildStateStore(dataset).read_job_record(entry.identity)
        rows = record.rows if record else []
        crop_hashes = [hash_crop(row.sha256) for row in rows if row.kind == "real" and row.sha256]
        tombstone = replace(tombstone, identity=entry.identity, split=entry.split, crops=crop_hashes)
    save_tombstone(dataset, tombstone)
    return tombstone
