"""Fixtures for the tests of the readers."""

import pytest

from tests.support.photo_tables import EXAMPLE_PATHS, create_empty_files


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory):
    """A directory with the empty files that the example table lists, and notes.pdf. Each test writes its table here."""
    return create_empty_files(tmp_path_factory.mktemp("tables"), [*EXAMPLE_PATHS, "notes.pdf"])
