"""The CALFW and CPLFW layout: one directory of files named `Ada_King_0001.jpg` or `Ada_King_1.jpg`."""

import re
from contextlib import suppress

from agespan.common.errors import InputError
from agespan.common.grouping import group_by
from agespan.common.storage.listing import list_entry_names
from agespan.common.storage.paths import StoragePath, parse_path
from agespan.common.text import read_text_prefix
from agespan.manifests.formats.pair_photos import NUMBERED_FILE_PATTERN, select_photo_directory
from agespan.manifests.readers.layouts.base import CollectionRoot, LayoutResult
from agespan.manifests.readers.normalization import normalize_nfc

CALFW_PAIR_FILE_NAMES = ("pairs_calfw.txt", "pairs_cplfw.txt")

_IMAGE_DIRECTORY_NAMES = ("images", "aligned images", "images&landmarks")
_PAIR_LIST_NAME = re.compile(r"pairs.*\.txt")
_PAIR_LIST_PREFIX_BYTES = 1024


def read_calfw_labels(root: CollectionRoot) -> LayoutResult:
    """Read the identity from each file name. The download has two copies of the photos, of which one is skipped."""
    photos = root.filter_photos(lambda parts: NUMBERED_FILE_PATTERN.fullmatch(parts[-1]))
    names_by_path = {path: normalize_nfc(parts[-1]).rpartition("_")[0] for path, parts in photos.items()}
    paths_by_directory = _find_collection_copies(names_by_path)
    if not paths_by_directory:
        return LayoutResult()
    if not root.has_explicit_layout:
        photo_count = sum(map(len, paths_by_directory.values()))
        is_majority = 2 * photo_count > len(root.photo_parts_by_path)
        if not is_majority or not _has_calfw_marker(root):
            return LayoutResult()

    directory = select_photo_directory(paths_by_directory)
    if directory is None:
        first_directory, second_directory, *_ = paths_by_directory
        raise InputError(
            f"Both {first_directory} and {second_directory} contain photos named like CALFW's. "
            "Pass the path of the one to read."
        )
    selected_paths = paths_by_directory.pop(directory)
    skipped_paths = (path for paths in paths_by_directory.values() for path in paths)
    return LayoutResult(
        {path: names_by_path[path] for path in selected_paths},
        skip_reasons_by_path=dict.fromkeys(skipped_paths, f"another copy of the collection is read from {directory}"),
        label_files=root.find_files_by_suffix(*CALFW_PAIR_FILE_NAMES),
    )


def _find_collection_copies(names_by_path: dict[str, str]) -> dict[StoragePath, list[str]]:
    """Return the photo paths of each directory that contains more than one identity."""
    paths_by_directory = group_by(names_by_path, lambda path: path.rpartition("/")[0])
    return {
        parse_path(directory): paths
        for directory, paths in paths_by_directory.items()
        if len({names_by_path[path] for path in paths}) > 1
    }


def _has_calfw_marker(root: CollectionRoot) -> bool:
    """Return whether a directory name or a pair list confirms the layout, since `IMG_0001.jpg` has the same form."""
    directory = root.path
    while directory.name.lower() in _IMAGE_DIRECTORY_NAMES and directory != directory.parent:
        directory = directory.parent
    if re.search("calfw|cplfw", directory.name.lower()) or root.find_files_by_suffix(*CALFW_PAIR_FILE_NAMES):
        return True
    with suppress(PermissionError):
        return any(_is_calfw_pair_list(directory, name) for name in sorted(list_entry_names(directory)))
    return False


def _is_calfw_pair_list(directory: StoragePath, file_name: str) -> bool:
    """Return whether the file is named `pairs*.txt` and starts with a CALFW file name, without a directory."""
    if not _PAIR_LIST_NAME.fullmatch(file_name.lower()):
        return False
    fields = read_text_prefix(directory / file_name, _PAIR_LIST_PREFIX_BYTES).split()
    if not fields:
        return False
    return "/" not in fields[0] and NUMBERED_FILE_PATTERN.fullmatch(fields[0]) is not None
