"""Load a matcher from torch weights, which are a checkpoint file or a timm directory."""

from pathlib import Path

import torch

from agespan.biometrics.networks.adapter import MatcherAdapter
from agespan.biometrics.networks.from_checkpoint import load_checkpoint_matcher
from agespan.config.models import CropModelSettings


def load_torch_matcher(settings: CropModelSettings) -> MatcherAdapter:
    """Load `settings.source` on the CPU. Raise ValueError if it is incomplete or has an unsupported architecture."""
    with torch.random.fork_rng(devices=[]):  # Initializing layers must not advance the caller's random generator.
        if not Path(settings.source).is_dir():
            return load_checkpoint_matcher(settings)
        from agespan.biometrics.networks.from_timm import load_timm_matcher  # timm takes seconds to import.

        return load_timm_matcher(settings)
