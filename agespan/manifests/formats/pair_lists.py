"""Parse the pair lists of LFW, CALFW and CPLFW."""

import posixpath
import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from itertools import batched
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from agespan.common.errors import InputError
from agespan.common.storage.paths import StoragePath
from agespan.common.text import iter_lines, make_line_error, read_text, read_text_prefix
from agespan.manifests import images
from agespan.manifests.formats.pair_photos import NUMBERED_FILE_PATTERN, PhotoReference, resolve_photo_paths

MAX_PAIR_LIST_BYTES = 10_000_000
DEFAULT_FOLD_COUNT = 10

_PREFIX_BYTES = 4096
_INTEGER_PATTERN = re.compile(r"[0-9]{1,9}(\.0+)?")  # A data frame saves a column with missing values as floats.
_LFW_SUFFIXES = (".jpg", ".png")  # Aligned copies of LFW are often PNG.
_IMPOSTOR_LABEL = 0


@dataclass(frozen=True)
class PairList:
    """The photos and pairs of a benchmark protocol."""

    photo_paths: list[StoragePath]
    """Without duplicates, in order of first use."""
    identity_names: list[str]
    """The name of the identity in each photo."""
    pair_indices: NDArray[np.intp]
    """An n × 2 array of indices into `photo_paths`. The pairs of each fold are contiguous."""
    is_genuine: NDArray[np.bool_]
    fold_count: int


class _Line(NamedTuple):
    number: int
    fields: list[str]


class _LabelledPhoto(NamedTuple):
    photo: PhotoReference
    line_number: int
    label: int


class _Pair(NamedTuple):
    photos: tuple[PhotoReference, PhotoReference]
    line_numbers: tuple[int, int]
    label: int
    """`_IMPOSTOR_LABEL` for an impostor pair. For a genuine pair it is 1 or, in CALFW, the number of its fold."""

    @property
    def is_genuine(self) -> bool:
        return self.label != _IMPOSTOR_LABEL


def is_pair_list(path: StoragePath) -> bool:
    """Distinguish a `.txt` pair list from a photo table, whose header has the column `identity`."""
    return "identity" not in read_text_prefix(path, _PREFIX_BYTES).lower()


def read_pair_list(path: StoragePath) -> PairList:
    """Parse the pair list at `path` and locate its photos. Raise InputError for an invalid line or a missing photo."""
    lines = _read_lines(path)
    if lines and _is_photo_name(lines[0].fields[0]):
        pairs, fold_count = _arrange_folds(path, _parse_labelled_pairs(path, lines))
    else:
        pairs, fold_count = _parse_lfw_list(path, lines)
    first_line_numbers: dict[PhotoReference, int] = {}
    for pair in pairs:
        for photo, line_number in zip(pair.photos, pair.line_numbers, strict=True):
            first_line_numbers.setdefault(photo, line_number)
    indices_by_photo = {photo: index for index, photo in enumerate(first_line_numbers)}
    return PairList(
        photo_paths=resolve_photo_paths(path, first_line_numbers),
        identity_names=[photo.identity_name for photo in indices_by_photo],
        pair_indices=np.array([[indices_by_photo[photo] for photo in pair.photos] for pair in pairs], np.intp),
        is_genuine=np.array([pair.is_genuine for pair in pairs]),
        fold_count=fold_count,
    )


def _read_lines(path: StoragePath) -> list[_Line]:
    """Return the non-blank lines, split into fields without quotes or padding."""
    text = unicodedata.normalize("NFC", read_text(path, MAX_PAIR_LIST_BYTES, "a list of pairs"))
    text = text.replace("\ufeff", "").rstrip("\x1a")  # Byte-order marks, and the end-of-file character of DOS.
    lines = []
    for line_number, line in enumerate(iter_lines(text, path), 1):
        # A name can contain spaces or commas only if the separator is a tab.
        cells = line.split("\t") if "\t" in line.strip() else re.split(r"[\s,;]", line)
        trimmed_cells = [cell.strip().strip('"') for cell in cells]
        fields = [cell for cell in trimmed_cells if cell]
        if fields:
            lines.append(_Line(line_number, fields))
    return lines


