"""Print the results of the commands that train and evaluate matchers."""

from collections.abc import Sequence

from agespan.evaluation.results import BenchmarkResult, EvaluationResult, MetricsResult, VerificationResult
from agespan.recfinetune.results import FinetuneResult
from agespan.reports import error_tables, finetune_tables
from agespan.reports.terminal.console import print_list, print_skipped_files, print_tables, print_text


def print_finetune_result(result: FinetuneResult) -> None:
    _print_error_rates(result["test"], "test identities", result["benchmarks"])
    print_tables(finetune_tables.create_figure_6_tables(result))
    print_tables(finetune_tables.create_verdict_tables(result["verdict"]))
    _print_notes(result)
    print_text(f"\nMatcher: {result['matcher']}")
    print_text(f"Report: {result['report']}")


def print_evaluate_result(result: EvaluationResult) -> None:
    _print_error_rates(result["results"], "identities", result["benchmarks"])
    if result["results"]:
        print_tables(error_tables.iter_breakdown_tables(result["results"], "identities"))
    _print_notes(result)
    if result["report"]:
        print_text(f"Report: {result['report']}")


def print_metrics_result(result: MetricsResult) -> None:
    print_tables(error_tables.create_score_tables(result))


def _print_error_rates(
    results: VerificationResult | None, population: str, benchmarks: Sequence[BenchmarkResult]
) -> None:
    if results:
        print_tables(error_tables.create_summary_tables(results, population))
    for benchmark in benchmarks:
        print_tables(error_tables.create_benchmark_tables(benchmark))


def _print_notes(result: FinetuneResult | EvaluationResult) -> None:
    """Print the skipped files, any overlap between training and test identities, and the limitations."""
    print_skipped_files(result["skipped"])
    print_list(
        f"'{match['training']}' of the training data may be '{match['tested']}' in {match['in']}."
        for match in result["shared_people"]
    )
    print_list(result["notes"])
