"""The estimates of `agespan build --dry-run`."""

import json

import pytest

import agespan
from agespan.reports.terminal.building import print_build_estimate
from tests.support.common import MINIMAL_OVERRIDES, read_shard_bytes

IDENTITY_COUNT = 8
SECONDS_PER_HOUR = 3600


def estimate_build(photos, output_directory, overrides=None, **options):
    all_overrides = MINIMAL_OVERRIDES | (overrides or {})
    return agespan.build(photos, output_directory, recipe="demo", overrides=all_overrides, dry_run=True, **options)


def write_status(dataset_directory, **status):
    (dataset_directory / "private").mkdir()
    (dataset_directory / "private/status.json").write_text(json.dumps(status))


def test_dry_run_writes_nothing(photos, tmp_path):
    estimate_build(photos, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_estimated_size_is_close_to_that_of_the_shards(photos, finished_run, tmp_path):
    run_directory, _ = finished_run
    shard_sizes = map(len, read_shard_bytes(run_directory / "dataset").values())
    assert estimate_build(photos, tmp_path)["disk_bytes"] == pytest.approx(sum(shard_sizes), rel=0.3)


def test_estimated_size_includes_saved_adapters(photos, tmp_path):
    sizes = [
        agespan.build(photos, tmp_path, recipe="fast", overrides={"personalize.save_adapters": value}, dry_run=True)[
            "disk_bytes"
        ]
        for value in (False, True)
    ]
    assert sizes[1] - sizes[0] == pytest.approx(IDENTITY_COUNT * 32e6, rel=0.01)


def test_estimated_image_count_is_that_of_the_build(photos, finished_run, tmp_path):
    _, result = finished_run
    assert estimate_build(photos, tmp_path)["images"] == result["build"]["images"]["kept"]


def test_estimated_impostor_pair_counts_are_those_of_the_evaluation(photos, finished_run, tmp_path):
    _, result = finished_run
    scenarios = result["finetune"]["test"]["scenarios"]
    pair_counts = {name: matchers["before"]["impostor_pairs"] for name, matchers in scenarios.items()}
    assert pair_counts == {"ori-ori": 9, "mod-mod": 120, "ori-mod": 72}
    assert estimate_build(photos, tmp_path)["impostor_pairs"] == pair_counts


def test_lowest_fmr_needs_30_false_matches(photos, tmp_path):
    expected = {"ori-ori": None, "mod-mod": 30 / 120, "ori-mod": 30 / 72}
    assert estimate_build(photos, tmp_path)["lowest_fmr"] == expected


def test_gpu_hours_of_a_new_build_come_from_reference_rates(photos, tmp_path):
    training_seconds = IDENTITY_COUNT * 800 * 0.049  # Steps × seconds per step.
    generated_image_count = IDENTITY_COUNT * 28
    regularization_image_count = 6 * 102
    seconds_per_image = 2 * 100 * 0.0021 + 0.01  # Two U-Net passes in each of 100 steps, and one decoding.
    sampling_seconds = (generated_image_count + regularization_image_count) * seconds_per_image
    expected_hours = (training_seconds + sampling_seconds) / SECONDS_PER_HOUR
    assert agespan.build(photos, tmp_path, dry_run=True)["gpu_hours"] == pytest.approx(expected_hours)


def test_gpu_hours_are_extrapolated_from_finished_identities(photos, tmp_path):
    write_status(tmp_path, done=2, job_seconds=1800, gpu_share=0.5)
    assert agespan.build(photos, tmp_path, dry_run=True)["gpu_hours"] == 1


def test_cpu_hours_grow_linearly_with_the_training_steps(photos, tmp_path):
    hours_by_steps = {
        step_count: estimate_build(photos, tmp_path, {"personalize.steps": step_count})["cpu_hours"]
        for step_count in (10, 20, 40)
    }
    assert hours_by_steps[40] - hours_by_steps[10] == pytest.approx(3 * (hours_by_steps[20] - hours_by_steps[10]))
    assert hours_by_steps[40] > hours_by_steps[10] > 0


def test_cpu_time_is_extrapolated_from_finished_identities(photos, tmp_path):
    write_status(tmp_path, done=2, job_seconds=2 * SECONDS_PER_HOUR, gpu_share=0)
    estimate = estimate_build(photos, tmp_path, {"workers": 3, "threads": 2})
    assert estimate["cpu_hours_basis"] == "the 2 identities built so far"
    assert estimate["cpu_hours"] == pytest.approx(IDENTITY_COUNT * 2, rel=0.01)
    assert estimate["cpu_wall_seconds"] == pytest.approx(3 * SECONDS_PER_HOUR, rel=0.01)


def test_times_of_a_dataset_that_would_be_replaced_are_ignored(photos, dataset, tmp_path):
    overrides = {"personalize.steps": 400}
    expected = estimate_build(photos, tmp_path / "new", overrides)["cpu_hours"]
    assert estimate_build(photos, dataset, overrides, overwrite=True)["cpu_hours"] == expected


@pytest.mark.parametrize(
    ("recipe", "device", "expected_labels"),
    [
        ("demo", "cpu", ["On CPUs"]),
        ("demo", "auto", ["On GPUs", "On CPUs"]),
        ("paper", "auto", ["On GPUs"]),
        ("paper", "cpu", ["On CPUs"]),
        ("cusp", "cpu", ["On CPUs"]),
    ],
)
def test_time_is_printed_for_each_usable_device(photos, tmp_path, capsys, recipe, device, expected_labels):
    estimate = agespan.build(photos, tmp_path, recipe=recipe, overrides={"device": device}, dry_run=True)
    print_build_estimate(estimate)
    output_lines = capsys.readouterr().out.splitlines()
    assert [line.partition(":")[0] for line in output_lines if line.startswith("On ")] == expected_labels
