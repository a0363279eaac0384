"""Never train an identity twice: extensions, saved adapters and shared training in `compare`, on real workers."""

import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

import agespan
from agespan.manifests.audit.files import audit_dataset_files
from agespan.manifests.build_state.adapters import AdapterFile, list_adapter_files
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from tests.support.common import MINIMAL_OVERRIDES, read_shard_bytes
from tests.support.logged_training import log_training, read_trained_seeds
from tests.support.markers import find_markers

pytestmark = pytest.mark.usefixtures("warm_cluster")

IDENTITY_COUNT = 2
BASE_OVERRIDES = MINIMAL_OVERRIDES | {
    "workers": 1,
    "photos.people": IDENTITY_COUNT,
    "split.test": 0,
    "split.validation": 0,
    "regularization.per_group": 1,
    "personalize.steps": 2,
    "personalize.batch": 1,
    "sample.groups": ["old"],
    "sample.steps": 4,
    "sample.keep": 1,
}
# The techniques of the preset `fast`, with steering, corrections and a gate that rejects some images.
FAST_OVERRIDES = BASE_OVERRIDES | {
    "personalize.lora_rank": 4,
    "personalize.lora_layers": "all",
    "personalize.learning_rate": 1e-3,
    "personalize.save_adapters": True,
    "sample.guided": 0.6,
    "sample.deep_every": 2,
    "sample.steering": 0.1,
    "sample.corrections": 1,
    "sample.ages": [20, 40],
    "gates": ["one_face", "pose", "age"],
    "limits.age": 8,
}
FOUR_AGES = {"sample.ages": [20, 30, 40, 70]}


class Build(NamedTuple):
    dataset: Dataset
    trained_seeds: list[int]


def run_build(photos, directory, changes=None):
    log_path = directory.with_suffix(".log")
    log_path.unlink(missing_ok=True)
    with log_training(log_path):
        agespan.build(photos, directory, recipe="demo", overrides=FAST_OVERRIDES | (changes or {}))
    return Build(Dataset(directory), read_trained_seeds(log_path))


@pytest.fixture(scope="module")
def initial(warm_cluster, photos, tmp_path_factory):
    return run_build(photos, tmp_path_factory.mktemp("extension") / "initial")


@pytest.fixture(scope="module")
def extended(initial, photos):
    directory = shutil.copytree(initial.dataset.root, initial.dataset.root.with_name("extended"))
    return run_build(photos, directory, FOUR_AGES)


@pytest.fixture(scope="module")
def fresh(initial, photos):
    return run_build(photos, initial.dataset.root.with_name("fresh"), FOUR_AGES)


@pytest.fixture
def copied_dataset(initial, tmp_path):
    return Dataset(shutil.copytree(initial.dataset.root, tmp_path / "dataset"))


class TestExtensionByTwoAges:
    def test_no_identity_is_trained(self, initial, extended):
        assert len(initial.trained_seeds) == IDENTITY_COUNT
        assert extended.trained_seeds == []

    def test_existing_rows_are_unchanged(self, initial, extended):
        assert set(initial.dataset.read_rows()) < set(extended.dataset.read_rows())

    def test_manifest_is_that_of_a_fresh_build(self, extended, fresh):
        rows = extended.dataset.read_rows()
        assert any(row.reason for row in rows)
        assert any(row.target_age == 30 and not row.reason for row in rows)
        assert rows == fresh.dataset.read_rows()

    def test_shards_are_those_of_a_fresh_build(self, extended, fresh):
        assert read_shard_bytes(extended.dataset.root) == read_shard_bytes(fresh.dataset.root)

    def test_dry_run_counts_only_the_new_images(self, initial, photos):
        overrides = FAST_OVERRIDES | FOUR_AGES
        estimate = agespan.build(photos, initial.dataset.root, recipe="demo", overrides=overrides, dry_run=True)
        assert estimate["images"] == 2 * IDENTITY_COUNT
        assert estimate["training_steps"] == 0
        assert estimate["regularization_images"] == 0


