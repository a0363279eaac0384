from itertools import combinations

import numpy as np
import pytest

from agespan.synth.worker.dataset_metrics import compute_mean_cosine


@pytest.mark.parametrize("vector_count", [2, 30])
def test_mean_cosine_equals_mean_over_all_pairs(vector_count):
    vectors = np.random.default_rng(0).normal(size=(vector_count, 8)).astype(np.float32)
    expected = np.mean([first @ second for first, second in combinations(vectors, 2)])
    assert compute_mean_cosine(vectors) == pytest.approx(expected, abs=1e-6)
