"""The output directory of `agespan evaluate`."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from agespan.common.storage.files import remove_files, write_json
from agespan.common.storage.listing import ListingCache, list_visible_names
from agespan.common.storage.output_guard import OutputGuard, check_no_foreign_files
from agespan.common.storage.paths import StoragePath, read_if_present
from agespan.evaluation.results import (
    EvaluationMeasurements,
    EvaluationReport,
    FoldResult,
    ScenarioResult,
    VerificationResult,
)
from agespan.evaluation.statistics.summary import compute_histogram_mean
from agespan.manifests.formats.scores import SCORE_FILE_PATTERN

_PAGE_NAME = "evaluation.html"
_JSON_NAME = "evaluation.json"
_SCORES_NAME = "scores"
_HASH_PREFIX_LENGTH = 8
# TF32 convolutions on a GPU change a cosine by about 4e-4 from its value on a CPU.
_TOLERANCE = 5e-3


class EvaluationDirectory:
    """Holds the report and the scores. Without `overwrite`, only the command line that wrote them may replace them."""

    def __init__(
        self,
        root: StoragePath,
        arguments: Mapping[str, Any],
        *,
        write_scores: bool,
        breakdown: Sequence[str],
        overwrite: bool,
    ) -> None:
        """`arguments` identify the command line. A repetition may add `write_scores` and `breakdown` columns."""
        self._root = root
        self._writes_scores = write_scores
        self._overwrite = overwrite
        additions = [f"--breakdown {column}" for column in breakdown]
        if write_scores:
            additions.append("--scores")
        self._guard = OutputGuard(root, "evaluate", arguments, additions=additions, overwrite=overwrite)

    def check_conflicts(self) -> None:
        """Raise OutputConflictError for every conflict that is evident before any face is scored."""
        existing_names = self._list_outputs()
        if not existing_names and not self._overwrite:
            check_no_foreign_files(self._root, {_SCORES_NAME})
        self._guard.check_conflicts(existing_names, lambda: self._read_replaceable_signature() is not None)

    def begin_writing(self, compute_measurements: Callable[[], EvaluationMeasurements]) -> StoragePath | None:
        """Remove earlier scores, which could be mistaken for new ones, and return the directory for any new scores.

        agespan 0.1.0 did not record its command line. To identify such an evaluation, call `compute_measurements` and
        raise OutputConflictError unless its result equals the stored one.
        """

        def has_same_signature() -> bool:
            stored = self._read_replaceable_signature() or []
            expected = list(_iter_signature(compute_measurements()))
            return len(stored) == len(expected) and np.allclose(stored, expected, rtol=0, atol=_TOLERANCE)

        self._guard.check_conflicts(self._list_outputs(), has_same_signature)
        self._guard.write_record()
        remove_files(self._root, self._list_score_files())
        return self._root / _SCORES_NAME if self._writes_scores else None

    def write_report(
        self, report: EvaluationReport, write_page: Callable[[StoragePath, EvaluationReport], None]
    ) -> StoragePath:
        """Write `report` as JSON, and as a page by calling `write_page`. Return the path of the page."""
        page_path = self._root / _PAGE_NAME
        write_page(page_path, report)
        write_json(self._root / _JSON_NAME, report)
        self._guard.write_record([_PAGE_NAME, _JSON_NAME])
        return page_path

    def _list_outputs(self) -> list[str]:
        report_names = list_visible_names(self._root) & {_PAGE_NAME, _JSON_NAME}
        return [*report_names, *self._list_score_files()]

    def _list_score_files(self) -> list[str]:
        """Return the paths of the score files, relative to the root."""
        directory = self._root / _SCORES_NAME
        files = ListingCache().list_files(directory) if directory.is_dir() else []
        return ["/".join((_SCORES_NAME, *parts)) for parts in files if SCORE_FILE_PATTERN.fullmatch(parts[-1])]

    def _read_replaceable_signature(self) -> list[float] | None:
        """Return the stored report's signature, or None if it is no evaluation or its score files would be lost."""
        if not self._writes_scores and self._list_score_files():
            return None
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            stored_report = json.loads(read_if_present(self._root / _JSON_NAME) or b"")
            return list(_iter_signature(stored_report))
        return None


def _iter_signature(measurements: EvaluationMeasurements) -> Iterator[float]:
    """Yield numbers that identify the matchers and the faces of `measurements`."""
    for sha256 in measurements["matchers"].values():
        yield int(sha256[:_HASH_PREFIX_LENGTH], 16)
    if measurements["results"]:
        yield from _iter_verification_signature(measurements["results"])
    for benchmark in measurements["benchmarks"]:
        if benchmark["protocol"] == "all pairs":
            yield from _iter_verification_signature(benchmark)
        else:
            yield benchmark["genuine_pairs"]
            yield benchmark["impostor_pairs"]
            for rates in benchmark["matchers"].values():
                yield from _iter_rates_signature(rates)


def _iter_verification_signature(result: VerificationResult) -> Iterator[float]:
    for results_by_matcher in result["scenarios"].values():
        for rates in results_by_matcher.values():
            yield from _iter_rates_signature(rates)
            yield rates["genuine_pairs"]
            yield rates["impostor_pairs"]
            # Single bins are not compared, since a rounding error can move a score to the adjacent bin.
            yield compute_histogram_mean(rates["histogram"]["genuine"])


def _iter_rates_signature(rates: ScenarioResult | FoldResult) -> Iterator[float]:
    yield rates["eer"] or 0
    for point in rates["points"]:
        yield point["threshold"] or 0