class TestSavedAdapters:
    def test_each_identity_has_an_adapter(self, initial):
        assert len(list_adapter_files(initial.dataset)) == IDENTITY_COUNT

    def test_corrupt_adapter_is_trained_again(self, copied_dataset, photos, fresh):
        path = AdapterFile(copied_dataset, 0).path
        path.write_bytes(path.read_bytes()[:-4] + b"\1\2\3\4")
        assert len(run_build(photos, copied_dataset.root, FOUR_AGES).trained_seeds) == 1
        assert read_shard_bytes(copied_dataset.root) == read_shard_bytes(fresh.dataset.root)

    def test_added_group_uses_the_saved_training(self, copied_dataset, photos):
        changes = {"sample.with_groups": True, "sample.groups": ["teenager", "old"]}
        assert run_build(photos, copied_dataset.root, changes).trained_seeds == []
        assert copied_dataset.read_info().recipe["regularization"]["groups"] == ["old"]
        assert not list(copied_dataset.root.glob("private/regularization/teenager*"))

    def test_turning_the_key_off_builds_nothing(self, copied_dataset, photos):
        overrides = FAST_OVERRIDES | {"personalize.save_adapters": False}
        assert agespan.build(photos, copied_dataset.root, recipe="demo", overrides=overrides)["built"] == 0

    def test_forget_erases_only_the_adapter_of_its_identity(self, copied_dataset):
        markers = [adapter.path.read_bytes()[-64:] for adapter in list_adapter_files(copied_dataset)]
        agespan.forget(copied_dataset.root, BuildStateStore(copied_dataset).read_identity_names()[0])
        assert find_markers(copied_dataset.root, markers) == [("private/adapters/000001.safetensors", markers[1])]

    def test_audit_warns_of_an_adapter_without_an_identity(self, copied_dataset):
        AdapterFile(copied_dataset, 9).write_content("fingerprint", b"weights")
        [finding] = audit_dataset_files(copied_dataset)
        assert finding["message"] == "Adapters belong to no identity of the dataset: 000009.safetensors."

    def test_deep_audit_warns_of_a_corrupt_adapter(self, copied_dataset):
        AdapterFile(copied_dataset, 1).path.write_bytes(b"corrupt")
        [finding] = audit_dataset_files(copied_dataset, read_all_shards=True)
        assert finding["message"] == "Adapters differ from their hashes: 000001.safetensors."


class TestSharedTraining:
    """Whole-model training, for two variants of which only the second steers and has identity guidance."""

    @pytest.fixture(scope="class")
    @staticmethod
    def directory(warm_cluster, photos, tmp_path_factory):
        directory = tmp_path_factory.mktemp("shared")
        variants = "plain: {}\nguided: {sample.steering: 0.1, sample.identity_guidance: 1, gates: [pose]}"
        (directory / "variants.yaml").write_text(variants)
        return directory

    @pytest.fixture(scope="class")
    @staticmethod
    def variants(directory, photos):
        with log_training(directory / "log"):
            options = {"variants": directory / "variants.yaml", "recipe": "demo", "overrides": BASE_OVERRIDES}
            return agespan.compare(photos, directory / "out", **options)["variants"]

    def test_each_identity_is_trained_once(self, variants, directory):
        assert len(read_trained_seeds(directory / "log")) == IDENTITY_COUNT

    def test_second_variant_equals_a_separate_build(self, variants, photos, tmp_path):
        dataset = Dataset.open(variants[1]["dataset"])
        for name in BuildStateStore(dataset).read_identity_names().values():
            shutil.copytree(photos / name, tmp_path / "photos" / name)
        agespan.build(tmp_path / "photos", tmp_path / "separate", recipe=dataset.recipe_path)
        assert read_shard_bytes(tmp_path / "separate") == read_shard_bytes(dataset.root)
        assert read_shard_bytes(Path(variants[0]["dataset"])) != read_shard_bytes(dataset.root)

    def test_repeated_comparison_has_the_same_result(self, variants, directory, photos):
        options = {"variants": directory / "variants.yaml", "recipe": "demo", "overrides": BASE_OVERRIDES}
        assert agespan.compare(photos, directory / "out", **options)["variants"] == variants
        assert [agespan.status(variant["dataset"])["state"] for variant in variants] == ["finished", "finished"]

    def test_only_regularization_latents_are_stored_as_tensors(self, variants, directory):
        assert {path.parent.name for path in directory.rglob("*.safetensors")} == {"regularization"}
