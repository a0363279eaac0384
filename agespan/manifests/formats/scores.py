"""Read and write files of comparison scores, one per line."""

import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from agespan.common.errors import InputError
from agespan.common.storage.files import open_atomic, read_limited_bytes
from agespan.common.storage.paths import StoragePath
from agespan.common.text import decode_text, make_line_error
from agespan.manifests.formats.score_columns import (
    MAX_HEADER_LINES,
    NUMBER_PATTERN,
    PADDING_CHARACTERS,
    NumberedLine,
    ScoreColumns,
    detect_score_columns,
    extract_score_column,
    find_first_true,
)

log = logging.getLogger(__name__)

MAX_SCORE_FILE_BYTES = 1_000_000_000
MAX_LINE_LENGTH = 100_000
FAILURE_SCORE = -2
"""Written for a failure to acquire. No cosine has this value."""
SCORE_FILE_PATTERN = re.compile(r"matcher-[0-9]+-.*(genuine|impostor)\.txt")

_BLOCK_LENGTH = 1 << 20
_MAX_COSINE = 1.001  # Allows for rounding in half precision.
_LINE_END_PATTERN = re.compile(r"\r\n?|\n|\Z")
_LEADING_INTEGER_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*[0-9]+\s")
_INTEGER_PATTERN = r"^[0-9]+$"
# These classify cells that contain a comma.
_THOUSANDS_PATTERN = r"^[+-]?[1-9][0-9]{0,2},[0-9]{3}$"
_NOT_TWO_INTEGERS_PATTERN = r"^-0,|,0[0-9]|,.*[eE]"
_UNIT_INTERVAL_PATTERN = r"^(0(,[0-9]+)?|1(,0+)?)$"

Scores = NDArray[np.float64]


class _TextBlock(NamedTuple):
    """Lines or cells from a contiguous part of a file, with the line number of each."""

    line_numbers: NDArray[np.intp]
    texts: pa.StringArray

    def find_first(self, mask: pa.BooleanArray) -> NumberedLine | None:
        """Return the first of `texts` for which `mask` is true, or None."""
        index = find_first_true(mask)
        if index is None:
            return None
        return NumberedLine(int(self.line_numbers[index]), self.texts[index].as_py())


def write_scores(
    directory: StoragePath, name: str, genuine_blocks: Iterable[Any], impostor_blocks: Iterable[Any]
) -> None:
    """Write arrays of cosines, without rounding, to `NAME-genuine.txt` and `NAME-impostor.txt` in `directory`.

    A failure to acquire, whose score is -inf, is written as `FAILURE_SCORE`.
    """
    for kind, blocks in {"genuine": genuine_blocks, "impostor": impostor_blocks}.items():
        with open_atomic(directory / f"{name}-{kind}.txt") as file:
            for scores in blocks:
                table = pa.table({"score": np.maximum(scores, FAILURE_SCORE)})
                pyarrow.csv.write_csv(table, file, pyarrow.csv.WriteOptions(include_header=False))


def read_scores(path: StoragePath) -> Scores:
    """Return the scores in the file at `path` as a writable array. docs/formats.md lists the accepted layouts.

    Raise InputError, with the line number, for an invalid or ambiguous score.
    """
    data = read_limited_bytes(path, MAX_SCORE_FILE_BYTES, "a file of scores")
    if not _LEADING_INTEGER_PATTERN.match(data):  # Only the slow parser checks whether that integer is a header.
        with suppress(pa.ArrowInvalid):
            scores = _parse_plain_scores(data)
            if len(scores) and np.isfinite(scores).all():
                return scores
    text = decode_text(data)
    del data  # Halves the memory that is retained during parsing.
    return _parse_formatted_scores(path, text)


def remove_failure_scores(genuine: Scores, impostor: Scores, *, distance: bool) -> tuple[Scores, Scores, int]:
    """Return both arrays without `FAILURE_SCORE`, and the count removed from `genuine`.

    That value is kept as an ordinary score unless all other scores are cosines or, with `distance`, non-negative.
    """
    if FAILURE_SCORE not in genuine and FAILURE_SCORE not in impostor:
        return genuine, impostor, 0
    acquired_genuine = genuine[genuine != FAILURE_SCORE]
    acquired_impostor = impostor[impostor != FAILURE_SCORE]
    min_score = min(acquired_genuine.min(initial=0), acquired_impostor.min(initial=0))
    max_score = max(acquired_genuine.max(initial=0), acquired_impostor.max(initial=0))
    are_cosines = max(-min_score, max_score) <= _MAX_COSINE
    are_distances = distance and min_score >= 1 - _MAX_COSINE
    if are_cosines or are_distances:
        return acquired_genuine, acquired_impostor, len(genuine) - len(acquired_genuine)
    return genuine, impostor, 0


