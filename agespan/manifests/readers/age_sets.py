"""Read a set of age-labelled regularization photos in any layout of `age_layouts`."""

import logging
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass

from agespan.common.errors import InputError
from agespan.common.hashing import derive_seed
from agespan.common.storage.paths import PathLikeOrUrl, StoragePath
from agespan.manifests.readers.age_layouts import LAYOUTS, AgeLabel, AgeSetRoot
from agespan.manifests.readers.ambiguity import AmbiguousLayoutError
from agespan.manifests.readers.normalization import normalize_nfc
from agespan.manifests.readers.photo_tables import resolve_source_path
from agespan.manifests.readers.tables import TABLE_SUFFIXES

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class AgeLabelledPhoto:
    """A regularization photo. `age` and `identity` are None if the layout does not provide them."""

    path: StoragePath
    age: float | None
    identity: str | None


def read_age_set(location: PathLikeOrUrl, groups: Sequence[str], seed: int) -> dict[str, list[AgeLabelledPhoto]]:
    """Return the photos of each of `groups`, shuffled with `seed`, without opening any of them.

    Raise `InputError` if no layout matches `location`, if labels contradict each other, or if a group has no photos.
    """
    root_path = resolve_source_path(location)
    if not root_path.is_dir() and not root_path.is_file():
        raise InputError(f"There is no directory or table of regularization photos at {location}.")
    layout, labels = _detect_layout(AgeSetRoot(root_path))

    # Sort by relative path, so that the shuffled order depends on neither the location nor the order of the rows.
    directory = str(root_path if root_path.is_dir() else root_path.parent)
    labels.sort(key=lambda label: normalize_nfc(os.path.relpath(str(label.path), directory)))
    photos_by_group = {
        group: [AgeLabelledPhoto(label.path, label.age, label.identity) for label in labels if label.group == group]
        for group in groups
    }
    if empty_groups := [group for group, photos in photos_by_group.items() if not photos]:
        raise InputError(
            f"{root_path}, read as '{layout}', has no photos for {', '.join(empty_groups)}. "
            "Add photos, or remove these groups from sample.groups."
        )
    for group, photos in photos_by_group.items():
        random.Random(derive_seed(seed, "age set", group)).shuffle(photos)
    return photos_by_group


def _detect_layout(root: AgeSetRoot) -> tuple[str, list[AgeLabel]]:
    """Return the name of the layout that labels the largest number of photos, and its label for each of them."""
    labels_by_layout = {}
    ambiguity_errors = []
    for layout, iter_labels in LAYOUTS.items():
        try:
            labels_by_layout[layout] = list(iter_labels(root))
        except AmbiguousLayoutError as error:  # Serial numbers are harmless if another layout provides the ages.
            ambiguity_errors.append(error)
    _check_groups_agree(labels_by_layout)

    usable_labels_by_layout = {layout: _select_usable_labels(labels) for layout, labels in labels_by_layout.items()}
    best_layout = max(usable_labels_by_layout, key=lambda layout: len(usable_labels_by_layout[layout]))
    usable_labels = usable_labels_by_layout[best_layout]
    if not usable_labels:
        if labels_by_layout.get("table"):
            raise InputError(f"No photo listed in {root.path} has an age or a group. Fill in one of those columns.")
        raise ambiguity_errors[0] if ambiguity_errors else _make_no_layout_error(root.path)

    file_paths = {path for path in root.file_paths if path.suffix.lower() not in TABLE_SUFFIXES}
    file_paths.update(label.path for label in labels_by_layout[best_layout])
    photo_count = len(usable_labels)
    skipped_count = len(file_paths) - photo_count
    log.info("Read %s as '%s': %d photo(s), %d file(s) skipped.", root.path, best_layout, photo_count, skipped_count)
    return best_layout, usable_labels


def _select_usable_labels(labels: list[AgeLabel]) -> list[AgeLabel]:
    """Return the last label with an age group for each distinct path."""
    labels_by_path = {label.path: label for label in labels if label.group}
    return list(labels_by_path.values())


def _check_groups_agree(labels_by_layout: dict[str, list[AgeLabel]]) -> None:
    """Raise `InputError` if a photo is assigned to two age groups, by one layout or by two."""
    first_assignments: dict[StoragePath, tuple[str, str]] = {}
    for layout, labels in labels_by_layout.items():
        for label in labels:
            if label.group is None:
                continue
            first_layout, first_group = first_assignments.setdefault(label.path, (layout, label.group))
            if label.group != first_group:
                raise InputError(
                    f"{label.path} is {first_group} by the layout '{first_layout}', but {label.group} by '{layout}'. "
                    "Correct it, or set regularization.source to a table of the photos, which overrides their names."
                )


def _make_no_layout_error(root_path: StoragePath) -> InputError:
    return InputError(
        f"{root_path} has no age-labelled photos. Use a table with the columns 'path' and 'age' or 'group', "
        "CelebA-Dialog's annotation, or a directory of photos named like child/1.jpg, child_001.jpg or 34_anything.jpg."
    )
