"""The results of `bench.gpu` as Markdown tables."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

Results = Mapping[str, Mapping[str, Any]]
"""By part."""

MEMORY_GOALS_GIB = {"paper": 24, "fast": 12}
_SPEEDUP_GOALS = {"full": "5× and 2×", "fast": "12× and 2×", "matcher": "3×"}
_EDIT_GOALS = {"diffusion": "0.25", "network": "0.01"}
_MISSING = "not measured"


def format_tables(results: Results) -> str:
    sections = ["; ".join(sorted({result["machine"] for result in results.values()}))]
    if "tests" in results:
        sections.append(f"The GPU tests {'passed' if results['tests']['ok'] else 'FAILED'}.")
    sections += [
        _format_table(("Row", "Seconds", "Against stock", "Against tuned", "Goal"), _list_speedups(results)),
        _format_table(("Row", "Side", "Seconds", "Warm-up seconds", "Peak GiB"), _list_sides(results)),
        _format_table(("Editing", "Seconds a photo", "Goal", "Warm-up seconds", "Peak GiB"), _list_edits(results)),
        _format_table(("Run", "Stage", "Seconds", "GPU busy"), _list_stages(results)),
        _format_table(("Preset", "Limit in GiB", "Peak GiB"), _list_memory_peaks(results)),
    ]
    return "\n\n".join(filter(None, sections))


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([f"| {' | '.join(header)} |", "|---" * len(header) + "|", *lines]) if lines else ""


def _list_speedups(results: Results) -> Iterator[Sequence[str]]:
    for row, goal in _SPEEDUP_GOALS.items():
        if "agespan" in (sides := results.get(row, {}).get("sides", {})):
            stage_seconds = sides["agespan"]["stage_seconds"]
            ratios = [_format_speedup(stage_seconds, sides, variant) for variant in ("stock", "tuned")]
            yield f"`{row}`", f"{sum(stage_seconds.values()):.3g}", *ratios, goal


def _format_speedup(stage_seconds: Mapping[str, float], sides: Mapping[str, Any], variant: str) -> str:
    """For each stage, the peer is the fastest side whose name starts with `variant`."""
    candidates = [side["stage_seconds"] for name, side in sides.items() if name.startswith(variant)]
    peer_seconds = {}
    for stage in stage_seconds:
        if not (timings := [candidate[stage] for candidate in candidates if stage in candidate]):
            return _MISSING
        peer_seconds[stage] = min(timings)
    total = f"{sum(peer_seconds.values()) / sum(stage_seconds.values()):.2f}×"
    stages = ", ".join(f"{stage} {peer_seconds[stage] / seconds:.2f}×" for stage, seconds in stage_seconds.items())
    return f"{total} ({stages})" if len(stage_seconds) > 1 else total


def _list_sides(results: Results) -> Iterator[Sequence[str]]:
    for row in _SPEEDUP_GOALS:
        for name, side in results.get(row, {}).get("sides", {}).items():
            yield f"`{row}`", name, _format_seconds(side), *_format_costs(side)


def _list_edits(results: Results) -> Iterator[Sequence[str]]:
    for name, side in results.get("edits", {}).get("sides", {}).items():
        yield name, _format_seconds(side), _EDIT_GOALS.get(name, "none"), *_format_costs(side)


def _list_stages(results: Results) -> Iterator[Sequence[str]]:
    for preset in MEMORY_GOALS_GIB:
        if run := results.get(f"run-{preset}"):
            for stage, values in run["stages"].items():
                label = f"`{preset}`, {run['identity_count']} identities"
                yield label, stage, f"{values['seconds']:.1f}", _format_optional(values["busy"], ".0%")


def _list_memory_peaks(results: Results) -> Iterator[Sequence[str]]:
    for preset, limit_gib in MEMORY_GOALS_GIB.items():
        if "memory" in results:
            yield f"`{preset}`", str(limit_gib), _format_optional(results["memory"][preset]["peak_gib"], ".1f")


def _format_seconds(side: Mapping[str, Any]) -> str:
    return " + ".join(f"{seconds:.3g}" for seconds in side["stage_seconds"].values())


def _format_costs(side: Mapping[str, Any]) -> tuple[str, str]:
    return f"{side['warm_up_seconds']:.0f}", _format_optional(side["peak_gib"], ".1f")


def _format_optional(value: float | None, format_spec: str) -> str:
    return _MISSING if value is None else format(value, format_spec)
