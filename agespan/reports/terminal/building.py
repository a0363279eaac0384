"""Print the results of the commands that build a dataset."""

from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING

import yaml
from rich import filesize

from agespan.common.grouping import group_by
from agespan.evaluation.statistics.rates import MIN_RELIABLE_FALSE_MATCHES
from agespan.reports import dataset_tables
from agespan.reports.sex_changes import create_sex_tables
from agespan.reports.terminal.console import print_list, print_skipped_files, print_tables, print_text
from agespan.synth.results import (
    BuildEstimate,
    BuildResult,
    BuildStatus,
    CompareResult,
    ExcludedIdentity,
    FailedIdentity,
    ModelsResult,
)

if TYPE_CHECKING:  # It imports Pillow, for which `status` need not wait.
    from agespan.manifests.readers.inspection import InspectResult

_SECONDS_BY_UNIT = {"days": 86400, "hours": 3600, "minutes": 60}


def print_inspect_result(result: InspectResult) -> None:
    print_text(f"{result['identities']} identities and {result['photos']} photos, in the layout '{result['layout']}'.")
    print_skipped_files(result["skipped"])


def print_build_estimate(result: BuildEstimate) -> None:
    print_text(yaml.safe_dump(result["recipe"], sort_keys=False))
    print_text(", ".join(f"{count} {split}" for split, count in result["people"].items()) + " identities.")
    print_text(
        f"{result['photos']:,} photos, {result['training_steps']:,} training steps, {result['images']:,} images to "
        f"keep and {result['regularization_images']:,} regularization images."
    )
    print_text(f"About {filesize.decimal(result['disk_bytes'])} of disk.")
    if result["recipe"]["device"] != "cpu":
        print_text(f"On GPUs: about {result['gpu_hours']:,.1f} GPU-hours ({result['gpu_hours_basis']}).")
    if result["cpu_wall_seconds"] is not None:
        print_text(
            f"On CPUs: about {_format_duration(result['cpu_wall_seconds'])} with {result['cpu_workers']} worker(s), "
            f"and {result['cpu_hours']:,.2f} core-hours (estimated from {result['cpu_hours_basis']})."
        )
    fmr_texts = []
    for scenario, fmr in result["lowest_fmr"].items():
        fmr_texts.append(f"{scenario.title()} {fmr:.2g}" if fmr else f"{scenario.title()} none")
    print_text(
        f"The lowest FMR at which the test identities give {MIN_RELIABLE_FALSE_MATCHES} false matches: "
        f"{', '.join(fmr_texts)}."
    )
    _print_excluded_identities(result["passed_over"])


def print_build_result(result: BuildResult) -> None:
    print_tables([dataset_tables.create_yield_table(result["groups"]), *create_sex_tables(result["sex"])])
    print_tables(dataset_tables.create_metric_tables(result["measures"], result["groups"]))
    print_list(result["notes"])
    print_text(dataset_tables.format_dataset_counts(result))
    print_list(f"Warning: {warning}" for warning in result["warnings"])
    print_list(f"Renamed '{rename['from']}' to '{rename['to']}'." for rename in result["renamed"])
    print_list(
        f"Merged '{merge['from']}' into '{merge['to']}', in the {merge['split']} split." for merge in result["merged"]
    )
    print_list(f"Removed '{name}'." for name in result["removed"])
    _print_excluded_identities(result["passed_over"])
    _print_failed_identities(result["failed"], may_retry=True)
    _print_stage_seconds("Seconds", result["seconds"]["command"])
    _print_stage_seconds("Seconds per identity", result["seconds"]["person"])
    if result["execution"]:
        paths = "; ".join(f"{stage}: {' or '.join(counts)}" for stage, counts in result["execution"].items())
        print_text(f"Execution: {paths}.")
    print_text(f"Dataset: {result['dataset']}")
    print_text(f"Contact sheet with source photos and names: {result['report']}")


def print_status_result(result: BuildStatus) -> None:
    state = result["state"]
    headline = state.capitalize()
    if result["stage"]:
        headline += f": {result['stage'].lower()}"
        if state == "running":
            headline += f", on {result['workers']} worker(s)"
    print_text(f"{headline}.")
    if result["people"] is not None:
        print_text(
            f"{result['done']:,} of {result['people']:,} identities are done, and {len(result['failed']):,} failed."
        )
    if result["yield"] is not None:
        print_text(f"Yield: {result['yield']:.0%} of the images passed.")
    if result["worker_hours"] is not None:
        print_text(f"So far: {result['gpu_hours']:,.2f} GPU-hours, of {result['worker_hours']:,.2f} worker-hours.")
    if state == "running":
        seconds = result["seconds_left"]
        print_text(f"Time left: {'not known yet' if seconds is None else timedelta(seconds=seconds)}.")
    _print_failed_identities(result["failed"], may_retry=state == "finished")
    if state == "stopped":
        print_text(result["error"] or "Repeat the build command to resume it.")


def print_compare_result(result: CompareResult) -> None:
    from agespan.reports import comparison  # It imports SciPy, for which `status` and `inspect` need not wait.

    print_tables([comparison.create_comparison_table(result)])
    print_tables(comparison.create_fta_tables(result))
    print_tables(comparison.create_edit_tables(result))
    print_list(
        f"Failed in {variant['name']}: {failure['name']} ({failure['reason']})"
        for variant in result["variants"]
        for failure in variant["failed"]
    )
    print_list(result["notes"])
    print_text(f"Plots and contact sheets: {result['report']}")


def print_models_result(result: ModelsResult) -> None:
    for model in result["models"]:
        device_name = "GPU" if model["device"] == "cuda" else "CPU"
        print_text(f"{model['role']}: {model['state']}, for the {device_name}")
        details = {"source": model["source"], "terms": model["terms"], "sha256": model["sha256"]}
        lines = [f"{key}: {value}" for key, value in details.items() if value]
        print_list(f"  {line}" for line in [*lines, *model["notes"]])


def _format_duration(seconds: float) -> str:
    """Format `seconds` in the largest unit of which there are at least two."""
    for unit, unit_seconds in _SECONDS_BY_UNIT.items():
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:.0f} seconds"


def _print_stage_seconds(label: str, seconds_by_stage: Mapping[str, float]) -> None:
    if seconds_by_stage:
        times = ", ".join(f"{stage} {seconds:,.1f}" for stage, seconds in seconds_by_stage.items())
        print_text(f"{label}: {times}.")


def _print_excluded_identities(identities: Sequence[ExcludedIdentity]) -> None:
    """Print every name, on one line for each reason."""
    for reason, group in group_by(identities, lambda identity: identity["reason"]).items():
        print_text(f"Excluded ({reason}): {', '.join(identity['name'] for identity in group)}")


def _print_failed_identities(failures: Sequence[FailedIdentity], *, may_retry: bool) -> None:
    print_list(f"Failed: {failure['name']} ({failure['reason']})" for failure in failures)
    if failures and may_retry:
        print_text(f"To retry these {len(failures)}, repeat the build command. No other identity is built again.")
