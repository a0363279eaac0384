"""The readers give the same results on S3 as on a local disk."""

import shutil
import unicodedata
import uuid

import pytest

import agespan
from agespan.common.storage.files import write_bytes
from agespan.common.storage.paths import Url
from agespan.manifests.age_groups import AgeTarget
from agespan.manifests.readers.age_sets import read_age_set
from agespan.manifests.readers.probes import read_probes
from tests.support.common import upload_directory

NFD_NAME = unicodedata.normalize("NFD", "Zoë")


@pytest.fixture(scope="module")
def photo_name(photos):
    """The file name of one photo in the directory 'J. Secret 1'."""
    return min(photos.glob("J. Secret 1/*")).name


@pytest.fixture(scope="module")
def local_root(photos, photo_name, tmp_path_factory):
    """A collection with an NFD name, unusable files, and a table that lists two valid and two unusable files."""
    root = shutil.copytree(photos, tmp_path_factory.mktemp("local") / "collection")
    content = (root / "J. Secret 1" / photo_name).read_bytes()
    write_bytes(root / NFD_NAME / "child/1.JPG", content)
    write_bytes(root / "J. Secret 2/.hidden.jpg", content)
    write_bytes(root / "J. Secret 2/empty.jpg", b"")
    write_bytes(root / "J. Secret 2/notes.pdf", b"")
    lines = [
        "Path;Identity;Age",
        f"J. Secret 1\\{photo_name};Ada;33,5",
        "./Zoë/child/1.JPG;Zoë;",
        "missing/1.jpg;Bo;1",
        "J. Secret 2/empty.jpg;Bo;",
    ]
    (root / "table.csv").write_text("\n".join(lines), "utf-8-sig")
    return root


@pytest.fixture(scope="module")
def remote_root(local_root, s3):
    """A copy of `local_root` on S3, under a prefix with glob and URL metacharacters."""
    root = upload_directory(local_root, Url(f"s3://datasets/{uuid.uuid4().hex} [é]::#1/collection"))
    with root.open_filesystem() as (file_system, path):
        bucket_name, _, prefix = path.partition("/")
        # Web consoles mark a directory with an empty object whose key ends in a slash.
        file_system.call_s3("put_object", Bucket=bucket_name, Key=f"{prefix}/J. Secret 3/", Body=b"")
    return root


def format_without_root(result, root):
    return repr(result).replace(str(root), "")


def test_remote_directory_gives_the_same_result_as_local(local_root, remote_root):
    overrides = {"photos.layout": "folders"}
    local_result = agespan.inspect(str(local_root), deep=True, overrides=overrides)
    remote_result = agespan.inspect(str(remote_root), deep=True, overrides=overrides)
    assert format_without_root(remote_result, remote_root) == format_without_root(local_result, local_root)


def test_remote_table_gives_the_same_result_as_local(local_root, remote_root):
    local_result = agespan.inspect(f"{local_root}/table.csv", deep=True)
    remote_result = agespan.inspect(f"{remote_root}/table.csv", deep=True)
    assert format_without_root(remote_result, remote_root) == format_without_root(local_result, local_root)
    assert remote_result["photos"] == 2
    assert len(remote_result["skipped"]) == 2


def test_local_table_may_list_remote_photos(remote_root, photo_name, tmp_path):
    table_path = tmp_path / "photos.csv"
    table_path.write_text(f"path,identity\n{remote_root}/J. Secret 1/{photo_name},Ada\n")
    assert agespan.inspect(table_path)["photos"] == 1


def test_remote_age_set_is_read(remote_root):
    [photo] = read_age_set(remote_root / NFD_NAME, ["child"], 0)["child"]
    assert photo.path == remote_root / NFD_NAME / "child/1.JPG"


def test_remote_probes_are_read(bucket):
    write_bytes(bucket / "probes/Ada/old/1.jpg", b"")
    [probe] = read_probes(bucket / "probes").items
    assert probe.identity_name == "Ada"
    assert probe.target == AgeTarget("old")
