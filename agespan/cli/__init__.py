"""The command line. Each command calls the function of the same name in `agespan`, and prints what it returns.

Typer derives the names of commands and options from those of functions and parameters. Each command imports its
printer when it runs, so that `--help` stays fast.
"""

import atexit
import os
import sys
from typing import Annotated

import typer

import agespan
from agespan.cli import building, datasets, editing, matchers
from agespan.cli.errors import CommandGroup

_HELP = "Build an age-labelled longitudinal face dataset, fine-tune a matcher on it and measure the change."

app = typer.Typer(
    cls=CommandGroup, help=_HELP, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False
)

_PANELS = {"Build": building, "Edit": editing, "Check, share and correct": datasets, "Matchers": matchers}

for panel, module in _PANELS.items():
    for command in module.COMMANDS:
        app.command(rich_help_panel=panel)(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"agespan {agespan.__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run the command line as the process's entry point."""
    try:
        app(prog_name="agespan")
    except SystemExit as system_exit:
        if isinstance(system_exit.code, int):
            atexit.register(_exit_without_teardown, system_exit.code)  # The last handler registered runs first.
        raise


def _exit_without_teardown(exit_status: int) -> None:
    """Run the other exit handlers, then exit without destroying modules, as a `multiprocessing` child does.

    Destroying torch and diffusers takes over a second. `gc.freeze` would skip that too, but Triton's bindings then
    report the frozen objects as leaks.
    """
    _flush_standard_streams()  # If this raises, the interpreter reports it and shuts down normally.
    atexit.unregister(_exit_without_teardown)
    atexit._run_exitfuncs()
    _flush_standard_streams()
    os._exit(exit_status)


def _flush_standard_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        if stream is not None:
            stream.flush()
