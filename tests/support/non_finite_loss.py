"""Run `agespan` with real workers that replace one identity's encoded photos with NaN.

python -m tests.support.non_finite_loss PERSONALIZE_SEED run PHOTOS --out DIRECTORY …
"""

import math
import sys
from functools import partial
from unittest.mock import patch

from agespan.synth.worker import tasks


def start_faulty_worker(faulty_seed, config):
    """Start a real worker, and patch its process so that the identity trained with `faulty_seed` has a NaN loss."""
    from agespan.synth.backends.dreambooth.trainer import DreamBoothTrainer  # The driver need not import diffusers.

    train_identities = DreamBoothTrainer.train_identities

    def train_with_nan_latents(trainer, identities, seeds, exclusive_gpu):
        if faulty_seed in seeds:
            identities = [identity._replace(latents=identity.latents * math.nan) for identity in identities]
        return train_identities(trainer, identities, seeds, exclusive_gpu)

    DreamBoothTrainer.train_identities = train_with_nan_latents
    return tasks.start_worker(config)  # Only the driver's process has patched this function.


def main():
    from agespan.cli import app

    faulty_seed, *arguments = sys.argv[1:]
    with patch.object(tasks, "start_worker", partial(start_faulty_worker, int(faulty_seed))):
        app(arguments, "agespan")


if __name__ == "__main__":
    main()
