"""Reading the identity and the target age of probes from their paths or from a table."""

import unicodedata
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agespan import InputError
from agespan.manifests.age_groups import AgeTarget
from agespan.manifests.readers.probes import read_probes
from tests.support.photo_tables import create_empty_files

OLD = AgeTarget("old")
AGE_60 = AgeTarget.from_age(60)
RECONSTRUCTION = AgeTarget()

# '@' is replaced by the identity's name.
OLD_PATH_TEMPLATES = ["@/old/1", "@/old_001", "@/1_old", "old/@/1", "out/@/Old/old1", "out/old/@/3"]
AGE_60_PATH_TEMPLATES = [
    "@/60/1",
    "@/age60",
    "@/1_age_60",
    "age060/@/1",
    "@/elderly/Age 60",
    "@/60-year-old",
    "@/age_60_years_old",
    "@/age60-2",
    "@/1_age=60",
]
UNLABELLED_PATH_TEMPLATES = ["@/3", "@/60_1", "@/image60", "@/golden", "@/older", "@/20-30/1"]

NAME_FRAGMENTS = st.sampled_from(["Ada", "old", "age", "60", "0", "_", "-", ".5", " ", "٣", "("])
PATH_COMPONENTS = st.lists(NAME_FRAGMENTS, min_size=1, max_size=4).map("".join)
IMAGE_PATHS = st.lists(PATH_COMPONENTS, min_size=1, max_size=4).map(lambda parts: "/".join(parts) + ".png")


def list_labels(probe_set):
    return [(probe.identity_name, probe.target) for probe in probe_set.items]


def write_probe_table(directory, rows):
    """Create four images and a table with `rows` in `directory`, and return the table's path."""
    create_empty_files(directory, ["1.png", "2.png", "3.png", "old.png"])
    table_path = directory / "probes.csv"
    table_path.write_text("\n".join(["path,identity,age,group", *rows]))
    return table_path


@pytest.mark.parametrize(
    ("path_template", "expected_target"),
    [
        *((template, OLD) for template in OLD_PATH_TEMPLATES),
        *((template, AGE_60) for template in AGE_60_PATH_TEMPLATES),
        *((template, None) for template in UNLABELLED_PATH_TEMPLATES),
        ("@/Middle-Aged/1", AgeTarget("middleaged")),
        ("@/young_adults_1", AgeTarget("youngadults")),
        ("@/reconstruction/1", RECONSTRUCTION),
    ],
)
def test_target_is_parsed_from_the_path(tmp_path, path_template, expected_target):
    names = ["Ada", unicodedata.normalize("NFD", "Zoë")]
    create_empty_files(tmp_path, [path_template.replace("@", name) + ".png" for name in names])
    assert list_labels(read_probes(tmp_path)) == [("Ada", expected_target), ("Zoë", expected_target)]


@pytest.mark.parametrize(
    ("path", "expected_name", "expected_target"),
    [
        ("Ada/old/1.png", "Ada", OLD),
        ("12/60/1.png", "12", AGE_60),
        ("old/12/1.png", "12", OLD),
        ("Julia Child/Julia_Child_0001_old.png", "Julia Child", OLD),
    ],
)
def test_identity_name_is_not_parsed_as_an_age(tmp_path, path, expected_name, expected_target):
    assert list_labels(read_probes(create_empty_files(tmp_path, [path]))) == [(expected_name, expected_target)]


def test_unrelated_files_are_skipped(tmp_path):
    create_empty_files(tmp_path, ["out/Ada/old.png", "out/Ada/._old.png", "out/Ada/log.txt", "out/grid.png"])
    probe_set = read_probes(tmp_path)
    assert list_labels(probe_set) == [("Ada", OLD)]
    assert len(probe_set.skipped_files) == 2


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["Ada/old/child.png"], r"child\.png is labelled child and old"),
        (["old/Ada/age20.png"], "age 20 and old"),
        (["Ada/60/age61.png"], "age 60 and age 61"),
        (["Ada/2005/1.png"], "not an age"),
        (["Ada/age20-30.png"], "range"),
        (["Ada/0/a.png", "Ada/1/a.png"], "count from 0 to 1"),
        (["60/Ada/1.png", "70/Ada/1.png"], "an identity or an age"),
        (["old/Ada/1.png", "input/Ada/1.png"], "'old', which names an age, beside 'input'"),
        (["old/1.png", "2.png"], "no probes"),
    ],
)
def test_ambiguous_or_conflicting_paths_are_rejected(tmp_path, paths, message):
    with pytest.raises(InputError, match=message):
        read_probes(create_empty_files(tmp_path, paths))


def test_target_is_read_from_a_table(tmp_path):
    rows = ["old.png,Bo,,", "1.png,Ada,60,elderly", "2.png,Ada,,Old", "3.png,Bo,,Reconstruction", "missing.png,Bo,9,"]
    probe_set = read_probes(write_probe_table(tmp_path, rows))
    assert list_labels(probe_set) == [("Ada", AGE_60), ("Ada", OLD), ("Bo", RECONSTRUCTION), ("Bo", None)]
    assert len(probe_set.skipped_files) == 1


@pytest.mark.parametrize("label_cells", ["Ada,20,old", "Ada,20,reconstruction", "Ada,,ancient", ",20,"])
def test_invalid_row_is_named_in_the_error(tmp_path, label_cells):
    with pytest.raises(InputError, match=r"probes\.csv, row 2"):
        read_probes(write_probe_table(tmp_path, [f"1.png,{label_cells}"]))


@settings(max_examples=60)
@given(paths=st.lists(IMAGE_PATHS, min_size=1, max_size=3))
def test_arbitrary_paths_give_probes_or_input_error(tmp_path_factory, paths):
    root = create_empty_files(tmp_path_factory.mktemp("probes"), paths)
    with suppress(InputError):
        assert all(probe.identity_name in probe.path.parts for probe in read_probes(root).items)
