"""Estimate the time that DreamBooth takes, for `--dry-run` and for the decision to compile."""

from agespan.config.recipe import Recipe
from agespan.config.synthesis import DenoisingSettings, PersonalizeSettings
from agespan.synth.backends import gpu_cost
from agespan.synth.backends.cpu_cost import FLOPS_PER_SECOND, CpuTimeEstimator
from agespan.synth.backends.spec import CostEstimate

# Seconds for each image in a training step, measured like those in `gpu_cost`.
_SINGLE_IDENTITY_GPU_SECONDS = 0.0245
_IDENTITY_BATCH_GPU_SECONDS = 0.007

_CPU_STEP_OVERHEAD_SECONDS = 0.025
_TRAINING_COST = 3  # Relative to the forward pass.
_FRACTION_OF_CORRECTIONS_USED = 0.5


def estimate_gpu_cost(recipe: Recipe) -> CostEstimate:
    return CostEstimate(
        _estimate_gpu_training_seconds(recipe.personalize), gpu_cost.estimate_image_seconds(recipe.sample)
    )


def estimate_cpu_cost(recipe: Recipe) -> CostEstimate:
    estimator = CpuTimeEstimator(recipe)
    return CostEstimate(_estimate_cpu_training_seconds(estimator), _estimate_cpu_image_seconds(estimator))


def should_compile_training(settings: PersonalizeSettings, identity_count: int) -> bool:
    """Return whether compiling saves time for a GPU that trains `identity_count` identities."""
    return gpu_cost.should_compile_for_duration(identity_count * _estimate_gpu_training_seconds(settings))


def should_compile_sampling(settings: DenoisingSettings, image_count: int) -> bool:
    """Return whether compiling saves time for a GPU that samples `image_count` images."""
    return gpu_cost.should_compile_for_duration(image_count * gpu_cost.estimate_image_seconds(settings))


def _count_images_per_step(settings: PersonalizeSettings) -> int:
    """Return one identity's images in a step. The prior loss adds a regularization image for each photo."""
    return 2 * settings.batch if settings.losses.prior else settings.batch


def _estimate_gpu_training_seconds(settings: PersonalizeSettings) -> float:
    """Return the seconds to train one identity."""
    is_batched = settings.get_max_identities_per_batch(gpu=True) > 1
    seconds_per_image = _IDENTITY_BATCH_GPU_SECONDS if is_batched else _SINGLE_IDENTITY_GPU_SECONDS
    return settings.steps * _count_images_per_step(settings) * seconds_per_image


def _estimate_cpu_training_seconds(estimator: CpuTimeEstimator) -> float:
    """Return the seconds to train one identity."""
    settings = estimator.recipe.personalize
    step_flops = _count_images_per_step(settings) * _TRAINING_COST * estimator.generator_flops.unet
    if settings.losses.biometric:
        step_flops += settings.batch * estimator.identity_gradient_flops
    return settings.steps * (step_flops / FLOPS_PER_SECOND + _CPU_STEP_OVERHEAD_SECONDS)


def _estimate_cpu_image_seconds(estimator: CpuTimeEstimator) -> float:
    """Return the seconds for one sampled image, with its age corrections and its face analysis."""
    sample = estimator.recipe.sample
    seconds = estimator.estimate_sampling_seconds(sample)
    # An age estimator's gradient is counted like a matcher's, since the decoder dominates both.
    seconds += gpu_cost.count_decoder_gradients(sample) * estimator.identity_gradient_flops / FLOPS_PER_SECOND
    correction_count = sample.corrections * _FRACTION_OF_CORRECTIONS_USED if sample.steering else 0
    return seconds * (1 + correction_count)
