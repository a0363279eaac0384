"""Select a checkpoint, or a blend of one with the original weights, by its error on the validation split."""

from collections.abc import Iterator, Sequence
from itertools import batched
from statistics import fmean

import numpy as np
import torch
from torch.nn import functional as F

from agespan.biometrics.networks.backbone import Backbone
from agespan.evaluation.embedding_table import EmbeddingTable
from agespan.evaluation.statistics.comparison import Comparison
from agespan.evaluation.statistics.rates import DEFAULT_FMRS
from agespan.manifests.face_set import FaceSet
from agespan.manifests.images import decode_jpeg
from agespan.manifests.schema import ManifestRow
from agespan.manifests.shards import iter_stored_images
from agespan.recfinetune.embedder import CropEmbedder
from agespan.recfinetune.results import Candidate, ScoredCandidate, ValidationErrors
from agespan.torch_utils.checkpoints import CheckpointStore

_BLEND_FACTORS = (0.5, 1.0)
_VALIDATION_FMRS = np.geomspace(0.0001, 0.1, 13).round(6).tolist()
_MAX_VALIDATION_FACES = 15_000
_EMBEDDING_BATCH_SIZE = 64
_REAL_ERROR_TOLERANCE = 0.002
"""The increase of the error on real photos that a candidate may have. At 0, a single pair could reject any gain."""


class CheckpointEvaluator:
    """Loads candidates into one backbone, and measures their errors on the validation faces."""

    def __init__(self, faces: FaceSet, backbone: Backbone, device: torch.device) -> None:
        """Measure the original matcher on `faces`. `backbone` must still have the original weights."""
        self._rows = faces.filter_rows(_is_validation_row).subsample_identities(_MAX_VALIDATION_FACES).rows
        self._real_rows = [row for row in self._rows if row.kind == "real"]
        self._aged_rows = [row for row in self._rows if row.is_aged]
        self._jpegs_by_key = {row.key: jpeg for row, jpeg in iter_stored_images(self._rows)}
        self._backbone = backbone
        self._embedder = CropEmbedder(backbone, device)
        self._original_weights = {name: tensor.to("cpu", copy=True) for name, tensor in backbone.state_dict().items()}
        self.original_candidate: ScoredCandidate = {"step": 0, "blend": 0.0, **self._measure_errors()}

    @property
    def can_measure_errors(self) -> bool:
        """Whether the validation faces form enough pairs for a real or a synthetic error."""
        return self.original_candidate["real"] is not None or self.original_candidate["synthetic"] is not None

    def evaluate_candidates(
        self, checkpoints: CheckpointStore, candidates: Sequence[Candidate]
    ) -> Iterator[ScoredCandidate]:
        """Yield each of `candidates` with its validation errors."""
        for candidate in candidates:
            self.load_candidate(checkpoints, candidate)
            yield {**candidate, **self._measure_errors()}

    def load_candidate(self, checkpoints: CheckpointStore, candidate: Candidate) -> Backbone:
        """Load the weights of `candidate` into the backbone, and return the backbone."""
        step = candidate["step"]
        tuned_weights = checkpoints.load_weights(step) if step else self._original_weights
        blended_weights = {
            name: tensor.lerp(tuned_weights[name], candidate["blend"]) if tensor.is_floating_point() else tensor
            for name, tensor in self._original_weights.items()
        }
        self._backbone.load_state_dict(blended_weights)
        return self._backbone

    def _measure_errors(self) -> ValidationErrors:
        """Measure the loaded weights. Aged images are compared with the gallery or, without one, with each other."""
        embeddings = self._embed_faces()
        gallery_rows = [row for row in self._real_rows if row.role == "gallery"]
        if gallery_rows:
            synthetic_comparison = embeddings.compare_rows(gallery_rows, self._aged_rows)
        else:
            synthetic_comparison = embeddings.compare_rows(self._aged_rows, None)
        real_comparison = embeddings.compare_rows(self._real_rows, None)
        return {"real": _compute_mean_fnmr(real_comparison), "synthetic": _compute_mean_fnmr(synthetic_comparison)}

    @torch.no_grad()
    def _embed_faces(self) -> EmbeddingTable:
        embeddings = [torch.empty(0, self._backbone.embedding_size)]  # torch.cat rejects an empty list.
        for jpegs in batched(self._jpegs_by_key.values(), _EMBEDDING_BATCH_SIZE):
            images = torch.from_numpy(np.stack([decode_jpeg(jpeg) for jpeg in jpegs]))
            embeddings.append(F.normalize(self._embedder(images)).cpu())
        return EmbeddingTable(self._rows, self._jpegs_by_key, torch.cat(embeddings).numpy())


def list_candidates(checkpoint_steps: Sequence[int]) -> list[Candidate]:
    """Return one candidate for each checkpoint and blend factor."""
    return [{"step": step, "blend": blend} for step in checkpoint_steps for blend in _BLEND_FACTORS]


def select_best_candidate(original: ScoredCandidate, candidates: Sequence[ScoredCandidate]) -> ScoredCandidate:
    """Return the eligible candidate with the lowest sum of errors. `original` wins a tie."""
    eligible_candidates = [candidate for candidate in candidates if _is_eligible(candidate, original)]
    return min([original, *eligible_candidates], key=lambda candidate: _sum_errors(candidate, original))


def _is_eligible(candidate: ValidationErrors, original: ValidationErrors) -> bool:
    """Return whether `candidate` has every error that `original` has, and keeps its real error within the tolerance."""
    if original["synthetic"] is not None and candidate["synthetic"] is None:
        return False
    if original["real"] is None:
        return True
    return candidate["real"] is not None and candidate["real"] <= original["real"] + _REAL_ERROR_TOLERANCE


def _sum_errors(candidate: ValidationErrors, original: ValidationErrors) -> float:
    """Return the sum of those errors of `candidate` that `original` also has."""
    error_pairs = [(candidate["real"], original["real"]), (candidate["synthetic"], original["synthetic"])]
    return sum(error for error, original_error in error_pairs if error is not None and original_error is not None)


def _is_validation_row(row: ManifestRow) -> bool:
    """Accept aged images and real photos of any role, since the matcher trains on no photo of this split."""
    if row.is_aged:
        return True
    return row.kind == "real" and bool(row.shard or row.reason)


def _compute_mean_fnmr(comparison: Comparison) -> float | None:
    """Return the mean FNMR over the measurable `_VALIDATION_FMRS`, or None if there are none.

    With few identities, the FNMR at a single threshold is dominated by noise.
    """
    fnmrs = []
    for fmr in _VALIDATION_FMRS:
        rates = comparison.rates if fmr <= max(DEFAULT_FMRS) else comparison.approximate_rates
        fnmr = rates.compute_operating_point(fmr).fnmr
        if fnmr is not None:
            fnmrs.append(fnmr)
    return fmean(fnmrs) if fnmrs else None
