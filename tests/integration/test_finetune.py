"""`agespan finetune`, from its inputs to its report."""

import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

import agespan
from agespan import InputError
from agespan.commands.finetune import create_experiment
from agespan.config.recipe import load_recipe
from agespan.manifests.dataset import Dataset, iter_parquet_rows, write_parquet_rows
from agespan.manifests.face_set import FaceSet
from agespan.manifests.schema import MANIFEST_SCHEMA
from tests.support.common import DEMO_MODELS, REPOSITORY_ROOT, open_standalone_page, run_cli
from tests.support.fake_worker import to_override_flags

SHORT_TRAINING = {"finetune.steps": 4, "finetune.batch": 8}


class FinishedFinetune(NamedTuple):
    directory: Path
    result: dict


@pytest.fixture(scope="module")
def built_dataset(finished_run):
    """The dataset of the finished run, for tests that do not change it."""
    return finished_run[0] / "dataset"


def read_report(run_directory):
    return json.loads((run_directory / "report.json").read_text())


def copy_shareable_files(dataset_directory, destination):
    """Copy a dataset without its real photos and its private files."""
    shutil.copytree(dataset_directory, destination)
    shutil.rmtree(destination / "real")
    shutil.rmtree(destination / "private")
    return destination


def copy_split_photos(photos, dataset_directory, split, destination):
    """Copy the photos of the identities in `split` to a new collection at `destination`."""
    faces = FaceSet.from_dataset(Dataset(dataset_directory))
    for identity in faces.select_split(split).identities:
        name = faces.get_identity_name(identity)
        shutil.copytree(photos / name, destination / name)
    return destination


def list_identity_names(collection_directory):
    return sorted(path.name for path in collection_directory.iterdir())


class TestDatasetWithItsRecipe:
    @pytest.fixture(scope="class")
    @classmethod
    def finetune_run(cls, built_dataset, tmp_path_factory):
        directory = tmp_path_factory.mktemp("finetune")
        return FinishedFinetune(directory, agespan.finetune(built_dataset, directory))

    def test_one_worker_has_the_losses_of_two_workers(self, finetune_run, finished_run):
        expected = finished_run[1]["finetune"]["training"]["after"]["losses"]
        assert finetune_run.result["training"]["after"]["losses"] == pytest.approx(expected, abs=0.01)

    def test_stored_report_matches_the_result(self, finetune_run):
        assert read_report(finetune_run.directory)["test"] == finetune_run.result["test"]

    def test_all_three_scenarios_are_measured(self, finetune_run):
        assert finetune_run.result["test"]["scenarios"].keys() == {"ori-ori", "mod-mod", "ori-mod"}

    def test_notes_state_what_was_not_shown(self, finetune_run):
        note_prefixes = [note[:33] for note in finetune_run.result["notes"] if note.startswith("Not shown")]
        assert note_prefixes == ["Not shown: that real faces match ", "Not shown: that ageing caused any"]


class TestDatasetWithoutRealPhotos:
    @pytest.fixture(scope="class")
    @classmethod
    def shared_dataset(cls, built_dataset, tmp_path_factory):
        return copy_shareable_files(built_dataset, tmp_path_factory.mktemp("shared") / "dataset")

    @pytest.fixture(scope="class")
    @classmethod
    def result(cls, shared_dataset):
        overrides = {"models.matcher": DEMO_MODELS.matcher.source}
        return agespan.finetune(shared_dataset, shared_dataset.with_name("out"), overrides=overrides)

    def test_local_matcher_must_be_specified(self, shared_dataset, tmp_path):
        with pytest.raises(InputError, match="built with a local matcher"):
            agespan.finetune(shared_dataset, tmp_path / "out")

    def test_only_generated_images_are_trained_on_and_measured(self, result):
        scenarios = result["test"]["scenarios"]
        assert result["training"]["after"]["images"]["real"] == 0
        assert scenarios["ori-mod"]["after"]["genuine_pairs"] == 0
        assert scenarios["mod-mod"]["after"]["eer"] is not None

    def test_report_states_that_no_verdict_was_measured(self, result):
        assert "no real photos" in result["notes"][1]
        assert {verdict["outcome"] for verdict in result["verdict"]} == {"not measured"}

    def test_leakage_is_detected_without_real_photos(self, photos, shared_dataset, tmp_path):
        with pytest.raises(InputError, match="by the same picture"):
            agespan.finetune(photos, tmp_path / "out", add=[shared_dataset], recipe="demo", overrides={"seed": 1})


