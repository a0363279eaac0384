"""Test copy detection, and the treatment of bystanders in edits."""

from dataclasses import replace

import numpy as np
import pytest

from agespan.biometrics import copy_detection
from agespan.biometrics.framing import FRAMINGS
from agespan.manifests.age_groups import AgeTarget
from agespan.manifests.images import read_photo
from agespan.synth.jobs import RegularizationJob
from agespan.synth.worker.regularization import prepare_regularization
from agespan.synth.worker.scoring import DetectedImage, FilteredImage, ImageScorer
from tests.support.in_process_worker import list_photo_paths, start_demo_worker


def compute_copy_score(scorer, face):
    [scores] = scorer.compute_scores([DetectedImage([face], face.extract_crop(), AgeTarget())])
    return scores.copy_score


def test_copies_of_source_and_regularization_photos_are_detected(tmp_path, photos):
    overrides = {"regularization.source": photos, "personalize.losses.prior": 1, "sample.groups": ["old"]}
    worker = start_demo_worker(tmp_path, overrides)
    paths = [list_photo_paths(photos, number)[0] for number in (1, 2, 3)]
    source_face, regularization_face, unrelated_face = (worker.detector(read_photo(path))[0] for path in paths)
    prepare_regularization(worker, RegularizationJob("old", [paths[1]]))
    scorer = ImageScorer(worker, [source_face.extract_crop()])
    assert compute_copy_score(scorer, source_face) > 0.999
    assert compute_copy_score(scorer, regularization_face) > 0.999
    assert compute_copy_score(scorer, unrelated_face) < 0.999


@pytest.mark.parametrize("engine", ["dreambooth", "diffusion"])
def test_copy_is_detected_despite_misplaced_landmarks(tmp_path, photo_paths, engine):
    worker = start_demo_worker(tmp_path, {"engine": engine})
    [source_face] = worker.detector(read_photo(photo_paths[0]))
    copied_face = worker.backend.preprocess_face(source_face)
    center = copied_face.landmarks.mean(0)
    rotation_and_scale = [[1.2, 0.2], [-0.2, 1.2]]
    misplaced_face = replace(copied_face, landmarks=center + (copied_face.landmarks - center) @ rotation_and_scale)
    source_signatures = copy_detection.compute_edge_signatures([source_face.extract_crop()])
    assert copy_detection.compute_resemblance(misplaced_face.extract_crop(), source_signatures) < 0.9
    assert compute_copy_score(ImageScorer(worker, [source_face.extract_crop()]), misplaced_face) > 0.99


class TestBystander:
    @pytest.fixture(scope="class")
    @staticmethod
    def worker(tmp_path_factory):
        overrides = {"engine": "diffusion", "edit.steps": 2, "models.generator.framing": "head"}
        return start_demo_worker(tmp_path_factory.mktemp("worker"), overrides)

    @pytest.fixture
    def source_face(self, worker, photos):
        [face] = worker.detector(read_photo(photos / "J. Secret 1/01.jpg"))
        return face

    @pytest.fixture
    def group_faces(self, worker, photos, source_face):
        """The identity's face and a bystander's, in a photo where the two nearly touch."""
        bystander_photo = read_photo(photos / "J. Secret 2/01.jpg")
        group_photo = np.hstack([source_face.image[:, : round(source_face.box[2])], bystander_photo[:, 45:]])
        identity_face, bystander_face = sorted(worker.detector(group_photo), key=lambda face: face.box[0])
        return identity_face, bystander_face

    def test_preprocessing_masks_only_bystander(self, worker, group_faces):
        identity_face, _ = group_faces
        unmasked_frame = identity_face.to_framed_face(FRAMINGS["head"], 168).image
        frame = worker.backend.preprocess_face(identity_face).image
        assert (frame[:, 130:] == 128).all(2).sum() > 1000 > (unmasked_frame == 128).all(2).sum()
        assert np.array_equal(frame[60:130, 50:120], unmasked_frame[60:130, 50:120])

    def test_face_in_expected_box_is_scored(self, worker, source_face, group_faces):
        scorer = ImageScorer(worker, [source_face.extract_crop()])
        images = [FilteredImage(face.image, AgeTarget(), expected_box=face.box) for face in group_faces]
        identity_image, bystander_image = scorer.score_images(images)
        assert identity_image.scores.similarity > bystander_image.scores.similarity + 0.3

    def test_expected_box_without_face_is_rejected(self, worker, source_face, group_faces):
        scorer = ImageScorer(worker, [source_face.extract_crop()])
        image = FilteredImage(group_faces[0].image, AgeTarget(), expected_box=np.array([0, 0, 9, 9]))
        assert scorer.score_images([image]) == ["no face"]
