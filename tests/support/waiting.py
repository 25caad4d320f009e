"""Waits for other threads and processes."""

import time

# The timeout of every wait in the tests. It only detects a hang, so it is far above any duration on a loaded machine.
TIMEOUT_SECONDS = 600


def wait_until(predicate):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not predicate():
        assert time.monotonic() < deadline, f"The predicate is still false after {TIMEOUT_SECONDS} seconds."
        time.sleep(0.005)
