"""Jobs that extend an earlier job, on a real worker."""

from dataclasses import replace
from unittest.mock import patch

import pytest

from agespan.manifests.build_state.adapters import AdapterFile
from agespan.manifests.build_state.store import BuildStateStore
from agespan.synth.jobs import IdentityJob
from tests.support.in_process_worker import IDENTITY, detect_faces, list_photo_paths, run_job, start_demo_worker
from tests.support.sex_models import save_sex_model

BASE_OVERRIDES = {
    "personalize.steps": 1,
    "personalize.batch": 1,
    "sample.groups": ["old"],
    "sample.steps": 4,
    "sample.keep": 1,
}
SAVED_ADAPTERS = {"personalize.lora_rank": 2, "personalize.save_adapters": True}


def start_job(directory, photo_paths, split, changes, *build_fingerprints):
    """Return a worker with `changes`, and the job of the last of `build_fingerprints`, which extends the others."""
    worker = start_demo_worker(directory, BASE_OVERRIDES | changes)
    photos = detect_faces(worker, photo_paths[:2]).face_detections
    return worker, IdentityJob(IDENTITY, split, photos, [], build_fingerprints[-1], build_fingerprints[:-1])


def read_results(worker):
    store = BuildStateStore(worker.config.dataset)
    return set(store.read_job_record(IDENTITY).rows), store.read_staged_images(IDENTITY)


@pytest.mark.parametrize(
    ("split", "changes"),
    [
        ("train", {"gates": ["age"], "limits.age": 0}),
        ("test", {}),
        ("train", {"engine": "diffusion", "edit.steps": 2, "gates": []}),
    ],
)
def test_higher_quota_gives_the_rows_and_images_of_a_new_job(tmp_path, photo_paths, split, changes):
    changes = changes | SAVED_ADAPTERS
    higher_quota = changes | {"sample.keep": 2}
    run_job(*start_job(tmp_path, photo_paths, split, changes, "first"))
    worker, job = start_job(tmp_path, photo_paths, split, higher_quota, "first", "second")
    run_job(worker, job)
    results = read_results(worker)
    run_job(worker, replace(job, build_fingerprint="new", earlier_build_fingerprints=()))
    assert results == read_results(worker)


@pytest.mark.parametrize(
    ("initial_ages", "added_ages", "expected_rejections"),
    [
        pytest.param([25, 75], [80], 4, id="replacements do not make a majority"),
        pytest.param([75, 80], [78], 0, id="stood down"),
    ],
)
def test_sex_gate_decides_as_in_a_new_job(tmp_path, photos, initial_ages, added_ages, expected_rejections):
    """The classifier labels only old faces as male, and the identity is young."""
    paths = list_photo_paths(photos, 1)
    sex_model = save_sex_model(tmp_path / "sex.onnx", min_male_age=55)
    changes = SAVED_ADAPTERS | {"models.sex": sex_model, "gates": ["sex"], "sample.ages": initial_ages}
    run_job(*start_job(tmp_path, paths, "train", changes, "first"))
    changes |= {"sample.ages": initial_ages + added_ages}
    worker, job = start_job(tmp_path, paths, "train", changes, "first", "second")
    run_job(worker, job)
    rows, images = read_results(worker)
    assert sum(row.reason == "sex changed" for row in rows) == expected_rejections
    run_job(worker, replace(job, build_fingerprint="new", earlier_build_fingerprints=()))
    assert (rows, images) == read_results(worker)


def test_identity_whose_quotas_are_unchanged_is_not_trained(tmp_path, photo_paths):
    run_job(*start_job(tmp_path, photo_paths, "test", {}, "first"))
    worker, job = start_job(tmp_path, photo_paths, "test", {"sample.unaged": 3}, "first", "second")
    result = run_job(worker, job)
    assert result.summary.fingerprint == job.fingerprint
    assert "training" not in result.stage_seconds


def test_failed_training_keeps_the_earlier_results(tmp_path, photo_paths):
    run_job(*start_job(tmp_path, photo_paths, "test", {}, "first"))
    worker, job = start_job(tmp_path, photo_paths, "test", {"sample.keep": 2}, "first", "second")
    expected = read_results(worker)
    with patch.object(worker.backend, "prepare_identities", return_value=["non-finite loss"]):
        assert run_job(worker, job).summary.failure == "non-finite loss"
    assert read_results(worker) == expected


def test_no_adapter_remains_after_training_on_other_photos_without_saving(tmp_path, photo_paths):
    run_job(*start_job(tmp_path, photo_paths, "test", SAVED_ADAPTERS, "first"))
    worker, job = start_job(tmp_path, photo_paths[1:], "test", {"personalize.lora_rank": 2}, "first")
    adapter_path = AdapterFile(worker.config.dataset, IDENTITY).path
    assert adapter_path.exists()
    assert "training" in run_job(worker, job).stage_seconds
    assert not adapter_path.exists()
