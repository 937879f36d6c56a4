import io
import sys
import threading

import dask.array as da
import naive
import numba
import pandas as pd
import pytest
from waiting import eventually

from dkmeans import KMeans, KMedoids, write_labels
from dkmeans.engine import progress

X = naive.blobs(300, 2)[0]


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(progress, "REDRAW_SECONDS", 0.01)
    monkeypatch.setattr(progress, "LOG_SECONDS", 0.05)


def wait_for(text, stream):
    eventually(lambda: text in stream.getvalue())


@pytest.mark.parametrize("kind", [io.StringIO, Terminal, Notebook])
def test_a_long_step_is_never_silent(monkeypatch, kind):
    monkeypatch.setattr(sys, "stderr", stream := kind())
    with progress.showing(), progress.phase("Searching"), progress.phase("Swapping", 4) as step:
        step.advance(inertia=12.5)
        wait_for("Searching > Swapping: 25%, ", stream)
        wait_for(" s left, inertia 12.5", stream)
    assert ("\r" in stream.getvalue()) == (kind is not io.StringIO)
    assert stream.getvalue().endswith("Done, inertia 12.5\n")
    assert "dkmeans-progress" not in [thread.name for thread in threading.enumerate()]


def test_nothing_is_drawn_after_the_last_line(monkeypatch):
    write, drawing = progress._Display.write, []

    def watched(display, text, stays=True):
        if text.startswith("Done"):
            drawing.append(not display.closed.is_set())
        write(display, text, stays)

    monkeypatch.setattr(progress._Display, "write", watched)
    with progress.showing():
        progress.report(inertia=1.0)
    assert drawing == [False]


def test_a_log_is_not_flooded_by_quick_phases(capsys, monkeypatch):
    monkeypatch.setattr(progress, "LOG_SECONDS", 3600)
    monkeypatch.setattr(progress, "_LONGEST_LOG_SECONDS", 3600)
    with progress.showing():
        for number in range(1, 1000):
            with progress.phase("Refining", 2, number):
                pass
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("] Pass 1: Refining: 100%")


def test_compiling_is_announced_once(capsys):
    with progress.showing():
        kernel = numba.njit(lambda x: x)
        kernel(1), kernel(1.5)
    assert capsys.readouterr().err.count("Compiling kernels") == 1


@pytest.mark.parametrize(("estimator", "search"), [(KMeans, "Refining"), (KMedoids, "Swapping")])
def test_a_fit_names_its_phases_and_its_inertia(capsys, tmp_path, estimator, search):
    pd.DataFrame(X, columns=["a", "b"]).to_csv(path := tmp_path / "t.csv", index=False)
    options = {"init": "random"} if estimator is KMeans else {}
    estimator(3, **options).fit(path)
    assert capsys.readouterr().err == ""
    model = estimator(3, verbose=1, **options).fit(path)
    write_labels(model, path, tmp_path / "labels.csv", verbose=True)
    shown = capsys.readouterr().err
    for text in "Parsing: 100%", search, f"inertia {model.inertia_:.6g}", "Labelling", "Writing":
        assert text in shown


def test_an_error_closes_the_display(capsys):
    with pytest.raises(ValueError, match="NaN"):
        KMeans(2, verbose=1).fit([[1.0], [float("nan")], [2.0]])
    assert not progress.is_shown()
    assert "Done" not in capsys.readouterr().err


@pytest.mark.parametrize("method", ["fit_predict", "fit_transform"])
def test_parsing_is_shown_by_every_way_to_fit(method, tmp_path, capsys):
    pd.DataFrame(X, columns=["a", "b"]).to_csv(tmp_path / "x.csv", index=False)
    getattr(KMeans(3, init=X[:3], verbose=1), method)(tmp_path / "x.csv")
    assert "Parsing" in capsys.readouterr().err


def test_counting_rows_to_pair_their_weights_is_shown(capsys):
    rows = da.from_array(X, (100, 2))
    KMeans(3, init=X[:3], tol=0, verbose=1).fit(rows[rows[:, 0] < 1e9], sample_weight=[1] * 300)
    assert "Counting" in capsys.readouterr().err
