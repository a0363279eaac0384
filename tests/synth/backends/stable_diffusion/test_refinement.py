"""Test the gradient steps on denoised latents, with the demo's models."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from agespan.biometrics.age import AgeEstimator
from agespan.biometrics.age_kinds import AGE_MODEL_SPECS
from agespan.biometrics.age_network import AgeNetwork
from agespan.biometrics.detect import Detector
from agespan.biometrics.framing import FRAMINGS
from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.synthesis import RefinementSettings
from agespan.demo_data.faces import CartoonIdentity, RenderOptions, render_face
from agespan.synth.backends.stable_diffusion.refinement import AgeInterval, LatentRefiner, generate_random_transforms
from agespan.torch_utils.conversion import to_pixels
from tests.support.common import DEMO_MODELS

FRAMING = FRAMINGS["tight"]
SETTINGS = RefinementSettings(steps=8, age_step=0.05, identity_step=0.05)
OLD_INTERVAL = AgeInterval(70, 80)


@pytest.fixture(scope="module")
def detector():
    return Detector(DEMO_MODELS.detector, InferenceRuntime())


@pytest.fixture(scope="module")
def faces(detector):
    """Two identities at the age of 40."""
    images = [render_face(CartoonIdentity.from_seed(0, index, 2), 40, RenderOptions(), 160).image for index in range(2)]
    return [detector(np.asarray(image))[0] for image in images]


@pytest.fixture
def latents(components, faces):
    return components.encode_images(face.extract_frame(FRAMING, components.resolution) for face in faces)[::2, 0]


@pytest.fixture
def age_refiner(components):
    age_network = AgeNetwork.from_settings(DEMO_MODELS.age, FRAMING, components.resolution)
    return LatentRefiner(components, SETTINGS, age_network, None)


@pytest.mark.parametrize(("interval", "expected_sign"), [(OLD_INTERVAL, 1), (AgeInterval(15, 20), -1)])
def test_age_moves_towards_interval_after_new_alignment(
    components, age_refiner, latents, detector, interval, expected_sign
):
    estimate_age = AgeEstimator(DEMO_MODELS.age, InferenceRuntime())

    def estimate_ages(latents):
        return np.array([estimate_age(detector(image)[0]) for image in to_pixels(components.decode_latents(latents))])

    refined_latents = age_refiner.refine_latents(latents, [interval] * 2, [0, 1])
    assert (expected_sign * (estimate_ages(refined_latents) - estimate_ages(latents)) > 5).all()


@pytest.mark.parametrize("interval", [AgeInterval(), AgeInterval(15, 70)])
def test_latent_inside_its_interval_is_unchanged(age_refiner, latents, interval):
    refined_latents = age_refiner.refine_latents(latents, [interval, OLD_INTERVAL], [0, 1])
    assert torch.equal(refined_latents[0], latents[0])


def test_result_does_not_depend_on_other_latents(age_refiner, latents):
    together = age_refiner.refine_latents(latents, [AgeInterval(15, 20), OLD_INTERVAL], [0, 1])
    alone = age_refiner.refine_latents(latents[1:], [OLD_INTERVAL], [1])
    torch.testing.assert_close(together[1:], alone, atol=0.01, rtol=0)


def test_saturated_classifier_still_gives_direction(components, latents):
    class BrightnessClassifier(torch.nn.Module):
        """Is certain of the age 30, so that its softmax has almost no gradient. Brighter faces are older."""

        def forward(self, windows):
            is_thirty = torch.arange(81) == 30
            return 60 * is_thirty + windows.mean((1, 2, 3))[:, None] * torch.linspace(0, 1, 81)

    age_network = AgeNetwork(BrightnessClassifier(), AGE_MODEL_SPECS["dlib"], FRAMING, components.resolution)
    refiner = LatentRefiner(components, SETTINGS, age_network, None)
    refined_latents = refiner.refine_latents(latents, [OLD_INTERVAL] * 2, [0, 1])
    assert components.decode_latents(refined_latents).mean() > components.decode_latents(latents).mean() + 0.01


def test_identity_steps_reduce_distance(components, face_embedder, faces, latents):
    mean_embedding = face_embedder.compute_mean_embedding([faces[1].extract_crop()])
    compute_distance = partial(face_embedder.compute_distance, mean_embedding=mean_embedding)
    refiner = LatentRefiner(components, SETTINGS, None, compute_distance)
    refined_latents = refiner.refine_latents(latents[:1], [AgeInterval()], [0])
    assert compute_distance(refined_latents) < compute_distance(latents[:1]) - 0.2


@given(st.integers(0, 2**60))
def test_transforms_are_small_similarities_or_their_mirror_images(seed):
    transforms = generate_random_transforms(seed, 8)
    linear_parts = transforms[..., :2]
    squared_scales = linear_parts.det().abs()
    torch.testing.assert_close(linear_parts.mT @ linear_parts, squared_scales[:, None, None] * torch.eye(2))
    assert (transforms.abs() - torch.eye(2, 3)).abs().max() < 0.06
