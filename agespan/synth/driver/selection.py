"""Select the identities of a build without a model: stored ones under any name, and no forgotten one."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property

from agespan.common import progress
from agespan.common.storage.paths import PathLikeOrUrl, map_concurrently
from agespan.config.recipe import Recipe
from agespan.manifests.build_state.face_index import FaceIndex, PackedFaces, count_faces, pack_pixel_hashes
from agespan.manifests.build_state.tombstones import Tombstone, exclude_removed_identities, hash_name
from agespan.manifests.images import InvalidImageError, hash_pixels, read_photo
from agespan.manifests.readers.collection import PhotoCollection, escape_path, read_collection, select_identities
from agespan.manifests.splits import IdentityEntry


def read_unfiltered_collection(photos: PathLikeOrUrl, recipe: Recipe) -> PhotoCollection:
    """List `photos` without applying `photos.people` and `photos.min_photos`."""
    settings = recipe.photos.model_copy(update={"people": None, "min_photos": 1})
    return read_collection(photos, settings, recipe.seed)


@dataclass(frozen=True)
class IdentitySelection:
    """Relates the names in a collection to a dataset's stored identities and tombstones."""

    unfiltered_collection: PhotoCollection
    recipe: Recipe
    stored_identities: Sequence[IdentityEntry]
    recorded_faces: Mapping[int, PackedFaces]
    """The faces of each stored identity."""
    tombstones: Sequence[Tombstone]

    @cached_property
    def collection(self) -> PhotoCollection:
        """The selected identities. `photos.people` selects by a hash of the name, so stored ones take precedence."""
        all_names = self.unfiltered_collection.paths_by_name
        preferred_names = {name for name in all_names if escape_path(name) in self.stored_names}
        if self.recipe.photos.people:
            preferred_names |= self.renamed_faces.keys() | self.reused_names
        selected = select_identities(self.unfiltered_collection, self.recipe.photos, self.recipe.seed, preferred_names)
        excluded_hashes = self._forgotten_name_hashes - set(map(hash_name, self.reused_names))
        return exclude_removed_identities(selected, excluded_hashes)

    @cached_property
    def stored_names(self) -> set[str]:
        return {entry.name for entry in self.stored_identities}

    @cached_property
    def forgotten_names(self) -> set[str]:
        """The names in the collection that have a tombstone."""
        if not self._forgotten_name_hashes:
            return set()
        names = [*self.unfiltered_collection.paths_by_name, *self.unfiltered_collection.exclusion_reasons_by_name]
        return {name for name in names if hash_name(name) in self._forgotten_name_hashes}

    @cached_property
    def reused_names(self) -> set[str]:
        """The forgotten names that now have a stored identity's photos, as after renumbering the others."""
        names = sorted(self.forgotten_names & self.unfiltered_collection.paths_by_name.keys())
        if not names:
            return set()
        face_index = FaceIndex(self.recorded_faces)
        return {name for name in names if face_index.find_identities(self.hash_photos(name))}

    @cached_property
    def absent_identities(self) -> list[IdentityEntry]:
        """The stored identities whose name is not in the collection."""
        names = set(map(escape_path, self.unfiltered_collection.paths_by_name))
        return [entry for entry in self.stored_identities if entry.name not in names]

    @cached_property
    def renamed_faces(self) -> dict[str, PackedFaces]:
        """The photo hashes of each name that has an absent identity's photos. Decoding stops when all are located."""
        searched_identities = {entry.identity for entry in self.absent_identities} & self.recorded_faces.keys()
        if not searched_identities:
            return {}
        identities_by_name = {
            entry.name: entry.identity for entry in self.stored_identities if entry.identity in self.recorded_faces
        }
        located_identities: set[int] = set()
        face_index = FaceIndex(self.recorded_faces)
        faces_by_name = {}
        candidates = self._list_rename_candidates()
        for name in progress.track_progress(candidates, len(candidates), "Searching for renamed identities"):
            faces = self.hash_photos(name)
            if identities := face_index.find_identities(faces):
                faces_by_name[name] = faces
                located_identities |= identities
                if escape_path(name) in identities_by_name:  # The identity that had this name may be renamed too.
                    searched_identities.add(identities_by_name[escape_path(name)])
            if searched_identities <= located_identities:
                break
        return faces_by_name

    def hash_photos(self, name: str) -> PackedFaces:
        """Decode the photos under `name`, and return the pixel hashes of the valid ones."""
        collection = self.unfiltered_collection
        pixel_hashes = map_concurrently(_hash_photo, collection.paths_by_name[name], collection.root)
        return pack_pixel_hashes(filter(None, pixel_hashes))

    @cached_property
    def _forgotten_name_hashes(self) -> set[str]:
        """The hashes of forgotten names, except those that a stored identity now has."""
        name_hashes = {name_hash for tombstone in self.tombstones for name_hash in tombstone.tags}
        if name_hashes:
            name_hashes -= set(map(hash_name, self.stored_names))
        return name_hashes

    def _list_rename_candidates(self) -> list[str]:
        """Return the likeliest names first: a corrected name resembles the old one, and a merge adds photos."""
        paths_by_name = self.unfiltered_collection.paths_by_name
        face_counts = {
            entry.name: count_faces(self.recorded_faces.get(entry.identity, b"")) for entry in self.stored_identities
        }
        name_matcher = SequenceMatcher(b=self.absent_identities[0].name)

        def get_rank(name: str) -> tuple[bool, float]:
            has_same_photo_count = face_counts.get(escape_path(name)) == len(paths_by_name[name])
            name_matcher.set_seq1(name)
            return has_same_photo_count, -name_matcher.quick_ratio()

        return sorted(paths_by_name, key=get_rank)


def _hash_photo(path: str) -> str | None:
    """Return the hash of the photo's pixels, or None if it cannot be decoded."""
    with suppress(InvalidImageError):
        return hash_pixels(read_photo(path))
    return None
