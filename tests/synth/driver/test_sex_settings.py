"""The default sex settings of recipes, and those with which a stored dataset resumes."""

import pytest

from agespan import InputError
from agespan.common.hashing import compute_fingerprint
from agespan.config.recipe import load_recipe
from agespan.config.variants import Variant
from agespan.manifests.dataset import Dataset
from agespan.manifests.schema import DatasetInfo, ModelInfo
from agespan.synth.backends.registry import get_model_sources
from agespan.synth.driver import image_settings
from agespan.synth.driver.recipe_resolution import resolve_recipe
from agespan.synth.driver.sex_settings import adopt_stored_sex_settings, adopt_stored_variant_settings

RELEASED_GATES = ["one_face", "pose", "quality", "no_copy"]
OTHER_AGE_MODEL = {"models.age": "someone/models/age.onnx"}


def create_info(recipe):
    """Return the `dataset.json` of `recipe`, with a hash of each model's source in place of its content's."""
    models = {
        role: ModelInfo(source=source, sha256=compute_fingerprint(source), terms="")
        for role, source in get_model_sources(recipe).items()
    }
    return DatasetInfo(recipe=image_settings.dump_shareable_recipe(recipe), models=models)


def write_dataset(directory, info):
    dataset = Dataset(directory)
    dataset.private_directory.mkdir(parents=True)
    dataset.write_info(info)
    return dataset


@pytest.fixture
def released_dataset(tmp_path):
    """A dataset of `paper` as version 0.1.0 stored it."""
    info = create_info(load_recipe("paper", {"models.sex": None}))
    del info.recipe["models"]["sex"]
    del info.recipe["limits"]["sex"]
    return write_dataset(tmp_path / "released", info)


class TestDefaults:
    @pytest.mark.parametrize("preset", ["paper", "fast"])
    def test_default_age_model_enables_the_gate(self, preset):
        recipe = load_recipe(preset)
        assert recipe.gates == (*RELEASED_GATES, "sex")
        assert get_model_sources(recipe)["sex"] == recipe.models.age.source

    @pytest.mark.parametrize("overrides", [OTHER_AGE_MODEL, {"models.sex": None}])
    def test_recipe_without_sex_model_has_no_gate(self, overrides):
        recipe = load_recipe("paper", overrides)
        assert recipe.gates == tuple(RELEASED_GATES)
        assert "sex" not in get_model_sources(recipe)

    def test_named_sex_model_enables_the_gate(self):
        assert "sex" in load_recipe("paper", OTHER_AGE_MODEL | {"models.sex": "someone/models/sex.onnx"}).gates

    def test_listed_gate_needs_a_sex_model(self):
        with pytest.raises(InputError, match=r"gate 'sex' needs .* models\.sex"):
            load_recipe("demo", {"gates": ["sex"]})


class TestStoredDataset:
    @pytest.mark.parametrize("overwrite", [False, True])
    @pytest.mark.parametrize("overrides", [{}, {"gates": RELEASED_GATES}, {"models.sex": "someone/models/sex.onnx"}])
    def test_released_dataset_keeps_its_image_settings(self, released_dataset, overrides, overwrite):
        recipe = resolve_recipe(released_dataset, load_recipe("paper", overrides), overwrite=overwrite).recipe
        expected = image_settings.get_dataset_image_settings(released_dataset.read_info())
        assert image_settings.get_dataset_image_settings(create_info(recipe)) == expected

    def test_listed_gate_is_a_change_of_recipe(self, released_dataset):
        recipe = load_recipe("paper", {"gates": [*RELEASED_GATES, "sex"]})
        with pytest.raises(InputError, match="gates was"):
            resolve_recipe(released_dataset, recipe, overwrite=False)

    def test_extension_with_overwrite_stays_without_the_gate(self, released_dataset):
        recipe = load_recipe("paper", {"sample.keep": 5})
        assert "sex" not in resolve_recipe(released_dataset, recipe, overwrite=True).recipe.gates

    def test_replacement_adopts_no_setting(self, released_dataset):
        recipe = load_recipe("paper", {"seed": 1})
        assert resolve_recipe(released_dataset, recipe, overwrite=True) is None

    def test_labelled_dataset_without_the_gate_keeps_its_gates(self, tmp_path):
        stored_recipe = load_recipe("paper", {"gates": RELEASED_GATES})
        dataset = write_dataset(tmp_path, create_info(stored_recipe))
        assert adopt_stored_sex_settings(load_recipe("paper"), dataset) == stored_recipe

    def test_moved_default_model_still_serves_the_gate(self, tmp_path):
        dataset = write_dataset(tmp_path, create_info(load_recipe("paper")))
        recipe = adopt_stored_sex_settings(load_recipe("paper", OTHER_AGE_MODEL), dataset)
        assert recipe == load_recipe("paper", OTHER_AGE_MODEL | {"models.sex": OTHER_AGE_MODEL["models.age"]})


class TestStoredVariants:
    @pytest.fixture
    def variants(self):
        return [Variant(str(seed), load_recipe("paper", {"seed": seed})) for seed in (0, 1)]

    def test_new_variants_have_the_gate(self, variants, tmp_path):
        assert adopt_stored_variant_settings(variants, lambda _: Dataset(tmp_path)) == variants

    def test_variant_added_to_a_released_comparison_has_no_gate(self, variants, released_dataset, tmp_path):
        datasets_by_name = {"0": released_dataset, "1": Dataset(tmp_path / "new")}
        adopted_variants = adopt_stored_variant_settings(variants, lambda variant: datasets_by_name[variant.name])
        expected_recipes = [load_recipe("paper", {"seed": seed, "models.sex": None}) for seed in (0, 1)]
        assert [variant.recipe for variant in adopted_variants] == expected_recipes
