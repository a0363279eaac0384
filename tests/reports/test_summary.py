"""The age errors, yields and warnings that summarize a dataset's manifest rows."""

from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agespan.evaluation.labelled_age import LabelledAge
from agespan.manifests.age_groups import TARGET_AGE_BY_GROUP, AgeTarget, get_age_group
from agespan.manifests.schema import ManifestRow
from agespan.reports.ages import compute_age_span
from agespan.reports.summary import summarize_dataset, summarize_targets
from agespan.reports.yields import collect_column_values, compute_yield_breakdown, iter_subgroup_yield_warnings


class GeneratedImage(NamedTuple):
    identity: int
    group: str
    measured_age: int
    is_kept: bool


GENERATED_IMAGES = st.builds(
    GeneratedImage, st.integers(0, 4), st.sampled_from(list(TARGET_AGE_BY_GROUP)), st.integers(1, 90), st.booleans()
)


def create_group_row(identity, group, measured_age, **fields):
    """Return the row of an image that was generated for an age `group`."""
    target_age = TARGET_AGE_BY_GROUP[group]
    return ManifestRow(
        "key", identity, "train", "synthetic", "sample", group, target_age, measured_age=measured_age, **fields
    )


def create_exact_age_row(target_age, measured_age):
    group = get_age_group(target_age)
    return ManifestRow(
        "key", 0, "train", "synthetic", "sample", group, target_age, exact_age=True, measured_age=measured_age
    )


def create_photo_row(identity, measured_age, labelled_age=None):
    return ManifestRow("key", identity, "train", "real", "source", labelled_age=labelled_age, measured_age=measured_age)


class TestCorrectedAgeError:
    @pytest.fixture
    def rows(self):
        kept_rows = [create_group_row(0, "old", 58), create_group_row(0, "old", 66)]
        return [create_photo_row(0, 30), *kept_rows, create_group_row(0, "old", 20, reason="wrong age")]

    def test_group_is_compared_with_the_estimates_of_its_real_faces(self, rows):
        real_faces = [LabelledAge("old", None, measured_age) for measured_age in (56, 58, 60, 62, 64)]
        [target] = summarize_dataset(rows, real_faces)["groups"]
        assert target["age_error"] == 11
        assert target["corrected_age_error"] == 4

    def test_too_few_real_faces_give_no_correction(self, rows):
        [target] = summarize_dataset(rows, [LabelledAge("old", None, 60)])["groups"]
        assert target["corrected_age_error"] is None

    def test_exact_age_is_corrected_by_the_bias_on_labelled_photos(self):
        rows = [create_photo_row(0, labelled_age - 8, labelled_age) for labelled_age in range(66, 71)]
        rows += [create_exact_age_row(80, measured_age=71), create_exact_age_row(73, measured_age=65)]
        targets = summarize_dataset(rows)["groups"]
        assert [(target["target_age"], target["corrected_age_error"]) for target in targets] == [(73, 0), (80, 1)]


def test_warnings_name_a_collapsed_group_and_ages_out_of_order():
    rows = [
        create_photo_row(0, 30),
        create_group_row(0, "teenager", 31),
        create_group_row(0, "middleaged", 30),
        create_group_row(0, "old", 70),
    ]
    rows += [create_group_row(0, "old", 40, failed_gate="wrong age", reason="wrong age")] * 4
    assert summarize_dataset(rows)["warnings"] == [
        "The group 'old' collapsed: 1 of 5 images passed. Most failed as: wrong age.",
        "Ages do not rise in order: the median is 30 in 'middleaged' and 31 in 'teenager'.",
    ]


def test_rising_ages_give_no_warning():
    rows = [create_photo_row(0, 30), create_group_row(0, "teenager", 20), create_group_row(0, "old", 21)]
    assert summarize_dataset(rows)["warnings"] == []


