"""Record removed identities as hashes, which can match a name or a face but do not reveal it."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Set
from dataclasses import dataclass, field, replace
from typing import Self

from agespan.common.errors import wrap_input_errors
from agespan.common.hashing import compute_fingerprint
from agespan.common.storage.files import write_json
from agespan.common.storage.paths import StoragePath, read_if_present
from agespan.manifests.dataset import Dataset
from agespan.manifests.readers.collection import PhotoCollection, escape_path
from agespan.manifests.schema import Split
from agespan.manifests.splits import IdentityEntry

_HASH_LENGTH = 32
_ALPHANUMERIC = r"[^\W_]"
_SEPARATOR = r"[\W_]"


@dataclass(frozen=True)
class Tombstone:
    """An entry of `private/forgotten.json`. The field names are part of the stored format."""

    tags: list[str]
    """The `hash_name` of the identity's name, and then of any other name under which its photos reappeared."""
    faces: list[str]
    """The `FaceDetection.face_hash` of each of its photos."""
    identity: int | None = None
    """None, like `split`, if the name had no usable photo."""
    split: Split | None = None
    erased: bool = False
    """False until the identity has been removed from every file."""
    crops: list[str] = field(default_factory=list)
    """The `hash_crop` of each real crop, which identifies the identity in a fine-tuning run."""
    retired: bool = False
    """True if only the identity number is out of use, as after a merge. Builds do not exclude the photos."""

    @classmethod
    def from_retired_identity(cls, entry: IdentityEntry) -> Self:
        """Return a tombstone that reserves the number of `entry`, and matches no name or face."""
        return cls([f"retired {entry.identity}"], [], entry.identity, entry.split, retired=True)


def make_placeholder_entries(tombstones: Iterable[Tombstone]) -> list[IdentityEntry]:
    """Return entries that reserve the numbers and shard slots of removed identities, so that no other identity moves.

    Their names start with a null character, so that they cannot equal a real name.
    """
    return [
        IdentityEntry(tombstone.identity, f"\0{tombstone.identity}", tombstone.split)
        for tombstone in tombstones
        if tombstone.identity is not None and tombstone.split
    ]


def hash_crop(crop_sha256: str) -> str:
    """Return the value that `Tombstone.crops` stores for a crop whose `ManifestRow.sha256` is `crop_sha256`."""
    return compute_fingerprint("crop", crop_sha256)[:_HASH_LENGTH]


def hash_name(name: str) -> str:
    """Return a hash of `name` that is the same for every Unicode normalization form."""
    return compute_fingerprint("name", _normalize_text(name))[:_HASH_LENGTH]


def _normalize_text(text: str) -> str:
    return unicodedata.normalize("NFC", escape_path(text))


def read_tombstones(dataset: Dataset) -> list[Tombstone]:
    """Return the tombstones of `dataset`. Raise InputError if their file exists but is invalid."""
    path = _get_tombstones_path(dataset)
    content = read_if_present(path)
    if content is None:
        return []
    with wrap_input_errors(f"Cannot read {path}, which lists the removed identities. Restore it from a copy"):
        return [Tombstone(**fields) for fields in json.loads(content)]


def save_tombstone(dataset: Dataset, tombstone: Tombstone) -> None:
    """Append `tombstone`, replacing any stored one that has the same first name hash and identity number.

    The number is compared too because a name may later be reused for another identity.
    """
    key = (tombstone.tags[0], tombstone.identity)
    other_tombstones = [other for other in read_tombstones(dataset) if (other.tags[0], other.identity) != key]
    write_tombstones(dataset, [*other_tombstones, tombstone])


def write_tombstones(dataset: Dataset, tombstones: Iterable[Tombstone]) -> None:
    """Replace all tombstones of `dataset`."""
    write_json(_get_tombstones_path(dataset), [vars(tombstone) for tombstone in tombstones])


def _get_tombstones_path(dataset: Dataset) -> StoragePath:
    return dataset.private_directory / "forgotten.json"


def make_name_predicate(names: Iterable[str]) -> Callable[[str], bool]:
    """Return a function that tests whether a text, such as a path, contains any of `names` as whole words.

    Case and the separators between words are ignored: `Ada King` matches `ada_king.jpg` and `AdaKing`.
    """
    name_patterns = []
    for name in names:
        words = re.findall(f"{_ALPHANUMERIC}+", _normalize_text(name))
        if words:
            name_patterns.append(f"{_SEPARATOR}*".join(words))
    if not name_patterns:
        return lambda _: False
    any_name = "|".join(name_patterns)
    pattern = re.compile(f"(?<!{_ALPHANUMERIC})(?:{any_name})(?!{_ALPHANUMERIC})", re.IGNORECASE)
    return lambda text: pattern.search(_normalize_text(text)) is not None


def exclude_removed_identities(collection: PhotoCollection, name_hashes: Set[str]) -> PhotoCollection:
    """Return `collection` without the names whose hash is in `name_hashes`, or any skipped file that reveals one."""
    if not name_hashes:
        return collection
    paths_by_name = {
        name: paths for name, paths in collection.paths_by_name.items() if hash_name(name) not in name_hashes
    }
    contains_removed_name = make_name_predicate(collection.paths_by_name.keys() - paths_by_name.keys())

    def reveals_removed_name(path: str) -> bool:
        # A directory without photos is not in `paths_by_name`, so only the hash of its name identifies it.
        return contains_removed_name(path) or any(hash_name(part) in name_hashes for part in path.split("/"))

    skipped_files = [file for file in collection.skipped_files if not reveals_removed_name(file.path)]
    return replace(collection, paths_by_name=paths_by_name, skipped_files=skipped_files)
