"""Export a matcher to ONNX, with the input convention of insightface's matchers."""

import onnx
import torch

from agespan.biometrics.networks.adapter import PROBE_CROPS, MatcherAdapter
from agespan.biometrics.networks.onnx_export import ONNX_INPUT_NAME
from agespan.biometrics.preprocessing import EXPORT_METADATA, INSIGHTFACE_PREPROCESSING
from agespan.biometrics.runtime import InferenceRuntime


def serialize_matcher_to_onnx(network: MatcherAdapter) -> bytes:
    """Return `network`, which must be on the CPU, as one ONNX file with a dynamic batch size.

    Raise ValueError if the file's embeddings in onnxruntime differ from those of `network`.
    """
    model = network.to_onnx_model()
    # insightface skips its normalization if the names of the first nodes start with "Sub" and "Mul".
    for index, node in enumerate(model.graph.node):
        node.name = f"n{index}_{node.op_type}"
    onnx.helper.set_model_props(model, EXPORT_METADATA)
    content = model.SerializeToString()

    session = InferenceRuntime(thread_count=torch.get_num_threads()).create_session(content)
    [embeddings] = session.run(None, {ONNX_INPUT_NAME: INSIGHTFACE_PREPROCESSING(PROBE_CROPS)})
    network.check_probe_embeddings(embeddings)
    return content
