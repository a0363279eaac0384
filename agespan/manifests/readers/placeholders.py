"""Recognize table cells that represent a missing or corrupted value."""

import re
import unicodedata
from functools import lru_cache

_MISSING_VALUES = {"", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "none", "null", "unknown"}

# Every locale spells error values as '#' and a word, such as #N/A, #DIV/0!, #NV or #¡REF!. Err:502 is LibreOffice's.
_ERROR_VALUE = re.compile(r"#[¡¿]?[^\W\d][^\d]+(?:/0!?)?|Err:[0-9]{3}")
# NA, Nan and Null are real initials and names, so only the spellings that programs write are listed for them.
_PLACEHOLDER = re.compile(
    r"nan|NaN|NaT|null|NULL|<NA>|\\N|-1|(?i:n/a|n\.a\.?|none|undefined|missing|blank|tbd|unk|unknown(?: person)?"
    r"|unidentified|unnamed|unlabell?ed|no name|not (?:available|known|found))"
)
# Saving in a code page replaces each character that it lacks with '?'. Failed decoding leaves U+FFFD or C1 controls.
_LOST_CHARACTERS = re.compile(r"[?\ufffd\x80-\x9f]")
_SYMBOL_CATEGORY = "So"  # The Unicode category of emoji and other pictographs.


def is_missing_value(cell: str) -> bool:
    """Return whether `cell` of a column with a fixed vocabulary, such as `age` or `split`, has no value."""
    return cell.lower() in _MISSING_VALUES


@lru_cache(maxsize=1024)
def describe_invalid_name(name: str) -> str | None:
    """Return why `name` is not a valid identity, as a phrase that follows it in a message, or None if it is valid."""
    if _ERROR_VALUE.fullmatch(name):
        return "is a spreadsheet error value"
    if _LOST_CHARACTERS.search(name):
        return "is a placeholder, or lost its characters when the table was not saved as UTF-8"
    has_content = any(character.isalnum() or unicodedata.category(character) == _SYMBOL_CATEGORY for character in name)
    if not has_content or _PLACEHOLDER.fullmatch(name.strip("()[]")):
        return "is a placeholder for a missing value"
    return None
