"""Parse a photo table's `split` column."""

import logging
import re
import unicodedata
from collections.abc import Sequence

from agespan.manifests.readers.photo_tables import PhotoTableEntry
from agespan.manifests.readers.placeholders import is_missing_value
from agespan.manifests.schema import Split

log = logging.getLogger(__name__)

# Numbers, 'eval' and 'holdout' are absent: collections use each of them for different splits.
_SPLIT_BY_SPELLING: dict[str, Split] = {
    **dict.fromkeys(("train", "training", "trn"), "train"),
    **dict.fromkeys(("validation", "validate", "valid", "val", "dev", "development"), "validation"),
    **dict.fromkeys(("test", "testing", "tst"), "test"),
}
_IGNORED_SUFFIX = re.compile(r"[\s_-]*(set|split|data)$|\.$")


def parse_splits(entries: Sequence[PhotoTableEntry]) -> dict[str, Split]:
    """Return the split of each identity that has a non-empty `split` cell in at least one of `entries`.

    Raise `InputError` for an unknown split, or for an identity in two splits.
    """
    splits_by_name: dict[str, Split] = {}
    first_row_numbers: dict[str, int] = {}
    for entry in entries:
        split = _parse_split(entry)
        if split is None:
            continue
        name = entry.get_validated_identity()
        first_split = splits_by_name.setdefault(name, split)
        first_row_number = first_row_numbers.setdefault(name, entry.row.number)
        if split != first_split:
            raise entry.row.make_error(
                f"{name!r} is in the split {split!r}, but in {first_split!r} in row {first_row_number}. "
                "Splits must not share an identity: assign one split to each identity, or rename the column."
            )
    if splits_by_name:
        _warn_about_unassigned_identities(entries, splits_by_name)
    return splits_by_name


def _parse_split(entry: PhotoTableEntry) -> Split | None:
    """Return the split for a spelling such as 'Training set', or None for a missing value."""
    cell = entry.extra_columns.get("split", "")
    if is_missing_value(cell):
        return None
    spelling = _IGNORED_SUFFIX.sub("", unicodedata.normalize("NFKC", cell).lower())
    if spelling not in _SPLIT_BY_SPELLING:
        raise entry.row.make_error(
            f"the split {cell!r:.60} is not 'train', 'validation' or 'test'. Correct it, or rename the column."
        )
    return _SPLIT_BY_SPELLING[spelling]


def _warn_about_unassigned_identities(entries: Sequence[PhotoTableEntry], splits_by_name: dict[str, Split]) -> None:
    names = {entry.get_validated_identity() for entry in entries}
    if unassigned_names := names - splits_by_name.keys():
        log.warning(
            "%s: the column 'split' is empty for %d of %d identities, such as %r.",
            entries[0].row.table_path,
            len(unassigned_names),
            len(names),
            min(unassigned_names),
        )
