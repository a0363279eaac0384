import pytest
from insightface.app.common import Face as InsightFace
from insightface.model_zoo import get_model

from agespan import InputError
from agespan.biometrics.age import AgeEstimator
from agespan.biometrics.runtime import InferenceRuntime
from tests.support.common import DEMO_MODELS


def test_age_matches_insightface(demo_face):
    reference = get_model(DEMO_MODELS.age.source, providers=["CPUExecutionProvider"])
    # These are the values that insightface infers for the real genderage.onnx.
    reference.input_mean = 0.0
    reference.input_std = 1.0
    _, rounded_age = reference.get(demo_face.image[..., ::-1].copy(), InsightFace(bbox=demo_face.box))
    assert AgeEstimator(DEMO_MODELS.age, InferenceRuntime())(demo_face) == pytest.approx(rounded_age, abs=0.51)


def test_real_adults_get_adult_ages(testbed_models, orl_faces):
    estimator = AgeEstimator(testbed_models.age, InferenceRuntime())
    assert all(18 < estimator(face) < 65 for [face] in orl_faces)


def test_matcher_is_rejected_as_an_age_estimator():
    settings = DEMO_MODELS.age.model_copy(update={"source": DEMO_MODELS.matcher.source})
    with pytest.raises(InputError, match="Cannot load"):
        AgeEstimator(settings, InferenceRuntime())
