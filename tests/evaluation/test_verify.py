"""Verification scenarios and their breakdowns, on the held-out identities of a built dataset."""

from dataclasses import replace

import numpy as np
import pytest

from agespan.biometrics.embed import Matcher
from agespan.biometrics.runtime import InferenceRuntime
from agespan.evaluation import verify
from agespan.evaluation.verify import evaluate_verification
from agespan.manifests.dataset import Dataset
from agespan.manifests.face_set import FaceSet
from agespan.manifests.images import decode_jpeg
from agespan.manifests.shards import iter_stored_images
from tests.support.common import DEMO_MODELS


@pytest.fixture(scope="module")
def held_out_faces(finished_run):
    """Four identities, each with 3 gallery photos, and 2 probes in each of 6 age groups."""
    run_directory, _ = finished_run
    return FaceSet.from_dataset(Dataset(run_directory / "dataset")).filter_rows(lambda row: row.split != "train")


@pytest.fixture(scope="module")
def matcher():
    return Matcher(DEMO_MODELS.matcher, InferenceRuntime())


def get_pair_counts(scenarios):
    """Return the genuine and impostor pair counts of the matcher `a`, by scenario."""
    return {
        name: (results["a"]["genuine_pairs"], results["a"]["impostor_pairs"]) for name, results in scenarios.items()
    }


def test_whole_identities_are_dropped_above_the_face_limit(held_out_faces, matcher, monkeypatch):
    monkeypatch.setattr(verify, "MAX_VERIFICATION_FACES", 50)
    result = evaluate_verification(held_out_faces, {"a": matcher}, seed=0)
    assert (result["people"], result["people_left_out"], result["probes"]) == (3, 1, 36)


def test_column_subset_with_all_samples_has_the_overall_fmr(held_out_faces, matcher):
    faces = replace(held_out_faces, extra_columns_by_key={row.key: {"site": "one"} for row in held_out_faces.rows})
    result = evaluate_verification(faces, {"a": matcher}, seed=0, breakdown=["site"])["scenarios"]["mod-mod"]["a"]
    assert result["parts"][-1]["points"][0]["own_fmr"] == result["points"][0]["achieved_fmr"] > 0


