"""Test the differentiable path from latents to face embeddings."""

import numpy as np
import pytest
import torch

from agespan.biometrics.detect import Detector
from agespan.biometrics.framing import FRAMINGS
from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.recipe import load_recipe
from agespan.manifests.images import read_photo
from agespan.synth.backends.stable_diffusion.latent_embedder import LatentFaceEmbedder, load_face_embedder
from tests.support.common import DEMO_MODELS

FRAME_SIZE = 512


@pytest.mark.parametrize("framing", FRAMINGS.values(), ids=FRAMINGS)
def test_differentiable_crop_aligns_with_stored_crop(components, photos, framing):
    detector = Detector(DEMO_MODELS.detector, InferenceRuntime())
    face = detector(read_photo(min(photos.glob("J. Secret 1/*"))))[0]
    latent_size = components.unet.config.sample_size * FRAME_SIZE // components.resolution
    components.unet.register_to_config(sample_size=latent_size)
    frame = torch.from_numpy(face.extract_frame(framing, FRAME_SIZE)).permute(2, 0, 1).float()
    crop = LatentFaceEmbedder(components, framing, None).crop_faces(frame).permute(1, 2, 0).numpy()

    def compute_error(shift, axis):
        return np.abs(np.roll(crop, shift, axis) - face.extract_crop()).mean()

    shifted_errors = [compute_error(shift, axis) for axis in (0, 1) for shift in (1, -1)]
    assert compute_error(0, 0) < min(shifted_errors) / 1.5


def test_loss_matcher_loads_from_its_path_when_matcher_is_unresolved(components):
    """`agespan edit` resolves the role `loss_matcher` and not `matcher`, whose default source is a download."""
    recipe = load_recipe("demo", {"models.matcher.source": "insightface:buffalo_l"})
    face_embedder = load_face_embedder(recipe, {"loss_matcher": DEMO_MODELS.matcher.source}, components)
    [embedding] = face_embedder.embed_latents(torch.zeros(1, *components.latent_shape))
    assert embedding.norm().item() == pytest.approx(1)
