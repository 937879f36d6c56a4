"""Run a pass as a Dask graph: on a cluster, or wherever the input's pieces share work."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dask.config
from dask.task_spec import DataNode, List, Task, TaskRef
from dask.typing import Key

from dkmeans.engine.plan import Part
from dkmeans.engine.task import Pass, merge, run_part

#: Summaries that one task of the merge tree combines.
FAN_IN = 8


def configured_scheduler() -> Callable[..., Any] | None:
    """The `get` of the current Client, or of another scheduler that the user chose."""
    if dask.config.get("scheduler", None) in (None, "threads", "threading"):
        return None
    from dask.base import get_scheduler

    return get_scheduler()


def _run_part(job: Pass, number: int, part: Part, values: Sequence[Any]) -> Any:
    return run_part(job, number, part, dict(zip(part.inputs, values, strict=True)))


def pass_graph(job: Pass, parts: Sequence[Part]) -> tuple[dict[Key, Any], list[Key], Key]:
    """One task per part and a merge tree, under fresh keys. Returns (graph, leaves, root)."""
    token = uuid.uuid4().hex
    shared = f"dkmeans-pass-{token}"
    graph: dict[Key, Any] = {shared: DataNode(shared, job)}
    leaves: list[Key] = [(f"dkmeans-summarize-{token}", number) for number in range(len(parts))]
    for number, (key, part) in enumerate(zip(leaves, parts, strict=True)):
        graph[key] = Task(
            key, _run_part, TaskRef(shared), number, part, List(*map(TaskRef, part.inputs))
        )
    level = leaves
    while len(level) > 1:
        groups = [level[i : i + FAN_IN] for i in range(0, len(level), FAN_IN)]
        level = [(f"dkmeans-merge-{token}", len(groups), i) for i in range(len(groups))]
        for key, group in zip(level, groups, strict=True):
            graph[key] = Task(key, merge, *map(TaskRef, group))
    return graph, leaves, level[0]


def _nothing(_: Any) -> None:
    pass


def run_on_cluster(
    client: Any, graph: dict[Key, Any], leaves: Sequence[Key], root: Key, homes: Mapping[int, str],
    tick: Callable[[], Any] | None,
) -> Any:  # fmt: skip
    """Compute `root`, sending each leaf to the worker that has its part cached, if it is still there."""
    from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
    from distributed import as_completed

    marks: dict[Key, Any] = {}
    if tick:  # Waiting on the leaves themselves would keep all their summaries in memory.
        marks = {
            (name := (f"dkmeans-progress-{uuid.uuid4().hex}")): Task(name, _nothing, TaskRef(leaf))
            for leaf in leaves
        }
    by_home: dict[str, dict[Key, Any]] = {}
    for number, home in homes.items():
        by_home.setdefault(home, {})[leaves[number]] = graph.pop(leaves[number])
    layers = {"rest": MaterializedLayer(graph | marks)}
    for home, tasks in by_home.items():
        layers[home] = MaterializedLayer(
            tasks, annotations={"workers": [home], "allow_other_workers": True}
        )
    futures = client.get(
        HighLevelGraph(layers, {name: set() for name in layers}), [root, *marks], sync=False
    )
    try:
        for future in as_completed(futures[1:], loop=client.loop) if tick else ():
            if future.status != "finished":
                break
            tick()  # type: ignore[misc]
        return futures[0].result()
    finally:
        for future in futures:
            future.release()
