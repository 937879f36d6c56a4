"""Checks on parameters, with errors that say what is allowed."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np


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
