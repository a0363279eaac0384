"""The choice among layouts when several match a collection, or one matches by coincidence."""

import pytest
from PIL import Image
from typer.testing import CliRunner

from agespan import InputError
from agespan.cli import app
from tests.support.photo_tables import count_photos_by_name, create_empty_files, read_photos


@pytest.fixture(scope="module")
def conflicting_root(tmp_path_factory):
    """A collection with two identities by its directory names, and three by its FG-NET file names."""
    paths = ["young/001A05.jpg", "young/002A07.jpg", "old/001A60.jpg", "old/003A61.jpg"]
    root = create_empty_files(tmp_path_factory.mktemp("conflicting"), paths)
    for index, path in enumerate(paths):
        Image.new("L", (16, 16), 20 * index).save(root / path)
    return root


def test_conflicting_layouts_require_the_layout_option(conflicting_root):
    result = CliRunner().invoke(app, ["inspect", str(conflicting_root)])
    assert result.exit_code == 2
    assert "--layout fgnet or --layout folders" in result.output


def test_layout_option_resolves_a_conflict(conflicting_root):
    result = CliRunner().invoke(app, ["inspect", str(conflicting_root), "--layout", "fg-net"])
    assert "3 identities and 4 photos, in the layout 'fgnet'" in result.stdout


def test_explicit_layout_that_matches_no_photo_is_rejected(conflicting_root):
    with pytest.raises(InputError, match="matches the layout 'morph'"):
        read_photos(conflicting_root, layout="morph")


def test_ages_are_merged_from_a_layout_that_agrees(tmp_path):
    collection = read_photos(
        create_empty_files(tmp_path, ["Ada/001A05.jpg", "Ada/001A60.jpg", "Ada/me.jpg", "Bo/002A07.jpg"])
    )
    ages_by_name = {
        name: [collection.ages_by_path.get(path) for path in paths] for name, paths in collection.paths_by_name.items()
    }
    assert ages_by_name == {"Ada": [5, 60, None], "Bo": [7]}


def test_layout_that_matches_a_minority_of_photos_is_ignored(tmp_path):
    create_empty_files(
        tmp_path, ["Ada/12_beach_0001.jpg", "Ada/IMG_0002.jpg", "Bo/IMG_0001.jpg", "Bo/Bo_0001.jpg", "Bo/2.jpg"]
    )
    collection = read_photos(tmp_path)
    assert count_photos_by_name(collection) == {"Ada": 2, "Bo": 3}
    assert collection.ages_by_path == {}


def test_camera_file_names_are_not_identities(tmp_path):
    create_empty_files(tmp_path, ["Ada/IMG_0001.jpg", "Ada/DSC_0001.jpg", "Bo/IMG_0001.jpg", "Bo/DSC_0001.jpg"])
    collection = read_photos(tmp_path)
    assert collection.layout == "folders"
    assert count_photos_by_name(collection) == {"Ada": 2, "Bo": 2}


@pytest.mark.parametrize(
    ("paths", "message"),
    [
        (
            [f"{name}/{album}/{album}_0001.jpg" for name in ("Ada", "Bo") for album in ("young", "old")],
            "several directories",
        ),
        (["10_Ada_0001.jpg", "11_Bo_0001.jpg", "12_Cy_0001.jpg"], "count identities or files"),
        (["12_March_2019.jpg", "14_May_2019.jpg"], "No layout matches"),
    ],
    ids=["albums like LFW", "serial numbers like CACD", "dates like CACD"],
)
def test_names_that_resemble_a_published_layout_are_rejected(tmp_path, paths, message):
    with pytest.raises(InputError, match=message):
        read_photos(create_empty_files(tmp_path, paths))


@pytest.fixture
def root_with_unrelated_files(tmp_path):
    """Three photos among binary files whose suffixes are those of tables and of RecordIO."""
    create_empty_files(tmp_path, ["Ada/1.jpg", "Ada/2.jpg", "Bo/1.jpg"])
    for path in ("Ada/voice.rec", "notes.csv", "embeddings.parquet"):
        Image.new("RGB", (16, 16)).save(tmp_path / path, "JPEG")
    return tmp_path


def test_unrelated_tables_and_recordings_are_ignored(root_with_unrelated_files):
    collection = read_photos(root_with_unrelated_files)
    assert collection.layout == "folders"
    assert count_photos_by_name(collection) == {"Ada": 2, "Bo": 1}


def test_partial_table_conflicts_with_directory_names(root_with_unrelated_files):
    (root_with_unrelated_files / "labels.csv").write_text("path,identity\nBo/1.jpg,Bo\n")
    with pytest.raises(InputError, match="--layout table or --layout folders"):
        read_photos(root_with_unrelated_files)
