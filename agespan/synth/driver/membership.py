"""Decide which identities a build keeps, renames, merges, adds, removes or excludes."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace

from agespan.common.errors import InputError
from agespan.common.storage.output_guard import OutputConflictError
from agespan.config.recipe import Recipe
from agespan.manifests.build_state.detections import IdentityDetections
from agespan.manifests.build_state.face_index import (
    FaceIndex,
    PackedFaces,
    has_stored_faces,
    is_same_identity,
    pack_faces,
    read_packed_faces,
    write_packed_faces,
)
from agespan.manifests.build_state.reconciliation import Reconciliation, reconcile_identities
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.build_state.tombstones import (
    Tombstone,
    exclude_removed_identities,
    hash_name,
    make_name_predicate,
    make_placeholder_entries,
    read_tombstones,
    save_tombstone,
    write_tombstones,
)
from agespan.manifests.dataset import Dataset
from agespan.manifests.readers.collection import PhotoCollection, escape_path
from agespan.manifests.splits import IdentityEntry
from agespan.synth.driver.forgetting import finish_pending_erasures
from agespan.synth.driver.job_planner import assign_identities
from agespan.synth.driver.selection import IdentitySelection
from agespan.synth.results import ExcludedIdentity, MembershipChanges, NameChange

log = logging.getLogger(__name__)

_FORGOTTEN_REASON = "removed with 'agespan forget'"
_FORGOTTEN_FACE_REASON = "of a person who was removed from this dataset"
_MAX_EXAMPLE_COUNT = 3
_MIN_TEST_IDENTITY_COUNT = 2


class MembershipResolver:
    """Matches the names in a collection to a dataset's stored identities by their photos."""

    def __init__(
        self,
        dataset: Dataset,
        unfiltered_collection: PhotoCollection,
        recipe: Recipe,
        *,
        overwrite: bool,
        is_replaced: bool,
    ) -> None:
        """With `is_replaced`, the stored identities are ignored, and only forgotten ones stay excluded."""
        self._dataset = dataset
        self._store = BuildStateStore(dataset)
        self._unfiltered_collection = unfiltered_collection
        self._recipe = recipe
        self._overwrite = overwrite
        self._selection = self._load_selection(is_replaced=is_replaced)
        self._names_with_forgotten_faces: set[str] = set()
        self._unusable_reasons_by_name: dict[str, str] = {}
        self._reconciliation = Reconciliation()
        self._entries: list[IdentityEntry] = []
        self._faces_by_identity: dict[int, PackedFaces] = {}
        self._is_saved = False

    @property
    def collection(self) -> PhotoCollection:
        """The photos of the selected identities."""
        excluded_hashes = set(map(hash_name, self._names_with_forgotten_faces))
        return exclude_removed_identities(self._selection.collection, excluded_hashes)

    @property
    def stored_names(self) -> set[str]:
        """The names in the dataset before this build."""
        return self._selection.stored_names

    @property
    def retired_identities(self) -> list[IdentityEntry]:
        """The stored identities that this build merges into others or removes."""
        return _list_retired_identities(self._reconciliation)

    @property
    def placeholders(self) -> list[IdentityEntry]:
        """Entries for the numbers that no identity has any more. They keep every other identity in its shard."""
        return self._make_placeholders(self._reconciliation)

    def reload_state(self, *, is_replaced: bool) -> None:
        """Finish interrupted erasures and read the dataset again. Call it under the lease, before face detection."""
        if not is_replaced:
            erased_names = self._selection.forgotten_names - self._selection.reused_names
            finish_pending_erasures(self._dataset, make_name_predicate(erased_names))
        self._selection = self._load_selection(is_replaced=is_replaced)
        if self._selection.stored_identities and not has_stored_faces(self._dataset):
            write_packed_faces(self._dataset, self._selection.recorded_faces)

    def check_selection(self) -> None:
        """Raise the errors that are certain from names alone. An identity whose name is absent may be renamed."""
        selection = self._selection
        selected_names = set(map(escape_path, selection.collection.paths_by_name))
        absent_names = {entry.name for entry in selection.absent_identities}
        allowed_names = selected_names | absent_names
        self._check_removal([entry for entry in selection.stored_identities if entry.name not in allowed_names])
        if not absent_names:
            self.predict_identities()

    def predict_identities(self) -> list[IdentityEntry]:
        """Return the identities that a build would have if every photo had a face."""
        selection = self._selection
        photo_counts = {escape_path(name): len(paths) for name, paths in selection.collection.paths_by_name.items()}
        recorded_faces_by_name = {
            entry.name: selection.recorded_faces.get(entry.identity, b"") for entry in selection.stored_identities
        }
        current_faces = {name: recorded_faces_by_name.get(name, b"") for name in photo_counts}
        reused_faces = {name: selection.hash_photos(name) for name in selection.reused_names}
        for name, faces in (selection.renamed_faces | reused_faces).items():
            if escape_path(name) in current_faces:
                current_faces[escape_path(name)] = faces
        reconciliation = reconcile_identities(selection.stored_identities, selection.recorded_faces, current_faces)
        return self._assign_identities(reconciliation, photo_counts, {})

    def is_forgotten(self, name: str, detections: IdentityDetections) -> bool:
        """Return whether `detections` show a forgotten identity and no stored one. If so, exclude `name` too."""
        tombstone = self._find_tombstone(detections)
        if tombstone is None and name not in self._selection.reused_names:
            return False
        if FaceIndex(self._selection.recorded_faces).find_identities(pack_faces(detections)):
            return False
        self._names_with_forgotten_faces.add(name)
        if tombstone and escape_path(name) not in self._selection.stored_names:
            stored = next(stored for stored in read_tombstones(self._dataset) if stored.faces == tombstone.faces)
            save_tombstone(self._dataset, replace(stored, tags=[*stored.tags, hash_name(name)]))
        return True

    def remove_forgotten_faces(
        self, detections_by_name: dict[str, IdentityDetections]
    ) -> dict[str, IdentityDetections]:
        """Exclude single faces of forgotten identities that appear under other names."""
        face_hashes = {face_hash for tombstone in self._selection.tombstones for face_hash in tombstone.faces}
        if not face_hashes:
            return detections_by_name
        return {
            name: detections.exclude_faces(face_hashes, _FORGOTTEN_FACE_REASON)
            for name, detections in detections_by_name.items()
        }

    def resolve_identities(
        self,
        detections_by_name: Mapping[str, IdentityDetections],
        read_errors_by_name: Mapping[str, str],
        is_built: Callable[[IdentityEntry], bool],
    ) -> list[IdentityEntry]:
        """Return the dataset's identities after this build, numbered and split.

        `is_built` returns whether a stored identity's images were made from the photos that are now under its name.
        """
        stored_entries = self._selection.stored_identities
        recorded_faces = dict(self._selection.recorded_faces)
        current_faces = {
            name: pack_faces(detections) for name, detections in detections_by_name.items() if detections.paths
        }
        photo_counts = {name: len(detections_by_name[name].paths) for name in current_faces}
        for entry in stored_entries:
            if entry.name in read_errors_by_name:  # A failed job does not remove a stored identity.
                current_faces[entry.name] = recorded_faces.setdefault(entry.identity, b"")
                photo_counts[entry.name] = 1
            elif entry.name in current_faces:
                faces = current_faces[entry.name]
                if faces != recorded_faces.get(entry.identity) and is_built(entry):
                    recorded_faces[entry.identity] = faces
        self._unusable_reasons_by_name = {
            name: _describe_unusable_photos(detections)
            for name, detections in detections_by_name.items()
            if not detections.paths
        }
        self._log_excluded_identities()

        self._reconciliation = reconcile_identities(stored_entries, recorded_faces, current_faces)
        if self._reconciliation.missing and read_errors_by_name:
            raise InputError(
                f"'{self._reconciliation.missing[0].name}' was not found, and may be '{min(read_errors_by_name)}', "
                "whose photos could not be read. Repeat the command."
            )
        self._check_same_collection(self._reconciliation)
        self._entries = self._assign_identities(self._reconciliation, photo_counts, detections_by_name)
        self._faces_by_identity = {entry.identity: current_faces[entry.name] for entry in self._entries}
        test_count = sum(entry.split == "test" for entry in self._entries)
        if self._recipe.split.test and test_count < _MIN_TEST_IDENTITY_COUNT:
            log.warning(
                "Error rates need %d test identities, and the split has %d. Add identities to fill it.",
                _MIN_TEST_IDENTITY_COUNT,
                test_count,
            )
        return self._entries

    def save_identities(self) -> None:
        """Store the result of `resolve_identities`. Matching is by photos, so a build may be killed at any step."""
        if self._is_saved:
            return
        for entry in self.retired_identities:
            save_tombstone(self._dataset, Tombstone.from_retired_identity(entry))
        write_packed_faces(self._dataset, self._faces_by_identity)
        self._store.write_identities(self._entries)
        finish_pending_erasures(self._dataset, make_name_predicate([]))
        self._is_saved = True

    def release_identity_numbers(self) -> None:
        """Reduce the tombstones of a dataset that is being replaced to what excludes the forgotten identities."""
        if tombstones := read_tombstones(self._dataset):
            write_tombstones(self._dataset, _strip_identity_numbers(tombstones))

    def list_excluded_identities(self) -> list[ExcludedIdentity]:
        """Return each name that the build leaves out. Forgotten names are among them, so never store the result."""
        selection = self._selection
        forgotten_names = (selection.forgotten_names - selection.reused_names) | self._names_with_forgotten_faces
        reasons = selection.collection.exclusion_reasons_by_name | dict.fromkeys(forgotten_names, _FORGOTTEN_REASON)
        reasons = {escape_path(name): reason for name, reason in reasons.items()} | self._unusable_reasons_by_name
        return [{"name": name, "reason": reason} for name, reason in sorted(reasons.items())]

    def describe_changes(self) -> MembershipChanges:
        """Return what `resolve_identities` changed."""
        reconciliation = self._reconciliation
        merge_targets = set(reconciliation.merged.values())
        splits_by_name = {entry.name: entry.split for entry in self._entries}
        name_pairs = list(reconciliation.renamed.items())
        name_pairs += [(entry.name, new_name) for entry, new_name in reconciliation.merged.items()]
        renames: list[NameChange] = []
        merges: list[NameChange] = []
        for old_name, new_name in name_pairs:
            if old_name == new_name:
                continue
            if new_name in merge_targets:
                merges.append({"from": old_name, "to": new_name, "split": splits_by_name[new_name]})
            else:
                renames.append({"from": old_name, "to": new_name})
        return {
            "renamed": renames,
            "merged": merges,
            "removed": [entry.name for entry in reconciliation.missing],
            "passed_over": self.list_excluded_identities(),
        }

    def _load_selection(self, *, is_replaced: bool) -> IdentitySelection:
        tombstones = read_tombstones(self._dataset)
        if is_replaced:
            tombstones = _strip_identity_numbers(tombstones)
            entries = []
        else:
            removed_identities = {tombstone.identity for tombstone in tombstones}
            entries = [entry for entry in self._store.read_identities() if entry.identity not in removed_identities]
        faces = read_packed_faces(self._dataset, entries) if entries else {}
        return IdentitySelection(self._unfiltered_collection, self._recipe, entries, faces, tombstones)

    def _find_tombstone(self, detections: IdentityDetections) -> Tombstone | None:
        """Return the first tombstone that shares enough faces with `detections` to be the same identity."""
        if not self._selection.tombstones:
            return None
        face_hashes = {face.face_hash for face in detections.face_detections}
        for tombstone in self._selection.tombstones:
            shared_count = len(face_hashes.intersection(tombstone.faces))
            if is_same_identity(shared_count, len(face_hashes), len(tombstone.faces)):
                return tombstone
        return None

    def _make_placeholders(self, reconciliation: Reconciliation) -> list[IdentityEntry]:
        new_tombstones = map(Tombstone.from_retired_identity, _list_retired_identities(reconciliation))
        return make_placeholder_entries([*self._selection.tombstones, *new_tombstones])

    def _assign_identities(
        self,
        reconciliation: Reconciliation,
        photo_counts: Mapping[str, int],
        detections_by_name: Mapping[str, IdentityDetections],
    ) -> list[IdentityEntry]:
        self._check_removal(reconciliation.missing)
        return assign_identities(
            photo_counts,
            reconciliation,
            self._make_placeholders(reconciliation),
            self._recipe,
            detections_by_name,
            self._unfiltered_collection.requested_splits,
        )

    def _log_excluded_identities(self) -> None:
        if excluded := self.list_excluded_identities():
            examples = "; ".join(f"'{entry['name']}' ({entry['reason']})" for entry in excluded[:_MAX_EXAMPLE_COUNT])
            log.warning("Excluding %d name(s), such as %s.", len(excluded), examples)

    def _check_removal(self, missing_entries: list[IdentityEntry]) -> None:
        """Raise InputError if the build would remove stored identities without `overwrite`."""
        if missing_entries and not self._overwrite:
            raise InputError(
                f"{self._dataset.root} holds {len(missing_entries)} identities that have no usable photo in this "
                f"selection, such as '{missing_entries[0].name}'. A build only adds identities, and recognizes a "
                "renamed one by at least half of its photos. Restore the photos, choose another --out, or add "
                "--overwrite to remove these identities."
            )

    def _check_same_collection(self, reconciliation: Reconciliation) -> None:
        """Refuse another collection that uses the same names, such as numbers, for different identities."""
        name_only_matches = reconciliation.matched_by_name
        if self._overwrite or 2 * len(name_only_matches) <= len(self._selection.stored_identities):
            return
        collection = self._unfiltered_collection
        current_paths = {escape_path(path) for paths in collection.paths_by_name.values() for path in paths}
        root_prefix = f"{escape_path(collection.root)}/"
        if not any(path in current_paths or path.startswith(root_prefix) for path in self._store.iter_photo_paths()):
            raise OutputConflictError(
                f"{self._dataset.root} was built from other photos: {len(name_only_matches)} identities, such as "
                f"'{name_only_matches[0].name}', have none of theirs in {collection.root}"
            )


def _list_retired_identities(reconciliation: Reconciliation) -> list[IdentityEntry]:
    return [*reconciliation.merged, *reconciliation.missing]


def _strip_identity_numbers(tombstones: list[Tombstone]) -> list[Tombstone]:
    """Return the tombstones of forgotten identities, without their numbers and splits."""
    return [replace(tombstone, identity=None, split=None) for tombstone in tombstones if not tombstone.retired]


def _describe_unusable_photos(detections: IdentityDetections) -> str:
    reason_counts = Counter(reason.partition(":")[0] for reason in detections.skip_reasons_by_path.values())
    reasons = ", ".join(reason for reason, _ in reason_counts.most_common(_MAX_EXAMPLE_COUNT))
    return f"no usable photo: {reasons}"
