"""A table in a directory of photos is either read or reported, and is ignored only if it adds no labels."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from agespan import InputError
from agespan.manifests.readers.age_sets import read_age_set
from agespan.manifests.readers.probes import read_probes
from tests.support.photo_tables import create_empty_files, read_photos, write_workbook

HEADER = ["path", "identity", "age"]
ROWS = [
    ["2019/1.jpg", "Ada", "8"],
    ["2019/2.jpg", "Zoë", "9"],
    ["2020/1.jpg", "Ada", "70"],
    ["2020/2.jpg", "Zoë", "71"],
]
PATHS = [row[0] for row in ROWS]
UNUSABLE_TABLES = [
    pytest.param("labels.csv", [["File name", "Subject ID"], *(row[:2] for row in ROWS)], id="other column names"),
    pytest.param("labels.csv", [["path", "age"], *([path, age] for path, _, age in ROWS)], id="ages only"),
    pytest.param("labels.txt", ROWS, id="no header"),
    pytest.param("labels.parquet", [["image_path", "person", "years"], *ROWS], id="Parquet"),
    pytest.param("labels.jsonl", [HEADER, *ROWS], id="unsupported format"),
]


def write_table(path, rows, delimiter=",", encoding="utf-8"):
    """Write `rows` in the format that the suffix of `path` indicates."""
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".xlsx":
        write_workbook(path, {"Photos": rows})
    elif path.suffix == ".parquet":
        columns = {name: cells for name, *cells in zip(*rows, strict=True)}
        pq.write_table(pa.table(columns), path)
    elif path.suffix == ".jsonl":
        header, *data_rows = rows
        records = [dict(zip(header, row, strict=True)) for row in data_rows]
        path.write_text("\n".join(json.dumps(record) for record in records))
    else:
        path.write_text("\n".join(delimiter.join(row) for row in rows), encoding)


def read_ages_by_name(photo_root, **settings):
    collection = read_photos(photo_root, **settings)
    return {
        name: [collection.ages_by_path.get(path) for path in paths] for name, paths in collection.paths_by_name.items()
    }


@pytest.fixture
def photo_root(tmp_path):
    """Photos in one directory per year, so that the directory names are not the identities."""
    return create_empty_files(tmp_path, PATHS)


@pytest.mark.parametrize(
    ("file_name", "delimiter", "encoding"),
    [
        ("labels.txt", "\t", "utf-16"),
        ("labels.txt", " ", "utf-8"),
        ("labels.CSV", ";", "cp1252"),
        ("labels.xlsx", None, None),
        ("labels.parquet", None, None),
    ],
)
def test_complete_table_overrides_directory_names(photo_root, file_name, delimiter, encoding):
    write_table(photo_root / file_name, [HEADER, *ROWS], delimiter, encoding)
    assert read_ages_by_name(photo_root) == {"Ada": [8, 70], "Zoë": [9, 71]}


def test_table_in_a_subdirectory_is_read(photo_root):
    write_table(photo_root / "meta/labels.csv", [HEADER, *([f"../{path}", *cells] for path, *cells in ROWS)])
    assert read_ages_by_name(photo_root) == {"Ada": [8, 70], "Zoë": [9, 71]}


def test_copies_of_a_table_are_accepted(photo_root):
    write_table(photo_root / "a.csv", [HEADER, *ROWS])
    write_table(photo_root / "b.tsv", [HEADER, *ROWS[::-1]], "\t")
    assert list(read_ages_by_name(photo_root)) == ["Ada", "Zoë"]


def test_different_tables_are_rejected(photo_root):
    write_table(photo_root / "a.csv", [HEADER, *ROWS[:2]])
    write_table(photo_root / "b.csv", [HEADER, *ROWS[2:]])
    with pytest.raises(InputError, match=r"Both .*a\.csv and .*b\.csv"):
        read_ages_by_name(photo_root)


@pytest.mark.parametrize(("file_name", "rows"), UNUSABLE_TABLES)
def test_unusable_table_of_labels_is_rejected(photo_root, file_name, rows):
    write_table(photo_root / file_name, rows)
    with pytest.raises(InputError, match=f"{file_name} may label the photos.*--layout folders"):
        read_ages_by_name(photo_root)


@pytest.mark.parametrize(("file_name", "rows"), UNUSABLE_TABLES)
def test_explicit_layout_ignores_unusable_table(photo_root, file_name, rows):
    write_table(photo_root / file_name, rows)
    assert list(read_ages_by_name(photo_root, layout="folders")) == ["2019", "2020"]


def test_truncated_workbook_is_rejected(photo_root):
    path = photo_root / "labels.xlsx"
    write_table(path, [HEADER, *ROWS])
    path.write_bytes(path.read_bytes()[:1000])
    with pytest.raises(InputError, match=r"labels\.xlsx may label the photos"):
        read_ages_by_name(photo_root)


def test_files_that_add_no_labels_are_ignored(photo_root):
    create_empty_files(photo_root, ["empty.xlsx", "~$labels.xlsx"])
    (photo_root / "README.txt").write_text("Each path names an identity and a photo.\nSee the licence.\n")
    write_table(photo_root / "list.txt", [[path] for path in PATHS])
    write_table(
        photo_root / "classes.txt", zip(PATHS, ["9", "9", "0", "0"], strict=True), " "
    )  # Agrees with the years.
    write_table(photo_root / "pairs.txt", [[PATHS[0], path, "1"] for path in PATHS], " ")
    write_table(
        photo_root / "quality.csv", [["id", "path", "sex"], *([path.removesuffix(".jpg"), path, "f"] for path in PATHS)]
    )
    assert list(read_ages_by_name(photo_root)) == ["2019", "2020"]


def test_probe_directory_uses_its_table(photo_root):
    write_table(photo_root / "labels.txt", [HEADER, *ROWS], "\t")
    probes = read_probes(photo_root).items
    labels = [(probe.identity_name, probe.target.years) for probe in probes]
    assert labels == [("Ada", 8), ("Zoë", 9), ("Ada", 70), ("Zoë", 71)]


def test_probe_table_that_omits_an_image_is_rejected(photo_root):
    write_table(photo_root / "labels.csv", [HEADER, *ROWS[1:]])
    with pytest.raises(InputError, match=r"does not list .*2019/1\.jpg"):
        read_probes(photo_root)


def test_regularization_set_uses_a_txt_table(photo_root):
    write_table(photo_root / "labels.txt", [HEADER, *ROWS], "\t")
    assert {photo.age for photo in read_age_set(photo_root, ["old"], 0)["old"]} == {70, 71}
