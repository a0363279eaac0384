"""The checks of a deep audit, which decode every image and run the models on it, one shard group at a time."""

import io
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import batched
from typing import Literal, NamedTuple

import numpy as np

from agespan.biometrics import copy_detection
from agespan.biometrics.age import AgeEstimator
from agespan.biometrics.detect import Detector
from agespan.biometrics.embed import Embeddings, Matcher, l2_normalize
from agespan.biometrics.framing import CROP_SIZE
from agespan.common.array_types import BoolArray
from agespan.common.grouping import group_by
from agespan.config.models import AgeSettings
from agespan.evaluation.identity_overlap import find_duplicate_identities
from agespan.manifests.age_groups import AgeTarget
from agespan.manifests.audit.findings import AuditCheck, format_identity_label
from agespan.manifests.audit.results import AuditFinding
from agespan.manifests.dataset import Dataset
from agespan.manifests.images import InvalidImageError, Pixels, read_photo
from agespan.manifests.schema import ManifestRow
from agespan.manifests.sex_gate import SexGate

_MAX_AGE_ERROR_YEARS = 25  # Age estimators err by about ten years, and the oldest group is the hardest to generate.
_MIN_GROUP_FRACTION = 0.5  # Of the number of images in the largest age group.
_MAX_IMPOSTOR_SIMILARITY = 0.5

type _ImageKind = Literal["real", "generated"]


class _SampleCheck(NamedTuple):
    """A check that fails on individual images."""

    description: str
    check: AuditCheck


_DRIFT_CHECK = AuditCheck(
    "drift", "Filter on the manifest's similarity, or build again with the gate similarity.", "warning"
)
_INVALID_IMAGE = _SampleCheck(
    "Images cannot be decoded, or are not aligned crops",
    AuditCheck("decoding", "Delete their shards, and repeat the build command."),
)
_COPIED_PHOTO = _SampleCheck(
    "Generated images nearly copy a real photo",
    AuditCheck(
        "copies",
        "Do not share them. Build again with the gate no_copy, or with a lower personalize.steps or "
        "sample.head_start. That gate compares only with source photos, so if it was enabled, remove the identity's "
        "other photo that resembles one.",
    ),
)
_DRIFTED_IDENTITY = _SampleCheck("The majority of an identity's generated images do not match it", _DRIFT_CHECK)
_WRONG_IDENTITY = _SampleCheck("Generated images match another identity, and not the intended one", _DRIFT_CHECK)
_MISSED_TARGET_AGE = _SampleCheck(
    f"Generated images measure more than {_MAX_AGE_ERROR_YEARS} years from their target age",
    AuditCheck("ages", "Filter on the manifest's measured_age, or build again with the gate age.", "warning"),
)
_WRONG_AGE_LABEL = _SampleCheck(
    f"Real photos measure more than {_MAX_AGE_ERROR_YEARS} years from their label",
    AuditCheck("ages", "Check those labels. private/photos.parquet has each key's file.", "warning"),
)
_CHANGED_SEX = _SampleCheck(
    "The majority of an identity's generated images differ from its source photos in model-labelled sex",
    AuditCheck("sex", "Check the identity's photos, and filter on the manifest's measured_sex.", "warning"),
)
_SAMPLE_CHECKS = (
    _INVALID_IMAGE,
    _COPIED_PHOTO,
    _DRIFTED_IDENTITY,
    _WRONG_IDENTITY,
    _MISSED_TARGET_AGE,
    _WRONG_AGE_LABEL,
    _CHANGED_SEX,
)


@dataclass(frozen=True)
class AuditModels:
    """The models of a deep audit, and the recipe's limits on their scores."""

    detector: Detector
    matcher: Matcher
    age_estimator: AgeEstimator
    age_settings: AgeSettings
    min_similarity: float
    max_resemblance: float
    min_sex_confidence: float


class _EmbeddedRow(NamedTuple):
    row: ManifestRow
    embedding: Embeddings


class _Collision(NamedTuple):
    """Two identities whose images of one `kind` match, with one row of each."""

    kind: _ImageKind
    rows: tuple[ManifestRow, ManifestRow]

    @property
    def crosses_splits(self) -> bool:
        first, second = self.rows
        return first.split != second.split


