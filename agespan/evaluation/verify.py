"""Compute the Ori-Ori, Mod-Mod and Ori-Mod error rates of several matchers on the same identities.

Ori stands for the original gallery photos, and Mod for the modified images: every aged image, or probe.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean

from agespan.biometrics.embed import Matcher
from agespan.common.storage.paths import StoragePath
from agespan.evaluation.breakdowns import count_cross_age_pairs, select_columns
from agespan.evaluation.embedding_table import EmbeddingTable
from agespan.evaluation.results import VerificationResult
from agespan.evaluation.scenario import Scenario
from agespan.manifests.face_set import FaceSet
from agespan.manifests.schema import ManifestRow
from agespan.manifests.shards import iter_stored_images

MAX_VERIFICATION_FACES = 100_000
"""Time and memory are quadratic in the number of faces."""


def evaluate_verification(
    faces: FaceSet,
    matchers: Mapping[str, Matcher],
    seed: int,
    min_quality: float = 0,
    scores_directory: StoragePath | None = None,
    *,
    breakdown: Sequence[str] = (),
) -> VerificationResult:
    """Score all pairs of `faces` with each of `matchers`, and compare each matcher with those before it.

    `seed` seeds the bootstrap. The scenarios with probes are repeated on the probes of at least `min_quality`. With
    `scores_directory`, every score is written there. The result is shareable, so the only table columns in it are
    those in `breakdown`.
    """
    faces = replace(faces, extra_columns_by_key=select_columns(faces.extra_columns_by_key, breakdown))
    identity_count = len(faces.identities)
    dropped_identities = _select_dropped_identities(faces)
    faces = faces.filter_rows(lambda row: row.identity not in dropped_identities)
    gallery = [row for row in faces.rows if row.role == "gallery"]
    probes = [row for row in faces.rows if row.is_aged]
    images = {row.key: image for row, image in iter_stored_images(gallery + probes)}
    tables = {name: EmbeddingTable.from_matcher(matcher, faces.rows, images) for name, matcher in matchers.items()}

    def create_probe_scenarios(rows: list[ManifestRow], breakdown_faces: FaceSet | None) -> dict[str, Scenario]:
        if not rows:
            return {}
        return {
            "mod-mod": Scenario(tables, rows, None, seed, breakdown_faces),
            "ori-mod": Scenario(tables, gallery, rows, seed, breakdown_faces),
        }

    scenarios = {"ori-ori": Scenario(tables, gallery, None, seed, faces), **create_probe_scenarios(probes, faces)}
    if scores_directory is not None:
        for name, scenario in scenarios.items():
            scenario.write_scores(scores_directory, name)
    has_quality_scores = any(row.quality is not None for row in probes)
    quality_probes = [row for row in probes if row.quality is not None and row.quality >= min_quality]
    quality_scenarios = create_probe_scenarios(quality_probes, None) if len(quality_probes) < len(probes) else {}
    unchanged_edits = [row for row in faces.rows if row.is_unchanged and row.target_age]
    age_errors = [row.age_error for row in probes + unchanged_edits if row.age_error is not None]
    return {
        "people": identity_count - len(dropped_identities),
        "people_left_out": len(dropped_identities),
        "gallery_photos": len(gallery),
        "probes": len(probes),
        "unchanged_edits": len(unchanged_edits),
        "probes_of_good_quality": len(quality_probes) if has_quality_scores else None,
        "cross_age_pairs": count_cross_age_pairs(scenarios["ori-ori"].subsets),
        "failure_to_acquire": {"gallery": _compute_fta_rate(gallery), "probes": _compute_fta_rate(probes)},
        "age_error": fmean(age_errors) if age_errors else None,
        "scenarios": {name: scenario.compute_results() for name, scenario in scenarios.items()},
        "scenarios_of_good_quality": {name: scenario.compute_results() for name, scenario in quality_scenarios.items()},
    }


def _select_dropped_identities(faces: FaceSet) -> set[int]:
    """Return the identities to drop so that at most `MAX_VERIFICATION_FACES` faces are compared."""
    compared_faces = faces.filter_rows(lambda row: row.role == "gallery" or row.is_aged)
    subsample = compared_faces.subsample_identities(MAX_VERIFICATION_FACES)
    return set(compared_faces.identities) - set(subsample.identities)


def _compute_fta_rate(rows: Sequence[ManifestRow]) -> float | None:
    """Return the fraction of `rows` that have no stored image, or None if there are no rows."""
    return fmean(not row.shard for row in rows) if rows else None
