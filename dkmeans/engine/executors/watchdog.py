"""Say why a cluster makes no progress, where Dask would wait in silence."""

from __future__ import annotations

import logging
import math
import threading
import time
from contextlib import suppress
from typing import Self

import dask.config
from dask.utils import format_bytes, parse_timedelta
from distributed import Client

#: Seconds between looks at the workers, and between reminders that there are none.
_INTERVAL, _REMINDER = 2.0, 60.0
#: Seconds for which a worker may be paused while no task runs anywhere. By then it has dropped its cache.
MOST_PAUSED = 20.0

logger = logging.getLogger("dkmeans")


class Watchdog:
    """A thread that watches the workers, inside a `with` block."""

    def __init__(self, client: Client) -> None:
        self._client, self._stop = client, threading.Event()
        self._address = getattr(client.scheduler, "address", "its address")
        self._failure: Exception | None = None
        self._warned = -math.inf
        #: Of each worker, at the last look.
        self.threads: dict[str, int] = {}

    def __enter__(self) -> Self:
        threading.Thread(target=self._watch, name="dkmeans-watchdog", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()

    def check(self) -> None:
        """Raise an error if waiting is of no use."""
        if self._client.status in ("closing", "closed"):
            raise self.lost_scheduler()
        if self._failure:
            raise self._failure

    def no_workers(self) -> None:
        if time.monotonic() - self._warned > _REMINDER:
            self._warned = time.monotonic()
            logger.warning("Waiting for a worker to join the cluster: it has no workers.")

    def has_lost_scheduler(self) -> bool:
        if self._client.status != "running":
            return True
        patience = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect"))
        try:
            self._client.nthreads(callback_timeout=patience)
        except Exception:
            return True
        return False

    def lost_scheduler(self) -> ConnectionError:
        return ConnectionError(
            f"Lost the scheduler at {self._address}: it has stopped, or its Client was closed. Start the "
            "cluster again and repeat the call. With a checkpoint, a fit resumes where it was."
        )

    def _watch(self) -> None:
        moving = time.monotonic()
        while not self._stop.wait(_INTERVAL):
            with suppress(Exception):  # The waiting thread finds out what became of the scheduler.
                workers = self._client.scheduler_info(n_workers=-1)["workers"]
                self.threads = {address: w["nthreads"] for address, w in workers.items()}
                if not workers and not self._stop.is_set():
                    self.no_workers()
                paused = {at: w for at, w in workers.items() if w["status"] == "paused"}
                busy = any(w["metrics"]["task_counts"].get("executing") for w in workers.values())
                if busy or not paused:
                    moving = time.monotonic()
                elif time.monotonic() - moving > MOST_PAUSED:
                    address, worker = paused.popitem()
                    self._failure = MemoryError(
                        f"The worker at {address} has stopped taking tasks: it uses "
                        f"{format_bytes(worker['metrics']['memory'])} of its "
                        f"{format_bytes(worker['memory_limit'])}, even without dkmeans' cache. "
                        "Give the workers more memory, or restart them."
                    )
