"""The LFW layout: `Ada_King/Ada_King_0001.jpg`, where the file name repeats the name of its directory."""

import re

from agespan.common.storage.listing import PathParts
from agespan.manifests.readers.layouts.base import CollectionRoot, LayoutResult
from agespan.manifests.readers.normalization import normalize_nfc

_NUMBER_AND_SUFFIX = re.compile(r"_[0-9]{4}\.\w+")


def read_lfw_labels(root: CollectionRoot) -> LayoutResult:
    """Label each photo with the name of its directory.

    During detection, all identity directories must have the same parent: in `Ada/beach/beach_0001.jpg` and
    `Bo/park/park_0001.jpg`, 'beach' and 'park' are not identities.
    """
    photos = root.filter_photos(_is_named_after_directory)
    parent_directories = {parts[:-2] for parts in photos.values()}
    if len(parent_directories) > 1 and not root.has_explicit_layout:
        return LayoutResult()
    return LayoutResult({path: normalize_nfc(parts[-2]) for path, parts in photos.items()})


def _is_named_after_directory(parts: PathParts) -> bool:
    """Return whether the relative path `parts` ends with `NAME/NAME_0001.jpg`, for any number and suffix."""
    if len(parts) < 2:
        return False
    directory_name = normalize_nfc(parts[-2])
    file_name = normalize_nfc(parts[-1])
    if not file_name.startswith(directory_name):
        return False
    return _NUMBER_AND_SUFFIX.fullmatch(file_name.removeprefix(directory_name)) is not None