class TestHarmfulLearningRate:
    @pytest.fixture(scope="class")
    @classmethod
    def run_directory(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("harmful")

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def process(cls, photos, run_directory):
        flags = to_override_flags({**SHORT_TRAINING, "finetune.learning_rate": 0.3})
        return run_cli("finetune", photos, "--out", run_directory, "--recipe", "demo", *flags)

    def test_terminal_and_report_state_that_the_original_is_kept(self, process, run_directory):
        assert "The result is the original matcher: no checkpoint was better" in process.stdout, process.stderr
        assert "original matcher" in read_report(run_directory)["notes"][0]

    def test_exported_matcher_has_the_scores_of_the_original(self, run_directory):
        [scenario] = read_report(run_directory)["test"]["scenarios"].values()
        assert scenario["after"]["histogram"] == scenario["before"]["histogram"]

    def test_temporary_shards_and_checkpoints_are_removed(self, run_directory):
        assert [*run_directory.rglob("*.tar"), *run_directory.rglob("*.pt")] == []


def test_checkpoint_with_overflowing_embeddings_is_not_selected(dataset, tmp_path):
    overrides = {"finetune.steps": 1, "finetune.learning_rate": 1e12}
    result = agespan.finetune(dataset, tmp_path / "out", overrides=overrides)
    assert result["training"]["after"]["chosen"]["step"] == 0


@pytest.mark.parametrize(("choose", "expected_step"), [(True, 0), (False, 4)])
def test_too_few_validation_identities_keep_the_original_if_choose_is_set(photos, tmp_path, choose, expected_step):
    overrides = {**SHORT_TRAINING, "photos.people": 5, "finetune.choose": choose}
    result = agespan.finetune(photos, tmp_path / "out", recipe="demo", overrides=overrides)
    assert result["training"]["after"]["chosen"]["step"] == expected_step


class TestInvalidArguments:
    def test_output_directory_that_contains_the_source_is_rejected(self, photos, tmp_path):
        source = shutil.copytree(photos, tmp_path / "project/private/faces")
        with pytest.raises(InputError, match="other files"):
            agespan.finetune(source, tmp_path / "project", recipe="demo")
        assert len(list(source.glob("*/*"))) == 48

    def test_output_directory_inside_the_source_is_rejected(self, dataset):
        with pytest.raises(InputError, match="lies inside"):
            agespan.finetune(dataset, dataset / "run")

    def test_override_of_a_datasets_identity_count_is_rejected(self, dataset, tmp_path):
        with pytest.raises(InputError, match=r"photos\.people cannot change"):
            agespan.finetune(dataset, tmp_path / "out", overrides={"photos.people": 4})

    def test_controls_without_a_dataset_are_rejected(self, photos, tmp_path):
        with pytest.raises(InputError, match="--add a dataset"):
            agespan.finetune(photos, tmp_path / "out", controls=True)


class TestControlsAddedToFinishedRun:
    @pytest.fixture(scope="class")
    @classmethod
    def run_directory(cls, tmp_path_factory):
        return tmp_path_factory.mktemp("controls")

    @pytest.fixture(scope="class")
    @classmethod
    def initial_matcher_mtime(cls, built_dataset, run_directory):
        """The modification time of the matcher, after a run without controls."""
        agespan.finetune(built_dataset, run_directory, overrides={"finetune.figure6": True})
        return (run_directory / "matcher.onnx").stat().st_mtime_ns

    @pytest.fixture(scope="class", autouse=True)
    @classmethod
    def result(cls, built_dataset, run_directory, initial_matcher_mtime):
        return agespan.finetune(built_dataset, run_directory, controls=True, overrides={"finetune.figure6": True})

    def test_finished_matcher_is_not_rewritten(self, run_directory, initial_matcher_mtime):
        assert (run_directory / "matcher.onnx").stat().st_mtime_ns == initial_matcher_mtime

    def test_all_arms_train_for_the_same_steps(self, result):
        assert {len(arm_record["losses"]) for arm_record in result["training"].values()} == {4}

    def test_verdict_has_every_comparison_for_both_probe_kinds(self, result):
        comparisons = [("after", "before"), ("after", "real_only"), ("fewer_aged", "unaged")]
        expected = [(probes, *comparison) for probes in ("synthetic", "real") for comparison in comparisons]
        assert [
            (verdict["probes"], verdict["matcher"], verdict["against"]) for verdict in result["verdict"]
        ] == expected

    def test_page_starts_with_the_verdict_and_figure_6(self, run_directory, browser, tmp_path):
        page = open_standalone_page(browser, run_directory / "report.html", tmp_path)
        headings = page.locator("h2").all_inner_texts()
        assert headings[:2] == ["Verdict", "Beside the paper's Figure 6, ours including failures to acquire"]
        paper_column = page.locator("table").nth(1).locator("td:nth-child(2)")
        assert paper_column.all_inner_texts() == ["0.14", "–", "0.41", "0.03"]


def test_figure_6_recipe_has_100_test_identities(tmp_path):
    for photo_index in range(600):
        identity_directory = tmp_path / "photos" / str(photo_index // 2)
        identity_directory.mkdir(parents=True, exist_ok=True)
        (identity_directory / f"{photo_index}.jpg").touch()
    plan = agespan.build(tmp_path / "photos", tmp_path / "out", recipe="figure6", dry_run=True)
    assert plan["people"] == {"train": 130, "validation": 20, "test": 100}


def test_figure_6_recipe_uses_the_papers_token():
    assert load_recipe("figure6").personalize.token == "wzx"


def test_added_photos_of_a_test_identity_are_rejected_before_any_output(photos, dataset, tmp_path):
    test_photos = copy_split_photos(photos, dataset, "test", tmp_path / "test")
    name = list_identity_names(test_photos)[0]
    with pytest.raises(InputError, match=f"also in the training data.*{name}"):
        agespan.finetune(dataset, tmp_path / "out", add=[test_photos])
    assert not [path for path in (tmp_path / "out").rglob("[!.]*") if path.is_file()]


def test_merged_identities_keep_their_names(built_dataset):
    faces = FaceSet.from_dataset(Dataset(built_dataset))
    first_identity = faces.filter_rows(lambda row: row.identity == 0)
    merged_faces = first_identity.merge_with(FaceSet(first_identity.rows, {0: "Ann"}), {})
    names = [merged_faces.get_identity_name(identity) for identity in merged_faces.identities]
    assert names == [faces.get_identity_name(0), "Ann"]


def test_manifest_with_an_identity_in_two_splits_is_rejected(dataset, tmp_path):
    rows = list(iter_parquet_rows(dataset / "manifest.parquet"))
    rows[0]["split"] = "test" if rows[0]["split"] == "train" else "train"
    write_parquet_rows(dataset / "manifest.parquet", rows, MANIFEST_SCHEMA)
    with pytest.raises(InputError, match=r"more than one split: \d+ \(.*Secret"):
        agespan.finetune(dataset, tmp_path / "out")


class TestTrainingPhotosAddedAndUsedAsBenchmark:
    @pytest.fixture(scope="class")
    @classmethod
    def source_dataset(cls, built_dataset, tmp_path_factory):
        return shutil.copytree(built_dataset, tmp_path_factory.mktemp("added") / "dataset")

    @pytest.fixture(scope="class")
    @classmethod
    def training_photos(cls, photos, source_dataset):
        return copy_split_photos(photos, source_dataset, "train", source_dataset.with_name("train"))

    @pytest.fixture(scope="class")
    @classmethod
    def finetune_run(cls, source_dataset, training_photos):
        directory = source_dataset.with_name("out")
        result = agespan.finetune(
            source_dataset,
            directory,
            add=[training_photos],
            benchmarks=[training_photos],
            overrides={"finetune.choose": False},
        )
        return FinishedFinetune(directory, result)

    def test_identity_in_both_sources_remains_one_class(self, finetune_run):
        arm_record = finetune_run.result["training"]["after"]
        assert arm_record["people"] == 4
        assert arm_record["images"]["real"] == 2 * 24

    def test_identities_shared_with_the_benchmark_are_reported(self, finetune_run, training_photos):
        result = finetune_run.result
        shared_names = {match["training"] for match in result["shared_people"] if match["in"] == "train"}
        assert shared_names == set(list_identity_names(training_photos))
        assert "may share identities" in result["verdict"][-1]["on"]

    def test_shareable_files_contain_no_name(self, finetune_run):
        assert not any(b"Secret" in path.read_bytes() for path in finetune_run.directory.glob("*.*"))

    def test_evaluate_rejects_the_matchers_training_identities(self, finetune_run, training_photos):
        name = list_identity_names(training_photos)[0]
        with pytest.raises(InputError, match=f"also in the training data.*{name}"):
            agespan.evaluate(training_photos, recipe="demo", matchers=[finetune_run.directory / "matcher.onnx"])

    def test_second_finetune_cannot_hold_out_the_training_identities(self, finetune_run, training_photos, tmp_path):
        overrides = {"models.matcher": finetune_run.directory / "matcher.onnx"}
        with pytest.raises(InputError, match="start from a matcher that has not trained on them"):
            agespan.finetune(training_photos, tmp_path / "out", recipe="demo", overrides=overrides)

    def test_run_with_added_sources_is_not_replaceable(self, finetune_run, source_dataset):
        recipe = load_recipe(source_dataset / "private/recipe.yaml", {"finetune.choose": False})
        experiment = create_experiment(finetune_run.directory, recipe)
        with pytest.raises(InputError, match="another dataset"):
            experiment.check_replaceable(source_dataset)


def test_run_on_real_photos_changes_age_and_preserves_identity(testbed, tmp_path):
    overrides = {
        "workers": 1,
        "personalize.steps": 40,
        "sample.keep": 2,
        "sample.tries": 1,
        "sample.groups": ["teenager", "old"],
        "sample.corrections": 0,
        "finetune.steps": 3,
        "finetune.batch": 8,
    }
    options = ["--people", 4, "--recipe", REPOSITORY_ROOT / "bench/testbed.yaml", "--out", tmp_path, "--json"]
    process = run_cli("run", testbed / "orl", *options, *to_override_flags(overrides))
    assert process.returncode == 0, process.stderr
    result = json.loads(process.stdout)
    groups = {group["group"]: group for group in result["build"]["groups"]}
    assert result["audit"]["findings"] == []
    assert groups["old"]["measured_age"] - groups["teenager"]["measured_age"] > 15
    assert groups["reconstruction"]["similarity"] > 0.4
    assert result["finetune"]["test"]["scenarios"]["ori-ori"]["after"]["eer"] == 0
