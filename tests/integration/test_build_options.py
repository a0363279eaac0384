"""Builds on real workers with optional features: training options, regularization photos and metric models."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq
import pytest
from PIL import Image

import agespan
from agespan import InputError, WorkError
from agespan.demo_data.faces import render_face
from agespan.demo_data.parameters import CartoonIdentity, RenderOptions
from agespan.manifests.dataset import Dataset
from tests.support.common import DEMO_MODELS, MINIMAL_OVERRIDES, read_shard_bytes
from tests.support.replicas.scorers import save_clip, save_inception
from tests.support.sex_models import save_sex_model

pytestmark = pytest.mark.usefixtures("warm_cluster")

BASE_OVERRIDES = MINIMAL_OVERRIDES | {"workers": 1, "sample.groups": ["child", "old"], "photos.people": 4}
UNTRAINED_OVERRIDES = {"personalize.steps": 0, "limits.similarity": 0.6, "photos.people": 6}
REGULARIZATION_AGES = [6, 7, 8, 9, 10, 11, 70, 71, 72, 73, 74, 75]
PRIVATE_CELL_VALUE = "=Secret<i>"


class FinishedBuild(NamedTuple):
    result: dict
    directory: Path


def build_dataset(photos, output_directory, overrides):
    return agespan.build(photos, output_directory, recipe="demo", overrides=BASE_OVERRIDES | overrides)


def write_age_set(directory):
    """Write photos of identities that are not in the fixture `photos`, named as in UTKFace. Return `directory`."""
    directory.mkdir(parents=True)
    for index, age in enumerate(REGULARIZATION_AGES):
        face = render_face(CartoonIdentity.from_seed(0, 9, index), age, RenderOptions(), 160)
        face.image.save(directory / f"{age}_0_{index}.png")
    return directory


@pytest.fixture
def age_set(tmp_path):
    return write_age_set(tmp_path / "ages")


@pytest.fixture(scope="module")
def table_build(photos, tmp_path_factory):
    """A build with every training option and exact target ages, from a table with ages and the column `Site`."""
    directory = tmp_path_factory.mktemp("table")
    lines = ["Path;Identity;Age;Site"]
    for path in sorted(photos.glob("J. Secret [1-4]/*")):
        name = path.parent.name
        site = PRIVATE_CELL_VALUE if name in ("J. Secret 1", "J. Secret 2") else "b"
        lines.append(f"{path};{name};33,5;{site}")
    table_path = directory / "photos.csv"
    table_path.write_text("\n".join(lines))
    overrides = {
        "personalize": {"lora_rank": 2, "age_captions": True, "photos": 2, "losses": {"biometric": 1, "cosine": 1}},
        "regularization": {"source": write_age_set(directory / "ages"), "per_group": 6},
        "sample": {"ages": [72, 9]},
    }
    result = build_dataset(table_path, directory / "out", overrides)
    return FinishedBuild(result, directory / "out")


def test_table_ages_are_stored_in_manifest(table_build):
    rows = Dataset(table_build.directory).read_rows()
    assert {row.labelled_age for row in rows if row.kind == "real"} == {33.5}


def test_exact_target_ages_set_groups_and_prompts(table_build):
    rows = Dataset(table_build.directory).read_rows()
    assert {(row.group, row.target_age, row.prompt) for row in rows if row.target_age} == {
        ("child", 9, "photo of a sks person as 9-year-old"),
        ("old", 72, "photo of a sks person as 72-year-old"),
    }


def test_regularization_photos_give_corrected_age_error(table_build):
    child, old, reconstruction = table_build.result["groups"]
    assert child["corrected_age_error"] is not None
    assert old["corrected_age_error"] is not None
    assert reconstruction["corrected_age_error"] is None


def test_result_is_broken_down_by_table_column(table_build):
    generated_counts = {site["value"]: site["drawn"] for site in table_build.result["by_column"]["site"]}
    assert generated_counts == {PRIVATE_CELL_VALUE: 8, "b": 8}


def test_biometric_loss_adds_bias_note(table_build):
    assert "also guided them" in table_build.result["notes"][0]


def test_private_report_escapes_table_cells(table_build):
    assert "=Secret&lt;i&gt;" in (table_build.directory / "private/report.html").read_text()


@pytest.mark.parametrize("file_name", ["report.html", "README.md", "dataset.json"])
def test_shareable_file_has_no_cell_name_or_path(table_build, file_name):
    text = (table_build.directory / file_name).read_text()
    assert "=Secret" not in text
    assert "J. Secret" not in text
    assert str(table_build.directory.parent) not in text


def test_build_with_every_training_option_passes_audit(table_build):
    assert agespan.audit(table_build.directory)["ok"]


def build_with_age_set(photos, output_directory, age_set):
    """Build every identity in `photos`, with all photos of `age_set` for regularization."""
    overrides = {"regularization.source": age_set, "regularization.per_group": 9, "photos.people": None}
    return build_dataset(photos, output_directory, overrides)


def test_regularization_set_with_copy_of_subject_photo_is_rejected(photos, age_set, tmp_path):
    shutil.copy(min(photos.glob("J. Secret 3/*")), age_set / "77_subject.jpg")
    with pytest.raises(InputError, match=r"77_subject.jpg is one of the photos of 'J. Secret 3'"):
        build_with_age_set(photos, tmp_path / "out", age_set)


def test_regularization_set_with_subject_face_is_rejected_until_fixed(photos, age_set, tmp_path):
    subject_photo = Image.open(min(photos.glob("J. Secret 3/*")))
    subject_photo.transpose(Image.Transpose.FLIP_LEFT_RIGHT).resize((130, 130)).save(age_set / "77_subject.jpg")
    with pytest.raises(InputError, match=r"77_subject.jpg matches .* 'J. Secret 3'"):
        build_with_age_set(photos, tmp_path / "out", age_set)

    (age_set / "77_subject.jpg").write_bytes(b"")
    assert build_with_age_set(photos, tmp_path / "out", age_set)["built"] == 8


def test_added_identity_in_regularization_set_is_rejected_without_losing_dataset(photos, age_set, tmp_path):
    collection = shutil.copytree(photos, tmp_path / "photos", ignore=shutil.ignore_patterns("*[4-7]"))
    Image.open(min(photos.glob("J. Secret 7/*"))).save(age_set / "77_subject.png")
    build_with_age_set(collection, tmp_path / "out", age_set)

    shutil.copytree(photos / "J. Secret 7", collection / "J. Secret 7")
    with pytest.raises(InputError, match="shares an identity"):
        build_with_age_set(collection, tmp_path / "out", age_set)

    shutil.rmtree(collection / "J. Secret 7")
    assert build_with_age_set(collection, tmp_path / "out", age_set)["resumed"] == 4


def test_regularization_photos_inside_output_are_rejected_and_kept(photos, tmp_path):
    age_set = write_age_set(tmp_path / "out/private/regularization")
    with pytest.raises(InputError, match="lies inside --out"):
        build_dataset(photos, tmp_path / "out", {"regularization.source": age_set})
    assert len(list(age_set.iterdir())) == len(REGULARIZATION_AGES)


def test_low_similarity_stops_every_attempt_until_limit_is_lowered(photos, tmp_path):
    output_directory = tmp_path / "out"
    for _ in range(2):
        with pytest.raises(WorkError, match="All 3 identities built are unrecognisable"):
            build_dataset(photos, output_directory, UNTRAINED_OVERRIDES)
        assert len(list(output_directory.glob("private/people/*"))) == 3

    result = build_dataset(photos, output_directory, UNTRAINED_OVERRIDES | {"limits.similarity": -1})
    assert result["resumed"] == 3


def test_low_similarity_only_warns_without_gates(photos, tmp_path):
    result = build_dataset(photos, tmp_path / "out", UNTRAINED_OVERRIDES | {"gates": []})
    assert result["built"] == 6
    assert "unrecognisable" in result["warnings"][-1]


@pytest.fixture(scope="module")
def rebuild_with_metric_models(photos, finished_run, tmp_path_factory):
    """A repeated build of a copy of the finished dataset, with Inception and CLIP models added."""
    run_directory, _ = finished_run
    directory = tmp_path_factory.mktemp("metric_models")
    dataset = shutil.copytree(run_directory / "dataset", directory / "dataset")
    save_inception(directory / "inception")
    save_clip(directory / "clip")
    overrides = {"models.inception": directory / "inception", "models.clip": directory / "clip", "workers": 1}
    result = agespan.build(photos, dataset, recipe="demo", overrides=MINIMAL_OVERRIDES | overrides)
    return FinishedBuild(result, dataset)


def test_adding_metric_models_changes_no_shard(rebuild_with_metric_models, finished_run):
    result, dataset = rebuild_with_metric_models
    run_directory, _ = finished_run
    assert result["built"] == 0
    assert read_shard_bytes(dataset) == read_shard_bytes(run_directory / "dataset")


def test_adding_metric_models_computes_missing_metrics(rebuild_with_metric_models):
    result, dataset = rebuild_with_metric_models
    assert result["measures"]["not_computed"] == {}
    assert result["measures"]["fid"] > 0
    assert result["measures"]["inception_score"] >= 1
    assert "not computed" not in (dataset / "report.html").read_text()


def test_metrics_are_kept_by_later_build_without_their_models(rebuild_with_metric_models, photos):
    result, dataset = rebuild_with_metric_models
    later_result = agespan.build(photos, dataset, recipe="demo", overrides=MINIMAL_OVERRIDES)
    assert later_result["measures"] == result["measures"]
    assert str(dataset.parent) not in (dataset / "dataset.json").read_text()


def test_invalid_metric_model_is_rejected_before_training(photos, tmp_path):
    with pytest.raises(InputError, match="Cannot load the CLIP model"):
        build_dataset(photos, tmp_path, {"models.clip": f"{DEMO_MODELS.generator.source}/unet"})
    assert not (tmp_path / "private/people").exists()


class TestSexGate:
    """The classifier labels only old faces as male, so the gate stands down for every young identity."""

    @pytest.fixture(scope="class")
    @staticmethod
    def build(photos, tmp_path_factory):
        directory = tmp_path_factory.mktemp("sex")
        overrides = {
            "models.sex": save_sex_model(directory / "sex.onnx", min_male_age=55),
            "gates": ["sex"],
            "personalize.steps": 0,
            "sample": {"ages": [75, 80], "steps": 4, "keep": 1},
        }
        return FinishedBuild(build_dataset(photos, directory / "out", overrides), directory / "out")

    def test_result_counts_stood_down_identities(self, build):
        assert build.result["sex"]["stood_down"] == 4
        assert build.result["images"]["rejected"] == 0

    @pytest.mark.parametrize("file_name", ["README.md", "report.html"])
    def test_shareable_report_has_the_count_and_no_name(self, build, file_name):
        text = (build.directory / file_name).read_text()
        assert "stood down for 4 identities" in text
        assert "Secret" not in text

    def test_croissant_metadata_lists_the_manifest_columns(self, build):
        columns = pq.read_schema(build.directory / "manifest.parquet").names
        fields = json.loads((build.directory / "croissant.json").read_text())["recordSet"][0]["field"]
        assert columns[-2:] == ["measured_sex", "sex_confidence"]
        assert [field["source"]["extract"]["column"] for field in fields] == columns

    def test_deep_audit_warns_of_the_changed_images(self, build):
        findings = agespan.audit(build.directory, deep=True)["findings"]
        assert [finding["severity"] for finding in findings if finding["check"] == "sex"] == ["warning"]

    def test_forgetting_keeps_the_other_labels(self, build, tmp_path):
        directory = shutil.copytree(build.directory, tmp_path / "dataset")
        agespan.forget(directory, build.result["by_person"][0]["value"])
        assert agespan.audit(directory)["findings"] == []
        assert all(row.measured_sex for row in Dataset(directory).read_rows())
        assert "stood down for 3 identities" in (directory / "report.html").read_text()
