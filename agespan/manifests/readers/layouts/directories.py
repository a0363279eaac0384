"""The layout "folders": one directory per identity, such as `Ada/1.jpg`, optionally with subdirectories."""

from collections import Counter

from agespan.common.storage.listing import PathParts
from agespan.common.storage.paths import StoragePath
from agespan.manifests.readers.ambiguity import AmbiguousLayoutError
from agespan.manifests.readers.layouts.base import CollectionRoot, LayoutResult, has_image_suffix
from agespan.manifests.readers.normalization import normalize_nfc


def read_directory_labels(root: CollectionRoot) -> LayoutResult:
    """Label each photo with the name of its top-level directory, ignoring wrappers such as an extracted archive's."""
    depth = 0  # The index of the identity's directory in a relative path.
    if not root.is_nested:
        photos = list(root.photo_parts_by_path.values())
        while _has_wrapper_at_depth(photos, depth):
            depth += 1
        _check_no_ambiguous_nesting(root.path, photos, depth)

    names_by_path = {
        path: normalize_nfc(parts[depth]) for path, parts in root.photo_parts_by_path.items() if len(parts) > depth + 1
    }
    wrapper_parts = next((root.photo_parts_by_path[path][:depth] for path in names_by_path), ())
    names_with_skipped_files = {
        normalize_nfc(parts[depth])
        for parts in root.file_parts
        if parts[:depth] == wrapper_parts and len(parts) > depth + 1 and not has_image_suffix(parts)
    }
    return LayoutResult(names_by_path, names_with_skipped_files=names_with_skipped_files)


def _has_wrapper_at_depth(photos: list[PathParts], depth: int) -> bool:
    """Return whether there is exactly one directory at `depth`, and all its photos are in subdirectories."""
    nested_photos = [parts for parts in photos if len(parts) > depth + 1]
    directory_names = {parts[depth] for parts in nested_photos}
    return len(directory_names) == 1 and all(len(parts) > depth + 2 for parts in nested_photos)


def _check_no_ambiguous_nesting(root_path: StoragePath, photos: list[PathParts], depth: int) -> None:
    """Raise `AmbiguousLayoutError` if a directory at `depth` may be either an identity or a group of identities.

    `train/Ada/1.jpg` and `Ada/2001/1.jpg` have the same structure. A wrong choice would merge or split identities.
    """
    directories = {parts[: depth + 1] for parts in photos if len(parts) > depth + 1}
    directories_with_photos = {parts[:-1] for parts in photos if len(parts) == depth + 2}
    subdirectories = {parts[:-1] for parts in photos if len(parts) > depth + 2}
    subdirectory_counts = Counter(parts[: depth + 1] for parts in subdirectories)
    for directory, subdirectory_count in sorted(subdirectory_counts.items()):
        is_unambiguous_identity = len(directories) > 1 and directory in directories_with_photos
        if subdirectory_count > 1 and not is_unambiguous_identity:
            raise AmbiguousLayoutError(
                f"{root_path.joinpath(*directory)} contains several directories, so it may be one identity or many. "
                "Pass the directory that has one subdirectory per identity, or confirm that it is one identity with "
                "--set photos.nested=true."
            )
