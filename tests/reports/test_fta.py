"""Each table of error rates says whether it includes failures to acquire (FTA), and gives both rates if needed."""

import json
import tarfile
from dataclasses import replace

import numpy as np
import pytest

from agespan.biometrics.embed import Matcher
from agespan.biometrics.runtime import InferenceRuntime
from agespan.evaluation.embedding_table import EmbeddingTable
from agespan.evaluation.fixed_pairs import PairBenchmark
from agespan.evaluation.verify import evaluate_verification
from agespan.manifests.age_groups import AgeTarget
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.face_set import FaceSet
from agespan.manifests.shards import iter_stored_images
from agespan.reports import comparison, dataset_tables, error_tables, finetune_tables
from agespan.reports.matcher_pages import write_evaluation_page
from agespan.reports.tables import format_fnmr
from agespan.reports.terminal.matchers import print_finetune_result
from agespan.synth.worker import dataset_metrics
from tests.support.common import DEMO_MODELS, REPOSITORY_ROOT, open_standalone_page

INCLUDING_LABEL = "including failures to acquire"
EXCLUDING_LABEL = "excluding failures to acquire"
NOT_STORED_NOTE = "agespan 0.1.0 stored no rates that exclude them"


@pytest.fixture(scope="module")
def source_dataset(finished_run):
    run_directory, _ = finished_run
    return Dataset(run_directory / "dataset")


@pytest.fixture(scope="module")
def faces(source_dataset):
    """Four held-out identities, none of whose `child` probes was acquired."""
    held_out_faces = FaceSet.from_dataset(source_dataset).filter_rows(lambda row: row.split != "train")
    rows = [replace(row, shard=None, reason="no face") if row.group == "child" else row for row in held_out_faces.rows]
    return replace(held_out_faces, rows=rows)


@pytest.fixture(scope="module")
def matcher():
    return Matcher(DEMO_MODELS.matcher, InferenceRuntime())


@pytest.fixture(scope="module")
def verification_result(faces, matcher):
    return evaluate_verification(faces, {"before": matcher, "after": matcher}, seed=0)


@pytest.fixture(scope="module")
def build_metrics(finished_run, faces, matcher):
    """The dataset metrics of `finished_run`, with the FNMR of `faces`."""
    _, run_result = finished_run
    images_by_key = {row.key: image for row, image in iter_stored_images(faces.rows)}
    embedding_table = EmbeddingTable.from_matcher(matcher, faces.rows, images_by_key)
    fnmr = dataset_metrics.compute_fnmr_metrics(embedding_table, faces.rows, seed=0)
    return run_result["build"]["measures"] | {"fnmr": fnmr}


@pytest.fixture(scope="module")
def release_metrics():
    """The dataset metrics that agespan 0.1.0 stored."""
    return read_release_json("finished/dataset.json")["measures"]


def read_release_json(member_name):
    with tarfile.open(REPOSITORY_ROOT / "tests/release/0.1.0.tar.xz") as archive:
        return json.load(archive.extractfile(member_name))


def create_variant_result(dataset, metrics):
    job_record = BuildStateStore(dataset).read_job_record(0)
    variant_metrics = comparison.compute_variant_metrics([job_record], metrics, [AgeTarget("old")])
    return {"name": "variant", "photos": 3, **variant_metrics}


def create_benchmark_result():
    """Evaluate 40 random pairs of ten images, the last of which was not acquired."""
    rng = np.random.default_rng(0)
    embeddings = np.vstack([rng.normal(size=(9, 4)), np.full((1, 4), np.nan)])
    benchmark = PairBenchmark(
        images=[b"image"] * 9 + [None],
        identity_names=None,
        pair_indices=rng.integers(10, size=(40, 2)),
        is_genuine=np.arange(40) % 2 == 0,
    )
    return {"name": "list", "protocol": "folds", **benchmark.evaluate_matchers({"matcher": embeddings})}


def test_subset_rates_excluding_failures_equal_those_of_the_acquired_faces(faces, matcher, verification_result):
    acquired_faces = faces.filter_rows(lambda row: row.shard)
    acquired_result = evaluate_verification(acquired_faces, {"before": matcher}, seed=0)
    for scenario, results_by_matcher in acquired_result["scenarios"].items():
        subsets = verification_result["scenarios"][scenario]["before"]["parts"]
        actual = [subset["excluding_fta"] for subset in subsets if subset["excluding_fta"]["genuine_pairs"]]
        expected = [{key: subset[key] for key in actual[0]} for subset in results_by_matcher["before"]["parts"]]
        assert actual == expected


