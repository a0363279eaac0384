"""Compute the metrics of a build's report that need a model, from the stored images that users receive."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from agespan.biometrics import copy_detection
from agespan.biometrics.embed import Embeddings
from agespan.common.array_types import BoolArray
from agespan.common.grouping import group_by
from agespan.evaluation.embedding_table import EmbeddingTable
from agespan.evaluation.statistics.intervals import compute_mean_interval
from agespan.evaluation.statistics.rates import make_fta_fields
from agespan.evaluation.statistics.summary import ComparisonSummary
from agespan.manifests.age_groups import TARGET_AGE_BY_GROUP, AgeTarget, get_age_group
from agespan.manifests.images import Pixels, decode_jpeg
from agespan.manifests.schema import ManifestRow
from agespan.synth.backends.stable_diffusion import prompts
from agespan.synth.metric_results import (
    AcquiredPairRates,
    AgeGroupRates,
    DatasetMetrics,
    Diversity,
    DiversityByKind,
    EditMetrics,
    FnmrMetrics,
    MeanDistance,
    MetricValues,
    PairRates,
)
from agespan.synth.worker.state import Worker

if TYPE_CHECKING:
    from agespan.evaluation.image_metrics import ClipScorer, InceptionMetrics

MAX_MEASURED_IDENTITIES = 200  # Bounds the time and memory of this stage, whatever the size of the build.

_INCEPTION_METRIC_NAMES = ("fid", "kid", "inception_score")
_NO_FNMR_REASON = "it needs two validation or test people, with aged images"


@dataclass(frozen=True)
class _DatasetSample:
    """The rows, crops and embeddings of the identities that are measured."""

    rows: list[ManifestRow]
    """From all splits."""
    held_out_rows: list[ManifestRow]
    """From the one split on which error rates are measured."""
    jpegs_by_key: Mapping[str, bytes]
    embedding_table: EmbeddingTable

    def decode_crops(self, rows: Sequence[ManifestRow]) -> Iterator[Pixels]:
        return (decode_jpeg(self.jpegs_by_key[row.key]) for row in rows)


def compute_dataset_metrics(worker: Worker) -> DatasetMetrics:
    """Return the metrics of up to `MAX_MEASURED_IDENTITIES` identities in the worker's finished dataset."""
    seed = worker.config.recipe.seed
    sample = _read_sample(worker)
    aged_rows = [row for row in sample.rows if row.group in TARGET_AGE_BY_GROUP and row.shard]
    real_rows = [row for row in sample.rows if row.kind == "real" and row.shard]
    fnmr = compute_fnmr_metrics(sample.embedding_table, sample.held_out_rows, seed)
    diversity = DiversityByKind(
        generated=_compute_diversity(sample, aged_rows), real=_compute_diversity(sample, real_rows)
    )

    inception, clip = load_scorers(worker)
    inception_scores = _compute_inception_scores(inception, sample, aged_rows, real_rows, seed)
    clip_score = _compute_clip_score(worker, clip, aged_rows) if clip and aged_rows else None

    inception_reason = "too few images" if inception else "set models.inception"
    not_computed = {name: inception_reason for name in _INCEPTION_METRIC_NAMES if inception_scores.get(name) is None}
    if clip_score is None:
        not_computed["clip_score"] = "no images" if clip else "set models.clip"
    if fnmr is None:
        not_computed["fnmr"] = _NO_FNMR_REASON

    metrics = MetricValues(
        people=len({row.identity for row in sample.rows}),
        fnmr=fnmr,
        diversity=diversity,
        fid=inception_scores.get("fid"),
        kid=inception_scores.get("kid"),
        inception_score=inception_scores.get("inception_score"),
        clip_score=clip_score,
    )
    if any(row.kind == "edited" for row in sample.rows):
        metrics["edits"] = list(_compute_edit_metrics(sample, inception, seed))
    return {**metrics, "not_computed": not_computed}


