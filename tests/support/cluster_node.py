"""Add a node to a Ray cluster on loopback, which `ray start --address` cannot join. Print its id when it is ready.

python -m tests.support.cluster_node ADDRESS CPU_COUNT GPU_COUNT
"""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams


def main(address: str, cpu_count: str, gpu_count: str) -> None:
    # Port 0 selects a free port, so that several nodes can share this machine.
    parameters = RayParams(
        gcs_address=address,
        include_log_monitor=False,
        num_cpus=int(cpu_count),
        num_gpus=int(gpu_count),
        object_store_memory=10**8,
        min_worker_port=0,
        max_worker_port=0,
        node_manager_port=0,
        dashboard_agent_listen_port=0,
    )
    node = Node(parameters, spawn_reaper=False)
    print(node.node_id, flush=True)
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
