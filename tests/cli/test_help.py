"""The text of `--help`."""

from agespan.config.variants import EXAMPLE_VARIANT_FILES
from tests.support.common import run_cli


def test_compare_help_names_every_example_variant_file():
    help_text = run_cli("compare", "--help").stdout
    assert [name for name in EXAMPLE_VARIANT_FILES if name not in help_text] == []
