"""What `dir(agespan)` and `help()` show of the Python API."""

import inspect
import re

import pytest
from typer.main import get_command

import agespan
from agespan.cli import app

FUNCTION_NAMES = sorted(name.replace("-", "_") for name in get_command(app).commands)


def read_docstring_section(function_name, heading):
    """Return the indented lines under `heading` in a public function's docstring, or "" if it has no such section."""
    docstring = inspect.getdoc(getattr(agespan, function_name))
    match = re.search(rf"^{heading}:\n((?:    .+\n?)+)", docstring, re.MULTILINE)
    return match[1] if match else ""


def list_docstring_entries(function_name, heading):
    """Return the name of each `name: description` entry under `heading`."""
    return re.findall(r"^    (\w+): \S", read_docstring_section(function_name, heading), re.MULTILINE)


def test_dir_lists_every_command_and_error_and_the_version():
    assert dir(agespan) == sorted([*FUNCTION_NAMES, "InputError", "WorkError", "__version__"])


@pytest.mark.parametrize("function_name", FUNCTION_NAMES)
class TestDocstring:
    def test_describes_every_parameter(self, function_name):
        parameters = inspect.signature(getattr(agespan, function_name)).parameters
        assert list_docstring_entries(function_name, "Args") == list(parameters)

    def test_describes_the_result(self, function_name):
        assert read_docstring_section(function_name, "Returns")

    def test_describes_the_errors(self, function_name):
        assert list_docstring_entries(function_name, "Raises") in (["InputError"], ["InputError", "WorkError"])
