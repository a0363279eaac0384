"""The settings of `sample` that depend on the identity and the target, on a real worker."""

import numpy as np
import pytest

from agespan.config.recipe import load_recipe
from agespan.manifests.build_state.store import BuildStateStore, get_crop_file_name
from agespan.manifests.images import decode_jpeg
from agespan.synth.backends.dreambooth.spec import DreamBoothSpec
from agespan.synth.backends.spec import AGE_SELECTION_NOTE
from agespan.synth.jobs import IdentityJob
from tests.support.in_process_worker import IDENTITY, detect_faces, list_photo_paths, run_job, start_demo_worker

BASE_OVERRIDES = {"personalize.steps": 0, "sample.steps": 10, "sample.guidance": 1, "gates": []}


def generate_crops(directory, photos, changes):
    """Return the stored rows of a job with three source photos, each paired with its crop."""
    worker = start_demo_worker(directory, BASE_OVERRIDES | changes)
    detections = detect_faces(worker, list_photo_paths(photos, 1)[:3]).face_detections
    run_job(worker, IdentityJob(IDENTITY, "train", detections, [], "fingerprint"))
    store = BuildStateStore(worker.config.dataset)
    jpegs_by_name = store.read_staged_images(IDENTITY)
    rows = store.read_job_record(IDENTITY).rows
    return [
        (row, decode_jpeg(jpegs_by_name[get_crop_file_name(row.key)]).astype(float)) for row in rows if not row.reason
    ]


def test_images_of_one_target_start_from_different_photos(tmp_path, photos):
    changes = {
        "sample": {"head_start": 0.9, "head_start_from": "photos", "groups": ["old"], "keep": 3},
        "limits.no_copy": 1,
    }
    crops = generate_crops(tmp_path, photos, changes)
    real_crops = np.array([crop for row, crop in crops if row.kind == "real"])
    views = np.stack([real_crops, real_crops[:, :, ::-1]])
    nearest_photos = [np.abs(views - crop).mean((2, 3, 4)).min(0).argmin() for row, crop in crops if row.group == "old"]
    assert sorted(nearest_photos) == [0, 1, 2]


def test_copy_of_start_photo_is_not_stored_without_gates(tmp_path, photos):
    changes = {"sample": {"head_start": 0.9, "head_start_from": "photos", "groups": ["old"], "keep": 1}}
    crops = generate_crops(tmp_path, photos, changes | {"limits.no_copy": 0.8})
    assert {row.kind for row, _ in crops} == {"real"}


@pytest.mark.parametrize("lora_rank", [None, 2])
def test_tuning_scale_of_zero_gives_the_images_of_the_base_model(tmp_path, photos, lora_rank):
    changes = {"sample": {"head_start": 0.8, "groups": ["old"], "keep": 1}, "personalize.lora_rank": lora_rank}
    training = {"personalize.steps": 1, "personalize.learning_rate": 1e-3, "personalize.losses.prior": 0}
    base_crops = generate_crops(tmp_path / "base", photos, changes)
    scaled_crops = generate_crops(tmp_path, photos, changes | training | {"sample.tuning_scale": 0})
    np.testing.assert_array_equal([crop for _, crop in scaled_crops], [crop for _, crop in base_crops])


def test_card_notice_discloses_photo_starts():
    recipe = load_recipe("paper", {"sample": {"head_start": 0.5, "head_start_from": "photos"}})
    assert "real photo" in DreamBoothSpec().get_dataset_notice(recipe.model_dump(mode="json"))


def test_gpu_estimate_counts_both_refinement_gradients():
    costs = [DreamBoothSpec().estimate_gpu_cost(load_recipe("fast", {"sample.refinement.steps": n})) for n in (0, 6)]
    assert costs[1].image_seconds - costs[0].image_seconds == pytest.approx(12 * 0.02)


def test_age_refinement_changes_only_targets_in_the_estimators_range(tmp_path, photos):
    changes = {"sample": {"head_start": 0.9, "groups": ["child", "old"], "keep": 1}}
    plain_crops = generate_crops(tmp_path / "plain", photos, changes)
    refined_crops = generate_crops(tmp_path, photos, changes | {"sample.refinement": {"steps": 2, "identity_step": 0}})
    changed_groups = [
        row.group
        for (row, plain), (_, refined) in zip(plain_crops, refined_crops, strict=True)
        if not np.array_equal(plain, refined)
    ]
    assert changed_groups == ["old"]


@pytest.mark.parametrize(("age_step", "expected_notes"), [(0.03, [AGE_SELECTION_NOTE]), (0, [])])
def test_age_refinement_is_reported_as_a_bias(age_step, expected_notes):
    recipe = load_recipe("paper", {"sample.refinement": {"steps": 1, "age_step": age_step}})
    assert DreamBoothSpec().list_age_bias_notes(recipe.model_dump(mode="json")) == expected_notes


@pytest.mark.parametrize(("identity_step", "expected"), [(0.03, True), (0, False)])
def test_identity_refinement_counts_as_a_use_of_the_loss_matcher(identity_step, expected):
    recipe = load_recipe("paper", {"sample.refinement": {"steps": 1, "identity_step": identity_step}})
    assert DreamBoothSpec().uses_loss_matcher(recipe) == expected
