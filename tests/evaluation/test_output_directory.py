"""An evaluation of agespan 0.1.0 has no record of its command line, and is identified by its results."""

import json

import numpy as np
import pytest

from agespan.common.storage.output_guard import OutputConflictError
from agespan.evaluation.output_directory import EvaluationDirectory


@pytest.fixture
def root(release_outputs):
    return release_outputs / "evaluation"


@pytest.fixture
def measurements(root):
    """A copy of the stored results, with thresholds added to both, since they have too few pairs for any."""
    path = root / "evaluation.json"
    report = json.loads(path.read_text())
    for point in get_rates(report)["points"]:
        point["threshold"] = 0.3
    path.write_text(json.dumps(report))
    return report


def get_rates(measurements):
    return measurements["results"]["scenarios"]["ori-mod"]["matcher.onnx"]


def shift_thresholds(measurements, offset):
    for point in get_rates(measurements)["points"]:
        point["threshold"] += offset


def shift_genuine_scores(measurements, fraction):
    """Move `fraction` of the genuine scores down by one histogram bin."""
    histograms = get_rates(measurements)["histogram"]
    bins = np.array(histograms["genuine"])
    histograms["genuine"] = ((1 - fraction) * bins + fraction * np.roll(bins, -1)).tolist()


def begin_writing(root, measurements):
    directory = EvaluationDirectory(root, {}, write_scores=True, breakdown=[], overwrite=False)
    return directory.begin_writing(lambda: measurements)


def test_results_with_gpu_rounding_errors_are_a_repetition(root, measurements):
    shift_thresholds(measurements, 4e-4)
    shift_genuine_scores(measurements, 0.1)
    assert begin_writing(root, measurements) == root / "scores"


def test_results_with_other_thresholds_are_a_conflict(root, measurements):
    shift_thresholds(measurements, 0.01)
    with pytest.raises(OutputConflictError):
        begin_writing(root, measurements)


def test_results_with_other_genuine_scores_are_a_conflict(root, measurements):
    shift_genuine_scores(measurements, 0.5)
    with pytest.raises(OutputConflictError):
        begin_writing(root, measurements)


@pytest.mark.parametrize("key", ["genuine_pairs", "impostor_pairs"])
def test_results_with_another_pair_count_are_a_conflict(root, measurements, key):
    get_rates(measurements)[key] += 1
    with pytest.raises(OutputConflictError):
        begin_writing(root, measurements)
