"""Check, before any work, that a cluster can run this dkmeans and see the input."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import dkmeans


def check_cluster(client: Any, probe: Callable[[], None] | None = None) -> None:
    """Raise an error that names the first process that could not take part."""

    def installed() -> str | None:  # Nested, so that it travels by value and needs no dkmeans.
        try:
            return str(__import__("dkmeans").__version__)
        except (ImportError, AttributeError):
            return None

    # A worker that dies meanwhile is no obstacle.
    for address, version in client.run(installed, on_error="ignore").items():
        check_version(f"The worker at {address}", version, dkmeans.__version__)
    scheduler = f"The scheduler at {client.scheduler.address}"
    check_version(scheduler, client.run_on_scheduler(installed), dkmeans.__version__)
    if probe is None:
        return
    for address, fault in client.run(_fault, probe, on_error="return").items():
        if isinstance(fault, str):
            raise FileNotFoundError(f"The worker at {address} cannot read the input: {fault}")
        if fault is not None and not isinstance(fault, OSError):
            raise RuntimeError(
                f"The worker at {address} cannot open the input ({fault!r}). "
                "Install the same packages on every machine."
            ) from fault


def check_version(where: str, found: str | None, wanted: str) -> None:
    if found != wanted:
        has = "cannot import dkmeans" if found is None else f"has dkmeans {found}"
        raise RuntimeError(
            f"{where} {has}, but this program uses dkmeans {wanted}. "
            "Install that version for the scheduler and every worker, and restart them."
        )


async def _fault(probe: Callable[[], None]) -> str | None:
    try:
        await asyncio.to_thread(probe)  # A slow store must not stall the worker's heartbeat.
    except Exception as error:
        return str(error) or repr(error)
    return None
