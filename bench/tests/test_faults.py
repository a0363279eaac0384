import pytest

from bench import faults


@pytest.fixture(scope="module")
def fault_injector(s3):
    return faults.run_fault_injection(
        kill_count=3, real_model_kill_count=0, seed=0, identity_count=40, s3_environment=s3
    )


def test_every_kind_of_process_is_killed(fault_injector):
    assert {event.target for event in fault_injector.kill_events} == set(faults.KILL_TARGETS)


def test_only_running_jobs_are_repeated(fault_injector):
    running_job_count = sum(2 if event.target == "driver" else 1 for event in fault_injector.kill_events)
    assert fault_injector.repeated_job_count <= running_job_count


def test_kills_change_no_shard(fault_injector):
    assert fault_injector.mismatched_datasets == []
