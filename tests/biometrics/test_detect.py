import cv2
import numpy as np
import pytest
from insightface.model_zoo.scrfd import SCRFD

from agespan import InputError
from agespan.biometrics.detect import Detector
from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.models import DetectorSettings
from agespan.manifests.images import read_photo
from tests.support.common import DEMO_MODELS


def test_enlarged_photo_gives_the_same_landmarks(demo_face):
    detector = Detector(DEMO_MODELS.detector, InferenceRuntime())
    [enlarged_face] = detector(cv2.resize(demo_face.image, None, fx=9, fy=9))
    assert np.abs(enlarged_face.landmarks / 9 - demo_face.landmarks).max() < 2


def test_face_that_fills_its_photo_is_detected(orl_faces):
    assert [len(faces) for faces in orl_faces] == [1] * 10


def test_inverted_face_with_a_small_landmark_spread_is_rotated(testbed_detector, get_orl_path):
    image = read_photo(get_orl_path(33, 5))
    [upright_face] = testbed_detector(image)
    [[inverted_face]] = testbed_detector.detect_faces([np.rot90(image, 2)], try_rotations=True)
    assert inverted_face.rotate_image(2).landmarks == pytest.approx(upright_face.landmarks)


def test_matcher_is_rejected_as_a_detector():
    with pytest.raises(InputError, match="Cannot load"):
        Detector(DetectorSettings(source=DEMO_MODELS.matcher.source), InferenceRuntime())


@pytest.mark.parametrize(("row_count", "column_count"), [(1, 1), (1, 3), (2, 1)])
def test_decoding_matches_insightface(testbed_models, testbed_detector, get_orl_path, row_count, column_count):
    photos = (read_photo(get_orl_path(identity, 1)) for identity in range(1, 9))
    image = np.vstack([np.hstack([next(photos) for _ in range(column_count)]) for _ in range(row_count)])
    border = round(max(image.shape) / 4)
    padded = cv2.copyMakeBorder(image[..., ::-1], border, border, border, border, cv2.BORDER_CONSTANT)
    source = testbed_models.detector.source
    boxes, landmarks = SCRFD(source, InferenceRuntime().create_session(source)).detect(padded)

    faces = testbed_detector(image)
    assert len(faces) == row_count * column_count
    assert np.array_equal([face.box for face in faces], boxes[:, :4] - border)
    assert np.array_equal([face.landmarks for face in faces], landmarks - border)
