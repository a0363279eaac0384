"""Comparisons against a reference that loops over all pairs."""

from itertools import combinations, product
from typing import NamedTuple
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agespan.evaluation.statistics import comparison as comparison_module
from agespan.evaluation.statistics import pairs
from agespan.evaluation.statistics.comparison import Comparison
from agespan.evaluation.statistics.pairs import EmbeddedSamples, Pairing
from agespan.evaluation.statistics.rates import DEFAULT_FMRS, ErrorRates
from tests.support.embeddings import IDENTITY_COUNT, create_random_samples


class ReferencePair(NamedTuple):
    probe_indices: set[int]
    score: np.float32


def list_reference_pairs(left, right):
    """Return the genuine pairs and the impostor pairs. If `right` is None, they are the pairs within `left`."""
    left_indices = range(len(left.identity_labels))
    if right is None:
        other_side = left
        index_pairs = combinations(left_indices, 2)
    else:
        other_side = right
        index_pairs = product(left_indices, range(len(right.identity_labels)))
    genuine_pairs = []
    impostor_pairs = []
    for i, j in index_pairs:
        if left.group_labels[i] and left.group_labels[i] == other_side.group_labels[j]:
            continue
        score = left.embeddings[i] @ other_side.embeddings[j]
        probe_indices = {i, j} if right is None else {j}
        if left.identity_labels[i] == other_side.identity_labels[j]:
            genuine_pairs.append(ReferencePair(probe_indices, np.float32(-np.inf) if np.isnan(score) else score))
        elif not np.isnan(score):
            impostor_pairs.append(ReferencePair(probe_indices, score))
    return genuine_pairs, impostor_pairs


def collect_scores(reference_pairs):
    return np.array([pair.score for pair in reference_pairs], np.float32)


def compute_reference_rank_one(genuine_pairs, impostor_pairs):
    def find_best_score(reference_pairs, probe):
        return max((pair.score for pair in reference_pairs if probe in pair.probe_indices), default=-np.inf)

    if not genuine_pairs or not impostor_pairs:
        return None
    probes = {probe for pair in genuine_pairs for probe in pair.probe_indices}
    return np.mean([find_best_score(genuine_pairs, probe) > find_best_score(impostor_pairs, probe) for probe in probes])


@given(
    seed=st.integers(0, 999),
    sample_count=st.sampled_from([0, 1, 5, 40, 90]),
    is_single_set=st.booleans(),
    noise_amplitude=st.sampled_from([0, 1, 30]),
    separation=st.sampled_from([0, 3, 300]),
    pilot_pair_count=st.sampled_from([1, 300, 10**6]),
)
def test_rates_equal_the_reference_for_any_pilot_size(
    seed, sample_count, is_single_set, noise_amplitude, separation, pilot_pair_count
):
    rng = np.random.default_rng(seed)
    left = create_random_samples(rng, sample_count, noise_amplitude, separation)
    right = None if is_single_set else create_random_samples(rng, 33, noise_amplitude, separation)
    genuine_pairs, impostor_pairs = list_reference_pairs(left, right)
    expected = ErrorRates.from_scores(collect_scores(genuine_pairs), collect_scores(impostor_pairs))

    with patch.object(comparison_module, "PILOT_PAIR_COUNT", pilot_pair_count), patch.object(pairs, "_TILE_SIZE", 16):
        comparison = Comparison(Pairing(left, right, IDENTITY_COUNT))
        eer, _ = comparison.compute_eers()
    rank_one, _ = comparison.compute_rank_one_rates()

    assert eer == expected.compute_eer()
    assert rank_one == compute_reference_rank_one(genuine_pairs, impostor_pairs)
    assert comparison.rates.genuine_scores.tolist() == expected.genuine_scores.tolist()
    assert comparison.rates.impostor_pair_count == len(impostor_pairs)
    for fmr in DEFAULT_FMRS:
        assert comparison.rates.compute_operating_point(fmr) == expected.compute_operating_point(fmr)


@pytest.fixture(scope="module")
def large_comparison():
    """A comparison with more impostor pairs than the pilot pass takes."""
    embeddings = np.random.default_rng(0).normal(size=(4000, 8)).astype(np.float32)
    identity_labels = np.arange(4000) // 4
    samples = EmbeddedSamples(embeddings, identity_labels, np.zeros_like(identity_labels))
    return Comparison(Pairing(samples, None, 1000))


@pytest.fixture(scope="module")
def impostor_scores(large_comparison):
    samples = large_comparison.pairing.left
    return (samples.embeddings @ samples.embeddings.T)[samples.identity_labels[:, None] < samples.identity_labels]


def test_large_comparison_keeps_few_impostor_scores(large_comparison, impostor_scores):
    assert len(large_comparison.top_impostor_pairs.scores) < 0.02 * len(impostor_scores)


def test_large_comparison_has_the_threshold_of_all_scores(large_comparison, impostor_scores):
    threshold = large_comparison.rates.compute_operating_point(0.01).threshold
    assert threshold == pytest.approx(np.quantile(impostor_scores, 0.99), abs=1e-4)


def test_det_curve_of_large_comparison_reaches_high_fmrs(large_comparison):
    max_fmr, _ = large_comparison.compute_det_curve()[-1]
    assert max_fmr > 0.9
