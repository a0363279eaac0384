"""The `split` column of a photo table assigns each identity to one split."""

import pytest

from agespan import InputError
from tests.support.photo_tables import EXAMPLE_PATHS, read_text_table

ROW_IDENTITIES = ["Ada", "Ada", "Bo", "Cy"]
EXPECTED_SPLITS = {"Ada": "train", "Bo": "validation", "Cy": "test"}


def read_split_table(directory, split_cells, **settings):
    """Return the collection of a table whose rows have `ROW_IDENTITIES` and `split_cells`."""
    rows = zip(EXAMPLE_PATHS, ROW_IDENTITIES, split_cells, strict=True)
    content = "path,identity,Split\n" + "\n".join(",".join(row) for row in rows)
    return read_text_table(directory, content, **settings)


@pytest.mark.parametrize(
    "cells",
    [("train", "train", "validation", "test"), ("", "Training set", " VAL", "Testing"), ("TRAIN", "NA", "dev", "test")],
)
def test_split_column_gives_one_split_per_identity(example_directory, cells):
    assert read_split_table(example_directory, cells).splits_by_name == EXPECTED_SPLITS


def test_identity_with_empty_split_cells_is_omitted_with_a_warning(example_directory, caplog):
    collection = read_split_table(example_directory, ("", "", "test", "test"))
    assert collection.splits_by_name == {"Bo": "test", "Cy": "test"}
    assert "empty for 1 of 3 identities, such as 'Ada'" in caplog.text


@pytest.mark.parametrize("subset_settings", [{"min_photos": 2}, {"people": 2}])
def test_subset_keeps_only_the_splits_of_its_identities(example_directory, subset_settings):
    collection = read_split_table(example_directory, ("train", "train", "val", "test"), **subset_settings)
    assert collection.splits_by_name == {name: EXPECTED_SPLITS[name] for name in collection.paths_by_name}
    assert collection.splits_by_name != EXPECTED_SPLITS


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (("train", "test", "", ""), "row 3: 'Ada' is in the split 'test', but in 'train' in row 2"),
        (("train", "train", "2", "test"), "row 4: the split '2' is not"),
        (("train", "train", "test", "eval"), "row 5: the split 'eval' is not"),
    ],
)
def test_invalid_split_is_rejected_with_its_row(example_directory, cells, message):
    with pytest.raises(InputError, match=message):
        read_split_table(example_directory, cells)
