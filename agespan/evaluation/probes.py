"""Add the output of another age editor to a gallery, as its probes."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import batched
from typing import NamedTuple

from agespan.biometrics import copy_detection
from agespan.biometrics.age import AgeEstimator
from agespan.biometrics.align import Face
from agespan.biometrics.embed import Embeddings
from agespan.biometrics.face_selection import process_photos
from agespan.biometrics.quality import QualityScorer
from agespan.biometrics.runtime import InferenceRuntime
from agespan.common import progress
from agespan.common.errors import InputError
from agespan.common.grouping import group_by
from agespan.common.storage.paths import PathLikeOrUrl, StoragePath
from agespan.config.recipe import Recipe
from agespan.evaluation.aligner import FaceAligner
from agespan.evaluation.sources import FaceSource
from agespan.manifests.face_set import FaceSet
from agespan.manifests.images import decode_jpeg, encode_jpeg, read_photo
from agespan.manifests.readers.collection import escape_path
from agespan.manifests.readers.probes import Probe, ProbeSet, read_probes
from agespan.manifests.schema import ManifestRow
from agespan.manifests.shards import ShardSample, iter_stored_images, write_shard
from agespan.weights import resolver

_BATCH_SIZE = 8


class _AssignedProbe(NamedTuple):
    identity: int
    probe: Probe


type _ProbeDetection = tuple[_AssignedProbe, Face | str]
"""A probe with its face, or with the reason that it has none."""


def read_source_probes(location: PathLikeOrUrl, source: FaceSource) -> ProbeSet:
    """List the probes at `location`. Raise InputError unless `source` has real photos and every probe's identity."""
    source.check_has_real_photos()
    probes = read_probes(location)
    source_names = source.read_identity_names()
    for probe in probes.items:
        if escape_path(probe.identity_name) not in source_names:
            raise InputError(f"{probe.path} is labelled '{probe.identity_name}', and the source has no such identity.")
    return probes


def add_probes(gallery: FaceSet, probes: ProbeSet, aligner: FaceAligner) -> FaceSet:
    """Return `gallery` with a row for each of `probes` whose identity is in it.

    A probe that cannot be read or has no face is a failure to acquire. Raise InputError if no probe is added.
    """
    assigned_probes = _assign_identities(probes, gallery)
    scorer = _ProbeScorer(gallery, aligner.recipe, aligner.runtime)
    is_aligned = aligner.recipe.photos.aligned
    if is_aligned:
        aligner.check_aligned_images([probe.path for _, probe in assigned_probes], read_photo, "--probes")
    assigned_probes.sort(key=lambda assigned_probe: assigned_probe.identity)
    paths = (probe.path for _, probe in assigned_probes)
    faces = process_photos(paths, read_photo, None if is_aligned else aligner.detector, lambda _, faces: faces[0])
    detections = zip(assigned_probes, faces, strict=True)
    tracked_detections = progress.track_progress(detections, len(assigned_probes), "Reading probes")
    shard_path = aligner.allocate_shard_path()
    write_shard(shard_path, scorer.iter_samples(tracked_detections, shard_path))
    skip_reasons = {**gallery.skip_reasons_by_path, **{file.path: file.reason for file in probes.skipped_files}}
    return replace(gallery, rows=gallery.rows + scorer.rows, skip_reasons_by_path=skip_reasons)


def _assign_identities(probes: ProbeSet, gallery: FaceSet) -> list[_AssignedProbe]:
    """Number each probe's identity as `gallery` does. Probes of identities in other splits are dropped."""
    identity_by_name = {name: identity for identity, name in gallery.names_by_identity.items()}
    gallery_identities = set(gallery.identities)
    assigned_probes = []
    for probe in probes.items:
        identity = identity_by_name.get(escape_path(probe.identity_name))
        if identity is not None and identity in gallery_identities:
            assigned_probes.append(_AssignedProbe(identity, probe))
    if not assigned_probes:
        example_name = gallery.get_identity_name(min(gallery_identities))
        raise InputError(f"--probes has no image of an identity in the evaluated split, such as '{example_name}'.")
    return assigned_probes


class _ProbeScorer:
    """Measures each probe's age, quality and resemblance to the gallery, and collects the probes' rows."""

    def __init__(self, gallery: FaceSet, recipe: Recipe, runtime: InferenceRuntime) -> None:
        self.rows: list[ManifestRow] = []
        self._age_estimator = AgeEstimator(resolver.resolve_onnx_settings("age", recipe.models.age), runtime)
        self._quality_scorer = None
        if "quality" in recipe.gates:
            quality_settings = resolver.resolve_onnx_settings("quality", recipe.models.quality)
            self._quality_scorer = QualityScorer(quality_settings, runtime)
        photos_by_identity = group_by(iter_stored_images(gallery.rows), lambda photo: photo[0].identity)

        @lru_cache(maxsize=1)  # Probes are sorted by identity.
        def compute_gallery_signatures(identity: int) -> Embeddings:
            photos = photos_by_identity.get(identity, [])
            return copy_detection.compute_edge_signatures(decode_jpeg(jpeg) for _, jpeg in photos)

        self._compute_gallery_signatures = compute_gallery_signatures

    def iter_samples(self, detections: Iterable[_ProbeDetection], shard_path: StoragePath) -> Iterator[ShardSample]:
        """Append a row for each of `detections`, and yield a sample of `shard_path` for each that has a face."""
        for batch in batched(detections, _BATCH_SIZE):
            yield from self._iter_batch_samples(batch, shard_path)

    def _iter_batch_samples(self, batch: Sequence[_ProbeDetection], shard_path: StoragePath) -> Iterator[ShardSample]:
        faces = [face for _, face in batch if isinstance(face, Face)]
        crops = [face.extract_crop() for face in faces]
        qualities = [None] * len(crops) if self._quality_scorer is None else self._quality_scorer.score_crops(crops)
        measurements = zip(crops, self._age_estimator.estimate_ages(faces), qualities, strict=True)
        for (identity, probe), face_or_reason in batch:
            row = ManifestRow(f"probe{len(self.rows)}", identity, "test", "synthetic", "probe")
            if probe.target:
                row = replace(row, group=probe.target.group, target_age=probe.target.age)
            if isinstance(face_or_reason, str):
                self.rows.append(replace(row, reason=face_or_reason))
                continue
            crop, age, quality = next(measurements)
            resemblance = copy_detection.compute_resemblance(crop, self._compute_gallery_signatures(identity))
            row = replace(row, measured_age=round(age, 1), quality=quality, resemblance=resemblance)
            self.rows.append(replace(row, shard=str(shard_path)))
            yield row.key, {"jpg": encode_jpeg(crop, synthetic=True)}
