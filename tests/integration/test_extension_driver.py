"""The driver's part of an extension, on fake workers: recipes, shard groups, faults and interruptions."""

import itertools
import shutil
from functools import partial

import pytest

import agespan
from agespan.manifests.build_state import sharding
from agespan.manifests.build_state.adapters import AdapterFile, list_adapter_files
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.synth.driver import generation
from tests.support.common import read_shard_bytes, upload_directory
from tests.support.crashes import interrupt_at_write
from tests.support.fake_worker import FAKE_BUILD_OVERRIDES, FakeTasks, write_empty_photos
from tests.support.faulty_worker import Fault, FaultyTasks
from tests.support.markers import find_markers

pytestmark = pytest.mark.usefixtures("warm_cluster", "small_shard_groups")

IDENTITY_COUNT = 6
BASE_OVERRIDES = FAKE_BUILD_OVERRIDES | {"workers": 1, "split.test": 0, "split.validation": 0, "cluster.attempts": 1}
HIGHER_QUOTA = {"sample.keep": 2}


@pytest.fixture(scope="module", autouse=True)
def s3_credentials(request):
    """The cluster's workers inherit the environment, so any S3 server must start first."""
    if shutil.which("weed"):
        request.getfixturevalue("s3")


@pytest.fixture(scope="module")
def small_shard_groups():
    """Shard groups of four identities, which `HIGHER_QUOTA` reduces to two."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharding, "SAMPLES_PER_SHARD", 8)
        patch.setattr(sharding, "IDENTITIES_PER_SHARD_BOUNDS", (1, 4))
        yield


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return write_empty_photos(tmp_path_factory.mktemp("photos"), IDENTITY_COUNT, photos_per_identity=2)


def run_build(photos, directory, changes=None, tasks=None, **options):
    with (tasks or FakeTasks()).patch_build_tasks():
        return agespan.build(photos, directory, recipe="demo", overrides=BASE_OVERRIDES | (changes or {}), **options)


@pytest.fixture(scope="module")
def templates(warm_cluster, small_shard_groups, photos, tmp_path_factory):
    """A directory with the datasets `initial` and, built with `HIGHER_QUOTA`, `fresh`."""
    directory = tmp_path_factory.mktemp("templates")
    run_build(photos, directory / "initial")
    run_build(photos, directory / "fresh", HIGHER_QUOTA)
    return directory


@pytest.fixture
def dataset(templates, tmp_path):
    return Dataset(shutil.copytree(templates / "initial", tmp_path / "dataset"))


def read_image_hashes(dataset):
    return {row.key: row.sha256 for row in dataset.read_rows()}


def test_identities_move_to_the_shard_groups_of_a_fresh_build(photos, templates, storage_directory, tmp_path):
    upload_directory(templates / "initial", storage_directory)
    log_path = tmp_path / "log"
    run_build(photos, storage_directory, HIGHER_QUOTA, FakeTasks(log_path=log_path))
    info = Dataset(storage_directory).read_info()
    assert info.shards == Dataset(templates / "fresh").read_info().shards
    assert len(log_path.read_text().splitlines()) == IDENTITY_COUNT  # No image was lost and built again.


def test_ages_are_added_to_the_groups(photos, dataset):
    run_build(photos, dataset.root, {"sample.ages": [30]})
    assert {row.target.name for row in dataset.read_rows() if row.target_age} == {"age030", "old"}
    assert run_build(photos, dataset.root, {"sample.ages": [30]})["built"] == 0


def test_new_identities_are_built_with_the_extension(photos, dataset, tmp_path):
    more_photos = shutil.copytree(photos, tmp_path / "photos")
    write_empty_photos(more_photos, 1, photos_per_identity=2, first_index=IDENTITY_COUNT)
    expected = read_image_hashes(dataset)
    assert run_build(more_photos, dataset.root, HIGHER_QUOTA)["images"]["kept"] == 4 * (IDENTITY_COUNT + 1)
    assert expected.items() < read_image_hashes(dataset).items()


@pytest.mark.parametrize("fault", [Fault.JOB_ERROR, Fault.UNREADABLE_PHOTOS])
def test_failed_identity_loses_nothing_and_is_extended_later(photos, dataset, templates, fault):
    expected = read_image_hashes(dataset)
    shutil.rmtree(dataset.private_directory / "surveys")  # Face detection runs again.
    name = BuildStateStore(dataset).read_identity_names()[IDENTITY_COUNT - 1]
    result = run_build(photos, dataset.root, HIGHER_QUOTA, FaultyTasks(fault=fault, affected_names=(name,)))
    assert [failure["name"] for failure in result["failed"]] == [name]
    assert expected.items() < read_image_hashes(dataset).items()
    assert run_build(photos, dataset.root, HIGHER_QUOTA)["built"] == 1
    assert read_shard_bytes(dataset.root) == read_shard_bytes(templates / "fresh")


def test_report_shows_the_new_target_that_a_failed_identity_lacks(photos, dataset):
    name = BuildStateStore(dataset).read_identity_names()[IDENTITY_COUNT - 1]
    run_build(photos, dataset.root, {"sample.ages": [30]}, FaultyTasks(fault=Fault.JOB_ERROR, affected_names=(name,)))
    assert (dataset.root / "report.html").read_text().count("not generated") == 1


def test_extension_is_finished_after_repeated_interruptions(photos, dataset, templates, monkeypatch):
    for write_index in itertools.count():
        if not interrupt_at_write(write_index, monkeypatch, partial(run_build, photos, dataset.root, HIGHER_QUOTA)):
            break
    assert write_index > 3
    assert read_shard_bytes(dataset.root) == read_shard_bytes(templates / "fresh")


def test_moved_images_survive_a_stop_between_shard_groups(photos, dataset, templates, monkeypatch):
    def write_first_two_groups(dataset, shard_group):
        """The second group replaces the earlier shards of the third group's identities."""
        if shard_group.index == 2:
            raise OSError("The storage is unreachable")
        return sharding.write_shard_group(dataset, shard_group)

    with monkeypatch.context() as patch:
        patch.setattr(generation, "write_shard_group", write_first_two_groups)
        with pytest.raises(agespan.WorkError, match="unreachable"):
            run_build(photos, dataset.root, HIGHER_QUOTA)
    assert run_build(photos, dataset.root, HIGHER_QUOTA)["built"] == 0
    assert read_shard_bytes(dataset.root) == read_shard_bytes(templates / "fresh")


