"""Convert every failure of a command into a message, an exit status and, with `--json`, a JSON error."""

import json
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import typer
from typer.core import TyperGroup

from agespan.common.errors import InputError, WorkError
from agespan.common.signals import Terminated, handle_termination
from agespan.reports.terminal.console import escape_control_characters

_JSON_KEY = "agespan.json"


class CommandGroup(TyperGroup):
    """Errors are handled here because a usage error occurs before any command's function is called."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = args[: args.index("--")] if "--" in args else args
        ctx.meta[_JSON_KEY] = "--json" in options
        with _report_errors(as_json=ctx.meta[_JSON_KEY]):
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _report_errors(as_json=ctx.meta[_JSON_KEY]), handle_termination():
            return super().invoke(ctx)


@contextmanager
def _report_errors(*, as_json: bool) -> Iterator[None]:
    """Print the error that ends the block, and exit with status 2 for an InputError and 1 for any other."""

    def print_json_error(message: str) -> None:
        if as_json:
            with suppress(OSError):  # After SIGHUP there may be no terminal.
                print(json.dumps({"error": message}), flush=True)

    try:
        yield
    except typer.Exit, BrokenPipeError:
        raise
    except typer.TyperException as error:  # Typer prints the usage and sets the exit status.
        print_json_error(error.format_message())
        raise
    except (InputError, WorkError, OSError) as error:
        print(escape_control_characters(f"Error: {error}"), file=sys.stderr)
        print_json_error(str(error))
        raise typer.Exit(2 if isinstance(error, InputError) else 1) from None
    except Terminated as termination:
        print_json_error(f"Interrupted by {termination.signal_name}.")
        raise
    except KeyboardInterrupt:
        print_json_error("Interrupted by SIGINT.")
        raise
    except (Exception, SystemExit) as error:  # A library that calls sys.exit has also ended the command early.
        traceback.print_exc()
        print_json_error(f"Unexpected {type(error).__name__}: {error}")
        raise typer.Exit(1) from None
