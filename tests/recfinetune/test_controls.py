"""The training sets of the control arms."""

from dataclasses import replace

import pytest

from agespan import InputError
from agespan.recfinetune.controls import build_training_sets


@pytest.fixture
def swapped_rows(training_rows):
    """`training_rows` with the aged and the unaged images exchanged, so that the aged ones are fewer."""

    def swap_group(row):
        return replace(row, group="reconstruction" if row.is_aged else "old")

    return [swap_group(row) if row.group else row for row in training_rows]


def count_generated_images(rows):
    """Return the number of aged and of unaged images in `rows`."""
    aged_count = sum(row.is_aged for row in rows)
    generated_count = sum(row.kind != "real" for row in rows)
    return aged_count, generated_count - aged_count


def count_generated_images_by_arm(rows):
    training_sets = build_training_sets(rows, include_controls=True, seed=0)
    return {arm: count_generated_images(arm_rows) for arm, arm_rows in training_sets.items()}


def test_every_arm_has_all_real_photos(training_rows, swapped_rows):
    for rows in (training_rows, swapped_rows):
        real_rows = {row for row in rows if row.kind == "real"}
        training_sets = build_training_sets(rows, include_controls=True, seed=0)
        assert all(real_rows <= set(arm_rows) for arm_rows in training_sets.values())


def test_fewer_aged_arm_has_as_many_images_as_the_unaged_arm(training_rows):
    aged_count = sum(row.is_aged for row in training_rows)
    unaged_count = sum(row.group == "reconstruction" for row in training_rows)
    assert count_generated_images_by_arm(training_rows) == {
        "after": (aged_count, 0),
        "real_only": (0, 0),
        "unaged": (0, unaged_count),
        "fewer_aged": (unaged_count, 0),
    }


def test_surplus_unaged_images_are_subsampled_without_a_fewer_aged_arm(training_rows, swapped_rows):
    aged_count = sum(row.group == "reconstruction" for row in training_rows)
    expected = {"after": (aged_count, 0), "real_only": (0, 0), "unaged": (0, aged_count)}
    assert count_generated_images_by_arm(swapped_rows) == expected


def test_controls_require_aged_images(training_rows):
    real_rows = [row for row in training_rows if row.kind == "real"]
    with pytest.raises(InputError, match="no aged images"):
        build_training_sets(real_rows, include_controls=True, seed=0)
