"""What a job is."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from suite.data import Data

US = "dkmeans"

#: Does what is not timed, such as fitting a model to apply, and returns the call that is.
Entry = Callable[[Data], Callable[[], Any]]


class Job(NamedTuple):
    name: str
    via: str
    entries: dict[str, Entry]  # by library: ours, then the peers, likely fastest first
    needs: tuple[str, ...] = ("patches",)  # the attributes of `Data` to load beforehand
    cost: Callable[[Data, Any], float] | None = None  # of a fit's result; lower is better
    most_rows: float = np.inf
    every_peer: bool = False  # at the largest size too
    streamed: bool = False  # its memory should not depend on the rows


def some_of(X: Any) -> Any:
    """The rows on which a cost is measured."""
    return X[:: 1 + X.shape[0] // 50_000]


def distance_cost(attribute: str, metric: str = "sqeuclidean") -> Callable[[Data, Any], float]:
    """The mean distance from rows to the nearest centre of a model."""

    def cost(data: Data, model: Any) -> float:
        rows = np.asarray(some_of(getattr(data, attribute)))
        return float(cdist(rows, np.asarray(model.cluster_centers_), metric).min(axis=1).mean())

    return cost