def _parse_lfw_list(path: StoragePath, lines: list[_Line]) -> tuple[list[_Pair], int]:
    """Return the pairs, in fold order, and the fold count of a list in LFW's format.

    The header of `pairs.txt` is `FOLDS PAIRS`. That of `pairsDevTrain.txt` and `pairsDevTest.txt` is `PAIRS`.
    """
    header = lines[0] if lines else _Line(1, [])
    if len(header.fields) not in (1, 2) or not _are_integers(header.fields):
        raise make_line_error(
            path,
            header.number,
            "the header should give the fold count and the genuine pairs per fold, as in LFW's '10 300', or the line "
            f"should be like CALFW's 'Name_0001.jpg 1', but it is {' '.join(header.fields)!r:.60}.",
        )
    fold_count = _parse_integer(header.fields[0]) if len(header.fields) == 2 else 1
    pairs_per_kind = _parse_integer(header.fields[-1])
    pairs = [_parse_lfw_pair(path, line) for line in lines[1:]]
    expected_count = 2 * fold_count * pairs_per_kind
    if len(pairs) != expected_count:
        expected_folds = f"{fold_count} fold(s) of {pairs_per_kind} genuine and {pairs_per_kind} impostor pairs"
        cause = f"the header specifies {expected_folds}, {expected_count:,} in all, but {len(pairs):,} follow."
        raise make_line_error(path, header.number, cause)
    _check_fold_balance(path, pairs, pairs_per_kind)
    if pairs and fold_count > 1:
        return pairs, fold_count
    return _arrange_folds(path, pairs)


def _check_fold_balance(path: StoragePath, pairs: list[_Pair], pairs_per_kind: int) -> None:
    """Raise InputError unless each consecutive fold has `pairs_per_kind` genuine pairs and as many impostor pairs."""
    pair_counts = Counter[tuple[int, str]]()
    for index, pair in enumerate(pairs):
        fold_number = index // (2 * pairs_per_kind) + 1
        kind = "genuine" if pair.is_genuine else "impostor"
        pair_counts[fold_number, kind] += 1
        if pair_counts[fold_number, kind] > pairs_per_kind:
            cause = f"fold {fold_number} has more than the {pairs_per_kind} {kind} pairs that the header specifies."
            raise make_line_error(path, pair.line_numbers[0], cause)


def _parse_lfw_pair(path: StoragePath, line: _Line) -> _Pair:
    """Parse `NAME NUMBER NUMBER`, which is a genuine pair, or `NAME NUMBER NAME NUMBER`, which is an impostor pair."""
    is_genuine = len(line.fields) == 3
    fields = list(line.fields)
    if is_genuine:
        fields.insert(2, fields[0])
    if len(fields) != 4 or not _are_integers(fields[1::2]):
        cause = f"{' '.join(line.fields)!r:.80} is neither 'Name 1 2' nor 'Name 1 Other 2'."
        raise make_line_error(path, line.number, cause)
    first_name, first_number, second_name, second_number = fields
    if not is_genuine and first_name == second_name:
        cause = f"an impostor pair names {first_name!r:.60} twice. Write a genuine one as 'Name 1 2'."
        raise make_line_error(path, line.number, cause)
    for name in (first_name, second_name):
        if name in (".", "..") or "/" in name or "\\" in name:
            raise make_line_error(
                path, line.number, f"{name!r:.60} is a path. Use the name of an identity's directory."
            )
    first_photo = _make_lfw_reference(first_name, _parse_integer(first_number))
    second_photo = _make_lfw_reference(second_name, _parse_integer(second_number))
    return _Pair((first_photo, second_photo), (line.number, line.number), label=int(is_genuine))


def _make_lfw_reference(name: str, photo_number: int) -> PhotoReference:
    """Return a reference to a photo such as `Name_0001.jpg`, preferably in a subdirectory for `name`."""
    file_names = [f"{name}_{photo_number:04d}{suffix}" for suffix in _LFW_SUFFIXES]
    nested_paths = [f"{name}/{file_name}" for file_name in file_names]
    return PhotoReference(name, (*nested_paths, *file_names))


