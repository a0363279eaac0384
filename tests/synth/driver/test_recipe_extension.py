"""Which recipes extend a dataset, and the values that they adopt from it."""

import pytest

from agespan import InputError
from agespan.config.recipe import load_recipe
from agespan.manifests.dataset import Dataset
from agespan.manifests.schema import DatasetInfo
from agespan.synth.driver.extension import plan_extension
from agespan.synth.driver.image_settings import compute_build_fingerprints, dump_shareable_recipe
from agespan.synth.driver.pilot import has_same_training


@pytest.fixture
def store_recipe(tmp_path):
    """A function that plans a build of the preset `fast` with overrides, and stores and returns its DatasetInfo."""

    def store(overrides):
        dataset = Dataset(tmp_path)
        history = plan_extension(dataset, load_recipe("fast", overrides), overwrite=False)
        recipe = dump_shareable_recipe(history.recipe)
        info = DatasetInfo(recipe=recipe, earlier_recipes=history.earlier_recipes, models={})
        dataset.write_info(info)
        return info

    return store


@pytest.mark.parametrize(
    ("stored", "requested", "message"),
    [
        ({}, {"sample.keep": 3}, r"sample.keep was 4, not 3\). A build may raise"),
        ({"sample.unaged": 9}, {"sample.keep": 5}, "sample.unaged was 9, not 5"),
        ({"sample.ages": [20, 40]}, {"sample.ages": [20, 60]}, r"sample.ages was \[20, 40\], not \[20, 60\]"),
        ({"sample.ages": [20]}, {}, r"sample.ages was \[20\], not \[\]"),
        ({}, {"sample.groups": ["old"]}, r"sample.groups was .*, not \['old'\]"),
        ({"sample.ages": [20], "sample.groups": ["old"]}, {"sample.ages": [20]}, "Set sample.with_groups=true"),
        ({}, {"regularization.groups": ["old"]}, "regularization.groups was"),
    ],
)
def test_recipe_that_does_not_extend_is_refused(store_recipe, stored, requested, message):
    store_recipe(stored)
    with pytest.raises(InputError, match=message):
        store_recipe(requested)


def test_same_quotas_in_another_form_resume(store_recipe):
    expected = store_recipe({"sample.ages": [20, 40]})
    assert store_recipe({"sample.ages": [40, 20], "sample.unaged": 4}) == expected


def test_each_extension_keeps_the_earlier_fingerprints(store_recipe):
    expected = []
    for overrides in ({"sample.groups": ["old"]}, {}, {"sample.ages": [30]}, {"sample.ages": [30], "sample.unaged": 9}):
        *earlier_fingerprints, fingerprint = compute_build_fingerprints(store_recipe(overrides))
        assert earlier_fingerprints == expected
        expected.append(fingerprint)
    assert len(set(expected)) == 4


def test_regularization_groups_stay_those_of_the_first_recipe(store_recipe):
    store_recipe({"sample.groups": ["old"]})
    store_recipe({"sample.groups": ["child", "old"]})
    assert store_recipe({}).recipe["regularization"]["groups"] == ["old"]


def test_saving_adapters_needs_a_rank():
    with pytest.raises(InputError, match=r"personalize.save_adapters cannot be True: it needs personalize.lora_rank"):
        load_recipe("paper", {"personalize.save_adapters": True})


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({"sample.steps": 5, "sample.ages": [30], "gates": [], "limits.pose": 1}, True),
        ({"sample.groups": ["old"]}, False),
        ({"sample.batch": 2}, False),
        ({"personalize.steps": 5}, False),
        ({"seed": 1}, False),
    ],
)
def test_training_is_shared_only_if_its_inputs_are_equal(overrides, expected):
    assert has_same_training(load_recipe("paper"), load_recipe("paper", overrides)) is expected
