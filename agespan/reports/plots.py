"""Plots. Each function returns an SVG data URL."""

import base64
import io
from collections.abc import Iterable, Mapping, Sequence
from statistics import NormalDist

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from agespan.evaluation.dataset_results import AgeSpan
from agespan.evaluation.results import ScenarioResult
from agespan.evaluation.statistics.results import Interval
from agespan.manifests.age_groups import AgeTarget
from agespan.reports.fta import INCLUDING_FTA_LABEL
from agespan.synth.results import VariantResult

_DET_TICK_RATES = (0.0001, 0.001, 0.01, 0.05, 0.2, 0.5, 0.8, 0.95)
_MIN_PLOTTED_RATE = 1e-7
_MAX_PLOTTED_FNMR = 0.99
_MAX_PLOTTED_FMR = 0.6
# In normal deviates.
_AXIS_MARGIN = 0.1
_MIN_TICK_SPACING = 0.2

_BASELINE_COLOR = "#6b7280"
_HIGHLIGHT_COLOR = "#1d4ed8"
_TARGET_RANGE_COLOR = "#dbeafe"
_GRID_COLOR = "#e5e7eb"


def plot_det_curves(scenario: str, results_by_matcher: Mapping[str, ScenarioResult]) -> str:
    """Plot each matcher's detection error trade-off curve, on normal-deviate axes."""
    figure = Figure(figsize=(3.7, 3.5), layout="constrained")
    axes = figure.subplots()
    results = list(results_by_matcher.values())
    curves = [result["det"] for result in results]
    # An FNMR of zero lies at −∞ on these axes, so it is drawn at this rate.
    min_fnmr = min(0.5 / max(results[0]["genuine_pairs"], 1), 0.005)
    for curve, color in zip(curves, _select_matcher_colors(len(curves)), strict=True):
        x_values = [_to_normal_deviate(fmr) for fmr, _ in curve]
        y_values = [_to_normal_deviate(min(max(fnmr, min_fnmr), _MAX_PLOTTED_FNMR)) for _, fnmr in curve]
        axes.step(x_values, y_values, where="post", color=color)
    if not any(curves):
        axes.text(0.5, 0.5, "too few pairs", ha="center", transform=axes.transAxes)

    min_fmr = min((fmr for curve in curves for fmr, _ in curve), default=0.001)
    _configure_det_axes(axes, min(min_fmr, 0.01), min_fnmr)
    axes.set(title=scenario.title(), xlabel="FMR", ylabel=f"FNMR,\n{INCLUDING_FTA_LABEL}")
    _add_legend(axes, results_by_matcher)
    return _to_svg_data_url(figure)


def plot_score_histograms(scenario: str, results_by_matcher: Mapping[str, ScenarioResult]) -> str:
    """Plot genuine scores filled and impostor scores in outline, with the threshold for an FMR of 1%.

    Only the first and the last matcher are shown, since more would hide each other.
    """
    figure = Figure(figsize=(3.7, 3), layout="constrained")
    axes = figure.subplots()
    all_names = list(results_by_matcher)
    names = list(dict.fromkeys([all_names[0], all_names[-1]]))
    for name, color in zip(names, _select_matcher_colors(len(names)), strict=True):
        result = results_by_matcher[name]
        histogram = result["histogram"]
        bin_edges = np.linspace(-1, 1, len(histogram["genuine"]) + 1)
        axes.stairs(histogram["genuine"], bin_edges, fill=True, color=color, alpha=0.25)
        axes.stairs(histogram["impostor"], bin_edges, color=color)
        axes.axvline(result["points"][0]["threshold"] or np.nan, color=color, linestyle=":")
    axes.set(title=scenario.title(), xlim=(-0.5, 1))
    axes.set(xlabel="cosine: impostor (line), genuine (filled)", ylabel="fraction of pairs")
    _add_legend(axes, names)
    return _to_svg_data_url(figure)


