import numpy as np
import pytest

from agespan import InputError
from agespan.biometrics.embed import l2_normalize
from agespan.biometrics.photo_checks import check_alignment, check_identity_labels
from agespan.manifests.images import read_photo

EMBEDDING_SIZE = 512


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def create_correct_sample(rng, identity_count, photo_count):
    """Return embeddings by identity whose genuine cosines are about 0.5."""
    centres = rng.normal(size=(identity_count, 1, EMBEDDING_SIZE))
    return list(centres + rng.normal(size=(identity_count, photo_count, EMBEDDING_SIZE)))


def create_mixed_sample(rng, name_count, photo_count):
    """Return embeddings by name whose cosines under one name are 0, the median of the impostor cosines."""
    return [np.linalg.qr(rng.normal(size=(EMBEDDING_SIZE, photo_count))).Q.T for _ in range(name_count)]


def check_sample(embeddings_by_name, names=None):
    """Run the check with embeddings in place of crops, and a matcher that only normalizes them."""
    check_identity_labels(embeddings_by_name, lambda crops: l2_normalize(np.array(list(crops))), "photos", names)


@pytest.mark.parametrize("photo_count", [2, 3])
def test_correct_labels_give_no_warning(rng, caplog, photo_count):
    check_sample(create_correct_sample(rng, 8, photo_count))
    assert not caplog.text


def test_mixed_names_of_three_photos_are_rejected(rng):
    with pytest.raises(InputError, match="sample of 24 photos, only 0%"):
        check_sample(create_mixed_sample(rng, 8, 3))


def test_mixed_names_of_two_photos_give_a_warning(rng, caplog):
    check_sample(create_mixed_sample(rng, 8, 2))
    assert "The labels of photos are wrong, unless its photos are many years apart" in caplog.text


def test_names_of_two_photos_do_not_count_towards_rejection(rng, caplog):
    check_sample(create_correct_sample(rng, 2, 3) + create_mixed_sample(rng, 14, 2))
    assert "sample of 34 photos" in caplog.text


def test_single_name_of_two_dissimilar_photos_gives_no_warning(rng, caplog):
    check_sample(create_correct_sample(rng, 8, 3) + create_mixed_sample(rng, 1, 2))
    assert not caplog.text


@pytest.mark.parametrize(("names", "expected"), [(list("abcdefghij"), "photos (i, j),"), (None, "photos,")])
def test_mixed_names_among_correct_ones_are_reported(rng, caplog, names, expected):
    check_sample(create_correct_sample(rng, 8, 3) + create_mixed_sample(rng, 2, 3), names)
    assert f"2 of the 10 sampled directories or names of {expected}" in caplog.text


def test_alignment_error_covers_inputs_without_the_aligned_flag(testbed, testbed_detector):
    paths = sorted(testbed.glob("cacd/*/*"))[:6]
    images = [np.pad(read_photo(path), ((48, 48), (48, 48), (0, 0)), "edge") for path in paths]
    with pytest.raises(InputError, match=r"\.bin files and inputs with --aligned must contain such crops"):
        check_alignment(images, testbed_detector, "set.bin")
