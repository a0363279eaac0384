"""A run on one machine, for a user whose S3 settings are only in files and whose RAY_TMPDIR is long."""

import json
import os
import uuid
from pathlib import Path
from subprocess import CompletedProcess
from typing import NamedTuple

import pytest

from agespan.common.storage.paths import Url
from agespan.demo_data.faces import write_photos
from tests.support.common import MINIMAL_OVERRIDES, run_cli, upload_directory
from tests.support.fake_worker import to_override_flags

RAY_TMPDIR_LENGTH = 70  # Ray's socket paths below it would exceed the operating system's limit.


class UserRun(NamedTuple):
    """A finished `agespan run`, and the directories in its environment variables."""

    process: CompletedProcess
    home_directory: Path
    ray_tmpdir: Path


def write_s3_configuration(home_directory, s3_variables):
    """Write the settings of `s3_variables` to three files, each of which has a setting that the others lack."""
    contents_by_path = {
        ".aws/config": f"[profile faces]\nendpoint_url = {s3_variables['AWS_ENDPOINT_URL']}\n",
        ".aws/credentials": (
            f"[faces]\naws_access_key_id = {s3_variables['AWS_ACCESS_KEY_ID']}\n"
            f"aws_secret_access_key = {s3_variables['AWS_SECRET_ACCESS_KEY']}\n"
        ),
        ".config/fsspec/s3.json": json.dumps({"s3": {"profile": "faces"}}),
    }
    for relative_path, content in contents_by_path.items():
        path = home_directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)


@pytest.fixture(scope="module")
def user_run(s3, tmp_path_factory):
    directory = tmp_path_factory.mktemp("user")
    home_directory = directory / "home"
    write_s3_configuration(home_directory, s3)
    ray_tmpdir = Path(f"{directory}/ray-".ljust(RAY_TMPDIR_LENGTH, "x"))
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))}
    environment |= {"HOME": str(home_directory), "RAY_TMPDIR": str(ray_tmpdir), "AWS_EC2_METADATA_DISABLED": "true"}

    write_photos(directory / "photos", identity_count=4, photos_per_identity=6, seed=0)
    photos_url = upload_directory(directory / "photos", Url(f"s3://photos/{uuid.uuid4().hex}"))
    output_url = f"s3://datasets/{uuid.uuid4().hex}"
    flags = to_override_flags(MINIMAL_OVERRIDES | {"workers": 1, "sample.groups": ["old"], "personalize.steps": 0})
    process = run_cli("run", photos_url, "--out", output_url, "--recipe", "demo", *flags, "--json", env=environment)
    return UserRun(process, home_directory, ray_tmpdir)


def test_run_reads_s3_settings_from_the_configuration_files(user_run):
    assert user_run.process.returncode == 0, user_run.process.stderr
    assert json.loads(user_run.process.stdout)["audit"]["ok"]


def test_ray_writes_nothing_to_the_home_directory(user_run):
    assert {path.name for path in user_run.home_directory.iterdir()} - {".cache"} == {".aws", ".config"}


def test_long_ray_tmpdir_contains_the_session_files(user_run):
    assert list(user_run.ray_tmpdir.glob("ray/session_*/logs/raylet.out"))
