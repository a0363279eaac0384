"""Compare several matchers on one set of pairs, such as gallery photos against aged images."""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np

from agespan.common.array_types import BoolArray
from agespan.common.storage.paths import StoragePath
from agespan.evaluation.breakdowns import PairSubset, compute_pair_subsets
from agespan.evaluation.embedding_table import EmbeddingTable
from agespan.evaluation.results import (
    AcquiredScenarioRates,
    FnmrChange,
    ScenarioOperatingPoint,
    ScenarioResult,
    SubsetOperatingPoint,
    SubsetRates,
    SubsetResult,
)
from agespan.evaluation.statistics.comparison import Comparison
from agespan.evaluation.statistics.intervals import ErrorRateEstimate
from agespan.evaluation.statistics.rates import DEFAULT_FMRS, make_fta_fields
from agespan.evaluation.statistics.summary import ComparisonSummary
from agespan.manifests.face_set import FaceSet
from agespan.manifests.formats.scores import write_scores
from agespan.manifests.schema import ManifestRow

_EQUAL_SCORE_TOLERANCE = 1e-5


class Scenario:
    """The scores of every matcher on the same pairs."""

    def __init__(
        self,
        tables_by_matcher: Mapping[str, EmbeddingTable],
        left: Sequence[ManifestRow],
        right: Sequence[ManifestRow] | None,
        seed: int,
        breakdown_faces: FaceSet | None,
    ) -> None:
        """Score all pairs of a row of `left` and a row of `right`, or all pairs within `left` if `right` is None.

        With `breakdown_faces`, which has the rows' table cells, the results are broken down by age and by column.
        """
        self.subsets: list[PairSubset] = []
        self._summaries: dict[str, ComparisonSummary] = {}
        self._subset_fmrs: dict[str, list[list[float | None]]] = {}
        """By matcher, subset and operating point."""
        for index, (name, table) in enumerate(tables_by_matcher.items()):
            comparison = table.compare_rows(left, right)
            if index == 0 and breakdown_faces is not None:  # Every matcher has the same pairs.
                self.subsets = compute_pair_subsets(breakdown_faces, left, right, comparison.genuine_pairs)
            self._summaries[name] = ComparisonSummary(comparison, seed)
            self._subset_fmrs[name] = [_compute_subset_fmrs(comparison, subset) for subset in self.subsets]
            del comparison  # Free its impostor scores before the next comparison allocates as many.
        self._first_summary = next(iter(self._summaries.values()))
        self._equal_matchers = {
            (baseline, name)
            for baseline, name in combinations(self._summaries, 2)
            if _have_equal_scores(self._summaries[baseline], self._summaries[name])
        }

    def write_scores(self, directory: StoragePath, scenario_name: str) -> None:
        """Write each matcher's genuine and impostor scores to `directory`, recomputing the latter tile by tile."""
        for number, summary in enumerate(self._summaries.values(), 1):
            tiles = (tile for tile_row in summary.pairing.iter_tile_rows() for tile in tile_row)
            impostor_chunks = (tile.select_pairs_above(-np.inf).scores for tile in tiles)
            genuine_chunks = [summary.genuine_pairs.scores]
            write_scores(directory, f"matcher-{number}-{scenario_name}", genuine_chunks, impostor_chunks)

    def compute_results(self) -> dict[str, ScenarioResult]:
        """Return each matcher's result, by name."""
        points = self._compute_points(None)
        acquired_points = self._compute_points(self._first_summary.is_acquired)
        subset_results = [self._compute_subset_results(index) for index in range(len(self.subsets))]
        results: dict[str, ScenarioResult] = {}
        for name, summary in self._summaries.items():
            excluding_fta: AcquiredScenarioRates = {**summary.metrics_excluding_fta, "points": acquired_points[name]}
            results[name] = {
                **summary.metrics,
                "points": points[name],
                **summary.curves,
                "parts": [results_by_matcher[name] for results_by_matcher in subset_results],
                **make_fta_fields(summary.metrics, excluding_fta),
            }
        return results

    def _compute_subset_results(self, subset_index: int) -> dict[str, SubsetResult]:
        """Return each matcher's result on one subset, including and excluding failures to acquire."""
        subset = self.subsets[subset_index]
        selection = subset.compute_pair_mask()
        acquired_selection = selection & self._first_summary.is_acquired
        including_fta = self._compute_subset_rates(subset_index, selection)
        if np.array_equal(acquired_selection, selection):
            excluding_fta = including_fta
        else:
            excluding_fta = self._compute_subset_rates(subset_index, acquired_selection)
        return {
            name: {
                "by": subset.breakdown,
                "value": subset.value,
                **rates,
                **make_fta_fields(rates, excluding_fta[name]),
            }
            for name, rates in including_fta.items()
        }

    def _compute_subset_rates(self, subset_index: int, selection: BoolArray) -> dict[str, SubsetRates]:
        """Return each matcher's rates on the genuine pairs in `selection`, which belong to one subset."""
        identity_count = self._count_identities(selection)
        pair_count = int(np.count_nonzero(selection))
        rates: dict[str, SubsetRates] = {}
        for name, points in self._compute_points(selection).items():
            fmrs = self._subset_fmrs[name][subset_index]
            subset_points = [_make_subset_point(point, fmr) for point, fmr in zip(points, fmrs, strict=True)]
            rates[name] = {"people": identity_count, "genuine_pairs": pair_count, "points": subset_points}
        return rates

    def _count_identities(self, selection: BoolArray) -> int:
        """Return the number of identities with a genuine pair in `selection`."""
        identity_labels = self._first_summary.pairing.left.identity_labels
        has_pairs = np.zeros(len(identity_labels), bool)
        for chunk in self._first_summary.genuine_pairs.iter_chunks(selection):
            has_pairs[chunk.left_indices] = True
        return len(np.unique(identity_labels[has_pairs]))

    def _compute_points(self, selection: BoolArray | None) -> dict[str, list[ScenarioOperatingPoint]]:
        """Return each matcher's operating points on `selection`, with the change from each earlier matcher."""
        estimates = {name: summary.estimate_fnmrs(selection) for name, summary in self._summaries.items()}
        points_by_matcher: dict[str, list[ScenarioOperatingPoint]] = {}
        for name, summary in self._summaries.items():
            points: list[ScenarioOperatingPoint] = []
            for index, point in enumerate(summary.describe_operating_points(estimates[name])):
                changes = {
                    baseline: _compute_fnmr_change(
                        estimates[baseline][index],
                        estimates[name][index],
                        has_equal_scores=(baseline, name) in self._equal_matchers,
                    )
                    for baseline in points_by_matcher
                }
                points.append({**point, "change": changes})
            points_by_matcher[name] = points
        return points_by_matcher


