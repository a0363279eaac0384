"""The FG-NET layout: `001A14.JPG` is identity 001 at age 14. A trailing letter separates photos of the same age."""

from agespan.manifests.readers.layouts.base import CollectionRoot, LayoutResult
from agespan.manifests.readers.layouts.file_names import read_file_name_labels

_STEM_PATTERN = r"(?P<name>[0-9]{3})A(?P<age>[0-9]{2})[a-z]?"


def read_fgnet_labels(root: CollectionRoot) -> LayoutResult:
    """Read the identity and the age from each file name."""
    return read_file_name_labels(root, _STEM_PATTERN)
