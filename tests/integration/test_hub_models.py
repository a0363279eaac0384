"""Builds with models other than the defaults, with a loopback server in place of the hub."""

import shutil
from pathlib import Path

import safetensors.torch
import torch

from agespan.manifests.dataset import Dataset
from tests.support.common import DEMO_MODELS, MINIMAL_OVERRIDES, save_safety_checker
from tests.support.fake_worker import to_override_flags
from tests.support.replicas.default_models import run_agespan
from tests.support.replicas.matchers import save_cvlface, save_timm_classifier
from tests.support.replicas.single_file import export_checkpoint

DEFAULT_SAFETY_CHECKER = "CompVis/stable-diffusion-safety-checker"
DEMO_GENERATOR = Path(DEMO_MODELS.generator.source)


def read_files(directory):
    """Return the content of each file below `directory`, by relative path."""
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def run_demo_recipe(command, photos, output_directory, overrides, identity_count):
    """Run `command` in a subprocess with one worker and few steps, and return the CompletedProcess."""
    flags = to_override_flags(MINIMAL_OVERRIDES | {"workers": 1} | overrides)
    return run_agespan(
        command, photos, "--people", identity_count, "--out", output_directory, "--recipe", "demo", *flags
    )


def build_flagging_checker_repository(directory):
    """Return the files of a safety checker that flags every image. Like the default one, it has pickled weights."""
    save_safety_checker(directory, directory, threshold=-2)
    safetensors_path = directory / "model.safetensors"
    torch.save(safetensors.torch.load_file(safetensors_path), directory / "pytorch_model.bin")
    safetensors_path.unlink()
    return read_files(directory)


def write_modified_generator(directory):
    """Copy the demo's generator with slightly scaled U-Net weights, so that its hash is unknown."""
    shutil.copytree(DEMO_GENERATOR, directory)
    weights_path = directory / "unet/diffusion_pytorch_model.safetensors"
    weights = safetensors.torch.load(weights_path.read_bytes())
    safetensors.torch.save_file({name: tensor * 1.01 for name, tensor in weights.items()}, weights_path)


def read_image_hashes_by_seed(dataset):
    return {row.seed: row.sha256 for row in dataset.read_rows() if row.seed}


def test_default_safety_checker_filters_images_of_unknown_generator(server, photos, tmp_path):
    server.add_repository(DEFAULT_SAFETY_CHECKER, build_flagging_checker_repository(tmp_path / "checker"))
    server.add_repository("someone/matcher", {"model.onnx": Path(DEMO_MODELS.matcher.source).read_bytes()})
    write_modified_generator(tmp_path / "generator")
    overrides = {
        "models.generator": str(tmp_path / "generator"),
        "models.matcher": "someone/matcher/model.onnx",
        "personalize.losses.prior": 0,
        "sample.groups": ["old"],
    }

    process = run_demo_recipe("run", photos, tmp_path, overrides, identity_count=4)

    assert process.returncode == 1, process.stderr
    assert "every image was rejected" in process.stderr
    dataset = Dataset(tmp_path / "dataset")
    assert dataset.read_info().models["safety_checker"].source == DEFAULT_SAFETY_CHECKER
    assert {row.reason for row in dataset.read_rows() if row.kind == "synthetic"} == {"unsafe"}
    assert not list(dataset.root.glob("shards/*"))
    assert not list(dataset.root.glob("portraits/*"))


def test_single_file_checkpoint_generates_same_images_as_its_directory(server, photos, finished_run, tmp_path):
    checkpoint_path = tmp_path / "tuned.safetensors"
    export_checkpoint(DEMO_GENERATOR, checkpoint_path, tmp_path / "unused")
    server.add_repository("someone/tuned", {checkpoint_path.name: checkpoint_path.read_bytes()})
    server.add_repository("someone/base", read_files(DEMO_GENERATOR))
    save_safety_checker(tmp_path / "checker", tmp_path / "checker", threshold=2)
    overrides = {
        "models.generator": "someone/tuned/tuned.safetensors",
        "models.generator_config": "someone/base",
        "models.safety_checker": str(tmp_path / "checker"),
    }

    process = run_demo_recipe("build", photos, tmp_path / "out", overrides, identity_count=4)

    assert process.returncode == 0, process.stderr
    assert [name for name in server.list_downloads() if name.endswith(".safetensors")] == [checkpoint_path.name]
    dataset = Dataset(tmp_path / "out")
    assert {"generator_config", "safety_checker"} <= dataset.read_info().models.keys()
    run_directory, _ = finished_run
    expected_hashes = read_image_hashes_by_seed(Dataset(run_directory / "dataset"))
    actual_hashes = read_image_hashes_by_seed(dataset)
    shared_seeds = actual_hashes.keys() & expected_hashes.keys()
    assert shared_seeds
    for seed in shared_seeds:
        assert actual_hashes[seed] == expected_hashes[seed]


def test_torch_matchers_from_hub_work_in_every_role(server, photos, tmp_path):
    save_cvlface(tmp_path / "cvlface")
    save_timm_classifier(tmp_path / "timm")
    server.add_repository("minchul/cvlface_tiny", {"model.safetensors": (tmp_path / "cvlface").read_bytes()})
    server.add_repository("timm/resnet18.a1_in1k", read_files(tmp_path / "timm"))
    sources_by_role = {
        "matcher": "minchul/cvlface_tiny/model.safetensors",
        "gate_matcher": "timm:resnet18",
        "loss_matcher": "timm:timm/resnet18.a1_in1k",
    }
    overrides = {f"models.{role}": source for role, source in sources_by_role.items()} | {
        "personalize.losses.prior": 0,
        "personalize.losses.biometric": 1,
        "personalize.steps": 1,
        "split.test": 0,
        "split.validation": 0,
        "sample.groups": ["old"],
        "sample.keep": 1,
    }

    process = run_demo_recipe("build", photos, tmp_path / "out", overrides, identity_count=1)

    assert process.returncode == 0, process.stderr
    models = Dataset(tmp_path / "out").read_info().models
    assert {role: models[role].source for role in sources_by_role} == sources_by_role
    assert models["gate_matcher"].sha256 == models["loss_matcher"].sha256
    assert "training set" in models["matcher"].terms
