"""What one block contributes to a Lloyd step, and what it keeps to make the next one cheaper."""

import numpy as np

from dkmeans.algorithms.assignment import Search
from dkmeans.engine.block import Block
from dkmeans.engine.cache import block_state
from dkmeans.engine.runner import Labelled
from dkmeans.kernels.nearest.centers import Centers, Totals
from dkmeans.kernels.nearest.grouping import may_group
from dkmeans.kernels.nearest.ledger import Ledger
from dkmeans.kernels.nearest.rounded import RoundedRows
from dkmeans.kernels.nearest.screens import ladder


def block_totals(centers: Search, label: bool, block: Block) -> Totals | Labelled[Totals]:
    """One block's totals, and its labels if asked."""
    if not label:
        return centers.totals(block.X, block.weights)
    labels = np.empty(block.n_rows, np.int32)
    return Labelled(centers.totals(block.X, block.weights, labels), labels)


def tracked_totals(
    centers: Search, label: bool, run: int, fresh: bool, group: bool, block: Block
) -> Totals | Labelled[Totals]:
    """`block_totals`, from only the rows that changed cluster where the last pass left a ledger.

    `fresh` starts a new ledger. With `group`, it keeps a sorted copy of the rows if there is room.
    """
    if not isinstance(centers, Centers):
        return block_totals(centers, label, block)
    state = None
    if isinstance(block.X, np.ndarray) and (block.n_rows > 2**10 or block.X.size > 2**14):
        state = block_state(block, (run, len(centers.values)), Ledger.size(block.n_rows, centers))
    if state is None:
        return block_totals(centers, label, block)
    try:
        ledger = state.pop()
    except IndexError:
        ledger = None
    if fresh or ledger is None:
        ledger = Ledger(centers, block.X, block.weights)
    else:
        if group and _room_to_group(block, len(centers.values)):
            ledger.group(block.X, block.weights)
        ledger.update(centers, block.X, block.weights, _rounded_rows(block, len(centers.values)))
    totals = Labelled(ledger.totals(), ledger.labels) if label else ledger.totals()
    state[:] = [ledger]
    return totals


def _room_to_group(block: Block, n_clusters: int) -> bool:
    size = block.X.nbytes + 20 * block.n_rows
    return may_group(block.X.shape, n_clusters) and block_state(block, "grouped", size) is not None


def _rounded_rows(block: Block, n_clusters: int) -> RoundedRows | None:
    """The block's rows in int8, if that is how they are screened and the cache has room."""
    n_rows, n_features = block.X.shape
    if n_features < 128 or ladder(n_clusters, n_features)[0][0] != 8:
        return None
    # Keeping them costs about a pass, so wait until the block has proved to be in demand.
    visits = block_state(block, "visits", 0)
    if visits is not None and len(visits) < 2:
        visits.append(None)
        return None
    state = block_state(block, "rounded", RoundedRows.size(n_rows, n_features))
    if state == []:
        state.append(RoundedRows())
    return state[0] if state else None
