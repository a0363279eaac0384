"""Choose the direction and the strength of age steering, so that a sampled image has its target age.

A strength is the magnitude of the steering term relative to the noise. It is positive for older, negative for younger.
"""

import math
from dataclasses import dataclass

from agespan.config.synthesis import PersonalizeSettings, SampleSettings
from agespan.manifests.age_groups import AgeTarget
from agespan.synth.backends.stable_diffusion import prompts
from agespan.synth.backends.stable_diffusion.refinement import AgeInterval
from agespan.synth.backends.stable_diffusion.sampler import SampleRequest

_YEARS_PER_DECADE = 10
# Prompts that are closer in age differ mostly by noise.
_MIN_PROMPT_GAP_YEARS = 10
# Very old faces are rare in a generator's training data, so the direction towards them also changes sex and colour.
_MAX_OLDER_PROMPT_GAP_YEARS = 25

# Corrections, as fractions of `sample.steering`. They are bounded because age estimates are noisy.
_CORRECTION_PER_YEAR = 0.04
_MIN_CORRECTION = 0.15
_MAX_CORRECTION = 0.3

# Refinement continues this far into an age group, as a fraction of its width, since age estimates are noisy.
_GROUP_MARGIN_FRACTION = 0.25


@dataclass(frozen=True)
class AgeSteering:
    """The steering policy for one identity."""

    prompt_settings: PersonalizeSettings
    settings: SampleSettings
    """Its `steering` is the strength for a target ten years above `source_age`."""
    source_age: float
    """The mean age in the identity's source photos."""

    def compute_initial_strength(self, target: AgeTarget) -> float:
        """Return a strength proportional to the square root of the age gap, as the first years need the most."""
        age_gap = self._compute_age_gap(target)
        strength = math.copysign(self.settings.steering * math.sqrt(abs(age_gap) / _YEARS_PER_DECADE), age_gap)
        return strength if age_gap > 0 else strength * self.settings.younger_steering

    def correct_strength(self, strength: float, age_error: float) -> float:
        """Return the strength for the retry of an image that measured `age_error` years too old at `strength`."""
        fraction = min(max(_CORRECTION_PER_YEAR * abs(age_error), _MIN_CORRECTION), _MAX_CORRECTION)
        return strength - math.copysign(self.settings.steering * fraction, age_error)

    def make_sample_request(self, target: AgeTarget, seed: int, strength: float) -> SampleRequest:
        """Return the request for `target`. The sign of `strength` selects the direction, even against `target`."""
        start_age, end_age = self._select_prompt_ages(target, strength)
        start_prompt = prompts.make_class_prompt_for_age(self.prompt_settings, start_age)
        end_prompt = prompts.make_class_prompt_for_age(self.prompt_settings, end_age)
        instance_prompt = prompts.make_instance_prompt(self.prompt_settings, target)
        return SampleRequest(instance_prompt, seed, (start_prompt, end_prompt), abs(strength))

    def compute_age_interval(self, target: AgeTarget) -> AgeInterval:
        """Return the ages of the aged `target`, without a margin at the end that is nearer to `source_age`."""
        min_age = target.age_range[0]
        max_age = target.age_range[-1]
        margin = _GROUP_MARGIN_FRACTION * (max_age - min_age)
        if self._compute_age_gap(target) > 0:
            return AgeInterval(min_age + margin, max_age)
        return AgeInterval(min_age, max_age - margin)

    def _select_prompt_ages(self, target: AgeTarget, strength: float) -> tuple[float, float]:
        """Return the ages in the two steering prompts, whose difference has the sign of `strength`."""
        age_gap = self._compute_age_gap(target)
        if strength <= 0:
            return self.source_age, self.source_age + min(age_gap, -_MIN_PROMPT_GAP_YEARS)
        end_age = self.source_age + min(max(age_gap, _MIN_PROMPT_GAP_YEARS), _MAX_OLDER_PROMPT_GAP_YEARS)
        max_age = self.settings.max_steering_age
        if max_age and end_age > max_age:
            return min(self.source_age, max_age - _MAX_OLDER_PROMPT_GAP_YEARS), max_age
        return self.source_age, end_age

    def _compute_age_gap(self, target: AgeTarget) -> float:
        """Return the signed years from `source_age` to `target`, which is 0 for the unaged target."""
        return (target.age or self.source_age) - self.source_age
