import pytest

from agespan import InputError
from agespan.cluster import session


def test_unusable_ray_tmpdir_is_named_in_the_error(tmp_path, monkeypatch):
    regular_file = tmp_path / "file"
    regular_file.touch()
    monkeypatch.setenv("RAY_TMPDIR", str(regular_file))
    with (
        pytest.raises(InputError, match="Set RAY_TMPDIR to a writable directory"),
        session.start_embedded_cluster(cpu_count=1, gpu_count=0),
    ):
        pass
