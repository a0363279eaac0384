"""Run the U-Net for inference, without repeating work that a latent's prompts share or that an earlier step did."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from diffusers.models.attention_processor import AttnProcessor2_0
from torch import Tensor, nn

from agespan.synth.backends.stable_diffusion.pipeline import DiffusionComponents

type NamedWeights = Iterable[tuple[str, Tensor]]
"""A model's tuned weights, under their parameter names in the base model."""


class NoisePrediction(NamedTuple):
    """The result of one U-Net pass."""

    noise_by_prompt: Sequence[Tensor]
    """The noise of all latents under their first prompt, then under their second, and so on."""
    deep_features: Tensor
    """The output of the layers below full resolution, which a later step may reuse."""


class Denoiser:
    """A U-Net and a text encoder, cast once to the dtype of computation."""

    def __init__(self, components: DiffusionComponents, *, copy_models: bool = True) -> None:
        """`components` must be untuned. Without `copy_models`, its models are cast and can no longer be trained."""

        def cast_model(model: nn.Module) -> Any:
            return nn.Module.to(copy.deepcopy(model) if copy_models else model, components.dtype)

        self.components = components
        self.unet = cast_model(components.unet)
        self.text_encoder = cast_model(components.text_encoder)
        self._prompt_cache: dict[str, Tensor] = {}
        self._shared_attention = _SharedSelfAttentionProcessor()
        if attentions := getattr(self.unet.down_blocks[0], "attentions", None):
            first_block = attentions[0].transformer_blocks[0]
            if not first_block.only_cross_attention:
                first_block.attn1.set_processor(self._shared_attention)

    @torch.no_grad()
    def load_weights(self, weights_by_model: Sequence[NamedWeights]) -> None:
        """Copy in the U-Net's weights and, if there is a second entry, the text encoder's.

        LoRA weights arrive merged into the base weights, so they add no cost to sampling.
        """
        for model, weights in zip((self.unet, self.text_encoder), weights_by_model, strict=False):
            for name, weight in weights:
                model.get_parameter(name).copy_(weight)
        if len(weights_by_model) > 1:
            self._prompt_cache.clear()

    def interpolate_weights(self, weights_by_model: Sequence[NamedWeights], scale: float) -> list[NamedWeights]:
        """Return the weights that lie at `scale` from this denoiser's (0) to `weights_by_model` (1), lazily."""

        def iter_weights(model: nn.Module, weights: NamedWeights) -> NamedWeights:
            for name, weight in weights:
                yield name, model.get_parameter(name).float().lerp(weight.float(), scale)

        models = (self.unet, self.text_encoder)
        return [iter_weights(model, weights) for model, weights in zip(models, weights_by_model, strict=False)]

    @torch.no_grad()
    def encode_prompts(self, prompts_by_latent: Sequence[Sequence[str]]) -> Tensor:
        """Return the context for `predict_noise`: every latent's first prompt, then every latent's second, and so on.

        All latents must have the same number of prompts.
        """
        prompts = [prompt for column in zip(*prompts_by_latent, strict=True) for prompt in column]
        for prompt in set(prompts) - self._prompt_cache.keys():
            tokens = self.components.tokenize_prompts([prompt])
            self._prompt_cache[prompt] = self.text_encoder(tokens).last_hidden_state[0]
        return torch.stack([self._prompt_cache[prompt] for prompt in prompts])

    def predict_noise(
        self, latents: Tensor, timestep: Tensor, context: Tensor, deep_features: Tensor | None = None
    ) -> NoisePrediction:
        """Predict the noise in `latents` under each of their prompts in `context`.

        With an earlier step's `deep_features`, only the layers at full resolution run (Ma et al., DeepCache, CVPR
        2024). Layers before the first cross-attention run once for all prompts.
        """
        unet = self.unet
        latents = latents.to(self.components.dtype)
        prompt_count = len(context) // len(latents)
        self._shared_attention.prompt_count = prompt_count
        time_embedding = unet.time_embedding(unet.get_time_embed(latents[:1], timestep))

        features = unet.conv_in(latents)
        skips = [torch.cat([features] * prompt_count)]
        first_block = unet.down_blocks[0]
        for index, resnet in enumerate(first_block.resnets):
            features = resnet(features, time_embedding)
            if index == 0:
                features = torch.cat([features] * prompt_count)
            if hasattr(first_block, "attentions"):
                features = first_block.attentions[index](features, context, return_dict=False)[0]
            skips.append(features)
        if deep_features is None:
            deep_features = self._compute_deep_features(features, time_embedding, context)
        features = _run_block(unet.up_blocks[-1], context, deep_features, tuple(skips), time_embedding)
        noise = unet.conv_out(unet.conv_act(unet.conv_norm_out(features))).float()
        return NoisePrediction(noise.chunk(prompt_count), deep_features)

    def _compute_deep_features(self, features: Tensor, time_embedding: Tensor, context: Tensor) -> Tensor:
        """Run all blocks between the first down block, which produced `features`, and the last up block."""
        unet = self.unet
        sizes = [features.shape[2:]]
        features = unet.down_blocks[0].downsamplers[0](features)
        skips = [features]
        for block in unet.down_blocks[1:]:
            sizes.append(features.shape[2:])
            features, block_skips = _run_block(block, context, features, time_embedding)
            skips += block_skips
        if unet.mid_block:
            features = _run_block(unet.mid_block, context, features, time_embedding)
        for block, size in zip(unet.up_blocks[:-1], reversed(sizes[:-1]), strict=True):
            block_skips = tuple(skips[-len(block.resnets) :])
            del skips[-len(block.resnets) :]
            features = _run_block(block, context, features, block_skips, time_embedding, upsample_size=size)
        return features


def _run_block(block: Any, context: Tensor, *inputs: object, **options: object) -> Any:
    """Call a U-Net block, with `context` if it has cross-attention."""
    if getattr(block, "has_cross_attention", False):
        return block(*inputs, encoder_hidden_states=context, **options)
    return block(*inputs, **options)


class _SharedSelfAttentionProcessor:
    """Computes the first self-attention once for all prompts. It precedes them, and is among the costliest layers."""

    def __init__(self) -> None:
        self.prompt_count = 1
        self._processor = AttnProcessor2_0()

    def __call__(self, attention: Any, features: Tensor, **_: object) -> Tensor:
        distinct_features = features[: len(features) // self.prompt_count]
        return torch.cat([self._processor(attention, distinct_features)] * self.prompt_count)
