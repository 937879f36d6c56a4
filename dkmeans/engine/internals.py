"""Every use of another library's private parts, so that an upgrade has one place to look.

Each function imports the private parts itself, so only a call that needs them can break.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from dask.core import flatten
from dask.task_spec import GraphNode, Task
from dask.typing import Key
from dask.utils import key_split

_TASK_SHUFFLE = re.compile(r"group-(?:stage-\d+-)?((?:task|simple)shuffle-\w+)")


def as_nodes(graph: Mapping[Key, Any]) -> dict[Key, GraphNode]:
    """A graph whose tasks may be tuples, as one of task objects."""
    from dask._task_spec import convert_legacy_graph

    return dict(convert_legacy_graph(graph))


def reading_task(key: Key, *call: Any, reads: bool) -> Task:
    """Unless told that a task `reads` its own rows, a scheduler queues it where its inputs are."""
    return Task(key, *call, _data_producer=reads)


def has_p2p_shuffle(graph: Mapping[Key, Any]) -> bool:
    return any(type(node).__module__.startswith("distributed.shuffle") for node in graph.values())


def forget_dask_threads() -> None:
    """Make Dask start new pools of threads."""
    import threading

    from dask import threaded

    threaded.default_pool, threaded.pools_lock = None, threading.Lock()
    threaded.pools.clear()


def empty_like(collection: Any) -> Any:
    """A chunk or partition of a Dask collection, without rows."""
    return collection._meta


def joint_graph(frames: Sequence[Any]) -> tuple[dict[Key, Any], list[list[Key]]]:
    """One graph for some Dask frames and Series, and the keys of the partitions of each.

    Optimised apart, each would get a shuffle of its own columns, with its own order of rows.
    The graph is not fused, so that they share their reads too.
    """
    from dask._expr import _ExprSequence, optimize_until
    from dask.dataframe.dask_expr._shuffle import ShuffleBase

    def shuffles(expression: Any) -> frozenset[str]:
        nodes = expression.walk()
        kinds = ((node, type(node).__name__) for node in nodes)
        return frozenset(
            n._name for n, kind in kinds if isinstance(n, ShuffleBase) or "P2P" in kind
        )

    together = _ExprSequence(*(frame.expr for frame in frames))
    plan = optimize_until(together, "simplified-physical")
    if len(set(map(shuffles, plan.operands))) > 1:
        # The optimiser has moved something, such as a filter, below a shuffle for only one of them.
        plan = together.lower_completely()
    graph: dict[Key, Any] = {}
    for node in plan.walk():
        if node is not plan:
            graph |= node._layer()
    return in_fixed_order(graph), [each.__dask_keys__() for each in plan.operands]


def _is_store(key: Any) -> bool:
    """Whether this is the key of a disk shuffle's files."""
    return type(key) is tuple and len(key) == 1 and str(key[0]).startswith("zpartd-")


def has_disk_shuffle(graph: Mapping[Key, Any]) -> bool:
    return any(map(_is_store, graph))


def shuffle_widths(graph: Mapping[Key, Any]) -> dict[Key, int]:
    """For one key of each shuffle of a frame's rows, a number that grows with its partitions."""
    widths = _task_shuffle_widths(graph)
    if not (has_disk_shuffle(graph) or has_p2p_shuffle(graph)):
        return widths
    nodes = as_nodes(graph)
    barriers = {
        key
        for key, node in nodes.items()
        if key_split(key).endswith("barrier")
        and type(getattr(node, "spec", None)).__name__ != "ArrayRechunkSpec"
    }
    return widths | Counter(key for node in nodes.values() for key in barriers & node.dependencies)


def _task_shuffle_widths(graph: Mapping[Key, Any]) -> dict[Key, int]:
    """These have no barrier. A task groups each input partition, in each stage, unless it is padding."""
    groups: dict[str, dict[Key, int]] = {}
    for key in graph:
        if type(key) is tuple and (found := _TASK_SHUFFLE.fullmatch(str(key[0]))):
            groups.setdefault(found[1], {})[key] = -1 if key[-1] == "empty" else 1
    return {next(iter(keys)): sum(keys.values()) for keys in groups.values()}


def ends_in_strict_sort(graph: Mapping[Key, Any], frame: Any) -> bool:
    """Whether a shuffled frame's rows are sorted by keys that all differ. It may cost a read."""
    from dask.optimization import cull

    nodes = as_nodes(graph)
    sorts = [key for key in nodes if key_split(key) == "set_partitions_pre"]
    earlier, _ = cull(nodes, [used for key in sorts for used in nodes[key].dependencies])
    # Each of the last sorts has one shuffle of its own. Any more come after them, or beside them.
    last_sorts = {key[0] for key in sorts if key not in earlier}  # type: ignore[index]
    n_shuffles = len(shuffle_widths(graph).keys() - earlier.keys())
    return n_shuffles <= len(last_sorts) and not _sorts_equal_keys(frame)


