"""Count the operations and tensor bytes of full-size recipes, with no GPU and no weights: python -m bench.arithmetic

These are counts, not timings. A GPU needs more memory: for its context, its allocator's gaps and cuDNN's workspaces.
"""

from collections.abc import Callable, Iterable
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.distributed._tools.mem_tracker import MemTracker
from torch.utils import flop_counter

from agespan.config.recipe import load_recipe
from agespan.synth.backends.dreambooth.trainer import DreamBoothBatch, DreamBoothTrainer
from agespan.synth.backends.stable_diffusion.denoiser import Denoiser
from agespan.synth.backends.stable_diffusion.pipeline import DiffusionComponents
from agespan.torch_utils.flat_parameters import FlatParameters
from bench.networks import create_full_size_pipeline

_BYTES_PER_GIB = 2**30
_SAFETY_CHECKER_BYTES = 4 * 303_981_588
_CPU_ATTENTION_OPERATOR = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

# The dimensions of Stable Diffusion 1.5.
_LATENT_SHAPE = (4, 64, 64)
_TOKEN_COUNT = 77
_TEXT_EMBEDDING_SIZE = 768
_TIMESTEP_COUNT = 1000


def _count_gigaflops(operation: Callable[[], object]) -> float:
    def count_attention_flops(query: Any, key: Any, value: Any, *_: object, **__: object) -> int:
        return flop_counter.sdpa_flop_count(query, key, value)

    formulas = {_CPU_ATTENTION_OPERATOR: count_attention_flops}
    with flop_counter.FlopCounterMode(display=False, custom_mapping=formulas) as counter:
        operation()
    return counter.get_total_flops() / 1e9


def _measure_peak_gib(operation: Callable[[], object], weights: list[Tensor]) -> float:
    """Return the peak size of the tensors that `operation` creates, excluding views of `weights`."""
    tracker: Any = MemTracker()
    tracker._mod_tracker.register_user_hooks = lambda *_: None  # Its hooks reject a module that runs twice.
    tracker.track_external(*weights)
    baseline_gib = _read_tracked_gib(tracker, "current")
    with tracker:
        operation()
    return _read_tracked_gib(tracker, "peak") - baseline_gib


def _read_tracked_gib(tracker: Any, snapshot_type: str) -> float:
    return sum(device["Total"] for device in tracker.get_tracker_snapshot(snapshot_type).values()) / _BYTES_PER_GIB


def _compute_size_gib(tensors: Iterable[Tensor]) -> float:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors) / _BYTES_PER_GIB


def _print_preset_counts(preset: str, pipeline: Any) -> None:
    """Print the memory that `preset` needs with the fake tensors of `pipeline` and, for `fast`, its operations."""
    components = DiffusionComponents(
        pipeline.unet,
        pipeline.vae,
        pipeline.text_encoder,
        pipeline.tokenizer,
        pipeline.scheduler,
        torch.device("cpu"),
        torch.bfloat16,
    )
    denoiser = Denoiser(components)
    with patch.object(components, "tokenize_prompts", lambda prompts: torch.zeros(len(prompts), _TOKEN_COUNT).long()):
        trainer = DreamBoothTrainer(components, load_recipe(preset).personalize, {})
    parameters = trainer.strategy.reset_parameters(1)
    models = (components.unet, components.vae, components.text_encoder, denoiser.unet, denoiser.text_encoder)
    weights = [weight for model in models for weight in model.parameters()]
    weight_gib = _compute_size_gib(weights) + _SAFETY_CHECKER_BYTES / _BYTES_PER_GIB
    print(f"{preset}: {weight_gib:.1f} GiB of weights, the safety checker's included")
    print(f"  training an identity: {_measure_training_gib(trainer, parameters, weights):.1f} GiB more")

    with torch.no_grad():
        latent = torch.zeros(1, *_LATENT_SHAPE)
        timestep = torch.tensor(_TIMESTEP_COUNT // 2)
        context = torch.zeros(2, _TOKEN_COUNT, _TEXT_EMBEDDING_SIZE, dtype=torch.bfloat16)
        sampling_gib = _measure_peak_gib(lambda: denoiser.predict_noise(latent, timestep, context), weights)
        decoding_gib = _measure_peak_gib(lambda: components.decode_latents(latent), weights)
        print(f"  sampling an image: {sampling_gib:.2f} GiB more; decoding one: {decoding_gib:.2f} GiB more")
        if preset == "fast":
            _print_unet_gigaflops(denoiser, latent, timestep, context)


def _measure_training_gib(trainer: DreamBoothTrainer, parameters: FlatParameters, weights: list[Tensor]) -> float:
    """Return the size of the optimizer's state plus the peak of one step, for one identity."""
    trainer._regularization_means = torch.zeros(1, *_LATENT_SHAPE)
    latents = torch.zeros(1, 2, *_LATENT_SHAPE)
    indices = torch.zeros(1, 2, dtype=torch.long)
    negative_indices = torch.zeros(1, 16, dtype=torch.long)
    batch = DreamBoothBatch(latents, latents, indices, indices, negative_indices, torch.zeros(1, 0))
    optimizer_gib = 3 * _compute_size_gib([parameters.master])  # The master weights and Adam's two moments.
    step_gib = _measure_peak_gib(lambda: parameters.compute_gradients(trainer.compute_losses(batch).sum()), weights)
    return optimizer_gib + step_gib


def _print_unet_gigaflops(denoiser: Denoiser, latent: Tensor, timestep: Tensor, context: Tensor) -> None:
    """Print the operations of one denoising step with each of the denoiser's optimizations."""
    deep_features = denoiser.predict_noise(latent, timestep, context).deep_features
    prompt_projections = [
        layer for name, layer in denoiser.unet.named_modules() if name.endswith(("attn2.to_k", "attn2.to_v"))
    ]
    operations: dict[str, Callable[[], object]] = {
        "the stock U-Net, for each prompt": lambda: denoiser.predict_noise(latent, timestep, context[:1]),
        "  its prompt's keys and values": lambda: [layer(context[:1]) for layer in prompt_projections],
        "guided, with shared layers": lambda: denoiser.predict_noise(latent, timestep, context),
        "guided, with reused deep features": lambda: denoiser.predict_noise(latent, timestep, context, deep_features),
    }
    for description, operation in operations.items():
        print(f"GFLOP of {description}: {_count_gigaflops(operation):.0f}")


def _replace_tensors(model: nn.Module, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
    """Substitute for `nn.Module._apply`, whose conversion in place fake tensors do not support."""
    for layer in model.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, nn.Parameter(convert(weight.detach()), weight.requires_grad))
        for name, buffer in list(layer.named_buffers(recurse=False)):
            setattr(layer, name, convert(buffer))
    return model


def main() -> None:
    for preset in ("paper", "fast"):
        with torch.device("meta"):
            pipeline = create_full_size_pipeline()
        with FakeTensorMode(allow_non_fake_inputs=True), patch.object(nn.Module, "_apply", _replace_tensors):
            for model in (pipeline.unet, pipeline.vae, pipeline.text_encoder):
                model._apply(lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype))
            pipeline.scheduler.alphas_cumprod = torch.empty(_TIMESTEP_COUNT)
            _print_preset_counts(preset, pipeline)


if __name__ == "__main__":
    main()
