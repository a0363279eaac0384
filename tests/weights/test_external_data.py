"""ONNX models whose weights are in a second file."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from agespan import InputError
from agespan.common.hashing import compute_file_sha256
from agespan.config.recipe import load_recipe
from agespan.weights import resolver
from tests.support.replicas.onnx_models import build_w600k_r50


def save_with_external_data(model, directory):
    directory.mkdir()
    path = directory / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="model.data", size_threshold=0, convert_attribute=True)
    return path


def get_matcher_hash(source):
    recipe = load_recipe("demo", {"models.matcher": source})
    _, model_info = resolver.resolve_matcher(recipe.models.matcher)
    return model_info.sha256


def build_constant_model(seed):
    """Return a model whose only tensor is a node's attribute."""
    node = helper.make_node("Constant", [], ["output"], value=numpy_helper.from_array(np.full(4, seed)))
    return helper.make_model(helper.make_graph([node], "constant", [], []))


@pytest.fixture
def model_path(tmp_path):
    return save_with_external_data(build_w600k_r50(2), tmp_path / "model")


@pytest.mark.parametrize("build_model", [lambda seed: build_w600k_r50(2, seed), build_constant_model])
def test_hash_covers_external_data(tmp_path, build_model):
    paths = [save_with_external_data(build_model(seed), tmp_path / str(seed)) for seed in (0, 1)]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert get_matcher_hash(paths[0]) != get_matcher_hash(paths[1])


def test_hash_is_independent_of_directory(model_path, tmp_path):
    expected_hash = get_matcher_hash(model_path)
    moved_directory = model_path.parent.rename(tmp_path / "moved")
    assert get_matcher_hash(moved_directory / model_path.name) == expected_hash


def test_single_file_hash_is_file_sha256(tmp_path):
    onnx.save(build_w600k_r50(2), tmp_path / "model.onnx")
    assert get_matcher_hash(tmp_path / "model.onnx") == compute_file_sha256(tmp_path / "model.onnx")


def test_missing_external_data_is_rejected(model_path):
    model_path.with_name("model.data").unlink()
    with pytest.raises(InputError, match=r"external data file model\.data, which is not in"):
        get_matcher_hash(model_path)


def test_external_data_outside_model_directory_is_rejected(model_path, tmp_path):
    model_path.with_name("model.data").rename(tmp_path / "outside")
    model_path.write_bytes(model_path.read_bytes().replace(b"model.data", b"../outside"))
    with pytest.raises(InputError, match=r"\.\./outside, which is not in"):
        get_matcher_hash(model_path)


@pytest.mark.parametrize("source_template", ["someone/model/model.onnx", "local://{path}"])
def test_remote_model_with_external_data_is_rejected(server, model_path, source_template):
    server.add_repository("someone/model", {path.name: path.read_bytes() for path in model_path.parent.iterdir()})
    with pytest.raises(InputError, match=r"model\.data, but only single-file ONNX models are downloaded"):
        get_matcher_hash(source_template.format(path=model_path))
