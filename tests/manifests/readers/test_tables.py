"""Text tables give the same rows for every delimiter and encoding, and malformed ones raise InputError."""

import csv
import io
import unicodedata
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from agespan import InputError
from tests.support.photo_tables import (
    EXAMPLE_CSV,
    EXAMPLE_HEADER,
    EXAMPLE_LABELS,
    EXAMPLE_PATHS,
    EXAMPLE_ROWS,
    PhotoLabels,
    list_photo_labels,
    read_text_table,
)

EQUIVALENT_TABLES = {
    "unchanged": EXAMPLE_CSV,
    "semicolons and decimal commas": EXAMPLE_CSV.replace(",", ";").replace("34.5", "34,5"),
    "quoted decimal comma": EXAMPLE_CSV.replace("34.5", '"34,50"'),
    "full-width digits": EXAMPLE_CSV.replace("34.5", "３４．５"),
    "tabs": EXAMPLE_CSV.replace(",", "\t"),
    "BOM and CRLF": "\ufeff" + EXAMPLE_CSV.replace("\n", "\r\n"),
    "CR": EXAMPLE_CSV.replace("\n", "\r"),
    "title": "sep=,\nPhotos; by path; 2024,,,\n\n" + EXAMPLE_CSV,
    "empty rows and columns": EXAMPLE_CSV.replace("\n", ",,\n,,,\n\n"),
    "header case and spaces": " Path ,IDENTITY, Age,Skin Tone\n" + "".join(EXAMPLE_ROWS),
    "backslashes": EXAMPLE_CSV.replace("a/", ".\\a\\"),
    "quotes": "\n".join('"' + line.replace(",", '", "') + '"' for line in EXAMPLE_CSV.splitlines()),
    "NFD": unicodedata.normalize("NFD", EXAMPLE_CSV),
    "short row": EXAMPLE_CSV.replace("0,\n", "0\n"),
    "missing age marker": EXAMPLE_CSV.replace("007,,", "007,N/A,"),
    "index column": "," + EXAMPLE_HEADER + "".join(f"{index},{row}" for index, row in enumerate(EXAMPLE_ROWS)),
    "reversed rows": EXAMPLE_HEADER + "".join(reversed(EXAMPLE_ROWS)),
    "concatenated with itself": EXAMPLE_CSV + EXAMPLE_CSV,
    "Windows-1252": EXAMPLE_CSV.encode("cp1252"),
    "UTF-16": EXAMPLE_CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": ("\ufeff" + EXAMPLE_CSV).encode("utf-16-be"),
}

RAW_CELLS = st.text("aë0 ,;\t|\"'\\", min_size=1, max_size=6)
CELLS = RAW_CELLS.map(lambda text: " ".join(text.split())).filter(bool)
IDENTITY_AGE_NOTE_ROWS = st.tuples(CELLS.map("a{}".format), st.floats(0, 120), CELLS)
ACCENTED_NAMES = st.text("aZéëÉÑñßøÅŠžœ’", min_size=1, max_size=6).filter(lambda name: name.strip("’"))


@pytest.mark.parametrize("variant", EQUIVALENT_TABLES)
def test_equivalent_tables_give_the_same_collection(example_directory, variant):
    collection = read_text_table(example_directory, EQUIVALENT_TABLES[variant])
    assert list_photo_labels(collection) == EXAMPLE_LABELS
    assert len(collection.ages_by_path) == 3
    assert collection.skipped_files == []
    assert collection.root == example_directory / "photos.csv"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("file;person\nn.jpg;Ada\n", "columns 'path' and 'identity', but it has 'file, person'"),
        ("path,identity,Age,age \n", "'age' twice"),
        (EXAMPLE_CSV.replace("34.5", "34,5"), "row 2: it has more cells"),
        (EXAMPLE_CSV.replace(",Zoë", ',"Zoë'), "row 4: .* Close each quote"),
        (EXAMPLE_CSV.encode("utf-16-le"), "null characters"),
    ],
)
def test_malformed_table_error_names_file_and_cause(example_directory, content, message):
    with pytest.raises(InputError, match=message) as raised:
        read_text_table(example_directory, content)
    assert str(example_directory / "photos.csv") in str(raised.value)


@pytest.mark.parametrize(
    ("file_name", "message"), [("t.doc", "Save a table as"), ("t.xlsx", "as a workbook"), ("t.parquet", "as Parquet")]
)
def test_csv_with_another_suffix_is_rejected(example_directory, file_name, message):
    with pytest.raises(InputError, match=message):
        read_text_table(example_directory, EXAMPLE_CSV, file_name)


@settings(max_examples=60)
@given(rows=st.lists(IDENTITY_AGE_NOTE_ROWS, min_size=4, max_size=4), delimiter=st.sampled_from(",;\t|"))
def test_csv_writer_output_round_trips(example_directory, rows, delimiter):
    buffer = io.StringIO()
    writer = csv.writer(buffer, delimiter=delimiter)
    writer.writerow(["identity", "path", "age", "note"])
    expected_labels = []
    for path, (identity, age, note) in zip(EXAMPLE_PATHS, rows, strict=True):
        writer.writerow([identity, path, age, note])
        expected_labels.append(PhotoLabels(identity, path, age, {"note": note}))

    collection = read_text_table(example_directory, buffer.getvalue())
    assert list_photo_labels(collection) == sorted(expected_labels)


@given(
    start=st.integers(0, len(EXAMPLE_CSV)),
    length=st.integers(0, 5),
    replacement=st.text('",;\n\r\0\\/.é1e-', max_size=5),
)
def test_corrupted_text_gives_valid_collection_or_input_error(example_directory, start, length, replacement):
    content = EXAMPLE_CSV[:start] + replacement + EXAMPLE_CSV[start + length :]
    with suppress(InputError):
        collection = read_text_table(example_directory, content)
        assert all(Path(path).is_file() for paths in collection.paths_by_name.values() for path in paths)
        assert all(0 <= age <= 120 for age in collection.ages_by_path.values())


@settings(max_examples=60)
@given(
    inserted_bytes=st.binary(max_size=20),
    encoding=st.sampled_from(["utf-8", "utf-16", "cp1252"]),
    offset=st.integers(0, 2 * len(EXAMPLE_CSV)),
)
def test_inserted_bytes_give_collection_or_input_error(example_directory, inserted_bytes, encoding, offset):
    original = EXAMPLE_CSV.encode(encoding)
    content = original[:offset] + inserted_bytes + original[offset:]
    with suppress(InputError):
        assert read_text_table(example_directory, content).paths_by_name


@given(name=ACCENTED_NAMES)
def test_short_windows_1252_table_keeps_accented_names(example_directory, name):
    content = f"path,identity\nn.jpg,{name}".encode("cp1252")
    assume("\ufffd" in content.decode(errors="replace"))  # A few such byte sequences, as in 'Éœ', are valid UTF-8.
    assert list(read_text_table(example_directory, content).paths_by_name) == [name]
