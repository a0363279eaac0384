from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agespan import InputError
from agespan.config.recipe import (
    MATCHER_ROLES,
    Recipe,
    get_released_source,
    is_remote_source,
    list_recipe_keys,
    load_recipe,
    parse_override,
    parse_overrides,
)
from agespan.config.variants import load_variants, parse_vary_options
from tests.support.common import REPOSITORY_ROOT


def load_recipe_text(tmp_path, content):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_recipe(path)


def test_paper_has_the_released_settings():
    recipe = load_recipe("paper")
    personalize = recipe.personalize
    sample = recipe.sample
    assert recipe.models.generator.source == "stable-diffusion-v1-5/stable-diffusion-v1-5"
    assert recipe.models.matcher.source == "insightface:buffalo_l/w600k_r50.onnx"
    assert (personalize.steps, personalize.learning_rate, personalize.text_encoder) == (800, 1e-6, True)
    assert (sample.scheduler, sample.steps, sample.guidance, sample.keep, sample.tries) == ("ddim", 100, 10, 4, 2)
    assert recipe.regularization.per_group * len(sample.groups) == 612
    assert (recipe.split.validation, recipe.split.test) == (0.15, 0.25)


@pytest.mark.parametrize("name", ["paper", "demo"])
def test_stored_recipe_round_trips(tmp_path, name):
    assert load_recipe_text(tmp_path, load_recipe(name).to_yaml()) == load_recipe(name)


