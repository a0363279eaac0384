import subprocess
import sys

import pytest
from insightface.model_zoo import get_model

from agespan import InputError
from agespan.biometrics.embed import Matcher, l2_normalize
from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.models import MatcherSettings
from tests.support.common import DEMO_MODELS

LOAD_WITHOUT_TORCH_SCRIPT = """
import sys

from agespan.biometrics.embed import Matcher
from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.models import MatcherSettings

Matcher(MatcherSettings(source=sys.argv[1]), InferenceRuntime())
assert "torch" not in sys.modules
"""


def test_embedding_matches_insightface(demo_face):
    crop = demo_face.extract_crop()
    reference = get_model(DEMO_MODELS.matcher.source, providers=["CPUExecutionProvider"])
    expected = l2_normalize(reference.get_feat([crop[..., ::-1].copy()]))
    assert Matcher(DEMO_MODELS.matcher, InferenceRuntime())([crop]) == pytest.approx(expected, abs=1e-5)


def test_real_photo_is_nearest_to_its_identity(testbed_matcher, orl_faces):
    embeddings = testbed_matcher(face.extract_crop() for [face] in orl_faces)
    cosines = embeddings[::2] @ embeddings[1::2].T
    assert cosines.argmax(1).tolist() == [0, 1, 2, 3, 4]


def test_age_estimator_is_rejected_as_a_matcher():
    with pytest.raises(InputError, match="Cannot load"):
        Matcher(MatcherSettings(source=DEMO_MODELS.age.source), InferenceRuntime())


def test_onnx_matcher_does_not_import_torch():
    subprocess.run([sys.executable, "-c", LOAD_WITHOUT_TORCH_SCRIPT, DEMO_MODELS.matcher.source], check=True)
