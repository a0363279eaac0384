"""Find the header and the score column of a score file."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from agespan.common.storage.paths import StoragePath
from agespan.common.text import make_line_error

MAX_COLUMNS = 256
MAX_HEADER_LINES = 50
# Spreadsheets add quotes and empty cells, and concatenated files have byte-order marks inside.
PADDING_CHARACTERS = ' \t\xa0\ufeff\x1a";'
NUMBER_PATTERN = r"^[+-]?([0-9]+([.,][0-9]+|\.)?|\.[0-9]+)([eE][+-]?[0-9]+)?$"

_FRACTION_PATTERN = r"[+-]?([0-9]*[.,][0-9]*[1-9][0-9]*([eE][+-]?[0-9]+)?|[0-9][0-9.,]*[eE]-[0-9]+)"
_GROUPED_DIGITS_PATTERN = re.compile(r"[+-]?[1-9][0-9]{0,2}([, ][0-9]{3})+([.,][0-9]+)?")
_SUMMARY_LABEL_PATTERN = r'(?i)^[\s,;|"]*(grand total|total|sum|mean|average):?"?'
_SCORE_NAME_PATTERN = re.compile(r"score|similarit|distance|cosine|^(sim|dist|cos)$")
# These denote the scores only in a file with no other named column. R's `write.csv` names a vector `x`.
_ONLY_COLUMN_NAME_PATTERN = re.compile(r"genuine|impost[oe]r|^(values?|x)$")


class NumberedLine(NamedTuple):
    """A line of a file, or a cell of that line. `number` starts at 1."""

    number: int
    text: str


@dataclass(frozen=True)
class ScoreColumns:
    """The layout of a score file. The default is one column without a header."""

    header_line_number: int | None = None
    """None if there is no header."""
    separator: str | None = None
    """None for a file with one column. A space matches any run of spaces."""
    column_count: int = 1
    score_index: int = 0
    is_named: bool = False
    """Whether the header names the score column, so that numbers in other columns cause no ambiguity."""


def detect_score_columns(path: StoragePath, lines: Sequence[NumberedLine]) -> ScoreColumns:
    """Infer the layout of the file at `path` from its first non-blank `lines`, at most `MAX_HEADER_LINES` of them.

    Unless a header names the score column, it is the last. Raise InputError if the layout is ambiguous.
    """
    header_index = _find_header_index(lines)
    first_line = lines[header_index]
    next_line = lines[min(header_index + 1, len(lines) - 1)]
    separator = _detect_separator(first_line.text)
    if separator is None or separator == " " or separator not in next_line.text:  # A column name may contain spaces.
        separator = _detect_separator(next_line.text)
    first_cells = _split_cells(first_line.text.removeprefix("# "), separator)  # `np.savetxt` prefixes its header.
    next_cells = _split_cells(next_line.text, separator)
    column_count = len(first_cells)
    if max(column_count, len(next_cells)) > MAX_COLUMNS:
        raise make_line_error(path, first_line.number, f"more than {MAX_COLUMNS} columns. Write one score per line.")
    if first_cells == ["0", "1"] and "." in next_cells[-1]:
        cause = f"{first_line.text!r:.60} may be a header, such as pandas writes. Remove it, or write the score as 1.0."
        raise make_line_error(path, first_line.number, cause)
    if _is_default_pandas_header(first_cells, next_cells):
        return ScoreColumns(first_line.number, separator, column_count, score_index=column_count - 1)

    score_indices = _find_score_indices(first_cells)
    if len(score_indices) > 1:
        names = " and ".join(repr(first_cells[index]) for index in score_indices[:2])
        raise make_line_error(path, first_line.number, f"the columns {names} could both be the scores. Keep one.")
    if score_indices:
        unnamed_count = max(len(next_cells) - column_count, 0)  # R writes no header cell above the row names.
        score_index = score_indices[0] + unnamed_count
        return ScoreColumns(first_line.number, separator, column_count + unnamed_count, score_index, is_named=True)
    if separator is None or _detect_separator(first_line.text) is None:
        return ScoreColumns()
    return ScoreColumns(separator=separator, column_count=column_count, score_index=column_count - 1)


def extract_score_column(
    path: StoragePath, line_numbers: NDArray[np.intp], lines: pa.StringArray, columns: ScoreColumns
) -> pa.StringArray:
    """Return the score cell of each of `lines`, from a file with several `columns`.

    Raise InputError if a line has another number of columns, is a summary row or has an ambiguous score.
    """
    escaped_separator = rf"\x{ord(columns.separator or ' '):02x}"
    is_space_separated = columns.separator == " "
    if is_space_separated:
        separator = " +"
        field = '(?:"(?:[^"]|"")*"|[^ ]+)'
    else:
        separator = escaped_separator
        field = f'(?: *"(?:[^"]|"")*" *|[^{escaped_separator}]*)'
    following_count = columns.column_count - columns.score_index - 1
    preceding_fields = f"^(?:{field}{separator}){{{columns.score_index}}}"
    row_pattern = f"{preceding_fields}{field}(?:{separator}{field}){{{following_count}}}(?:{separator})*$"
    cell_pattern = f"{preceding_fields}(?P<cell>{field})(?:{separator}|$)"
    if is_space_separated and following_count == 0:  # Labels may contain spaces if the score is clearly a fraction.
        row_pattern += f"| {_FRACTION_PATTERN}$"
        cell_pattern = "(?P<cell>[^ ]*)$"

    lines = pc.utf8_trim(lines, " \xa0\ufeff\x1a")

    def check_lines(is_invalid: pa.BooleanArray, description: str) -> None:
        index = find_first_true(is_invalid)
        if index is not None:
            raise make_line_error(path, line_numbers[index], f"{lines[index].as_py()!r:.60} {description}")

    is_malformed = pc.invert(pc.match_substring_regex(lines, row_pattern))
    check_lines(is_malformed, f"does not have the {columns.column_count} columns of the first line.")
    is_summary = pc.match_substring_regex(lines, _SUMMARY_LABEL_PATTERN + separator)
    check_lines(is_summary, "looks like a summary row, not a comparison. Remove it.")
    if not columns.is_named:
        fraction = _FRACTION_PATTERN.replace(",", "") if columns.separator == "," else _FRACTION_PATTERN
        early_fraction_pattern = f'(^|{separator})[ "]*{fraction}[ "]*{separator}.*[^{escaped_separator}]'
        check_lines(
            pc.match_substring_regex(lines, early_fraction_pattern),
            "has a fraction before its last column, so the score is ambiguous. "
            "Add a header that names one column 'score'.",
        )
    return pc.struct_field(pc.extract_regex(lines, cell_pattern), "cell")


def find_first_true(mask: pa.BooleanArray) -> int | None:
    """Return the index of the first true value in `mask`, or None if there is none."""
    index = pc.index(mask, True).as_py()
    return index if index >= 0 else None


def _trim_cell(text: str) -> str:
    """Remove the padding and the trailing empty cells around the only value in `text`."""
    return text.rstrip(PADDING_CHARACTERS + ",").lstrip(PADDING_CHARACTERS)


def _find_header_index(lines: Sequence[NumberedLine]) -> int:
    """Return the index of the last line above the data that names a score column, or 0. Titles may precede it."""
    header_index = 0
    for index, line in enumerate(lines):
        separator = _detect_separator(line.text)
        cells = _split_cells(line.text, separator)
        is_title = line.text.startswith("#") or (index == 0 and separator == " " and "." not in line.text)
        if _find_score_indices(cells):
            header_index = index
        elif not is_title and _contains_number(cells):
            break
    return header_index


def _detect_separator(line: str) -> str | None:
    """Return the column separator of `line`, or None if it has one column."""
    value = _trim_cell(line)
    if re.match(NUMBER_PATTERN, value) or _GROUPED_DIGITS_PATTERN.fullmatch(value):
        return None
    unquoted_line = re.sub(r'"[^"]*"', "0", line).strip(PADDING_CHARACTERS + ",")
    for separator in "\t;|":
        if separator in unquoted_line:
            return separator
    *labels, last_word = unquoted_line.split() or [""]
    # In `a b 0,5` the comma is a decimal mark, and in `a, 0.5` it is the separator.
    if labels and re.match(NUMBER_PATTERN, last_word) and not labels[-1].endswith(","):
        return " "
    if "," in unquoted_line:
        return ","
    return " " if labels else None


def _split_cells(line: str, separator: str | None) -> list[str]:
    """Return the trimmed cells of `line` without the trailing empty ones. The result has at least one cell."""
    if separator is None:
        return [_trim_cell(line)]
    [cells] = csv.reader([line.strip(" \ufeff")], delimiter=separator, skipinitialspace=True)
    while cells and not cells[-1].strip(PADDING_CHARACTERS):
        cells.pop()
    return [cell.strip(PADDING_CHARACTERS) for cell in cells] or [""]


def _is_default_pandas_header(cells: list[str], next_row_cells: list[str]) -> bool:
    """Detect the header of unnamed pandas columns: numbers from 0, after an empty cell if there is an index column."""
    if len(cells) < 2:
        return False
    has_index_column = cells[0] == "" and next_row_cells[0] != ""
    if has_index_column:
        return all(cell.isdecimal() for cell in cells[1:])
    return cells == [str(index) for index in range(len(cells))] and "." in next_row_cells[-1]


def _find_score_indices(cells: list[str]) -> list[int]:
    """Return the indices of the `cells` that name a score column. A line that contains a number is not a header."""
    if _contains_number(cells):
        return []
    indices = [index for index, cell in enumerate(cells) if _SCORE_NAME_PATTERN.search(cell.lower())]
    name_count = sum(cell != "" for cell in cells)
    if not indices and name_count == 1 and _ONLY_COLUMN_NAME_PATTERN.search(cells[-1].lower()):
        return [len(cells) - 1]
    return indices


def _contains_number(cells: list[str]) -> bool:
    return any(re.match(NUMBER_PATTERN, cell) for cell in cells)
