"""Reading a build state whose files are missing or corrupt."""

import re

import pytest

from agespan import InputError
from agespan.manifests.build_state.face_index import write_packed_faces
from agespan.manifests.build_state.store import BuildStateStore, JobRecord
from agespan.manifests.dataset import Dataset
from agespan.manifests.splits import IdentityEntry


@pytest.fixture
def store(tmp_path):
    """The build state of a dataset with two identities."""
    store = BuildStateStore(Dataset(tmp_path))
    store.write_identities([IdentityEntry(0, "Ann", "train"), IdentityEntry(1, "Bo", "test")])
    store.write_photo_index([("Ann/1.jpg", "000000_real_000")], {}, set())
    store.write_extra_columns({"000000_real_000": {"camera": "A"}})
    write_packed_faces(store.dataset, {0: b"", 1: b""})
    return store


@pytest.mark.parametrize("file_name", ["identities.parquet", "photos.parquet", "faces.parquet", "columns.json"])
def test_truncated_file_raises_input_error_that_names_it(store, file_name):
    path = store.dataset.private_directory / file_name
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(InputError, match=re.escape(f"Cannot read {path}")):
        store.remove_identity(0)


def test_missing_files_read_as_empty(tmp_path):
    store = BuildStateStore(Dataset(tmp_path))
    assert store.read_identities() == []
    assert store.read_skip_reasons() == {}
    assert store.read_extra_columns() == {}


def test_truncated_job_record_raises_input_error_that_names_it(store):
    store.commit_job(JobRecord(0, "fingerprint", []), {})
    [path] = (store.dataset.private_directory / "people").iterdir()
    path.write_bytes(path.read_bytes()[:20])
    with pytest.raises(InputError, match=re.escape(f"Cannot read {path}")):
        store.read_job_record(0)
