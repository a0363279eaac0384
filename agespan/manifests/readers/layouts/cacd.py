"""The CACD layout: `53_Robin_Williams_0001.jpg` has the age, the identity and a photo number."""

from agespan.common.grouping import group_by
from agespan.manifests.readers.ambiguity import AmbiguousLayoutError, is_consecutive, is_serial_numbering
from agespan.manifests.readers.layouts.base import CollectionRoot, LayoutResult
from agespan.manifests.readers.layouts.file_names import read_file_name_labels

# A name may start with digits if a letter follows them, as in 29_50_Cent_0003.
_STEM_PATTERN = r"(?P<age>[1-9][0-9]?)_(?P<name>\D.*|[0-9]+_?[^\W\d_].*)_0[0-9]{3}"
_MIN_NUMBERED_IDENTITY_COUNT = 3  # Two identities often have consecutive ages by chance.


def read_cacd_labels(root: CollectionRoot) -> LayoutResult:
    """Read the age and the identity from each file name. Raise `AmbiguousLayoutError` if the ages may be counters."""
    result = read_file_name_labels(root, _STEM_PATTERN)
    if result.names_by_path and not root.has_explicit_layout and _has_counters_as_ages(result):
        raise AmbiguousLayoutError(
            f"The file names in {root.path} match CACD's pattern, but their leading numbers seem to count identities "
            "or files. If they are ages, add --layout cacd. Otherwise list the photos in a table."
        )
    return result


def _has_counters_as_ages(result: LayoutResult) -> bool:
    """Return whether the ages in `result` enumerate the identities, all files, or the files of each identity."""
    paths_by_name = group_by(result.ages_by_path, result.names_by_path.__getitem__)
    numbers_by_identity = [{int(result.ages_by_path[path]) for path in paths} for paths in paths_by_name.values()]
    all_numbers = [number for numbers in numbers_by_identity for number in numbers]
    identity_count = len(numbers_by_identity)
    has_one_number_per_identity = len(all_numbers) == identity_count
    if has_one_number_per_identity and identity_count >= _MIN_NUMBERED_IDENTITY_COUNT and is_consecutive(all_numbers):
        return True
    return is_serial_numbering(all_numbers) or all(map(is_serial_numbering, numbers_by_identity))
