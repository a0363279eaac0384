import pytest
from hypothesis import given
from hypothesis import strategies as st

from agespan import WorkError
from agespan.synth.driver.early_stopping import ConsecutiveFailureMonitor

# A failure reason for each job, or None for a success. "a" is frequent, so that long sequences of it occur.
JOB_OUTCOMES = st.lists(st.sampled_from([None, "a", "a", "a", "a", "b"]), max_size=30)


def stops_build(monitor, indexed_reasons):
    """Record each (job index, failure reason or None) in `monitor`, and return whether it raised WorkError."""
    try:
        for job_index, reason in indexed_reasons:
            if reason is None:
                monitor.record_success()
            else:
                monitor.record_failure(job_index, reason, "")
    except WorkError:
        return True
    return False


@given(JOB_OUTCOMES, st.randoms())
def test_failures_are_consecutive_in_submission_order_not_completion_order(reasons, random):
    # One more job stays pending, because a build whose last job has finished is never stopped.
    monitor = ConsecutiveFailureMonitor(len(reasons) + 1, first_attempt_count=len(reasons), any_success=True)
    completion_order = list(enumerate(reasons))
    random.shuffle(completion_order)
    submission_order = "".join(reason or " " for reason in reasons)
    has_ten_consecutive_failures = "a" * 10 in submission_order or "b" * 10 in submission_order
    assert stops_build(monitor, completion_order) == has_ten_consecutive_failures


def test_previously_failed_jobs_do_not_stop_a_build_that_has_a_success():
    monitor = ConsecutiveFailureMonitor(20, first_attempt_count=0, any_success=True)
    assert not stops_build(monitor, enumerate(["a"] * 20))


def test_three_previously_failed_jobs_stop_a_build_that_has_no_success():
    monitor = ConsecutiveFailureMonitor(20, first_attempt_count=0, any_success=False)
    monitor.record_failure(0, "a", "")
    monitor.record_failure(1, "a", "")
    with pytest.raises(WorkError, match="3 identities in a row"):
        monitor.record_failure(2, "a", "")
