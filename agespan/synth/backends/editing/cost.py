"""Estimate the time of one edit, for `--dry-run` and for the decision to compile. CPU times include face analysis."""

from agespan.config.editing import ArchitectureSettings, EditSettings
from agespan.config.recipe import Recipe
from agespan.synth.backends.cpu_cost import FLOPS_PER_SECOND, CpuTimeEstimator
from agespan.synth.backends.gpu_cost import DECODING_SECONDS, UNET_PASS_SECONDS, should_compile_for_duration

NETWORK_GPU_SECONDS = DECODING_SECONDS  # Not measured: the CUSP network is assumed to cost one decoding.

_DEFAULT_NETWORK_CPU_SECONDS = 1.5  # Measured like the figures in `cpu_cost`.
_UNET_PASSES_PER_STEP = 3
_DECODINGS_PER_GUIDED_STEP = 3


def estimate_diffusion_gpu_seconds(settings: EditSettings) -> float:
    guided_step_count = (settings.steps + 1) // 2 if settings.identity_guidance else 0
    denoising_seconds = _UNET_PASSES_PER_STEP * settings.steps * UNET_PASS_SECONDS
    guidance_seconds = _DECODINGS_PER_GUIDED_STEP * guided_step_count * DECODING_SECONDS
    return DECODING_SECONDS + (denoising_seconds + guidance_seconds)


def estimate_diffusion_cpu_seconds(recipe: Recipe) -> float:
    estimator = CpuTimeEstimator(recipe)
    generator_flops = estimator.generator_flops
    flops = _UNET_PASSES_PER_STEP * recipe.edit.steps * generator_flops.unet + generator_flops.decoder
    if recipe.edit.identity_guidance:
        flops += recipe.edit.steps / 2 * estimator.identity_gradient_flops
    return flops / FLOPS_PER_SECOND + estimator.estimate_face_analysis_seconds()


def estimate_network_cpu_seconds(recipe: Recipe) -> float:
    default = ArchitectureSettings()
    scale = recipe.editor.size * recipe.editor.width / (default.size * default.width)
    return _DEFAULT_NETWORK_CPU_SECONDS * scale**2 + CpuTimeEstimator(recipe).estimate_face_analysis_seconds()


def should_compile_editing(settings: EditSettings, edit_count: int) -> bool:
    """Return whether compiling saves time for a GPU that makes `edit_count` diffusion edits."""
    return should_compile_for_duration(edit_count * estimate_diffusion_gpu_seconds(settings))
