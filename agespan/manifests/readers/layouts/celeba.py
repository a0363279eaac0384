"""The CelebA layout: photos named `000001.jpg`, and `identity_CelebA.txt` with lines such as `000001.jpg 2880`."""

import re
from collections.abc import Iterator
from contextlib import suppress
from posixpath import splitext

from agespan.common.errors import InputError
from agespan.common.storage.listing import list_entry_names
from agespan.common.storage.paths import StoragePath
from agespan.common.text import iter_lines, read_text
from agespan.manifests.readers.layouts.base import CollectionRoot, LayoutResult
from agespan.manifests.readers.table_converter import MAX_BYTES

CELEBA_IDENTITY_FILE_NAME = "identity_celeba.txt"
CELEBA_ANNOTATION_DIRECTORY_NAME = "Anno"

_PHOTO_NUMBER_LENGTH = 6
_FIELD_SEPARATOR = re.compile(r'[\s,;"]+')


def read_celeba_labels(root: CollectionRoot) -> LayoutResult:
    """Look up each photo in the identity file. Absent photos are not reported, since users often keep a subset."""
    photos = root.filter_photos(lambda parts: _is_photo_name(parts[-1]))
    if not photos:
        return LayoutResult()
    identity_file = next(_iter_identity_files(root), None)
    if identity_file is None:
        return LayoutResult()

    names_by_stem = _read_identity_file(identity_file)
    paths_by_stem: dict[str, str] = {}
    for path, parts in photos.items():
        stem = splitext(parts[-1])[0]
        if stem not in names_by_stem:
            continue
        if stem in paths_by_stem:
            raise InputError(
                f"{identity_file} could refer to {paths_by_stem[stem]} or {path}. "
                "Pass the directory of one copy of the photos."
            )
        paths_by_stem[stem] = path
    if not paths_by_stem:
        raise InputError(f"{identity_file} lists none of the photos in {root.path}.")
    names_by_path = {path: names_by_stem[stem] for stem, path in paths_by_stem.items()}
    return LayoutResult(names_by_path, label_files=[identity_file])


def _is_photo_name(file_name: str) -> bool:
    return file_name[:_PHOTO_NUMBER_LENGTH].isdecimal()


def _iter_identity_files(root: CollectionRoot) -> Iterator[StoragePath]:
    """Yield the identity files below `root`, then, if `root` is the download's image directory, those above it."""
    yield from root.find_files_by_suffix(CELEBA_IDENTITY_FILE_NAME)
    if "celeba" not in root.path.name.lower():
        return
    parent = root.path.parent
    directories = (parent, parent / CELEBA_ANNOTATION_DIRECTORY_NAME, parent.parent / CELEBA_ANNOTATION_DIRECTORY_NAME)
    for directory in directories:
        with suppress(PermissionError):
            for file_name in sorted(list_entry_names(directory)):
                if file_name.lower() == CELEBA_IDENTITY_FILE_NAME:
                    yield directory / file_name


def _read_identity_file(path: StoragePath) -> dict[str, str]:
    """Return the identity by file name stem. Raise `InputError` for a malformed or contradictory line."""
    text = read_text(path, MAX_BYTES, "a table")
    names_by_stem: dict[str, str] = {}
    for line_number, line in enumerate(iter_lines(text, path), 1):
        fields = [field for field in _FIELD_SEPARATOR.split(line) if field]
        match fields:
            case [file_name, name] if _is_photo_name(file_name) and name.isdecimal():
                first_name = names_by_stem.setdefault(splitext(file_name)[0], name)
                if name != first_name:
                    raise InputError(f"{path}, line {line_number}: {file_name!r:.60} is listed under two identities.")
            # Any other line above the first photo is a title, and is ignored.
            case [first_field, *_] if names_by_stem or _is_photo_name(first_field):
                raise InputError(
                    f"{path}, line {line_number}: {line.strip()!r:.60} does not have the form '000001.jpg 2880'."
                )
    return names_by_stem
