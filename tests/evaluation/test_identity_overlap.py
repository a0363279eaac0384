"""Identities that two sets share."""

import numpy as np
import pytest

from agespan.biometrics.embed import l2_normalize
from agespan.evaluation.identity_overlap import IdentityTemplates, find_shared_identities


@pytest.fixture(scope="module")
def matches():
    """The matches between two sets of 300 identities, in which numeric names recur for unrelated faces."""
    rng = np.random.default_rng(0)
    first_embeddings, second_embeddings = l2_normalize(rng.normal(size=(2, 300, 128)).astype(np.float32) + 0.5)
    second_embeddings[:2] = l2_normalize(first_embeddings[[7, 8]] + 0.05 * rng.normal(size=(2, 128)))
    numbers = [f"{number:03d}" for number in range(300)]
    first = IdentityTemplates([*numbers[:8], "María Callas", "Ada_L", *numbers[10:]], first_embeddings, {"hash": 20})
    second = IdentityTemplates(["x", "maria_callas", "AdaL", *numbers[3:]], second_embeddings, {"hash": 5})
    return find_shared_identities(first, second)


def test_only_identities_with_a_shared_face_name_or_crop_match(matches):
    assert matches == [(7, 0, "face"), (8, 1, "name and face"), (9, 2, "name"), (20, 5, "the same picture")]


def test_face_or_name_alone_is_not_certain(matches):
    assert [match.is_conclusive for match in matches] == [False, True, False, True]
