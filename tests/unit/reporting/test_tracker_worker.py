import io
import os
import pickle
import threading

from clozekit.reporting.tracking import worker
from clozekit.reporting.tracking.messages import EntryMessage, StartMessage


class UnreliableTracker:
    """Fails to log until its third attempt."""

    def __init__(self):
        self.attempt_count, self.steps, self.statuses, self.has_recovered = 0, [], [], threading.Event()

    def start_run(self, message):
        return {}

    def log_points(self, run_id, points):
        self.attempt_count += 1
        if self.attempt_count < 3:
            raise ConnectionError("server\nunavailable")
        self.steps += [point.step for point in points]
        self.has_recovered.set()

    def finish_run(self, message):
        self.statuses.append(message.status)


def test_outage_loses_no_points_and_end_of_input_kills_the_run(monkeypatch):
    monkeypatch.setattr(worker, "_RETRY_INTERVAL_SECONDS", 0)
    tracker, errors, (read_descriptor, write_descriptor) = UnreliableTracker(), io.StringIO(), os.pipe()

    def write_messages():
        with os.fdopen(write_descriptor, "wb", buffering=0) as stream:
            pickle.dump(StartMessage("id", "name", {}, is_resumed=False, is_parent=False), stream)
            for step in range(1, 4):
                pickle.dump(EntryMessage("id", {"event": "dev", "step": step, "loss": 1.0}, {}, False, 0), stream)
            tracker.has_recovered.wait(60)

    threading.Thread(target=write_messages).start()
    with os.fdopen(read_descriptor, "rb") as stream:
        worker.TrackerWorker(lambda: tracker, 0, errors).process_messages(stream)
    assert (tracker.steps, tracker.statuses) == ([1, 2, 3], ["killed"])
    assert errors.getvalue() == "ConnectionError: server unavailable\n" * 2