@pytest.mark.parametrize(
    ("key", "nearest"),
    [("sample.kep", "sample.keep"), ("personalise.steps", "personalize.steps"), ("worker", "workers")],
)
def test_unknown_key_suggests_closest_key(key, nearest):
    with pytest.raises(InputError, match=f"Unknown recipe key '{key}'. Did you mean '{nearest}'"):
        load_recipe("paper", {key: 1})


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("sample.keep=0", "sample.keep cannot be 0"),
        ("personalize.token=a nude", "personalize.token cannot be"),
        ("personalize.learning_rate=.nan", "finite"),
        ("split.test=0.9", "more than 1"),
        ("gates=[frontal]", "no gate 'frontal'"),
        ("models.safety_checker.source=null", "safety_checker.source cannot be None"),
        ("sample.steering=on", "does not accept a boolean"),
        ("sample.ages=[yes]", "does not accept a boolean"),
        ("cluster.timeout=10:00", "cluster.timeout cannot be '10:00'"),
        ("sample.guidance=1:30.5", "sample.guidance cannot be '1:30.5'"),
        ("regularization.source=photos #2", "discard '#2' as a comment"),
        ("sample.keep", "key=value"),
        ("seed=[", "--set seed"),
    ],
)
def test_invalid_override_error_names_key(override, message):
    with pytest.raises(InputError, match=message):
        load_recipe("paper", dict([parse_override(override)]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_encoding_and_line_endings_do_not_change_recipe(tmp_path, encoding):
    text = "personalize:\r\n  learning_rate: 3e-5  \r\nsample:\r\n  # keep: 2\r\ngates: []\r\n"
    expected = load_recipe("paper", {"personalize.learning_rate": 3e-5, "gates": []})
    assert load_recipe_text(tmp_path, text.encode(encoding)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("seed: 1\nseed: 2", "line 2 'seed: 2': 'seed' is set twice"),
        ("", "should hold settings"),
        ("sample:\n\tkeep: 2", r"line 2 '\\tkeep: 2'"),
        ("a: &a [1]\nb: [*a, *a]", "not an alias"),
        ("a: " + "[" * 5000, "nested more than"),
        ("#" * 70_000, "more than the 65,536 bytes"),
        ("- seed", "should hold settings"),
        ("seed: !!python/object/apply:os.getpid []", "line 1"),
        (b"seed: \xe9", "line 1: The recipe's seed cannot be 'é'"),
    ],
    ids=["twice", "empty", "tab", "alias", "deep", "large", "list", "code", "latin-1"],
)
def test_ambiguous_or_oversized_files_are_refused(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load_recipe_text(tmp_path, content)


def test_only_local_sources_are_resolved_relative_to_the_file(tmp_path):
    (tmp_path / "weights").mkdir()
    models = load_recipe_text(
        tmp_path, "models: {generator: weights/sd, matcher: fal/AuraFace-v1/glintr100.onnx}"
    ).models
    assert (models.generator.source, models.matcher.source) == (
        str(tmp_path / "weights/sd"),
        "fal/AuraFace-v1/glintr100.onnx",
    )


@pytest.mark.parametrize("role", MATCHER_ROLES)
@pytest.mark.parametrize("source", ["a/b/model.safetensors", "a/b/ir50.ckpt", "a/b/r50/backbone.pth", "timm:resnet18"])
def test_hub_matcher_source_is_unchanged(role, source):
    assert getattr(load_recipe("paper", {f"models.{role}": source}).models, role).source == source


@pytest.mark.parametrize("source", ["a/b/model.safetensors", "a/b/ir50.ckpt", "timm:resnet18"])
def test_torch_source_is_a_local_path_for_an_onnx_role(source):
    assert not is_remote_source(load_recipe("paper", {"models.detector": source}).models.detector.source)


def test_unset_preprocessing_round_trips(tmp_path):
    recipe = load_recipe("paper", {"models.matcher.mean": 0})
    for stored in (load_recipe_text(tmp_path, recipe.to_yaml()), load_recipe(recipe.model_dump(mode="json"))):
        assert (stored.models.matcher.mean, stored.models.matcher.std, stored.models.matcher.channels) == (
            0,
            None,
            None,
        )


def test_variable_in_source_is_expanded(monkeypatch):
    monkeypatch.setenv("AGESPAN_TESTBED", "/data")
    assert load_recipe(REPOSITORY_ROOT / "bench/testbed.yaml").models.age.source == "/data/models/age.onnx"


def test_unset_variable_in_source_is_named(monkeypatch):
    monkeypatch.delenv("AGESPAN_TESTBED", raising=False)
    with pytest.raises(InputError, match="AGESPAN_TESTBED is not set"):
        load_recipe(REPOSITORY_ROOT / "bench/testbed.yaml")


@given(st.sampled_from(list_recipe_keys()), st.text(alphabet="ab01-.e[]{}:, '~$/&*!", max_size=12))
def test_arbitrary_override_gives_a_recipe_or_an_input_error(key, value):
    with suppress(InputError):
        assert isinstance(load_recipe("paper", dict([parse_override(f"{key}={value}")])), Recipe)


def test_manual_lists_every_key():
    manual = (REPOSITORY_ROOT / "docs/recipes.md").read_text()
    keys = list_recipe_keys()
    leaves = [key for key in keys if not any(other.startswith(f"{key}.") for other in keys)]
    assert [key for key in leaves if f"`{key}`" not in manual] == []


def test_leading_zeros_are_decimal_in_a_file(tmp_path):
    assert load_recipe_text(tmp_path, "sample: {ages: [05, 025, 060, 08]}").sample.ages == (5, 25, 60, 8)


def test_leading_zeros_are_decimal_in_an_override():
    assert parse_override("seed=0_10") == ("seed", 10)


def test_leading_zeros_are_decimal_in_variants(tmp_path):
    path = tmp_path / "variants.yaml"
    path.write_text("010: {sample.steps: 010}")
    variants = load_variants("paper", None, parse_vary_options(["sample.keep=010,011"]), path)
    assert [(variant.name, variant.recipe.sample.steps) for variant in variants] == [
        ("010, sample.keep=10", 10),
        ("010, sample.keep=11", 10),
    ]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
@pytest.mark.parametrize("name", ["Renée", "2024-01-31", "12:30"])
def test_source_path_keeps_its_spelling(tmp_path, name, encoding):
    recipe = load_recipe_text(tmp_path, f"regularization: {name}".encode(encoding))
    assert recipe.regularization.source == str(tmp_path / name)


def test_dotted_keys_merge_with_nested_keys(tmp_path):
    text = "sample.keep: 2\nsample: {steps: 9}\npersonalize: {losses.prior: 3}\nmodels.matcher: ./m.onnx"
    overrides = {"sample.keep": 2, "sample.steps": 9, "personalize.losses.prior": 3}
    assert load_recipe_text(tmp_path, text) == load_recipe("paper", overrides | {"models.matcher": tmp_path / "m.onnx"})


@pytest.mark.parametrize(
    "line",
    [
        *(f"seed: {value}" for value in ("!!bool x", "!!int x", "!!int ''", "!!float x", "!!int [1]", "!!map x")),
        *(f"seed: {value}" for value in ("!!timestamp x", "!!set {1}", "!env X", "\x07", '"\\UFFFFFFFF"', "-1")),
        pytest.param("seed: " + "9" * 5000, id="long integer"),
        *("[a]: 1", "sample: {keep: 3}", "sample: {kep: 3}", "sample.ages: [1, x]", "--- 1", "seed: 1: 2"),
    ],
)
def test_invalid_file_is_refused_with_its_line(tmp_path, line):
    with pytest.raises(InputError, match=r"recipe\.yaml, line 2"):
        load_recipe_text(tmp_path, f"sample.keep: 2\n{line}\n")


def test_invalid_override_does_not_name_the_file(tmp_path):
    path = tmp_path / "recipe.yaml"
    path.write_text("seed: 1")
    with pytest.raises(InputError, match=r"^The recipe's seed"):
        load_recipe(path, {"seed": -1})


YAML_VALUES = st.lists(
    st.sampled_from([*"01a.:,[]{} \n-?&*#'", "!!int ", "!!bool ", "!!seq ", "!!binary ", '"\\0"', ".nan", "a" * 300]),
    max_size=5,
).map("".join)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.sampled_from(["sample", "models.matcher", *list_recipe_keys()]), YAML_VALUES), max_size=3))
def test_arbitrary_file_gives_a_recipe_or_an_input_error(tmp_path_factory, entries):
    text = "".join(f"{key}: {value}\n" for key, value in entries)
    with suppress(InputError):
        assert isinstance(load_recipe_text(tmp_path_factory.getbasetemp(), text), Recipe)


def test_released_path_of_bundled_models_is_migrated():
    released_path = REPOSITORY_ROOT / "agespan/drawn/models/matcher.onnx"
    recipe = load_recipe("paper", {"models.matcher": released_path})
    assert recipe.models.matcher.source == load_recipe("demo").models.matcher.source


def test_existing_path_in_a_released_installation_is_unchanged(tmp_path):
    path = tmp_path / "agespan/drawn/models/matcher.onnx"
    path.parent.mkdir(parents=True)
    path.touch()
    assert load_recipe("paper", {"models.matcher": path}).models.matcher.source == str(path)


def test_bundled_model_has_its_released_spelling():
    source = load_recipe("demo").models.matcher.source
    assert get_released_source(source) == str(REPOSITORY_ROOT / "agespan/drawn/models/matcher.onnx")


def test_set_options_for_one_section_are_merged_in_order():
    texts = ["sample={keep: 2, tries: 3, refinement: {steps: 1}}", "sample.keep=5", "sample={keep: 7, refinement: {}}"]
    sample = load_recipe("paper", parse_overrides(texts)).sample
    assert (sample.keep, sample.tries, sample.refinement.steps) == (7, 3, 1)
