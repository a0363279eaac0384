"""Shared functions of the layouts that store the identity and the age in each file name."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from agespan.common.grouping import group_by
from agespan.manifests.readers.layouts.base import CollectionRoot, LayoutResult
from agespan.manifests.readers.normalization import normalize_nfc
from agespan.manifests.readers.photo_tables import MAX_AGE


def read_file_name_labels(root: CollectionRoot, stem_pattern: str) -> LayoutResult:
    """Label each photo whose file name, without its suffix and in any case, matches `stem_pattern`.

    `stem_pattern` has the named groups `name` and `age`, and optionally `sex`. A photo whose age exceeds `MAX_AGE`
    remains unlabelled.
    """
    pattern = re.compile(rf"{stem_pattern}\s*\.\w+", re.IGNORECASE)
    photos = root.filter_photos(lambda parts: pattern.fullmatch(normalize_nfc(parts[-1])))
    result = LayoutResult()
    for path, parts in photos.items():
        match = pattern.fullmatch(normalize_nfc(parts[-1]))
        if match is None or int(match["age"]) > MAX_AGE:
            continue
        result.names_by_path[path] = match["name"]
        result.ages_by_path[path] = float(match["age"])
        if sex := match.groupdict().get("sex"):
            result.extra_columns_by_path[path] = {"sex": sex.lower()}
    return result


def merge_name_spellings(result: LayoutResult, get_identity_key: Callable[[str], str]) -> LayoutResult:
    """Return `result` with all names that have the same key replaced by the most frequent of them."""
    photo_counts = Counter(result.names_by_path.values())
    names_by_frequency = sorted(photo_counts, key=lambda name: (-photo_counts[name], name))
    spelling_groups = group_by(names_by_frequency, get_identity_key).values()
    canonical_names = {name: spellings[0] for spellings in spelling_groups for name in spellings}
    return replace(result, names_by_path={path: canonical_names[name] for path, name in result.names_by_path.items()})
