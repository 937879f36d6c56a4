"""Run a function in a new Python process, since Numba compiles on one core in each."""

import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from dkmeans.engine import memory
from dkmeans.engine.executors.threads import thread_count

#: What a process takes for the libraries and the compiler.
_PROCESS_BYTES = 2**29
# Unlike multiprocessing, this does not run the user's main script again.
_PROGRAM = "import pickle, sys; pickle.loads(bytes.fromhex(sys.argv[1]))()"


def room_for_processes() -> int:
    """How many the cores allow, within half of the free memory."""
    # In a frozen or embedded Python, the executable is the application.
    program = os.path.basename(sys.executable or "").lower()
    if hasattr(sys, "frozen") or not program.startswith("python"):
        return 0
    return min(thread_count(), memory.free() // (2 * _PROCESS_BYTES))


@contextmanager
def in_new_process(job: Callable[[], object]) -> Iterator["subprocess.Popen[str]"]:
    """Start `job`, which ends with the block at the latest. It shows nothing, and has no cluster."""
    environment = {name: value for name, value in os.environ.items() if "DASK_" not in name}
    with subprocess.Popen(
        [sys.executable, "-P", "-c", _PROGRAM, pickle.dumps(job).hex()],
        env=environment | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()
