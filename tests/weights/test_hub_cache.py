"""Cached hub models are used without the network, and an incomplete cache is detected."""

import json
import multiprocessing
import shutil

import pytest
from diffusers import StableDiffusionPipeline
from huggingface_hub import HfApi, constants, hf_hub_download, scan_cache_dir, snapshot_download

import agespan
from agespan import InputError
from agespan.config.recipe import load_recipe
from agespan.synth.backends.registry import resolve_build_models
from agespan.weights import resolver
from agespan.weights.downloads import ModelDownloader, ModelNotCachedError
from tests.support.replicas.default_models import (
    EDIFFIQA,
    STABLE_DIFFUSION,
    build_default_models,
    redirect_downloads,
    serve_default_models,
)
from tests.support.replicas.servers import Response
from tests.support.replicas.stable_diffusion import UNUSED_FILE_NAMES

REPOSITORY = "someone/model"
TIMM_FILES = {"config.json": b"{}", "model.safetensors": b"weights", "pytorch_model.bin": b"pickle"}
CHECKER_FILES = {"config.json": b"{}", "preprocessor_config.json": b"{}", "pytorch_model.bin": b"pickle"}


@pytest.fixture
def pipeline_files():
    return build_default_models()[STABLE_DIFFUSION]


def resolve_generator(source=REPOSITORY):
    models = load_recipe("paper", {"models.generator": source}).models
    return resolver.resolve_model("generator", models.generator.source, models, ModelDownloader())


def download_with_diffusers(monkeypatch):
    """Cache REPOSITORY as agespan 0.1.0 did, and return the snapshot's directory."""
    api = HfApi()  # The module-level functions are bound to the endpoint at import time.
    monkeypatch.setattr("diffusers.pipelines.pipeline_utils.model_info", api.model_info)
    monkeypatch.setattr("diffusers.utils.hub_utils.resolve_revision", api.resolve_revision)
    return StableDiffusionPipeline.download(REPOSITORY)


def get_hashes(models):
    return {role: model.info.sha256 for role, model in models.items()}


def test_pipeline_download_omits_unused_files(server, pipeline_files):
    server.add_repository(REPOSITORY, pipeline_files)
    resolve_generator()
    assert sorted(server.list_downloads()) == sorted(pipeline_files.keys() - set(UNUSED_FILE_NAMES))
    assert len(server.list_downloads()) == 15


def test_download_leaves_valid_hub_cache(server, pipeline_files):
    server.add_repository(REPOSITORY, pipeline_files)
    resolve_generator()
    cache = scan_cache_dir(constants.HF_HUB_CACHE)
    assert not cache.warnings
    assert [set(repository.refs) for repository in cache.repos] == [{"main"}]


@pytest.mark.parametrize(
    "overrides",
    [
        {"engine": "diffusion", "models.lpips": REPOSITORY, "models.inception": REPOSITORY},
        {"models.generator": f"{REPOSITORY}/model.safetensors"},
        {"models.matcher": f"timm:{REPOSITORY}", "models.gate_matcher": "timm:resnet18.a1_in1k"},
    ],
)
def test_cached_models_resolve_without_connection(server, silent_server, tmp_path, monkeypatch, overrides):
    serve_default_models(server, monkeypatch)
    server.add_repository(REPOSITORY, TIMM_FILES)
    server.add_repository("timm/resnet18.a1_in1k", TIMM_FILES)
    server.add_repository("CompVis/stable-diffusion-safety-checker", CHECKER_FILES)
    recipe = load_recipe("paper", overrides)
    downloaded_models = resolve_build_models(recipe)
    redirect_downloads(monkeypatch, silent_server.url, tmp_path)
    assert resolve_build_models(recipe) == downloaded_models
    assert silent_server.drain_connections() == 0


def test_models_command_makes_no_connection_with_full_cache(server, silent_server, tmp_path, monkeypatch):
    serve_default_models(server, monkeypatch)
    resolve_build_models(load_recipe("paper"))
    redirect_downloads(monkeypatch, silent_server.url, tmp_path)
    assert {model["state"] for model in agespan.models(download=True)["models"]} == {"ready"}
    assert silent_server.drain_connections() == 0


def test_each_missing_pipeline_file_is_detected_and_restored(server, pipeline_files):
    server.add_repository(REPOSITORY, pipeline_files)
    directory = ModelDownloader().get_pipeline(REPOSITORY)
    for file_name in server.list_downloads():
        (directory / file_name).unlink()
        with pytest.raises(ModelNotCachedError):
            ModelDownloader(offline=True).get_pipeline(REPOSITORY)
        assert (ModelDownloader().get_pipeline(REPOSITORY) / file_name).read_bytes() == pipeline_files[file_name]


def test_interrupted_download_resumes_with_missing_files(server, pipeline_files):
    server.add_repository(REPOSITORY, pipeline_files)
    server.override_responses("GET", "safety_checker/model.safetensors", [Response(status=400)])
    with pytest.raises(InputError, match="could not be downloaded"):
        resolve_generator()
    server.requests.clear()
    assert resolve_generator()["safety_checker"].info.source == REPOSITORY
    assert server.list_downloads() == ["safety_checker/model.safetensors"]


