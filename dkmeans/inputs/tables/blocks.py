"""The parts of a table, in any format, as `Blocks`."""

import uuid
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from dask.task_spec import DataNode, Task

from dkmeans.engine.blocks import Blocks, Recipe
from dkmeans.inputs.columns import match
from dkmeans.inputs.files.paths import File, Probe
from dkmeans.inputs.options import Request
from dkmeans.inputs.sources import Source
from dkmeans.inputs.tables import decoding
from dkmeans.inputs.tables.decoding import Carried, Categories, Decoder, Matrix, Stream, Weights
from dkmeans.inputs.tables.numbers import float_for, is_vector
from dkmeans.inputs.tables.partitions import with_partition_columns
from dkmeans.inputs.tables.parts import Fragment, InMemory, Part
from dkmeans.inputs.tables.schemas import Columns, first_vector, settle, whole_vectors

#: Sparse vectors this long stay sparse. Shorter ones become dense, which every estimator takes.
SPARSE_WIDTH = 2**12


def open_table(parts: Sequence[Part], request: Request, in_memory: bool = False) -> Blocks:
    """Describe parts that have the same columns, in any order.

    With `in_memory`, there is one part, and results are NumPy arrays rather than lazy ones.
    """
    # Writers often give an empty part a schema of their own invention.
    parts = [part for part in parts if sum(part.group_rows)] or parts[:1]
    parts = with_partition_columns(parts, request)
    columns, first = settle(parts, request), parts[0]
    choice, features = columns.choice, features_of(parts, columns, request.numeric)
    decoders: dict[str, Decoder] = {"rows": features}
    if choice.weight is not None:
        decoders["weights"] = Weights([choice.weight])
    for role, carried in (("id", choice.id), ("kept", choice.kept)):
        if carried:
            exact = first.verbatim if role == "id" else {}
            kinds = [pa.string() if name in exact else columns.kinds[name] for name in carried]
            stored = [exact.get(name, name) for name in carried]
            decoders[role] = Carried(stored, pa.schema(zip(carried, kinds, strict=True)))

    most_rows = decoding.piece_rows(features)
    # Few enough rows for the CPU's cache, though each column of a batch has a fixed cost.
    batch_rows = min(max(most_rows // 8, 64 * len(features.columns)), most_rows)
    fragments = [
        fragment
        for part, spelling in zip(parts, columns.spellings, strict=True)
        for fragment in part.fragments(most_rows, spelling)
    ]
    held = all(isinstance(part.scan, InMemory) for part in parts)
    token = uuid.uuid4().hex
    keys = {
        role: [(f"dkmeans-read-{role}-{token}", i) for i in range(len(fragments))]
        for role in decoders
    }
    graph: dict[Any, Any] = {}
    for role, decoder in decoders.items():
        for key, fragment in zip(keys[role], fragments, strict=True):
            limit = 0 if in_memory else most_rows
            read = partial(_piece, fragment, decoder, limit, batch_rows)
            if role == "id":
                read = partial(_one_id, fragment, decoder)
            graph[key] = DataNode(key, read()) if held else Task(key, read)

    names = feature_names(features)
    files = [(p.where, sum(p.group_rows)) for p in parts if isinstance(p.where, File)]
    probe = parts[-1].probe or (Probe([files[0][0], files[-1][0]]) if files else None)
    source = Source(
        graph,
        keys.pop("rows"),
        [fragment.n_rows for fragment in fragments],
        len(names),
        getattr(features, "dtype", np.dtype(object)),
        Recipe(decoding.whole, names),
        in_memory=in_memory,
        sparse=getattr(features, "sparse", False),
        extras=keys,
        probe=None if held else probe,
        left_out=choice.left_out,
        id_names=choice.id,
        kept_names=choice.kept,
        file_rows=files,
    )
    wanted = request.columns
    if wanted is None or whole_vectors(wanted, first.schema.names) == list(wanted):
        return source
    # Elements of vectors were asked for by name, as a fitted model does.
    return source.select(match(wanted, names, first.where))


def features_of(parts: Sequence[Part], columns: Columns, numeric: bool) -> Matrix | Categories:
    names = columns.choice.features
    kinds = [columns.kinds[name] for name in names]
    if not numeric:
        return Categories(names, pa.schema(zip(names, kinds, strict=True)))
    nested = set(filter(is_vector, set(kinds)))
    firsts = {n: first_vector(parts, columns, n) for n in names if columns.kinds[n] in nested}
    width, sparse = firsts.get(names[0], (1, False))
    widths = {name: width for name, (width, _) in firsts.items()}
    stays_sparse = sparse and len(names) == 1 and width >= SPARSE_WIDTH
    return Matrix(names, widths, float_for(kinds), stays_sparse)


def feature_names(features: Matrix | Categories) -> list[str]:
    """A column of vectors `v` gives "v[0]", "v[1]", ..."""
    widths = getattr(features, "vectors", {})
    return [
        f"{name}[{place}]" if name in widths else name
        for name in features.columns
        for place in range(widths.get(name, 1))
    ]


def _one_id(fragment: Fragment, decoder: Decoder) -> Any:
    return decoding.decoded(fragment, decoder).column(0)


def _piece(fragment: Fragment, decoder: Decoder, most_rows: int, batch_rows: int) -> Any:
    # From a remote store, one large read is much cheaper than many small ones.
    is_remote = isinstance(fragment.where, File) and not fragment.where.is_local
    if fragment.n_rows > most_rows * (2 if is_remote else 1):
        return Stream(fragment, decoder, batch_rows)
    return decoding.decoded(fragment, decoder)