def _compute_subset_fmrs(comparison: Comparison, subset: PairSubset) -> list[float | None]:
    if subset.sample_masks is None:
        return [None] * len(DEFAULT_FMRS)
    return comparison.compute_subset_fmrs(*subset.sample_masks)


def _have_equal_scores(first: ComparisonSummary, second: ComparisonSummary) -> bool:
    chunk_pairs = zip(first.genuine_pairs.iter_chunks(), second.genuine_pairs.iter_chunks(), strict=True)
    return all(
        np.allclose(first_chunk.scores, second_chunk.scores, atol=_EQUAL_SCORE_TOLERANCE)
        for first_chunk, second_chunk in chunk_pairs
    )


def _compute_fnmr_change(
    before: ErrorRateEstimate | None, after: ErrorRateEstimate | None, *, has_equal_scores: bool
) -> FnmrChange | None:
    """Return `after` minus `before`. It is exactly zero for a matcher that fine-tuning returned unchanged."""
    if before is None or after is None:
        return None
    if has_equal_scores:
        return {"fnmr": 0.0, "interval": [0.0, 0.0]}
    change, interval = after.compute_change_from(before)
    return {"fnmr": change, "interval": interval}


def _make_subset_point(point: ScenarioOperatingPoint, subset_fmr: float | None) -> SubsetOperatingPoint:
    return {
        "fmr": point["fmr"],
        "fnmr": point["fnmr"],
        "interval": point["interval"],
        "change": point["change"],
        "own_fmr": subset_fmr,
    }
