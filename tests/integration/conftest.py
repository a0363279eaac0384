"""Ray clusters that several builds share, since starting one takes longer than a small build."""

from unittest.mock import patch

import pytest

from agespan.cluster import pool, session
from agespan.cluster.actor_manager import ActorManager


@pytest.fixture(scope="class")
def shared_cluster():
    """A cluster of two CPUs that every build in a test class connects to."""
    with session.start_embedded_cluster(cpu_count=2, gpu_count=0):
        yield


@pytest.fixture(scope="module")
def warm_cluster():
    """A cluster of two CPUs on which each build in a test module reuses one actor of the previous build.

    A build loads its models into that actor again, but does not wait for it to import torch.
    """
    cached_actors = []

    class ReusingActorManager(ActorManager):
        """Keeps one idle actor alive when it closes, for the next manager to use."""

        def _start_actor(self):
            if cached_actors:
                return cached_actors.pop()
            return super()._start_actor()

        def close(self):
            idle_states = [state for state in self.active_actors if not state.is_busy]
            if idle_states and not cached_actors:
                self._actor_states.remove(idle_states[0])
                cached_actors.append(idle_states[0].actor)
            super().close()

    with (
        session.start_embedded_cluster(cpu_count=2, gpu_count=0),
        patch.object(pool, "ActorManager", ReusingActorManager),
    ):
        yield
