"""Test that a new backend needs only a spec, a `Backend`, an `IdentityGenerator` and a registry entry."""

from collections import Counter
from dataclasses import dataclass

import pytest

from agespan.biometrics.framing import FRAMINGS
from agespan.manifests.build_state.store import BuildStateStore
from agespan.synth.backends.base import Backend, BackendContext, IdentityGenerator
from agespan.synth.backends.registry import BACKENDS
from agespan.synth.backends.spec import BackendSpec, CostEstimate
from agespan.synth.jobs import IdentityJob, Workload
from agespan.synth.worker import tasks
from agespan.torch_utils.conversion import to_frames
from tests.support.in_process_worker import build_identity, detect_faces, list_photo_paths, start_demo_worker


@dataclass
class CopyingGenerator(IdentityGenerator):
    """Returns the same frame for every request."""

    context: BackendContext
    frame: object

    def generate_images(self, requests):
        yield to_frames([self.frame] * len(requests), self.context.device)


class CopyingBackend(Backend):
    """Needs no training, prepares two identities at a time, and generates copies of their first photo."""

    framing = FRAMINGS["tight"]
    frame_size = 128

    def __init__(self, context):
        self._context = context
        self.batch_sizes = []

    def prepare_workload(self, workload):
        return 2

    def prepare_identities(self, identities):
        self.batch_sizes.append(len(identities))
        first_photos = [identity.wait_for_source_photos()[0] for identity in identities]
        return [CopyingGenerator(self._context, photo.face.image) for photo in first_photos]

    def get_execution_paths(self):
        return {"copying": "eager"}


class CopyingSpec(BackendSpec):
    model_roles = frozenset()
    gpu_cost_basis = "nothing"

    def load_backend(self, context):
        return CopyingBackend(context)

    def uses_loss_matcher(self, recipe):
        return False

    def fill_sample_row(self, recipe, job, row, target, sample_index):
        return row

    def estimate_gpu_cost(self, recipe):
        return CostEstimate(0, 0)

    def estimate_cpu_cost(self, recipe):
        return CostEstimate(0, 0)


@pytest.fixture(autouse=True)
def registry_entry(monkeypatch):
    """Replaces an existing entry, since the valid values of `engine` are fixed in `agespan.config`."""
    monkeypatch.setitem(BACKENDS, "dreambooth", CopyingSpec())


def test_worker_batches_identities_and_stores_their_quotas(tmp_path, photos):
    worker = start_demo_worker(tmp_path, {"gates": [], "sample.corrections": 2})
    jobs = []
    for identity in (1, 2, 3):
        detections = detect_faces(worker, list_photo_paths(photos, identity)[:1]).face_detections
        jobs.append(IdentityJob(identity, "train", detections, [], "build"))
    tasks.build_identities(worker, jobs, Workload(identity_count=3, jobs_per_call=3))
    assert worker.backend.batch_sizes == [2, 1]
    for job in jobs:
        rows = BuildStateStore(worker.config.dataset).read_job_record(job.identity).rows
        assert Counter(row.group for row in rows if row.portrait_sha256) == {"child": 2, "old": 2, "reconstruction": 2}


def test_gates_apply_to_new_backend(tmp_path, photos):
    rows = build_identity(start_demo_worker(tmp_path, {"gates": ["no_copy"]}), list_photo_paths(photos, 1), "test")
    assert [row.reason for row in rows] == ["copy of a photo"] * 6


def test_safety_check_applies_to_new_backend(tmp_path, photos):
    rows = build_identity(start_demo_worker(tmp_path, flags_all_as_unsafe=True), list_photo_paths(photos, 1), "test")
    assert [row.reason for row in rows] == ["unsafe"] * 6
