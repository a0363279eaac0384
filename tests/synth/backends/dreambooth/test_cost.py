import pytest

from agespan.config.recipe import load_recipe
from agespan.synth.backends.dreambooth.cost import should_compile_sampling, should_compile_training


@pytest.mark.parametrize(
    ("preset", "identity_count", "expected"),
    [("paper", 2, False), ("paper", 60, True), ("fast", 8, False), ("fast", 400, True)],
)
def test_only_long_build_compiles(preset, identity_count, expected):
    recipe = load_recipe(preset)
    image_count = identity_count * recipe.sample.image_counts_by_split["train"]
    assert should_compile_training(recipe.personalize, identity_count) == expected
    assert should_compile_sampling(recipe.sample, image_count) == expected
