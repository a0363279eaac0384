"""Test the sampler against diffusers' pipelines, and each of its optional techniques."""

from dataclasses import replace
from functools import partial
from itertools import batched

import numpy as np
import pytest
import torch
from diffusers import StableDiffusionImg2ImgPipeline, StableDiffusionPipeline

from agespan.biometrics.age import AgeEstimator
from agespan.biometrics.detect import Detector
from agespan.biometrics.embed import Matcher
from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.synthesis import SampleSettings
from agespan.demo_data.faces import CartoonIdentity, RenderOptions, render_face
from agespan.synth.backends.stable_diffusion.denoiser import Denoiser
from agespan.synth.backends.stable_diffusion.sampler import SCHEDULERS, Sampler, SampleRequest
from agespan.torch_utils.conversion import to_pixels
from tests.support.common import DEMO_MODELS

CLASS_PROMPT = "photo of a person"
REQUESTS = [
    SampleRequest("photo of a sks person as old", 1),
    SampleRequest("photo of a sks person as child", 2),
    SampleRequest("photo", 3),
]
STEERED_REQUESTS = [
    SampleRequest(CLASS_PROMPT, 1, (CLASS_PROMPT, f"{CLASS_PROMPT} as {group}"), 0.3) for group in ("child", "old")
]
STEERING_SETTINGS = SampleSettings(steps=8, guidance=1)


@pytest.fixture
def detector():
    return Detector(DEMO_MODELS.detector, InferenceRuntime())


def generate_images(sampler, requests):
    return to_pixels(sampler.generate_frames(requests))


def sample_requests(components, batch_size=None, **settings):
    """Return the images of `REQUESTS` after six guided steps."""
    sampler = Sampler(Denoiser(components), SampleSettings(steps=6, guidance=3, **settings))
    batches = batched(REQUESTS, batch_size or len(REQUESTS))
    return np.array([image for batch in batches for image in generate_images(sampler, batch)])


def load_reference_pipeline(pipeline_class, scheduler):
    pipeline = pipeline_class.from_pretrained(DEMO_MODELS.generator.source, dtype=torch.float32)
    pipeline.scheduler = SCHEDULERS[scheduler].from_config(pipeline.scheduler.config)
    return pipeline


def record_batch_sizes(module):
    """Return a list that receives the batch size of each call of `module`, or of a copy of it."""
    batch_sizes = []
    module.register_forward_pre_hook(lambda _, inputs: batch_sizes.append(len(inputs[0])))
    return batch_sizes


def compute_differences(first_images, second_images):
    return np.abs(np.asarray(first_images, float) - second_images)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_batched_images_match_diffusers_pipeline(components, scheduler):
    pipeline = load_reference_pipeline(StableDiffusionPipeline, scheduler)
    images = sample_requests(components, batch_size=2, scheduler=scheduler)
    for request, image in zip(REQUESTS, images, strict=True):
        generator = torch.Generator().manual_seed(request.seed)
        [expected] = pipeline(request.prompt, num_inference_steps=6, guidance_scale=3, generator=generator).images
        assert compute_differences(expected, image).max() <= 1


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_head_start_matches_image_to_image_from_mean_latent(components, scheduler):
    request = REQUESTS[0]
    mean_latent = components.encode_images([sample_requests(components)[1]])[0, 0]
    settings = SampleSettings(steps=10, guidance=3, scheduler=scheduler, head_start=0.5)
    [image] = generate_images(Sampler(Denoiser(components), settings, start_latents=mean_latent[None]), [request])

    pipeline = load_reference_pipeline(StableDiffusionImg2ImgPipeline, scheduler)
    noise = torch.randn(1, *components.latent_shape, generator=torch.Generator().manual_seed(request.seed))
    pipeline.image_processor.preprocess = lambda latents: latents
    pipeline.prepare_latents = lambda latents, timestep, *_: pipeline.scheduler.add_noise(latents, noise, timestep)
    output = pipeline(request.prompt, mean_latent[None], strength=0.5, num_inference_steps=10, guidance_scale=3)
    assert compute_differences(output.images[0], image).max() <= 1