def load_scorers(worker: Worker) -> tuple[InceptionMetrics | None, ClipScorer | None]:
    """Load `models.inception` and `models.clip`, if set. They are not cached, as training needs the memory."""
    models = worker.config.local_models
    if not (models.inception or models.clip):
        return None, None
    from agespan.evaluation.image_metrics import ClipScorer, InceptionMetrics  # Their libraries take seconds to import.

    inception = InceptionMetrics(Path(models.inception.source), worker.device) if models.inception else None
    clip = ClipScorer(Path(models.clip.source), worker.device) if models.clip else None
    return inception, clip


def _read_sample(worker: Worker) -> _DatasetSample:
    """Select the identities to measure, and read and embed their crops."""
    dataset = worker.config.dataset
    all_rows = dataset.read_rows()
    # Users tune settings by this report, so the test split is used only if the validation split is too small.
    validation_identities = {row.identity for row in all_rows if row.split == "validation"}
    held_out_split = "validation" if len(validation_identities) > 1 else "test"
    held_out_rows = _limit_identities([row for row in all_rows if row.split == held_out_split])
    rows = _limit_identities(all_rows)
    jpegs_by_key = {row.key: jpeg for row, jpeg in dataset.iter_images({*held_out_rows, *rows})}
    embedding_table = EmbeddingTable.from_matcher(worker.matcher, [*held_out_rows, *rows], jpegs_by_key)
    return _DatasetSample(rows, held_out_rows, jpegs_by_key, embedding_table)


def _limit_identities(rows: list[ManifestRow]) -> list[ManifestRow]:
    """Return the `rows` of the lowest identity numbers. Numbers are assigned at random, so this sample is unbiased."""
    identities = sorted({row.identity for row in rows})
    selected_identities = set(identities[:MAX_MEASURED_IDENTITIES])
    return [row for row in rows if row.identity in selected_identities]


def _compute_inception_scores(
    inception: InceptionMetrics | None,
    sample: _DatasetSample,
    generated_rows: Sequence[ManifestRow],
    real_rows: Sequence[ManifestRow],
    seed: int,
) -> Mapping[str, float | None]:
    """Return the FID, KID and Inception score of `generated_rows` by name, or nothing without `inception`."""
    if not inception:
        return {}
    return inception.compute_distribution_scores(
        sample.decode_crops(generated_rows), sample.decode_crops(real_rows), seed
    )


def _compute_clip_score(worker: Worker, clip: ClipScorer, rows: Sequence[ManifestRow]) -> float | None:
    """Return the CLIP score of the portraits of `rows`.

    Captions have the age in years and no token, because CLIP knows neither the identity nor words like `youngadults`.
    """

    def make_caption(row: ManifestRow) -> str:
        target = AgeTarget.from_age(round(row.target_age or 0))
        return prompts.make_class_prompt(worker.config.recipe.personalize, target)

    portraits = worker.config.dataset.iter_images(rows, full_size=True)
    return clip.compute_clip_score((decode_jpeg(jpeg), make_caption(row)) for row, jpeg in portraits)


def _compute_edit_metrics(
    sample: _DatasetSample, inception: InceptionMetrics | None, seed: int
) -> Iterator[EditMetrics]:
    """Yield the metrics of each age target that has stored edits."""
    real_rows = [row for row in sample.rows if row.kind == "real" and row.shard]
    edited_rows = [row for row in sample.rows if row.kind == "edited" and row.shard]
    gallery_rows = [row for row in sample.held_out_rows if row.role == "gallery" and row.shard]
    real_rows_by_group = group_by(real_rows, lambda row: get_age_group(row.age or 0))
    for target, target_rows in group_by(edited_rows, lambda row: row.target).items():
        group_rows = real_rows_by_group.get(target.group, [])
        scores = _compute_inception_scores(inception, sample, target_rows, group_rows, seed) if group_rows else {}
        similarities = sample.embedding_table.create_pairing(gallery_rows, target_rows).score_genuine_pairs().scores
        yield EditMetrics(
            label=target.label,
            real_photos=len(group_rows),
            similarity=float(similarities.mean()) if len(similarities) else None,
            fid=scores.get("fid"),
            kid=scores.get("kid"),
        )


