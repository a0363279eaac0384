"""The AgeDB layout: `0_MariaCallas_35_f.jpg` has a serial number, the identity, the age and the sex."""

import re

from agespan.common.grouping import group_by
from agespan.manifests.readers.layouts.base import CollectionRoot, LayoutResult
from agespan.manifests.readers.layouts.file_names import merge_name_spellings, read_file_name_labels

_STEM_PATTERN = r"[0-9]+_\s*(?P<name>\D.*?)\s*_\s*(?P<age>[0-9]{1,3})\s*_\s*(?P<sex>[fm])"
_LATIN_LETTER = re.compile(r"[A-Za-z]")
_CYRILLIC_LETTER = re.compile(r"[\u0400-\u04ff]")
_DECODING_ARTIFACT = re.compile(r"\?|[ÃÂÅÄ][^\x00-\x7f]")  # A replaced character, or UTF-8 decoded as Latin-1.


def read_agedb_labels(root: CollectionRoot) -> LayoutResult:
    """Read the labels from each file name, and merge names that differ only in case, spaces or misdecoded accents."""
    result = read_file_name_labels(root, _STEM_PATTERN)
    result = merge_name_spellings(result, lambda name: name.casefold().replace(" ", ""))
    return _merge_misdecoded_names(result)


def _merge_misdecoded_names(result: LayoutResult) -> LayoutResult:
    """Merge each misdecoded name with the valid name that has the same ASCII letters, if there is exactly one.

    Valid names are never merged with each other: Müller and Möller are two identities.
    """
    valid_names = {name for name in result.names_by_path.values() if not _is_misdecoded(name)}
    valid_names_by_letters = group_by(valid_names, _extract_ascii_letters)

    def get_identity_key(name: str) -> str:
        if not _is_misdecoded(name):
            return name
        letters = _extract_ascii_letters(name)
        matching_names = valid_names_by_letters.get(letters, [])
        if len(matching_names) == 1:
            return matching_names[0]
        return letters or name

    return merge_name_spellings(result, get_identity_key)


def _is_misdecoded(name: str) -> bool:
    """Return whether `name` appears to have been decoded with the wrong character encoding."""
    if any(not character.isascii() and not character.isalpha() for character in name):
        return True
    if _LATIN_LETTER.search(name) and _CYRILLIC_LETTER.search(name):  # The published archive has such names.
        return True
    return _DECODING_ARTIFACT.search(name) is not None


def _extract_ascii_letters(name: str) -> str:
    """Return the ASCII letters and digits of `name`, in lower case. They survive any misdecoding."""
    return re.sub(r"[^a-z0-9]", "", name.lower())
