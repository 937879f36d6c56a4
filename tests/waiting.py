"""Wait for what must happen, on a machine that may be very busy."""

import time

#: Seconds after which a step counts as hung. One may compile kernels on a fraction of a core.
PATIENCE = 600


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