def test_extension_repairs_a_lost_shard(photos, dataset, templates):
    (dataset.root / "shards/train-000001.tar").unlink()
    run_build(photos, dataset.root, HIGHER_QUOTA)
    assert read_shard_bytes(dataset.root) == read_shard_bytes(templates / "fresh")


def test_forget_erases_an_identity_from_its_earlier_shard_group(photos, dataset, monkeypatch):
    rows = [row for row in dataset.read_rows() if row.identity == IDENTITY_COUNT - 1]
    markers = [jpeg for _, jpeg in dataset.iter_images(rows)]
    with monkeypatch.context() as patch:
        patch.setattr(generation, "plan_shard_group_moves", None)  # It stops the build after the jobs.
        with pytest.raises(TypeError):
            run_build(photos, dataset.root, HIGHER_QUOTA)
    agespan.forget(dataset.root, BuildStateStore(dataset).read_identity_names()[IDENTITY_COUNT - 1])
    assert find_markers(dataset.root, markers) == []


def test_overwrite_with_exact_ages_replaces_the_groups_and_the_adapters(photos, dataset):
    AdapterFile(dataset, 0).write_content("fingerprint", b"weights")
    run_build(photos, dataset.root, {"sample.ages": [30]}, overwrite=True)
    assert {row.target.name for row in dataset.read_rows() if row.target_age} == {"age030"}
    assert dataset.read_info().earlier_recipes == []
    assert list_adapter_files(dataset) == []


def test_extension_with_another_setting_is_refused_for_that_setting(photos, dataset):
    with pytest.raises(agespan.InputError, match=r"another recipe \(seed was 0, not 1\)"):
        run_build(photos, dataset.root, HIGHER_QUOTA | {"seed": 1})
