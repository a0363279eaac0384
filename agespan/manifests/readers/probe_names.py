"""Parse the target age or age group of a probe from the names of its directories and its file."""

import re
from collections.abc import Iterable, Iterator

from agespan.common.errors import InputError
from agespan.common.storage.paths import StoragePath
from agespan.manifests.age_groups import AGE_RANGES, RECONSTRUCTION, AgeTarget
from agespan.manifests.readers.normalization import normalize_nfc
from agespan.manifests.readers.photo_tables import MAX_AGE

PROBE_TABLE_HINT = "or list the images in a table with 'path', 'identity' and 'age' or 'group'"

_SEPARATOR = r"[\s_-]*"
_NUMBER = r"[0-9]+(?:\.[0-9]+)?"
_LETTER = r"[^\W\d_]"
_GROUP_NAMES = "|".join([*AGE_RANGES, RECONSTRUCTION])
_GROUP_SPELLINGS = re.sub("(young|middle)", lambda match: match[0] + _SEPARATOR, _GROUP_NAMES)
# Labels are whole words, so `image3` and `golden` have none. The `old` in `20 years old` is part of the age.
_AGE_LABEL = re.compile(
    rf"""
    (?<!{_LETTER})
    (?:
        (?P<group>{_GROUP_SPELLINGS})                                   # middle-aged
        |
        age{_SEPARATOR}=?(?P<age>{_NUMBER})                             # age_60
        (?:(?:-|{_SEPARATOR}to{_SEPARATOR})(?P<range_end>[1-9][0-9]*))? # age20-30
        (?:{_SEPARATOR}(?:years?|yrs?){_SEPARATOR}old)?                 # age_60_years_old
        |
        (?P<years>{_NUMBER}){_SEPARATOR}(?:years?|yrs?|yo)              # 60yo
        (?:{_SEPARATOR}old)?                                            # 60-year-old
    )
    (?:(?<=[0-9])|(?!{_LETTER}))
    """,
    re.VERBOSE,
)


def is_age_label(name: str) -> bool:
    """Return whether all of `name` is an age group or a marked age, such as `old`, `age60` or `60yo`."""
    return _AGE_LABEL.fullmatch(name.strip().lower()) is not None


def is_number(name: str) -> bool:
    """Return whether `name` is an unmarked number such as `60`, which may be an age, an identity or a counter."""
    return re.fullmatch(_NUMBER, name) is not None


def parse_age_target(path: StoragePath, identity_name: str, names: Iterable[str]) -> AgeTarget | None:
    """Return the target that `names`, the components of `path`, specify, or None if they have no label.

    Raise `InputError` if a label is invalid or two labels conflict. An age does not conflict with its group.
    """
    targets: set[AgeTarget] = set()
    for name in names:
        targets.update(_iter_age_targets(path, _remove_identity_name(name, identity_name)))
    implied_groups = {AgeTarget(target.group) for target in targets if target.years is not None}
    targets -= implied_groups
    if len(targets) > 1:
        labels = " and ".join(sorted(target.label for target in targets))
        raise InputError(f"{path} is labelled {labels}. Remove the wrong label, {PROBE_TABLE_HINT}.")
    return next(iter(targets), None)


def _remove_identity_name(name: str, identity_name: str) -> str:
    """Return `name` in lower case, without `identity_name` if that contains a label, as 'Julia Child' does."""
    text = normalize_nfc(name).lower()
    if not _AGE_LABEL.search(identity_name.lower()):
        return text
    words = re.split(r"[\s_-]+", identity_name.lower())
    identity_pattern = _SEPARATOR.join(map(re.escape, words))
    return re.sub(identity_pattern, " ", text, count=1)


def _iter_age_targets(path: StoragePath, text: str) -> Iterator[AgeTarget]:
    """Yield the target of each label in the lower-case `text`. `path` is used only in error messages."""
    for match in _AGE_LABEL.finditer(text):
        if match["group"]:
            yield AgeTarget(re.sub(_SEPARATOR, "", match["group"]))
            continue
        years = float(match["age"] or match["years"])
        if years > MAX_AGE:
            raise InputError(f"{path}: {years:g} is not an age between 0 and {MAX_AGE}. Rename it, {PROBE_TABLE_HINT}.")
        # In `age60-2`, the second number cannot end a range, so it is a counter.
        if match["range_end"] and years < int(match["range_end"]) <= MAX_AGE:
            raise InputError(
                f"{path}: {match[0]!r} may be a range of ages. Name one age or a group, {PROBE_TABLE_HINT}."
            )
        yield AgeTarget.from_age(int(years))
