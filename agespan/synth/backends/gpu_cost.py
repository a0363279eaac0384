"""The GPU costs that the driver and all backends share, from prototypes at Stable Diffusion 1.5's size on an H100."""

from agespan.config.synthesis import DenoisingSettings, SampleSettings

UNET_PASS_SECONDS = 0.0021
DECODING_SECONDS = 0.01

_CACHED_PASS_FRACTION = 0.4  # The cost of a U-Net pass that reuses deep features, relative to a full one.
_STEERING_PASS_COUNT = 2
_GRADIENT_SECONDS = 2 * DECODING_SECONDS  # The decoder's forward and backward pass.
_COMPILE_SECONDS = 120  # An estimate, for one stage.
_FRACTION_SAVED_BY_COMPILING = 0.2


def count_unet_passes(settings: DenoisingSettings) -> float:
    """Return the cost of denoising one image, in full U-Net passes."""
    sample = settings if isinstance(settings, SampleSettings) else settings.to_sample_settings()
    passes_per_step = 1.0
    if sample.guidance > 1:
        passes_per_step += sample.guided
    if sample.steering:
        passes_per_step += _STEERING_PASS_COUNT
    mean_pass_cost = _CACHED_PASS_FRACTION + (1 - _CACHED_PASS_FRACTION) / sample.deep_every
    return passes_per_step * sample.steps * (1 - sample.head_start) * mean_pass_cost


def count_decoder_gradients(settings: DenoisingSettings) -> float:
    """Return the backward passes through the decoder for one image, in identity guidance and refinement."""
    if not isinstance(settings, SampleSettings):
        return 0
    refinement = settings.refinement
    refinement_count = refinement.steps * sum((refinement.uses_age_estimator, refinement.uses_matcher))
    guidance_count = settings.steps * (1 - settings.head_start) / 2 if settings.identity_guidance else 0
    return refinement_count + guidance_count


def estimate_image_seconds(settings: DenoisingSettings) -> float:
    """Return the seconds to denoise, refine and decode one image."""
    gradient_seconds = count_decoder_gradients(settings) * _GRADIENT_SECONDS
    return count_unet_passes(settings) * UNET_PASS_SECONDS + gradient_seconds + DECODING_SECONDS


def should_compile_for_duration(gpu_seconds: float) -> bool:
    """Return whether compiling a stage that takes `gpu_seconds` in eager mode saves more time than it costs."""
    return gpu_seconds * _FRACTION_SAVED_BY_COMPILING > _COMPILE_SECONDS
