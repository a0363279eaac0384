"""The models of Stable Diffusion 1.x, loaded once and shared by training, sampling and editing."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path
from typing import Self

import diffusers
import torch
import transformers
from diffusers import AutoencoderKL, DDIMScheduler, Transformer2DModel, UNet2DConditionModel
from diffusers.models.resnet import ResnetBlock2D
from packaging.version import Version
from torch import Tensor, nn
from transformers import CLIPTextModel, CLIPTokenizer

from agespan.common.errors import wrap_input_errors
from agespan.manifests.images import Pixels
from agespan.synth.backends.stable_diffusion.single_file import load_single_file_checkpoint
from agespan.torch_utils.conversion import to_frames
from agespan.torch_utils.group_norm import convert_group_norms
from agespan.torch_utils.precision import get_compute_dtype
from agespan.torch_utils.pretrained import load_pretrained_model, load_tokenizer

_VAE_BATCH_SIZE = 4  # The VAE's activations are at full resolution, and a larger batch would set the memory peak.
_UNSUPPORTED_UNET_OPTIONS = ("center_input_sample", "class_embed_type", "time_embedding_act_fn", "encoder_hid_dim_type")
_STANDARD_LATENT_SIZE = 64


@dataclass
class DiffusionComponents:
    """The parts of a generator. Creating it moves them to `device`, in evaluation mode and without gradients."""

    unet: UNet2DConditionModel
    vae: AutoencoderKL
    text_encoder: CLIPTextModel
    tokenizer: CLIPTokenizer
    scheduler: DDIMScheduler
    device: torch.device
    dtype: torch.dtype
    """The dtype of computation. The U-Net and the text encoder stay in float32 until a user of theirs casts them."""

    def __post_init__(self) -> None:
        self.unet.to(self.device, memory_format=torch.channels_last)
        self.vae.to(self.device, memory_format=torch.channels_last).type(self.dtype)
        self.text_encoder.to(self.device)
        for model in (self.unet, self.vae, self.text_encoder):
            model.eval().requires_grad_(False)
            convert_group_norms(model)

    @classmethod
    def from_pretrained(cls, source: Path, device: torch.device, config_directory: Path | None = None) -> Self:
        """Load a diffusers directory or, with `config_directory`, a single-file checkpoint.

        Raise InputError if `source` is not a complete Stable Diffusion 1.x text-to-image model.
        """
        directory = config_directory or source
        with wrap_input_errors(f"Cannot load the generator {source}"):
            if config_directory:
                unet, vae, text_encoder = load_single_file_checkpoint(source, config_directory)
            else:
                unet = load_pretrained_model(UNet2DConditionModel, directory / "unet")
                vae = load_pretrained_model(AutoencoderKL, directory / "vae")
                text_encoder = load_pretrained_model(CLIPTextModel, directory / "text_encoder")
            scheduler = DDIMScheduler.from_pretrained(directory / "scheduler", clip_sample=False, steps_offset=1)
            _check_architecture(unet, scheduler)
            tokenizer = load_tokenizer(directory / "tokenizer")
            _correct_legacy_sample_size(unet)
        return cls(unet, vae, text_encoder, tokenizer, scheduler, device, get_compute_dtype(device))

    @property
    def latent_shape(self) -> tuple[int, int, int]:
        """The channels, height and width of one latent."""
        config = self.unet.config
        return config.in_channels, config.sample_size, config.sample_size

    @property
    def resolution(self) -> int:
        """The side length of an image, in pixels."""
        downsampling_count = len(self.vae.config.block_out_channels) - 1
        return self.unet.config.sample_size * 2**downsampling_count

    def tokenize_prompts(self, prompts: Sequence[str]) -> Tensor:
        """Return the token ids of `prompts` on the device, padded to the text encoder's length."""
        max_length = self.text_encoder.config.max_position_embeddings
        tokens = self.tokenizer(list(prompts), padding="max_length", max_length=max_length, return_tensors="pt")
        return tokens.input_ids.to(self.device)

    @torch.no_grad()
    def encode_images(self, images: Iterable[Pixels]) -> Tensor:
        """Return the latent moments of each image and then of its mirror image, on the CPU: 2N × 2 × `latent_shape`."""
        moments = [torch.empty(0, 2, *self.latent_shape)]
        for batch in batched(images, _VAE_BATCH_SIZE):
            frames = to_frames(batch, self.device)
            frames_and_mirrors = torch.stack([frames, frames.flip(3)], 1).flatten(0, 1)
            moments.append(self.compute_latent_moments(frames_and_mirrors).cpu())
        return torch.cat(moments).contiguous()

    def compute_latent_moments(self, frames: Tensor) -> Tensor:
        """Return the mean and the standard deviation of each frame's latent: N × 2 × `latent_shape`."""
        moments = []
        for batch in frames.to(self.dtype).split(2 * _VAE_BATCH_SIZE):
            distribution = self.vae.encode(batch).latent_dist
            moments.append(torch.stack([distribution.mean, distribution.std], 1))
        return torch.cat(moments).float() * self.vae.config.scaling_factor

    def decode_latents(self, latents: Tensor) -> Tensor:
        """Return float32 RGB frames in about [−1, 1], differentiable with respect to `latents`."""
        batches = (latents / self.vae.config.scaling_factor).to(self.dtype).split(_VAE_BATCH_SIZE)
        return torch.cat([self.vae.decode(batch).sample for batch in batches]).float()


