"""A pass as a Dask graph: one task for each part, and a tree of merges."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dask.task_spec import DataNode, Task, TaskRef
from dask.typing import Key

from dkmeans.engine import cache
from dkmeans.engine.block import Block
from dkmeans.engine.plan import Part
from dkmeans.engine.task import Pass, merge, run_part

#: Summaries that one task of the merge tree combines.
FAN_IN = 8

#: Adds to the count of finished parts.
Tick = Callable[[int], Any]


class Stopped(Exception):
    """Ends a task whose result is no longer wanted."""


def unless_stopped(name: str, summarize: Callable[[Block], Any], block: Block) -> Any:
    """Dask cannot interrupt a running task, so a task looks up between blocks."""
    if cache.is_released(name):
        raise Stopped
    return summarize(block)


class PassGraph(NamedTuple):
    nodes: dict[Key, Any]
    leaves: list[Key]  # one for each part
    root: Key
    shared: Key  # of the `Pass`, if there are several parts


def run_leaf(job: Pass, number: int, part: Part, keys: Sequence[Key], *values: Any) -> Any:
    return run_part(job, number, part, dict(zip(keys, values, strict=True)))


def pass_graph(job: Pass, parts: Sequence[Part], leaf: Callable[..., Any] = run_leaf) -> PassGraph:
    """The graph of one pass, under fresh keys. The parts' inputs are not in it."""
    from dkmeans.engine.internals import reading_task

    token = uuid.uuid4().hex
    shared = f"dkmeans-pass-{token}"
    nodes: dict[Key, Any] = {shared: DataNode(shared, job)}
    # A lone task carries the pass itself, which spares a round trip to the scheduler.
    given = TaskRef(shared) if len(parts) > 1 else nodes.pop(shared)
    leaves: list[Key] = [(f"dkmeans-summarize-{token}", number) for number in range(len(parts))]
    inputs = [part.inputs for part in parts]
    common = set(inputs[0]).intersection(*inputs)
    for number, (key, part, keys) in enumerate(zip(leaves, parts, inputs, strict=True)):
        call = leaf, given, number, part, keys, *map(TaskRef, keys)
        nodes[key] = reading_task(key, *call, reads=len(keys) == len(common))
    level = leaves
    while len(level) > 1:
        groups = [level[i : i + FAN_IN] for i in range(0, len(level), FAN_IN)]
        level = [(f"dkmeans-merge-{token}", len(groups), i) for i in range(len(groups))]
        for key, group in zip(level, groups, strict=True):
            nodes[key] = Task(key, merge, *map(TaskRef, group))
    return PassGraph(nodes, leaves, level[0], shared)


def annotated(
    nodes: Mapping[Key, Any], annotations: Mapping[Key, Mapping[str, Any]], name: str
) -> Any:
    """A graph in which some tasks have annotations, such as `workers`. The rest are the layer `name`."""
    from dask.highlevelgraph import HighLevelGraph, MaterializedLayer

    groups: dict[str, tuple[dict[Key, Any], Any]] = {}
    for key, node in nodes.items():
        own = annotations.get(key)
        groups.setdefault(f"{name}-{own}" if own else name, ({}, own))[0][key] = node
    layers = {layer: MaterializedLayer(*group) for layer, group in groups.items()}
    return HighLevelGraph(
        layers, {layer: set(layers) - {name} if layer == name else set() for layer in layers}
    )
