"""`agespan models`, with a loopback server in place of the hub."""

import hashlib
import json
from pathlib import Path

import agespan
from agespan.config.recipe import load_recipe
from agespan.synth.backends.registry import resolve_build_models
from tests.support.replicas.default_models import (
    STABLE_DIFFUSION,
    build_default_models,
    run_agespan,
    serve_default_models,
)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-999])


def describe_models(**options):
    """Run `agespan.models`, and return its entries by role."""
    return {model["role"]: model for model in agespan.models(**options)["models"]}


def test_nothing_is_downloaded_by_default(server):
    result = agespan.models()
    assert result["ok"]
    assert {model["state"] for model in result["models"]} == {"not downloaded"}
    assert not server.requests


def test_download_option_fetches_and_describes_each_model(server, monkeypatch):
    serve_default_models(server, monkeypatch)
    models = describe_models(download=True)
    assert {model["state"] for model in models.values()} == {"ready"}
    assert models["age"]["sha256"] == hashlib.sha256(Path(models["age"]["path"]).read_bytes()).hexdigest()
    assert "OpenRAIL" in models["safety_checker"]["terms"]
    assert "non-commercial" in models["age"]["terms"]


def test_truncated_unpinned_weights_are_reported_as_broken(server):
    server.add_repository("someone/model", build_default_models()[STABLE_DIFFUSION])
    overrides = {"models.generator": "someone/model"}
    directory = Path(describe_models(recipe="demo", overrides=overrides, download=True)["generator"]["path"])
    truncate_file(directory / "unet/diffusion_pytorch_model.safetensors")
    generator = describe_models(recipe="demo", overrides=overrides)["generator"]
    assert generator["state"] == "broken"
    assert "models--someone--model and run 'agespan models --download'" in generator["notes"][0]


def test_each_fault_has_suggested_fix(server, tmp_path, monkeypatch):
    serve_default_models(server, monkeypatch)
    resolved_models = resolve_build_models(load_recipe("paper"))
    pack_directory = tmp_path / ".insightface/models/buffalo_l"
    truncate_file(pack_directory / "w600k_r50.onnx")
    truncate_file(next(resolved_models["generator"].path.glob("unet/*.safetensors")))
    (pack_directory / "genderage.onnx").unlink()
    (pack_directory / "buffalo_l").mkdir()
    (pack_directory / "det_10g.onnx").rename(pack_directory / "buffalo_l/det_10g.onnx")

    process = run_agespan("models")

    assert process.returncode == 1
    models = {model["role"]: model for model in json.loads(process.stdout)["models"]}
    expected_states_and_fixes = {
        "detector": ("ready", f"move its files up to {pack_directory}."),
        "matcher": ("broken", "delete that directory"),
        "age": ("broken", "delete that directory"),
        "generator": ("broken", "agespan models --download"),
    }
    for role, (state, suggested_fix) in expected_states_and_fixes.items():
        assert models[role]["state"] == state
        assert suggested_fix in " ".join(models[role]["notes"])
    assert models["quality"]["state"] == "ready"
