"""Open what agespan 0.1.0 stored. scripts/release_outputs.py wrote the archive.

Stored bytes are compared only with themselves, never with regenerated ones, so the CPU type does not matter.
Each test runs in a new extraction of the archive, to which the paths below are relative.
"""

import json
import shutil
import tarfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import yaml

import agespan
from agespan.common.storage.lease import acquire_lease
from agespan.demo_data.faces import write_photos
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.manifests.formats.exports import FORMATS
from agespan.weights import external_data
from scripts.release_outputs import SOURCE_DIRECTORY
from tests.support.common import DEMO_MODELS, REPOSITORY_ROOT, read_shard_bytes
from tests.support.markers import find_markers

IDENTITY_COUNT = 6
TABLE_CELL = "Northfield"  # A value of the extra column of photos.csv.


@pytest.fixture(autouse=True)
def release_directory(tmp_path, monkeypatch):
    """The extracted archive, as the working directory. Only the location of the bundled models is updated."""
    with tarfile.open(REPOSITORY_ROOT / "tests/release/0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path)
    for recipe_path in tmp_path.glob("*/private/recipe.yaml"):
        recipe_path.write_text(recipe_path.read_text().replace(str(SOURCE_DIRECTORY), str(REPOSITORY_ROOT)))
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def training_name(release_directory):
    """The name of an identity in the training split."""
    return next(entry.name for entry in read_identities(release_directory / "finished") if entry.split == "train")


@pytest.fixture
def study_key_path(release_directory):
    [key_path] = release_directory.glob("finished/private/study/key-*.json")
    return key_path


def read_json(path):
    return json.loads(Path(path).read_text())


def read_identities(dataset_directory):
    return BuildStateStore(Dataset(dataset_directory)).read_identities()


def read_image_hashes(dataset_directory):
    return {row.key: row.sha256 for row in Dataset(dataset_directory).read_rows()}


def repeat_build(dataset_name, further_overrides=None):
    """Repeat the build command that wrote the directory `dataset_name`."""
    overrides = yaml.safe_load(Path("overrides.yaml").read_text()) | (further_overrides or {})
    return agespan.build("photos.csv", dataset_name, recipe="demo", overrides=overrides)


def add_identity_to_table(release_directory):
    write_photos(release_directory / "added", identity_count=1, photos_per_identity=3, seed=1)
    photo_directory = (release_directory / "added/person-01").rename(release_directory / "added/newcomer")
    with (release_directory / "photos.csv").open("a") as file:
        file.writelines(f"{path},Newcomer,{TABLE_CELL}\n" for path in photo_directory.iterdir())


def swap_names_in_table(table_path, first_name, second_name):
    text = table_path.read_text()
    text = text.replace(f",{first_name}", ",placeholder")
    text = text.replace(f",{second_name}", f",{first_name}")
    table_path.write_text(text.replace(",placeholder", f",{second_name}"))


def move_to_run_layout():
    """Give the dataset and its fine-tuning run the directory names that `agespan run` uses."""
    shutil.move("finished", "dataset")
    shutil.move("tuned", "finetune")


class TestDataset:
    def test_status_is_finished(self):
        assert agespan.status("finished")["state"] == "finished"

    def test_audit_has_no_findings(self):
        assert agespan.audit("finished", out="audit")["findings"] == []

    def test_build_resumes_under_a_model_hash_that_omits_external_data(self, release_directory, monkeypatch):
        """Give the demo's matcher an external data file, which 0.1.0 would have left out of its hash."""
        locations_by_name = {"matcher.onnx": ["age.onnx"]}
        monkeypatch.setattr(external_data, "list_external_data", lambda path: locations_by_name.get(path.name, []))
        expected_shards = read_shard_bytes(release_directory / "finished")
        assert repeat_build("finished")["built"] == 0
        assert read_shard_bytes(release_directory / "finished") == expected_shards


class TestExport:
    # The dataset has too few pairs for a .bin file.
    @pytest.mark.parametrize("format_name", sorted(FORMATS.keys() - {"bin"}))
    def test_dataset_is_exported(self, format_name):
        assert agespan.export("finished", "new", to=format_name, splits=["train"])["people"] == 2

    def test_export_is_repeated(self):
        assert agespan.export("finished", "export", to="folders")["people"] == IDENTITY_COUNT

    def test_export_is_repeated_with_all_its_groups(self, release_directory):
        expected = set(release_directory.glob("export/*/*/*.jpg"))
        agespan.export("finished", "export", to="folders", groups=["teenager", "old", "reconstruction"])
        assert set(release_directory.glob("export/*/*/*.jpg")) == expected

    @pytest.mark.parametrize(
        ("group", "message"),
        [("old", "--overwrite"), ("child", "no images of the group 'child' .* teenager, old, reconstruction")],
    )
    def test_export_is_not_replaced_by_another_group(self, group, message):
        with pytest.raises(agespan.InputError, match=message):
            agespan.export("finished", "export", to="folders", groups=[group])

    def test_export_is_not_replaced_by_another_format(self):
        with pytest.raises(agespan.InputError, match="--overwrite"):
            agespan.export("finished", "export", to="recordio")


@pytest.mark.usefixtures("warm_cluster")
class TestBuild:
    def test_finished_build_resumes_unchanged(self, release_directory):
        expected_shards = read_shard_bytes(release_directory / "finished")
        assert repeat_build("finished")["resumed"] == IDENTITY_COUNT
        assert read_shard_bytes(release_directory / "finished") == expected_shards
        assert Dataset(release_directory / "finished").read_info().format_version == 2  # Its recipe has new keys.

    def test_files_are_rewritten_without_sex_columns(self, release_directory):
        dataset_directory = release_directory / "finished"
        expected_shards = read_shard_bytes(dataset_directory)
        expected_schema = pq.read_schema(dataset_directory / "manifest.parquet")
        shutil.rmtree(dataset_directory / "private/lots")
        assert repeat_build("finished", {"models.sex": DEMO_MODELS.age.source})["built"] == 0
        assert read_shard_bytes(dataset_directory) == expected_shards
        assert pq.read_schema(dataset_directory / "manifest.parquet") == expected_schema

    def test_interrupted_build_keeps_its_finished_identities(self, release_directory):
        dataset_directory = release_directory / "interrupted"
        store = BuildStateStore(Dataset(dataset_directory))
        expected_hashes = {row.key: row.sha256 for identity in (0, 1) for row in store.read_job_record(identity).rows}
        result = repeat_build("interrupted")
        assert result["resumed"] == 2
        assert result["built"] == 4
        assert expected_hashes.items() <= read_image_hashes(dataset_directory).items()
        assert read_identities(dataset_directory) == read_identities(release_directory / "finished")
        assert agespan.audit("interrupted")["ok"]

    def test_finished_dataset_is_extended(self, release_directory):
        stored_rows = Dataset(release_directory / "finished").read_rows()
        repeat_build("finished", {"sample.ages": [30]})
        added_rows = set(Dataset(release_directory / "finished").read_rows()).symmetric_difference(stored_rows)
        assert {row.target_age for row in added_rows} == {30}
        assert agespan.audit("finished")["ok"]

    def test_dataset_grows_while_two_names_are_swapped(self, release_directory):
        expected_hashes = read_image_hashes(release_directory / "finished")
        swap_names_in_table(release_directory / "photos.csv", "person-01", "person-02")
        add_identity_to_table(release_directory)
        result = repeat_build("finished")
        assert result["resumed"] == IDENTITY_COUNT
        assert result["built"] == 1
        assert len(result["renamed"]) == 2
        assert expected_hashes.items() <= read_image_hashes(release_directory / "finished").items()
        assert agespan.audit("finished")["ok"]


class TestFinetune:
    def test_repeated_run_keeps_its_matcher(self):
        expected = Path("tuned/matcher.onnx").read_bytes()
        agespan.finetune("finished", "tuned")
        assert Path("tuned/matcher.onnx").read_bytes() == expected

    def test_repeated_run_removes_table_cells(self, release_directory):
        assert find_markers(release_directory / "tuned", [TABLE_CELL])
        agespan.finetune("finished", "tuned")
        assert find_markers(release_directory / "tuned", [TABLE_CELL]) == []

    @pytest.mark.usefixtures("warm_cluster")
    def test_repeated_run_trains_again_on_an_extended_dataset(self):
        stored_matcher = Path("tuned/matcher.onnx").read_bytes()
        move_to_run_layout()
        repeat_build("dataset", {"sample.ages": [30]})
        agespan.finetune("dataset", "finetune")
        assert Path("finetune/matcher.onnx").read_bytes() != stored_matcher

    def test_controls_can_be_added(self):
        assert "real_only" in agespan.finetune("finished", "tuned", controls=True)["training"]

    def test_matcher_scores_as_reported(self):
        reported = read_json("tuned/report.json")["test"]["scenarios"]["ori-mod"]["after"]
        measured = agespan.evaluate("finished", matchers=["tuned/matcher.onnx"])["scenarios"]["ori-mod"]
        assert measured["genuine_pairs"] == reported["genuine_pairs"]
        assert measured["eer"] == pytest.approx(reported["eer"], abs=1 / reported["genuine_pairs"])

    def test_evaluation_on_the_training_identities_is_rejected(self):
        with pytest.raises(agespan.InputError, match="also in the training data"):
            agespan.evaluate("photos.csv", matchers=["tuned/matcher.onnx"], recipe="demo")


class TestForget:
    @pytest.mark.usefixtures("warm_cluster")
    def test_repeated_run_drops_the_forgotten_identity(self, release_directory, training_name):
        add_identity_to_table(release_directory)  # Fine-tuning needs two remaining training identities.
        agespan.forget("finished", training_name)
        repeat_build("finished")
        assert agespan.finetune("finished", "tuned")["training"]["after"]["people"] == 2
        assert find_markers(release_directory / "tuned", [training_name]) == []
        assert find_markers(release_directory / "finished", [training_name]) == []

    def test_name_is_erased_from_the_run_beside_the_dataset(self, release_directory, training_name):
        move_to_run_layout()
        agespan.forget("dataset", training_name)
        assert find_markers(release_directory / "finetune", [training_name]) == []

    def test_erasure_from_a_leased_run_fails_and_can_be_retried(self, release_directory, training_name):
        move_to_run_layout()
        run_directory = release_directory / "finetune"
        with acquire_lease(run_directory), pytest.raises(agespan.WorkError, match=r"but not from .*finetune"):
            agespan.forget("dataset", training_name)
        agespan.forget("dataset", training_name)
        assert find_markers(run_directory, [training_name]) == []


class TestEvaluate:
    def test_evaluation_is_repeated(self, release_directory):
        agespan.evaluate("finished", out="evaluation", scores=True)
        assert len(list(release_directory.glob("evaluation/scores/*.txt"))) == 6

    @pytest.mark.parametrize("options", [{}, {"scores": True, "split": "validation"}])
    def test_evaluation_is_not_replaced_by_another_command_line(self, options):
        with pytest.raises(agespan.InputError, match="--overwrite"):
            agespan.evaluate("finished", out="evaluation", **options)


class TestEditor:
    def test_editor_edits_a_photo(self):
        min_age, _ = read_json("editor/training.json")["ages"]
        result = agespan.edit("photos/person-01/01.jpg", "edited.png", ages=[min_age], editor="editor", recipe="demo")
        assert result["engine"] == "network"

    def test_training_resumes_with_more_steps(self):
        stored_losses = read_json("editor/training.json")["losses"]
        result = agespan.train_editor("finished", "editor", overrides={"editor.steps": 3})
        assert result["steps"] == 3
        assert result["losses"][: len(stored_losses)] == stored_losses


class TestStudy:
    def test_key_scores_answers(self, study_key_path):
        key = read_json(study_key_path)
        answers = {index: question["expected"] for index, question in enumerate(key["questions"])}
        Path("answers.json").write_text(json.dumps({"study": key["study"], "respondent": "1", "answers": answers}))
        scores_by_kind = agespan.study("finished", answers=["answers.json"])["results"]
        assert {kind: score["rate"] for kind, score in scores_by_kind.items()} == {"who": 1, "age": 1}

    def test_repeated_study_has_the_same_id(self, study_key_path):
        study_id = agespan.study("finished", questions=2)["study"]
        assert study_key_path.name == f"key-{study_id}.json"

    def test_study_is_not_replaced_by_another_command_line(self):
        with pytest.raises(agespan.InputError, match="--overwrite"):
            agespan.study("finished", questions=2, anonymous=True)
