import pytest

from tests.support.in_process_worker import list_photo_paths


@pytest.fixture
def photo_paths(photos):
    """The six photos of one identity."""
    return list_photo_paths(photos, 1)