class FaceAudit:
    """Call `audit_shard_group` on each shard group of a dataset, and then `iter_findings`."""

    def __init__(self, dataset: Dataset, models: AuditModels, names_by_identity: Mapping[int, str]) -> None:
        self._dataset = dataset
        self._models = models
        self._names_by_identity = names_by_identity
        self._failed_keys: defaultdict[_SampleCheck, set[str]] = defaultdict(set)
        self._image_counts: Counter[AgeTarget] = Counter()
        self._templates: dict[_ImageKind, list[_EmbeddedRow]] = {"real": [], "generated": []}
        """For each identity, the mean embedding of its images of that kind, with the row of one of them."""
        self._mismatched_images: list[_EmbeddedRow] = []
        """Generated images that do not match their identity, although the majority of its images do."""

    def audit_shard_group(self, rows: Sequence[ManifestRow]) -> None:
        """Check the images of `rows`, which are all the stored rows of some identities."""
        generated_rows = [row for row in rows if row.kind != "real"]
        self._image_counts.update(row.target for row in generated_rows if row.is_aged)
        self._check_target_ages(generated_rows)
        crops = {}
        for row, jpeg in self._dataset.iter_images(rows):
            crop = self._decode_crop(row, jpeg)
            if crop is not None:
                crops[row] = crop
        sorted_rows = sorted(crops, key=lambda row: row.key)
        for identity_rows in group_by(sorted_rows, lambda row: row.identity).values():
            identity_crops = {row: crops[row] for row in identity_rows}
            self._check_similarities(identity_crops)
            self._check_copies(identity_crops)
            self._check_age_labels(identity_rows)
            self._check_sex_labels(identity_rows)

    def iter_findings(self, targets: Sequence[AgeTarget]) -> Iterator[AuditFinding]:
        """Yield the findings on all audited groups. `targets` are the age targets of the dataset's recipe."""
        self._failed_keys[_WRONG_IDENTITY] = self._find_wrong_identity_keys()
        for sample_check in _SAMPLE_CHECKS:
            yield from sample_check.check.report_samples(sample_check.description, self._failed_keys[sample_check])
        yield from self._iter_collision_findings()
        yield from self._iter_balance_findings(targets)

    def _check_similarities(self, crops: dict[ManifestRow, Pixels]) -> None:
        """Compare one identity's generated `crops` with its real ones, or with their mean if it has no real ones."""
        rows = list(crops)
        embeddings = self._models.matcher(crops.values())
        is_real = np.array([row.kind == "real" for row in rows])
        masks: dict[_ImageKind, BoolArray] = {"real": is_real, "generated": ~is_real}
        for kind, mask in masks.items():
            if mask.any():
                self._templates[kind].append(_EmbeddedRow(rows[mask.argmax()], l2_normalize(embeddings[mask].sum(0))))
        template = self._templates["real" if is_real.any() else "generated"][-1].embedding
        mismatched_images = [
            _EmbeddedRow(row, embedding)
            for row, embedding in zip(rows, embeddings, strict=True)
            if row.kind != "real" and embedding @ template < self._models.min_similarity
        ]
        if len(mismatched_images) > np.count_nonzero(~is_real) / 2:
            self._failed_keys[_DRIFTED_IDENTITY].update(image.row.key for image in mismatched_images)
        else:  # A matcher may not recognize an identity as a child. That is a fault only if it matches another.
            self._mismatched_images += mismatched_images

    def _check_copies(self, crops: dict[ManifestRow, Pixels]) -> None:
        """Record the generated images among one identity's `crops` that nearly copy one of its real photos."""
        signatures = copy_detection.compute_edge_signatures(crop for row, crop in crops.items() if row.kind == "real")
        for row, crop in crops.items():
            if row.kind == "real":
                continue
            resemblance = max(copy_detection.compute_resemblance(crop, signatures), row.resemblance or 0)
            if resemblance > self._models.max_resemblance:
                self._failed_keys[_COPIED_PHOTO].add(row.key)

    def _check_age_labels(self, rows: Sequence[ManifestRow]) -> None:
        """Compare the label of each real photo with the age that the build measured on the uncropped photo."""
        for row in rows:
            if row.kind != "real" or not row.labelled_age or not row.measured_age:
                continue
            is_measurable = self._models.age_settings.is_age_in_range(row.labelled_age)
            if is_measurable and abs(row.measured_age - row.labelled_age) > _MAX_AGE_ERROR_YEARS:
                self._failed_keys[_WRONG_AGE_LABEL].add(row.key)

    def _check_sex_labels(self, rows: Sequence[ManifestRow]) -> None:
        """Compare the labels that the build gave one identity's generated images with those of its source photos."""
        gate = SexGate.from_rows(rows, self._models.min_sex_confidence)
        if gate and gate.is_violated_by_majority(rows):
            self._failed_keys[_CHANGED_SEX].update(row.key for row in rows if gate.is_violated(row))

    def _check_target_ages(self, rows: Sequence[ManifestRow]) -> None:
        """Estimate the ages of `rows` on their portraits, since an estimator may need more context than a crop has."""
        detector = self._models.detector
        for batch in batched(self._iter_measurable_portraits(rows), detector.batch_size):
            detections = zip(batch, detector.detect_faces(portrait for _, portrait in batch), strict=True)
            face_by_row = {row: faces[0] for (row, _), faces in detections if faces}
            ages = self._models.age_estimator.estimate_ages(face_by_row.values())
            for row, age in zip(face_by_row, ages, strict=True):
                if abs(row.target.compute_signed_error(age)) > _MAX_AGE_ERROR_YEARS:
                    self._failed_keys[_MISSED_TARGET_AGE].add(row.key)

    def _iter_measurable_portraits(self, rows: Sequence[ManifestRow]) -> Iterator[tuple[ManifestRow, Pixels]]:
        """Decode the portrait of each row, and yield those whose target age is in the estimator's range."""
        for row, jpeg in self._dataset.iter_images(rows, full_size=True):
            portrait = self._decode_image(row, jpeg)
            if portrait is not None and row.target_age and self._models.age_settings.is_age_in_range(row.target_age):
                yield row, portrait

    def _find_wrong_identity_keys(self) -> set[str]:
        """Return the keys of the mismatched images that match another identity."""
        templates = self._templates["real"] or self._templates["generated"]
        embeddings = np.array([template.embedding for template in templates])
        return {
            image.row.key
            for image in self._mismatched_images
            if (embeddings @ image.embedding).max() > _MAX_IMPOSTOR_SIMILARITY
        }

    def _find_collisions(self) -> list[_Collision]:
        """Return each pair of matching identities once: if their real photos match, their generated images also do."""
        collisions: dict[frozenset[int], _Collision] = {}
        for kind, templates in self._templates.items():
            embeddings = np.array([template.embedding for template in templates])
            for first_index, second_index in find_duplicate_identities(embeddings):
                rows = templates[first_index].row, templates[second_index].row
                collisions.setdefault(frozenset(row.identity for row in rows), _Collision(kind, rows))
        return list(collisions.values())

    def _iter_collision_findings(self) -> Iterator[AuditFinding]:
        suggested_fix = "Remove one of each pair with 'agespan forget', or merge their photos and build again."
        groups = group_by(self._find_collisions(), lambda collision: (collision.kind, collision.crosses_splits))
        for (kind, crosses_splits), collisions in groups.items():
            qualifier = " in different splits" if crosses_splits else ""
            check = AuditCheck("collisions", suggested_fix, "error" if crosses_splits and kind == "real" else "warning")
            labels = [
                " and ".join(format_identity_label(row.identity, self._names_by_identity) for row in collision.rows)
                for collision in collisions
            ]
            keys = (row.key for collision in collisions for row in collision.rows)
            yield from check.report_items(f"The {kind} faces of two identities{qualifier} match", labels, keys)

    def _iter_balance_findings(self, targets: Sequence[AgeTarget]) -> Iterator[AuditFinding]:
        counts = {target.label: self._image_counts[target] for target in targets if target.age}
        max_count = max(counts.values())
        min_count = _MIN_GROUP_FRACTION * max_count
        small_groups = [f"{label} ({count:,})" for label, count in counts.items() if count < min_count]
        suggested_fix = "See which gate rejects them in report.html, and raise sample.tries or loosen that gate."
        description = f"Groups have under half as many images as the largest, which has {max_count:,}"
        yield from AuditCheck("balance", suggested_fix, "warning").report_items(description, small_groups)

    def _decode_crop(self, row: ManifestRow, jpeg: bytes) -> Pixels | None:
        """Like `_decode_image`, but an image of another size than an aligned crop is also invalid."""
        crop = self._decode_image(row, jpeg)
        if crop is not None and crop.shape[:2] != (CROP_SIZE, CROP_SIZE):
            self._failed_keys[_INVALID_IMAGE].add(row.key)
            return None
        return crop

    def _decode_image(self, row: ManifestRow, jpeg: bytes) -> Pixels | None:
        """Return the pixels of `jpeg`, or record `row` as invalid and return None."""
        try:
            return read_photo(io.BytesIO(jpeg))
        except InvalidImageError:
            self._failed_keys[_INVALID_IMAGE].add(row.key)
            return None