class TestSubgroups:
    @pytest.fixture
    def rows(self):
        """Identities 0 to 2 are labelled as aged 20 and fail the age gate. The others are unlabelled and pass."""
        rows = []
        for identity in range(3):
            rows.append(create_photo_row(identity, 45, labelled_age=20))
            rows.append(create_group_row(identity, "old", 70, failed_gate="wrong age"))
        for identity in range(3, 6):
            rows.append(create_photo_row(identity, 45))
            rows.append(create_group_row(identity, "old", 70))
        return rows

    @pytest.fixture
    def subgroups_by_column(self, rows):
        cells_by_identity = {
            identity: [{"sex": sex, "shot": "0"}, {"sex": sex, "shot": "1"}] for identity, sex in enumerate("fffmmm")
        }
        values_by_column = collect_column_values(cells_by_identity)
        return {column: compute_yield_breakdown(rows, values) for column, values in values_by_column.items()}

    def test_group_that_collapsed_for_one_subgroup_gives_a_warning(self, rows, subgroups_by_column):
        warnings = list(iter_subgroup_yield_warnings(rows, subgroups_by_column))
        assert warnings == ["The group 'old' collapsed for the 3 identities whose sex is f."]

    def test_column_that_varies_within_an_identity_is_mixed(self, subgroups_by_column):
        assert [subgroup["value"] for subgroup in subgroups_by_column["shot"]] == ["(mixed)"]

    def test_source_age_prefers_labels_to_estimates(self, rows):
        subgroups = summarize_dataset(rows)["by_source_age"]
        passed_counts = [(subgroup["value"], subgroup["passed"]) for subgroup in subgroups]
        assert passed_counts == [("teenager", 0), ("middleaged", 3)]


@given(st.lists(GENERATED_IMAGES))
def test_every_breakdown_accounts_for_every_image(images):
    identities = range(5)
    rows = [create_photo_row(identity, 10 + 15 * identity) for identity in identities]
    for image in images:
        reason = None if image.is_kept else "unsafe"
        rows.append(create_group_row(image.identity, image.group, image.measured_age, reason=reason))
    total_error = sum(abs(image.measured_age - TARGET_AGE_BY_GROUP[image.group]) for image in images if image.is_kept)

    summary = summarize_dataset(rows)
    by_identity = compute_yield_breakdown(rows, {identity: str(identity) for identity in identities})
    by_column = compute_yield_breakdown(rows, {identity: str(identity % 2) for identity in identities})
    for breakdown in (summary["groups"], summary["by_source_age"], by_identity, by_column):
        assert sum(entry["drawn"] for entry in breakdown) == len(images)
        assert sum(entry["passed"] * (entry["age_error"] or 0) for entry in breakdown) == pytest.approx(total_error)


def test_age_span_is_between_the_outer_targets_of_identities_that_have_both():
    oldest_rows = [
        create_group_row(0, "old", 60),
        create_group_row(1, "old", 70),
        create_group_row(2, "old", None, reason="no face"),
    ]
    rows_by_identity = [
        [row, create_group_row(row.identity, "elderly", 50), create_group_row(row.identity, "child", 10)]
        for row in oldest_rows
    ]
    span = compute_age_span(rows_by_identity, [AgeTarget("child"), AgeTarget("elderly"), AgeTarget("old")])
    half_width = 12.706 * 5  # Student's t at one degree of freedom, times the standard error.
    assert span["people"] == 2
    assert span["mean"] == 55
    assert span["interval"] == pytest.approx((55 - half_width, 55 + half_width), abs=0.01)


def test_exact_age_at_a_group_midpoint_is_a_separate_target():
    rows = [create_group_row(0, "old", 70), create_exact_age_row(73, 70)]
    assert [target["label"] for target in summarize_targets(rows)] == ["old", "age 73"]


def test_age_order_is_not_checked_between_a_group_and_an_exact_age():
    rows = [create_group_row(0, "old", 70), create_exact_age_row(74, 69)]
    assert summarize_dataset(rows)["warnings"] == []
