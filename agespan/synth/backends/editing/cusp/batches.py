"""Sample an editor's training batches.

A batch depends only on the seed and the step, so neither the worker count nor an interruption changes it.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from agespan.config.editing import MAX_BLUR_SIGMA, EditorSettings
from agespan.manifests.images import Pixels
from agespan.manifests.shard_index import ShardIndex
from agespan.synth.backends.editing.cusp.generator import AGE_CLASS_COUNT
from agespan.synth.backends.editing.cusp.losses import EditorBatch

_SEED_LIMIT = 2**31
_DECODER_PASS_COUNT = 3


class EditorBatchDataset(torch.utils.data.Dataset[EditorBatch]):
    """Maps a step number to the `rank_slice` of that step's batch."""

    def __init__(self, faces: ShardIndex, settings: EditorSettings, seed: int, rank_slice: slice) -> None:
        self._faces = faces
        self._settings = settings
        self._seed = seed
        self._rank_slice = rank_slice
        self._ages = faces.ages.round().astype(int)
        self._target_probabilities = _compute_target_probabilities(self._ages)

    def __getitem__(self, step: int) -> EditorBatch:
        # Each sample has a separate random generator, so a rank draws only the values of its slice.
        sample_seeds = np.random.default_rng([self._seed, step]).integers(_SEED_LIMIT, size=self._settings.batch)
        rngs = [np.random.default_rng(seed) for seed in sample_seeds[self._rank_slice]]

        face_indices = [int(rng.integers(len(self._ages))) for rng in rngs]
        images = self._faces.read_images(face_indices)
        flipped_images = [_flip_randomly(image, rng) for image, rng in zip(images, rngs, strict=True)]
        frames = np.stack(flipped_images).transpose(0, 3, 1, 2) / np.float32(127.5) - 1
        source_ages = self._ages[face_indices]
        target_ages = [
            rng.choice(AGE_CLASS_COUNT, p=self._target_probabilities[source_age])
            for source_age, rng in zip(source_ages, rngs, strict=True)
        ]
        blur_sigmas = [MAX_BLUR_SIGMA * rng.random((_DECODER_PASS_COUNT, 2), np.float32) for rng in rngs]
        size = self._settings.size
        noise = [rng.standard_normal((_DECODER_PASS_COUNT, 2, size, size), np.float32) for rng in rngs]
        return EditorBatch(
            frames=torch.from_numpy(frames),
            source_ages=torch.from_numpy(source_ages),
            target_ages=torch.from_numpy(np.array(target_ages)),
            blur_sigmas=torch.from_numpy(np.stack(blur_sigmas, axis=1)),
            noise=torch.from_numpy(np.stack(noise, axis=1)),
        )


def _compute_target_probabilities(training_ages: NDArray[np.int_]) -> NDArray[np.float64]:
    """Return the probability of each target age (column) for each source age (row).

    It grows with the distance between them, and is 0 for an age of which the discriminator sees no real frame.
    """
    class_ages = np.arange(AGE_CLASS_COUNT)
    age_gaps = np.abs(class_ages - class_ages[:, None])
    has_training_frames = np.bincount(training_ages, minlength=AGE_CLASS_COUNT) > 0
    weights = np.where(has_training_frames, age_gaps + 1, 0)
    return weights / weights.sum(1, keepdims=True)


def _flip_randomly(image: Pixels, rng: np.random.Generator) -> Pixels:
    """Mirror `image` horizontally with probability 0.5."""
    column_step = rng.choice((1, -1))
    return image[:, ::column_step]
