"""Interrupt a checkpointed fit, and compare what it resumes to."""

import numpy as np
import pytest
from sklearn.base import clone

from dkmeans.engine.checkpoint import Checkpoint


class Crash(Exception):
    pass


def crash(model, rows, after=2, **fit_options):
    """Fit until just after the checkpoint's `after`-th pass is saved."""
    save, saved = Checkpoint.save, []

    def save_and_crash(*arguments):
        saved.append(save(*arguments))
        if len(saved) == after:
            raise Crash

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Checkpoint, "save", save_and_crash)
        with pytest.raises(Crash):
            clone(model).fit(rows, **fit_options)


def assert_same_model(model, expected):
    fitted = [name for name in vars(expected) if name.endswith("_")]
    assert fitted
    for name in fitted:
        np.testing.assert_equal(*(computed(getattr(m, name)) for m in (model, expected)), name)


def computed(value):
    return np.asarray(value) if hasattr(value, "compute") else value
