"""Evaluate benchmarks that list their pairs, under insightface's ten-fold protocol."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from agespan.biometrics.embed import Embeddings, Matcher, l2_normalize
from agespan.common.array_types import BoolArray
from agespan.common.storage.paths import StoragePath
from agespan.evaluation.identity_overlap import IdentityTemplates
from agespan.evaluation.results import AccuracyChange, FixedPairResult, FoldRates
from agespan.evaluation.statistics.folds import compute_kfold_accuracy
from agespan.evaluation.statistics.intervals import compute_mean_interval
from agespan.evaluation.statistics.rates import DEFAULT_FMRS, ErrorRates, IntArray, Scores, make_fta_fields
from agespan.evaluation.statistics.results import KFoldAccuracy
from agespan.manifests.formats.scores import write_scores
from agespan.manifests.formats.verification_bin import decode_verification_image


@dataclass(frozen=True)
class PairBenchmark:
    """Aligned images, and the labelled pairs of them to compare."""

    images: list[bytes | None]
    """Encoded crops. None is a failure to acquire."""
    identity_names: list[str] | None
    """The identity of each image. None for a .bin verification set, which has no names."""
    pair_indices: IntArray
    """Two indices into `images` for each pair."""
    is_genuine: BoolArray
    fold_count: int = 10

    def embed_images(self, matcher: Matcher) -> Embeddings:
        """Return the flip-augmented embedding of each image, or NaN for a failure to acquire."""
        acquired_indices = [index for index, image in enumerate(self.images) if image]
        crops = (decode_verification_image(image) for image in self.images if image)
        embeddings = np.full((len(self.images), matcher.embedding_size), np.nan, np.float32)
        embeddings[acquired_indices] = matcher.embed_with_flip(crops)
        return embeddings

    def compute_identity_templates(self, embeddings: Embeddings) -> IdentityTemplates:
        """Average the `embeddings` of each identity. Without names, each image is a separate identity."""
        if self.identity_names is None:
            return IdentityTemplates([""] * len(embeddings), embeddings, {})
        names, identity_indices = np.unique(self.identity_names, return_inverse=True)
        embedding_sums = np.zeros((len(names), embeddings.shape[1]), np.float32)
        np.add.at(embedding_sums, identity_indices, np.nan_to_num(embeddings))
        return IdentityTemplates(names.tolist(), l2_normalize(embedding_sums), {})

    def evaluate_matchers(
        self, embeddings_by_matcher: Mapping[str, Embeddings], scores_directory: StoragePath | None = None
    ) -> FixedPairResult:
        """Score the pairs with each matcher, and compare it fold by fold with the matchers before it.

        With `scores_directory`, every score is written there.
        """
        scores_by_matcher = {name: self._score_pairs(embeddings) for name, embeddings in embeddings_by_matcher.items()}
        if scores_directory is not None:
            for number, scores in enumerate(scores_by_matcher.values(), 1):
                genuine_scores, impostor_scores = self._split_scores(scores)
                write_scores(scores_directory, f"matcher-{number}", [genuine_scores], [impostor_scores])
        including_fta = self._compute_rates(scores_by_matcher, exclude_fta=False)
        excluding_fta = self._compute_rates(scores_by_matcher, exclude_fta=True)
        return {
            "genuine_pairs": int(self.is_genuine.sum()),
            "impostor_pairs": int((~self.is_genuine).sum()),
            "folds": self.fold_count,
            "failure_to_acquire": self.images.count(None) / len(self.images),
            "matchers": {
                name: {**rates, **make_fta_fields(rates, excluding_fta[name])} for name, rates in including_fta.items()
            },
        }

    def _score_pairs(self, embeddings: Embeddings) -> Scores:
        """Return the cosine similarity of each pair, or −∞ for a pair with a failure to acquire."""
        left, right = embeddings[self.pair_indices.T]
        return np.nan_to_num((left * right).sum(1), nan=-np.inf)

    def _split_scores(self, scores: Scores) -> tuple[Scores, Scores]:
        """Return the genuine scores, and the impostor scores of acquired pairs."""
        return scores[self.is_genuine], scores[~self.is_genuine & np.isfinite(scores)]

    def _compute_rates(self, scores_by_matcher: Mapping[str, Scores], *, exclude_fta: bool) -> dict[str, FoldRates]:
        results: dict[str, FoldRates] = {}
        for name, scores in scores_by_matcher.items():
            accuracy = compute_kfold_accuracy(scores, self.is_genuine, self.fold_count, exclude_fta=exclude_fta)
            changes = {baseline: _compute_accuracy_change(results[baseline], accuracy) for baseline in results}
            rates = ErrorRates.from_scores(*self._split_scores(scores))
            if exclude_fta:
                rates = rates.exclude_fta()
            results[name] = {
                **accuracy,
                "change": changes,
                "eer": rates.compute_eer(),
                "genuine_pairs": len(rates.genuine_scores),
                "points": [rates.compute_operating_point(fmr).to_result() for fmr in DEFAULT_FMRS],
            }
        return results


def _compute_accuracy_change(before: KFoldAccuracy, after: KFoldAccuracy) -> AccuracyChange:
    """Return `after` minus `before`, with a paired interval over the folds that have pairs."""
    if before["accuracy"] is None or after["accuracy"] is None:
        return {"accuracy": None, "interval": None}
    fold_changes = [
        fold_after - fold_before
        for fold_before, fold_after in zip(before["fold_accuracies"], after["fold_accuracies"], strict=True)
        if fold_before is not None and fold_after is not None
    ]
    return {"accuracy": after["accuracy"] - before["accuracy"], "interval": compute_mean_interval(fold_changes)}
