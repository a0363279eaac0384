"""`agespan run` on real photos, with each preset's default model sources served as replicas."""

import json
import shutil
from typing import NamedTuple

import pytest

from agespan.config.recipe import load_recipe
from agespan.manifests.dataset import Dataset
from agespan.synth.backends.registry import resolve_build_models
from tests.support.fake_worker import to_override_flags
from tests.support.replicas import timm_models
from tests.support.replicas.default_models import (
    STABLE_DIFFUSION,
    redirect_downloads,
    run_agespan,
    serve_default_models,
)
from tests.support.replicas.stable_diffusion import halve_resolution

# Only the amount of work differs from the presets. No source, loss, gate or limit does.
MINIMAL_WORK_OVERRIDES = {
    "device": "cpu",
    "workers": 1,
    "split.validation": 0,
    "regularization.per_group": 1,
    "regularization.steps": 1,
    "personalize.steps": 1,
    "sample.groups": ["old"],
    "sample.steps": 2,
    "sample.keep": 1,
    "sample.tries": 1,
    "edit.steps": 2,
    "finetune.steps": 2,
    "finetune.batch": 4,
}


class PresetRun(NamedTuple):
    result: dict
    log: str


@pytest.fixture
def replicas(server, testbed, monkeypatch):
    """The files of the default models, which `server` serves. The detector is a real one."""
    return serve_default_models(server, monkeypatch, testbed / "models/scrfd.onnx")


def run_preset(preset, testbed, directory):
    """Run `preset` on two photos each of four ORL identities, into `directory/out`, and assert that it succeeds."""
    identity_directories = sorted((testbed / "orl").glob("s*"))
    collection = directory / "photos"
    for identity_directory in identity_directories[:4]:
        destination = collection / identity_directory.name
        destination.mkdir(parents=True)
        for path in sorted(identity_directory.iterdir())[:2]:
            shutil.copy(path, destination)

    # The replicas generate no faces, so their images are replaced by photos of an identity outside the dataset.
    substitute_photos = identity_directories[4]
    flags = ["--out", directory / "out", "--recipe", preset, *to_override_flags(MINIMAL_WORK_OVERRIDES)]
    process = run_agespan(substitute_photos, "run", collection, *flags, module="tests.support.substitution")
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    assert result["audit"]["ok"]
    assert result["build"]["images"]["kept"] > 0
    assert (directory / "out/finetune/matcher.onnx").is_file()
    return PresetRun(result, process.stderr)


@pytest.mark.usefixtures("replicas")
def test_paper_downloads_its_models_and_states_their_terms(testbed, tmp_path):
    log = run_preset("paper", testbed, tmp_path).log
    models = Dataset(tmp_path / "out/dataset").read_info().models
    assert models["generator"].source == STABLE_DIFFUSION
    assert models["safety_checker"].source == STABLE_DIFFUSION
    assert models["quality"].terms == "CC-BY-4.0"
    assert log.index("non-commercial") < log.index("buffalo_l.zip")
    assert "OpenRAIL-M" in log
    assert "OpenRAIL-M" in (tmp_path / "out/dataset/README.md").read_text()


@pytest.mark.usefixtures("replicas")
def test_fast_runs_from_full_cache_without_connecting_to_hub(testbed, silent_server, tmp_path, monkeypatch):
    resolve_build_models(load_recipe("fast"))
    redirect_downloads(monkeypatch, silent_server.url, tmp_path)
    run_preset("fast", testbed, tmp_path)
    assert silent_server.drain_connections() == 0


def test_cusp_measures_edits_with_timm_models(testbed, server, replicas, tmp_path):
    # LPIPS needs a full-width VGG-16, which takes seconds for each 512-pixel edit on a CPU.
    server.add_repository(STABLE_DIFFUSION, halve_resolution(replicas[STABLE_DIFFUSION]))
    server.add_repository("timm/vgg16.tv_in1k", timm_models.build_vgg16())
    server.add_repository("timm/inception_v3.tv_in1k", timm_models.build_inception_v3())
    result = run_preset("cusp", testbed, tmp_path).result
    assert result["build"]["measures"]["fid"] > 0
