"""Parsing the pair lists of LFW, CALFW and CPLFW, and locating their photos."""

import unicodedata
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agespan import InputError
from agespan.manifests.formats.pair_lists import MAX_PAIR_LIST_BYTES, is_pair_list, read_pair_list

LFW_LIST = "2\t1\nAda\t1\t2\nAda\t1\tZoë\t1\nZoë\t1\t12\nZoë\t12\tAda\t2\n"
PHOTO_PATHS = ["Ada/Ada_0001.jpg", "Ada/Ada_0002.jpg", "Zoë/Zoë_0001.jpg", "Zoë/Zoë_0012.png"]
FILE_VARIANTS = {
    "plain": LFW_LIST,
    "Windows": "\ufeff" + LFW_LIST.replace("\n", "\r\n"),
    "spaces": LFW_LIST.replace("\t", "  "),
    "header with a space": LFW_LIST.replace("\t", " ", 1),
    "spreadsheet": LFW_LIST.replace("\t", ";").replace("\n", ";;\n;;;\n").replace("Ada", '"Ada"'),
    "data frame": LFW_LIST.replace("\t1\n", "\t1.0\n"),
    "padding": LFW_LIST.replace("\n", " \t\n\n"),
    "Windows-1252": LFW_LIST.encode("cp1252"),
    "UTF-16": LFW_LIST.encode("utf-16"),
    "decomposed": unicodedata.normalize("NFD", LFW_LIST),
}


NAMES = [f"Identity_{index}_Jr" for index in range(20)]
# Each photo is a name and a photo number.
GENUINE_PAIRS = [((name, 1), (name, 2)) for name in NAMES]
IMPOSTOR_PAIRS = [((name, 1), (NAMES[index - 1], 2)) for index, name in enumerate(NAMES)]


def create_empty_files(directory, relative_paths):
    for relative_path in relative_paths:
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.fixture(scope="module")
def lfw_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("lfw")
    create_empty_files(directory, PHOTO_PATHS)
    return directory


def write_and_read(directory, content=LFW_LIST):
    """Write `content`, which is text or bytes, to `pairs.txt` in `directory`, and parse that file."""
    path = directory / "pairs.txt"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_pair_list(path)


def get_name_pairs(pair_list):
    names = pair_list.identity_names
    return [(names[first_index], names[second_index]) for first_index, second_index in pair_list.pair_indices]


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_every_file_variant_gives_the_same_pairs(lfw_directory, variant):
    pair_list = write_and_read(lfw_directory, FILE_VARIANTS[variant])
    assert pair_list.photo_paths == [lfw_directory / relative_path for relative_path in PHOTO_PATHS]
    assert pair_list.identity_names == ["Ada", "Ada", "Zoë", "Zoë"]
    assert pair_list.pair_indices.tolist() == [[0, 1], [0, 2], [2, 3], [3, 1]]
    assert pair_list.is_genuine.tolist() == [True, False, True, False]
    assert pair_list.fold_count == 2


def test_list_without_photos_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"line 2: there is no photo 'Ada/Ada_0001\.jpg' beside"):
        write_and_read(tmp_path)


def test_photos_are_read_from_the_only_subdirectory_that_has_them(tmp_path):
    create_empty_files(tmp_path / "lfw", PHOTO_PATHS)
    (tmp_path / "results/Ada").mkdir(parents=True)
    assert write_and_read(tmp_path).photo_paths[0] == tmp_path / "lfw" / PHOTO_PATHS[0]


def test_photos_in_two_subdirectories_are_rejected(tmp_path):
    create_empty_files(tmp_path / "lfw", PHOTO_PATHS)
    create_empty_files(tmp_path / "lfw_funneled", PHOTO_PATHS)
    with pytest.raises(InputError, match=r"lfw or lfw_funneled\. Move the file"):
        write_and_read(tmp_path)


def test_photos_beside_the_list_take_precedence_over_subdirectories(tmp_path):
    for directory in (tmp_path, tmp_path / "lfw", tmp_path / "lfw_funneled"):
        create_empty_files(directory, PHOTO_PATHS)
    assert write_and_read(tmp_path).photo_paths[0] == tmp_path / PHOTO_PATHS[0]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "line 1: the header"),
        (LFW_LIST.replace("2\t1", "3", 1), "line 1: the header"),
        (LFW_LIST.partition("\n")[2], "line 1: the header"),
        (LFW_LIST.replace("2\t1", "999999999\t999999999", 1), "line 1: the header specifies .* but 4 follow"),
        (LFW_LIST + "Ada\t1\t2", "line 1: the header specifies .* but 5 follow"),
        (LFW_LIST.replace("Ada\t1\tZoë\t1", "Ada\t2\t1"), "line 3: fold 1 has more than the 1 genuine"),
        (LFW_LIST.replace("1\tZoë", "1\tAda"), "line 3: an impostor pair names 'Ada' twice"),
        (LFW_LIST.replace("1\t12", "1\tx"), "line 4: .* is neither"),
        (LFW_LIST.replace("Zoë\t1\t12", "\nZoë\t1\t13"), "line 5: there is no photo 'Zoë/Zoë_0013.jpg'"),
        *((LFW_LIST.replace("Ada", name), "line 2: .* is a path") for name in ("..", "../Ada", "/Ada", "..\\Ada")),
        pytest.param(b"\n" * (MAX_PAIR_LIST_BYTES + 1), "more than", id="oversized"),
    ],
)
def test_error_names_file_and_line(lfw_directory, content, expected_message):
    with pytest.raises(InputError, match=rf"pairs\.txt.*{expected_message}"):
        write_and_read(lfw_directory, content)


