"""The MORPH layout: `009055_1M54.JPG` is photo 1 of identity 9055, who is male and 54 years old."""

from agespan.manifests.readers.layouts.base import CollectionRoot, LayoutResult
from agespan.manifests.readers.layouts.file_names import merge_name_spellings, read_file_name_labels

_STEM_PATTERN = r"(?P<name>[0-9]+)_[0-9]+(?P<sex>[mf])(?P<age>[0-9]{1,3})"


def read_morph_labels(root: CollectionRoot) -> LayoutResult:
    """Read the identity, the sex and the age from each file name. Leading zeros do not distinguish identities."""
    result = read_file_name_labels(root, _STEM_PATTERN)
    return merge_name_spellings(result, lambda name: name.lstrip("0"))
