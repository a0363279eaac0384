"""K-fold accuracy against a reference that tries every threshold."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agespan.evaluation.statistics.folds import compute_kfold_accuracy

SCORES = st.integers(-4, 4).map(float) | st.just(-np.inf)


def count_correct_pairs(pairs, threshold):
    return sum((score >= threshold) == is_genuine for score, is_genuine in pairs)


def find_reference_threshold(pairs):
    distinct_scores = sorted({score for score, _ in pairs} - {-np.inf})
    thresholds = [-1e9, *((lower + upper) / 2 for lower, upper in pairwise(distinct_scores)), np.inf]
    return max(thresholds, key=lambda threshold: (count_correct_pairs(pairs, threshold), threshold))


def list_reference_accuracies(pairs, fold_count):
    min_fold_size, long_fold_count = divmod(len(pairs), fold_count)
    accuracies = []
    start = 0
    for fold in range(fold_count):
        fold_size = min_fold_size + 1 if fold < long_fold_count else min_fold_size
        stop = start + fold_size
        threshold = find_reference_threshold(pairs[:start] + pairs[stop:])
        accuracies.append(count_correct_pairs(pairs[start:stop], threshold) / fold_size)
        start = stop
    return accuracies


@given(st.lists(st.tuples(SCORES, st.booleans()), min_size=10, max_size=45), st.integers(2, 10))
def test_accuracy_equals_the_reference(pairs, fold_count):
    scores, is_genuine = zip(*pairs, strict=True)
    expected = list_reference_accuracies(pairs, fold_count)
    result = compute_kfold_accuracy(scores, is_genuine, fold_count)
    assert result == {"accuracy": np.mean(expected), "deviation": np.std(expected), "fold_accuracies": expected}


def test_threshold_separates_adjacent_floats():
    assert compute_kfold_accuracy([np.nextafter(0.5, 1), 0.5] * 10, [True, False] * 10)["accuracy"] == 1


def test_failure_to_acquire_never_matches():
    assert compute_kfold_accuracy([0.5] * 9 + [-np.inf], [True] * 10)["fold_accuracies"] == [1] * 9 + [0]


@pytest.mark.parametrize(
    ("scores", "label_count"), [([0] * 9, 9), ([0] * 10, 11), ([np.nan] * 10, 10), ([np.inf] * 10, 10)]
)
def test_invalid_arguments_are_rejected(scores, label_count):
    with pytest.raises(ValueError, match="pair"):
        compute_kfold_accuracy(scores, [True] * label_count)
