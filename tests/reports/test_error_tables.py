"""The true accept rate (TAR) that the tables of error rates show beside each FNMR."""

import copy

import numpy as np
import pytest

import agespan
from agespan.reports import error_tables


def get_column(table, heading):
    index = table.columns.index(heading)
    return [row[index] for row in table.rows]


@pytest.fixture
def verification_result(finished_run):
    """The test result of `finished_run`, reduced to Mod-Mod with known FNMRs at FMR 0.01 and too few pairs below."""
    _, run_result = finished_run
    result = copy.deepcopy(run_result["finetune"]["test"])
    results_by_matcher = result["scenarios"]["mod-mod"]
    results_by_matcher["before"]["points"][0]["fnmr"] = 0.41
    results_by_matcher["after"]["points"][0]["fnmr"] = 0.03
    result["scenarios"] = {"mod-mod": results_by_matcher}
    return result


@pytest.fixture
def score_paths(tmp_path):
    """Genuine and impostor scores. At FMR 0.25, one genuine score is too low and one is a failure to acquire."""
    genuine_path = tmp_path / "genuine.txt"
    impostor_path = tmp_path / "impostor.txt"
    np.savetxt(genuine_path, [-2, 0.2, 0.7, 0.8, 0.9])
    np.savetxt(impostor_path, [0.1, 0.2, 0.3, 0.4])
    return genuine_path, impostor_path


def test_fnmr_table_gives_each_matchers_tar_as_one_minus_fnmr(verification_result):
    table, _ = error_tables.create_summary_tables(verification_result, "identities")
    assert get_column(table, "before")[0].startswith("0.410")
    assert get_column(table, "after")[0].startswith("0.030")
    assert get_column(table, "TAR at FAR")[0] == "0.590 / 0.970"


def test_fnmr_table_has_no_tar_where_pairs_are_too_few(verification_result):
    table, _ = error_tables.create_summary_tables(verification_result, "identities")
    assert get_column(table, "before")[-1] == "too few pairs"
    assert get_column(table, "TAR at FAR")[-1] == ""


def test_score_tables_give_tar_as_one_minus_fnmr(score_paths):
    including_table, excluding_table = error_tables.create_score_tables(agespan.metrics(*score_paths, fmrs=[0.25]))
    assert get_column(including_table, "FNMR") == ["0.4000"]
    assert get_column(including_table, "TAR at FAR") == ["0.6000"]
    assert get_column(excluding_table, "FNMR") == ["0.2500"]
    assert get_column(excluding_table, "TAR at FAR") == ["0.7500"]


def test_score_table_has_no_tar_where_pairs_are_too_few(score_paths):
    table, _ = error_tables.create_score_tables(agespan.metrics(*score_paths, fmrs=[0.01]))
    assert get_column(table, "FNMR") == ["too few pairs"]
    assert get_column(table, "TAR at FAR") == [""]
