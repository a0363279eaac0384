"""Sample batches of images with classifier-free guidance, age steering and identity guidance."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from diffusers import DDIMScheduler, DPMSolverMultistepScheduler
from torch import Tensor

from agespan.common import heartbeat
from agespan.config.synthesis import SampleSettings
from agespan.synth.backends.stable_diffusion.denoiser import Denoiser
from agespan.synth.backends.stable_diffusion.gradients import compute_normalized_gradients, normalize_rms
from agespan.synth.backends.stable_diffusion.pipeline import estimate_clean_latents
from agespan.synth.backends.stable_diffusion.refinement import AgeInterval, LatentRefiner

SCHEDULERS = {"ddim": DDIMScheduler, "dpm-solver++": DPMSolverMultistepScheduler}


class SampleRequest(NamedTuple):
    """A request for one image."""

    prompt: str
    seed: int
    steering_prompts: tuple[str, str] = ("", "")
    """Age steering moves the image in the direction from the first prompt to the second."""
    steering_strength: float = 0
    """The magnitude of the steering term, relative to the noise."""
    start_index: int = 0
    """Selects one of the sampler's `start_latents`, modulo their number."""
    age_interval: AgeInterval = AgeInterval()
    """The target of refinement."""


class _Steering(NamedTuple):
    """The inputs of age steering for one batch."""

    denoiser: Denoiser
    context: Tensor
    strengths: Tensor


class Sampler:
    """Samples with whatever weights its tuned denoiser has at the time of each call."""

    def __init__(
        self,
        tuned_denoiser: Denoiser,
        settings: SampleSettings,
        base_denoiser: Denoiser | None = None,
        start_latents: Tensor | None = None,
        compute_distance: Callable[[Tensor], Tensor] | None = None,
        refiner: LatentRefiner | None = None,
    ) -> None:
        """Each optional argument enables one technique.

        Args:
            tuned_denoiser: Predicts the noise under each request's prompt.
            settings: The schedule, and the strength of each technique.
            base_denoiser: Untuned, for age steering, which restores the ageing that fine-tuning weakens.
            start_latents: The identity's, for `settings.head_start`. That skips the noisiest steps, which fine-tuning
                barely changes and which can therefore converge on another identity.
            compute_distance: From latents to the identity's face, for `settings.identity_guidance`.
            refiner: Adjusts the denoised latents, for `settings.refinement`.
        """
        self._components = tuned_denoiser.components
        self._settings = settings
        self._tuned_denoiser = tuned_denoiser
        self._base_denoiser = base_denoiser
        self._start_latents = start_latents
        self._compute_distance = compute_distance
        self._refiner = refiner
        self._scheduler = SCHEDULERS[settings.scheduler].from_config(self._components.scheduler.config)

    @torch.no_grad()
    def generate_frames(self, requests: Sequence[SampleRequest]) -> Tensor:
        """Return one batch of RGB frames in about [−1, 1], on the device of the models."""
        latents = self._generate_latents(requests)
        if self._refiner:
            intervals = [request.age_interval for request in requests]
            latents = self._refiner.refine_latents(latents, intervals, [request.seed for request in requests])
        return self._components.decode_latents(latents)

    def _generate_latents(self, requests: Sequence[SampleRequest]) -> Tensor:
        """Run the denoising loop, and return the clean latent of each of `requests`."""
        settings = self._settings
        latents, timesteps = self._initialize_latents(requests)
        context = self._tuned_denoiser.encode_prompts([("", request.prompt) for request in requests])
        steering = self._prepare_steering(requests)
        guided_step_count = math.ceil(settings.guided * len(timesteps)) if settings.guidance > 1 else 0
        device_timesteps = timesteps.to(self._components.device)
        deep_features = None
        steering_features = None

        for step, (timestep, device_timestep) in enumerate(zip(timesteps, device_timesteps, strict=True)):
            heartbeat.record_progress()
            if step % settings.deep_every == 0:
                deep_features = None
                steering_features = None
            if step == guided_step_count:  # Classifier-free guidance ends, so drop the rows of the empty prompt.
                context = context[-len(requests) :]
                if deep_features is not None:
                    deep_features = deep_features[-len(requests) :]

            predictions, deep_features = self._tuned_denoiser.predict_noise(
                latents, device_timestep, context, deep_features
            )
            noise = predictions[0] + settings.guidance * (predictions[-1] - predictions[0])
            if steering:
                (start_noise, end_noise), steering_features = steering.denoiser.predict_noise(
                    latents, device_timestep, steering.context, steering_features
                )
                # The raw direction grows as a face ages, and would diverge.
                noise += steering.strengths * normalize_rms(end_noise - start_noise)
            # Identity guidance costs more than the U-Nets. Alternate steps suffice, if they include the last.
            if self._compute_distance and settings.identity_guidance and (len(timesteps) - step) % 2:
                alpha_bar = self._components.scheduler.alphas_cumprod[timestep]
                clean_latents = estimate_clean_latents(latents, noise, alpha_bar)
                gradient = compute_normalized_gradients(self._compute_distance, clean_latents).gradients
                noise += settings.identity_guidance * (1 - alpha_bar).sqrt() * gradient
            latents = self._scheduler.step(noise, timestep, latents).prev_sample
        return latents

    def _initialize_latents(self, requests: Sequence[SampleRequest]) -> tuple[Tensor, Tensor]:
        """Return the initial latents on the device, and the timesteps on the CPU, where reading them needs no sync."""
        settings = self._settings
        components = self._components
        # Each image has a separate generator, so that batching cannot change its noise.
        generators = [torch.Generator().manual_seed(request.seed) for request in requests]
        latents = torch.stack([torch.randn(components.latent_shape, generator=generator) for generator in generators])
        self._scheduler.set_timesteps(settings.steps)
        timesteps = self._scheduler.timesteps
        if settings.head_start and self._start_latents is not None:
            skipped_count = int(settings.head_start * len(timesteps))
            timesteps = timesteps[skipped_count:]
            start_indices = [request.start_index % len(self._start_latents) for request in requests]
            latents = components.scheduler.add_noise(self._start_latents[start_indices], latents, timesteps[:1])
        return latents.to(components.device, memory_format=torch.channels_last), timesteps

    def _prepare_steering(self, requests: Sequence[SampleRequest]) -> _Steering | None:
        """Encode the steering prompts. Return None if there is no base denoiser, or no request is steered."""
        strengths = [request.steering_strength for request in requests]
        if not (self._base_denoiser and any(strengths)):
            return None
        context = self._base_denoiser.encode_prompts([request.steering_prompts for request in requests])
        strength_tensor = torch.tensor(strengths, device=self._components.device).view(-1, 1, 1, 1)
        return _Steering(self._base_denoiser, context, strength_tensor)
