"""The fixtures that all tests share. pyproject.toml loads this module as a pytest plugin."""

import json
import os
import shutil
import uuid
from functools import partial
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings
from playwright.sync_api import sync_playwright

from agespan.common.storage.paths import Url
from agespan.demo_data.faces import write_photos
from tests.support import local_cluster
from tests.support.common import MINIMAL_OVERRIDES, run_cli
from tests.support.fake_worker import to_override_flags
from tests.support.replicas.default_models import redirect_downloads
from tests.support.replicas.servers import ModelServer, SilentServer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def requires_gpu():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("There is no GPU")


@pytest.fixture(scope="session")
def write_directory_once(tmp_path_factory, worker_id):
    """A function that calls `write` on a directory, unless another pytest process has, and returns the directory."""
    root = tmp_path_factory.getbasetemp()
    if worker_id != "master":
        root = root.parent

    def write_directory(name, write):
        with FileLock(root / f"{name}.lock"):
            marker_path = root / f"{name}.done"
            if not marker_path.exists():
                shutil.rmtree(root / name, ignore_errors=True)
                write(root / name)
                marker_path.touch()
        return root / name

    return write_directory


@pytest.fixture(scope="session")
def photos(write_directory_once):
    """Eight drawn identities. Every name holds 'Secret', which no shareable file may, and one is markup."""

    def write_collection(root):
        write_photos(root, identity_count=8, photos_per_identity=6, seed=0)
        for index, directory in enumerate(sorted(root.iterdir())):
            name = "<b>Secret é" if index == 0 else f"J. Secret {index}"
            directory.rename(root / name)

    return write_directory_once("photos", write_collection)


@pytest.fixture(scope="session")
def finished_run(photos, write_directory_once):
    """The directory and the JSON result of one `agespan run` on two Ray workers. Tests copy it before changing it.

    The file `trace` beside the directory lists the run's network calls.
    """
    output_name = "out {a,b} #1"

    def run_pipeline(root):
        root.mkdir()
        tracer = []
        if shutil.which("strace"):
            system_calls = "trace=connect,bind,sendto,sendmsg,sendmmsg"
            tracer = ["strace", "-f", "--seccomp-bpf", "-s0", "-e", system_calls, "-o", root / "trace"]
        flags = to_override_flags({**MINIMAL_OVERRIDES, "workers": 2})
        arguments = ["run", photos, "--out", root / output_name, "--recipe", "demo", *flags, "--json"]
        process = run_cli(*arguments, command_prefix=tracer)
        assert process.returncode == 0, process.stderr
        (root / "result.json").write_text(process.stdout)

    root = write_directory_once("run", run_pipeline)
    return root / output_name, json.loads((root / "result.json").read_text())


@pytest.fixture
def dataset(finished_run, tmp_path):
    return shutil.copytree(finished_run[0] / "dataset", tmp_path / "dataset")


@pytest.fixture(scope="session")
def testbed():
    if not os.environ.get("AGESPAN_TESTBED"):
        pytest.skip("AGESPAN_TESTBED is unset, so there are no real photos or real models to test on")
    return Path(os.environ["AGESPAN_TESTBED"])


@pytest.fixture(scope="session")
def s3():
    """The environment variables that address a real S3 server. They are set in this process too."""
    weed_path = shutil.which("weed")
    if not weed_path:
        pytest.skip("SeaweedFS's weed is not on PATH, so there is no S3 server to test on")
    with local_cluster.start_s3_server(weed_path) as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield variables


@pytest.fixture
def bucket(s3):
    """A new directory on that server, with characters that a pattern or a chained URL would misread."""
    return Url(f"s3://datasets/{uuid.uuid4().hex} [é]::#1")


@pytest.fixture(params=["path", "s3", "other"])
def storage_directory(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("bucket")
    return tmp_path / "folder" if request.param == "path" else Url(f"local://{tmp_path}/folder")


@pytest.fixture
def server(tmp_path, monkeypatch):
    """An empty model server that receives every download. The caches are under `tmp_path`."""
    with ModelServer() as server:
        redirect_downloads(monkeypatch, server.url, tmp_path)
        yield server


@pytest.fixture
def silent_server():
    with SilentServer() as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def _replace_compiler_backend(monkeypatch, backend):
    import torch

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend, fullgraph=True))


@pytest.fixture
def compile_counter(monkeypatch):
    """Counts compilations. A GPU runs the real compiler. On a CPU that would take minutes, so it only traces."""
    import torch
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("inductor" if torch.cuda.is_available() else "eager")
    _replace_compiler_backend(monkeypatch, counter)
    return counter


@pytest.fixture
def broken_compiler(monkeypatch):
    def raise_error(*_):
        raise OSError("no C compiler")

    _replace_compiler_backend(monkeypatch, raise_error)
