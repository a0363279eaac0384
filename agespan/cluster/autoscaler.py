"""Read the state of Ray's autoscaler.

The autoscaler does not publish which nodes it may start. Only its response to a request shows whether it will.
"""

import json
import re
from enum import Enum, auto

from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
from ray.experimental.internal_kv import _internal_kv_get, internal_kv_get_gcs_client

_STATUS_TIMEOUT_SECONDS = 10
# An autoscaler without a configuration only lists the existing nodes, each with a node type named after its id.
_UNCONFIGURED_NODE_TYPE_PATTERN = re.compile("node_[0-9a-f]{56}")


class AutoscalerState(Enum):
    """Whether the cluster has an autoscaler, and whether that is adding nodes."""

    ABSENT = auto()
    UNKNOWN = auto()
    """The autoscaler has not yet published its first report, which takes a few seconds."""
    IDLE = auto()
    """No node is starting. Autoscaler v2 also reports this if it is not configured to start any."""
    LAUNCHING = auto()
    """A node is starting, or an attempt to start one has failed."""


def get_autoscaler_state() -> AutoscalerState:
    """Return the state of the connected cluster's autoscaler, of either version."""
    return _get_v2_state() if is_autoscaler_v2() else _get_v1_state()


def _get_v2_state() -> AutoscalerState:
    serialized_reply = internal_kv_get_gcs_client().get_cluster_status(_STATUS_TIMEOUT_SECONDS)
    status = GetClusterStatusReply.FromString(serialized_reply).autoscaling_state
    if status.pending_instance_requests or status.pending_instances or status.failed_instance_requests:
        return AutoscalerState.LAUNCHING
    return AutoscalerState.IDLE


def _get_v1_state() -> AutoscalerState:
    status = json.loads(_internal_kv_get(DEBUG_AUTOSCALING_STATUS) or "{}")
    report = status.get("autoscaler_report")
    if not report:
        return AutoscalerState.UNKNOWN
    if all(_UNCONFIGURED_NODE_TYPE_PATTERN.fullmatch(node_type) for node_type in report["active_nodes"]):
        return AutoscalerState.ABSENT
    launch_attempts = report["node_availability_summary"]["node_availabilities"].values()
    has_failed_launch = any(not attempt["is_available"] for attempt in launch_attempts)
    if report["pending_launches"] or report["pending_nodes"] or has_failed_launch:
        return AutoscalerState.LAUNCHING
    return AutoscalerState.IDLE
