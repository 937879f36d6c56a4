"""What the summaries of a fitted model's rows have in common."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dkmeans.engine.block import Block
from dkmeans.engine.blocks import Blocks
from dkmeans.estimators.base import Assign
from dkmeans.metrics.labelled import rows_where, weighty_rows


def assigned(assign: Assign, block: Block) -> Block:
    """The rows that have a cluster and a weight, with the extras "labels" and "distances"."""
    labels, distances = assign(block)
    block = block._replace(extras={**block.extras, "labels": labels, "distances": distances})
    return weighty_rows(rows_where(block, labels >= 0))


def column_names(blocks: Blocks, taken: Sequence[str] = ()) -> list[Any]:
    """The input's names, or x0, x1, ... One that is `taken` gets underscores after it."""
    if blocks.names is None:
        return [f"x{number}" for number in range(blocks.n_features)]
    names, used = list(blocks.names), {*taken, *blocks.names}
    for place in np.flatnonzero([name in taken for name in names]):
        while names[place] in used:
            names[place] += "_"
        used.add(names[place])
    return names


def some(summary: Any) -> Any:
    """`summary`, unless it is the None of an input without assigned rows."""
    if summary is None:
        raise ValueError(
            "The model skips every row of X. Look for a column that is always missing."
        )
    return summary
