"""Select the layout of a photo collection by applying every registered layout and comparing the results."""

import logging
from collections import Counter
from dataclasses import replace
from itertools import combinations
from posixpath import splitext
from typing import NamedTuple

from agespan.common.errors import InputError
from agespan.common.storage.paths import StoragePath
from agespan.manifests.images import IMAGE_SUFFIXES
from agespan.manifests.readers.ambiguity import AmbiguousLayoutError
from agespan.manifests.readers.layouts import LAYOUTS
from agespan.manifests.readers.layouts.base import CollectionRoot, LayoutResult, has_image_suffix
from agespan.manifests.readers.layouts.recordio import RECORDIO_SUFFIX

log = logging.getLogger(__name__)

_GENERIC_LAYOUTS = ("table", "folders")  # The others are those of published collections.

type _ResultsByLayout = dict[str, LayoutResult]


class DetectedLayout(NamedTuple):
    """The selected key of `LAYOUTS`, and the labels that it reads."""

    name: str
    result: LayoutResult


def detect_layout(root: CollectionRoot, requested_layout: str | None) -> DetectedLayout:
    """Apply `requested_layout`, or without one, select the layout that labels the largest number of photos.

    Raise `InputError` if no layout matches, if two matching layouts disagree, or if a table that may hold labels
    would be ignored.
    """
    if requested_layout:
        return _apply_layout(root, requested_layout)
    if root.path.is_file():
        return _apply_layout(root, "recordio" if root.find_files_by_suffix(RECORDIO_SUFFIX) else "table")

    results, ambiguity_errors = _apply_all_layouts(root)
    candidates = _select_candidates(root, results, is_ambiguous=bool(ambiguity_errors))
    if candidates.keys() <= {"folders"}:
        _check_no_ignored_tables(root, candidates.get("folders"))
    if not candidates:
        raise ambiguity_errors[-1] if ambiguity_errors else _make_no_layout_error(root)
    if _is_directory_layout_superseded(candidates):
        del candidates["folders"]
    _check_candidates_agree(root.path, candidates)
    best_layout = max(candidates, key=lambda layout: len(candidates[layout].names_by_path))
    return DetectedLayout(best_layout, _merge_optional_labels(candidates[best_layout], candidates))


def _apply_layout(root: CollectionRoot, layout: str) -> DetectedLayout:
    """Read `root` with `layout` only. Raise `InputError` if it labels no photo."""
    result = LAYOUTS[layout].read_labels(root)
    if not result.names_by_path:
        raise InputError(f"No photo in {root.path} matches the layout '{layout}'.")
    return DetectedLayout(layout, result)


def _apply_all_layouts(root: CollectionRoot) -> tuple[_ResultsByLayout, list[AmbiguousLayoutError]]:
    """Return the result of each layout, and the errors of those for which `root` is ambiguous."""
    results = {}
    ambiguity_errors = []
    for name, layout in LAYOUTS.items():
        try:
            results[name] = layout.read_labels(root)
        except AmbiguousLayoutError as error:
            ambiguity_errors.append(error)
    if "calfw" in results and results["calfw"].names_by_path:
        results.pop("folders", None)  # CALFW's directories are copies of the collection, not identities.
    return results, ambiguity_errors


def _select_candidates(root: CollectionRoot, results: _ResultsByLayout, *, is_ambiguous: bool) -> _ResultsByLayout:
    """Return the `results` that label more than half as many photos as the best, and non-empty authoritative ones.

    If `is_ambiguous`, a layout without a result might have labelled every photo, so that is the reference count.
    """
    reference_count = max((len(result.names_by_path) for result in results.values()), default=0)
    if is_ambiguous:
        reference_count = max(reference_count, len(root.photo_parts_by_path))
    candidates = {}
    for layout, result in results.items():
        threshold = 0 if LAYOUTS[layout].is_authoritative else reference_count / 2
        if len(result.names_by_path) > threshold:
            candidates[layout] = result
    return candidates


