from unittest.mock import patch

import pytest
from insightface.app.common import Face as InsightFace
from insightface.model_zoo import get_model

from agespan import InputError
from agespan.biometrics.age import AgeEstimator
from agespan.biometrics.attributes import AttributeEstimator
from agespan.biometrics.runtime import InferenceRuntime
from agespan.biometrics.sex import SexClassifier
from agespan.config.models import AgeSettings, SexSettings
from tests.support.common import DEMO_MODELS
from tests.support.sex_models import save_sex_model

RUNTIME = InferenceRuntime()


@pytest.mark.parametrize(("min_male_age", "expected_sex"), [(0, "male"), (100, "female")])
def test_label_matches_insightface(tmp_path, demo_face, min_male_age, expected_sex):
    source = str(save_sex_model(tmp_path / "genderage.onnx", min_male_age))
    reference = get_model(source, providers=["CPUExecutionProvider"])
    reference.input_mean = 0.0
    reference.input_std = 1.0
    reference_face = InsightFace(bbox=demo_face.box)
    reference.get(demo_face.image[..., ::-1].copy(), reference_face)
    [label] = SexClassifier(SexSettings(source=source), RUNTIME).classify_faces([demo_face])
    assert label.sex == expected_sex
    assert reference_face.sex == expected_sex[0].upper()


def test_dlib_classifier_labels_real_men_as_male(testbed, orl_faces):
    classifier = SexClassifier(SexSettings(source=str(testbed / "models/gender.onnx"), kind="dlib"), RUNTIME)
    assert {label.sex for label in classifier.classify_faces(face for [face] in orl_faces)} == {"male"}


@pytest.mark.parametrize(
    ("source", "kind"), [(DEMO_MODELS.matcher.source, "insightface"), (DEMO_MODELS.age.source, "dlib")]
)
def test_model_of_another_kind_is_rejected(source, kind):
    with pytest.raises(InputError, match=f"Cannot load .* sex classifier of kind '{kind}'"):
        SexClassifier(SexSettings(source=source, kind=kind), RUNTIME)


def test_one_session_gives_both_attributes_of_a_shared_file(tmp_path, demo_face):
    source = str(save_sex_model(tmp_path / "genderage.onnx", 40))
    expected_age = AgeEstimator(DEMO_MODELS.age, RUNTIME)(demo_face)
    [expected_label] = SexClassifier(SexSettings(source=source), RUNTIME).classify_faces([demo_face])
    with patch.object(InferenceRuntime, "create_session", wraps=RUNTIME.create_session) as spy:
        estimator = AttributeEstimator(AgeSettings(source=source), SexSettings(source=source), RUNTIME)
    assert spy.call_count == 1
    assert estimator.estimate_attributes([demo_face]) == [(expected_age, expected_label)]


def test_age_estimator_alone_gives_no_label(demo_face):
    [attributes] = AttributeEstimator(DEMO_MODELS.age, None, RUNTIME).estimate_attributes([demo_face])
    assert attributes.sex is None
