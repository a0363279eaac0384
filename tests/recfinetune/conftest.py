import pytest

from agespan.manifests.dataset import Dataset
from agespan.manifests.face_set import FaceSet


@pytest.fixture(scope="session")
def faces(finished_run):
    """All splits of the finished run's dataset."""
    return FaceSet.from_dataset(Dataset(finished_run[0] / "dataset"))


@pytest.fixture(scope="session")
def training_rows(faces):
    """The rows of the training split that have a stored image."""
    return [row for row in faces.select_split("train").rows if row.shard]
