"""How a table of error rates treats failures to acquire (FTA), and the words that say so."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from agespan.evaluation.results import ScenarioResults

INCLUDING_FTA_LABEL = "including failures to acquire"
EXCLUDING_FTA_LABEL = "excluding failures to acquire"
_INCLUDING_NOTE = "Failures to acquire count as false non-matches, as in NIST's evaluations."
_EXCLUDING_NOTE = "Pairs with a failure to acquire are left out, as in ISO/IEC 19795-1."
_NO_FAILURES_NOTE = "There are none, so the rates of ISO/IEC 19795-1, which exclude them, are the same."
_NOT_STORED_NOTE = "agespan 0.1.0 stored no rates that exclude them; 'agespan evaluate' gives both."


class FtaConvention(NamedTuple):
    """Whether one table includes or excludes failures to acquire."""

    label: str
    """For the table's title."""
    note: str
    excludes_fta: bool = False

    def select_rates(self, rates: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return `rates` as this convention counts them."""
        return {**rates, **rates["excluding_fta"]} if self.excludes_fta else rates


def list_fta_conventions(results: Iterable[Mapping[str, Any]]) -> list[FtaConvention]:
    """Return the convention that includes FTA, and also the one that excludes it if any of `results` has a failure."""
    results = list(results)
    if not all(result.get("excluding_fta") for result in results):
        return [FtaConvention(INCLUDING_FTA_LABEL, f"{_INCLUDING_NOTE} {_NOT_STORED_NOTE}")]
    if not any(result["failed_genuine_pairs"] or result.get("failure_to_acquire") for result in results):
        return [FtaConvention(INCLUDING_FTA_LABEL, f"{_INCLUDING_NOTE} {_NO_FAILURES_NOTE}")]
    return [
        FtaConvention(INCLUDING_FTA_LABEL, _INCLUDING_NOTE),
        FtaConvention(EXCLUDING_FTA_LABEL, _EXCLUDING_NOTE, excludes_fta=True),
    ]


def list_scenario_conventions(scenarios: ScenarioResults) -> list[FtaConvention]:
    """Return `list_fta_conventions` of every matcher's result in every scenario."""
    return list_fta_conventions(result for results in scenarios.values() for result in results.values())
