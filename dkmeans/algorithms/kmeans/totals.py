"""What one block contributes to a Lloyd step, and what it keeps to make the next one cheaper."""

from typing import NamedTuple

import numpy as np

from dkmeans.algorithms.assignment import Search
from dkmeans.algorithms.sampling import row_uniforms
from dkmeans.engine.block import Block
from dkmeans.engine.cache import block_state
from dkmeans.engine.runner import Labelled
from dkmeans.kernels.nearest.centers import Centers, Totals
from dkmeans.kernels.nearest.grouping import may_group
from dkmeans.kernels.nearest.ledger import Ledger
from dkmeans.kernels.nearest.rounded import RoundedRows
from dkmeans.kernels.nearest.screens import ladder, most_axes


def block_totals(centers: Search, label: bool, block: Block) -> Totals | Labelled[Totals]:
    """One block's totals, and its labels if asked."""
    if not label:
        return centers.totals(block.X, block.weights)
    labels = np.empty(block.n_rows, np.int32)
    return Labelled(centers.totals(block.X, block.weights, labels), labels)


class Step(NamedTuple):
    """What a pass of Lloyd's algorithm asks of each block."""

    label: bool
    run: int  # the number of the run, among those that share their reads
    fresh: bool  # start a new ledger
    group: bool  # keep a sorted copy of the rows, if there is room
    final: bool  # the centres will not move, so the residuals may be left out
    audited: float  # the share of a shortlist's labels to compare with exact ones


def tracked_totals(centers: Search, step: Step, block: Block) -> Totals | Labelled[Totals]:
    """`block_totals`, from only the rows that changed cluster where the last pass left a ledger."""
    label, run, fresh, group = step[:4]
    if not isinstance(centers, Centers):
        return block_totals(centers, label, block)
    if not centers.is_exact or (
        centers.sums_sparsely
        and not may_group(block.X.shape, len(centers.values))
        and (centers.are_many or step.final or 8 * len(centers.values) > block.n_rows)
    ):
        return _many_totals(centers, step, block)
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


def _many_totals(centers: Centers, step: Step, block: Block) -> Totals | Labelled[Totals]:
    """The totals for so many centres that a ledger would be as large as the block."""
    labels = np.empty(block.n_rows, np.int32)
    totals = centers.totals(block.X, block.weights, labels, residuals=not step.final)
    if not centers.is_exact:
        some = np.flatnonzero(row_uniforms(block, 0) < step.audited)
        exact = centers.ranked(block.X[some], 1).labels[:, 0] if len(some) else some
        totals = totals._replace(checked=len(some), missed=int((exact != labels[some]).sum()))
    return Labelled(totals, labels) if step.label else totals


def _room_to_group(block: Block, n_clusters: int) -> bool:
    size = block.X.nbytes + 20 * block.n_rows
    return may_group(block.X.shape, n_clusters) and block_state(block, "grouped", size) is not None


def _rounded_rows(block: Block, n_clusters: int) -> RoundedRows | None:
    """The block's rows as their screen reads them, if that saves much and the cache has room."""
    n_rows, n_features = block.X.shape
    is_int8 = n_features >= 128 and ladder(n_clusters, n_features)[0][0] == 8
    if not (is_int8 or most_axes(n_clusters, n_features)):
        return None
    # Keeping them costs about a pass, so wait until the block has proved to be in demand.
    visits = block_state(block, "visits", 0)
    if visits is not None and len(visits) < 2:
        visits.append(None)
        return None
    state = block_state(block, "rounded", RoundedRows.size(n_rows, n_features, n_clusters))
    if state == []:
        state.append(RoundedRows())
    return state[0] if state else None
