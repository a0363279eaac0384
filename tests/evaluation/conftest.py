import tarfile

import pytest

from tests.support.common import REPOSITORY_ROOT


@pytest.fixture
def release_outputs(tmp_path):
    """A directory with outputs of agespan 0.1.0: the dataset `finished`, its run `tuned`, and its `evaluation`."""
    with tarfile.open(REPOSITORY_ROOT / "tests/release/0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path / "outputs")
    return tmp_path / "outputs"
