"""The RecordIO reader and writer. Each is tested against a reference implementation, not against the other."""

import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

import agespan
from agespan.manifests.formats import recordio
from tests.support.recordio import MAGIC, read_like_arcface_torch, write_like_mxnet

IMAGES = st.lists(st.sampled_from([MAGIC, MAGIC[:2], b"x", b"abcd"]), min_size=1, max_size=9).map(b"".join)
"""Byte strings that contain the magic number at aligned and unaligned offsets."""
IMAGES_PER_IDENTITY = st.lists(st.lists(IMAGES, min_size=1, max_size=3), min_size=1, max_size=4)


def label_images(images_per_identity):
    return [(label, image) for label, images in enumerate(images_per_identity) for image in images]


@pytest.fixture
def corrupt_record_path(tmp_path):
    """A `.rec` file with a valid photo, an invalid image, an invalid label and two truncated records."""
    path = write_like_mxnet(tmp_path, [(0, b"P5 1 1 255\n0"), (1, b"not an image"), (0.5, b"x"), (2, bytes(99))])
    path.write_bytes(path.read_bytes()[:-90])
    return path


@given(IMAGES_PER_IDENTITY)
def test_reference_reader_reads_written_records(images_per_identity):
    record_file = io.BytesIO()
    index_file = io.BytesIO()
    recordio.write_recordio(record_file, index_file, images_per_identity)

    labelled_images, key_ranges = read_like_arcface_torch(record_file.getvalue(), index_file.getvalue().decode())

    assert labelled_images == label_images(images_per_identity)
    images_by_key = {key: image for key, (_, image) in enumerate(labelled_images, 1)}
    images_per_range = [[images_by_key[key] for key in range(int(start), int(stop))] for start, stop in key_ranges]
    assert images_per_range == images_per_identity


@given(IMAGES_PER_IDENTITY)
def test_records_from_reference_writer_are_read(tmp_path_factory, images_per_identity):
    expected_images = label_images(images_per_identity)
    path = write_like_mxnet(tmp_path_factory.getbasetemp() / "records", expected_images)
    labelled_images = [(label, recordio.read_record_image(name)) for name, label in recordio.iter_record_labels(path)]
    assert labelled_images == expected_images


def test_corrupt_records_are_skipped_with_reasons(corrupt_record_path):
    result = agespan.inspect(corrupt_record_path.parent, deep=True)
    expected_prefixes = ["its label, 0.5, is not", "the record is cut off", "the record is cut off", "not an image"]
    assert result["photos"] == 1
    for skipped_file, expected_prefix in zip(result["skipped"], expected_prefixes, strict=True):
        assert skipped_file["reason"].removeprefix("unreadable: ").startswith(expected_prefix)


def test_offsets_above_the_file_system_limit_are_skipped(corrupt_record_path):
    with corrupt_record_path.with_suffix(".idx").open("a") as index_file:
        index_file.write(f"8\t{10**17}\n9\t{2 * 10**17}\n")
    assert len(agespan.inspect(corrupt_record_path.parent, deep=True)["skipped"]) == 6


def test_missing_index_file_is_named(corrupt_record_path):
    corrupt_record_path.with_suffix(".idx").unlink()
    with pytest.raises(agespan.InputError, match=r"Cannot read .*train\.idx"):
        agespan.inspect(corrupt_record_path)
