import onnx
import pytest
import torch
from torch import nn

from agespan import InputError
from agespan.biometrics.networks.backbone import Backbone
from tests.support.common import DEMO_MODELS
from tests.support.replicas.matchers import RGB_IMAGES, create_settings
from tests.support.replicas.onnx_matchers import export_with_fixed_batch


def test_weights_that_the_exporter_shared_are_all_trainable(matcher_path):
    network = nn.Sequential(
        nn.Conv2d(3, 4, 28, 28), nn.PReLU(4), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 4), nn.BatchNorm1d(4)
    )
    export_with_fixed_batch(network, matcher_path)
    assert "Identity" in {node.op_type for node in onnx.load(matcher_path).graph.node}
    backbone = Backbone(create_settings(matcher_path))
    expected_count = sum(parameter.numel() for parameter in network.parameters())
    assert sum(parameter.numel() for parameter in backbone.parameters()) == expected_count


def test_prelu_slopes_with_a_batch_axis_load_for_bf16(matcher_path):
    model = onnx.load(DEMO_MODELS.matcher.source)
    slope_names = {node.input[1] for node in model.graph.node if node.op_type == "PRelu"}
    assert slope_names
    for tensor in model.graph.initializer:
        if tensor.name in slope_names:
            tensor.dims.insert(0, 1)
    onnx.save(model, matcher_path)
    backbone = Backbone(create_settings(matcher_path), torch.bfloat16)
    assert backbone(RGB_IMAGES).equal(Backbone(DEMO_MODELS.matcher)(RGB_IMAGES))


def test_wrong_conversion_fails_before_training(monkeypatch):
    monkeypatch.setattr("onnx2torch.convert", lambda *_, **__: nn.Conv2d(3, 128, 112))
    with pytest.raises(InputError, match=r"Cannot convert .* other embeddings"):
        Backbone(DEMO_MODELS.matcher)
