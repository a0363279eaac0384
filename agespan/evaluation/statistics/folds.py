"""Compute verification accuracy under LFW's protocol: each fold uses the threshold that is best on the other folds."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from agespan.evaluation.statistics.results import KFoldAccuracy


def compute_kfold_accuracy(
    scores: ArrayLike, is_genuine: ArrayLike, fold_count: int = 10, *, exclude_fta: bool = False
) -> KFoldAccuracy:
    """Return the accuracy on `fold_count` contiguous folds, of which the longer ones come first.

    A pair with a failure to acquire scores −∞ and never matches. With `exclude_fta`, such pairs are dropped from
    their folds, and a fold with no other pair has the accuracy None.
    """
    pair_scores = np.asarray(scores, np.float64)
    labels = np.asarray(is_genuine, np.bool_)
    if pair_scores.ndim != 1 or pair_scores.shape != labels.shape or not (pair_scores < np.inf).all():
        raise ValueError("Each pair needs one label, and one score that is finite or −∞.")
    if not 2 <= fold_count <= len(pair_scores):
        raise ValueError(f"Cannot make {fold_count} folds of {len(pair_scores)} pairs.")
    fold_accuracies: list[float | None] = []
    for fold in np.array_split(np.arange(len(pair_scores)), fold_count):
        threshold = _find_best_threshold(np.delete(pair_scores, fold), np.delete(labels, fold))
        test_indices = fold[np.isfinite(pair_scores[fold])] if exclude_fta else fold
        is_correct = (pair_scores[test_indices] >= threshold) == labels[test_indices]
        fold_accuracies.append(float(is_correct.mean()) if len(test_indices) else None)
    accuracies = [accuracy for accuracy in fold_accuracies if accuracy is not None]
    # The deviation divides by the number of folds, as insightface's does.
    return {
        "accuracy": float(np.mean(accuracies)) if accuracies else None,
        "deviation": float(np.std(accuracies)) if accuracies else None,
        "fold_accuracies": fold_accuracies,
    }


def _find_best_threshold(scores: NDArray[np.float64], is_genuine: NDArray[np.bool_]) -> float:
    """Return the most accurate threshold, midway between two scores. A tie goes to the highest, as in insightface."""
    is_acquired = np.isfinite(scores)
    negated_scores, score_ranks = np.unique(-scores[is_acquired], return_inverse=True)
    distinct_scores = -negated_scores  # In descending order.
    # Accepting a score adds a correct decision for each of its genuine pairs, and removes one for each impostor pair.
    accuracy_gains = np.bincount(score_ranks, np.where(is_genuine[is_acquired], 1, -1))
    accepted_count = int(np.argmax(np.r_[0, np.cumsum(accuracy_gains)]))
    if accepted_count == 0:
        return np.inf
    if accepted_count == len(distinct_scores):
        return float(np.finfo(np.float64).min)
    lowest_accepted = distinct_scores[accepted_count - 1]
    highest_rejected = distinct_scores[accepted_count]
    midpoint = lowest_accepted / 2 + highest_rejected / 2
    return float(max(midpoint, np.nextafter(highest_rejected, np.inf)))  # Adjacent floats have no midpoint.
