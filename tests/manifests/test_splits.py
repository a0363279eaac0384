"""Assigning identities to splits, and selecting gallery photos."""

from collections import Counter
from itertools import pairwise

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from agespan import InputError
from agespan.manifests.splits import SplitSettings, assign_splits

PHOTO_COUNTS = st.dictionaries(st.text(min_size=1, max_size=4), st.integers(1, 9), min_size=4, max_size=40)
VALID_PHOTO_COUNTS = PHOTO_COUNTS.filter(lambda counts: sum(count > 1 for count in counts.values()) >= 2)
"""Collections in which at least two identities can be held out."""
SEEDS = st.integers(0, 99)

DEFAULT_SETTINGS = SplitSettings()
LARGEST_GROUP_SETTINGS = SplitSettings(protocol="largest_group")
LABELLED_AGES = [41, None, 12, 44, 70, 30, 48]


def count_split_sizes(identity_count, **fractions):
    photo_counts = {str(index): 5 for index in range(identity_count)}
    return Counter(entry.split for entry in assign_splits(photo_counts, SplitSettings(**fractions), 0, []))


def get_splits_by_name(entries):
    return {entry.name: entry.split for entry in entries}


@pytest.mark.parametrize(
    ("identity_count", "fractions", "expected_sizes"),
    [
        (100, {}, {"train": 60, "validation": 15, "test": 25}),
        (6, {}, {"train": 2, "validation": 2, "test": 2}),
        (5, {}, {"train": 3, "test": 2}),
        (4, {}, {"train": 2, "test": 2}),
        (1, {"validation": 0, "test": 0}, {"train": 1}),
        (5, {"validation": 0, "test": 1}, {"test": 5}),
    ],
)
def test_split_sizes_follow_fractions_and_minimums(identity_count, fractions, expected_sizes):
    assert count_split_sizes(identity_count, **fractions) == expected_sizes


def test_too_few_identities_are_rejected():
    with pytest.raises(InputError, match="Too few identities"):
        count_split_sizes(3)


def test_too_few_photos_are_rejected():
    with pytest.raises(InputError, match="Too few photos"):
        assign_splits(dict.fromkeys("abcdef", 1), DEFAULT_SETTINGS, 0, [])


@given(VALID_PHOTO_COUNTS, SEEDS)
def test_each_name_gets_one_consecutive_number(photo_counts, seed):
    entries = assign_splits(photo_counts, DEFAULT_SETTINGS, seed, [])
    assert sorted(entry.name for entry in entries) == sorted(photo_counts)
    assert [entry.identity for entry in entries] == list(range(len(photo_counts)))


@given(VALID_PHOTO_COUNTS, SEEDS)
def test_identity_with_one_photo_is_in_training_split(photo_counts, seed):
    entries = assign_splits(photo_counts, DEFAULT_SETTINGS, seed, [])
    assert all(entry.split == "train" for entry in entries if photo_counts[entry.name] == 1)


@given(VALID_PHOTO_COUNTS, SEEDS)
def test_assignment_does_not_depend_on_input_order(photo_counts, seed):
    reversed_counts = dict(reversed(photo_counts.items()))
    expected_entries = assign_splits(photo_counts, DEFAULT_SETTINGS, seed, [])
    assert assign_splits(reversed_counts, DEFAULT_SETTINGS, seed, []) == expected_entries


@given(VALID_PHOTO_COUNTS, PHOTO_COUNTS)
def test_new_identities_do_not_change_stored_entries(initial_counts, added_counts):
    stored_entries = assign_splits(initial_counts, DEFAULT_SETTINGS, 0, [])
    all_counts = added_counts | initial_counts
    entries = assign_splits(all_counts, DEFAULT_SETTINGS, 0, stored_entries)
    assert entries[: len(stored_entries)] == stored_entries
    assert len({entry.identity for entry in entries}) == len(all_counts)


