"""Tiny random ONNX matchers, one for each interface that published files have.

They are written by the TorchScript exporter, as those files were. A builder takes only a `path`, saves a matcher there,
and returns its embeddings of `CROPS`.
"""

import warnings

import torch
from torch import nn

from tests.support.replicas.matchers import RAW_IMAGES, RGB_IMAGES


class TinyMatcher(nn.Module):
    """A convolution and a linear layer, with a replaceable function before, between and after them."""

    def __init__(self, preprocess=None, pool=None, get_outputs=None, feature_count=64):
        super().__init__()
        self.preprocess = preprocess or nn.Identity()
        self.convolution = nn.Conv2d(3, 4, kernel_size=28, stride=28)
        self.pool = pool or nn.Flatten()
        self.linear = nn.Linear(feature_count, 8)
        self.get_outputs = get_outputs or nn.Identity()

    def forward(self, images):
        feature_maps = self.convolution(self.preprocess(images))
        return self.get_outputs(self.linear(self.pool(feature_maps)))


def export_network(network, path, *, shape=(1, 3, 112, 112), dtype=torch.float32, dynamic_axes=(0,), opset=13):
    """Write `network` to `path` for an input of `shape`, and return it."""
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        torch.onnx.export(
            network.eval(),
            (torch.zeros(shape, dtype=dtype),),
            path,
            dynamo=False,
            opset_version=opset,
            input_names=["x"],
            dynamic_axes={"x": {axis: f"axis{axis}" for axis in dynamic_axes}},
        )
    return network


def export_with_fixed_batch(network, path, *, batch_size=1, opset=11):
    return export_network(network, path, shape=(batch_size, 3, 112, 112), dynamic_axes=(), opset=opset)


def _embed_in_fixed_batches(network, batch_size):
    return torch.stack([network(image.expand(batch_size, -1, -1, -1))[0] for image in RGB_IMAGES])


def save_with_raw_pixel_input(path):
    network = TinyMatcher(preprocess=lambda images: (images - 127.5) * 0.0078125)
    return export_with_fixed_batch(network, path)(RAW_IMAGES)


def save_with_fixed_batch_of_one(path):
    network = export_with_fixed_batch(TinyMatcher(pool=lambda maps: maps.view(1, -1)), path)
    return _embed_in_fixed_batches(network, batch_size=1)


def save_with_fixed_batch_of_two(path):
    network = export_with_fixed_batch(TinyMatcher(pool=lambda maps: maps.view(2, -1)), path, batch_size=2)
    return _embed_in_fixed_batches(network, batch_size=2)


def save_with_undeclared_batch_of_one(path):
    network = export_network(TinyMatcher(pool=lambda maps: maps.view(1, -1)), path)
    return _embed_in_fixed_batches(network, batch_size=1)


def save_with_opset_20(path):
    network = TinyMatcher(pool=lambda maps: maps.mean((2, 3)), feature_count=4)
    return export_with_fixed_batch(network, path, opset=20)(RGB_IMAGES)


def save_with_norm_and_unit_vector_outputs(path):
    def get_outputs(embeddings):
        norms = embeddings.norm(dim=1, keepdim=True)
        return norms, embeddings / norms, embeddings

    network = export_network(TinyMatcher(get_outputs=get_outputs), path)
    _, _, embeddings = network(RGB_IMAGES)
    return embeddings


def save_with_float16_weights(path):
    network = export_network(TinyMatcher().half(), path, dtype=torch.float16)
    return network.float()(RGB_IMAGES)


def save_with_raw_channels_last_input(path):
    network = TinyMatcher(preprocess=lambda images: (images.permute(0, 3, 1, 2) - 127.5) / 128)
    export_network(network, path, shape=(1, 112, 112, 3))
    return network(RAW_IMAGES.permute(0, 2, 3, 1))


def save_with_dynamic_image_size(path):
    return export_network(TinyMatcher(), path, dynamic_axes=(0, 2, 3))(RGB_IMAGES)
