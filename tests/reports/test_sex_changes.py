"""The report on changes of model-labelled sex."""

import pytest

from agespan.manifests.age_groups import TARGET_AGE_BY_GROUP
from agespan.manifests.schema import ManifestRow
from agespan.reports.sex_changes import create_sex_tables, summarize_sex_changes

GATED_RECIPE = {"models": {"sex": {"source": "local"}}, "gates": ["sex"], "limits": {"sex": 0.9}}


def create_photo(identity, sex, confidence=1.0):
    return ManifestRow("key", identity, "train", "real", "source", measured_sex=sex, sex_confidence=confidence)


def create_image(identity, group, sex, **fields):
    target_age = TARGET_AGE_BY_GROUP[group]
    return ManifestRow("key", identity, "train", "synthetic", "sample", group, target_age, measured_sex=sex, **fields)


ROWS = [
    create_photo(0, "female"),
    create_image(0, "old", "male", reason="sex changed", failed_gate="sex changed"),
    create_image(0, "old", "female"),
    create_image(0, "old", None, reason="no face"),
    create_photo(1, "male"),
    create_image(1, "old", "male"),
    create_image(1, "teenager", "female", failed_gate="sex changed"),
    create_photo(2, "male"),  # The gate stood down.
    create_image(2, "old", "female"),
    create_photo(3, "male", confidence=0.6),
    create_image(3, "old", "female"),
]


@pytest.fixture
def summary():
    return summarize_sex_changes(ROWS, GATED_RECIPE)


def test_identities_are_counted_by_reference_sex(summary):
    assert summary["people"] == {"female": 1, "male": 2, "undetermined": 1}


def test_table_has_changes_and_gate_failures_by_sex_and_age_group(summary):
    [table] = create_sex_tables(summary)
    assert table.rows == [
        ["teenager", "100.0% (1/1)", "– (0/0)", "100.0% (1/1)", "0, 0", "0, 1"],
        ["old", "50.0% (2/4)", "50.0% (1/2)", "50.0% (1/2)", "1, 0", "0, 0"],
    ]


@pytest.mark.parametrize(("gates", "expected_count"), [(["sex"], 1), ([], 0)])
def test_only_an_enabled_gate_stands_down(gates, expected_count):
    assert summarize_sex_changes(ROWS, GATED_RECIPE | {"gates": gates})["stood_down"] == expected_count


def test_recipe_without_sex_model_has_no_summary():
    assert summarize_sex_changes(ROWS, {"models": {}, "gates": []}) is None


def test_exact_age_at_a_group_midpoint_is_a_separate_target():
    rows = [create_photo(0, "male"), create_image(0, "old", "male"), create_image(0, "old", "female", exact_age=True)]
    targets = summarize_sex_changes(rows, GATED_RECIPE)["groups"]
    assert [(target["label"], target["changed"]) for target in targets] == [("old", 0), ("age 73", 1)]
