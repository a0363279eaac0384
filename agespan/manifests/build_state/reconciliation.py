"""Match a dataset's identities to the names in a collection by their photos, so that names may change."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from agespan.common.grouping import group_by
from agespan.manifests.build_state.face_index import FaceIndex, PackedFaces, count_faces, is_same_identity
from agespan.manifests.schema import SPLITS
from agespan.manifests.splits import IdentityEntry


@dataclass
class Reconciliation:
    """The outcome of `reconcile_identities`. Each stored identity is in `identity_entries`, `merged` or `missing`."""

    identity_entries: list[IdentityEntry] = field(default_factory=list)
    """The identities that keep their number and split, under their current names."""
    renamed: dict[str, str] = field(default_factory=dict)
    """The current name, by previous name."""
    merged: dict[IdentityEntry, str] = field(default_factory=dict)
    """The name that now has the photos of each retired identity."""
    missing: list[IdentityEntry] = field(default_factory=list)
    """The identities that were matched neither by photos nor by name."""
    matched_by_name: list[IdentityEntry] = field(default_factory=list)
    """The identities that keep their name but none of their recorded photos."""
    training_names: set[str] = field(default_factory=set)
    """New names that have photos of a training or validation identity, and so must not be in the test split."""


class _Match(NamedTuple):
    """A stored identity, and a name in the collection that may correspond to it."""

    entry: IdentityEntry
    name: str


def reconcile_identities(
    stored_entries: Sequence[IdentityEntry],
    stored_faces: Mapping[int, PackedFaces],
    current_faces: Mapping[str, PackedFaces],
) -> Reconciliation:
    """Assign each of `stored_entries` to at most one name in `current_faces`.

    `stored_faces` has the faces of `stored_entries` by identity. `current_faces` has those of every name with a usable
    photo. A name that has the photos of several identities keeps the one whose split is first in `SPLITS`, so that an
    identity that was used for training or for checkpoint selection never moves to the test split.
    """
    names_by_identity = {
        entry.identity: entry.name
        for entry in stored_entries
        if entry.name in current_faces and current_faces[entry.name] == stored_faces.get(entry.identity)
    }
    changed_entries = [entry for entry in stored_entries if entry.identity not in names_by_identity]
    unassigned_names = current_faces.keys() - names_by_identity.values()
    unassigned_faces = {name: current_faces[name] for name in unassigned_names}
    shared_counts = _count_shared_faces(changed_entries, stored_faces, unassigned_faces)

    face_matches = _select_face_matches(shared_counts, stored_faces, current_faces)
    name_matches = {_Match(entry, entry.name) for entry in changed_entries if entry.name in unassigned_names}
    ranked_matches = _rank_matches(face_matches | name_matches, shared_counts)
    # The order is reversed so that each entry's best match overwrites its others.
    successor_names = {match.entry: match.name for match in reversed(ranked_matches) if match in face_matches}
    max_split_ranks = _find_first_split_ranks(successor_names)

    result = Reconciliation()
    for match in ranked_matches:
        entry, name = match
        is_split_allowed = SPLITS.index(entry.split) <= max_split_ranks.get(name, len(SPLITS))
        if not is_split_allowed or entry.identity in names_by_identity or name not in unassigned_names:
            continue
        names_by_identity[entry.identity] = name
        unassigned_names.remove(name)
        if name != entry.name:
            result.renamed[entry.name] = name
        elif entry.identity in stored_faces and not shared_counts[match]:
            result.matched_by_name.append(entry)

    for entry in stored_entries:
        if entry.identity in names_by_identity:
            duplicate_identity = entry.twin if entry.twin in names_by_identity else None
            updated_entry = replace(entry, name=names_by_identity[entry.identity], twin=duplicate_identity)
            result.identity_entries.append(updated_entry)
        elif entry in successor_names:
            result.merged[entry] = successor_names[entry]
        else:
            result.missing.append(entry)
    result.training_names = {
        name for entry, name in shared_counts if name in unassigned_names and entry.split != "test"
    }
    return result


def _count_shared_faces(
    entries: Collection[IdentityEntry],
    stored_faces: Mapping[int, PackedFaces],
    current_faces: Mapping[str, PackedFaces],
) -> Counter[_Match]:
    """Return the number of faces that each of `entries` shares with each name in `current_faces`, if above 0."""
    shared_counts = Counter[_Match]()
    if not entries:
        return shared_counts
    entries_by_identity = {entry.identity: entry for entry in entries}
    face_index = FaceIndex(
        {identity: stored_faces[identity] for identity in entries_by_identity if identity in stored_faces}
    )
    for name, faces in current_faces.items():
        for identity, count in face_index.count_shared_faces(faces).items():
            shared_counts[_Match(entries_by_identity[identity], name)] = count
    return shared_counts


def _select_face_matches(
    shared_counts: Counter[_Match], stored_faces: Mapping[int, PackedFaces], current_faces: Mapping[str, PackedFaces]
) -> set[_Match]:
    """Return the keys of `shared_counts` that share enough faces to satisfy `is_same_identity`."""
    face_matches = set()
    for match, shared_count in shared_counts.items():
        stored_count = count_faces(stored_faces[match.entry.identity])
        current_count = count_faces(current_faces[match.name])
        if is_same_identity(shared_count, stored_count, current_count):
            face_matches.add(match)
    return face_matches


def _rank_matches(matches: set[_Match], shared_counts: Counter[_Match]) -> list[_Match]:
    """Sort `matches` by descending count of shared faces. An unchanged name wins a tie."""

    def get_sort_key(match: _Match) -> tuple[int, bool, int, str]:
        is_renamed = match.entry.name != match.name
        return -shared_counts[match], is_renamed, match.entry.identity, match.name

    return sorted(matches, key=get_sort_key)


def _find_first_split_ranks(successor_names: Mapping[IdentityEntry, str]) -> dict[str, int]:
    """Return, for each name, the lowest index in `SPLITS` among the identities whose photos it now has."""
    entries_by_name = group_by(successor_names, successor_names.__getitem__)
    return {name: min(SPLITS.index(entry.split) for entry in entries) for name, entries in entries_by_name.items()}
