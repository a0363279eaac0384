"""A cell that would merge different identities is rejected, and an unusual name is not."""

import re

import pytest

from agespan import InputError
from tests.support.photo_tables import EXAMPLE_CSV, read_text_table

ERROR_VALUES = ["#N/A", "#REF!", "#DIV/0!", "#NAME?", "#NV", "#¡REF!", "#Н/Д", "Err:502"]
PLACEHOLDERS = ["-", "####", "N/A", "Unknown", "(blank)", "nan", "NULL", "None", "-1"]
NAMES_WITH_LOST_CHARACTERS = ["?", "?? ???", "Li ??", "A?a", "J? Li", "?nal", "Zo\ufffd"]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        *((name, "error value") for name in ERROR_VALUES),
        *((name, "placeholder") for name in PLACEHOLDERS),
        *((name, "lost its characters") for name in NAMES_WITH_LOST_CHARACTERS),
    ],
)
def test_placeholder_identity_is_rejected_with_row_and_cause(example_directory, name, cause):
    with pytest.raises(InputError, match=f"row 4: the identity {re.escape(repr(name))} .*{cause}"):
        read_text_table(example_directory, EXAMPLE_CSV.replace(",Zoë", f",{name}"))


@pytest.mark.parametrize("name", ["NA", "Nan", "Null", "#12", "#A7", "0", "李", "Unknown Hinson", "O'Neil-Smith"])
def test_unusual_identity_is_accepted(example_directory, name):
    collection = read_text_table(example_directory, f"path,identity\nn.jpg,{name}\n")
    assert list(collection.paths_by_name) == [name]
