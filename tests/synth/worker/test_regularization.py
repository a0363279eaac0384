"""Test regularization jobs, with generated images and with the user's photos."""

import numpy as np
import pytest
from PIL import Image

from agespan import InputError, WorkError
from agespan.manifests.images import read_photo
from agespan.synth.jobs import RegularizationJob, get_regularization_directory, read_regularization
from agespan.synth.worker.regularization import prepare_regularization
from tests.support.in_process_worker import start_demo_worker


@pytest.fixture
def blank_path(tmp_path):
    path = tmp_path / "blank.png"
    Image.new("RGB", (99, 99)).save(path)
    return path


def test_generated_images_have_ages_of_their_group(tmp_path):
    worker = start_demo_worker(tmp_path, {"regularization.per_group": 4})

    def measure_generated_ages(group):
        prepare_regularization(worker, RegularizationJob(group, None))
        paths = (get_regularization_directory(worker.config.dataset) / group).iterdir()
        return [worker.age_estimator(worker.detector(read_photo(path))[0]) for path in paths]

    child_ages = measure_generated_ages("child")
    old_ages = measure_generated_ages("old")
    assert len(child_ages) == len(old_ages) == 4
    assert np.mean(child_ages) < 25
    assert np.mean(old_ages) > 55


def test_group_with_only_unsafe_images_raises_and_stores_nothing(tmp_path):
    worker = start_demo_worker(tmp_path, flags_all_as_unsafe=True)
    with pytest.raises(WorkError, match="was safe"):
        prepare_regularization(worker, RegularizationJob("old", None))
    assert not get_regularization_directory(worker.config.dataset).exists()


def test_photos_with_faces_are_used_up_to_quota(tmp_path, photo_paths, blank_path):
    worker = start_demo_worker(tmp_path, {"regularization.per_group": 2})
    prepare_regularization(worker, RegularizationJob("old", [blank_path, *photo_paths]))
    arrays = read_regularization(worker.config.dataset, "old")
    assert arrays["numbers"].tolist() == [1, 2]
    assert len(arrays["latents"]) == 4  # Each photo and its mirror image.


def test_group_without_usable_photo_raises(tmp_path, blank_path):
    with pytest.raises(InputError, match="'child'"):
        prepare_regularization(start_demo_worker(tmp_path), RegularizationJob("child", [blank_path]))


def test_backend_without_training_stores_zeros_as_latents(tmp_path, photo_paths):
    worker = start_demo_worker(tmp_path, {"engine": "diffusion", "regularization.per_group": 2})
    prepare_regularization(worker, RegularizationJob("old", photo_paths))
    assert read_regularization(worker.config.dataset, "old")["latents"].tolist() == [0, 0]
