"""Select the photos on which a collection's labels and alignment are checked."""

import random
from collections.abc import Sequence

IDENTITY_SAMPLE_SIZE = 16
ALIGNMENT_SAMPLE_SIZE = 16
_PHOTO_SAMPLE_SIZE = 4
_MIN_PREFERRED_PHOTO_COUNT = 3  # Two photos decades apart can be as dissimilar as two identities.


def sample_items[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return a random sample of up to `count` of `items`, which is the same in every run."""
    return random.Random(0).sample(items, min(count, len(items)))


def sample_identity_photos[Item](photos_by_identity: Sequence[Sequence[Item]]) -> list[list[Item]]:
    """Return up to `_PHOTO_SAMPLE_SIZE` photos of each of up to `IDENTITY_SAMPLE_SIZE` identities.

    Identities with exactly two photos are weak evidence, so they only fill the remainder of the sample.
    """
    preferred_identities = [photos for photos in photos_by_identity if len(photos) >= _MIN_PREFERRED_PHOTO_COUNT]
    two_photo_identities = [photos for photos in photos_by_identity if len(photos) == 2]
    identities = sample_items(preferred_identities, IDENTITY_SAMPLE_SIZE)
    identities += sample_items(two_photo_identities, IDENTITY_SAMPLE_SIZE - len(identities))
    return [sample_items(photos, _PHOTO_SAMPLE_SIZE) for photos in identities]