def compute_fnmr_metrics(embedding_table: EmbeddingTable, rows: list[ManifestRow], seed: int) -> FnmrMetrics | None:
    """Compare the gallery photos among `rows` with the aged images. Return None if there are too few of either."""
    gallery_rows = [row for row in rows if row.role == "gallery"]
    probe_rows = [row for row in rows if row.is_aged]
    identity_count = len({row.identity for row in gallery_rows})
    if identity_count < 2 or not probe_rows:
        return None
    summary = ComparisonSummary(embedding_table.compare_rows(gallery_rows, probe_rows), seed)
    group_rates = list(_compute_age_group_rates(summary, probe_rows))
    points = summary.describe_operating_points(summary.estimate_fnmrs())
    acquired_rates: AcquiredPairRates = {
        **summary.metrics_excluding_fta,
        **_compute_pair_rates(summary, summary.is_acquired),
    }
    return {
        "split": rows[0].split,
        "people": identity_count,
        **summary.metrics,
        "points": points,
        **make_fta_fields(summary.metrics, acquired_rates),
        "groups": group_rates,
        "distance": _compute_mean_distance(summary),
    }


def _compute_age_group_rates(summary: ComparisonSummary, probe_rows: list[ManifestRow]) -> Iterator[AgeGroupRates]:
    """Yield the rates of each age group that has genuine pairs. All groups share the thresholds of `summary`."""
    for group in TARGET_AGE_BY_GROUP:
        is_probe_in_group = np.array([row.group == group for row in probe_rows], bool)
        is_pair_in_group = is_probe_in_group[summary.genuine_pairs.right_indices]
        if is_pair_in_group.any():
            rates = _compute_pair_rates(summary, is_pair_in_group)
            acquired_rates = _compute_pair_rates(summary, is_pair_in_group & summary.is_acquired)
            yield {"group": group, **rates, **make_fta_fields(rates, acquired_rates)}


def _compute_pair_rates(summary: ComparisonSummary, selection: BoolArray) -> PairRates:
    """Return the FNMR of the genuine pairs in `selection`."""
    points = summary.describe_operating_points(summary.estimate_fnmrs(selection))
    return PairRates(genuine_pairs=int(selection.sum()), points=points)


def _compute_mean_distance(summary: ComparisonSummary) -> MeanDistance:
    """Average the genuine distances by identity. A failure to acquire has similarity 0, like an unrelated face."""
    similarities = np.nan_to_num(summary.genuine_pairs.scores, neginf=0)
    labels = summary.pairing.left.identity_labels[summary.genuine_pairs.left_indices]
    distances = [1 - float(similarities[labels == label].mean()) for label in np.unique(labels)]
    return MeanDistance(mean=fmean(distances), interval=compute_mean_interval(distances))


def _compute_diversity(sample: _DatasetSample, rows: Sequence[ManifestRow]) -> Diversity:
    def get_embeddings(series: list[ManifestRow]) -> Embeddings:
        return sample.embedding_table.get_samples(series).embeddings

    def compute_signatures(series: list[ManifestRow]) -> Embeddings:
        return copy_detection.compute_edge_signatures(sample.decode_crops(series))

    return Diversity(
        embedding=_compute_within_series_distance(rows, get_embeddings),
        appearance=_compute_within_series_distance(rows, compute_signatures),
    )


def _compute_within_series_distance(
    rows: Sequence[ManifestRow], compute_vectors: Callable[[list[ManifestRow]], Embeddings]
) -> float | None:
    """Return the mean cosine distance between two `rows` with the same identity and target, or None if none."""
    all_series = group_by(rows, lambda row: (row.identity, row.target_age, row.exact_age)).values()
    distances = [1 - compute_mean_cosine(compute_vectors(series)) for series in all_series if len(series) > 1]
    return fmean(distances) if distances else None


def compute_mean_cosine(vectors: Embeddings) -> float:
    """Return the mean dot product of all pairs of different rows, in time and memory linear in their number."""
    total = vectors.sum(0, dtype=np.float64)
    pair_sum = total @ total - np.square(vectors).sum(dtype=np.float64)
    return float(pair_sum / (len(vectors) * (len(vectors) - 1)))