@given(st.integers(0, len(LFW_LIST)), st.text(max_size=4))
def test_corrupt_list_gives_consistent_pairs_or_input_error(lfw_directory, offset, replacement):
    with suppress(InputError):
        pair_list = write_and_read(lfw_directory, LFW_LIST[:offset] + replacement + LFW_LIST[offset + 1 :])
        assert set(pair_list.photo_paths) <= {lfw_directory / relative_path for relative_path in PHOTO_PATHS}
        assert [first == second for first, second in get_name_pairs(pair_list)] == pair_list.is_genuine.tolist()


def format_two_line_list(path_format, get_genuine_label):
    """Return a list in CALFW's format. `path_format` has fields for the name and the photo number."""
    labelled_pairs = [(pair, get_genuine_label(index)) for index, pair in enumerate(GENUINE_PAIRS)]
    labelled_pairs += [(pair, 0) for pair in IMPOSTOR_PAIRS]
    return "".join(f"{path_format.format(*photo)} {label}\r\n" for pair, label in labelled_pairs for photo in pair)


def create_photos(directory, path_format):
    create_empty_files(directory, [path_format.format(*photo) for pair in GENUINE_PAIRS for photo in pair])


def assert_ten_balanced_folds(pair_list):
    name_pairs = get_name_pairs(pair_list)
    expected_genuine_names = [(name, name) for name in NAMES]
    expected_impostor_names = [(first_name, second_name) for (first_name, _), (second_name, _) in IMPOSTOR_PAIRS]
    assert pair_list.fold_count == 10
    assert pair_list.is_genuine.tolist() == [True, True, False, False] * 10
    assert [(first, second) for first, second in name_pairs if first == second] == expected_genuine_names
    assert [(first, second) for first, second in name_pairs if first != second] == expected_impostor_names


@pytest.mark.parametrize(
    ("path_format", "get_genuine_label", "photo_directory"),
    [
        ("{}_{:04d}.jpg", lambda index: index // 2 + 1, "images&landmarks/images&landmarks/images"),
        ("{}_{}.jpg", lambda index: 1, "images"),
    ],
    ids=["CALFW", "CPLFW"],
)
def test_two_line_list_gives_balanced_folds_of_original_photos(
    tmp_path, path_format, get_genuine_label, photo_directory
):
    create_photos(tmp_path / photo_directory, path_format)
    create_photos(tmp_path / "aligned images", path_format)
    pair_list = write_and_read(tmp_path, format_two_line_list(path_format, get_genuine_label))
    assert_ten_balanced_folds(pair_list)
    assert {path.parent for path in pair_list.photo_paths} == {tmp_path / photo_directory}


def test_lfw_development_list_gives_balanced_folds(tmp_path):
    create_photos(tmp_path / "lfw/lfw", "{0}/{0}_{1:04d}.jpg")
    lines = ["20"]
    lines += [f"{name}\t1\t2" for name in NAMES]
    lines += [f"{first_name}\t1\t{second_name}\t2" for (first_name, _), (second_name, _) in IMPOSTOR_PAIRS]
    assert_ten_balanced_folds(write_and_read(tmp_path, "\n".join(lines)))


def test_one_line_list_with_unequal_counts_has_both_kinds_in_each_fold(tmp_path):
    create_photos(tmp_path, "{}/{}.png")
    lines = ["{}/{}.png {}/{}.png 1\n".format(*first, *second) for first, second in GENUINE_PAIRS[:13]]
    lines += ["{}/{}.png {}/{}.png 0\n".format(*first, *second) for first, second in IMPOSTOR_PAIRS]
    pair_list = write_and_read(tmp_path, "".join(lines))
    assert len(pair_list.is_genuine) == 33
    assert pair_list.is_genuine.sum() == 13
    assert all(0 < fold.sum() < len(fold) for fold in np.array_split(pair_list.is_genuine, pair_list.fold_count))


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("a_1.jpg 1\na_2.jpg 0\n", "line 2: the label is 0, but 1 on line 1"),
        ("a_1.jpg 1\na_2.jpg 1\nb_1.jpg 0\n", "line 3: the last pair lacks its second line"),
        ("a_1.jpg 1\na_2.jpg\n", "line 2: 'a_2.jpg' is not like"),
        ("a_1.jpg 1\na_2.jpg 1\n" * 4, "4 genuine and 0 impostor"),
        ("../a_1.jpg 1\na_2.jpg 1\na_1.jpg 0\nb_1.jpg 0\n" * 2, "line 1: there is no photo"),
    ],
)
def test_invalid_two_line_list_is_rejected(tmp_path, content, expected_message):
    create_empty_files(tmp_path, ["a_1.jpg", "list/a_1.jpg", "list/a_2.jpg", "list/b_1.jpg"])
    with pytest.raises(InputError, match=expected_message):
        write_and_read(tmp_path / "list", content)


def test_utf16_table_is_not_a_pair_list(tmp_path):
    path = tmp_path / "photos.txt"
    path.write_text("Path\tIdentity\n1.jpg\tAda\n", "utf-16")
    assert not is_pair_list(path)
