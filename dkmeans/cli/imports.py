"""Importing the libraries, which is most of a small command's time."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

import dkmeans


@contextmanager
def quick_imports() -> Iterator[None]:
    """Import what every command needs. The block may import more of scikit-learn."""
    with _put_off("scipy.stats"):  # It is half of scikit-learn's import, and no command uses it.
        if "sklearn" not in sys.modules:
            gc.disable()  # Imports make many objects and no garbage, so it need never see them.
            try:
                _ = dkmeans.read, dkmeans.KMeans
                gc.freeze()
            finally:
                gc.enable()
        yield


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
