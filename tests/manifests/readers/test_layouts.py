"""Each layout, with the irregularities of its published collection, gives the labels that an equivalent table does."""

import shutil
import unicodedata
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pytest

import agespan
from agespan import InputError
from agespan.manifests.images import encode_jpeg, hash_pixels, read_photo
from tests.support.photo_tables import count_photos_by_name, create_empty_files, read_photos
from tests.support.recordio import write_like_mxnet


def normalize_nfd(text):
    return unicodedata.normalize("NFD", text)


# The identity and the age of six photos. Each list in FILE_NAMES_BY_LAYOUT names the same photos in the same order.
PHOTO_IDENTITIES = [0, 0, 1, 1, 1, 2]
PHOTO_AGES = [9, 35, 20, 61, 14, 44]
FILE_NAMES_BY_LAYOUT = {
    "agedb": [
        "AgeDB/0_MariaCallas_9_f.jpg",
        "AgeDB/1_MariaCallas _35_f.jpg",
        normalize_nfd("AgeDB/2_PenélopeCruz_20_f.jpg"),
        "AgeDB/3_Pen├®lopeCruz_61_f .jpg",
        "AgeDB/10_PenélopeCruz_14_f.JPG",
        "AgeDB/11_BoDiddley_44_m.jpg",
    ],
    "fgnet": [
        "FGNET/images/001a09.JPG",
        "FGNET/images/001A35.JPG",
        "FGNET/images/009A20.JPG",
        "FGNET/images/009A61b.jpg",
        "FGNET/images/009A14a.JPG",
        "FGNET/images/078A44.JPG",
    ],
    "cacd": [
        "09_not_cacd.txt",
        "35_Aaron_Johnson_0001.jpg",
        "20_Zoë_B._Kay_0001.jpg",
        normalize_nfd("61_Zoë_B._Kay_0002.jpg"),
        "14_Zoë_B._Kay_0011.jpg",
        "44_Bo_0001.jpg",
    ],
    "morph": [
        "009055_0M9.JPG",
        "9055_01M35.JPG",
        "19066_00F20.JPG",
        "019066_1F61.JPG",
        "019066_2f14.jpg",
        "7_0M44.JPG",
    ],
    "lfw": [
        "lfw/A_B/A_B_0001.jpg",
        "lfw/A_B/A_B_0002.jpg",
        "lfw/Zoë/Zoë_0001.jpg",
        "lfw/Zoë/Zoë_0002.jpg",
        "lfw/Zoë/Zoë_0003.jpg",
        "lfw/C/C_0001.jpg",
    ],
    "celeba": [f"Img/img_align_celeba/{number:06}.jpg" for number in range(1, 7)],
    "folders": [
        "J. R. R/a.b.JPG",
        "J. R. R/old/1.jpg",
        normalize_nfd("Zoë/1.jpg"),
        normalize_nfd("Zoë/2 (1).jpeg"),
        normalize_nfd("Zoë/é.jpg"),
        "3/1.jpg",
    ],
}
LAYOUTS_WITHOUT_AGES = ("lfw", "celeba", "folders")
UNRELATED_FILE_NAMES = ["README.txt", ".DS_Store", "__MACOSX/._0_A_9_f.jpg", "points/1.pts"]


class Inspection(NamedTuple):
    """The labels of a collection, independent of its file names and identity names."""

    layout: str
    photos_by_identity: list[list[tuple[str, float | None]]]
    """The pixel hash and the age of each photo."""


def make_jpeg(index):
    """Return a JPEG whose pixels are unique to `index`."""
    return encode_jpeg(np.full((16, 16, 3), 20 * index, np.uint8), synthetic=False)


def write_jpegs(root, file_names):
    """Write `make_jpeg(index)` to each of `file_names`, and return `root`."""
    create_empty_files(root, file_names)
    for index, file_name in enumerate(file_names):
        (root / file_name).write_bytes(make_jpeg(index))
    return root


def write_table(root, *, has_ages, omitted_indices=()):
    """Write the six photos and a table of their labels to `root`, and return the table's path."""
    file_names = [f"{index}.jpg" for index in range(len(PHOTO_AGES))]
    write_jpegs(root, file_names)
    lines = ["path,identity,age"]
    for index, file_name in enumerate(file_names):
        if index not in omitted_indices:
            age = PHOTO_AGES[index] if has_ages else ""
            lines.append(f"{file_name},{PHOTO_IDENTITIES[index]},{age}")
    table_path = root / "labels.csv"
    table_path.write_text("\n".join(lines))
    return table_path


def write_celeba_identity_file(root, line_ending="\n"):
    """Write the identities of the six photos, and of a seventh that does not exist."""
    identities = [*PHOTO_IDENTITIES, 9]
    lines = [f"{number:06}.jpg {2880 + identity}{line_ending}" for number, identity in enumerate(identities, 1)]
    (root / "Anno").mkdir()
    (root / "Anno/identity_CelebA.txt").write_bytes("".join(lines).encode())


def inspect_collection(location, overrides=None):
    """Return the `Inspection` of the collection at `location`."""
    result = agespan.inspect(location, deep=True, overrides=overrides or {})
    photos_by_name = defaultdict(set)
    for item in result["items"]:
        pixel_hash = hash_pixels(read_photo(item["path"]))
        photos_by_name[item["identity"]].add((pixel_hash, item["age"]))
    return Inspection(result["layout"], sorted(sorted(photos) for photos in photos_by_name.values()))


