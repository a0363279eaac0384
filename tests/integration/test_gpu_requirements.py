"""GPUs that torch cannot use. torch's CUDA queries are patched to return what they return on such machines."""

import warnings

import pytest
import torch

import agespan
from agespan import InputError
from agespan.synth.worker.factory import WorkerFactory
from agespan.torch_utils import device_selection
from agespan.torch_utils.devices import find_gpu_problem
from agespan.weights import resolver

OLD_DRIVER_WARNING = (
    "CUDA initialization: The NVIDIA driver on your system is too old (found version 12040). Please update your GPU "
    "driver by downloading and installing a new version"
)
ERROR_PATTERNS_BY_PROBLEM = {
    "old driver": r"needs NVIDIA driver 580 or later.*too old \(found version 12040\)",
    "V100": r"Tesla V100.*compute capability 7\.0.*needs 7\.5",
}


@pytest.fixture(params=ERROR_PATTERNS_BY_PROBLEM)
def gpu_problem(request, monkeypatch):
    """A key of ERROR_PATTERNS_BY_PROBLEM, with torch patched to report that problem."""

    def is_cuda_available():
        if request.param == "old driver":
            warnings.warn(OLD_DRIVER_WARNING, stacklevel=1)
            return False
        return True

    monkeypatch.setattr(torch.version, "cuda", "13.2")
    monkeypatch.setattr(torch.cuda, "is_available", is_cuda_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_100", "sm_120", "compute_120"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100-SXM2-16GB")
    find_gpu_problem.cache_clear()
    yield request.param
    find_gpu_problem.cache_clear()


@pytest.fixture(autouse=True)
def forbidden_downloads(monkeypatch):
    monkeypatch.setattr(resolver, "resolve_models", lambda *_: pytest.fail("A download started."))


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_default_run_names_the_cause_before_any_download(gpu_problem, device, photos, tmp_path):
    with pytest.raises(InputError, match=ERROR_PATTERNS_BY_PROBLEM[gpu_problem]):
        agespan.run(photos, tmp_path / "out", overrides={"device": device})
    assert not (tmp_path / "out").exists()


def test_cluster_node_names_the_cause_before_any_download(gpu_problem):
    create_worker = WorkerFactory(
        start_worker=None, recipe=None, dataset=None, driver_models={}, use_gpu=True, thread_count=1, is_local=False
    )
    with pytest.raises(InputError, match=ERROR_PATTERNS_BY_PROBLEM[gpu_problem]):
        create_worker(oom_level=0)


@pytest.mark.usefixtures("gpu_problem")
def test_device_auto_falls_back_to_the_cpu_with_a_warning(caplog):
    device_selection._log_warning_once.cache_clear()
    assert device_selection.count_local_gpus("auto") == 0
    assert "The GPU is not used" in caplog.text
