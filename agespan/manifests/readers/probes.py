"""Read the output of an external age editor: the identity and the target age of each image."""

from dataclasses import dataclass
from pathlib import Path

from agespan.common.errors import InputError
from agespan.common.storage.listing import ListingCache, PathParts
from agespan.common.storage.paths import PathLikeOrUrl, StoragePath
from agespan.manifests.age_groups import RECONSTRUCTION, AgeTarget
from agespan.manifests.images import IMAGE_SUFFIXES
from agespan.manifests.readers.adjacent_tables import read_adjacent_tables
from agespan.manifests.readers.age_layouts import parse_entry_age_group
from agespan.manifests.readers.ambiguity import is_serial_numbering
from agespan.manifests.readers.collection import NO_IDENTITY_DIRECTORY_REASON, SkippedFile
from agespan.manifests.readers.normalization import normalize_nfc
from agespan.manifests.readers.photo_tables import (
    MAX_AGE,
    UNSUPPORTED_TYPE_REASON,
    PhotoTableEntry,
    read_photo_table,
    resolve_source_path,
)
from agespan.manifests.readers.probe_names import PROBE_TABLE_HINT, is_age_label, is_number, parse_age_target

_PROBE_TABLE_COLUMNS = [("path",), ("identity",), ("age", "group")]
_MAX_COUNTER_VALUE = 10  # Directories that count further than this are read as ages.


@dataclass(frozen=True, slots=True)
class Probe:
    """One edited image."""

    path: StoragePath
    identity_name: str
    target: AgeTarget | None
    """None if the image has no age label."""


@dataclass(frozen=True)
class ProbeSet:
    """The probes in a directory or a table, and the files that are not probes."""

    items: list[Probe]
    skipped_files: list[SkippedFile]


def read_probes(location: PathLikeOrUrl) -> ProbeSet:
    """Read the directory or table at `location`. Raise `InputError` if it has no probes or its labels are ambiguous."""
    root = resolve_source_path(location)
    if root.is_dir():
        probe_set = _read_directory(root)
    elif root.is_file():
        probe_set = _convert_table_entries(read_photo_table(root, _PROBE_TABLE_COLUMNS))
    else:
        raise InputError(f"There is no directory or table of probes at {location}.")
    if not probe_set.items:
        raise InputError(
            f"{root} has no probes. Use a directory per identity, such as Ada/old/1.png, {PROBE_TABLE_HINT}."
        )
    return probe_set


def _read_directory(root: StoragePath) -> ProbeSet:
    """Read the labels from the table in `root`, which must list every image, or without a table from the paths."""
    listing = ListingCache()
    file_parts = listing.list_files(root)
    adjacent_tables = read_adjacent_tables(root, file_parts, _PROBE_TABLE_COLUMNS, listing)
    if adjacent_tables.table_path is None:
        probe_set = _parse_paths(root, file_parts)
        names_by_path = {str(probe.path): probe.identity_name for probe in probe_set.items}
        adjacent_tables.check_no_ignored_labels(names_by_path, f"Correct it, or move it out of {root}.")
        return probe_set

    listed_paths = {entry.path for entry in adjacent_tables.entries}
    for parts in file_parts:
        path = root.joinpath(*parts)
        if path.suffix.lower() in IMAGE_SUFFIXES and path not in listed_paths:
            raise InputError(
                f"{adjacent_tables.table_path} does not list {path}. "
                "Pass the path of the table to read only the images that it lists."
            )
    return _convert_table_entries(adjacent_tables.entries)


def _convert_table_entries(entries: list[PhotoTableEntry]) -> ProbeSet:
    """Return the probes in `entries`, sorted by path. The labels of skipped files are validated too."""
    probes = []
    skipped_files = []
    for entry in sorted(entries, key=lambda entry: entry.path.parts):
        identity_name = entry.get_validated_identity()
        target = _parse_entry_target(entry)
        if entry.skip_reason:
            skipped_files.append(SkippedFile(str(entry.path), entry.skip_reason))
        else:
            probes.append(Probe(entry.path, identity_name, target))
    return ProbeSet(probes, skipped_files)


