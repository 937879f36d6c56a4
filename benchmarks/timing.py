"""The clock and the memory gauge that all benchmarks share. Memory is measured on Linux only."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple


class Timed(NamedTuple):
    seconds: float
    result: Any


def timed(function: Callable[..., Any], *arguments: Any, repeats: int = 1, **options: Any) -> Timed:
    """The least time of `repeats` calls, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function(*arguments, **options)
        times.append(time.perf_counter() - start)
    return Timed(min(times), result)


def let_blas_rest() -> None:
    """BLAS threads spin for a while after each call, which would slow whatever is timed next."""
    time.sleep(0.1)


def peak_bytes(pid: int | str = "self") -> int:
    """The most resident memory that a process has had, or 0 once it has ended."""
    _, _, rest = Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")
    return int(rest.split()[0]) * 1024 if rest else 0


def reset_peak(pid: int | str = "self") -> int:
    """Start `peak_bytes` again from the present resident memory, and return that."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return peak_bytes(pid)
