"""The paths, identities and ages in the rows of a photo table."""

import unicodedata
from pathlib import Path

import pytest
from PIL import Image

import agespan
from agespan import InputError
from tests.support.photo_tables import (
    EXAMPLE_CSV,
    EXAMPLE_HEADER,
    EXAMPLE_LABELS,
    EXAMPLE_PATHS,
    create_empty_files,
    list_photo_labels,
    read_text_table,
)


def test_nfc_path_resolves_to_nfd_file(tmp_path):
    create_empty_files(tmp_path, [unicodedata.normalize("NFD", path) for path in EXAMPLE_PATHS])
    [path] = read_text_table(tmp_path, EXAMPLE_CSV).paths_by_name["Zoë"]
    assert Path(path).is_file()


def test_paths_in_linked_table_are_relative_to_the_link(example_directory, tmp_path):
    (example_directory / "link.csv").symlink_to(tmp_path / "blob")
    collection = read_text_table(example_directory, EXAMPLE_CSV, "link.csv")
    assert list_photo_labels(collection) == EXAMPLE_LABELS


def test_missing_and_unsupported_files_are_skipped(example_directory):
    overlong_name = "é" * 300
    content = EXAMPLE_CSV + f"missing.jpg,Bo,3\nnotes.pdf,Bo\n{overlong_name}/1.jpg,Bo\n"
    collection = read_text_table(example_directory, content)
    assert list_photo_labels(collection) == EXAMPLE_LABELS
    missing_file, unsupported_file, _ = collection.skipped_files
    assert missing_file.path == str(example_directory / "missing.jpg")
    assert "no such file" in missing_file.reason
    assert unsupported_file.reason == "not a supported image type"


def test_misnamed_age_column_is_ignored_with_a_warning(example_directory, caplog):
    collection = read_text_table(example_directory, EXAMPLE_CSV.replace("age", "Age (years)"))
    assert collection.ages_by_path == {}
    assert "Name it 'age'" in caplog.text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (EXAMPLE_HEADER, "lists no photos"),
        (EXAMPLE_HEADER + "x.jpg,Ada\n", "None of the 1 file.*Row 2.*relative to the table"),
        (EXAMPLE_CSV + "a/../n.jpg,Bo,61,NA\n", "row 6: .* identity 'Bo', but 'NA' in row 5"),
        (EXAMPLE_CSV + "n.jpg,NA,62,NA\n", "row 6: .* age 62.0, but 61.0"),
        ("Title\n\n" + EXAMPLE_CSV.replace("61", "30-39"), "row 7: the age '30-39' is not a number"),
        (EXAMPLE_CSV.replace("61", "inf"), "not a number"),
        (EXAMPLE_CSV.replace("61", "-1"), "not between 0 and 120"),
        (EXAMPLE_CSV.replace("61", "1961"), "not between 0 and 120"),
        (EXAMPLE_CSV.replace(",Zoë", ","), "row 4: the identity is empty"),
        (EXAMPLE_CSV.replace("n.jpg", ""), "row 5: the path is empty"),
        (EXAMPLE_CSV.replace("007", "1.23457E+11"), "row 2: .* rounded"),
        (EXAMPLE_CSV.replace(",Zoë", ',"Zoë').replace(",NA,", ',NA",'), "row 4: .* line break"),
    ],
)
def test_invalid_row_error_names_file_row_and_cause(example_directory, content, message):
    with pytest.raises(InputError, match=message) as raised:
        read_text_table(example_directory, content)
    assert str(example_directory / "photos.csv") in str(raised.value)


def test_file_and_its_link_under_two_identities_are_rejected(tmp_path):
    create_empty_files(tmp_path, ["1.jpg"])
    (tmp_path / "2.jpg").symlink_to("1.jpg")
    with pytest.raises(InputError, match="'Bo', but 'Ada'"):
        read_text_table(tmp_path, "path,identity\n1.jpg,Ada\n2.jpg,Bo\n")


@pytest.mark.parametrize(
    ("url", "message"), [("ftp://me:secret@host/1.jpg", "a password"), ("zip::s3://a/1.jpg", "chains")]
)
def test_unsupported_url_is_rejected_without_printing_its_password(tmp_path, url, message):
    with pytest.raises(InputError, match=message) as raised:
        read_text_table(tmp_path, f"path,identity\n{url},Ada\n")
    assert "secret" not in str(raised.value)


def test_inspect_reports_table_ages_and_skipped_files(tmp_path):
    for file_name in ("1.png", "2.png"):
        Image.new("RGB", (8, 8)).save(tmp_path / file_name)
    table_path = tmp_path / "photos.csv"
    table_path.write_text("path,identity,age\n1.png,Ada,7.5\n2.png,Ada,\n3.png,Bo,9\n")
    result = agespan.inspect(table_path)
    assert [item["age"] for item in result["items"]] == [7.5, None]
    assert len(result["skipped"]) == 1
