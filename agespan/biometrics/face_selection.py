"""Select one identity's face in each of its photos, and skip the photos that are unusable."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from posixpath import basename
from typing import Any, NamedTuple

import numpy as np

from agespan.biometrics.align import Face, get_image_size
from agespan.biometrics.detect import Detector
from agespan.biometrics.duplicates import Thumbnail, find_duplicates
from agespan.biometrics.embed import Embeddings, Matcher, l2_normalize
from agespan.manifests.build_state.detections import NO_FACE_REASON, FaceDetection, IdentityDetections
from agespan.manifests.images import InvalidImageError, Pixels, hash_pixels, read_photo

# The limits for a group photo are strict, because skipping one costs little, whereas another identity's face would be
# trained on under the wrong label.
_MIN_MATCH_COSINE = 0.4
_MIN_COSINE_MARGIN = 0.15
_MIN_RECURRENCE_RATE = 0.6
_MIN_RECURRENCE_MARGIN = 0.6  # A second face that also recurs in many photos must leave the choice undecided.

_MAX_OUTLIER_COSINE = 0.25
_MIN_FACES_FOR_OUTLIERS = 3  # Of two dissimilar faces, either could be the outlier.

# Skip reasons are stored in `photos.parquet`.
_AMBIGUOUS_FACE_REASON = "several faces, and none clearly matches the person's other photos"
_NOT_SQUARE_REASON = "not square, so not an aligned crop"

MapFunction = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
"""The built-in `map`, or an equivalent that preserves order, such as that of a thread pool."""


class _CroppedFace(NamedTuple):
    """A detected face and its aligned crop."""

    detection: FaceDetection
    crop: Pixels


class _AnalyzedPhoto(NamedTuple):
    """What face selection needs of one photo, so that its full-size pixels can be released."""

    path: str
    faces: list[_CroppedFace]
    thumbnail: Thumbnail
    central_face_index: int | None
    """The face on which the photo is centred, or None if it is not known to be centred."""


@dataclass(frozen=True)
class FaceSelector:
    """Finds the face of one identity in each of its photos, including those that also show other faces."""

    detector: Detector | None
    """None for photos that are aligned crops already."""
    matcher: Matcher
    is_centered: bool = False
    """Whether square photos are centred on their identity, as those of LFW are."""
    read_image: Callable[[str], Pixels] = read_photo

    def __call__(
        self, paths: Sequence[str], map_function: MapFunction = map
    ) -> tuple[IdentityDetections, list[Pixels]]:
        """Return the detections and skip reasons for one identity's `paths`, and the aligned crop of each detection.

        Photos with one face precede group photos in the result. `map_function` may read the photos in threads.
        """
        results = process_photos(paths, self.read_image, self.detector, self._analyze_photo, map_function)
        results_by_path = {str(path): result for path, result in zip(paths, results, strict=True)}
        skip_reasons = {path: result for path, result in results_by_path.items() if isinstance(result, str)}
        photos = [result for result in results_by_path.values() if not isinstance(result, str)]

        # A duplicate of a training photo could otherwise be in the gallery.
        for duplicate_index, original_index in find_duplicates([photo.thumbnail for photo in photos]).items():
            original_name = basename(photos[original_index].path)
            skip_reasons[photos[duplicate_index].path] = f"the same picture as {original_name}"
        photos = [photo for photo in photos if photo.path not in skip_reasons]

        selected_faces = [photo.faces[0] for photo in photos if len(photo.faces) == 1]
        group_photos = [photo for photo in photos if len(photo.faces) > 1]
        matched_indices = self._match_group_photos(group_photos, [face.crop for face in selected_faces])
        for photo, matched_index in zip(group_photos, matched_indices, strict=True):
            face_index = photo.central_face_index if matched_index is None else matched_index
            if face_index is None:
                skip_reasons[photo.path] = _AMBIGUOUS_FACE_REASON
            else:
                selected_faces.append(photo.faces[face_index])

        ordered_reasons = {path: skip_reasons[path] for path in results_by_path if path in skip_reasons}
        detections = IdentityDetections.from_detections([face.detection for face in selected_faces], ordered_reasons)
        return detections, [face.crop for face in selected_faces]

    def _analyze_photo(self, path: str, faces: list[Face]) -> _AnalyzedPhoto:
        """Crop each of the `faces` that were detected in the photo at `path`."""
        image = faces[0].image
        pixel_hash = hash_pixels(image)
        cropped_faces = []
        for face in faces:
            detection = FaceDetection(str(path), pixel_hash, face.box.tolist(), face.landmarks.tolist())
            cropped_faces.append(_CroppedFace(detection, face.extract_crop()))
        central_face_index = find_central_face_index(faces) if self.is_centered and _is_square(image) else None
        return _AnalyzedPhoto(str(path), cropped_faces, Thumbnail.from_face(faces[0]), central_face_index)

    def _match_group_photos(self, photos: list[_AnalyzedPhoto], single_face_crops: list[Pixels]) -> list[int | None]:
        """Return the index of the identity's face in each of the group `photos`, or None where it is ambiguous.

        That face matches `single_face_crops` or, if there are none, recurs in the other group photos. Size is no
        guide: the largest face may be a bystander, and the identity may be absent.
        """
        if not photos:
            return []
        embeddings_by_photo = [self.matcher(face.crop for face in photo.faces) for photo in photos]
        if single_face_crops:
            mean_embedding = self.matcher.compute_mean_embedding(single_face_crops)
            return [
                _find_unambiguous_maximum(embeddings @ mean_embedding, _MIN_MATCH_COSINE, _MIN_COSINE_MARGIN)
                for embeddings in embeddings_by_photo
            ]
        if len(photos) == 1:
            return [None]
        return [
            _find_unambiguous_maximum(rates, _MIN_RECURRENCE_RATE, _MIN_RECURRENCE_MARGIN)
            for rates in compute_recurrence_rates(embeddings_by_photo)
        ]


def compute_recurrence_rates(embeddings_by_photo: Sequence[Embeddings]) -> Iterator[Embeddings]:
    """Yield, for the faces of each photo, the fraction of the other photos that contain a matching face."""
    all_embeddings = np.concatenate(embeddings_by_photo)
    photo_starts = np.cumsum([0, *map(len, embeddings_by_photo[:-1])])
    for index, embeddings in enumerate(embeddings_by_photo):
        is_match = all_embeddings @ embeddings.T >= _MIN_MATCH_COSINE
        photo_has_match = np.logical_or.reduceat(is_match, photo_starts)
        yield np.delete(photo_has_match, index, axis=0).mean(0)


def _find_unambiguous_maximum(scores: Embeddings, min_score: float, min_margin: float) -> int | None:
    """Return the index of the highest score if it reaches `min_score` and exceeds all others by `min_margin`."""
    second_score, best_score = np.sort(scores)[-2:]
    if best_score >= min_score and best_score - second_score >= min_margin:
        return int(scores.argmax())
    return None


def find_outlier_indices(embeddings: Embeddings) -> list[int]:
    """Return the indices of one identity's `embeddings` that do not match the mean of the others."""
    if len(embeddings) < _MIN_FACES_FOR_OUTLIERS:
        return []
    leave_one_out_means = l2_normalize(embeddings.sum(0) - embeddings)
    cosines = (embeddings * leave_one_out_means).sum(1)
    return np.flatnonzero(cosines < _MAX_OUTLIER_COSINE).tolist()


