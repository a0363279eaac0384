"""Train the generator's U-Net.

A network this small does not learn to separate identity from age without supervision. During training, the
IDENTITY_CHANNELS of the prompt's hidden states therefore contain the traits of the identity in the image. The weights
that read these channels are then zeroed. The resulting U-Net renders any age but no particular identity, and DreamBooth
can store an identity in the zeroed weights.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from diffusers import AutoencoderKL, DDIMScheduler, UNet2DConditionModel
from torch import Tensor
from transformers import CLIPTextModel, CLIPTokenizer

from agespan.demo_data.canvas import FloatArray
from agespan.demo_data.parameters import (
    EYE_COLOURS,
    GLASSES_COLOURS,
    GLASSES_STYLES,
    HAIR_COLOURS,
    HAIRSTYLES,
    CartoonIdentity,
)
from scripts.demo_models.autoencoder import LATENT_CHANNEL_COUNT
from scripts.demo_models.images import (
    MAX_AGE,
    MIN_AGE,
    normalize_images,
    render_aligned_portrait,
    sample_identity,
    stack_images,
)
from scripts.demo_models.text_encoder import (
    HIDDEN_SIZE,
    IDENTITY_CHANNELS,
    UNCONSTRAINED_CHANNELS,
    get_prompt_age_ranges,
    tokenize_prompts,
)
from scripts.demo_models.training import seed_generators, train_model

PORTRAIT_COUNT = 20000
STEP_COUNT = 7500
BATCH_SIZE = 32
TRAIT_PROBABILITY = 0.75
"""The probability that a sample's prompt contains its traits."""
# DreamBooth only approximates the traits, so training varies their scale and adds noise to the attention values.
TRAIT_SCALE_RANGE = (0.7, 1.5)
VALUE_NOISE_SCALE = 0.15

_ENCODING_BATCH_SIZE = 16
_MAX_LOSS_WEIGHT = 30


class EncodedPortraits(NamedTuple):
    """The training samples, one per row."""

    latents: Tensor
    traits: Tensor


class EncodedPrompts(NamedTuple):
    """The prompts of `get_prompt_age_ranges`, one per row."""

    hidden_states: Tensor
    """Zero outside AGE_CHANNELS."""
    trait_mask: Tensor
    """True at the token positions that receive traits."""


def encode_traits(identity: CartoonIdentity) -> list[float]:
    """Return one value per identity channel: one-hot codes of the categorical traits, then the numeric traits."""
    glasses_colour = None if identity.glasses == "none" else identity.glasses_colour
    categorical_traits = [
        (identity.hairstyle, HAIRSTYLES),
        (identity.glasses, GLASSES_STYLES),
        (identity.hair_colour, HAIR_COLOURS),
        (identity.eye_colour, EYE_COLOURS),
        (glasses_colour, GLASSES_COLOURS),
    ]
    one_hot_codes: list[float] = []
    for value, categories in categorical_traits:
        one_hot_codes.extend(2.0 if category == value else 0.0 for category in categories)
    numeric_traits = [value for value in vars(identity).values() if isinstance(value, float)]
    return one_hot_codes + numeric_traits


@torch.no_grad()
def encode_portraits(pipeline_directory: Path, ages: FloatArray, rng: np.random.Generator) -> EncodedPortraits:
    """Render a new identity at each of `ages`, and encode it with the autoencoder in `pipeline_directory`."""
    vae = AutoencoderKL.from_pretrained(pipeline_directory / "vae").float()
    identities = [sample_identity(rng) for _ in ages]
    portraits = [render_aligned_portrait(identity, age, rng) for identity, age in zip(identities, ages, strict=True)]
    latent_batches = []
    for start in range(0, len(portraits), _ENCODING_BATCH_SIZE):
        images = normalize_images(stack_images(portraits[start : start + _ENCODING_BATCH_SIZE]))
        latent_batches.append(vae.encode(images).latent_dist.mean)
    latents = torch.cat(latent_batches) * vae.config.scaling_factor
    traits = torch.tensor([encode_traits(identity) for identity in identities])
    return EncodedPortraits(latents, traits)


@torch.no_grad()
def encode_prompts(pipeline_directory: Path) -> EncodedPrompts:
    """Encode every training prompt with the text encoder in `pipeline_directory`."""
    prompts = list(get_prompt_age_ranges())
    tokenizer = CLIPTokenizer.from_pretrained(pipeline_directory / "tokenizer")
    token_ids, trait_mask = tokenize_prompts(tokenizer, prompts)
    text_encoder = CLIPTextModel.from_pretrained(pipeline_directory / "text_encoder").float()
    hidden_states = text_encoder(token_ids).last_hidden_state
    _zero_non_age_channels(hidden_states)
    trait_mask[prompts.index("")] = False  # The unconditional prompt has no traits.
    return EncodedPrompts(hidden_states, trait_mask)