def _sorts_equal_keys(frame: Any) -> bool:
    from dask.dataframe.dask_expr import new_collection
    from dask.dataframe.dask_expr._shuffle import SetIndex, SortValues

    for node in frame.expr.walk():
        if isinstance(node, SetIndex | SortValues):
            keys = new_collection(node.other if isinstance(node, SetIndex) else node.frame[node.by])
            return len(keys.drop_duplicates()) < len(keys)
    return False


def in_fixed_order(graph: Mapping[Key, Any]) -> dict[Key, Any]:
    """A graph whose disk shuffles keep the order of their inputs, as Dask's other shuffles do.

    By themselves they order rows by the timing of threads.
    """
    tasks = dict(graph)
    if has_disk_shuffle(tasks):
        for key, task in list(tasks.items()):
            if type(task) is tuple and any(map(_is_store, task)):
                tasks[key] = tuple((_Store, a, key[-1]) if _is_store(a) else a for a in task)  # type: ignore[index]
    return tasks


class _Store:
    """A disk shuffle's files, which note the partition that each row came from."""

    COLUMN = "__dkmeans_source__"

    def __init__(self, files: Any, number: int) -> None:
        self.files, self.number, self.drop = files, number, files.drop

    def append(self, groups: Mapping[int, Any], **options: Any) -> None:
        noted = {key: rows.assign(**{self.COLUMN: self.number}) for key, rows in groups.items()}
        self.files.append(noted, **options)

    def get(self, key: int) -> Any:
        rows = self.files.get(key)
        return rows.iloc[rows.pop(self.COLUMN).argsort(kind="stable")] if len(rows) else rows


def annotations_of(array: Any) -> dict[Key, dict[str, Any]]:
    """What `dask.annotate` said of each task of a Dask array."""
    return {
        key: {
            name: told(key) if callable(told) else told for name, told in layer.annotations.items()
        }
        for layer in array.__dask_graph__().layers.values()
        if layer.annotations and layer.annotations.keys() - {"span"}
        for key in layer
    }


def array_graph(array: Any) -> dict[Key, Any]:
    """The optimised graph of a Dask array, which may have come from a frame."""
    graph = array.__dask_graph__()
    if annotations_of(array):  # Fused tasks would lose their keys, and so their annotations.
        return in_fixed_order(graph.cull(set(flatten(array.__dask_keys__()))))
    # Graphs from frames are always materialised. Searching other layers would expand them.
    layers = graph.layers.values()
    if any(layer.is_materialized() and has_disk_shuffle(layer) for layer in layers):
        graph = in_fixed_order(graph)
    return dict(array.__dask_optimize__(graph, array.__dask_keys__()))


def wants_frames(transformer: Any) -> bool:
    """Whether `set_output` or scikit-learn's configuration asks a transformer for frames."""
    from sklearn.utils._set_output import _get_output_config

    return bool(_get_output_config("transform", transformer)["dense"] != "default")


def as_set_output(transformer: Any, rows: Any, like: Any) -> Any:
    """Rows in the kind of frame that `set_output` asks for, on the index of `like`."""
    from sklearn.utils._set_output import _wrap_data_with_container

    return _wrap_data_with_container("transform", rows, like, transformer)


def decode_with_zarrs(array: Any) -> None:
    """For one Zarr array. The public way is Zarr's config, which is the user's and has no threads."""
    from zarrs import ZarrsCodecPipeline

    pipeline = ZarrsCodecPipeline.from_array_metadata_and_store(array.metadata, array.store)
    object.__setattr__(array._async_array, "codec_pipeline", pipeline)


def is_unread(variable: Any) -> bool:
    """Whether an xarray variable is still in its file, and would be loaded whole if looked at."""
    return variable.chunks is None and not variable._in_memory


def mapped_files(data: Any) -> list[str]:
    """The Arrow files of a Hugging Face data set, if its rows are exactly theirs."""
    tables = [table for row in getattr(data.data, "blocks", [[data.data]]) for table in row]
    steps = {step[0] for table in tables for step in getattr(table, "replays", [["in memory"]])}
    is_plain = data._indices is None and steps <= {"replace_schema_metadata", "select", "drop"}
    return (
        [table.path for table in tables] if is_plain and sum(map(len, tables)) == len(data) else []
    )