def load_diffusion_components(model_paths: Mapping[str, str], device: torch.device) -> DiffusionComponents:
    """Load the generator among `model_paths`, which has the local path of each model by role."""
    diffusers.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
    config_directory = Path(model_paths["generator_config"]) if "generator_config" in model_paths else None
    return DiffusionComponents.from_pretrained(Path(model_paths["generator"]), device, config_directory)


def get_repeated_blocks(unet: nn.Module) -> list[nn.Module]:
    """Return the blocks to compile. Equal blocks share one compilation, which the whole U-Net would repeat."""
    return [layer for layer in unet.modules() if isinstance(layer, Transformer2DModel | ResnetBlock2D)]


def estimate_clean_latents(noisy_latents: Tensor, noise: Tensor, alpha_bar: Tensor) -> Tensor:
    """Return ẑ₀ = (zₜ − √(1−ᾱₜ)·ε̂) / √ᾱₜ, from the `noisy_latents` zₜ and the predicted `noise` ε̂."""
    return (noisy_latents - (1 - alpha_bar).sqrt() * noise) / alpha_bar.sqrt()


def _check_architecture(unet: UNet2DConditionModel, scheduler: DDIMScheduler) -> None:
    """Raise ValueError for a model that would load, but that `Denoiser` and `Sampler` would run incorrectly."""
    if scheduler.config.prediction_type != "epsilon" or unet.config.in_channels != unet.config.out_channels:
        raise ValueError("it is not a text-to-image Stable Diffusion 1.x model")
    for option in _UNSUPPORTED_UNET_OPTIONS:
        if unet.config.get(option):
            raise ValueError(f"its U-Net sets {option}, which Stable Diffusion 1.x does not")
    if unet.config.addition_embed_type:
        raise ValueError("it needs SDXL's conditioning, and agespan takes Stable Diffusion 1.x")


def _correct_legacy_sample_size(unet: UNet2DConditionModel) -> None:
    """Correct the `sample_size` that diffusers saved before version 0.9, as its pipeline does."""
    is_legacy = Version(unet.config.get("_diffusers_version", "1")).release < (0, 9)
    if is_legacy and unet.config.sample_size < _STANDARD_LATENT_SIZE:
        unet.register_to_config(sample_size=_STANDARD_LATENT_SIZE)
