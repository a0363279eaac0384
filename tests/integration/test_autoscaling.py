"""A build under Ray's autoscaler, whose nodes are local processes with logical GPUs."""

import subprocess

from tests.support import fake_worker, local_cluster
from tests.support.running_builds import wait_for_worker_count

NODE_TYPES = {"gpu": {"resources": {"CPU": 2, "GPU": 1, "object_store_memory": 10**8}, "max_workers": 2}}
GPU_SHARE = 0.5


def test_build_scales_a_cluster_from_no_gpu_to_its_maximum(tmp_path):
    photos = fake_worker.write_empty_photos(tmp_path / "photos", identity_count=1000, photos_per_identity=2)
    output_directory = tmp_path / "out"
    command = fake_worker.make_fake_build_command(0.5, tmp_path / "log", "build", photos, "--out", output_directory)
    command += fake_worker.to_override_flags({"device": "auto", "cluster.gpu_share": GPU_SHARE})
    with (
        local_cluster.LocalCluster({}, node_types=NODE_TYPES) as cluster,
        local_cluster.start_process(command, env=cluster.environment, stdout=subprocess.DEVNULL) as driver,
    ):
        local_cluster.wait_until(lambda: (output_directory / "private/status.json").exists() or driver.poll())
        status = wait_for_worker_count(output_directory, 4)
    assert status["gpu_hours"] > 0
    assert status["gpu_hours"] == status["worker_hours"] * GPU_SHARE
