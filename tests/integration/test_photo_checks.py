"""Collections of real photos whose labels or alignment are wrong as a whole."""

import io
import pickle

import numpy as np
import pytest
from PIL import Image

import agespan
from agespan import InputError
from agespan.biometrics.embed import Matcher
from agespan.biometrics.photo_checks import check_identity_labels
from agespan.biometrics.runtime import InferenceRuntime
from agespan.common.grouping import group_by
from agespan.config.recipe import load_recipe
from agespan.manifests.images import read_photo
from agespan.manifests.readers.photo_sample import sample_identity_photos
from tests.support.common import REPOSITORY_ROOT

TESTBED_RECIPE = REPOSITORY_ROOT / "bench/testbed.yaml"
MIXED_LABELS_MESSAGE = "seems to hold many identities"
UNALIGNED_MESSAGE = "not aligned ArcFace crops"


def read_aligned_crop(path):
    """Return the central 112×112 pixels of a testbed photo, which are an aligned crop."""
    return read_photo(path)[8:120, 8:120]


@pytest.fixture(scope="module")
def crops_by_identity(testbed):
    """Two aligned crops of each of 12 identities."""
    directories = sorted((testbed / "cacd").iterdir())[:12]
    return [[read_aligned_crop(path) for path in sorted(directory.iterdir())] for directory in directories]


def write_collection(root, images_by_label):
    """Write each list of images to one directory under `root`, and return `root`."""
    for label, images in enumerate(images_by_label):
        directory = root / f"identity {label}"
        directory.mkdir(parents=True)
        for index, image in enumerate(images):
            Image.fromarray(image).save(directory / f"{index}.png")
    return root


def add_margins(crops):
    """Return `crops` padded to twice their size, so that they are no longer aligned."""
    return [np.pad(crop, ((56, 56), (56, 56), (0, 0)), "edge") for crop in crops]


def encode_png(image):
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "PNG")
    return buffer.getvalue()


def write_verification_set(path, genuine_pairs):
    """Write `genuine_pairs` and as many impostor pairs of the same images, and return `path`."""
    genuine_images = [encode_png(image) for pair in genuine_pairs for image in pair]
    impostor_images = genuine_images[1:] + genuine_images[:1]
    genuine_flags = [True] * len(genuine_pairs) + [False] * len(genuine_pairs)
    path.write_bytes(pickle.dumps((genuine_images + impostor_images, genuine_flags)))
    return path


@pytest.fixture
def mixed_collection(crops_by_identity, tmp_path):
    """Four directories, each with one photo of three different identities."""
    first_crops = [crops[0] for crops in crops_by_identity]
    return write_collection(tmp_path / "mixed", [first_crops[start::4] for start in range(4)])


def test_evaluate_rejects_mixed_labels(mixed_collection):
    with pytest.raises(InputError, match=MIXED_LABELS_MESSAGE):
        agespan.evaluate(mixed_collection, recipe=TESTBED_RECIPE)


def test_build_rejects_mixed_labels_before_training(mixed_collection, tmp_path):
    with pytest.raises(InputError, match=MIXED_LABELS_MESSAGE):
        agespan.build(mixed_collection, tmp_path / "dataset", recipe=TESTBED_RECIPE, overrides={"workers": 1})
    assert not (tmp_path / "dataset/dataset.json").exists()


def test_checks_can_be_disabled(mixed_collection):
    overrides = {"photos.verify": False, "photos.aligned": True}
    result = agespan.evaluate(mixed_collection, recipe=TESTBED_RECIPE, overrides=overrides)
    assert result["scenarios"]["ori-ori"]["genuine_pairs"] == 12


def test_photos_from_infancy_to_adulthood_pass_label_check(testbed):
    matcher = Matcher(load_recipe(TESTBED_RECIPE).models.matcher, InferenceRuntime(thread_count=1))
    paths_by_identity = group_by(sorted((testbed / "fgnet-odd").rglob("*.*")), lambda path: path.name[:3])
    sampled_paths = sample_identity_photos(list(paths_by_identity.values()))
    assert len(sampled_paths) == 16
    sampled_crops = [[read_aligned_crop(path) for path in paths] for paths in sampled_paths]
    check_identity_labels(sampled_crops, matcher, "FG-NET")


def test_aligned_option_rejects_unaligned_photos(crops_by_identity, tmp_path):
    collection = write_collection(tmp_path / "photos", [add_margins(crops) for crops in crops_by_identity[:4]])
    with pytest.raises(InputError, match=UNALIGNED_MESSAGE):
        agespan.evaluate(collection, recipe=TESTBED_RECIPE, overrides={"photos.aligned": True})


def test_aligned_verification_set_is_accepted(crops_by_identity, tmp_path):
    path = write_verification_set(tmp_path / "pairs.bin", crops_by_identity[:5])
    assert agespan.evaluate(path, recipe=TESTBED_RECIPE)["benchmarks"][0]["protocol"] == "folds"


def test_unaligned_verification_set_is_rejected(crops_by_identity, tmp_path):
    path = write_verification_set(tmp_path / "pairs.bin", [add_margins(crops) for crops in crops_by_identity[:5]])
    with pytest.raises(InputError, match=UNALIGNED_MESSAGE):
        agespan.evaluate(path, recipe=TESTBED_RECIPE)
