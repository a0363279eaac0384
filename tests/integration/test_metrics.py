"""`agespan metrics`: error rates from files of genuine and impostor scores."""

import json

import numpy as np
import pytest

import agespan
from agespan.reports import error_tables
from tests.support.common import REPOSITORY_ROOT, run_cli

PYEER_SCORE_DIRECTORY = REPOSITORY_ROOT.parent / "shared/testbed/scores"
FAILURE_SCORE = -2


def write_score_files(directory, genuine_scores, impostor_scores):
    """Write two score files in `directory`, and return their paths."""
    genuine_path = directory / "genuine.txt"
    impostor_path = directory / "impostor.txt"
    np.savetxt(genuine_path, genuine_scores)
    np.savetxt(impostor_path, impostor_scores)
    return genuine_path, impostor_path


def compute_metrics(directory, genuine_scores, impostor_scores, **options):
    return agespan.metrics(*write_score_files(directory, genuine_scores, impostor_scores), fmrs=[0.25], **options)


@pytest.fixture
def distance_paths(tmp_path):
    return write_score_files(tmp_path, [1, 2, 3, 6], [4, 5, 6, 6, 7, 8, 9, 9, 9, 9])


@pytest.mark.skipif(not PYEER_SCORE_DIRECTORY.exists(), reason="the testbed's score files are not beside this clone")
@pytest.mark.parametrize(
    ("name", "genuine_count", "impostor_count", "eer", "false_non_match_counts"),
    [("exp1", 2793, 4950, 0.081, (360, 814)), ("exp2", 180, 3619, 0.044, (16, 34))],
)
def test_pyeer_examples_give_their_known_rates(name, genuine_count, impostor_count, eer, false_non_match_counts):
    genuine_path = PYEER_SCORE_DIRECTORY / f"{name}_true.txt"
    impostor_path = PYEER_SCORE_DIRECTORY / f"{name}_false.txt"
    result = json.loads(run_cli("metrics", genuine_path, impostor_path, "--json").stdout)
    assert result["genuine_pairs"] == genuine_count
    assert result["impostor_pairs"] == impostor_count
    assert round(result["eer"], 3) == eer
    resolved_fnmrs = [count / genuine_count for count in false_non_match_counts]
    assert [point["fnmr"] for point in result["points"]] == [*resolved_fnmrs, None]


def test_distances_read_as_similarities_suggest_the_distance_option(distance_paths):
    assert "--distance" in run_cli("metrics", *distance_paths).stderr


def test_distance_option_matches_scores_below_the_threshold(distance_paths):
    result = json.loads(run_cli("metrics", *distance_paths, "--distance", "--fmr", 0.3, "--json").stdout)
    [point] = result["points"]
    assert point["achieved_fmr"] == 0.2
    assert point["fnmr"] == 0.25
    assert 5.999 < point["threshold"] < 6
    assert result["notes"] == []


def test_threshold_is_printed_without_rounding(distance_paths):
    assert "5.999999999999999" in run_cli("metrics", *distance_paths, "--distance", "--fmr", 0.3).stdout


def test_fmr_as_a_percentage_is_rejected(distance_paths):
    with pytest.raises(agespan.InputError, match="fraction"):
        agespan.metrics(*distance_paths, fmrs=[1])


def test_invalid_score_is_reported_with_its_line(tmp_path):
    process = run_cli("metrics", *write_score_files(tmp_path, [0.5, np.nan], [0.1, 0.2]))
    assert process.returncode == 2
    assert "genuine.txt, line 2" in process.stderr


def test_failures_to_acquire_are_false_non_matches(tmp_path):
    result = compute_metrics(tmp_path, [FAILURE_SCORE] * 3 + [0.9], [0.1, 0.2, 0.3, 0.4])
    assert result["eer"] == 0.75
    assert result["points"][0]["fnmr"] == 0.75
    assert result["failed_genuine_pairs"] == 3


def test_failures_to_acquire_do_not_suggest_the_distance_option(tmp_path):
    [note] = compute_metrics(tmp_path, [FAILURE_SCORE] * 3 + [0.9], [0.1, 0.2, 0.3, 0.4])["notes"]
    assert "without them the EER is 0.0000" in note


def test_fnmr_is_tabulated_with_and_without_failures_to_acquire(tmp_path):
    result = compute_metrics(tmp_path, [FAILURE_SCORE, FAILURE_SCORE, 0.2, 0.9], [0.1, 0.2, 0.3, 0.4])
    assert {table.title: table.rows[0][1] for table in error_tables.create_score_tables(result)} == {
        "EER 0.6250, from 4 and 4 scores, including failures to acquire": "0.7500",
        "EER 0.5000, from 2 and 4 scores, excluding failures to acquire": "0.5000",
    }


def test_failure_to_acquire_is_a_non_match_among_distances(tmp_path):
    result = compute_metrics(tmp_path, [FAILURE_SCORE, 1, 2, 3], [FAILURE_SCORE, 5, 6, 7, 8], distance=True)
    assert result["points"][0]["fnmr"] == 0.25
    assert result["impostor_pairs"] == 4


def test_minus_two_is_a_score_among_log_likelihood_ratios(tmp_path):
    result = compute_metrics(tmp_path, [-2, 4], [-9, -8, -7, -2])
    assert result["points"][0]["fnmr"] == 0
    assert result["failed_genuine_pairs"] == 0
    assert result["impostor_pairs"] == 4
