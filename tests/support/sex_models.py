"""A sex classifier for drawn faces, whose labels a test can predict."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.common import DEMO_MODELS

_LOGITS_PER_YEAR = 2


def save_sex_model(path, min_male_age):
    """Write the demo's age estimator with sex logits that label faces above `min_male_age` as male. Return `path`."""
    model = onnx.load(DEMO_MODELS.age.source)
    graph = model.graph
    weights = np.float32([[0, 0, 0], [0, 0, 0], [0, 100 * _LOGITS_PER_YEAR, 1]])
    biases = np.float32([0, -min_male_age * _LOGITS_PER_YEAR, 0])
    graph.initializer.append(numpy_helper.from_array(weights, "sex_weights"))
    graph.initializer.append(numpy_helper.from_array(biases, "sex_biases"))
    graph.node.append(helper.make_node("Gemm", [graph.output[0].name, "sex_weights", "sex_biases"], ["attributes"]))
    graph.output[0].name = "attributes"
    onnx.save(model, path)
    return path
