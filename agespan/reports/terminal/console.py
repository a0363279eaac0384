"""Print lines and tables that may hold users' text."""

from collections.abc import Iterable, Sequence

import rich.table
from rich import box
from rich.console import Console

from agespan.manifests.results import SkippedPath
from agespan.reports.tables import Table

_MAX_LIST_LENGTH = 20
_PIPE_WIDTH = 120


def escape_control_characters(text: str) -> str:
    """Escape the characters in `text`, such as those of a file's name, that a terminal would interpret."""
    return "".join(
        character if character.isprintable() or character == "\n" else character.encode("unicode_escape").decode()
        for character in text
    )


def print_text(text: str) -> None:
    print(escape_control_characters(text))


def print_list(lines: Iterable[str]) -> None:
    """Print the first few of `lines`, and the number of any others."""
    all_lines = list(lines)
    for line in all_lines[:_MAX_LIST_LENGTH]:
        print_text(line)
    if len(all_lines) > _MAX_LIST_LENGTH:
        print_text(f"… and {len(all_lines) - _MAX_LIST_LENGTH} more, which --json lists.")


def print_skipped_files(files: Sequence[SkippedPath]) -> None:
    print_list(f"Skipped {file['path']}: {file['reason']}" for file in files)


def print_tables(tables: Iterable[Table]) -> None:
    console = Console(markup=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    for table in tables:
        grid = rich.table.Table(
            *table.columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0)
        )
        for row in table.rows:
            grid.add_row(*row)
        print_text(f"\n{table.title}")
        console.print(grid)
        print_text(f"{table.note}\n")