@pytest.fixture(scope="module")
def expected_photos_without_ages(tmp_path_factory):
    table_path = write_table(tmp_path_factory.mktemp("table"), has_ages=False)
    return inspect_collection(table_path).photos_by_identity


@pytest.mark.parametrize("is_explicit", [False, True], ids=["detected", "explicit"])
@pytest.mark.parametrize("layout", FILE_NAMES_BY_LAYOUT)
def test_layout_gives_the_same_labels_as_a_table(tmp_path, layout, is_explicit):
    root = write_jpegs(tmp_path / "collection", FILE_NAMES_BY_LAYOUT[layout] + UNRELATED_FILE_NAMES)
    if layout == "celeba":
        write_celeba_identity_file(root)
    omitted_indices = [0] if layout == "cacd" else []  # That file is not a photo.
    has_ages = layout not in LAYOUTS_WITHOUT_AGES
    table_path = write_table(tmp_path / "table", has_ages=has_ages, omitted_indices=omitted_indices)
    expected_photos = inspect_collection(table_path).photos_by_identity

    overrides = {"photos.layout": layout.upper()} if is_explicit else {}
    assert inspect_collection(root, overrides) == Inspection(layout, expected_photos)


@pytest.mark.parametrize(("has_ages", "omitted_indices"), [(True, []), (False, []), (True, [0])])
def test_table_and_its_directory_give_the_same_labels(tmp_path, has_ages, omitted_indices):
    table_path = write_table(tmp_path, has_ages=has_ages, omitted_indices=omitted_indices)
    assert inspect_collection(tmp_path) == inspect_collection(table_path)


@pytest.fixture
def record_file(tmp_path):
    records = [(identity, make_jpeg(index)) for index, identity in enumerate(PHOTO_IDENTITIES)]
    return write_like_mxnet(tmp_path / "faces_emore", records)


def test_recordio_file_and_its_directory_give_the_same_labels_as_a_table(record_file, expected_photos_without_ages):
    expected = Inspection("recordio", expected_photos_without_ages)
    assert inspect_collection(record_file) == expected
    assert inspect_collection(record_file.parent) == expected


def test_recordio_photos_are_aligned(record_file):
    assert read_photos(record_file).is_aligned


@pytest.fixture
def celeba_root(tmp_path):
    """CelebA's photos, without the identity file."""
    return write_jpegs(tmp_path / "CelebA", FILE_NAMES_BY_LAYOUT["celeba"])


@pytest.mark.parametrize("relative_path", ["", "Img/img_align_celeba", "Anno/identity_CelebA.txt"])
def test_celeba_is_detected_from_any_path_in_the_download(celeba_root, expected_photos_without_ages, relative_path):
    write_celeba_identity_file(celeba_root, line_ending=" \r\n\r\n")
    assert inspect_collection(celeba_root / relative_path) == Inspection("celeba", expected_photos_without_ages)


def test_celeba_with_a_malformed_line_is_rejected(celeba_root):
    write_celeba_identity_file(celeba_root, line_ending=" x\n")
    with pytest.raises(InputError, match=r"line 1: '000001\.jpg 2880 x' does not have the form"):
        read_photos(celeba_root)


def test_celeba_with_two_copies_of_the_photos_is_rejected(celeba_root):
    write_celeba_identity_file(celeba_root)
    shutil.copytree(celeba_root / "Img/img_align_celeba", celeba_root / "Img/img_celeba")
    with pytest.raises(InputError, match="one copy of the photos"):
        read_photos(celeba_root)


def test_agedb_merges_names_by_case_but_not_by_accent(tmp_path):
    collection = read_photos(
        create_empty_files(tmp_path, ["0_Müller_30_m.jpg", "1_Möller_40_m.jpg", "2_müller_50_m.jpg"])
    )
    assert count_photos_by_name(collection) == {"Müller": 2, "Möller": 1}


def test_agedb_merges_misdecoded_name_with_its_valid_spelling(tmp_path):
    misdecoded_name = "St\u0412phaneAudran"
    create_empty_files(
        tmp_path, [f"0_{misdecoded_name}_30_f.jpg", f"1_{misdecoded_name}_40_f.jpg", "2_StéphaneAudran_50_f.jpg"]
    )
    collection = read_photos(tmp_path)
    assert collection.layout == "agedb"
    assert count_photos_by_name(collection) == {misdecoded_name: 3}


def test_cacd_name_may_begin_with_a_digit(tmp_path):
    collection = read_photos(
        create_empty_files(tmp_path, ["29_50_Cent_0003.jpg", "31_50_Cent_0001.jpg", "44_Bo_Kay_0001.jpg"])
    )
    assert collection.layout == "cacd"
    assert count_photos_by_name(collection) == {"50_Cent": 2, "Bo_Kay": 1}


@pytest.mark.parametrize("relative_path", ["", "images", "aligned images", "pairs_CPLFW.txt"])
def test_calfw_reads_one_copy_of_the_photos(tmp_path, relative_path):
    for directory_name in ("images", "aligned images"):
        create_empty_files(tmp_path / directory_name, ["Ada_King_1.jpg", "Ada_King_2.jpg", "Bo_1.jpg"])
    (tmp_path / "pairs_CPLFW.txt").write_text("Ada_King_1.jpg 1\nAda_King_2.jpg 1\n")
    collection = read_photos(tmp_path / relative_path)
    assert collection.layout == "calfw"
    assert count_photos_by_name(collection) == {"Ada_King": 2, "Bo": 1}
