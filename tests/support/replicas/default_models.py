"""Serve replicas of the default models, and point agespan at a server by patching its module constants."""

import hashlib
import io
import os
import subprocess
import sys
import zipfile
from functools import cache

from huggingface_hub import constants
from insightface.utils import storage

from agespan.weights import checksums
from tests.support.common import REPOSITORY_ROOT
from tests.support.replicas import onnx_models
from tests.support.replicas.stable_diffusion import build_stable_diffusion

STABLE_DIFFUSION = "stable-diffusion-v1-5/stable-diffusion-v1-5"
EDIFFIQA = "opencv/face_image_quality_assessment_ediffiqa"
BUFFALO_L = "insightface:buffalo_l"


@cache
def build_default_models(detector_path=None):
    """Return the files of `paper`'s models by repository or pack. `detector_path` replaces the random detector."""
    detector = detector_path.read_bytes() if detector_path else onnx_models.build_det_10g(width=4).SerializeToString()
    return {
        STABLE_DIFFUSION: build_stable_diffusion(),
        EDIFFIQA: {"ediffiqa_tiny_jun2024.onnx": onnx_models.build_ediffiqa(width=8).SerializeToString()},
        BUFFALO_L: {
            "1k3d68.onnx": b"placeholder",
            "2d106det.onnx": b"placeholder",
            "det_10g.onnx": detector,
            "genderage.onnx": onnx_models.build_genderage(width=8).SerializeToString(),
            "w600k_r50.onnx": onnx_models.build_w600k_r50(width=8).SerializeToString(),
        },
    }


def create_archive(files):
    """Return the bytes of a zip archive of `files`, a mapping from name to content."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def serve_default_models(server, monkeypatch, detector_path=None):
    """Add the replicas to `server`, and replace each pinned SHA-256 with its replica's. Return the replicas."""
    models = build_default_models(detector_path)
    server.add_repository(STABLE_DIFFUSION, models[STABLE_DIFFUSION])
    server.add_repository(EDIFFIQA, models[EDIFFIQA], checksums.PINNED_REVISIONS[EDIFFIQA])
    server.add_pack("buffalo_l", create_archive(models[BUFFALO_L]))
    digests = {
        origin: {name: hashlib.sha256(models[origin][name]).hexdigest() for name in file_names}
        for origin, file_names in checksums.EXPECTED_SHA256.items()
    }
    monkeypatch.setattr(checksums, "EXPECTED_SHA256", digests)
    return models


def redirect_downloads(monkeypatch, url, home_directory):
    """Send this process's downloads to `url`, and cache them under `home_directory`. `run_agespan` inherits both."""
    for name in list(os.environ):
        if name.startswith(("HF_", "XDG_", "TRANSFORMERS_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(home_directory))
    monkeypatch.setenv("HF_ENDPOINT", url)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    # huggingface_hub has already read the environment.
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home_directory / ".cache/huggingface/hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(storage, "MODEL_ZOO_RELEASE_DOWNLOAD_URL", f"{url}/")


def run_agespan(*arguments, module="agespan"):
    """Run `python -m MODULE ARGUMENTS --json` with this process's checksum table and download addresses."""
    program = f"""
import runpy, agespan.weights.checksums, insightface.utils.storage
insightface.utils.storage.MODEL_ZOO_RELEASE_DOWNLOAD_URL = {storage.MODEL_ZOO_RELEASE_DOWNLOAD_URL!r}
agespan.weights.checksums.EXPECTED_SHA256 = {checksums.EXPECTED_SHA256!r}
runpy.run_module({module!r}, run_name="__main__")
"""
    command = [sys.executable, "-c", program, *map(str, arguments), "--json"]
    return subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True, timeout=900)
