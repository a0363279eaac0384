"""Matching stored identities to a collection in which names or photos have changed."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agespan.common.hashing import compute_sha256
from agespan.manifests.build_state.detections import FaceDetection, IdentityDetections
from agespan.manifests.build_state.face_index import pack_faces
from agespan.manifests.build_state.reconciliation import reconcile_identities
from agespan.manifests.splits import IdentityEntry

STORED_ENTRIES = [
    IdentityEntry(0, "Ann", "train"),
    IdentityEntry(1, "Bo", "validation"),
    IdentityEntry(2, "Cy", "test"),
    IdentityEntry(3, "Di", "test"),
]
PHOTOS_BY_NAME = {"Ann": "abcd", "Bo": "efgh", "Cy": "ijkl", "Di": "mnop"}
"""Each letter represents one photo."""


def make_faces(letters, box=(0, 0, 10, 10)):
    """Return the packed faces of the photos `letters`, each with one face at `box`."""
    landmarks = [[0, 0]] * 5
    detections = [FaceDetection(letter, compute_sha256(letter.encode()), list(box), landmarks) for letter in letters]
    return pack_faces(IdentityDetections.from_detections(detections, {}))


def reconcile_changes(**changes):
    """Reconcile after applying `changes` to `PHOTOS_BY_NAME`. None or an empty string removes a name."""
    stored_faces = {entry.identity: make_faces(PHOTOS_BY_NAME[entry.name]) for entry in STORED_ENTRIES}
    current_faces = {name: make_faces(letters) for name, letters in (PHOTOS_BY_NAME | changes).items() if letters}
    return reconcile_identities(STORED_ENTRIES, stored_faces, current_faces)


def get_names_by_identity(result):
    return {entry.identity: entry.name for entry in result.identity_entries}


@pytest.mark.parametrize(
    ("changes", "expected_renames"),
    [
        ({}, {}),
        ({"Ann": None, "Anne": "abcd"}, {"Ann": "Anne"}),
        ({"Ann": None, "Anne": "abcdqrstuvwxyz"}, {"Ann": "Anne"}),
        ({"Ann": None, "Anne": "a"}, {"Ann": "Anne"}),
        ({"Ann": None, "Anne": "abxy"}, {"Ann": "Anne"}),
        ({"Ann": "ijkl", "Cy": "abcd"}, {"Ann": "Cy", "Cy": "Ann"}),
        ({"Ann": "ijkld", "Cy": "abc"}, {"Ann": "Cy", "Cy": "Ann"}),
        ({"Ann": "efgh", "Bo": "ijkl", "Cy": "abcd"}, {"Ann": "Cy", "Bo": "Ann", "Cy": "Bo"}),
        ({"Ann": "wxyz", "Anne": "abcd"}, {"Ann": "Anne"}),
        ({"Ann": "wxyz"}, {}),
        ({"Ann": "abc", "Cy": "ijkld"}, {}),
    ],
)
def test_identity_is_renamed_to_the_name_that_has_its_photos(changes, expected_renames):
    result = reconcile_changes(**changes)
    expected_names = {entry.identity: expected_renames.get(entry.name, entry.name) for entry in STORED_ENTRIES}
    assert result.renamed == expected_renames
    assert get_names_by_identity(result) == expected_names


@pytest.mark.parametrize(
    ("changes", "name", "expected_identity", "expected_retired"),
    [
        ({"Ann": None, "Cy": "ijklabcd"}, "Cy", 0, [2]),
        ({"Cy": None, "Ann": "ijklabcd"}, "Ann", 0, [2]),
        ({"Ann": None, "Cy": "ijklab"}, "Cy", 0, [2]),
        ({"Bo": None, "Cy": "ijklefgh"}, "Cy", 1, [2]),
        ({"Cy": None, "Di": "ijklmnop"}, "Di", 3, [2]),
        ({"Ann": None, "Bo": None, "Cy": None, "Eve": "abcdefghijkl"}, "Eve", 0, [1, 2]),
    ],
)
def test_merge_keeps_the_identity_of_the_earliest_split(changes, name, expected_identity, expected_retired):
    result = reconcile_changes(**changes)
    merged_names = {entry.identity: successor_name for entry, successor_name in result.merged.items()}
    assert get_names_by_identity(result)[expected_identity] == name
    assert merged_names == dict.fromkeys(expected_retired, name)


@pytest.mark.parametrize(
    "changes", [{"Ann": None}, {"Ann": None, "Cy": "ijkla"}, {"Ann": None, "Eve": "axyz"}, {"Ann": "efgh", "Bo": None}]
)
def test_identity_without_half_of_its_photos_is_missing(changes):
    assert reconcile_changes(**changes).missing == [STORED_ENTRIES[0]]


def test_new_name_with_a_training_photo_is_a_training_name():
    assert reconcile_changes(Ann="abc", Eve="dxyz", Cy="ijk", Flo="luvw").training_names == {"Eve"}


def test_another_face_in_the_same_photos_is_another_identity():
    result = reconcile_identities(
        STORED_ENTRIES[:1], {0: make_faces("ab")}, {"Eve": make_faces("ab", box=(20, 0, 30, 10))}
    )
    assert result.missing == STORED_ENTRIES[:1]


def test_slightly_different_box_is_the_same_face():
    result = reconcile_identities(
        STORED_ENTRIES[:1], {0: make_faces("ab")}, {"Anne": make_faces("ab", box=(0.6, 0, 11, 10))}
    )
    assert result.renamed == {"Ann": "Anne"}


@given(st.lists(st.sampled_from([*PHOTOS_BY_NAME, "Eve", "Flo"]), min_size=4, max_size=4))
def test_regrouping_identities_never_moves_training_photos_to_test(new_names):
    changes = dict.fromkeys(PHOTOS_BY_NAME, "")
    for letters, name in zip(PHOTOS_BY_NAME.values(), new_names, strict=True):
        changes[name] = changes.get(name, "") + letters
    result = reconcile_changes(**changes)
    splits = {entry.name: entry.split for entry in result.identity_entries}
    assert result.missing == []
    assert splits.keys() == set(new_names)
    assert splits[new_names[0]] == "train"
    assert splits[new_names[1]] != "test"
