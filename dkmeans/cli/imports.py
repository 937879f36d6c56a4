"""Importing the libraries, which is most of a small command's time."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

import dkmeans


def import_libraries() -> None:
    if "sklearn" in sys.modules:
        return
    gc.disable()  # Imports make many objects and no garbage, so the collector need never see them.
    try:
        with _put_off(
            "scipy.stats"
        ):  # It is half of scikit-learn's import, and no command uses it.
            _ = dkmeans.read, dkmeans.KMeans
        gc.freeze()
    finally:
        gc.enable()


@contextmanager
def _put_off(name: str) -> Iterator[None]:
    """Within, `import name` gives a stand-in, which imports the module when it is first used."""

    def withdraw() -> None:
        if sys.modules.get(name) is stand_in:
            del sys.modules[name]

    def attribute(key: str) -> Any:
        withdraw()
        return getattr(import_module(name), key)

    stand_in = ModuleType(name)
    vars(stand_in)["__getattr__"] = attribute
    sys.modules.setdefault(name, stand_in)
    try:
        yield
    finally:
        withdraw()
