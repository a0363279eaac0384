"""Edit with Stable Diffusion, without fine-tuning it."""

import math
from collections.abc import Mapping, Sequence
from typing import Self

import torch
from torch import Tensor

from agespan.biometrics.framing import DEFAULT_FACE_BOX, FRAMINGS, Framing
from agespan.common import heartbeat
from agespan.config.editing import REFERENCE_FRAME_SIZE, EditSettings
from agespan.config.recipe import Recipe
from agespan.config.synthesis import PersonalizeSettings
from agespan.synth.backends.editing.blur import apply_masked_blur
from agespan.synth.backends.editing.engine import EditRequest, create_sigma_tensor, generate_seeded_noise
from agespan.synth.backends.stable_diffusion import prompts
from agespan.synth.backends.stable_diffusion.denoiser import Denoiser
from agespan.synth.backends.stable_diffusion.gradients import compute_normalized_gradients
from agespan.synth.backends.stable_diffusion.latent_embedder import LatentFaceEmbedder, load_face_embedder
from agespan.synth.backends.stable_diffusion.pipeline import (
    DiffusionComponents,
    get_repeated_blocks,
    load_diffusion_components,
)
from agespan.torch_utils.execution import StageRunner

# Stable Diffusion's ratio, for every generator. On a coarser latent, a blur at the true ratio would have no effect.
_LATENT_CELLS_PER_PIXEL = 64 / REFERENCE_FRAME_SIZE
# Guidance is reduced for larger age gaps, because the guided direction itself grows with the gap and would diverge.
_MAX_FULLY_GUIDED_GAP_YEARS = 15


class DiffusionEngine:
    """The `EditEngine` that follows InfEdit (Xu et al., CVPR 2024).

    Each step adds the same noise to the source and to its edit, and moves the edit by the difference between their
    noise predictions. The model's error on the photo occurs in both and cancels, so no inversion is needed.
    """

    box = DEFAULT_FACE_BOX

    def __init__(
        self,
        components: DiffusionComponents,
        framing: Framing,
        settings: EditSettings,
        prompt_settings: PersonalizeSettings,
        face_embedder: LatentFaceEmbedder | None = None,
    ) -> None:
        """Cast the models of `components` in place. `settings.identity_guidance` needs `face_embedder`."""
        self.framing = framing
        self.size = components.resolution
        self.device = components.device
        self._components = components
        self._settings = settings
        self._prompt_settings = prompt_settings
        self._face_embedder = face_embedder
        self._denoiser = Denoiser(components, copy_models=False)

    @classmethod
    def from_recipe(cls, recipe: Recipe, model_paths: Mapping[str, str], device: torch.device) -> Self:
        """Load the engine of `recipe`. `model_paths` has the local path of each model in use, by role."""
        components = load_diffusion_components(model_paths, device)
        face_embedder = load_face_embedder(recipe, model_paths, components)
        framing = FRAMINGS[recipe.models.generator.framing]
        return cls(components, framing, recipe.edit, recipe.personalize, face_embedder)

    def compile_modules(self, runner: StageRunner) -> None:
        modules = [self._components.vae.decoder, *get_repeated_blocks(self._denoiser.unet)]
        runner.compile_modules(modules, dynamic_batch=True)

    def encode_frames(self, frames: Tensor) -> tuple[Tensor, Sequence[Tensor]]:
        """Return the VAE's reconstructions, and as codes the latents and, for identity guidance, the embeddings."""
        latents = self._components.compute_latent_moments(frames)[:, 0]
        codes = [latents]
        if self._face_embedder:
            codes.append(self._face_embedder.embed_crops(self._face_embedder.crop_faces(frames)))
        return self._components.decode_latents(latents), codes

    def generate_edits(self, codes: Sequence[Tensor], masks: Tensor, requests: Sequence[EditRequest]) -> Tensor:
        return self._components.decode_latents(self._edit_latents(codes, masks, requests))

    def _edit_latents(self, codes: Sequence[Tensor], masks: Tensor, requests: Sequence[EditRequest]) -> Tensor:
        """Run the editing loop, and return the edited latent of each of `requests`."""
        settings = self._settings
        source = codes[0]
        context = self._encode_age_prompts(requests)
        source_context = context[: len(requests)]
        alpha_bars = self._components.scheduler.alphas_cumprod
        sigmas = create_sigma_tensor(settings, self.device) * _LATENT_CELLS_PER_PIXEL
        timesteps = torch.linspace(settings.depth * (len(alpha_bars) - 1), 0, settings.steps + 1)[:-1].round().long()
        noises = generate_seeded_noise(requests, (settings.steps, *source.shape[1:]), self.device).unbind(1)
        guidance = self._compute_guidance_scales(requests)
        # The last step is always unconstrained. Otherwise `preserve: high`, which has no blur, would undo the edit.
        constrained_step_count = min(settings.hold * settings.steps, settings.steps - 1)

        edit = source
        for step, (timestep, noise) in enumerate(zip(timesteps.to(self.device), noises, strict=True)):
            heartbeat.record_progress()
            alpha_bar = float(alpha_bars[timesteps[step]])
            signal_scale = math.sqrt(alpha_bar)
            noise_scale = math.sqrt(1 - alpha_bar)
            source_age_noise, target_age_noise = self._denoiser.predict_noise(
                signal_scale * edit + noise_scale * noise, timestep, context
            ).noise_by_prompt
            [unedited_noise] = self._denoiser.predict_noise(
                signal_scale * source + noise_scale * noise, timestep, source_context
            ).noise_by_prompt
            guided_noise = source_age_noise + guidance * (target_age_noise - source_age_noise)
            edit = edit - noise_scale / signal_scale * (guided_noise - unedited_noise)
            if self._face_embedder and (settings.steps - step) % 2:
                gradient = compute_normalized_gradients(self._compute_face_distances, edit, codes[1]).gradients
                edit = edit - settings.identity_guidance * noise_scale**2 / signal_scale * gradient
            if step < constrained_step_count:  # Restore the low frequencies of the source.
                edit = edit + apply_masked_blur(source - edit, masks, sigmas)
        return edit

    def _encode_age_prompts(self, requests: Sequence[EditRequest]) -> Tensor:
        """Return the context of every request's source age, followed by that of every target age."""
        prompt_pairs = [
            [prompts.make_class_prompt_for_age(self._prompt_settings, age) for age in (source_age, target_age)]
            for source_age, target_age, _ in requests
        ]
        return self._denoiser.encode_prompts(prompt_pairs)

    def _compute_guidance_scales(self, requests: Sequence[EditRequest]) -> Tensor:
        """Return the guidance scale of each of `requests`, shaped to broadcast over its latent."""
        age_gaps = [abs(request.target_age - request.source_age) for request in requests]
        gap_tensor = torch.tensor(age_gaps, device=self.device).view(-1, 1, 1, 1)
        return self._settings.guidance * (_MAX_FULLY_GUIDED_GAP_YEARS / gap_tensor).clamp(max=1).sqrt()

    def _compute_face_distances(self, latents: Tensor, source_embeddings: Tensor) -> Tensor:
        """Return the cosine distance from each latent's face to the same row of `source_embeddings`."""
        assert self._face_embedder
        return self._face_embedder.compute_distance(latents[:, None], source_embeddings)
