"""Fake workers that identify photos by their pixels, as real workers do."""

from dataclasses import dataclass

from agespan.manifests.build_state.detections import NO_FACE_REASON, IdentityDetections
from agespan.manifests.images import hash_pixels, read_photo
from tests.support.fake_worker import FakeTasks, create_face_detection


@dataclass(frozen=True)
class PixelHashingTasks(FakeTasks):
    """Fake tasks for tests that rename or move photos."""

    def detect_identity_faces(self, config, job):
        """Decode each photo, and return one face for it unless all of its pixels are black."""
        detections = []
        skip_reasons_by_path = {}
        for path in job.paths:
            image = read_photo(path)
            if image.any():
                detections.append(create_face_detection(path, hash_pixels(image)))
            else:
                skip_reasons_by_path[path] = NO_FACE_REASON
        return IdentityDetections.from_detections(detections, skip_reasons_by_path)
