"""The choice of identities for the check of a collection's labels."""

import pytest

from agespan.manifests.readers.photo_sample import sample_identity_photos


@pytest.mark.parametrize(
    ("photo_counts", "expected_counts"),
    [([2] * 20 + [3] * 20, [3] * 16), ([2] * 20 + [9], [4] + [2] * 15), ([1, 2] * 8, [2] * 8)],
    ids=["enough larger identities", "one larger identity", "no larger identity"],
)
def test_two_photo_identities_fill_only_the_remainder_of_the_sample(photo_counts, expected_counts):
    sample = sample_identity_photos([range(photo_count) for photo_count in photo_counts])
    assert [len(photos) for photos in sample] == expected_counts
