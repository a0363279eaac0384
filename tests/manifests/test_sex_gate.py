"""The reference sex of an identity, and the decisions of the gate `sex` on manifest rows."""

import pytest

from agespan.manifests.age_groups import AgeTarget
from agespan.manifests.schema import ManifestRow
from agespan.manifests.sex_gate import SexGate, select_sex_gate
from agespan.manifests.sex_labels import find_reference_sex

GATE = SexGate("female")


def create_photo(sex, confidence=1.0, role="source", **fields):
    fields = {"measured_age": 30, "measured_sex": sex, "sex_confidence": confidence} | fields
    return ManifestRow("key", 0, "train", "real", role, **fields)


def create_image(sex, role="sample", **fields):
    fields = {"group": "old", "target_age": 73, "measured_age": 60, "measured_sex": sex, "sha256": "hash"} | fields
    return ManifestRow("key", 0, "train", "synthetic", role, **fields)


@pytest.mark.parametrize(
    ("photos", "expected_sex"),
    [
        pytest.param([create_photo("male", 0.9)], "male", id="at the limit"),
        pytest.param([create_photo("female", 0.89)], None, id="low confidence"),
        pytest.param([create_photo("female"), create_photo("male")], None, id="disagreement"),
        pytest.param([create_photo("female"), create_photo("male", role="gallery")], "female", id="gallery"),
        pytest.param([create_photo("male", labelled_age=14)], None, id="labelled child"),
        pytest.param([create_photo("male", measured_age=14.9)], None, id="measured child"),
        pytest.param([create_photo("male", labelled_age=0), create_photo("female")], "female", id="child and adult"),
        pytest.param([create_photo(None, None)], None, id="no label"),
    ],
)
def test_reference_needs_confident_adult_source_photos(photos, expected_sex):
    assert find_reference_sex(photos, min_confidence=0.9) == expected_sex


def test_changed_sample_is_rejected():
    row = GATE.apply_to_row(create_image("male"))
    assert (row.reason, row.failed_gate, row.sha256) == ("sex changed", "sex changed", None)


def test_changed_probe_is_only_flagged():
    row = GATE.apply_to_row(create_image("male", "probe"))
    assert (row.reason, row.failed_gate, row.sha256) == (None, "sex changed", "hash")


@pytest.mark.parametrize(
    "row",
    [
        pytest.param(create_image("female"), id="same sex"),
        pytest.param(create_image("male", group="child", target_age=9), id="child target"),
        pytest.param(create_image("male", measured_age=12), id="measured child"),
        pytest.param(create_image("male", "probe", failed_gate="not frontal"), id="failed another gate"),
        pytest.param(create_image(None, reason="no face"), id="no face"),
        pytest.param(create_photo("male"), id="real photo"),
    ],
)
def test_row_is_unchanged(row):
    assert GATE.apply_to_row(row) == row


def test_half_of_the_images_is_no_majority():
    reconstruction = create_image("female", group="reconstruction", target_age=None)
    assert not GATE.is_violated_by_majority([create_image("male"), reconstruction])


def test_majority_counts_only_checked_images():
    unchecked_rows = [create_image("female", reason="not frontal"), create_image("female", target_age=9)]
    assert GATE.is_violated_by_majority([create_image("male"), *unchecked_rows])


@pytest.mark.parametrize("role", ["sample", "probe"])
def test_standing_down_is_derived_from_rows(role):
    row = create_image("male", role)
    assert GATE.has_stood_down([row])
    assert not GATE.has_stood_down([GATE.apply_to_row(row)])


@pytest.mark.parametrize(("stored_sex", "expected_gate"), [("female", GATE), ("male", None)])
def test_gate_that_stood_down_for_stored_rows_stays_down(stored_sex, expected_gate):
    existing_rows = [create_photo("female"), create_image(stored_sex)]
    new_rows = [create_image("female")] * 3
    assert select_sex_gate(existing_rows, new_rows, {AgeTarget("old"): 4}, min_confidence=0.9) == expected_gate
