import onnx
import pytest
from torch import nn

from agespan.biometrics.networks.backbone import Backbone
from agespan.biometrics.networks.onnx_export import export_module
from tests.support.replicas.matchers import RGB_IMAGES, are_parallel, create_settings
from tests.support.replicas.onnx_matchers import TinyMatcher


def export_and_reload(network, path):
    onnx.save(export_module(network.eval(), RGB_IMAGES[:2]), path, format="protobuf")
    return Backbone(create_settings(path))


def test_exported_flatten_needs_no_host_sync(matcher_path):
    assert not export_and_reload(TinyMatcher(), matcher_path).requires_host_sync


def test_exported_resize_can_be_trained_again(matcher_path):
    network = TinyMatcher(preprocess=nn.Upsample((128, 128), mode="bilinear"))
    assert are_parallel(export_and_reload(network, matcher_path)(RGB_IMAGES), network(RGB_IMAGES))


def test_export_failure_reports_its_cause_and_leaves_stdout_empty(capfd):
    network = TinyMatcher(preprocess=lambda images: images if images.sum() > 0 else -images)
    with pytest.raises(ValueError, match=r"^Could not guard on data-dependent expression"):
        export_module(network.eval(), RGB_IMAGES[:2])
    assert not capfd.readouterr().out