def _parse_labelled_pairs(path: StoragePath, lines: list[_Line]) -> list[_Pair]:
    """Parse pairs that are two lines of `FILE LABEL`, as in CALFW and CPLFW, or one line of `FILE FILE LABEL`."""
    field_count = 3 if len(lines[0].fields) == 3 else 2
    photos = []
    for line in lines:
        *file_names, label = line.fields
        are_photo_names = all(_is_photo_name(file_name) for file_name in file_names)
        if len(line.fields) != field_count or not are_photo_names or not _INTEGER_PATTERN.fullmatch(label):
            example = "Name_0001.jpg 1" if field_count == 2 else "Name_0001.jpg Name_0002.jpg 1"
            raise make_line_error(path, line.number, f"{' '.join(line.fields)!r:.80} is not like {example!r}.")
        photos += [_LabelledPhoto(_parse_file_name(name), line.number, _parse_integer(label)) for name in file_names]
    if len(photos) % 2:
        raise make_line_error(path, lines[-1].number, "the last pair lacks its second line.")
    pairs = []
    for first, second in batched(photos, 2):
        if first.label != second.label:
            cause = f"the label is {second.label}, but {first.label} on line {first.line_number} of the same pair."
            raise make_line_error(path, second.line_number, cause)
        pairs.append(_Pair((first.photo, second.photo), (first.line_number, second.line_number), first.label))
    return pairs


def _parse_file_name(file_name: str) -> PhotoReference:
    """Return a reference to `file_name`. The identity is `Name` in `Name_1.jpg`, or else the directory or the stem."""
    relative_path = posixpath.normpath(file_name.replace("\\", "/"))
    directory, base_name = posixpath.split(relative_path)
    if match := NUMBERED_FILE_PATTERN.fullmatch(base_name):
        return PhotoReference(match["name"], (relative_path, f"{match['name']}/{base_name}"))
    stem, _ = posixpath.splitext(base_name)
    return PhotoReference(directory or stem, (relative_path,))


def _arrange_folds(path: StoragePath, pairs: list[_Pair]) -> tuple[list[_Pair], int]:
    """Reorder `pairs`, from a list that has all genuine pairs first, into folds. Return them and the fold count.

    Each fold gets an equal, consecutive part of the genuine pairs and of the impostor pairs.
    """
    genuine_pairs = sorted((pair for pair in pairs if pair.is_genuine), key=lambda pair: pair.label)
    impostor_pairs = [pair for pair in pairs if not pair.is_genuine]
    label_count = len({pair.label for pair in genuine_pairs})
    preferred_fold_count = label_count if label_count > 1 else DEFAULT_FOLD_COUNT
    fold_count = min(preferred_fold_count, len(genuine_pairs), len(impostor_pairs))
    if fold_count < 2:
        raise InputError(
            f"{path} has {len(genuine_pairs)} genuine and {len(impostor_pairs)} impostor pair(s). "
            "Two folds need two of each."
        )

    # The evaluation splits folds with `np.array_split`, so impostor pairs fill each fold to the size that it expects.
    fold_sizes = [len(fold) for fold in np.array_split(np.arange(len(pairs)), fold_count)]
    genuine_indices_per_fold = np.array_split(np.arange(len(genuine_pairs)), fold_count)
    arranged_pairs: list[_Pair] = []
    impostor_start = 0
    for fold_size, genuine_indices in zip(fold_sizes, genuine_indices_per_fold, strict=True):
        impostor_end = impostor_start + fold_size - len(genuine_indices)
        arranged_pairs += [genuine_pairs[index] for index in genuine_indices]
        arranged_pairs += impostor_pairs[impostor_start:impostor_end]
        impostor_start = impostor_end
    return arranged_pairs, fold_count


def _is_photo_name(field: str) -> bool:
    _, suffix = posixpath.splitext(field)
    return suffix.lower() in images.IMAGE_SUFFIXES


def _are_integers(fields: list[str]) -> bool:
    return all(_INTEGER_PATTERN.fullmatch(field) for field in fields)


def _parse_integer(field: str) -> int:
    """Parse a match of `_INTEGER_PATTERN`, such as `12` or `12.0`."""
    return int(float(field))