def _parse_entry_target(entry: PhotoTableEntry) -> AgeTarget | None:
    """Return the target from the `age` and `group` cells of `entry`, or None if both are empty."""
    if entry.extra_columns.get("group", "").lower() == RECONSTRUCTION:
        if entry.age is not None:
            raise entry.row.make_error(
                f"a reconstruction has no target age, but the age is {entry.age:g}. Remove the age or the group."
            )
        return AgeTarget()
    group = parse_entry_age_group(entry)  # This also checks the group against the age.
    if entry.age is not None:
        return AgeTarget.from_age(int(entry.age))
    return AgeTarget(group) if group else None


def _parse_paths(root: StoragePath, file_parts: list[PathParts]) -> ProbeSet:
    """Return the probes among `file_parts`, labelled by relative paths such as `Ada/old/1.png` or `age60/Ada/1.png`."""
    images = []
    skipped_files = []
    for parts in file_parts:
        if Path(parts[-1]).suffix.lower() in IMAGE_SUFFIXES:
            images.append(parts)
        else:
            skipped_files.append(SkippedFile(str(root.joinpath(*parts)), UNSUPPORTED_TYPE_REASON))

    identity_depth = _find_identity_depth(root, images)
    _check_no_counter_directories(root, images, identity_depth)
    probes = []
    for parts in images:
        path = root.joinpath(*parts)
        if len(parts) > identity_depth + 1:
            probes.append(_parse_probe(path, parts, identity_depth))
        else:
            skipped_files.append(SkippedFile(str(path), NO_IDENTITY_DIRECTORY_REASON))
    return ProbeSet(probes, skipped_files)


def _parse_probe(path: StoragePath, parts: PathParts, identity_depth: int) -> Probe:
    """Label the image at `path`, whose relative path is `parts` and whose identity is `parts[identity_depth]`."""
    identity_name = normalize_nfc(parts[identity_depth])
    outer_names = [name for name in parts[:identity_depth] if is_age_label(name)]
    # An unmarked number is an age only as the name of a directory below the identity's.
    inner_names = [f"age{name}" if is_number(name.strip()) else name for name in parts[identity_depth + 1 : -1]]
    target = parse_age_target(path, identity_name, [*outer_names, *inner_names, path.stem])
    return Probe(path, identity_name, target)


def _find_identity_depth(root: StoragePath, images: list[PathParts]) -> int:
    """Return the index of the identity's directory in each of `images`, below any wrappers and age directories.

    Raise `InputError` if the directories at one depth may be either identities or ages.
    """
    depth = 0
    while True:
        directory_chains = [parts[depth:-1] for parts in images if len(parts) > depth + 1]
        names = {chain[0] for chain in directory_chains}
        age_labels = set(filter(is_age_label, names))
        if age_labels and age_labels != names:
            raise InputError(
                f"{root} has the directory {min(age_labels)!r}, which names an age, beside "
                f"{min(names - age_labels)!r}, which may name an identity. Use one structure for all images, "
                f"{PROBE_TABLE_HINT}."
            )
        has_identity_below = [any(map(_is_possible_identity, chain[1:])) for chain in directory_chains]
        if names and all(has_identity_below) and all(map(_is_possible_age, names)):
            raise InputError(
                f"{root} has the directory {min(names)!r}, which could be an identity or an age. "
                f"Write an age as 'age{min(names)}', {PROBE_TABLE_HINT}."
            )
        is_wrapper = len(names) == 1 and any(has_identity_below)
        if not age_labels and not is_wrapper:
            return depth
        depth += 1


def _is_possible_identity(name: str) -> bool:
    """Return whether `name` has a letter and is not an age label, unlike `60`, `20-30` and `old`."""
    return any(map(str.isalpha, name)) and not is_age_label(name)


def _is_possible_age(name: str) -> bool:
    return is_number(name) and float(name) <= MAX_AGE


def _check_no_counter_directories(root: StoragePath, images: list[PathParts], identity_depth: int) -> None:
    """Raise `InputError` if the directories below the identities count from 0 or 1, as those of groups or runs do."""
    inner_names = (name for parts in images for name in parts[identity_depth + 1 : -1])
    numbers = {int(name) for name in inner_names if name.isascii() and name.isdigit()}
    if numbers and max(numbers) <= _MAX_COUNTER_VALUE and is_serial_numbering(numbers):
        raise InputError(
            f"The numbered directories in {root} count from {min(numbers)} to {max(numbers)}, so they may not be "
            f"ages. Name each as a group or as 'age60', {PROBE_TABLE_HINT}."
        )
