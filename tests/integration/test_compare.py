"""`agespan compare`: pilot builds of several recipe variants, on the same identities and seeds."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import agespan
from agespan.biometrics.embed import Matcher
from agespan.biometrics.runtime import InferenceRuntime
from agespan.cluster import session
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.images import decode_jpeg
from tests.support.common import DEMO_MODELS, MINIMAL_OVERRIDES, open_standalone_page, run_cli
from tests.support.fake_worker import to_override_flags

IDENTITY_COUNT = 5
AGE_GROUPS = ["child", "middleaged", "old"]
OVERRIDES = {**MINIMAL_OVERRIDES, "sample.groups": AGE_GROUPS, "workers": 1}
VARIED_VALUES = {"personalize.steps": [1, 60]}


class ComparisonRun(NamedTuple):
    directory: Path
    result: dict
    stderr: str


class PairScores(NamedTuple):
    """The gallery-by-probe matrices of a dataset, and the age group of each probe."""

    cosines: np.ndarray
    is_genuine: np.ndarray
    probe_groups: np.ndarray


@pytest.fixture(scope="module")
def comparison(photos, tmp_path_factory):
    """A comparison of an almost untrained variant with a trained one."""
    directory = tmp_path_factory.mktemp("compare")
    recipe_flags = ["--recipe", "demo", "--people", IDENTITY_COUNT, *to_override_flags(OVERRIDES)]
    process = run_cli(
        "compare", photos, "--out", directory, *recipe_flags, "--vary", "personalize.steps=1,60", "--json"
    )
    assert process.returncode == 0, process.stderr
    return ComparisonRun(directory, json.loads(process.stdout), process.stderr)


@pytest.fixture(scope="module")
def untrained_variant(comparison):
    return comparison.result["variants"][0]


@pytest.fixture(scope="module")
def trained_variant(comparison):
    _, variant = comparison.result["variants"]
    return variant


@pytest.fixture(scope="module")
def trained_dataset(trained_variant):
    return Dataset.open(trained_variant["dataset"])


@pytest.fixture(scope="module")
def embeddings_by_row(trained_dataset):
    """The embedding of each stored image, computed without the build's code."""
    matcher = Matcher(DEMO_MODELS.matcher, InferenceRuntime())
    images = trained_dataset.iter_images(trained_dataset.read_rows())
    return {row: matcher([decode_jpeg(jpeg)])[0] for row, jpeg in images}


@pytest.fixture(scope="module")
def pair_scores(embeddings_by_row):
    gallery_rows = [row for row in embeddings_by_row if row.role == "gallery"]
    probe_rows = [row for row in embeddings_by_row if row.target_age]
    cosines = [[embeddings_by_row[photo] @ embeddings_by_row[probe] for probe in probe_rows] for photo in gallery_rows]
    is_genuine = [[photo.identity == probe.identity for probe in probe_rows] for photo in gallery_rows]
    return PairScores(np.array(cosines), np.array(is_genuine), np.array([row.group for row in probe_rows]))


@pytest.fixture
def disabled_cluster(monkeypatch):
    """Make any attempt to start Ray fail."""
    monkeypatch.setattr(session, "start_embedded_cluster", None)


def read_row_seeds(variant):
    return [(row.key, row.role, row.seed) for row in Dataset.open(variant["dataset"]).read_rows()]


def test_variants_share_one_regularization_set(comparison):
    assert comparison.stderr.count("Regularization set: 0/") == 1


def test_variants_share_identities_and_seeds(untrained_variant, trained_variant):
    assert read_row_seeds(untrained_variant) == read_row_seeds(trained_variant)


def test_every_identity_is_in_the_validation_split(untrained_variant):
    assert {row.split for row in Dataset.open(untrained_variant["dataset"]).read_rows()} == {"validation"}


def test_variant_is_named_by_its_varied_value(trained_variant):
    assert trained_variant["name"] == "personalize.steps=60"


def test_every_gallery_photo_is_paired_with_every_aged_image(trained_variant):
    photos_per_identity = 3
    aged_images_per_identity = 6
    assert trained_variant["genuine_pairs"] == IDENTITY_COUNT * photos_per_identity * aged_images_per_identity


def test_training_lowers_the_identity_error(untrained_variant, trained_variant):
    assert trained_variant["fnmr"]["fnmr"] < untrained_variant["fnmr"]["fnmr"]
    assert trained_variant["distance"]["mean"] < untrained_variant["distance"]["mean"]


def test_age_span_lies_inside_its_interval(trained_variant):
    lower, upper = trained_variant["age_span"]["interval"]
    assert lower < trained_variant["age_span"]["mean"] < upper


def test_age_span_covers_only_targets_in_the_estimators_range(trained_variant):
    assert trained_variant["age_span"]["between"] == ["middleaged", "old"]


def test_variant_reports_its_time_per_identity(trained_variant):
    assert trained_variant["seconds_per_person"] > 0


