"""Rates including and excluding failures to acquire, against references that loop over pairs and thresholds."""

from itertools import combinations, product
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agespan.evaluation.fixed_pairs import PairBenchmark
from agespan.evaluation.statistics import bootstrap, comparison, pairs
from agespan.evaluation.statistics.comparison import Comparison
from agespan.evaluation.statistics.pairs import Pairing
from agespan.evaluation.statistics.summary import ComparisonSummary
from tests.support.embeddings import IDENTITY_COUNT, create_random_samples

NO_PILOT_PAIR_COUNT = 10**6


def list_reference_eers(genuine, impostor):
    """Return every acceptable EER, since several thresholds can bring the rates equally close."""
    if not len(genuine) or not len(impostor):
        return [None]
    thresholds = {*genuine[np.isfinite(genuine)], *impostor, np.inf}
    rates = [(np.mean(impostor >= threshold), np.mean(genuine < threshold)) for threshold in thresholds]
    min_gap = min(abs(fmr - fnmr) for fmr, fnmr in rates)
    return [pytest.approx((fmr + fnmr) / 2) for fmr, fnmr in rates if abs(fmr - fnmr) <= min_gap + 1e-12]


def compute_reference_fnmr(genuine, impostor):
    """Return the FNMR at an FMR of 1%."""
    if not len(genuine) or len(impostor) < 100:
        return None
    highest_rejected_score = np.sort(impostor)[-1 - len(impostor) // 100]
    return pytest.approx(np.mean(genuine <= highest_rejected_score))


def compute_reference_accuracy(scores, is_genuine, fold_indices):
    """Return the mean accuracy of the folds that have an acquired pair."""

    def compute_accuracy(selection, threshold):
        return np.mean((scores[selection] >= threshold) == is_genuine[selection])

    accuracies = []
    is_acquired = ~np.isnan(scores)
    for fold in np.unique(fold_indices[is_acquired]):
        is_training = is_acquired & (fold_indices != fold)
        distinct_scores = np.unique(scores[is_training])[::-1]
        best_threshold = np.inf
        if len(distinct_scores):
            thresholds = [np.inf, *(distinct_scores[:-1] + distinct_scores[1:]) / 2, -np.inf]
            best_threshold = thresholds[np.argmax([compute_accuracy(is_training, value) for value in thresholds])]
        accuracies.append(compute_accuracy(is_acquired & (fold_indices == fold), best_threshold))
    return pytest.approx(np.mean(accuracies)) if accuracies else None


def list_scores(left, right):
    """Return the genuine and the impostor scores, with NaN for a failure to acquire."""
    left_indices = range(len(left.identity_labels))
    if right is None:
        right = left
        index_pairs = combinations(left_indices, 2)
    else:
        index_pairs = product(left_indices, range(len(right.identity_labels)))
    genuine = []
    impostor = []
    for i, j in index_pairs:
        if not left.group_labels[i] or left.group_labels[i] != right.group_labels[j]:
            scores = genuine if left.identity_labels[i] == right.identity_labels[j] else impostor
            scores.append(left.embeddings[i] @ right.embeddings[j])
    return np.array(genuine), np.array(impostor)


def drop_failures(scores):
    return scores[~np.isnan(scores)]


def convert_failures_to_non_matches(scores):
    return np.where(np.isnan(scores), -np.inf, scores)


@st.composite
def generate_sides(draw):
    """Return the left samples of a pairing, with extra failures to acquire, and its right samples or None."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    separation = draw(st.sampled_from([0, 3, 300]))
    failure_rate = draw(st.sampled_from([0, 0.3, 0.9]))
    left_count = draw(st.sampled_from([1, 6, 45]))
    left = create_random_samples(rng, left_count, 3, separation)
    right = create_random_samples(rng, 20, 3, separation)
    left.embeddings[rng.random(left_count) < failure_rate] = np.nan
    return left, right if draw(st.booleans()) else None


def summarize_pairs(left, right, pilot_pair_count=NO_PILOT_PAIR_COUNT):
    with (
        patch.object(comparison, "PILOT_PAIR_COUNT", pilot_pair_count),
        patch.object(bootstrap, "REPLICATE_COUNT", 20),
        patch.multiple(pairs, _TILE_SIZE=4, _CHUNK_PAIR_COUNT=32),
    ):
        return ComparisonSummary(Comparison(Pairing(left, right, IDENTITY_COUNT)), seed=0)


def compute_points(summary, selection=None):
    return summary.describe_operating_points(summary.estimate_fnmrs(selection))


@settings(max_examples=50)
@given(generate_sides(), st.sampled_from([1, 200, NO_PILOT_PAIR_COUNT]))
def test_all_pair_rates_equal_the_reference(sides, pilot_pair_count):
    all_genuine, all_impostor = list_scores(*sides)
    impostor = drop_failures(all_impostor)
    summary = summarize_pairs(*sides, pilot_pair_count)
    for metrics, selection, genuine in (
        (summary.metrics, None, convert_failures_to_non_matches(all_genuine)),
        (summary.metrics_excluding_fta, summary.is_acquired, drop_failures(all_genuine)),
    ):
        assert metrics["genuine_pairs"] == len(genuine)
        assert metrics["eer"] in list_reference_eers(genuine, impostor)
        assert compute_points(summary, selection)[0]["fnmr"] == compute_reference_fnmr(genuine, impostor)


@settings(max_examples=30)
@given(generate_sides())
def test_excluding_failures_equals_measuring_only_the_acquired_samples(sides):
    summary = summarize_pairs(*sides)
    expected = summarize_pairs(*(None if side is None else side[side.is_acquired] for side in sides))
    assert summary.metrics_excluding_fta.items() <= expected.metrics.items()
    assert compute_points(summary, summary.is_acquired) == compute_points(expected)


def test_both_eers_share_one_further_pass():
    pairing = Pairing(create_random_samples(np.random.default_rng(0), 400, 30, 40), None, IDENTITY_COUNT)
    with patch.object(comparison, "PILOT_PAIR_COUNT", 40_000):
        large_comparison = Comparison(pairing)
    with patch.object(pairing, "map_tile_rows", wraps=pairing.map_tile_rows) as map_tile_rows:
        eer, eer_excluding_fta = large_comparison.compute_eers()
    assert eer > eer_excluding_fta > 0.1
    assert map_tile_rows.call_count == 1


@settings(max_examples=30)
@given(st.integers(0, 999), st.sampled_from([0, 0.2, 0.85, 1]))
def test_fixed_pair_rates_equal_the_reference(seed, failure_rate):
    rng = np.random.default_rng(seed)
    embeddings = rng.integers(-2, 3, (80, 4)).astype(np.float32)
    has_failed = rng.random(80) < failure_rate
    embeddings[has_failed] = np.nan
    pair_indices = rng.integers(80, size=(400, 2))
    is_genuine = rng.random(400) < 0.4
    benchmark = PairBenchmark([None if failed else b"image" for failed in has_failed], None, pair_indices, is_genuine)

    rates = benchmark.evaluate_matchers({"first": embeddings, "second": embeddings})["matchers"]["second"]

    scores = np.array([embeddings[i] @ embeddings[j] for i, j in pair_indices])
    genuine = drop_failures(scores[is_genuine])
    impostor = drop_failures(scores[~is_genuine])
    assert rates["eer"] in list_reference_eers(convert_failures_to_non_matches(scores[is_genuine]), impostor)
    assert rates["failed_genuine_pairs"] == is_genuine.sum() - len(genuine)
    assert rates["excluding_fta"]["eer"] in list_reference_eers(genuine, impostor)
    assert rates["excluding_fta"]["points"][0]["fnmr"] == compute_reference_fnmr(genuine, impostor)
    assert rates["excluding_fta"]["accuracy"] == compute_reference_accuracy(scores, is_genuine, np.arange(400) // 40)
