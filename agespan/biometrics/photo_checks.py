"""Check the identity labels and the alignment of a collection, on a small sample of its photos."""

import logging
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from insightface.utils.face_align import arcface_dst
from skimage.transform import SimilarityTransform

from agespan.biometrics import pose
from agespan.biometrics.align import Face
from agespan.biometrics.detect import Detector
from agespan.biometrics.embed import Matcher
from agespan.biometrics.preprocessing import FloatArray
from agespan.common.errors import InputError
from agespan.manifests.images import Pixels

log = logging.getLogger(__name__)

_FMR = 0.05
# Correct labels on photos from infancy to adulthood give a true match rate of about 0.7 and a median cosine of 0.45.
# Directories of three identities each give 0.3 and 0.16.
_MIN_TRUE_MATCH_RATE = 0.35
_MIN_MEDIAN_COSINE = 0.25
_MIN_CONCLUSIVE_PHOTO_COUNT = 3  # Two photos decades apart can be as dissimilar as those of two identities.

# In pixels of the crop. Crops that another detector aligned are offset by about 3, and whole heads by 7 or more.
_MAX_TEMPLATE_OFFSET = 5
_MAX_POSE_DEGREES = 30  # Detectors disagree too much on the landmarks of a profile.
_MIN_MEASURED_CROPS = 3

_LABEL_HINT = "Use a directory for each identity, or a table with an 'identity' column."
_SKIP_HINT = "To use the images as they are, add --set photos.verify=false."


class _GenuineScores(NamedTuple):
    """A summary of the cosines between photos that have the same label."""

    true_match_rate: float
    median_cosine: float

    @classmethod
    def from_cosines(cls, cosines_by_identity: Sequence[FloatArray], threshold: float) -> Self:
        cosines = np.concatenate(cosines_by_identity)
        return cls(float(np.mean(cosines > threshold)), float(np.median(cosines)))

    @property
    def are_at_impostor_level(self) -> bool:
        return self.true_match_rate < _MIN_TRUE_MATCH_RATE and self.median_cosine < _MIN_MEDIAN_COSINE

    @property
    def have_no_match(self) -> bool:
        return self.are_at_impostor_level and self.true_match_rate == 0

    def format_summary(self) -> str:
        return (
            f"only {self.true_match_rate:.0%} of the pairs under one name match "
            f"(median cosine {self.median_cosine:.2f})"
        )


def check_identity_labels(
    crops_by_identity: Sequence[Sequence[Pixels]], matcher: Matcher, source: str, names: Sequence[str] | None = None
) -> None:
    """Raise InputError if photos with the same label match hardly better than photos with different labels.

    Each identity needs at least two crops. Where a large age gap could explain the scores, only log a warning: for
    identities with two photos, and for single identities. `source` names the collection in messages, and `names` the
    identities.
    """
    if len(crops_by_identity) < 2:
        return
    cosines_by_identity, threshold = _score_sample(crops_by_identity, matcher)
    photo_counts = np.array([len(crops) for crops in crops_by_identity])
    conclusive_indices: list[int] = np.flatnonzero(photo_counts >= _MIN_CONCLUSIVE_PHOTO_COUNT).tolist()

    def summarize_scores(*indices: int) -> _GenuineScores:
        return _GenuineScores.from_cosines([cosines_by_identity[index] for index in indices], threshold)

    if len(conclusive_indices) >= 2:
        scores = summarize_scores(*conclusive_indices)
        if scores.are_at_impostor_level:
            raise InputError(
                f"Each directory or name in {source} seems to hold many identities: in a sample of "
                f"{photo_counts[conclusive_indices].sum()} photos, {scores.format_summary()}. {_LABEL_HINT} "
                f"{_SKIP_HINT}"
            )

    scores = _GenuineScores.from_cosines(cosines_by_identity, threshold)
    if scores.are_at_impostor_level:
        log.warning(
            "The labels of %s are wrong, unless its photos are many years apart: in a sample of %d photos, %s. %s",
            source,
            photo_counts.sum(),
            scores.format_summary(),
            _LABEL_HINT,
        )
        return

    suspect_indices = [index for index in conclusive_indices if summarize_scores(index).have_no_match]
    if suspect_indices:
        name_list = "" if names is None else f" ({', '.join(names[index] for index in suspect_indices)})"
        log.warning(
            "No two sampled photos match in %d of the %d sampled directories or names of %s%s, so each of those may "
            "contain several identities. %s",
            len(suspect_indices),
            len(crops_by_identity),
            source,
            name_list,
            _LABEL_HINT,
        )


def _score_sample(crops_by_identity: Sequence[Sequence[Pixels]], matcher: Matcher) -> tuple[list[FloatArray], float]:
    """Return the cosines of each identity's genuine pairs, and the threshold at which the impostors give `_FMR`."""
    embeddings = matcher(crop for crops in crops_by_identity for crop in crops)
    identity_count = len(crops_by_identity)
    labels = np.repeat(np.arange(identity_count), [len(crops) for crops in crops_by_identity])
    left, right = np.triu_indices(len(labels), 1)
    cosines = (embeddings @ embeddings.T)[left, right]
    is_genuine = labels[left] == labels[right]
    cosines_by_identity = [cosines[is_genuine & (labels[left] == label)] for label in range(identity_count)]
    return cosines_by_identity, float(np.quantile(cosines[~is_genuine], 1 - _FMR))


def check_alignment(crops: Sequence[Pixels], detector: Detector, source: str) -> None:
    """Raise InputError if the frontal faces in `crops` are, in the median, offset from the ArcFace template.

    `source` names the collection in the message.
    """
    faces = [crop_faces[0] for crop_faces in detector.detect_faces(crops, try_rotations=True) if crop_faces]
    frontal_faces = [face for face in faces if pose.estimate_pose_angle(face.landmarks) <= _MAX_POSE_DEGREES]
    if len(frontal_faces) < _MIN_MEASURED_CROPS:
        return
    median_offset = np.median([_measure_template_offset(face) for face in frontal_faces])
    if median_offset > _MAX_TEMPLATE_OFFSET:
        raise InputError(
            f"The images in {source} are not aligned ArcFace crops: their faces are {median_offset:.0f} pixels of 112 "
            f"from the template (median of {len(frontal_faces)}). RecordIO files, .bin files and inputs with --aligned "
            f"must contain such crops; agespan aligns the image files of any other input. {_SKIP_HINT}"
        )


def _measure_template_offset(face: Face) -> float:
    """Return the mean distance in pixels by which aligning `face` would move the template's points."""
    transform = SimilarityTransform.from_estimate(arcface_dst.astype(np.float64), face.landmarks.astype(np.float64))
    return float(np.linalg.norm(transform(arcface_dst) - arcface_dst, axis=1).mean())
