"""What k-medoids and k-modes share: samples without repeats, and the order of clusters."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import numpy as np

from dkmeans.kernels.steps import renumber

Option = TypeVar("Option")


def distinct(rows: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first of each set of equal rows, and the set's weight.

    Their order depends only on their values, so a weight and a repeated row give the same fit.
    """
    rows = np.ascontiguousarray(rows + 0)  # Adding zero turns -0.0 into 0.0.
    keys = rows.view(np.dtype((np.void, rows.shape[1] * rows.itemsize))).ravel()
    order = keys.argsort(kind="stable")
    rows = rows.take(order, axis=0)
    starts = np.flatnonzero(np.append(True, (rows[1:] != rows[:-1]).any(axis=1)))
    return order[starts], np.add.reduceat(weights[order], starts)


def cheapest(options: Iterable[Option], cost: Callable[[Option], float]) -> Option:
    """The first option of least cost. Rounding, which depends on chunking, never decides."""
    rest = iter(options)
    least = cost(best := next(rest))
    for option in rest:
        if (found := cost(option)) < least * (1 - 1e-9):
            best, least = option, found
    return best


def check_cost(cost: float) -> None:
    if not np.isfinite(cost):
        raise ValueError("The distances overflow float64. Scale the data or the weights down.")


def by_size(weights: np.ndarray, ties: int, labels: np.ndarray | None) -> tuple[np.ndarray, bool]:
    """The order that puts the largest cluster first, and whether the last pass holds under it.

    A row equally near to two centres joins the lower number, so after `ties` a new order can move
    rows, and must be measured again. They only move to larger clusters, so the repeats end.
    Renumbers `labels`.
    """
    order = np.argsort(-weights, kind="stable")
    if (np.diff(weights) <= 0).all():
        return order, True
    if labels is not None:
        renumber(labels, np.argsort(order))
    return order, not ties
