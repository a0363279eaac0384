"""Timeouts, retries, offline mode and the server's explanations."""

import time
from dataclasses import replace

import pytest
from huggingface_hub import constants

from agespan import InputError
from agespan.weights import resolver
from agespan.weights.downloads import ModelDownloader
from tests.support.replicas.default_models import create_archive, redirect_downloads
from tests.support.replicas.servers import DEFAULT_COMMIT, Response

HUB_SOURCE = "someone/model/model.onnx"
PACK_SOURCE = "insightface:custom/model.onnx"
CONTENT = b"weights" * 100


@pytest.fixture(autouse=True)
def published_model(server):
    """`CONTENT` at both `HUB_SOURCE` and `PACK_SOURCE`."""
    server.add_repository("someone/model", {"model.onnx": CONTENT})
    server.add_pack("custom", create_archive({"model.onnx": CONTENT}))


@pytest.fixture(autouse=True)
def zero_retry_delays(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)


def read_model(source):
    return resolver.resolve_onnx_model("age", source).path.read_bytes()


@pytest.mark.parametrize("source", [HUB_SOURCE, PACK_SOURCE])
def test_silent_server_times_out_after_retries(silent_server, tmp_path, monkeypatch, source):
    redirect_downloads(monkeypatch, silent_server.url, tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.05)
    monkeypatch.setattr(constants, "HF_HUB_DOWNLOAD_TIMEOUT", 0.05)
    with pytest.raises(InputError, match=r"timed out.*HF_HUB_DOWNLOAD_TIMEOUT"):
        read_model(source)
    assert silent_server.drain_connections() > 1


@pytest.mark.parametrize("failure", [{"status": 503, "body": b""}, {"sent_byte_count": 10}])
@pytest.mark.parametrize(
    ("source", "path"),
    [
        (HUB_SOURCE, "/api/models/someone/model"),
        (HUB_SOURCE, f"/someone/model/resolve/{DEFAULT_COMMIT}/model.onnx"),
        (PACK_SOURCE, "/custom.zip"),
    ],
)
def test_transient_failure_is_retried(server, source, path, failure):
    failed_response = replace(server.get_response("GET", path), **failure)
    server.override_responses("GET", path, [failed_response] * 2)
    server.requests.clear()
    assert read_model(source) == CONTENT
    assert server.requests.count(("GET", path)) == 3


@pytest.mark.parametrize("source", ["nobody/nothing/model.onnx", "insightface:nothing/model.onnx"])
def test_http_404_is_not_retried(server, source):
    with pytest.raises(InputError, match=r"nothing.*404"):
        read_model(source)
    assert len(server.requests) == 1


@pytest.mark.parametrize("failure", [Response(b"<!doctype html>"), Response(status=403)])
def test_failed_pack_download_leaves_no_directory(server, tmp_path, failure):
    server.override_responses("GET", "custom.zip", [failure])
    with pytest.raises(InputError, match="Cannot download insightface's custom"):
        read_model(PACK_SOURCE)
    assert not list(tmp_path.glob(".insightface/models/*/"))
    assert read_model(PACK_SOURCE) == CONTENT


@pytest.mark.parametrize("source", [HUB_SOURCE, PACK_SOURCE])
def test_offline_mode_refuses_download(server, monkeypatch, source):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=f"{source} must be downloaded.*HF_HUB_OFFLINE"):
        read_model(source)
    assert not server.requests


@pytest.mark.parametrize("source", [HUB_SOURCE, PACK_SOURCE])
def test_offline_mode_uses_cache(monkeypatch, source):
    read_model(source)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert read_model(source) == CONTENT


@pytest.mark.parametrize(("status", "error_code"), [(401, "GatedRepo"), (403, "GatedRepo"), (403, "Forbidden")])
@pytest.mark.parametrize(("method", "path_suffix"), [("GET", "/api/models/someone/model"), ("HEAD", ".json")])
def test_access_error_keeps_hub_explanation(server, method, path_suffix, status, error_code):
    explanation = "Access to model someone/model is restricted. Visit its page to ask for access"
    headers = {"X-Error-Code": error_code, "X-Error-Message": explanation}
    server.override_responses(method, path_suffix, [Response(status=status, headers=headers)])
    with pytest.raises(InputError, match=explanation):
        ModelDownloader().get_pipeline("someone/model")
