"""Test the gates, and the measurements that they compare with their thresholds."""

from dataclasses import replace
from typing import get_args

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.transform import Rotation

from agespan.biometrics import copy_detection, pose
from agespan.biometrics.detect import Detector
from agespan.biometrics.quality import QualityScorer
from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.gates import GateName, GateThresholds
from agespan.config.models import QualitySettings
from agespan.config.recipe import load_recipe
from agespan.manifests.age_groups import AgeTarget
from agespan.manifests.images import decode_jpeg, encode_jpeg, read_photo
from agespan.synth.worker.gates import GATES, ImageScores, find_first_gate_failure
from tests.support.common import REPOSITORY_ROOT, save_quality_scorer

SCORES_AT_THRESHOLDS = ImageScores(
    face_count=1, pose_angle=35, quality=0.3, copy_score=0.95, estimated_age=35, age_error=-5, similarity=0.25
)


def test_every_gate_name_but_sex_has_a_gate():
    assert set(GATES) == set(get_args(GateName)) - {"sex"}


def test_scores_at_thresholds_pass():
    assert find_first_gate_failure(GATES, SCORES_AT_THRESHOLDS, GateThresholds()) is None


@pytest.mark.parametrize(
    ("gate_name", "violation", "reason"),
    [
        ("one_face", {"face_count": 2}, "several faces"),
        ("pose", {"pose_angle": 36}, "not frontal"),
        ("quality", {"quality": 0.29}, "low quality"),
        ("quality", {"quality": float("nan")}, "low quality"),
        ("no_copy", {"copy_score": 0.96}, "copy of a photo"),
        ("age", {"age_error": -5.1}, "wrong age"),
        ("age", {"age_error": 5.1}, "wrong age"),
        ("similarity", {"similarity": 0.24}, "unlike the person"),
    ],
)
def test_violation_fails_only_its_gate(gate_name, violation, reason):
    scores = replace(SCORES_AT_THRESHOLDS, **violation)
    assert find_first_gate_failure(GATES, scores, GateThresholds()) == reason
    assert find_first_gate_failure(GATES.keys() - {gate_name}, scores, GateThresholds()) is None


def test_age_error_is_zero_within_target_group():
    assert [AgeTarget("middleaged").compute_signed_error(age) for age in (37, 40, 49, 52)] == [-3, 0, 0, 3]


def test_age_error_of_exact_target_ignores_its_group():
    target = AgeTarget.from_age(45)
    assert target.group == "middleaged"
    assert target.compute_signed_error(41) == -4


@given(st.floats(-70, 70), st.floats(-40, 40), st.floats(-180, 180), st.floats(0.2, 9))
def test_pose_angle_depends_only_on_yaw_and_pitch(yaw, pitch, roll, scale):
    rotation = Rotation.from_euler("yxz", [yaw, pitch, roll], degrees=True)
    landmarks = rotation.apply(pose.LANDMARK_TEMPLATE_3D)[:, :2] * scale + 50
    expected_angle = np.degrees(np.arccos(np.cos(np.radians(yaw)) * np.cos(np.radians(pitch))))
    assert pose.estimate_pose_angle(landmarks) == pytest.approx(expected_angle, abs=1e-3)


def test_quality_scorer_receives_rgb_between_minus_one_and_one(tmp_path):
    settings = QualitySettings(source=str(save_quality_scorer(tmp_path / "scorer.onnx")))
    score_quality = QualityScorer(settings, InferenceRuntime())
    assert score_quality(np.full((112, 112, 3), (51, 255, 255), np.uint8)) == pytest.approx(-0.6, abs=1e-3)


class TestRealPhotos:
    @pytest.fixture(scope="class")
    @staticmethod
    def recipe(testbed):
        return load_recipe(REPOSITORY_ROOT / "bench/testbed.yaml")

    @pytest.fixture(scope="class")
    @staticmethod
    def detector(recipe):
        return Detector(recipe.models.detector, InferenceRuntime())

    @pytest.fixture(scope="class")
    @staticmethod
    def frontal_faces(testbed, detector):
        return [detector(read_photo(testbed / f"orl/s{identity}/1.pgm"))[0] for identity in range(1, 9)]

    @pytest.mark.parametrize("identity", ["s1", "s10", "s16"])
    def test_copy_threshold_separates_transformed_copy_from_another_photo(self, testbed, detector, identity):
        photo = read_photo(testbed / "orl" / identity / "1.pgm")
        other_photo = read_photo(testbed / "orl" / identity / "7.pgm")
        signatures = copy_detection.compute_edge_signatures([detector(photo)[0].extract_crop()])
        mirrored_and_tinted = photo[4:, ::-1] * np.array([0.9, 0.7, 0.5]) + 20
        resized = cv2.resize(mirrored_and_tinted, None, fx=0.7, fy=0.7).astype(np.uint8)
        transformed_copy = decode_jpeg(encode_jpeg(resized, synthetic=True))

        def compute_copy_score(image):
            return copy_detection.compute_resemblance(detector(image)[0].extract_crop(), signatures)

        assert compute_copy_score(transformed_copy) > GateThresholds().no_copy > compute_copy_score(other_photo)

    def test_quality_threshold_separates_sharp_from_blurred(self, recipe, frontal_faces):
        score_quality = QualityScorer(recipe.models.quality, InferenceRuntime())
        for face in frontal_faces:
            crop = face.extract_crop()
            assert score_quality(crop) > recipe.limits.quality > score_quality(cv2.GaussianBlur(crop, (0, 0), 7))

    def test_frontal_faces_pass_pose_threshold(self, recipe, frontal_faces):
        assert max(pose.estimate_pose_angle(face.landmarks) for face in frontal_faces) < recipe.limits.pose
