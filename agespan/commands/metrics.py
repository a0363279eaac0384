"""`agespan metrics`: compute error rates from two files of scores."""

import logging
from collections.abc import Sequence

from agespan.common.errors import InputError
from agespan.common.storage.paths import PathLikeOrUrl
from agespan.evaluation.results import MetricsResult
from agespan.evaluation.score_files import evaluate_score_files
from agespan.evaluation.statistics.rates import DEFAULT_FMRS

log = logging.getLogger(__name__)


def metrics(
    genuine: PathLikeOrUrl, impostor: PathLikeOrUrl, *, fmrs: Sequence[float] = DEFAULT_FMRS, distance: bool = False
) -> MetricsResult:
    """Compute the equal error rate (EER), and the false non-match rate at each false match rate (FMR).

    Args:
        genuine: A text file with the score of one genuine pair on each line.
        impostor: A text file with the score of one impostor pair on each line.
        fmrs: The FMRs, as fractions between 0 and 1.
        distance: A pair matches if `score <= threshold`, instead of `score >= threshold`.

    Returns:
        `eer`, `points` with one entry for each FMR, the pair counts and `notes`. Failures to acquire count as false
        non-matches, and `excluding_fta` has the rates without them.

    Raises:
        InputError: An FMR is out of range, or a file is missing or has no valid scores.
    """
    for fmr in fmrs:
        if not 0 < fmr < 1:
            raise InputError(f"An FMR is a fraction between 0 and 1, such as 0.01 for 1%, not {fmr}.")
    result = evaluate_score_files(genuine, impostor, fmrs, is_distance=distance)
    for note in result["notes"]:
        log.warning(note)
    return result
