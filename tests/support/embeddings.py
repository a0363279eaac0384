"""Random embeddings with identity labels."""

import numpy as np

from agespan.evaluation.statistics.pairs import EmbeddedSamples

IDENTITY_COUNT = 9

_FAILURE_TO_ACQUIRE_RATE = 0.1
_GROUP_COUNT = 4


def create_random_samples(rng, sample_count, noise_amplitude, separation):
    """Return samples whose embeddings are small integers, so that similarities are exact and ties are frequent.

    An embedding is `separation` on its identity's axis, plus uniform noise up to `noise_amplitude` on every axis.
    About a tenth of the embeddings are NaN, which means that no face was detected.
    """
    identity_labels = rng.integers(0, IDENTITY_COUNT, sample_count)
    centres = separation * np.eye(IDENTITY_COUNT)[identity_labels]
    noise = rng.integers(-noise_amplitude, noise_amplitude + 1, centres.shape)
    embeddings = (noise + centres).astype(np.float32)
    embeddings[rng.random(sample_count) < _FAILURE_TO_ACQUIRE_RATE] = np.nan
    group_labels = rng.integers(0, _GROUP_COUNT, sample_count)
    return EmbeddedSamples(embeddings, identity_labels, group_labels)
