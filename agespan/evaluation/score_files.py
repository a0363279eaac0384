"""Compute error rates from a file of genuine scores and a file of impostor scores."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from agespan.common.errors import InputError
from agespan.common.storage.paths import PathLikeOrUrl, resolve_path
from agespan.evaluation.results import MetricsResult, ScoreRates
from agespan.evaluation.statistics.rates import ErrorRates, make_fta_fields
from agespan.manifests.formats.scores import FAILURE_SCORE, read_scores, remove_failure_scores

_CHANCE_EER = 0.5


def evaluate_score_files(
    genuine_path: PathLikeOrUrl, impostor_path: PathLikeOrUrl, fmrs: Sequence[float], *, is_distance: bool
) -> MetricsResult:
    """Return the EER and the operating point at each of `fmrs`. With `is_distance`, lower scores are better matches.

    Raise InputError if a file is invalid, or has only failures to acquire.
    """
    genuine_scores, impostor_scores, failure_count = remove_failure_scores(
        read_scores(resolve_path(genuine_path)), read_scores(resolve_path(impostor_path)), distance=is_distance
    )
    for path, scores in ((genuine_path, genuine_scores), (impostor_path, impostor_scores)):
        if not len(scores):
            raise InputError(f"Every score in {path} is {FAILURE_SCORE}, which marks a failure to acquire.")
        if is_distance:
            np.negative(scores, out=scores)
    acquired_rates = ErrorRates.from_scores(genuine_scores, impostor_scores)
    failure_scores = np.full(failure_count, -np.inf)
    rates = replace(acquired_rates, genuine_scores=np.append(failure_scores, acquired_rates.genuine_scores))
    including_fta = _describe_rates(rates, fmrs, is_distance=is_distance)
    excluding_fta = _describe_rates(acquired_rates, fmrs, is_distance=is_distance)
    return {
        **including_fta,
        **make_fta_fields(including_fta, excluding_fta),
        "impostor_pairs": rates.impostor_pair_count,
        "notes": _list_notes(rates, excluding_fta["eer"], is_distance=is_distance),
    }


def _describe_rates(rates: ErrorRates, fmrs: Sequence[float], *, is_distance: bool) -> ScoreRates:
    """Return the result of `rates`. With `is_distance`, its scores are negated distances, so negate the thresholds."""
    points = [rates.compute_operating_point(fmr).to_result() for fmr in fmrs]
    for point in points:
        if is_distance and point["threshold"] is not None:
            point["threshold"] = -point["threshold"]
    return {"eer": rates.compute_eer(), "genuine_pairs": len(rates.genuine_scores), "points": points}


def _list_notes(rates: ErrorRates, acquired_eer: float | None, *, is_distance: bool) -> list[str]:
    """Return warnings about failures to acquire, and about scores that seem to have the opposite polarity."""
    notes = []
    if rates.failed_genuine_pair_count:
        notes.append(
            f"{rates.failed_genuine_pair_count:,} of {len(rates.genuine_scores):,} genuine scores are {FAILURE_SCORE}, "
            "which marks a failure to acquire. "
            f"They count as false non-matches; without them the EER is {acquired_eer:.4f}."
        )
    if acquired_eer is not None and acquired_eer > _CHANCE_EER:
        suggestion = "similarities: leave out --distance" if is_distance else "distances: add --distance"
        notes.append(f"The EER is worse than chance, so these look like {suggestion}, or swap the files.")
    return notes
