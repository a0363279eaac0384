"""Test identity jobs on a real worker: quotas, gates, corrections, reuse and batches of identities."""

import itertools
import math
from collections import Counter
from unittest.mock import patch

import numpy as np
import pytest

from agespan import WorkError
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.images import decode_jpeg
from agespan.synth.backends.dreambooth.trainer import DreamBoothTrainer
from agespan.synth.jobs import IdentityJob, Workload
from agespan.synth.worker import gates
from agespan.synth.worker.identity_job import build_identities
from tests.support.in_process_worker import (
    IDENTITY,
    build_identity,
    detect_faces,
    list_photo_paths,
    list_staged_files,
    run_job,
    start_demo_worker,
)


def fail_first_three_images():
    """Return a context in which the gate `one_face` rejects the first three images, and no others."""
    call_counter = itertools.count()
    return patch.dict(gates.GATES, one_face=gates.Gate("several faces", lambda *_: next(call_counter) < 3))


def create_job(worker, paths):
    return IdentityJob(IDENTITY, "train", detect_faces(worker, paths).face_detections, [], "build")


class TestGateFailures:
    @pytest.fixture(scope="class")
    @staticmethod
    def worker(tmp_path_factory):
        return start_demo_worker(tmp_path_factory.mktemp("gates"))

    @pytest.fixture(scope="class")
    @staticmethod
    def training_rows(worker, photos):
        with fail_first_three_images():
            return build_identity(worker, list_photo_paths(photos, 1))

    @pytest.fixture(scope="class")
    @staticmethod
    def probe_rows(worker, photos, training_rows):
        """Built after `training_rows`, so that the staged files are those of the probes."""
        with fail_first_three_images():
            return build_identity(worker, list_photo_paths(photos, 1), "test")

    def test_rejected_training_images_are_replaced(self, training_rows):
        assert Counter(row.group for row in training_rows) == {"child": 4, "old": 3, "reconstruction": 2}
        accepted_groups = [row.group for row in training_rows if not row.reason]
        assert Counter(accepted_groups) == {"child": 2, "old": 2, "reconstruction": 2}

    def test_failing_probes_are_flagged_and_stored(self, worker, probe_rows):
        assert [row.failed_gate for row in probe_rows] == ["several faces"] * 3 + [None] * 3
        assert [row.reason for row in probe_rows] == [None] * 6
        assert {f"{row.key}.jpg" for row in probe_rows} <= set(list_staged_files(worker))

    def test_seeds_do_not_depend_on_split(self, training_rows, probe_rows):
        assert [row.seed for row in probe_rows] == [row.seed for row in training_rows[:6]]


def test_gallery_photos_do_not_affect_generated_images(tmp_path, photo_paths):
    worker = start_demo_worker(tmp_path)
    expected_rows = build_identity(worker, photo_paths, "test", gallery_count=3)
    assert build_identity(worker, photo_paths[2:], "test", gallery_count=1) == expected_rows


def test_unsafe_images_are_counted_and_not_stored(tmp_path, photo_paths):
    worker = start_demo_worker(tmp_path, {"gates": []}, flags_all_as_unsafe=True)
    assert [row.reason for row in build_identity(worker, photo_paths, "test")] == ["unsafe"] * 6
    assert all("_real_" in name for name in list_staged_files(worker))


def test_probe_that_copies_photo_is_not_stored_after_failing_earlier_gate(tmp_path, photo_paths):
    overrides = {"gates": ["similarity", "no_copy"], "limits.no_copy": -1, "limits.similarity": 1}
    worker = start_demo_worker(tmp_path, overrides)
    assert [row.reason for row in build_identity(worker, photo_paths, "test")] == ["copy of a photo"] * 6
    assert all("_real_" in name for name in list_staged_files(worker))


def test_photo_that_changed_after_detection_raises(tmp_path, photo_paths):
    worker = start_demo_worker(tmp_path)
    first, second = detect_faces(worker, photo_paths[:2]).face_detections
    with pytest.raises(WorkError, match="changed during the build"):
        run_job(worker, IdentityJob(IDENTITY, "train", [first._replace(path=second.path)], [], "build"))


@pytest.mark.parametrize(
    ("range_override", "gated_age", "exempt_age"), [({}, 60, 8), ({"models.age.range": [3, 50]}, 8, 60)]
)
def test_age_gate_uses_all_attempts_only_within_estimator_range(
    tmp_path, photo_paths, range_override, gated_age, exempt_age
):
    overrides = {"gates": ["age"], "limits.age": 0, "sample.ages": [8, 60], "sample.tries": 3}
    rows = build_identity(start_demo_worker(tmp_path, overrides | range_override), photo_paths)
    expected_counts = {(gated_age, "wrong age"): 6, (exempt_age, None): 2, (None, None): 2}
    assert Counter((row.target_age, row.reason) for row in rows) == expected_counts


def test_unaged_edit_is_neither_stored_nor_retried(tmp_path, photo_paths):
    worker = start_demo_worker(
        tmp_path, {"engine": "diffusion", "edit.steps": 2, "gates": [], "sample.groups": ["old"]}
    )
    rows = build_identity(worker, photo_paths)
    expected_counts = {("edited", "old", None): 2, ("edited", "reconstruction", "copy of a photo"): 2}
    assert Counter((row.kind, row.group, row.reason) for row in rows) == expected_counts
    assert not any("reconstruction" in name for name in list_staged_files(worker))


