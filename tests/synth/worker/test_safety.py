import numpy as np
import pytest
import torch
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker, cosine_distance
from transformers import CLIPImageProcessorPil

from agespan.manifests.images import read_photo
from agespan.synth.worker.safety import SafetyChecker
from agespan.torch_utils.conversion import to_frames
from agespan.torch_utils.devices import get_device
from tests.support.common import save_safety_checker


@pytest.mark.gpu
def test_flags_for_tensors_match_diffusers_checker(tmp_path, photos):
    images = [read_photo(path) for path in sorted(photos.glob("*/01.jpg"))]
    save_safety_checker(tmp_path, tmp_path, threshold=2)
    reference = StableDiffusionSafetyChecker.from_pretrained(tmp_path)
    inputs = CLIPImageProcessorPil.from_pretrained(tmp_path)(images, return_tensors="pt").pixel_values
    embeddings = reference.visual_projection(reference.vision_model(inputs)[1])
    scores = cosine_distance(embeddings, reference.concept_embeds).amax(1).sort().values
    # A threshold in the widest gap flags some of the images, and rounding cannot change which.
    widest_gap_index = scores.diff().argmax()
    reference.concept_embeds_weights.data.fill_(scores[widest_gap_index : widest_gap_index + 2].mean())
    reference.save_pretrained(tmp_path)
    _, expected = reference(inputs, np.array(images))
    assert set(expected) == {False, True}

    device = get_device(torch.cuda.is_available())
    assert SafetyChecker(tmp_path, device).find_unsafe(to_frames(images, device)) == expected
