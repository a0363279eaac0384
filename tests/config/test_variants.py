"""The recipe variants that `agespan compare` reads from `--variants` and `--vary`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agespan.config.variants import EXAMPLE_VARIANT_FILES, load_variants, parse_vary_options


@pytest.fixture
def crossed_variants(tmp_path):
    """Two variants from a file, whose names YAML 1.1 would read as booleans, crossed with two values of `gates`."""
    variants_path = tmp_path / "variants.yaml"
    variants_path.write_text("no:\noff:\n  models: {generator: ./sd}\n")
    return load_variants("paper", {"sample.keep": 1}, parse_vary_options(["gates=[], [pose, age]"]), variants_path)


@pytest.mark.parametrize("example_name", EXAMPLE_VARIANT_FILES)
def test_example_has_several_distinct_recipes(example_name):
    variants = load_variants("paper", {}, {}, example_name)
    assert len(variants) > 1
    assert len({variant.recipe.to_yaml() for variant in variants}) == len(variants)


def test_listed_variants_are_crossed_with_varied_values(crossed_variants):
    expected = ["no, gates=[]", 'no, gates=["pose", "age"]', "off, gates=[]", 'off, gates=["pose", "age"]']
    assert [variant.name for variant in crossed_variants] == expected


def test_model_path_is_relative_to_the_variants_file(crossed_variants, tmp_path):
    assert crossed_variants[-1].recipe.models.generator.source == str(tmp_path / "sd")


def test_overrides_apply_to_listed_variants(crossed_variants):
    assert crossed_variants[-1].recipe.sample.keep == 1


@given(st.lists(st.integers(0, 999) | st.booleans() | st.lists(st.sampled_from(["old", "child"]))))
def test_varied_values_round_trip(values):
    values_text = ",".join(json.dumps(value) for value in values)
    assert parse_vary_options([f"key={values_text}"]) == {"key": values}
