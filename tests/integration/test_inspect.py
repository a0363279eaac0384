"""`agespan inspect` on a collection with invalid files."""

import json
import shutil

import pytest

import agespan
from agespan.manifests.readers import inspection
from tests.support.common import run_cli


@pytest.fixture(scope="module")
def damaged_photos(photos, tmp_path_factory):
    """The 48 valid photos, an empty file, and a truncated photo whose header is intact."""
    directory = shutil.copytree(photos, tmp_path_factory.mktemp("inspect") / "photos")
    valid_content = min(photos.glob("*/*")).read_bytes()
    (directory / "J. Secret 1/cut.jpg").write_bytes(valid_content[:-500])
    (directory / "J. Secret 1/empty.jpg").touch()
    return directory


@pytest.fixture(scope="module")
def deep_result(damaged_photos):
    return json.loads(run_cli("inspect", damaged_photos, "--json", "--deep").stdout)


def test_default_inspection_reads_only_headers(damaged_photos):
    result = json.loads(run_cli("inspect", damaged_photos, "--json").stdout)
    assert result["identities"] == 8
    assert result["photos"] == 49


def test_deep_inspection_skips_every_invalid_file(deep_result):
    assert deep_result["photos"] == 48
    reasons = [skipped["reason"].partition(":")[0] for skipped in deep_result["skipped"]]
    assert reasons == ["unreadable", "not an image"]


def test_each_photo_is_listed_with_its_identity_and_age(deep_result, damaged_photos):
    first_path = min(damaged_photos.glob("*/*"))
    assert deep_result["items"][0] == {"path": str(first_path), "identity": "<b>Secret é", "age": None}


def test_several_processes_return_the_result_of_one(damaged_photos, monkeypatch):
    expected = agespan.inspect(damaged_photos)
    assert len(expected["skipped"]) == 1
    monkeypatch.setattr(inspection, "_HEADER_CHUNK_SIZE", 5)
    assert agespan.inspect(damaged_photos) == expected
