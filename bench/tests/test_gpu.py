import json
from functools import partial

import pytest
import torch

from agespan.torch_utils.execution import StageRunner
from bench import gpu
from bench.gpu_tables import format_tables
from bench.measurement import FallbackError, measure_in_process
from bench.networks import create_full_size_pipeline
from bench.whole_run import check_build_execution


def test_random_networks_have_the_sizes_of_stable_diffusion():
    with torch.device("meta"):
        pipeline = create_full_size_pipeline(with_safety_checker=True)
    models = (pipeline.unet, pipeline.vae, pipeline.text_encoder, pipeline.safety_checker)
    assert [model.num_parameters() for model in models] == [859_520_964, 83_653_863, 123_060_480, 303_981_588]


def test_scaled_down_parts_print_their_rows(tmp_path, monkeypatch, capsys):
    def measure_benchmarks(benchmarks, _):
        return {key: measure_in_process(benchmark) for key, benchmark in benchmarks.items()}

    monkeypatch.setattr(gpu, "measure_benchmarks", measure_benchmarks)  # Each process would import torch again.
    parts = ["fast", "edits", "run-fast"]
    assert gpu.main([*parts, "--small", "--results", str(tmp_path), "--set", "sample.keep=1"]) == 0
    tables = capsys.readouterr().out
    for row in ("| `fast` | agespan |", "| diffusion |", "| network |", "| `fast`, 8 identities | Fine-tuning |"):
        assert row in tables
    assert json.loads((tmp_path / "run-fast.json").read_text())["identity_seconds"]["examining"] > 0


def test_benchmark_fails_where_a_worker_would_fall_back(broken_compiler):
    runner = StageRunner(torch.device("cpu"))
    double = partial(runner.compile_function(lambda values: values * 2), torch.ones(2))
    with pytest.raises(FallbackError, match="no C compiler"):
        measure_in_process(lambda _: runner.run_stage("sampling", double))


def test_tuned_peer_is_the_fastest_tuned_side_of_each_stage():
    stage_seconds = {
        "agespan": {"training": 20, "sampling": 20},
        "stock training": {"training": 160},
        "stock sampling": {"sampling": 40},
        "tuned training": {"training": 50},
        "tuned and compiled training": {"training": 90},
        "tuned and compiled sampling": {"sampling": 30},
    }
    sides = {
        name: {"stage_seconds": seconds, "warm_up_seconds": 0, "peak_gib": None}
        for name, seconds in stage_seconds.items()
    }
    expected = "| `full` | 40 | 5.00× (training 8.00×, sampling 2.00×) | 2.00× (training 2.50×, sampling 1.50×) |"
    assert expected in format_tables({"full": {"machine": "GPU", "sides": sides}})


def make_build_result(changes):
    paths = {"training": {"compiled, CUDA graph": 6}, "sampling": {"compiled": 8}, "age estimator": {"cuda": 8}}
    return {"failed": [], "execution": paths | changes}


@pytest.mark.parametrize(
    "changes",
    [{"age estimator": {"cpu": 8}}, {"training": {"compiled": 8}}, {"training": {"CUDA graph": 8}}],
    ids=["face model on the CPU", "no CUDA graph", "never compiled"],
)
def test_run_fails_after_a_fallback(changes):
    with pytest.raises(FallbackError, match=next(iter(changes))):
        check_build_execution(make_build_result(changes), use_gpu=True, is_compiled=True)


def test_uncompiled_partial_batch_is_no_fallback():
    result = make_build_result({"training": {"compiled, CUDA graph": 6, "CUDA graph": 2}})
    assert check_build_execution(result, use_gpu=True, is_compiled=True) is None
