import pytest

from agespan.biometrics.detect import Detector
from agespan.biometrics.embed import Matcher
from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.recipe import load_recipe
from agespan.manifests.images import read_photo
from tests.support.common import DEMO_MODELS, REPOSITORY_ROOT


@pytest.fixture(scope="session")
def demo_face(photos):
    """The face that the demo's detector locates in one demo photo."""
    [face] = Detector(DEMO_MODELS.detector, InferenceRuntime())(read_photo(min(photos.glob("*/*"))))
    return face


@pytest.fixture(scope="session")
def testbed_models(testbed):
    """The settings of the testbed's real models."""
    return load_recipe(REPOSITORY_ROOT / "bench/testbed.yaml").models


@pytest.fixture(scope="session")
def testbed_detector(testbed_models):
    return Detector(testbed_models.detector, InferenceRuntime())


@pytest.fixture(scope="session")
def testbed_matcher(testbed_models):
    return Matcher(testbed_models.matcher, InferenceRuntime())


@pytest.fixture(scope="session")
def get_orl_path(testbed):
    """A function that returns the path of a photo in the ORL database, by identity (1 to 40) and number (1 to 10)."""
    return lambda identity, photo_number: testbed / f"orl/s{identity}/{photo_number}.pgm"


@pytest.fixture(scope="session")
def orl_faces(testbed_detector, get_orl_path):
    """The detected faces of ten ORL photos: two consecutive ones for each of five identities."""
    paths = [get_orl_path(identity, photo_number) for identity in range(1, 6) for photo_number in (1, 2)]
    return [testbed_detector(read_photo(path)) for path in paths]
