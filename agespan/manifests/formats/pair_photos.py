"""Find the photos that a pair list names."""

# os.path returns False for a name that is too long, where pathlib raises.
# ruff: noqa: PTH113

import logging
import os
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache
from typing import NamedTuple

from agespan.common.errors import InputError
from agespan.common.storage.listing import is_visible_name
from agespan.common.storage.paths import StoragePath, Url
from agespan.common.text import make_line_error
from agespan.manifests.readers.photo_tables import list_names_by_nfc, resolve_source_path

log = logging.getLogger(__name__)

NUMBERED_FILE_PATTERN = re.compile(r"(?P<name>.+)_[0-9]{1,4}\.\w+")
"""A file name of CALFW (`Name_0001.jpg`) or CPLFW (`Name_1.jpg`)."""

_MAX_DEPTH = 3  # CALFW has images&landmarks/images&landmarks/images.
_MAX_PARENT_ENTRY_COUNT = 32
"""A directory with more entries is assumed not to be a parent of the photo directory, and is not searched."""

_NameLister = Callable[[str], dict[str, str]]
"""Returns the names of a directory's entries, by their NFC form."""


class PhotoReference(NamedTuple):
    """A photo as a pair list specifies it."""

    identity_name: str
    relative_paths: tuple[str, ...]
    """The paths at which the photo may be, in order of preference."""


def resolve_photo_paths(
    pair_list_path: StoragePath, line_numbers_by_photo: Mapping[PhotoReference, int]
) -> list[StoragePath]:
    """Return the path of each key of `line_numbers_by_photo`. All are in one directory, beside or below the pair list.

    Raise InputError if a photo is missing or the directory is ambiguous.
    """
    list_names = cache(list_names_by_nfc)
    root = resolve_source_path(pair_list_path).parent
    candidate_directories = list(_find_photo_directories(root, line_numbers_by_photo, list_names))
    directory = select_photo_directory(candidate_directories)
    if directory is None and candidate_directories:
        directory_names = " or ".join(candidate.name for candidate in candidate_directories)
        raise InputError(
            f"The photos of {pair_list_path} could be those in {directory_names}. "
            "Move the file into the intended directory."
        )
    if len(candidate_directories) > 1:
        log.info("Reading the photos of %s from %s.", pair_list_path, directory)

    paths = []
    for photo, line_number in line_numbers_by_photo.items():
        path = None if directory is None else _find_photo(directory, photo, list_names)
        if path is None:
            location = f"in {directory}" if directory else "beside the file, or in a directory below it"
            cause = f"there is no photo {photo.relative_paths[0]!r:.200} {location}."
            raise make_line_error(pair_list_path, line_number, cause)
        paths.append(path)
    return paths


def select_photo_directory(directories: Collection[StoragePath]) -> StoragePath | None:
    """Select the least nested of several copies of a collection, or return None if that is ambiguous.

    A directory named `images` is preferred. CALFW and CPLFW have their originals there, and in `aligned images` crops
    whose alignment differs from ArcFace's.
    """
    images_directories = [directory for directory in directories if directory.name.lower() == "images"]
    candidates = images_directories or directories
    min_depth = min((len(directory.parts) for directory in candidates), default=0)
    shallowest_directories = [directory for directory in candidates if len(directory.parts) == min_depth]
    return shallowest_directories[0] if len(shallowest_directories) == 1 else None


def _find_photo_directories(
    root: StoragePath, photos: Collection[PhotoReference], list_names: _NameLister
) -> Iterator[StoragePath]:
    """Search `root` breadth first. Yield each directory that contains any of `photos`, and do not descend into it."""
    photos_by_first_part: dict[str, list[PhotoReference]] = {}
    for photo in photos:
        for relative_path in photo.relative_paths:
            first_part = relative_path.partition("/")[0]
            photos_by_first_part.setdefault(first_part, []).append(photo)

    queue = deque([(root, 0)])
    while queue:
        directory, depth = queue.popleft()
        names = list_names(str(directory))
        candidates = (photo for name in names for photo in photos_by_first_part.get(name, ()))
        if any(_find_photo(directory, photo, list_names) for photo in candidates):
            yield directory
        elif depth == 0 or (depth < _MAX_DEPTH and len(names) <= _MAX_PARENT_ENTRY_COUNT):
            queue.extend((directory / name, depth + 1) for name in names.values() if is_visible_name(name))


def _find_photo(directory: StoragePath, photo: PhotoReference, list_names: _NameLister) -> StoragePath | None:
    """Return the first of `photo.relative_paths` that is a file in `directory`, or None."""
    for relative_path in photo.relative_paths:
        path = _resolve_relative_path(directory, relative_path, list_names)
        if path is not None and (isinstance(path, Url) or os.path.isfile(path)):
            return path
    return None


def _resolve_relative_path(directory: StoragePath, relative_path: str, list_names: _NameLister) -> StoragePath | None:
    """Look up each part of `relative_path` in its parent's listing, and return None if one is absent.

    macOS and Windows normalize accented names differently. A listing has no `..`, so the result is inside `directory`.
    """
    path = directory
    for part in relative_path.split("/"):
        name = list_names(str(path)).get(part)
        if name is None:
            return None
        path = path / name
    return path
