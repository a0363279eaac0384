"""Reading a collection with one directory per identity, and selecting a subset of its identities."""

import unicodedata
from pathlib import Path

import pytest

from agespan import InputError
from tests.support.photo_tables import (
    EXAMPLE_CSV,
    count_photos_by_name,
    create_empty_files,
    read_photos,
    read_text_table,
)

SPLIT_DIRECTORY_PATHS = ["train/Ada/1.jpg", "train/Bo/1.jpg", "test/Cy/1.jpg"]
YEAR_DIRECTORY_PATHS = ["Ada/2001/1.jpg", "Ada/2005/1.jpg", "Ada/me.jpg"]


@pytest.fixture(params=["", "lfw/", "download/lfw/"])
def collection_with_unrelated_files(request, tmp_path):
    """Three identities among hidden and unsupported files, inside zero to two wrapper directories."""
    photos = ["Ada/1.JPG", "Ada/old/2.png", "Bo/images/1.jpeg", unicodedata.normalize("NFD", "Zoë/1.jpg")]
    unrelated_files = ["Ada/._1.JPG", "Ada/.ipynb_checkpoints/1.jpg", ".DS_Store", "Bo/Thumbs.db", "Bo/notes.txt"]
    create_empty_files(tmp_path / request.param, photos + unrelated_files)
    create_empty_files(tmp_path, ["__MACOSX/Ada/1.jpg", "cover.jpg"])
    return read_photos(tmp_path)


def test_wrappers_subdirectories_and_unrelated_files_do_not_change_identities(collection_with_unrelated_files):
    assert count_photos_by_name(collection_with_unrelated_files) == {"Ada": 2, "Bo": 1, "Zoë": 1}


def test_only_visible_unrelated_files_are_reported_as_skipped(collection_with_unrelated_files):
    reasons = {Path(file.path).name: file.reason for file in collection_with_unrelated_files.skipped_files}
    assert reasons == {"notes.txt": "not a supported image type", "cover.jpg": "not in a person's folder"}


def test_directory_with_only_subdirectories_is_ambiguous(tmp_path):
    with pytest.raises(InputError, match="train contains several directories"):
        read_photos(create_empty_files(tmp_path, SPLIT_DIRECTORY_PATHS))


def test_nested_setting_makes_top_level_directories_identities(tmp_path):
    collection = read_photos(create_empty_files(tmp_path, SPLIT_DIRECTORY_PATHS), nested=True)
    assert count_photos_by_name(collection) == {"test": 1, "train": 2}


def test_single_directory_with_photos_and_subdirectories_is_ambiguous(tmp_path):
    with pytest.raises(InputError, match="Ada contains several directories"):
        read_photos(create_empty_files(tmp_path, YEAR_DIRECTORY_PATHS))


def test_directory_with_photos_and_subdirectories_beside_another_is_one_identity(tmp_path):
    collection = read_photos(create_empty_files(tmp_path, [*YEAR_DIRECTORY_PATHS, "Bo/1.jpg"]))
    assert count_photos_by_name(collection) == {"Ada": 3, "Bo": 1}


def test_unsupported_image_format_is_named_in_the_error(tmp_path):
    with pytest.raises(InputError, match=r"2 '\.CR2' file"):
        read_photos(create_empty_files(tmp_path, ["Ada/1.CR2", "Bo/1.CR2"]))


def test_symbolic_link_cycle_is_rejected(tmp_path):
    create_empty_files(tmp_path, ["Ada/1.jpg"])
    (tmp_path / "Ada/loop").symlink_to(tmp_path)
    with pytest.raises(InputError, match=r"more than 16 \w+ deep"):
        read_photos(tmp_path)


@pytest.fixture(scope="module")
def large_collection_root(tmp_path_factory):
    """30 identities, of which 15 have two photos and the others one."""
    first_photos = [f"p{identity}/0.jpg" for identity in range(30)]
    second_photos = [f"p{identity}/1.jpg" for identity in range(1, 30, 2)]
    return create_empty_files(tmp_path_factory.mktemp("collection"), first_photos + second_photos)


def test_larger_subset_contains_smaller_subset(large_collection_root):
    small_subset = read_photos(large_collection_root, people=4, min_photos=2)
    large_subset = read_photos(large_collection_root, people=8, min_photos=2)
    assert small_subset.paths_by_name.keys() < large_subset.paths_by_name.keys()


def test_subset_has_only_identities_with_min_photos(large_collection_root):
    subset = read_photos(large_collection_root, people=8, min_photos=2)
    assert list(count_photos_by_name(subset).values()) == [2] * 8


def test_subset_depends_on_the_seed(large_collection_root):
    first_subset = read_photos(large_collection_root, seed=0, people=8, min_photos=2)
    second_subset = read_photos(large_collection_root, seed=1, people=8, min_photos=2)
    assert first_subset.paths_by_name.keys() != second_subset.paths_by_name.keys()


def test_subset_larger_than_the_eligible_identities_is_rejected(large_collection_root):
    with pytest.raises(InputError, match="16 are needed, and 15 of the 30"):
        read_photos(large_collection_root, people=16, min_photos=2)


def test_subset_keeps_only_the_labels_of_its_photos(example_directory):
    subset = read_text_table(example_directory, EXAMPLE_CSV, min_photos=2)
    assert list(subset.ages_by_path.values()) == [34.5]
    assert list(subset.extra_columns_by_path) == subset.paths_by_name["007"]
