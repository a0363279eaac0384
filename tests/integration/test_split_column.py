"""A table's `split` column determines the splits in every command."""

import pytest

import agespan

SPLITS = ["train"] * 2 + ["validation"] * 2 + ["test"] * 4


@pytest.fixture
def table_path(photos, tmp_path):
    """A table with two photos of each identity, and so one genuine pair."""
    lines = ["path,identity,split\n"]
    for index, directory in enumerate(sorted(photos.iterdir())):
        for photo_path in sorted(directory.iterdir())[:2]:
            lines.append(f"{photo_path},identity {index},{SPLITS[index]}\n")
    path = tmp_path / "photos.csv"
    path.write_text("".join(lines))
    return path


def test_build_uses_the_splits_of_the_table(table_path, tmp_path):
    estimate = agespan.build(table_path, tmp_path / "dataset", recipe="demo", dry_run=True)
    assert estimate["people"] == {"train": 2, "validation": 2, "test": 4}


@pytest.mark.parametrize("split", ["validation", "test"])
def test_evaluate_selects_one_split_of_the_table(table_path, split):
    result = agespan.evaluate(table_path, split=split, recipe="demo")
    assert result["scenarios"]["ori-ori"]["genuine_pairs"] == SPLITS.count(split)


def test_finetune_uses_the_splits_of_the_table(table_path, tmp_path):
    result = agespan.finetune(table_path, tmp_path / "run", recipe="demo", overrides={"finetune.steps": 1})
    assert result["training"]["after"]["people"] == 2
    assert result["test"]["scenarios"]["ori-ori"]["after"]["genuine_pairs"] == 4
