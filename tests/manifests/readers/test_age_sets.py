"""Reading a regularization set in each of its layouts."""

import logging

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agespan import InputError
from agespan.manifests.age_groups import AGE_RANGES, get_age_group
from agespan.manifests.readers.age_sets import AgeLabelledPhoto, read_age_set
from tests.support.photo_tables import create_empty_files

CELEBA_DIALOG_HEADER = "img_name Bangs Eyeglasses No_Beard Smiling Young\n"
AGE_PREFIXED_NAMES = [f"{age}_{letter}.jpg" for age in (7, 70) for letter in "abcdefgh"]


def read_names_and_ages(location, groups=("child", "old"), seed=0):
    """Return the file name and the age of each photo, by group."""
    photos_by_group = read_age_set(location, groups, seed)
    return {group: [(photo.path.name, photo.age) for photo in photos] for group, photos in photos_by_group.items()}


@pytest.fixture
def info_log(caplog):
    caplog.set_level(logging.INFO, "agespan")
    return caplog


@pytest.mark.parametrize("wrapper", ["", "download/set/"])
@pytest.mark.parametrize(
    ("layout", "paths", "child_age", "old_age"),
    [
        ("directory per group", ["Child/a.jpg", "old/more/b.PNG", "Young Adults/c.jpg"], None, None),
        ("directory per group", ["child/001_a.jpg", "old/000123_x.jpg", "elderly/7_c.jpg"], None, None),
        ("directory per group", ["child/1_a.jpg", "old/1_b.jpg", "elderly/1_c.jpg"], None, None),
        ("group in the name", ["child_001.jpg", "Old_2.jpg", "middle-aged_3.jpg"], None, None),
        ("age in the name", ["14_Al_Bo_0001.jpg", "116_1_2017.jpg.chip.jpg", "53__0_2017 .jpg"], 14, 116),
        ("age in the name", ["child/0_a.jpg", "old/66_b.jpg", "elderly/65_c.jpg"], 0, 66),
    ],
)
def test_layout_is_detected_from_paths(tmp_path, info_log, wrapper, layout, paths, child_age, old_age):
    unrelated_files = ["_1_2017.jpg", "oldest.heic", ".DS_Store", "child/._a.jpg", "unrelated.csv"]
    create_empty_files(tmp_path / wrapper, paths + unrelated_files)
    child_name, old_name, _ = (path.rpartition("/")[2] for path in paths)
    assert read_names_and_ages(tmp_path) == {"child": [(child_name, child_age)], "old": [(old_name, old_age)]}
    assert f"as '{layout}': 3 photo(s), 2 file(s) skipped" in info_log.text


@pytest.mark.parametrize("relative_path", ["ages.csv", ""])
def test_table_provides_ages_groups_and_identities(tmp_path, info_log, relative_path):
    create_empty_files(tmp_path, ["x/1.jpg", "x/2.jpg", "x/3.jpg"])
    (tmp_path / "ages.csv").write_text(
        "Ages\nPath;Age;Group;Identity\nx\\1.jpg;7,5;;007\nx/2.jpg;;Old;\nx/3.jpg;;;Bo\nmissing.jpg;80;old;Cy\n"
    )
    assert read_age_set(tmp_path / relative_path, ["child", "old"], 0) == {
        "child": [AgeLabelledPhoto(tmp_path / "x/1.jpg", 7.5, "007")],
        "old": [AgeLabelledPhoto(tmp_path / "x/2.jpg", None, None)],
    }
    assert "as 'table': 2 photo(s), 2 file(s) skipped" in info_log.text