def plot_measured_ages(ages_by_target: Mapping[AgeTarget, Sequence[float]]) -> str:
    """Plot a box of the estimated ages of each target, over the range of ages that it requests."""
    figure = Figure(figsize=(max(1.1 * len(ages_by_target), 3) + 1, 3.2), layout="constrained")
    axes = figure.subplots()
    axes.boxplot(
        list(ages_by_target.values()),
        tick_labels=[target.label for target in ages_by_target],
        medianprops={"color": _HIGHLIGHT_COLOR},
        showfliers=False,
    )
    for position, target in enumerate(ages_by_target, 1):
        ages = target.age_range
        axes.fill_between([position - 0.45, position + 0.45], ages[0] - 0.5, ages[-1] + 0.5, color=_TARGET_RANGE_COLOR)
    axes.set(title="Estimated age, over the target range", ylabel="years")
    return _to_svg_data_url(figure)


def plot_variant_tradeoff(variants: Sequence[VariantResult]) -> str:
    """Plot each variant's FNMR and distance against its age span."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    fnmr_axes, distance_axes = figure.subplots(1, 2)
    for index, variant in enumerate(variants):
        age_span = variant["age_span"]
        _plot_variant(fnmr_axes, index, age_span, variant["fnmr"]["fnmr"], variant["fnmr"]["interval"])
        _plot_variant(distance_axes, index, age_span, variant["distance"]["mean"], variant["distance"]["interval"])
    fnmr_axes.set_ylabel(f"FNMR at FMR 1%,\n{INCLUDING_FTA_LABEL}")
    distance_axes.set_ylabel("Distance to held-out photos")
    for axes in (fnmr_axes, distance_axes):
        axes.set_xlabel("Age span, years")
        axes.grid(color=_GRID_COLOR)
    return _to_svg_data_url(figure)


def _plot_variant(axes: Axes, index: int, age_span: AgeSpan, error: float | None, interval: Interval | None) -> None:
    """Plot one variant with both confidence intervals. It is labelled by number, since a name may hold a `$`."""
    span = age_span["mean"]
    if span is None or error is None:
        return
    color = f"C{index}"
    axes.plot(age_span["interval"] or [span, span], [error, error], color=color, alpha=0.5)
    axes.plot([span, span], interval or [error, error], color=color, alpha=0.5)
    axes.plot(span, error, "o", color=color, markersize=15, zorder=3)
    axes.annotate(str(index + 1), (span, error), color="white", ha="center", va="center", zorder=4)


def _configure_det_axes(axes: Axes, min_fmr: float, min_fnmr: float) -> None:
    """Set the ticks and limits of a DET plot. `min_fnmr` is labelled as zero."""
    labels_by_tick = {_to_normal_deviate(rate): f"{rate:g}" for rate in _DET_TICK_RATES}
    axes.set_xticks(list(labels_by_tick), labels_by_tick.values(), fontsize="small", rotation=30)
    zero_tick = _to_normal_deviate(min_fnmr)
    y_labels_by_tick = {zero_tick: "0"}
    y_labels_by_tick |= {tick: label for tick, label in labels_by_tick.items() if tick > zero_tick + _MIN_TICK_SPACING}
    axes.set_yticks(list(y_labels_by_tick), y_labels_by_tick.values())
    axes.set_xlim(_to_normal_deviate(min_fmr) - _AXIS_MARGIN, _to_normal_deviate(_MAX_PLOTTED_FMR))
    axes.set_ylim(zero_tick - _AXIS_MARGIN, _to_normal_deviate(_MAX_PLOTTED_FNMR) + _AXIS_MARGIN)
    axes.grid(color=_GRID_COLOR)


def _select_matcher_colors(count: int) -> list[str]:
    """Return grey for the first matcher, which is the baseline, and blue for the last or only one."""
    if count == 1:
        return [_HIGHLIGHT_COLOR]
    return [_BASELINE_COLOR, *(f"C{index}" for index in range(1, count - 1)), _HIGHLIGHT_COLOR]


def _add_legend(axes: Axes, names: Iterable[str]) -> None:
    for label in axes.legend(axes.lines, names, frameon=False, fontsize="small").get_texts():
        label.set_parse_math(False)  # A file's name may hold a $.


def _to_svg_data_url(figure: Figure) -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _to_normal_deviate(rate: float) -> float:
    return NormalDist().inv_cdf(min(max(rate, _MIN_PLOTTED_RATE), 1 - _MIN_PLOTTED_RATE))