def test_scenario_has_its_failure_to_acquire_rate(verification_result):
    scenarios = verification_result["scenarios"]
    fta_rates = {scenario: results["before"]["failure_to_acquire"] for scenario, results in scenarios.items()}
    assert fta_rates == {"ori-ori": 0, "mod-mod": pytest.approx(8 / 48), "ori-mod": pytest.approx(8 / 60)}


def test_fnmr_including_failures_counts_each_as_a_false_non_match(verification_result):
    rates = verification_result["scenarios"]["ori-mod"]["before"]
    failed_fraction = 1 / 6  # One of the six age groups.
    expected = failed_fraction + (1 - failed_fraction) * rates["excluding_fta"]["points"][0]["fnmr"]
    assert rates["points"][0]["fnmr"] == pytest.approx(expected)


def test_page_shows_both_fnmrs_under_their_titles(browser, verification_result, tmp_path):
    page_path = tmp_path / "evaluation.html"
    write_evaluation_page(page_path, {"results": verification_result, "benchmarks": [], "notes": []})
    page = open_standalone_page(browser, page_path, tmp_path)
    rates = verification_result["scenarios"]["ori-mod"]["before"]
    points_by_label = {INCLUDING_LABEL: rates["points"][0], EXCLUDING_LABEL: rates["excluding_fta"]["points"][0]}
    for label, point in points_by_label.items():
        cells = page.locator(f"h2:text-is('FNMR on 4 identities, {label}') + div tr:has-text('Ori-Mod') td")
        assert cells.nth(2).inner_text() == format_fnmr(point)


def test_every_table_of_rates_has_a_counterpart_excluding_failures(verification_result, build_metrics):
    finetune_report = {"test": verification_result, "settings": {"finetune": {"figure6": True}}}
    *build_fnmr_tables, _ = dataset_tables.create_metric_tables(build_metrics, [])
    tables = [
        *error_tables.create_summary_tables(verification_result, "identities"),
        *finetune_tables.create_figure_6_tables(finetune_report),
        *error_tables.create_benchmark_tables(create_benchmark_result()),
        *build_fnmr_tables,
        *error_tables.iter_breakdown_tables(verification_result, "identities"),
    ]
    titles = [table.title for table in tables]
    expected = [title.replace(INCLUDING_LABEL, EXCLUDING_LABEL) for title in titles if INCLUDING_LABEL in title]
    assert [title for title in titles if INCLUDING_LABEL not in title] == expected


def test_build_table_has_no_acquired_pairs_for_a_group_that_failed(build_metrics):
    including_table, excluding_table, _ = dataset_tables.create_metric_tables(build_metrics, [])
    assert including_table.rows[0][:2] == ["child", "24"]
    assert including_table.rows[0][2].startswith("1.000")
    assert excluding_table.rows[0][:3] == ["child", "0", "too few pairs"]


def test_comparison_shows_the_rate_excluding_failures_where_stored(source_dataset, build_metrics, release_metrics):
    variants = [create_variant_result(source_dataset, metrics) for metrics in (build_metrics, release_metrics)]
    [table] = comparison.create_fta_tables({"variants": variants})
    expected_fnmr = format_fnmr(build_metrics["fnmr"]["excluding_fta"]["points"][0])
    assert [row[1:] for row in table.rows] == [[f"{expected_fnmr}*", "0.133"], ["not stored", "–"]]


def test_without_failures_one_table_says_that_both_rates_are_equal(finished_run):
    _, run_result = finished_run
    fnmr_table, _ = error_tables.create_summary_tables(run_result["finetune"]["test"], "identities")
    assert INCLUDING_LABEL in fnmr_table.title
    assert "ISO/IEC 19795-1, which exclude them, are the same" in fnmr_table.note


def test_finetune_report_of_release_0_1_0_is_displayed(capsys):
    private_fields = {"matcher": "matcher.onnx", "report": "report.html", "skipped": [], "shared_people": []}
    print_finetune_result(read_release_json("tuned/report.json") | private_fields)
    stdout = capsys.readouterr().out
    assert f"FNMR on 2 test identities, {INCLUDING_LABEL}" in stdout
    assert NOT_STORED_NOTE in stdout


def test_build_metrics_of_release_0_1_0_are_displayed(release_metrics):
    fnmr_table, _ = dataset_tables.create_metric_tables(release_metrics, [])
    assert INCLUDING_LABEL in fnmr_table.title
    assert NOT_STORED_NOTE in fnmr_table.note
