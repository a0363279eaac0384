"""Keep a matcher's training identities out of its test sets.

A fine-tuning run stores the templates of each matcher's training identities in a private training record.
"""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from agespan.common.errors import InputError, wrap_input_errors
from agespan.common.hashing import compute_file_sha256
from agespan.common.storage.files import open_atomic
from agespan.common.storage.listing import list_visible_names
from agespan.common.storage.paths import StoragePath
from agespan.evaluation.identity_overlap import IdentityMatch, IdentityTemplates, find_shared_identities
from agespan.evaluation.results import SharedIdentity
from agespan.manifests.build_state.tombstones import Tombstone, hash_crop, hash_name

_RECORD_SUFFIX = "-people.npz"
_MAX_LISTED_IDENTITIES = 5


class _TrainingRecord(NamedTuple):
    matcher_sha256: str
    templates: IdentityTemplates


def check_identity_leakage(
    training: IdentityTemplates, tested: IdentityTemplates, test_set_name: str, suggested_fix: str
) -> list[SharedIdentity]:
    """Return the identities that may be in both `training` and `tested`.

    Raise InputError, with the sentence `suggested_fix`, if any identity certainly is.
    """
    matches = find_shared_identities(training, tested)
    shared_identities = [describe_identity_match(test_set_name, training, tested, match) for match in matches]
    certain_identities = [
        shared for shared, match in zip(shared_identities, matches, strict=True) if match.is_conclusive
    ]
    if certain_identities:
        examples = "; ".join(map(_format_shared_identity, certain_identities[:_MAX_LISTED_IDENTITIES]))
        raise InputError(
            f"{len(certain_identities)} of the identities in {test_set_name} are also in the training data: "
            f"{examples}. {suggested_fix}"
        )
    return shared_identities


def describe_identity_match(
    test_set_name: str, training: IdentityTemplates, tested: IdentityTemplates, match: IdentityMatch
) -> SharedIdentity:
    """Return `match` with names in place of its indices into `training` and `tested`."""
    return {
        "in": test_set_name,
        "training": training.names[match.first_index] or f"unnamed {match.first_index}",
        "tested": tested.names[match.second_index] or f"unnamed {match.second_index}",
        "evidence": match.evidence,
    }


def save_training_templates(matcher_path: StoragePath, templates: IdentityTemplates) -> None:
    """Write the matcher's training record. `templates` must come from that matcher, which later compares with them."""
    record = _TrainingRecord(compute_file_sha256(matcher_path), templates)
    _write_record(get_training_record_path(matcher_path), record)


def load_training_templates(matcher_path: StoragePath, sha256: str) -> IdentityTemplates | None:
    """Return the matcher's training identities, or None if its directory has no record of a matcher with `sha256`."""
    path = get_training_record_path(matcher_path)
    if not path.exists():
        return None
    record = _read_record(path)
    return record.templates if record.matcher_sha256 == sha256 else None


def get_training_record_path(matcher_path: StoragePath) -> StoragePath:
    return matcher_path.parent / "private" / f"{matcher_path.stem}{_RECORD_SUFFIX}"


def list_training_records(run_directory: StoragePath) -> list[StoragePath]:
    directory = run_directory / "private"
    return [directory / name for name in sorted(list_visible_names(directory)) if name.endswith(_RECORD_SUFFIX)]


def has_training_identity(record_path: StoragePath, tombstones: Sequence[Tombstone]) -> bool:
    """Return whether the training record has the name or a crop of any of `tombstones`."""
    templates = _read_record(record_path).templates
    return any(_find_by_name(templates, tombstone) or _find_by_crop(templates, tombstone) for tombstone in tombstones)


def erase_training_identity(
    record_path: StoragePath, tombstone: Tombstone, read_remaining_names: Callable[[], Mapping[str, str]]
) -> None:
    """Remove the entries with a crop or the name of `tombstone` from the training record.

    Names may have been swapped since the run. An entry that has only the name is therefore renamed instead if one of
    its crops belongs to a remaining identity. `read_remaining_names` returns their names by the SHA-256 of each crop.
    """
    matcher_sha256, templates = _read_record(record_path)
    crop_matches = _find_by_crop(templates, tombstone)
    name_matches = _find_by_name(templates, tombstone) - crop_matches
    if not crop_matches and not name_matches:
        return
    remaining_names = read_remaining_names() if name_matches else {}
    new_names = {
        index: remaining_names[sha256]
        for sha256, index in templates.index_by_crop_hash.items()
        if index in name_matches and sha256 in remaining_names
    }
    renamed = replace(templates, names=[new_names.get(index, name) for index, name in enumerate(templates.names)])
    erased_indices = crop_matches | name_matches.difference(new_names)
    _write_record(record_path, _TrainingRecord(matcher_sha256, _remove_entries(renamed, erased_indices)))


def _format_shared_identity(shared: SharedIdentity) -> str:
    alias = "" if shared["training"] == shared["tested"] else f" as '{shared['training']}'"
    return f"'{shared['tested']}'{alias}, by {shared['evidence']}"


def _find_by_name(templates: IdentityTemplates, tombstone: Tombstone) -> set[int]:
    return {index for index, name in enumerate(templates.names) if hash_name(name) in tombstone.tags}


def _find_by_crop(templates: IdentityTemplates, tombstone: Tombstone) -> set[int]:
    """Return the indices with a real crop of `tombstone`, which finds an identity that was renamed after the run."""
    crop_hashes = set(tombstone.crops)
    return {index for sha256, index in templates.index_by_crop_hash.items() if hash_crop(sha256) in crop_hashes}


def _remove_entries(templates: IdentityTemplates, removed_indices: set[int]) -> IdentityTemplates:
    kept_indices = [index for index in range(len(templates.names)) if index not in removed_indices]
    new_indices = {old_index: new_index for new_index, old_index in enumerate(kept_indices)}
    return IdentityTemplates(
        names=[templates.names[index] for index in kept_indices],
        mean_embeddings=templates.mean_embeddings[kept_indices],
        index_by_crop_hash={
            sha256: new_indices[index] for sha256, index in templates.index_by_crop_hash.items() if index in new_indices
        },
    )


def _write_record(path: StoragePath, record: _TrainingRecord) -> None:
    templates = record.templates
    crop_hashes = list(templates.index_by_crop_hash)
    crop_indices = list(templates.index_by_crop_hash.values())
    with open_atomic(path) as file:
        np.savez(file, record.matcher_sha256, templates.names, templates.mean_embeddings, crop_hashes, crop_indices)


def _read_record(path: StoragePath) -> _TrainingRecord:
    content = path.read_bytes()
    with wrap_input_errors(f"Cannot read {path}"), np.load(io.BytesIO(content)) as arrays:
        matcher_sha256, names, mean_embeddings, crop_hashes, crop_indices = arrays.values()
    index_by_crop_hash = dict(zip(crop_hashes.tolist(), crop_indices.tolist(), strict=True))
    return _TrainingRecord(str(matcher_sha256), IdentityTemplates(names.tolist(), mean_embeddings, index_by_crop_hash))