def process_photos[Source, Result](
    sources: Iterable[Source],
    read: Callable[[Source], Pixels],
    detector: Detector | None,
    process: Callable[[Source, list[Face]], Result],
    map_function: MapFunction = map,
) -> Iterator[Result | str]:
    """Yield `process(source, faces)` for each photo, or why it is unusable. Faces are detected in batches.

    Rotated photos are searched too. `map_function` may run `read` and `process` in threads.
    """

    def read_source(source: Source) -> Pixels | str:
        try:
            return read(source)
        except InvalidImageError as error:
            return str(error)

    def process_faces(source_and_faces: tuple[Source, list[Face] | str]) -> Result | str:
        source, faces = source_and_faces
        return faces if isinstance(faces, str) else process(source, faces)

    batch_size = detector.batch_size if detector else 1
    for batch in batched(sources, batch_size):
        images = list(map_function(read_source, batch))
        faces_by_image = find_faces(images, detector, try_rotations=True)
        yield from map_function(process_faces, zip(batch, faces_by_image, strict=True))


def find_faces(
    images: Sequence[Pixels | str], detector: Detector | None, *, try_rotations: bool = False
) -> list[list[Face] | str]:
    """Return at least one face for each image, or why it has none. A string in `images` is returned unchanged.

    Without a `detector`, the images are aligned crops. `try_rotations` is that of `Detector.detect_faces`.
    """
    usable_images = [image for image in images if not isinstance(image, str)]
    detections: Iterator[list[Face] | str]
    if detector:
        faces_by_image = detector.detect_faces(usable_images, try_rotations=try_rotations)
        detections = (faces or NO_FACE_REASON for faces in faces_by_image)
    else:
        detections = map(_wrap_aligned_crop, usable_images)
    return [image if isinstance(image, str) else next(detections) for image in images]


def _wrap_aligned_crop(image: Pixels) -> list[Face] | str:
    """Return the one face of an aligned crop, or why `image` is not such a crop."""
    return [Face.from_aligned(image)] if _is_square(image) else _NOT_SQUARE_REASON


def _is_square(image: Pixels) -> bool:
    return image.shape[0] == image.shape[1]


def find_faces_in_image(image: Pixels, detector: Detector | None) -> list[Face]:
    """Return the faces in `image`, in descending order of confidence. Raise InvalidImageError if there is none.

    Without a `detector`, the image is an aligned crop.
    """
    [faces] = find_faces([image], detector, try_rotations=True)
    if isinstance(faces, str):
        raise InvalidImageError(faces)
    return faces


def find_central_face_index(faces: list[Face]) -> int:
    """Return the index of the face whose landmarks are nearest to the centre of the image that `faces` share."""
    image_centre = get_image_size(faces[0].image) / 2
    offsets = [face.landmarks.mean(0) - image_centre for face in faces]
    return int(np.argmin([np.hypot(x, y) for x, y in offsets]))
