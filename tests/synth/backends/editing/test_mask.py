"""Test the age masks on a constructed network and on real photos."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from agespan import InputError
from agespan.biometrics.age import AgeEstimator
from agespan.biometrics.age_kinds import AgeModelSpec
from agespan.biometrics.age_network import AgeNetwork
from agespan.biometrics.detect import Detector
from agespan.biometrics.framing import CROP_FRAMING, FRAMINGS
from agespan.biometrics.runtime import InferenceRuntime
from agespan.config.recipe import load_recipe
from agespan.manifests.images import read_photo
from agespan.synth.backends.editing.mask import compute_age_masks
from agespan.torch_utils.conversion import to_frames
from tests.support.common import DEMO_MODELS, REPOSITORY_ROOT

HEAD_FRAMING = FRAMINGS["head"]
FRAME_SIZE = 224


@pytest.fixture
def quadrant_network():
    """A classifier with one ReLU unit for each quadrant of the crop.

    The upper two each raise one logit. The lower left lowers both. The lower right would raise both, but is inactive.
    """
    quadrant_layer = nn.Conv2d(3, 4, 2, bias=True)
    quadrant_layer.weight.data = torch.eye(4).view(4, 1, 2, 2).repeat(1, 3, 1, 1)
    quadrant_layer.bias.data = torch.tensor([0.0, 0, 0, -1e6])
    logit_layer = nn.Linear(4, 2)
    logit_layer.weight.data = torch.tensor([[1.0, 0, -1, 1], [0, 1, -1, 1]])
    logit_layer.bias.data = torch.tensor([1e3, 0])
    layers = nn.Sequential(nn.AvgPool2d(56), quadrant_layer, nn.ReLU(inplace=True), nn.Flatten(), logit_layer)
    model_spec = AgeModelSpec((0, 0, 112), 112, (0, 0, 0), 1, (20, 60), is_classifier=True)
    return AgeNetwork(layers, model_spec, CROP_FRAMING, 112)


def test_mask_has_positive_gradients_of_all_classes_through_active_relus(quadrant_network):
    mask = compute_age_masks(quadrant_network, torch.zeros(1, 3, 112, 112))[0, 0]
    np.testing.assert_allclose(mask[28::56, 28::56], [[1, 1], [0, 0]], atol=0.01)


def test_later_gradients_are_not_guided(quadrant_network):
    frames = torch.zeros(1, 3, 112, 112)
    compute_age_masks(quadrant_network, frames)
    [gradient] = torch.autograd.grad(quadrant_network(frames.requires_grad_()).sum(), frames)
    assert gradient[0, 0, 84, 28] < 0


def test_age_network_without_relu_is_rejected(tmp_path):
    model = onnx.load(DEMO_MODELS.age.source)
    for node in model.graph.node:
        node.op_type = node.op_type.replace("Relu", "Tanh")
    onnx.save(model, tmp_path / "age.onnx")
    settings = DEMO_MODELS.age.model_copy(update={"source": str(tmp_path / "age.onnx")})
    with pytest.raises(InputError, match=r"Cannot backpropagate through .*age.onnx .* no ReLU"):
        AgeNetwork.from_settings(settings, HEAD_FRAMING, 64)


class TestRealPhotos:
    @pytest.fixture(scope="class")
    @staticmethod
    def models(testbed):
        return load_recipe(REPOSITORY_ROOT / "bench/testbed.yaml").models

    @pytest.fixture(scope="class")
    @staticmethod
    def faces(testbed, models):
        detector = Detector(models.detector, InferenceRuntime(thread_count=1))
        return [detector(read_photo(testbed / f"orl/s{identity}/2.pgm"))[0] for identity in range(1, 41, 5)]

    @pytest.fixture(scope="class")
    @staticmethod
    def frames(faces):
        return to_frames([face.extract_frame(HEAD_FRAMING, FRAME_SIZE) for face in faces], torch.device("cpu"))

    @pytest.fixture(scope="class")
    @staticmethod
    def age_network(models):
        return AgeNetwork.from_settings(models.age, HEAD_FRAMING, FRAME_SIZE)

    def test_age_network_agrees_with_age_estimator(self, models, faces, frames, age_network):
        estimate_age = AgeEstimator(models.age, InferenceRuntime(thread_count=1))
        ages = age_network.compute_ages(age_network(frames)).numpy()
        assert np.abs(ages - [estimate_age(face) for face in faces]).mean() < 3

    def test_masks_vary_within_face_and_are_low_outside(self, frames, age_network):
        is_face = np.zeros((FRAME_SIZE, FRAME_SIZE), bool)
        is_face[90:195, 70:155] = True
        for mask in compute_age_masks(age_network, frames)[:, 0].numpy():
            assert 0 <= mask.min() < mask.max() == 1
            assert mask[is_face].std() > 0.15
            assert mask[is_face].mean() > 5 * mask[~is_face].mean()
