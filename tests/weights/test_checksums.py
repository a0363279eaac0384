"""The default models are verified against their pinned SHA-256."""

import hashlib
from collections import Counter

import pytest
from huggingface_hub import constants

from agespan import InputError
from agespan.common.hashing import compute_file_sha256
from agespan.config.recipe import load_recipe
from agespan.synth.backends.registry import resolve_build_models
from agespan.weights import checksums
from tests.support.replicas.default_models import (
    BUFFALO_L,
    EDIFFIQA,
    STABLE_DIFFUSION,
    create_archive,
    serve_default_models,
)
from tests.support.replicas.servers import DEFAULT_COMMIT, Response

UNET = "unet/diffusion_pytorch_model.safetensors"
PINNED_FILES = [(origin, name) for origin, file_names in checksums.EXPECTED_SHA256.items() for name in file_names]


@pytest.fixture(autouse=True)
def replicas(server, monkeypatch):
    return serve_default_models(server, monkeypatch)


def resolve_default_models(overrides=None):
    return resolve_build_models(load_recipe("paper", overrides))


def publish_files(server, origin, files):
    """Make `server` return `files` for the pack or hub repository `origin`."""
    if origin == BUFFALO_L:
        server.add_pack("buffalo_l", create_archive(files))
    else:
        server.add_repository(origin, files, checksums.PINNED_REVISIONS.get(origin, DEFAULT_COMMIT))


@pytest.mark.parametrize(("origin", "file_name"), PINNED_FILES)
def test_mismatching_download_is_rejected_and_deleted(server, replicas, tmp_path, origin, file_name):
    content = b"another model"
    publish_files(server, origin, replicas[origin] | {file_name: content})
    actual_digest = hashlib.sha256(content).hexdigest()
    expected_digest = checksums.EXPECTED_SHA256[origin][file_name]
    message = f"{file_name} has SHA-256 {actual_digest}.*{expected_digest}.*deleted.*local path"
    with pytest.raises(InputError, match=message):
        resolve_default_models()
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.read_bytes() == content]
    publish_files(server, origin, replicas[origin])
    assert "generator" in resolve_default_models()


@pytest.mark.parametrize(("origin", "file_name"), [(STABLE_DIFFUSION, UNET), (BUFFALO_L, "w600k_r50.onnx")])
def test_server_cannot_omit_pinned_file(server, replicas, origin, file_name):
    publish_files(server, origin, {name: content for name, content in replicas[origin].items() if name != file_name})
    with pytest.raises(InputError, match=file_name):
        resolve_default_models()


def test_corrupt_transfer_is_repeated(server, replicas):
    corrupt_content = bytes(len(replicas[STABLE_DIFFUSION][UNET]))
    server.override_responses("GET", UNET, [Response(corrupt_content)])
    assert (resolve_default_models()["generator"].path / UNET).read_bytes() == replicas[STABLE_DIFFUSION][UNET]


def test_corrupt_cached_hub_file_is_replaced(server, replicas):
    path = resolve_default_models()["generator"].path / UNET
    path.write_bytes(b"corrupt")
    server.requests.clear()
    resolve_default_models()
    assert server.list_downloads() == [UNET]
    assert path.read_bytes() == replicas[STABLE_DIFFUSION][UNET]


def test_corrupt_cached_hub_file_is_rejected_offline(monkeypatch):
    (resolve_default_models()["generator"].path / UNET).write_bytes(b"corrupt")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=f"cached {UNET} has SHA-256.*HF_HUB_OFFLINE"):
        resolve_default_models()


def test_replaced_pack_file_is_rejected_but_kept():
    path = resolve_default_models()["matcher"].path
    path.write_bytes(b"fine-tuned matcher")
    with pytest.raises(InputError, match=r"w600k_r50.onnx has SHA-256.*delete that directory.*local path"):
        resolve_default_models()
    assert path.read_bytes() == b"fine-tuned matcher"


def test_replaced_pack_file_is_accepted_by_path():
    path = resolve_default_models()["matcher"].path
    path.write_bytes(b"fine-tuned matcher")
    assert resolve_default_models({"models.matcher": path})["matcher"].info.sha256 == compute_file_sha256(path)


def test_pinned_revision_is_downloaded_after_main_moves(server, replicas):
    [(file_name, content)] = replicas[EDIFFIQA].items()
    server.add_repository(EDIFFIQA, {file_name: b"newer model"}, commit="b" * 40)
    assert resolve_default_models()["quality"].path.read_bytes() == content


def test_each_file_is_hashed_once_per_process(monkeypatch):
    hash_counts = Counter()

    def count_and_hash(path):
        hash_counts[path.stat().st_ino, path.name] += 1
        return compute_file_sha256(path)

    monkeypatch.setattr(checksums, "compute_file_sha256", count_and_hash)
    resolve_default_models()
    resolve_default_models()
    assert set(hash_counts.values()) == {1}