def _parse_plain_scores(data: bytes) -> Scores:
    """Parse one ASCII number per line, or raise ArrowInvalid. This is fast, but reports no line numbers."""
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        pyarrow.csv.ReadOptions(column_names=["score"]),
        pyarrow.csv.ParseOptions(quote_char=False),
        pyarrow.csv.ConvertOptions(column_types={"score": pa.float64()}, null_values=[]),
    )
    return np.require(table["score"].to_numpy(), requirements="W")


def _parse_formatted_scores(path: StoragePath, text: str) -> Scores:
    """Parse `text`, which may have a header, several columns, padding or decimal commas."""
    first_lines = list(islice(_iter_lines(path, text), MAX_HEADER_LINES))
    if not first_lines:
        raise InputError(f"{path} is empty. It should contain one score per line.")
    columns = detect_score_columns(path, first_lines)

    score_blocks = []
    first_point_cell = None
    first_comma_cell = None
    for block in _iter_cell_blocks(path, text, columns):
        score_blocks.append(_parse_cells(path, block))
        if first_point_cell is None:
            first_point_cell = block.find_first(pc.match_substring(block.texts, "."))
        if first_comma_cell is None:
            first_comma_cell = block.find_first(pc.match_substring(block.texts, ","))
    if not score_blocks:
        raise InputError(f"{path} has a header but no scores.")
    if first_comma_cell and (first_point_cell or not _are_commas_decimal(path, text, columns)):
        raise make_line_error(
            path,
            first_comma_cell.number,
            f"the comma in {first_comma_cell.text!r:.60} could mark decimals, thousands or a second column. "
            "Write scores with a decimal point.",
        )

    scores = np.concatenate(score_blocks)
    has_decimal_mark = first_point_cell is not None or first_comma_cell is not None
    if not has_decimal_mark and columns.separator and not columns.is_named and np.abs(scores).max() <= 1:
        cause = "the last column has only 0 and ±1, like a label. Add a header that names one column 'score'."
        raise make_line_error(path, first_lines[0].number, cause)
    may_have_numeric_header = columns == ScoreColumns() and not SCORE_FILE_PATTERN.fullmatch(path.name)
    if may_have_numeric_header and has_decimal_mark:
        _check_first_line_is_score(path, text, first_lines[0], scores)
    elif may_have_numeric_header and scores[0] == 0:
        # Among integers, pandas' header cannot be distinguished from a score.
        log.warning(
            "%s, line %d: '0' was read as a score. If it is a header, such as pandas writes, remove the line.",
            path,
            first_lines[0].number,
        )
    return scores


def _parse_cells(path: StoragePath, block: _TextBlock) -> Scores:
    """Convert the cells of `block`, with commas as decimal marks. Raise InputError unless each is a finite number."""
    is_number = pc.match_substring_regex(block.texts, NUMBER_PATTERN)
    if invalid_cell := block.find_first(pc.invert(is_number)):
        raise make_line_error(path, invalid_cell.number, _describe_invalid_score(invalid_cell.text))
    scores = pc.replace_substring(block.texts, ",", ".").cast(pa.float64())
    if infinite_cell := block.find_first(pc.is_inf(scores)):
        raise make_line_error(path, infinite_cell.number, f"{infinite_cell.text!r:.60} is too large for a score.")
    return scores.to_numpy()


def _check_first_line_is_score(path: StoragePath, text: str, first_line: NumberedLine, scores: Scores) -> None:
    """Raise InputError if `first_line` is the only integer in a file of decimals, and is 0 or too large for a cosine.

    pandas writes a column number as the header, and a decimal point in every float below it.
    """
    cell = first_line.text.strip(PADDING_CHARACTERS + ",")
    if not re.match(_INTEGER_PATTERN, cell):
        return
    is_only_non_cosine = scores[0] > _MAX_COSINE and np.abs(scores[1:]).max() <= _MAX_COSINE
    if scores[0] != 0 and not is_only_non_cosine:
        return
    following_blocks = _iter_cell_blocks(path, text, ScoreColumns(header_line_number=first_line.number))
    if not any(_count_matches(block.texts, _INTEGER_PATTERN) for block in following_blocks):
        raise make_line_error(
            path,
            first_line.number,
            f"{cell!r:.60} may be a header, such as pandas writes, since no other score is an integer. "
            f"Remove the line, or write {cell:.60}.0 if it is a score.",
        )


