"""Run the jobs of a build on a real worker in the test's process, without a driver or Ray."""

import uuid

from agespan.config.recipe import load_recipe
from agespan.manifests.build_state.store import BuildStateStore
from agespan.manifests.dataset import Dataset
from agespan.synth.backends.registry import get_model_sources
from agespan.synth.jobs import DetectionJob, IdentityJob, WorkerConfig, Workload
from agespan.synth.worker import tasks
from tests.support.common import MINIMAL_OVERRIDES, save_safety_checker

IDENTITY = 7
"""The number of the identity that `build_identity` builds."""

# Without the prior loss, jobs can run before any regularization job.
_BASE_OVERRIDES = MINIMAL_OVERRIDES | {"personalize.losses.prior": 0, "sample.groups": ["child", "old"]}


def start_worker(directory, recipe, extra_model_paths=None):
    """Return a CPU worker for `recipe`, whose models must be local, with its dataset under `directory`."""
    model_paths = get_model_sources(recipe) | (extra_model_paths or {})
    config = WorkerConfig(recipe, Dataset(directory / "dataset"), model_paths, use_gpu=False, thread_count=1)
    return tasks.start_worker(config)


def start_demo_worker(directory, overrides=None, *, flags_all_as_unsafe=False):
    """Return a worker with the demo's models and few steps, for the age groups `child` and `old`."""
    extra_model_paths = {}
    if flags_all_as_unsafe:
        checker_directory = directory / "checker"
        save_safety_checker(checker_directory, checker_directory, threshold=-2)
        extra_model_paths["safety_checker"] = str(checker_directory)
    return start_worker(directory, load_recipe("demo", _BASE_OVERRIDES | (overrides or {})), extra_model_paths)


def list_photo_paths(photos, number):
    """Return the sorted paths of one identity in the fixture `photos`."""
    return sorted(str(path) for path in (photos / f"J. Secret {number}").iterdir())


def detect_faces(worker, paths, **options):
    return tasks.detect_identity_faces(worker, DetectionJob(0, paths, **options))


def run_job(worker, job):
    [result] = tasks.build_identities(worker, [job], Workload())
    return result


def build_identity(worker, paths, split="train", gallery_count=0):
    """Run a new job on `paths`, of which the first `gallery_count` are held out. Return its generated rows."""
    detections = detect_faces(worker, paths).face_detections
    job = IdentityJob(IDENTITY, split, detections[gallery_count:], detections[:gallery_count], uuid.uuid4().hex)
    assert run_job(worker, job).summary.failure is None
    record = BuildStateStore(worker.config.dataset).read_job_record(IDENTITY)
    return [row for row in record.rows if row.kind != "real"]


def list_staged_files(worker):
    """Return the names of the images that `build_identity` stored."""
    return list(BuildStateStore(worker.config.dataset).read_staged_images(IDENTITY))
