"""Print a command's progress and result, and set its exit status."""

import json
import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout

import typer

from agespan.reports.terminal.console import escape_control_characters


@contextmanager
def redirect_progress() -> Iterator[None]:
    """Send progress, and whatever libraries print, to standard error."""
    log = logging.getLogger("agespan")
    handler = _StandardErrorHandler()
    log.setLevel(logging.INFO)
    log.addHandler(handler)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        log.removeHandler(handler)


class _StandardErrorHandler(logging.Handler):
    """Looks up `sys.stderr` for each record, since a progress bar replaces it with a stream that prints above it."""

    def emit(self, record: logging.LogRecord) -> None:
        print(escape_control_characters(record.getMessage()), file=sys.stderr)


def print_result_and_exit[Result](
    result: Result, print_text: Callable[[Result], None], as_json: bool, succeeded: bool = True
) -> None:
    """Print `result` as JSON or through `print_text`, and exit with status 0 if the command `succeeded`, else 1."""
    if as_json:
        print(json.dumps(result, indent=2, allow_nan=False))
    else:
        print_text(result)
    raise typer.Exit(0 if succeeded else 1)
