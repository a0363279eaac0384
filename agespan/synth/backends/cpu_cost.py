"""The CPU costs that the driver and all backends share, estimated from the sizes of a recipe's models."""

from dataclasses import dataclass
from functools import cached_property

from agespan.common.storage.paths import get_file_size, parse_path
from agespan.config.recipe import Recipe, is_remote_source
from agespan.config.synthesis import DenoisingSettings
from agespan.synth.backends.gpu_cost import count_unet_passes
from agespan.weights.generator_size import GeneratorFlops, estimate_generator_flops

CPU_ESTIMATE_BASIS = "the models' size and the recipe's steps, at 60 GFLOPS for each core"

# Measured on one AMD EPYC core in float32, with the demo's, the testbed's and Stable Diffusion 1.5's networks.
FLOPS_PER_SECOND = 60e9
_DETECTION_SECONDS_PER_PIXEL = 0.1 / 640**2

_IRESNET_50_FLOPS = 12.6e9
_MATCHER_FLOPS_PER_FILE_BYTE = 50  # A compromise between MobileNets and IResNets.
_INPUT_GRADIENT_COST = 2  # Relative to the forward pass.


@dataclass(frozen=True)
class CpuTimeEstimator:
    """Estimates operation counts, and seconds on one core, for the models of `recipe`."""

    recipe: Recipe

    def estimate_sampling_seconds(self, settings: DenoisingSettings) -> float:
        """Return the seconds to sample one image without identity guidance, and to analyse its face."""
        flops = count_unet_passes(settings) * self.generator_flops.unet + self.generator_flops.decoder
        return flops / FLOPS_PER_SECOND + self.estimate_face_analysis_seconds()

    def estimate_face_analysis_seconds(self) -> float:
        """Return the seconds to detect and embed the face in one image."""
        detection_seconds = self.recipe.models.detector.size**2 * _DETECTION_SECONDS_PER_PIXEL
        return detection_seconds + self._matcher_flops / FLOPS_PER_SECOND

    @cached_property
    def generator_flops(self) -> GeneratorFlops:
        """The operations of one forward pass through each of the generator's networks."""
        return estimate_generator_flops(self.recipe.models.generator.source)

    @property
    def identity_gradient_flops(self) -> float:
        """The operations to decode and embed one latent, and to backpropagate to it."""
        return _INPUT_GRADIENT_COST * (self.generator_flops.decoder + self._matcher_flops)

    @cached_property
    def _matcher_flops(self) -> float:
        """The operations of one forward pass. A matcher that is not a local file is assumed to be IResNet-50."""
        source = self.recipe.models.matcher.source
        if is_remote_source(source) or not parse_path(source).is_file():
            return _IRESNET_50_FLOPS
        return get_file_size(parse_path(source)) * _MATCHER_FLOPS_PER_FILE_BYTE