def test_photo_limit_changes_images_but_not_seeds(tmp_path, photo_paths):
    unlimited_rows = build_identity(start_demo_worker(tmp_path, {"personalize.photos": None}), photo_paths)
    limited_rows = build_identity(start_demo_worker(tmp_path, {"personalize.photos": 2}), photo_paths)
    assert [row.seed for row in limited_rows] == [row.seed for row in unlimited_rows]
    assert limited_rows[0].sha256 != unlimited_rows[0].sha256


class TestAgeCorrections:
    @pytest.fixture(scope="class")
    @staticmethod
    def row_pairs(tmp_path_factory, photos):
        """Each probe's row without corrections, and with up to three."""

        def build_probes(correction_count):
            overrides = {"sample.steering": 0.1, "sample.guidance": 1, "sample.ages": [8, 50, 75], "sample.keep": 3}
            overrides["sample.corrections"] = correction_count
            worker = start_demo_worker(tmp_path_factory.mktemp("corrections"), overrides)
            return build_identity(worker, list_photo_paths(photos, 1), "test")

        return list(zip(build_probes(0), build_probes(3), strict=True))

    def test_corrections_keep_seed(self, row_pairs):
        assert all(initial.seed == corrected.seed for initial, corrected in row_pairs)

    def test_corrections_reduce_age_error(self, row_pairs):
        errors = [(initial.age_error, corrected.age_error) for initial, corrected in row_pairs[3:9]]
        initial_errors, corrected_errors = np.transpose(errors)
        assert (corrected_errors <= initial_errors).all()
        assert corrected_errors.sum() < 0.9 * initial_errors.sum()

    def test_unaged_images_and_ages_outside_estimator_range_are_not_corrected(self, row_pairs):
        exempt_pairs = [(initial, corrected) for initial, corrected in row_pairs if initial.target_age in (8, None)]
        assert len(exempt_pairs) == 6
        assert all(initial == corrected for initial, corrected in exempt_pairs)


@pytest.mark.parametrize(("corrupt_files", "training_count"), [({}, 0), ({"000007_old_000.jpg": b"corrupt"}, 1)])
def test_repeated_job_trains_only_if_staged_image_is_corrupt(tmp_path, photo_paths, corrupt_files, training_count):
    worker = start_demo_worker(tmp_path)
    job = create_job(worker, photo_paths)
    expected_digest = run_job(worker, job).summary.rows_digest
    store = BuildStateStore(worker.config.dataset)
    store.write_staged_images(IDENTITY, store.read_staged_images(IDENTITY) | corrupt_files)
    with patch.object(worker.backend, "prepare_identities", wraps=worker.backend.prepare_identities) as spy:
        assert run_job(worker, job).summary.rows_digest == expected_digest
    assert spy.call_count == training_count


def test_result_has_execution_path_of_each_stage(tmp_path, photo_paths):
    worker = start_demo_worker(tmp_path)
    result = run_job(worker, create_job(worker, photo_paths))
    model_devices = dict.fromkeys(("detector", "matcher", "age estimator"), "cpu")
    assert result.execution_paths == {"training": "eager", "sampling": "eager"} | model_devices


class TestIdentityBatch:
    """Three identities train together with LoRA, and the loss of the first is not finite."""

    @pytest.fixture(scope="class")
    @staticmethod
    def worker(tmp_path_factory):
        overrides = {
            "personalize": {"lora_rank": 4, "learning_rate": 1e-3, "text_encoder": True, "pack": 3},
            "sample": {"steering": 0.1, "corrections": 1},
        }
        return start_demo_worker(tmp_path_factory.mktemp("batch"), overrides)

    @staticmethod
    def build_batch(worker, photos, identities, build_fingerprint):
        jobs = []
        for identity in identities:
            detections = detect_faces(worker, list_photo_paths(photos, identity + 1)).face_detections
            jobs.append(IdentityJob(identity, "train", detections, [], build_fingerprint))
        return build_identities(worker, jobs, Workload(identity_count=3, jobs_per_call=3))

    @staticmethod
    def read_portraits(worker, identity):
        files = BuildStateStore(worker.config.dataset).read_staged_images(identity)
        return np.array([decode_jpeg(jpeg) for name, jpeg in files.items() if "portrait" in name], float)

    @pytest.fixture(scope="class")
    @classmethod
    def batch_results(cls, worker, photos):
        train_identities = DreamBoothTrainer.train_identities

        def train_with_non_finite_first(trainer, identities, *arguments):
            first_identity = identities[0]._replace(latents=identities[0].latents * math.nan)
            return train_identities(trainer, [first_identity, *identities[1:]], *arguments)

        with patch.object(DreamBoothTrainer, "train_identities", train_with_non_finite_first):
            return cls.build_batch(worker, photos, [0, 1, 2], "batched")

    def test_non_finite_loss_fails_only_its_identity(self, batch_results):
        assert [result.summary.failure for result in batch_results] == ["non-finite loss", None, None]

    def test_results_have_seconds_of_each_stage(self, batch_results):
        expected_stages = {"reading", "training", "sampling", "examining", "storing", "waiting"}
        assert all(expected_stages <= result.stage_seconds.keys() for result in batch_results)

    @pytest.mark.usefixtures("batch_results")
    def test_batched_images_match_unbatched(self, worker, photos):
        batched_portraits = np.array([self.read_portraits(worker, identity) for identity in (1, 2)])
        for identity in (1, 2):
            self.build_batch(worker, photos, [identity], "unbatched")
        expected = np.array([self.read_portraits(worker, identity) for identity in (1, 2)])
        assert np.abs(batched_portraits - expected).mean() < 0.1 < np.abs(expected[0] - expected[1]).mean()
