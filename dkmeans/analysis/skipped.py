"""Why a model gives some rows no cluster."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from dkmeans.analysis.assigned import column_names
from dkmeans.engine.block import Block, checked_weights
from dkmeans.engine.rows import bad_cells, is_sparse
from dkmeans.engine.runner import Runner
from dkmeans.estimators.pipelines import assigner, steps_of
from dkmeans.formatting import in_prose

_MOST_COLUMNS = 5


def why_skipped(model: Any, X: Any, n_skipped: int) -> list[tuple[int, str]]:
    """Each reason, with its number of rows. `n_skipped` is what `evaluate` found. One read."""
    blocks = assigner(model, X)[0].without_ids()
    count = partial(_count, blocks.skips_missing)
    with Runner(blocks.skipping(False).checking(checked_weights), keep=False) as runner:
        gaps, n_incomplete, n_weightless = runner.reduce(count, "Counting skipped rows")
    n_empty, names = sum(runner.lengths or ()) - runner.n_rows, column_names(blocks)
    worst = np.argsort(-gaps, kind="stable")[: np.count_nonzero(gaps)]
    columns = [f"{names[place]} ({gaps[place]:,})" for place in worst[:_MOST_COLUMNS]]
    columns += [f"{len(worst) - _MOST_COLUMNS:,} more columns"] * (len(worst) > _MOST_COLUMNS)
    by_angle = getattr(steps_of(model)[-1], "metric", None) == "cosine"
    reasons = {
        f"a missing value, in {in_prose(columns)}": n_incomplete,
        "a weight of zero": n_weightless,
        "no values at all": n_empty,
    }
    rest = "only zeros, and so no direction" if by_angle else "a missing value after the transforms"
    reasons[rest] = n_skipped - sum(reasons.values())
    return [(int(n_rows), reason) for reason, n_rows in reasons.items() if n_rows > 0]


def _count(gaps_matter: bool, block: Block) -> tuple[np.ndarray, int, int]:
    """Each column's gaps, the rows that have any, and the other rows that have no weight."""
    rows = columns = np.empty(0, np.int64)
    if gaps_matter and is_sparse(block.X):
        rows, columns = bad_cells(block.X) or (rows, columns)
    elif gaps_matter:
        rows, columns = np.nonzero(np.asarray(pd.isna(block.X)))
    complete = np.bincount(rows, minlength=block.n_rows) == 0
    weightless = 0 if block.weights is None else int((complete & (block.weights == 0)).sum())
    return np.bincount(columns, minlength=block.X.shape[1]), int((~complete).sum()), weightless
