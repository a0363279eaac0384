"""Resolving local model sources to files and hashes."""

import shutil

import pytest

from agespan import InputError
from agespan.config.recipe import load_recipe
from agespan.synth.backends.registry import resolve_build_models
from agespan.weights import resolver
from tests.support.common import DEMO_MODELS, save_safety_checker
from tests.support.replicas.matchers import save_timm_classifier


def create_matcher_settings(source):
    return load_recipe("demo", {"models.matcher": source}).models.matcher


def test_timm_directory_resolves_as_local_source(tmp_path):
    save_timm_classifier(tmp_path / "timm")
    settings = create_matcher_settings(tmp_path / "timm")
    resolved_settings, info = resolver.resolve_matcher(settings)
    assert resolved_settings == settings
    assert info.source == resolver.LOCAL_SOURCE


def test_timm_directory_hash_depends_on_weights(tmp_path):
    hashes = set()
    for name in ("first", "second"):
        save_timm_classifier(tmp_path / name)  # Each call initializes new random weights.
        _, info = resolver.resolve_matcher(create_matcher_settings(tmp_path / name))
        hashes.add(info.sha256)
    assert len(hashes) == 2


def test_unknown_timm_name_is_rejected():
    with pytest.raises(InputError, match="'timm:nothing' should name a pretrained model"):
        resolver.resolve_matcher(create_matcher_settings("timm:nothing"))


def test_bundled_generator_needs_no_safety_checker():
    assert resolve_build_models(load_recipe("demo")).keys() == {"generator", "detector", "matcher", "age"}


@pytest.fixture
def sharded_generator(tmp_path):
    """A copy of the bundled generator with a shard index and a shard, which diffusers would load in its place."""
    generator = shutil.copytree(DEMO_MODELS.generator.source, tmp_path / "generator")
    (generator / "unet/diffusion_pytorch_model.safetensors.index.json").write_text("{}")
    (generator / "unet/other.fp16-1.safetensors").write_text("original")
    return generator


@pytest.fixture
def sharded_recipe(sharded_generator, tmp_path):
    checker = tmp_path / "checker"
    save_safety_checker(checker, checker, threshold=2)
    return load_recipe("demo", {"models.generator": sharded_generator, "models.safety_checker": checker})


def test_bundled_weights_beside_shard_index_need_safety_checker(sharded_recipe):
    assert "safety_checker" in resolve_build_models(sharded_recipe)


def test_generator_hash_covers_shards(sharded_generator, sharded_recipe):
    original_hash = resolve_build_models(sharded_recipe)["generator"].info.sha256
    (sharded_generator / "unet/other.fp16-1.safetensors").write_text("modified")
    assert resolve_build_models(sharded_recipe)["generator"].info.sha256 != original_hash


@pytest.fixture
def nested_pack_directory(tmp_path, monkeypatch):
    """A cached insightface pack that is one directory too deep, and has only the age model."""
    monkeypatch.setenv("HOME", str(tmp_path))
    directory = tmp_path / ".insightface/models/buffalo_l/buffalo_l"
    directory.mkdir(parents=True)
    (directory / "genderage.onnx").touch()
    return directory


def test_model_in_nested_pack_is_resolved(nested_pack_directory):
    settings = resolver.resolve_onnx_settings("age", load_recipe("paper").models.age)
    assert settings.source == str(nested_pack_directory / "genderage.onnx")


@pytest.mark.usefixtures("nested_pack_directory")
def test_incomplete_pack_is_rejected():
    with pytest.raises(InputError, match=r"has no w600k_r50.onnx.*delete that directory"):
        resolver.resolve_matcher(load_recipe("paper").models.matcher)
