"""Checks on parameters, with errors that say what is allowed."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np

from dkmeans.engine.blocks import Blocks, find_columns


def _refuse(name: str, value: Any, allowed: str, auto: bool) -> ValueError:
    either = '"auto" or ' if auto else ""
    return ValueError(f"{name} must be {either}{allowed}, not {value!r}.")


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def check_integer(name: str, value: Any, least: int = 1, auto: bool = False) -> None:
    whole = isinstance(value, Integral) and not isinstance(value, bool)
    if not (auto and is_auto(value)) and not (whole and value >= least):
        raise _refuse(name, value, f"an integer of at least {least}", auto)


def check_number(
    name: str, value: Any, least: float = 0, most: float = math.inf, auto: bool = False
) -> None:
    if not (auto and is_auto(value)) and not (
        isinstance(value, Real) and least <= float(value) <= most
    ):
        limits = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
        raise _refuse(name, value, f"a number {limits}", auto)


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise _refuse(name, value, "True or False", auto=False)


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    if not (isinstance(value, str) and value in choices):
        raise _refuse(name, value, f"one of {list(choices)}", auto=False)


def checked_array(name: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """A float64 copy of some starting values."""
    array = np.array(value, np.float64, order="C")
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but the model and X call for {shape}.")
    if not np.isfinite(array).all():
        raise ValueError(f"{name} has NaN or infinity. Give finite values.")
    return array


def in_column_order(table: Any, blocks: Blocks, square: bool = False) -> Any:
    """A table's values with the columns of `blocks`, matched by name where both have names.

    The rows of a `square` table stand for columns too.
    """
    own = list(getattr(table, "column_names", getattr(table, "columns", ())))
    if not own:
        return table
    wanted = range(blocks.n_features) if blocks.names is None else blocks.names
    # A file's header gives the text "2020" where a frame has the number.
    own_text, wanted_text = [str(name) for name in own], [str(name) for name in wanted]
    unnamed = blocks.names is None or own == list(range(len(own)))
    if own == list(wanted) or (unnamed and not set(wanted_text) <= set(own_text)):
        return table
    order = find_columns(wanted_text, own_text)
    values = np.asarray(table)[:, order]
    return values[order] if square and len(values) == len(own) else values


def draw_seed(random_state: Any) -> int:
    """The one integer from which all of a fit's random numbers follow."""
    if isinstance(random_state, np.random.Generator):
        return int(random_state.integers(2**32))
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return int((random_state or np.random).randint(2**32, dtype=np.int64))
    if not isinstance(random_state, Integral) or int(random_state) < 0:
        raise _refuse(
            "random_state", random_state, "None, an integer from 0 up or a NumPy generator", False
        )
    return int(random_state)
