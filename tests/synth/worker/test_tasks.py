"""Test the task that selects an identity's face in each photo."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from agespan.config.recipe import load_recipe
from agespan.manifests.images import read_photo
from tests.support.common import REPOSITORY_ROOT
from tests.support.in_process_worker import detect_faces, list_photo_paths, start_demo_worker, start_worker

NOSE_INDEX = 2
ORL_PHOTO_WIDTH = 92


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    return start_demo_worker(tmp_path_factory.mktemp("worker"))


def save_image(path, image):
    image.save(path)
    return path


def save_side_by_side(path, images):
    return save_image(path, Image.fromarray(np.hstack(images)))


def test_duplicate_faceless_and_corrupt_photos_are_skipped(worker, photo_paths, tmp_path):
    duplicate_path = save_image(tmp_path / "duplicate.png", Image.fromarray(read_photo(photo_paths[0])))
    blank_path = save_image(tmp_path / "blank.png", Image.new("RGB", (99, 99), "grey"))
    truncated_path = tmp_path / "truncated.jpg"
    truncated_path.write_bytes(Path(photo_paths[0]).read_bytes()[:900])
    detections = detect_faces(worker, [*photo_paths[:2], duplicate_path, blank_path, truncated_path])
    assert [photo.path for photo in detections.face_detections] == photo_paths[:2]
    reasons = [reason.split(":")[0] for reason in detections.skip_reasons_by_path.values()]
    assert reasons == [f"the same picture as {Path(photo_paths[0]).name}", "no face", "unreadable"]


def test_missing_photo_raises_so_that_another_node_can_retry(worker, tmp_path):
    with pytest.raises(OSError, match=r"missing.jpg is unreadable"):
        detect_faces(worker, [tmp_path / "missing.jpg"])


def test_aligned_photos_are_accepted_by_shape_without_detection(worker, tmp_path):
    square_path = save_image(tmp_path / "square.png", Image.new("RGB", (112, 112)))
    oblong_path = save_image(tmp_path / "oblong.png", Image.new("RGB", (92, 112)))
    detections = detect_faces(worker, [square_path, oblong_path], is_aligned=True)
    assert [photo.path for photo in detections.face_detections] == [str(square_path)]
    assert list(detections.skip_reasons_by_path) == [str(oblong_path)]


@pytest.mark.parametrize("identity_position", [0, 1])
class TestGroupPhoto:
    FACE_WIDTH = 200

    @pytest.fixture(scope="class")
    @staticmethod
    def worker(tmp_path_factory):
        return start_demo_worker(tmp_path_factory.mktemp("worker"), {"models.detector.size": 256})

    @pytest.fixture
    def group_path(self, worker, photos, photo_paths, tmp_path, identity_position):
        """A photo of a bystander, with the identity on the left or on the right."""
        paths = list_photo_paths(photos, 2)[:1]
        paths.insert(identity_position, photo_paths[0])
        images = [np.asarray(Image.open(path).resize((self.FACE_WIDTH, self.FACE_WIDTH))) for path in paths]
        group_path = save_side_by_side(tmp_path / "group.png", images)
        assert len(worker.detector(read_photo(group_path))) == 2
        return group_path

    def test_face_that_matches_other_photos_is_selected(self, worker, group_path, photo_paths, identity_position):
        detection = detect_faces(worker, [group_path, *photo_paths[1:]]).face_detections[-1]
        assert detection.landmarks[NOSE_INDEX][0] // self.FACE_WIDTH == identity_position

    def test_group_photo_is_skipped_without_other_photos(self, worker, group_path):
        assert "several faces" in detect_faces(worker, [group_path]).skip_reasons_by_path[str(group_path)]


class TestRealGroupPhotos:
    @pytest.fixture(scope="class")
    @staticmethod
    def worker(testbed, tmp_path_factory):
        return start_worker(tmp_path_factory.mktemp("worker"), load_recipe(REPOSITORY_ROOT / "bench/testbed.yaml"))

    @staticmethod
    def save_pair(testbed, directory, identities, photo_number):
        images = [read_photo(testbed / f"orl/s{identity}/{photo_number}.pgm") for identity in identities]
        return save_side_by_side(directory / f"{identities[0]}-{identities[1]}-{photo_number}.png", images)

    @pytest.fixture
    def couple_paths(self, testbed, tmp_path):
        return [self.save_pair(testbed, tmp_path, (1, 2), photo_number) for photo_number in (1, 2, 3)]

    def test_couple_in_every_photo_is_ambiguous(self, worker, couple_paths):
        assert detect_faces(worker, couple_paths).face_detections == []

    def test_single_face_photo_identifies_face_in_group_photos(self, worker, testbed, couple_paths, tmp_path):
        impostors_path = self.save_pair(testbed, tmp_path, (5, 6), 1)
        detections = detect_faces(worker, [testbed / "orl/s2/4.pgm", *couple_paths, impostors_path])
        nose_positions = [photo.landmarks[NOSE_INDEX][0] for photo in detections.face_detections[1:]]
        assert [position > ORL_PHOTO_WIDTH for position in nose_positions] == [True] * 3
        assert list(detections.skip_reasons_by_path) == [str(impostors_path)]
