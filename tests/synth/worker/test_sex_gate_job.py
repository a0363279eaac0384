"""Test sex labels and the gate `sex` in identity jobs. The classifier labels only old faces as male."""

from collections import Counter

import pytest

from agespan.manifests.build_state.store import BuildStateStore
from tests.support.in_process_worker import (
    IDENTITY,
    build_identity,
    list_photo_paths,
    list_staged_files,
    start_demo_worker,
)
from tests.support.sex_models import save_sex_model


@pytest.fixture(scope="module")
def start_labelling_worker(tmp_path_factory):
    model_path = save_sex_model(tmp_path_factory.mktemp("model") / "sex.onnx", min_male_age=55)

    def start_worker(overrides):
        base_overrides = {"models.sex": model_path, "gates": ["sex"], "personalize.steps": 0, "sample.steps": 4}
        return start_demo_worker(tmp_path_factory.mktemp("worker"), base_overrides | overrides)

    return start_worker


@pytest.fixture(scope="module")
def source_paths(photos):
    return list_photo_paths(photos, 1)[:2]


class TestMinorityChanged:
    @pytest.fixture(scope="class")
    @staticmethod
    def worker(start_labelling_worker):
        return start_labelling_worker({"sample.groups": ["teenager", "old"]})

    def test_changed_samples_are_rejected_and_retried(self, worker, source_paths):
        rows = build_identity(worker, source_paths)
        expected_counts = {("teenager", None): 2, ("old", "sex changed"): 4, ("reconstruction", None): 2}
        assert Counter((row.group, row.reason) for row in rows) == expected_counts
        assert not any("_old_" in name for name in list_staged_files(worker))

    def test_changed_probes_are_flagged_and_stored(self, worker, source_paths):
        rows = build_identity(worker, source_paths, "test")
        assert [row.failed_gate for row in rows] == [None, None, "sex changed", "sex changed", None, None]
        assert {f"{row.key}.jpg" for row in rows} <= set(list_staged_files(worker))


def test_standing_down_gives_the_rows_of_a_build_without_the_gate(start_labelling_worker, source_paths):
    overrides = {"sample.ages": [75, 80]}
    expected_rows = build_identity(start_labelling_worker(overrides | {"gates": []}), source_paths)
    assert Counter(row.measured_sex for row in expected_rows) == {"male": 4, "female": 2}
    assert build_identity(start_labelling_worker(overrides), source_paths) == expected_rows


def test_photos_and_edits_are_labelled_without_gates(start_labelling_worker, source_paths):
    worker = start_labelling_worker({"engine": "diffusion", "edit.steps": 2, "gates": [], "sample.groups": ["old"]})
    build_identity(worker, source_paths, "test", gallery_count=1)
    rows = BuildStateStore(worker.config.dataset).read_job_record(IDENTITY).rows
    assert {row.role for row in rows} == {"source", "gallery", "probe"}
    assert [row.measured_sex for row in rows] == ["male" if row.measured_age > 55 else "female" for row in rows]