class TestTwoEqualMatchers:
    @pytest.fixture(scope="class")
    @classmethod
    def scenarios(cls, held_out_faces, matcher):
        return evaluate_verification(held_out_faces, {"a": matcher, "b": matcher}, seed=0)["scenarios"]

    def test_each_scenario_has_the_expected_pair_counts(self, scenarios):
        assert get_pair_counts(scenarios) == {
            "ori-ori": (4 * 3, 6 * 9),
            "mod-mod": (4 * 12 * 10 // 2, 6 * 12 * 10),
            "ori-mod": (4 * 3 * 12, 12 * 3 * 12),
        }

    def test_change_is_exactly_zero(self, scenarios):
        assert scenarios["ori-mod"]["b"]["points"][0]["change"]["a"] == {"fnmr": 0, "interval": [0, 0]}


class OriModReference:
    """Matrices with a row for each gallery photo and a column for each probe."""

    def __init__(self, faces, matcher):
        self._gallery = [row for row in faces.rows if row.role == "gallery"]
        self._probes = [row for row in faces.rows if row.is_aged]
        embeddings = {row: matcher([decode_jpeg(image)])[0] for row, image in iter_stored_images(faces.rows)}
        self.scores = self.map_pairs(lambda photo, probe: embeddings[photo] @ embeddings[probe])
        self.is_genuine = self.map_pairs(lambda photo, probe: photo.identity == probe.identity)
        impostor_scores = np.sort(self.scores[~self.is_genuine])
        self._is_rejected = self.scores <= impostor_scores[-5]  # An FMR of 1% allows 4 of the 432 impostor pairs.

    def map_pairs(self, function):
        return np.array([[function(photo, probe) for probe in self._probes] for photo in self._gallery])

    def compute_fnmr(self, is_selected=lambda photo, probe: True):
        return self._is_rejected[self.is_genuine & self.map_pairs(is_selected)].mean()


class TestOriModBreakdown:
    @pytest.fixture(scope="class")
    @classmethod
    def sex_by_identity(cls, held_out_faces):
        return dict(zip(held_out_faces.identities, "ffmm", strict=True))

    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, held_out_faces, matcher, sex_by_identity):
        cells = {
            row.key: {"sex": sex_by_identity[row.identity], "name": f"Secret {row.identity}"}
            for row in held_out_faces.rows
            if not row.group
        }
        faces = replace(held_out_faces, extra_columns_by_key=cells)
        verification = evaluate_verification(faces, {"a": matcher}, seed=0, breakdown=["sex", "name"])
        return verification["scenarios"]["ori-mod"]["a"]

    @pytest.fixture(scope="class")
    @classmethod
    def subset_points(cls, result):
        """The point at an FMR of 1%, by breakdown and value."""
        return {(subset["by"], subset["value"]): subset["points"][0] for subset in result["parts"]}

    @pytest.fixture(scope="class")
    @classmethod
    def reference(cls, held_out_faces, matcher):
        return OriModReference(held_out_faces, matcher)

    def test_column_with_one_value_per_identity_is_omitted(self, subset_points):
        assert {breakdown for breakdown, _ in subset_points} == {"age group", "age gap", "column sex"}

    def test_overall_fnmr_equals_the_reference(self, result, reference):
        assert result["points"][0]["fnmr"] == reference.compute_fnmr()

    def test_rank_one_rate_equals_the_reference(self, result, reference):
        best_photo_indices = reference.scores.argmax(0)
        probe_indices = range(len(best_photo_indices))
        assert result["rank1"] == reference.is_genuine[best_photo_indices, probe_indices].mean()

    def test_impostor_histogram_sums_to_one(self, result):
        assert sum(result["histogram"]["impostor"]) == pytest.approx(1, abs=1e-3)

    def test_age_group_fnmr_uses_the_overall_threshold(self, subset_points, reference):
        expected = reference.compute_fnmr(lambda photo, probe: probe.group == "old")
        assert subset_points["age group", "old"]["fnmr"] == expected

    def test_age_gap_fnmr_uses_the_overall_threshold(self, subset_points, reference):
        expected = reference.compute_fnmr(lambda photo, probe: 10 <= abs(photo.measured_age - probe.target_age) < 20)
        assert subset_points["age gap", "10–19"]["fnmr"] == expected

    def test_column_fnmr_uses_the_overall_threshold(self, subset_points, reference, sex_by_identity):
        expected = reference.compute_fnmr(lambda photo, probe: sex_by_identity[photo.identity] == "f")
        assert subset_points["column sex", "f"]["fnmr"] == expected

    def test_subset_with_too_few_impostor_pairs_has_no_fmr(self, subset_points):
        assert subset_points["column sex", "f"]["own_fmr"] is None  # Its 72 pairs cannot measure an FMR of 1%.


class TestFailedAndLowQualityProbes:
    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, held_out_faces, matcher):
        """The result when every probe of the group `child` has failed, and those of `old` have a low quality."""
        changes_by_group = {"child": {"reason": "unsafe", "shard": None}, "old": {"quality": 0.1}}
        rows = [replace(row, **changes_by_group.get(row.group, {"quality": 0.9})) for row in held_out_faces.rows]
        return evaluate_verification(replace(held_out_faces, rows=rows), {"a": matcher}, seed=0, min_quality=0.3)

    def test_failed_probes_count_as_false_non_matches(self, result):
        assert result["failure_to_acquire"]["probes"] == pytest.approx(1 / 6)
        assert result["scenarios"]["ori-mod"]["a"]["points"][0]["fnmr"] >= 1 / 6

    def test_failed_probes_form_only_genuine_pairs(self, result):
        assert get_pair_counts(result["scenarios"])["ori-mod"] == (4 * 3 * 12, 12 * 3 * 10)

    def test_quality_scenarios_exclude_failed_and_low_quality_probes(self, result):
        assert get_pair_counts(result["scenarios_of_good_quality"])["ori-mod"] == (4 * 3 * 8, 12 * 3 * 8)