@pytest.mark.parametrize("delimiter", [" ", "  ", "\t", ","])
@pytest.mark.parametrize("relative_path", ["labels/combined_annotation.txt", ""])
def test_celeba_dialog_levels_map_to_groups_from_child_to_old(tmp_path, relative_path, delimiter):
    create_empty_files(tmp_path, [f"image/{level:06}.jpg" for level in range(6)])
    rows = [f"{level:06}.jpg 0 1 2 3 {level}\n" for level in range(6)]
    missing_photo_row = "000006.jpg 0 1 2 3 0\n"
    annotation = "".join([CELEBA_DIALOG_HEADER, *rows, missing_photo_row])
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels/combined_annotation.txt").write_text(annotation.replace(" ", delimiter))

    expected = {group: [(f"{level:06}.jpg", None)] for level, group in enumerate(AGE_RANGES)}
    assert read_names_and_ages(tmp_path / relative_path, list(AGE_RANGES)) == expected


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (["a.jpg"], "has no age-labelled photos"),
        (["child/a.jpg", "old/notes.txt"], "'directory per group', has no photos for old"),
        (["000123_x.jpg", "000007_y.jpg"], "padded with zeros"),
        (["001_a.jpg", "100_b.jpg"], "padded with zeros"),
        (["7_a.jpg", "70_b.jpg", "700_c.jpg"], "700_c.jpg may not begin with an age"),
        (["0_MariaCallas_35_f.jpg", "70_GlennClose _62_f.jpg"], "AgeDB"),
        ([f"{number}_face.jpg" for number in range(1, 90)], "count the files"),
        (["child/70_a.jpg", "old/7_b.jpg"], "70_a.jpg is old by the layout 'age in the name', but child by 'directory"),
        (["child/old_1.jpg", "old/a.jpg"], "but old by 'group in the name'"),
        (["child/old/1.jpg", "old/a.jpg"], "1.jpg is child .* but old"),
    ],
)
def test_missing_ambiguous_or_conflicting_path_labels_are_rejected(tmp_path, paths, message):
    with pytest.raises(InputError, match=message):
        read_names_and_ages(create_empty_files(tmp_path, paths))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("path,age\na.jpg,\n", "has an age or a group"),
        ("path,group\na.jpg,adult\n", "row 2: the group 'adult' is none of child"),
        ("path,age,group\na.jpg,15,child\n", "row 2: the age 15 is in the group teenager"),
    ],
)
def test_invalid_table_is_rejected(tmp_path, content, message):
    create_empty_files(tmp_path, ["a.jpg"])
    (tmp_path / "ages.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_names_and_ages(tmp_path)


@pytest.mark.parametrize(
    ("level", "paths", "message"),
    [(-1, [], "row 2: Young is '-1'"), (0, [], "None of the photos"), (0, ["x/a.jpg", "y/a.jpg"], "could refer to")],
)
def test_invalid_celeba_dialog_set_is_rejected(tmp_path, level, paths, message):
    create_empty_files(tmp_path, paths)
    (tmp_path / "combined_annotation.txt").write_text(f"{CELEBA_DIALOG_HEADER}a.jpg 1 1 1 1 {level}\n")
    with pytest.raises(InputError, match=message):
        read_names_and_ages(tmp_path)


def test_explicit_table_error_names_the_missing_columns(tmp_path):
    table_path = tmp_path / "ages.csv"
    table_path.write_text("path,years\n")
    with pytest.raises(InputError, match="'age' or 'group', but it has 'path, years'"):
        read_names_and_ages(table_path)


@pytest.fixture
def conflicting_table_path(tmp_path):
    """A table whose ages contradict the file names."""
    create_empty_files(tmp_path, ["7_a.jpg", "70_b.jpg"])
    table_path = tmp_path / "ages.csv"
    table_path.write_text("path,age\n7_a.jpg,70\n70_b.jpg,7\n")
    return table_path


def test_directory_whose_table_contradicts_file_names_is_rejected(conflicting_table_path):
    with pytest.raises(InputError, match="by the layout 'table'"):
        read_names_and_ages(conflicting_table_path.parent)


def test_explicit_table_overrides_file_names(conflicting_table_path):
    assert read_names_and_ages(conflicting_table_path) == {"child": [("70_b.jpg", 7)], "old": [("7_a.jpg", 70)]}


@pytest.fixture(scope="module")
def age_prefixed_root(tmp_path_factory):
    return create_empty_files(tmp_path_factory.mktemp("ages"), AGE_PREFIXED_NAMES)


@pytest.mark.parametrize("relative_path", ["ages.csv", ""])
def test_order_is_independent_of_location_and_row_order(age_prefixed_root, tmp_path, relative_path):
    reversed_names = AGE_PREFIXED_NAMES[::-1]
    copy_root = create_empty_files(tmp_path / "other/location", reversed_names)
    rows = [f"{name},{name.partition('_')[0]}\n" for name in reversed_names]
    (copy_root / "ages.csv").write_text("path,age\n" + "".join(rows))
    assert read_names_and_ages(copy_root / relative_path) == read_names_and_ages(age_prefixed_root)


def test_order_depends_on_the_seed(age_prefixed_root):
    assert read_names_and_ages(age_prefixed_root, seed=0) != read_names_and_ages(age_prefixed_root, seed=1)


def test_order_of_a_group_is_independent_of_other_groups(age_prefixed_root):
    expected_photos = read_names_and_ages(age_prefixed_root, ["child", "old"])["old"]
    assert read_names_and_ages(age_prefixed_root, ["old"]) == {"old": expected_photos}


@settings(max_examples=30)
@given(ages_and_texts=st.sets(st.tuples(st.integers(2, 120), st.text("ab01_ .é", max_size=6)), min_size=1, max_size=6))
def test_text_after_the_age_prefix_does_not_change_labels(tmp_path_factory, ages_and_texts):
    ages_by_name = {f"{age}_{text}.jpg": age for age, text in ages_and_texts}
    root = create_empty_files(tmp_path_factory.mktemp("ages"), ages_by_name)
    groups = sorted({get_age_group(age) for age in ages_by_name.values()})

    photos_by_group = read_names_and_ages(root, groups)
    actual = {name: (group, age) for group, photos in photos_by_group.items() for name, age in photos}
    assert actual == {name: (get_age_group(age), age) for name, age in ages_by_name.items()}
