"""Test that the ONNX replicas have the known structure of the published files."""

from collections import Counter
from math import prod

import onnx
import pytest

from tests.support.replicas import onnx_models

FLOAT32_BYTE_COUNT = 4


@pytest.fixture(scope="module")
def matcher_graph():
    return onnx_models.build_w600k_r50(width=4).graph


@pytest.fixture(scope="module")
def age_estimator_graph():
    return onnx_models.build_genderage().graph


@pytest.mark.parametrize(
    "build_model",
    [onnx_models.build_w600k_r50, onnx_models.build_genderage, onnx_models.build_det_10g, onnx_models.build_ediffiqa],
)
def test_replica_is_valid_onnx(build_model):
    onnx.checker.check_model(build_model(width=4))


def test_matcher_has_published_operator_counts(matcher_graph):
    expected_counts = {"Conv": 53, "BatchNormalization": 26, "PRelu": 25, "Add": 24, "Flatten": 1, "Gemm": 1}
    assert Counter(node.op_type for node in matcher_graph.node) == expected_counts


def test_matcher_has_published_final_node_names(matcher_graph):
    expected_names = ["BatchNormalization_126", "Flatten_127", "Gemm_128", "BatchNormalization_129"]
    assert [node.name for node in matcher_graph.node[-4:]] == expected_names


def test_age_estimator_has_published_activation_count(age_estimator_graph):
    assert sum(node.op_type == "Relu" for node in age_estimator_graph.node) == 31


def test_age_estimator_has_published_file_size(age_estimator_graph):
    parameter_count = sum(prod(tensor.dims) for tensor in age_estimator_graph.initializer)
    assert FLOAT32_BYTE_COUNT * parameter_count == pytest.approx(1.3e6, rel=0.01)