def _check_no_ignored_tables(root: CollectionRoot, directory_result: LayoutResult | None) -> None:
    """Raise `InputError` if an unreadable table in `root` may add to or contradict the directory names."""
    if directory_result is None:
        names_by_path = dict.fromkeys(root.photo_parts_by_path, "")
    else:
        names_by_path = directory_result.names_by_path
    suggested_fix = "Correct it or move it away, or ignore it with --layout folders."
    root.adjacent_tables.check_no_ignored_labels(names_by_path, suggested_fix)


def _is_directory_layout_superseded(candidates: _ResultsByLayout) -> bool:
    """Return whether "folders" competes with another layout although its directory names are not identities.

    That is the case if one directory contains all photos, or if a table labels every photo.
    """
    if "folders" not in candidates or len(candidates) == 1:
        return False
    directory_names_by_path = candidates["folders"].names_by_path
    if len(set(directory_names_by_path.values())) == 1:
        return True
    return "table" in candidates and directory_names_by_path.keys() <= candidates["table"].names_by_path.keys()


def _check_candidates_agree(root_path: StoragePath, candidates: _ResultsByLayout) -> None:
    """Raise `InputError` if the choice between two `candidates` would change the identities or the set of photos."""
    for first_layout, second_layout in combinations(candidates, 2):
        first_names = candidates[first_layout].names_by_path
        second_names = candidates[second_layout].names_by_path
        # A table may omit photos on purpose, so a layout that labels more must not win silently.
        table_omits_photos = first_layout == "table" and not second_names.keys() <= first_names.keys()
        if table_omits_photos or not _has_same_grouping(first_names, second_names):
            raise InputError(
                f"{root_path} matches the layouts '{first_layout}' and '{second_layout}', which disagree on the "
                f"identities or on which photos to include. Choose with --layout {first_layout} or "
                f"--layout {second_layout}, or list the photos in a table."
            )


def _has_same_grouping(first_names: dict[str, str], second_names: dict[str, str]) -> bool:
    """Return whether two mappings from path to name share paths, and their names correspond one-to-one on those."""
    name_pairs = {(name, second_names[path]) for path, name in first_names.items() if path in second_names}
    first_name_count = len({name for name, _ in name_pairs})
    second_name_count = len({name for _, name in name_pairs})
    return bool(name_pairs) and first_name_count == second_name_count == len(name_pairs)


def _merge_optional_labels(best_result: LayoutResult, candidates: _ResultsByLayout) -> LayoutResult:
    """Return `best_result` with the ages and extra columns that only other `candidates` provide."""
    ages_by_path = best_result.ages_by_path
    extra_columns_by_path = best_result.extra_columns_by_path
    for layout, result in candidates.items():
        if result.ages_by_path.keys() - ages_by_path.keys():
            log.info("The ages are those of the layout '%s'.", layout)
        ages_by_path = result.ages_by_path | ages_by_path
        extra_columns_by_path = result.extra_columns_by_path | extra_columns_by_path
    return replace(best_result, ages_by_path=ages_by_path, extra_columns_by_path=extra_columns_by_path)


def _make_no_layout_error(root: CollectionRoot) -> InputError:
    """Return an error that names the prevailing unsupported file type, or else the supported layouts."""
    suffix_counts = Counter(splitext(parts[-1])[1] for parts in root.file_parts if not has_image_suffix(parts))
    if suffix_counts:
        [(suffix, file_count)] = suffix_counts.most_common(1)
        if file_count > len(root.photo_parts_by_path):
            supported_suffixes = " ".join(sorted(IMAGE_SUFFIXES))
            return InputError(
                f"{root.path} has no photos, but {file_count} '{suffix}' file(s). agespan reads {supported_suffixes}."
            )
    published_layouts = ", ".join(layout for layout in LAYOUTS if layout not in _GENERIC_LAYOUTS)
    return InputError(
        f"No layout matches {root.path}. It must contain a directory per identity, such as Ada/01.jpg, a table with "
        f"the columns 'path' and 'identity', or a collection in its published layout ({published_layouts})."
    )