def train_denoiser(pipeline_directory: Path) -> None:
    """Train the U-Net, and write `unet/` and `scheduler/` to `pipeline_directory`, which must have the other parts."""
    rng = seed_generators(6)
    ages = rng.uniform(MIN_AGE - 0.5, MAX_AGE + 0.5, PORTRAIT_COUNT)
    portraits = encode_portraits(pipeline_directory, ages, rng)
    prompts = encode_prompts(pipeline_directory)
    prompt_weights = _compute_prompt_weights(ages)
    scheduler = _create_scheduler()
    unet = _create_unet(latent_size=portraits.latents.shape[-1])
    cross_attention_layers = [module for name, module in unet.named_modules() if name.endswith("attn2")]
    for layer in cross_attention_layers:
        _add_training_hooks(layer)

    def compute_loss() -> Tensor:
        indices = torch.randint(PORTRAIT_COUNT, (BATCH_SIZE,))
        hidden_states = _sample_conditioning(prompts, prompt_weights[indices], portraits.traits[indices])
        latents = portraits.latents[indices]
        noise = torch.randn_like(latents)
        timesteps = torch.randint(len(scheduler), (BATCH_SIZE,))
        predicted_noise = unet(scheduler.add_noise(latents, noise, timesteps), timesteps, hidden_states).sample
        # The unweighted error is very small at the noisiest timesteps, where the prompt determines the face.
        loss_weights = (1 / scheduler.alphas_cumprod[timesteps]).clamp(max=_MAX_LOSS_WEIGHT)
        sample_losses = (predicted_noise - noise).square().mean(dim=(1, 2, 3))
        return (loss_weights * sample_losses).mean()

    train_model(unet, compute_loss, STEP_COUNT, learning_rate=4e-3)
    for layer in cross_attention_layers:
        _zero_non_age_channels(layer.to_k.weight.data)
        _zero_non_age_channels(layer.to_v.weight.data)
    scheduler.save_pretrained(pipeline_directory / "scheduler")
    unet.half().save_pretrained(pipeline_directory / "unet")


def _create_scheduler() -> DDIMScheduler:
    """Return Stable Diffusion 1.5's noise schedule."""
    return DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
    )


def _create_unet(latent_size: int) -> UNet2DConditionModel:
    return UNet2DConditionModel(
        sample_size=latent_size,
        in_channels=LATENT_CHANNEL_COUNT,
        out_channels=LATENT_CHANNEL_COUNT,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        block_out_channels=(40, 80),
        layers_per_block=1,
        norm_num_groups=2,
        cross_attention_dim=HIDDEN_SIZE,
        attention_head_dim=2,
    )


def _compute_prompt_weights(ages: FloatArray) -> Tensor:
    """Return an (age, prompt) matrix that is 1 where the prompt's age range includes the rounded age, and else 0."""
    min_ages, max_ages = torch.tensor(list(get_prompt_age_ranges().values())).T
    rounded_ages = torch.from_numpy(ages).round()[:, None]
    return ((min_ages <= rounded_ages) & (rounded_ages <= max_ages)).float()


def _sample_conditioning(prompts: EncodedPrompts, prompt_weights: Tensor, traits: Tensor) -> Tensor:
    """Sample a prompt for each row of `prompt_weights`, and return its hidden states with that row's `traits`."""
    prompt_indices = torch.multinomial(prompt_weights, 1)[:, 0]
    has_traits = torch.rand(BATCH_SIZE, 1, 1) < TRAIT_PROBABILITY
    trait_scales = torch.empty(BATCH_SIZE, 1, 1).uniform_(*TRAIT_SCALE_RANGE)
    trait_mask = has_traits & prompts.trait_mask[prompt_indices]
    hidden_states = prompts.hidden_states[prompt_indices]
    hidden_states[..., IDENTITY_CHANNELS] = torch.where(trait_mask, trait_scales * traits[:, None], 0)
    return hidden_states


def _add_training_hooks(cross_attention_layer: Any) -> None:
    """Keep the layer's keys independent of the traits, and add noise to its values.

    DreamBooth is not certain to restore a dependence of the attention weights on the traits.
    """
    key_weight = cross_attention_layer.to_k.weight
    key_weight.data[:, IDENTITY_CHANNELS] = 0
    is_identity_channel = torch.arange(HIDDEN_SIZE) < IDENTITY_CHANNELS.stop
    key_weight.register_hook(lambda gradient: gradient.masked_fill(is_identity_channel, 0))

    def add_value_noise(_module: object, _inputs: object, values: Tensor) -> Tensor:
        return values + VALUE_NOISE_SCALE * torch.randn_like(values[:, :1])

    cross_attention_layer.to_v.register_forward_hook(add_value_noise)


def _zero_non_age_channels(tensor: Tensor) -> None:
    """Zero, in place, every channel outside AGE_CHANNELS on the last axis of `tensor`."""
    tensor[..., IDENTITY_CHANNELS] = 0
    tensor[..., UNCONSTRAINED_CHANNELS] = 0