def _iter_lines(path: StoragePath, text: str) -> Iterator[NumberedLine]:
    """Yield the non-blank lines of `text`."""
    for line_numbers, lines in _iter_line_blocks(path, text):
        for line_number, line in zip(line_numbers, lines, strict=True):
            yield NumberedLine(int(line_number), line.as_py())


def _iter_line_blocks(path: StoragePath, text: str) -> Iterator[_TextBlock]:
    """Yield the non-blank lines in blocks of about `_BLOCK_LENGTH` characters, so that an early error ends parsing."""
    offset = 0
    first_line_number = 1
    while offset < len(text):
        min_end = offset + _BLOCK_LENGTH
        max_end = min_end + MAX_LINE_LENGTH + len("\r\n")
        line_end = _LINE_END_PATTERN.search(text, min_end, max_end)
        end = line_end.end() if line_end else len(text)
        block_text = text[offset:end].replace("\r\n", "\n").replace("\r", "\n").replace("\N{MINUS SIGN}", "-")
        lines = pc.split_pattern(pa.array([block_text]), "\n").flatten()

        long_line_index = find_first_true(pc.greater(pc.utf8_length(lines), MAX_LINE_LENGTH))
        if long_line_index is not None:
            cause = f"it has more than {MAX_LINE_LENGTH:,} characters. Write one score per line."
            raise make_line_error(path, first_line_number + long_line_index, cause)
        trimmed_lengths = pc.binary_length(pc.utf8_trim(lines, PADDING_CHARACTERS + ","))
        non_blank_indices = np.flatnonzero(trimmed_lengths.to_numpy())
        if len(non_blank_indices):
            yield _TextBlock(first_line_number + non_blank_indices, lines.take(non_blank_indices))
        first_line_number += len(lines) - 1
        offset = end


def _iter_cell_blocks(path: StoragePath, text: str, columns: ScoreColumns) -> Iterator[_TextBlock]:
    """Yield the trimmed cells of the score column, without the header or the lines above it."""
    for block in _iter_line_blocks(path, text):
        start_index = 0
        if columns.header_line_number is not None:
            start_index = int(np.searchsorted(block.line_numbers, columns.header_line_number, side="right"))
        line_numbers = block.line_numbers[start_index:]
        cells = block.texts[start_index:]
        if columns.separator is not None:
            cells = extract_score_column(path, line_numbers, cells, columns)
        if len(cells):
            cells = pc.utf8_rtrim(cells, PADDING_CHARACTERS + ",")
            yield _TextBlock(line_numbers, pc.utf8_ltrim(cells, PADDING_CHARACTERS))


def _are_commas_decimal(path: StoragePath, text: str, columns: ScoreColumns) -> bool:
    """Return whether the file's cells rule out both other meanings of a comma.

    `1,234` may have a thousands separator, and `1,87` may be a label and a score.
    """
    are_all_in_unit_interval = True
    rules_out_thousands = False
    rules_out_two_columns = columns.separator is not None or columns.is_named
    for _, cells in _iter_cell_blocks(path, text, columns):
        comma_cells = cells.filter(pc.match_substring(cells, ","))
        if are_all_in_unit_interval:
            are_all_in_unit_interval = _count_matches(cells, _UNIT_INTERVAL_PATTERN) == len(cells)
        if not rules_out_thousands:
            rules_out_thousands = _count_matches(comma_cells, _THOUSANDS_PATTERN) < len(comma_cells)
        if not rules_out_two_columns:
            has_cell_without_comma = len(comma_cells) < len(cells)
            rules_out_two_columns = has_cell_without_comma or _count_matches(comma_cells, _NOT_TWO_INTEGERS_PATTERN) > 0
        if rules_out_thousands and rules_out_two_columns:
            return True
    return rules_out_thousands and are_all_in_unit_interval


def _count_matches(cells: pa.StringArray, pattern: str) -> int:
    return pc.match_substring_regex(cells, pattern).true_count


def _describe_invalid_score(cell: str) -> str:
    """Return the cause and the fix for a `cell` that does not match `NUMBER_PATTERN`."""
    if "\0" in cell:
        return "it has null characters, as binary data and UTF-16 without a byte-order mark do. Save it as UTF-8."
    if cell.lower().lstrip("+-") in ("nan", "inf", "infinity"):
        return f"{cell!r:.60} is not a finite score. Remove it, or give a failed comparison the worst score."
    return f"{cell!r:.60} is not one number. The score is the last column, or the one that a header names 'score'."
