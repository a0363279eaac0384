"""The demo as a user gets it: installed outside the checkout, and offline."""

import ipaddress
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import agespan
from agespan.manifests.dataset import Dataset
from tests.support.common import REPOSITORY_ROOT

IDENTITY_COUNT = 6
MAX_MODEL_BYTES = 10_000_000
MIN_YEARS_BETWEEN_GROUPS = 10
DNS_PORT = "53"
STRACE_ENDPOINT_PATTERN = r'sin6?_port=htons\((\d+)\).*?(?:inet_addr\(|inet_pton\(AF_INET6, )"([^"]+)"'


class DemoRun(NamedTuple):
    directory: Path
    stdout: str


def install_package(requirement, target_directory):
    """Install `requirement` offline and without its dependencies, and return `target_directory`."""
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--target", target_directory]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, requirement], check=True)
    return target_directory


def list_data_files(site_directory):
    paths = (site_directory / "agespan").rglob("*.*")
    return {path.relative_to(site_directory) for path in paths if path.suffix not in (".py", ".pyc")}


def compute_mean_age(rows, identity, group):
    return np.mean([row.measured_age for row in rows if row.identity == identity and row.group == group])


@pytest.fixture(scope="module")
def site_directory(tmp_path_factory):
    """A directory in which a newly built wheel is installed."""
    directory = tmp_path_factory.mktemp("wheel")
    build_command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", directory, REPOSITORY_ROOT]
    subprocess.run(build_command, check=True)
    [wheel_path] = directory.glob("*.whl")
    return install_package(wheel_path, directory / "site")


@pytest.fixture(scope="module")
def demo_run(site_directory, tmp_path_factory):
    working_directory = tmp_path_factory.mktemp("demo")
    output_directory = working_directory / "out"
    arguments = ["demo", "--out", output_directory, "--set", f"photos.people={IDENTITY_COUNT}"]
    environment = {**os.environ, "PYTHONPATH": str(site_directory)}
    command = [site_directory / "bin/agespan", *arguments]
    stdout = subprocess.check_output(command, cwd=working_directory, env=environment, text=True)
    return DemoRun(output_directory, stdout)


@pytest.fixture(scope="module")
def kept_aged_rows(demo_run):
    return [row for row in Dataset(demo_run.directory / "dataset").read_rows() if row.target_age and not row.reason]


def test_bundled_models_are_small(site_directory):
    model_paths = (site_directory / "agespan/demo_data/models").rglob("*")
    assert sum(path.stat().st_size for path in model_paths) < MAX_MODEL_BYTES


def test_demo_prints_the_report_path_last(demo_run):
    assert demo_run.stdout.splitlines()[-1] == f"Report: {demo_run.directory}/finetune/report.html"


def test_demo_report_says_that_the_faces_are_not_real(demo_run):
    assert "These are not real faces" in (demo_run.directory / "finetune/report.html").read_text()


def test_demo_uses_the_installed_models(demo_run, site_directory):
    assert str(site_directory) in (demo_run.directory / "dataset/private/recipe.yaml").read_text()


def test_demo_dataset_passes_the_audit(demo_run):
    assert agespan.audit(demo_run.directory / "dataset")["ok"]


def test_demo_ages_every_identity(kept_aged_rows):
    for identity in range(IDENTITY_COUNT):
        child_age = compute_mean_age(kept_aged_rows, identity, "child")
        middle_age = compute_mean_age(kept_aged_rows, identity, "middleaged")
        old_age = compute_mean_age(kept_aged_rows, identity, "old")
        assert middle_age - child_age > MIN_YEARS_BETWEEN_GROUPS, identity
        assert old_age - middle_age > MIN_YEARS_BETWEEN_GROUPS, identity


def test_demo_preserves_identity(kept_aged_rows):
    assert np.mean([row.similarity for row in kept_aged_rows]) > 0.4


@pytest.mark.skipif(not (REPOSITORY_ROOT / ".git").exists(), reason="this is not a git checkout")
def test_install_from_git_has_the_data_files_of_the_wheel(site_directory, tmp_path):
    expected = list_data_files(site_directory)
    assert expected
    assert list_data_files(install_package(f"git+{REPOSITORY_ROOT.as_uri()}", tmp_path)) == expected


@pytest.mark.skipif(not shutil.which("strace"), reason="strace is not installed")
def test_run_with_local_models_uses_only_loopback_addresses(finished_run):
    """strace also records failed attempts, in every process and library, so this holds with or without a network."""
    run_directory, _ = finished_run
    matches = re.findall(STRACE_ENDPOINT_PATTERN, run_directory.with_name("trace").read_text())
    endpoints = {(address.removeprefix("::ffff:"), port) for port, address in matches}
    assert len(endpoints) > 3, "Ray's connections should be in the trace"
    assert {address for address, _ in endpoints if not ipaddress.ip_address(address).is_loopback} == set()
    assert DNS_PORT not in {port for _, port in endpoints}
