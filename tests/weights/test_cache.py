"""Local copies of models that are stored on S3."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from agespan.common.storage.files import write_bytes
from agespan.common.storage.paths import Url
from agespan.weights.cache import fetch_local_copy


@pytest.fixture
def model_url(bucket, tmp_path, monkeypatch):
    """A model directory whose only file is `unet/weights`. The local cache is empty."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    write_bytes(bucket / "model/unet/weights", b"one")
    return bucket / "model"


def test_concurrent_workers_download_each_file_once(model_url, monkeypatch):
    opened_names = []
    original_open = Url.open

    def record_and_open(url, *arguments):
        opened_names.append(url.name)
        return original_open(url, *arguments)

    monkeypatch.setattr(Url, "open", record_and_open)
    with ThreadPoolExecutor(4) as executor:
        [local_path] = set(executor.map(fetch_local_copy, [str(model_url)] * 4))
    assert opened_names == ["weights"]
    assert (local_path / "unet/weights").read_bytes() == b"one"


def test_changed_model_is_downloaded_again(model_url):
    fetch_local_copy(str(model_url))
    write_bytes(model_url / "unet/weights", b"two")
    assert (fetch_local_copy(str(model_url)) / "unet/weights").read_bytes() == b"two"


def test_single_file_is_downloaded(model_url):
    assert fetch_local_copy(f"{model_url}/unet/weights").read_bytes() == b"one"
