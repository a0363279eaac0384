"""Detect the face in each generated image, and measure it against its identity and its target age."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from agespan.biometrics import copy_detection, pose
from agespan.biometrics.align import Face, Points
from agespan.biometrics.face_selection import find_faces
from agespan.manifests.age_groups import AgeTarget
from agespan.manifests.build_state.detections import NO_FACE_REASON
from agespan.manifests.images import Pixels, decode_jpeg, encode_jpeg
from agespan.synth.worker.gates import ImageScores
from agespan.synth.worker.state import Worker


class FilteredImage(NamedTuple):
    """A generated image after the safety check."""

    pixels: Pixels | str
    """The image, or the reason why it was rejected."""
    target: AgeTarget
    expected_box: Points | None = None
    """See `HostImage.expected_box`."""


class DetectedImage(NamedTuple):
    """A generated image with at least one face."""

    faces: list[Face]
    """The identity's face comes first."""
    crop: Pixels
    """The aligned crop of the first face."""
    target: AgeTarget


class ScoredImage(NamedTuple):
    """A generated image's scores, and the two files to store if it passes the gates."""

    scores: ImageScores
    crop_jpeg: bytes
    portrait_jpeg: bytes


class ImageScorer:
    """Scores the generated images of one identity. Several threads may use it at once."""

    def __init__(self, worker: Worker, source_crops: list[Pixels]) -> None:
        """`source_crops` must exclude the gallery photos, or the gates would select images that match them."""
        self._worker = worker
        self._mean_embedding = worker.gate_matcher.compute_mean_embedding(source_crops)
        source_signatures = copy_detection.compute_edge_signatures(source_crops)
        self._photo_signatures = np.concatenate([source_signatures, worker.regularization_signatures])

    def score_images(self, images: Sequence[FilteredImage]) -> list[ScoredImage | str]:
        """Return each image with its scores, or the reason why it has none.

        Crops are scored after JPEG compression, so that an audit of the stored files gets the same values.
        """
        detections = find_faces([image.pixels for image in images], self._worker.detector)
        outcomes: dict[int, ScoredImage | str] = {}
        detected_images: dict[int, DetectedImage] = {}
        crop_jpegs: dict[int, bytes] = {}
        for index, (image, detection) in enumerate(zip(images, detections, strict=True)):
            faces = _sort_expected_face_first(detection, image.expected_box)
            if isinstance(faces, str):
                outcomes[index] = faces
                continue
            crop_jpegs[index] = encode_jpeg(faces[0].extract_crop(), synthetic=True)
            detected_images[index] = DetectedImage(faces, decode_jpeg(crop_jpegs[index]), image.target)

        all_scores = self.compute_scores(list(detected_images.values()))
        for (index, detected_image), scores in zip(detected_images.items(), all_scores, strict=True):
            portrait_jpeg = encode_jpeg(detected_image.faces[0].extract_portrait(), synthetic=True)
            outcomes[index] = ScoredImage(scores, crop_jpegs[index], portrait_jpeg)
        return [outcomes[index] for index in range(len(images))]

    def compute_scores(self, images: Sequence[DetectedImage]) -> list[ImageScores]:
        """Return the scores of the first face of each of `images`."""
        worker = self._worker
        crops = [image.crop for image in images]
        qualities = worker.quality_scorer.score_crops(crops) if worker.quality_scorer else [None] * len(crops)
        attributes = worker.attribute_estimator.estimate_attributes([image.faces[0] for image in images])
        embeddings = worker.gate_matcher(crops)
        return [
            ImageScores(
                face_count=len(image.faces),
                pose_angle=pose.estimate_pose_angle(image.faces[0].landmarks),
                quality=quality,
                copy_score=self._compute_copy_score(image),
                estimated_age=age,
                age_error=self._compute_age_error(image.target, age),
                similarity=float(embedding @ self._mean_embedding),
                sex=sex,
            )
            for image, quality, (age, sex), embedding in zip(images, qualities, attributes, embeddings, strict=True)
        ]

    def _compute_copy_score(self, image: DetectedImage) -> float:
        """Return the highest resemblance between `image` and a real photo that the backend received.

        The detector's landmarks may rotate or scale a copy relative to its photo, so this also compares the crop at
        the fixed position that the backend's framing defines.
        """
        fixed_crop = Face.from_aligned(image.faces[0].image, self._worker.backend.framing).extract_crop()
        return max(
            copy_detection.compute_resemblance(crop, self._photo_signatures) for crop in (image.crop, fixed_crop)
        )

    def _compute_age_error(self, target: AgeTarget, estimated_age: float) -> float | None:
        if target.age and self._worker.config.recipe.models.age.is_age_in_range(target.age):
            return target.compute_signed_error(estimated_age)
        return None


def _sort_expected_face_first(faces: list[Face] | str, expected_box: Points | None) -> list[Face] | str:
    """Return `faces` with those centred in `expected_box` first, or `NO_FACE_REASON` if there is none.

    The detector's most confident face in an edit may be an unedited bystander's.
    """
    if expected_box is None or isinstance(faces, str):
        return faces
    sorted_faces = sorted(faces, key=lambda face: not face.is_center_in_box(expected_box))
    return sorted_faces if sorted_faces[0].is_center_in_box(expected_box) else NO_FACE_REASON
