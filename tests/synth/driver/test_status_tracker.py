from types import SimpleNamespace

from agespan.manifests.dataset import Dataset
from agespan.synth.driver import status_tracker

OUTAGE_SECONDS = 300


def test_status_is_saved_again_ten_seconds_after_a_storage_outage(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0)
    save_times = []

    def save_during_outage():
        save_times.append(clock.now)
        clock.now += OUTAGE_SECONDS

    monkeypatch.setattr(status_tracker, "time", SimpleNamespace(monotonic=lambda: clock.now))
    lease = SimpleNamespace(check_ownership=lambda: None)
    tracker = status_tracker.StatusTracker(Dataset(tmp_path), lease, executor=None, identity_count=1)
    monkeypatch.setattr(tracker, "save_status", save_during_outage)
    for call_time in (0, OUTAGE_SECONDS + 5, OUTAGE_SECONDS + 11):
        clock.now = call_time
        tracker.save_status_if_due()
    assert save_times == [0, OUTAGE_SECONDS + 11]
