"""One block of rows, as an algorithm sees it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dkmeans.engine.rows import Rows, bad_cells, stack, take
from dkmeans.messages import Message, Option

#: Where lengths are unknown, piece i of the input starts at position (i + 1) * PIECE_SPAN.
PIECE_SPAN = 2**40
#: The extras that only outputs need. They stay in their own kind, such as Arrow's, and so exact.
CARRIED = ("id", "kept")


class Block(NamedTuple):
    """Rows in the input's own dtype, less any that were skipped. Never write to them."""

    X: Rows
    start: int
    extras: Mapping[str, Any]  # one value per row: "weights", "labels", ...
    offsets: np.ndarray | None = None  # each row's position less `start`, unless 0, 1, 2, ...

    @property
    def n_rows(self) -> int:
        return int(self.X.shape[0])

    @property
    def weights(self) -> np.ndarray | None:
        """float64, or None where every row counts once."""
        return self.extras.get("weights")

    @property
    def positions(self) -> np.ndarray:
        """A rising id for each row, the same in every pass. See `Runner.row_numbers`."""
        return self.start + (np.arange(self.n_rows) if self.offsets is None else self.offsets)

    @property
    def place(self) -> slice | np.ndarray:
        """`positions`, as the cheapest index into an array of all rows."""
        return (
            slice(self.start, self.start + self.n_rows) if self.offsets is None else self.positions
        )

    def take(self, rows: np.ndarray) -> Block:
        """The rows at some rising indices."""
        extras = {name: take(values, rows) for name, values in self.extras.items()}
        return Block(
            take(self.X, rows),
            self.start,
            extras,
            rows if self.offsets is None else self.offsets[rows],
        )

    def weigh(self, values: np.ndarray) -> np.ndarray:
        """One value per row, times the row's weight."""
        return values if self.weights is None else values * self.weights


def join(blocks: Sequence[Block]) -> Block:
    """Successive blocks as one."""
    first, last = blocks[0], blocks[-1]
    if len(blocks) == 1:
        return first
    X = stack([block.X for block in blocks])
    extras = {name: stack([block.extras[name] for block in blocks]) for name in first.extras}
    if (
        all(b.offsets is None for b in blocks)
        and last.start + last.n_rows - first.start == X.shape[0]
    ):
        return Block(X, first.start, extras)
    return Block(
        X, first.start, extras, np.concatenate([b.positions for b in blocks]) - first.start
    )


class RowError(ValueError):
    """A fault in one row. Its arguments are the row's position and the words that follow it."""

    def __str__(self) -> str:
        position, fault = self.args
        piece, row = divmod(position, PIECE_SPAN)
        return Message(f"Row {row} of block {piece - 1} " if piece else f"Row {row} ", fault)


def not_finite(position: int, column: Any, infinite: bool) -> RowError:
    """The refusal of a row that has NaN or infinity."""
    if infinite:
        remedy = "Replace it with a finite value, or with NaN and skip the row."
        return RowError(position, f"has infinity in column {column!r}. {remedy}")
    fault = (
        f"has NaN (a missing value) in column {column!r}. Fill it in, or leave such rows out with "
    )
    return RowError(position, Message(fault, Option("missing", "skip"), "."))


def checked(block: Block, names: Sequence[Any] | None, skip: bool) -> Block:
    """Refuse bad weights and infinities. Refuse rows with NaN too, or leave them out if `skip`."""
    if (cells := bad_cells(block.X)) is not None:
        rows, columns = cells
        values = np.asarray(block.X[rows, columns]).ravel()
        refused = np.flatnonzero(np.isinf(values)) if skip else [0]
        if len(refused):
            first = refused[0]
            column = int(columns[first]) if names is None else names[columns[first]]
            raise not_finite(int(block.positions[rows[first]]), column, np.isinf(values[first]))
        block = block.take(np.flatnonzero(np.bincount(rows, minlength=block.n_rows) == 0))
    return checked_weights(block)


def unchecked(block: Block, *_: Any) -> Block:
    return block


def checked_weights(block: Block, *_: Any) -> Block:
    """As `checked`, but leaves the values to whatever takes the block."""
    weights = block.weights
    if weights is not None and len(weights) and not 0 <= weights.min() <= weights.max() < np.inf:
        row = np.argmin(np.isfinite(weights) & (weights >= 0))
        raise RowError(
            int(block.positions[row]),
            f"has the weight {weights[row]}. Weights must be finite and not negative.",
        )
    return block