def test_start_index_selects_start_latent_modulo_their_number(components):
    start_latents = components.encode_images(sample_requests(components)[:2])[::2, 0]
    settings = SampleSettings(steps=4, guidance=1, head_start=0.5)
    request = REQUESTS[0]._replace(start_index=5)
    images = generate_images(Sampler(Denoiser(components), settings, start_latents=start_latents), [request])
    expected = generate_images(Sampler(Denoiser(components), settings, start_latents=start_latents[1:]), [request])
    assert np.array_equal(images, expected)


def test_bfloat16_images_are_close_to_float32(components):
    expected = sample_requests(components)
    assert compute_differences(sample_requests(replace(components, dtype=torch.bfloat16)), expected).mean() < 8


def test_bfloat16_sampling_keeps_base_weights_in_float32(components):
    sample_requests(replace(components, dtype=torch.bfloat16))
    assert {weight.dtype for weight in components.unet.parameters()} == {torch.float32}


def test_steering_changes_age_in_direction_of_prompts(components, detector):
    sampler = Sampler(Denoiser(components), STEERING_SETTINGS, Denoiser(components))
    estimate_age = AgeEstimator(DEMO_MODELS.age, InferenceRuntime())
    child_age, old_age = (estimate_age(detector(image)[0]) for image in generate_images(sampler, STEERED_REQUESTS))
    assert old_age - child_age > 30


def test_unsteered_request_is_unaffected_by_steered_batch(components):
    requests = [*STEERED_REQUESTS, SampleRequest(CLASS_PROMPT, 1)]
    images = generate_images(Sampler(Denoiser(components), STEERING_SETTINGS, Denoiser(components)), requests)
    expected = generate_images(Sampler(Denoiser(components), STEERING_SETTINGS), requests)
    assert np.array_equal(images[-1], expected[-1])


def test_guidance_of_one_skips_unconditional_pass_with_same_result(components):
    batch_sizes = record_batch_sizes(components.unet.conv_out)
    unguided_images = generate_images(Sampler(Denoiser(components), SampleSettings(steps=4, guidance=1)), REQUESTS)
    guided_images = generate_images(Sampler(Denoiser(components), SampleSettings(steps=4, guidance=1.0001)), REQUESTS)
    assert batch_sizes == [3] * 4 + [6] * 4
    assert compute_differences(unguided_images, guided_images).max() <= 1


def test_identity_guidance_raises_similarity_of_untuned_generator(components, face_embedder, detector):
    matcher = Matcher(DEMO_MODELS.matcher, InferenceRuntime())
    photo = render_face(CartoonIdentity.from_seed(0, 0, 1), 30, RenderOptions(), 160).image
    crop = detector(np.asarray(photo))[0].extract_crop()
    mean_embedding = face_embedder.compute_mean_embedding([crop])
    compute_distance = partial(face_embedder.compute_distance, mean_embedding=mean_embedding)
    requests = [SampleRequest(CLASS_PROMPT, seed) for seed in range(5)]

    def compute_mean_similarity(identity_guidance):
        settings = SampleSettings(steps=10, guidance=1, identity_guidance=identity_guidance)
        images = generate_images(Sampler(Denoiser(components), settings, compute_distance=compute_distance), requests)
        embeddings = matcher([detector(image)[0].extract_crop() for image in images])
        return np.mean(embeddings @ matcher([crop])[0])

    assert compute_mean_similarity(0.5) > compute_mean_similarity(0) + 0.3


def test_partial_guidance_and_deep_cache_skip_unet_passes(components):
    outer_batch_sizes = record_batch_sizes(components.unet.conv_out)
    deep_batch_sizes = record_batch_sizes(components.unet.mid_block)
    sample_requests(components, guided=0.5, deep_every=2)
    assert outer_batch_sizes == [6, 6, 6, 3, 3, 3]
    assert deep_batch_sizes == [6, 6, 3]


def test_partial_guidance_and_deep_cache_approximate_exact_images(components):
    exact_images = sample_requests(components)
    error = compute_differences(sample_requests(components, guided=0.5, deep_every=2), exact_images).mean()
    assert 0 < error < compute_differences(exact_images[0], exact_images[1]).mean() / 2


def test_interpolated_weights_lie_at_scale_between_base_and_tuned(components):
    denoiser = Denoiser(components)
    base_bias = denoiser.unet.conv_in.bias
    [weights] = denoiser.interpolate_weights([[("conv_in.bias", base_bias + 4)]], 0.25)
    torch.testing.assert_close(dict(weights), {"conv_in.bias": base_bias + 1})