@given(VALID_PHOTO_COUNTS, PHOTO_COUNTS, st.data())
def test_duplicates_get_the_stored_split_or_else_train(initial_counts, added_counts, data):
    new_names = sorted(added_counts.keys() - initial_counts.keys())
    assume(new_names)
    stored_entries = assign_splits(initial_counts, DEFAULT_SETTINGS, 0, [])
    stored_entry = data.draw(st.sampled_from(stored_entries))
    pairs_with_stored_name = list(pairwise([stored_entry.name, *new_names[:2]]))
    pairs_of_new_names = list(pairwise(new_names[2:5]))

    duplicate_pairs = pairs_with_stored_name + pairs_of_new_names
    entries = assign_splits(added_counts | initial_counts, DEFAULT_SETTINGS, 0, stored_entries, duplicate_pairs)

    splits = get_splits_by_name(entries)
    assert all(splits[name] == stored_entry.split for pair in pairs_with_stored_name for name in pair)
    assert all(splits[name] == "train" for pair in pairs_of_new_names for name in pair)


def test_new_duplicate_of_identities_in_two_splits_is_rejected():
    stored_entries = assign_splits(dict.fromkeys("abcd", 3), DEFAULT_SETTINGS, 0, [])
    duplicate_pairs = [(name, "e") for name in "abcd"]
    with pytest.raises(InputError, match="'e' seems to be the same identity as both"):
        assign_splits(dict.fromkeys("abcde", 3), DEFAULT_SETTINGS, 0, stored_entries, duplicate_pairs)


@given(PHOTO_COUNTS, st.data())
def test_requested_splits_are_kept(photo_counts, data):
    names = sorted(photo_counts)
    splits = st.sampled_from(["train", "validation", "test"])
    requested_splits = data.draw(st.dictionaries(st.sampled_from(names), splits))
    requested_splits |= dict.fromkeys(names[:2], "test")
    entries = assign_splits(photo_counts, DEFAULT_SETTINGS, 0, [], requested_splits=requested_splits)
    assert requested_splits.items() <= get_splits_by_name(entries).items()


def test_requested_split_that_differs_from_the_stored_one_is_rejected():
    photo_counts = dict.fromkeys("abcd", 3)
    stored_entries = assign_splits(photo_counts, DEFAULT_SETTINGS, 0, [], requested_splits={"a": "train"})
    with pytest.raises(InputError, match="puts 'a' in test, but the dataset has them in train"):
        assign_splits(photo_counts, DEFAULT_SETTINGS, 0, stored_entries, requested_splits={"a": "test"})


def test_duplicates_requested_in_two_splits_are_rejected():
    requested_splits = {"a": "train", "b": "test"}
    with pytest.raises(InputError, match="both 'a' and 'b', who are in different splits"):
        assign_splits(
            dict.fromkeys("abcd", 3), DEFAULT_SETTINGS, 0, [], [("a", "b")], requested_splits=requested_splits
        )


@pytest.mark.parametrize(("photo_count", "expected_size"), [(1, 0), (2, 1), (3, 2), (4, 2), (5, 3), (20, 3)])
def test_gallery_size_leaves_a_source_photo(photo_count, expected_size):
    assert DEFAULT_SETTINGS.compute_gallery_size("test", photo_count) == expected_size


def test_training_split_has_no_gallery():
    assert DEFAULT_SETTINGS.compute_gallery_size("train", 20) == 0


def test_spread_protocol_selects_youngest_median_and_oldest_photos():
    indices = DEFAULT_SETTINGS.select_gallery_indices("test", LABELLED_AGES)
    assert [LABELLED_AGES[index] for index in indices] == [41, 12, 70]


def test_largest_group_protocol_selects_photos_outside_largest_age_group():
    indices = LARGEST_GROUP_SETTINGS.select_gallery_indices("test", LABELLED_AGES)
    assert [LABELLED_AGES[index] for index in indices] == [None, 12, 70, 30]


@pytest.mark.parametrize(
    ("settings", "ages"), [(DEFAULT_SETTINGS, [None] * 5), (LARGEST_GROUP_SETTINGS, [31, 32, None, None, None])]
)
def test_first_photos_are_selected_without_enough_labelled_ages(settings, ages):
    assert settings.select_gallery_indices("test", ages) == [0, 1, 2]