def test_cached_config_does_not_count_as_pipeline(server, pipeline_files):
    server.add_repository(REPOSITORY, pipeline_files)
    ModelDownloader().get_pipeline_config(REPOSITORY)
    with pytest.raises(ModelNotCachedError):
        ModelDownloader(offline=True).get_pipeline(REPOSITORY)


def test_partial_snapshot_of_another_program_is_incomplete(server, pipeline_files):
    server.add_repository(REPOSITORY, pipeline_files)
    snapshot_download(REPOSITORY, ignore_patterns=["tokenizer/special_tokens_map.json"])
    with pytest.raises(ModelNotCachedError):
        ModelDownloader(offline=True).get_pipeline(REPOSITORY)


def test_complete_cache_without_listing_is_used(server, pipeline_files):
    server.add_repository(REPOSITORY, pipeline_files)
    for file_name in pipeline_files.keys() - set(UNUSED_FILE_NAMES):
        hf_hub_download(REPOSITORY, file_name)
    server.requests.clear()
    assert resolve_generator().keys() == {"generator", "safety_checker"}
    assert not server.requests


@pytest.mark.parametrize("missing_prefix", ["safety_checker/", "feature_extractor/", "unet/d", "tokenizer/merges"])
def test_partial_cache_without_listing_is_incomplete(server, pipeline_files, missing_prefix):
    server.add_repository(REPOSITORY, pipeline_files)
    for file_name in pipeline_files.keys() - set(UNUSED_FILE_NAMES):
        if not file_name.startswith(missing_prefix):
            hf_hub_download(REPOSITORY, file_name)
    with pytest.raises(ModelNotCachedError):
        ModelDownloader(offline=True).get_pipeline(REPOSITORY)


def test_checker_cached_without_preprocessor_is_completed(server):
    server.add_repository(REPOSITORY, CHECKER_FILES)
    for file_name in ("config.json", "pytorch_model.bin"):
        hf_hub_download(REPOSITORY, file_name)
    directory = ModelDownloader().get_model_directory(REPOSITORY, "safety checker")
    assert (directory / "preprocessor_config.json").is_file()


def test_pinned_file_cached_from_main_is_used(server, monkeypatch):
    files = serve_default_models(server, monkeypatch)[EDIFFIQA]
    server.add_repository(EDIFFIQA, files, commit="b" * 40)
    [file_name] = files
    cached_path = hf_hub_download(EDIFFIQA, file_name)
    assert str(ModelDownloader(offline=True).get_hub_file(f"{EDIFFIQA}/{file_name}")) == cached_path


def test_file_added_to_cached_repository_is_downloaded(server):
    server.add_repository(REPOSITORY, {"old.onnx": b"old"})
    ModelDownloader().get_hub_file(f"{REPOSITORY}/old.onnx")
    server.add_repository(REPOSITORY, {"old.onnx": b"old", "new.onnx": b"new"}, commit="b" * 40)
    assert ModelDownloader().get_hub_file(f"{REPOSITORY}/new.onnx").read_bytes() == b"new"


def remove_vae_safetensors(files):
    del files["vae/diffusion_pytorch_model.safetensors"]


def shard_unet(files):
    del files["unet/diffusion_pytorch_model.safetensors"]
    shard_names = {f"tensor_{index}": f"diffusion_pytorch_model-0000{index}-of-00002.safetensors" for index in (1, 2)}
    files["unet/diffusion_pytorch_model.safetensors.index.json"] = json.dumps({"weight_map": shard_names}).encode()
    files |= {f"unet/{name}": name.encode() for name in shard_names.values()}


def add_extra_files(files):
    extra_names = ["scheduler/.ipynb_checkpoints/config.json", "tokenizer/added_tokens.json", "unet/notes.txt"]
    files |= dict.fromkeys(extra_names, b"{}")


@pytest.mark.parametrize("modify_files", [None, remove_vae_safetensors, shard_unet, add_extra_files])
def test_fingerprints_equal_those_of_diffusers_download(server, pipeline_files, monkeypatch, modify_files):
    files = dict(pipeline_files)
    if modify_files:
        modify_files(files)
    server.add_repository(REPOSITORY, files)
    diffusers_directory = download_with_diffusers(monkeypatch)
    expected_hashes = get_hashes(resolve_generator(diffusers_directory))
    server.requests.clear()
    assert get_hashes(resolve_generator()) == expected_hashes
    assert not server.requests
    shutil.rmtree(constants.HF_HUB_CACHE)
    assert get_hashes(resolve_generator()) == expected_hashes


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_concurrent_processes_download_each_file_once(server, monkeypatch):
    serve_default_models(server, monkeypatch)
    context = multiprocessing.get_context("fork")  # The children inherit the patched constants.
    processes = [context.Process(target=resolve_build_models, args=[load_recipe("paper")]) for _ in range(3)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0, 0, 0]
    assert len(server.list_downloads()) == len(set(server.list_downloads())) == 17