def test_fnmr_by_group_matches_the_stored_images(trained_dataset, pair_scores):
    cosines, is_genuine, probe_groups = pair_scores
    highest_rejected_cosine = np.sort(cosines[~is_genuine])[-4]  # 1% of 360 allows three false matches.
    is_rejected = cosines <= highest_rejected_cosine
    expected = {group: is_rejected[is_genuine & (probe_groups == group)].mean() for group in AGE_GROUPS}
    stored_groups = trained_dataset.read_info().measures["fnmr"]["groups"]
    assert {rates["group"]: rates["points"][0]["fnmr"] for rates in stored_groups} == expected


def test_mean_distance_matches_the_stored_images(trained_dataset, pair_scores):
    expected = 1 - pair_scores.cosines[pair_scores.is_genuine].mean()
    assert trained_dataset.read_info().measures["fnmr"]["distance"]["mean"] == pytest.approx(expected, abs=1e-4)


def test_diversity_matches_the_stored_images(trained_dataset, embeddings_by_row):
    embeddings_by_key = {row.key: embedding for row, embedding in embeddings_by_row.items() if row.target_age}
    key_pairs = [(key, key.removesuffix("000") + "001") for key in embeddings_by_key if key.endswith("000")]
    expected = np.mean([1 - embeddings_by_key[first] @ embeddings_by_key[second] for first, second in key_pairs])
    diversity = trained_dataset.read_info().measures["diversity"]
    assert diversity["generated"]["embedding"] == pytest.approx(expected, abs=1e-4)


def test_pilot_excludes_the_test_identities_of_a_full_build(comparison, finished_run):
    run_directory, _ = finished_run
    entries = BuildStateStore(Dataset(run_directory / "dataset")).read_identities()
    test_names = {entry.name for entry in entries if entry.split == "test"}
    pilot_names = comparison.result["people"]
    assert len(test_names) == 2
    assert len(pilot_names) == IDENTITY_COUNT
    assert test_names.isdisjoint(pilot_names)


def test_page_has_one_plot_and_a_contact_sheet_per_variant(browser, comparison, tmp_path):
    page = open_standalone_page(browser, comparison.directory / "private/report.html", tmp_path)
    images_per_identity = 5  # A photo, a reconstruction and three age groups.
    assert page.locator(".plots img").count() == 1
    assert page.locator(".sheet").count() == 2
    assert page.locator(".sheet img").count() == 2 * IDENTITY_COUNT * images_per_identity


@pytest.mark.usefixtures("disabled_cluster")
def test_repeated_comparison_builds_nothing(photos, comparison):
    overrides = {**OVERRIDES, "photos.people": IDENTITY_COUNT}
    result = agespan.compare(photos, comparison.directory, vary=VARIED_VALUES, recipe="demo", overrides=overrides)
    assert result == comparison.result


def test_model_of_a_later_variant_is_loaded_before_any_training(photos, tmp_path):
    varied_values = {"models.gate_matcher": [None, DEMO_MODELS.age.source]}
    with pytest.raises(agespan.InputError, match="Cannot load the matcher"):
        agespan.compare(photos, tmp_path, vary=varied_values, recipe="demo", overrides=OVERRIDES)
    assert not list(tmp_path.iterdir())


@pytest.mark.usefixtures("disabled_cluster")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "2 to 64 variants, not 1"),
        ({"vary": {"seed": range(99)}}, "not 99"),
        ({"vary": {"sample.steps": [5, 0]}}, "sample.steps cannot be 0"),
        ({"vary": {"sample.step": [5, 6]}}, "Did you mean 'sample.steps'"),
        ({"vary": {"sample.steps": "5,6"}}, "should be a list"),
        ({"vary": {"sample.guidance": [2, 2.0]}}, "the same recipe"),
        ({"vary": {"split.gallery": [1, 2]}}, "cannot differ in split.gallery"),
        ({"vary": {"models.matcher.mean": [0, 1]}}, "cannot differ in models.matcher.mean"),
        ({"vary": {"models.loss_matcher": [None, "./missing.onnx"]}}, "no loss matcher model"),
        ({"variants": "photos"}, "at least 33 photos"),
        ({"variants": "nothing"}, "neither a file nor an example"),
    ],
)
def test_invalid_variant_is_rejected_before_any_build(photos, tmp_path, options, message):
    with pytest.raises(agespan.InputError, match=message):
        agespan.compare(photos, tmp_path / "out", recipe="demo", **options)
    assert not (tmp_path / "out").exists()


def test_output_directory_inside_the_photos_is_rejected(photos):
    with pytest.raises(agespan.InputError, match="inside the directory of photos"):
        agespan.compare(photos, photos / "out", recipe="demo", vary=VARIED_VALUES)


def test_output_directory_with_other_files_is_rejected(photos, tmp_path):
    shutil.copy(min(photos.glob("*/*")), tmp_path)
    with pytest.raises(agespan.InputError, match="already holds other files"):
        agespan.compare(photos, tmp_path, recipe="demo", vary=VARIED_VALUES)
