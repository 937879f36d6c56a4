"""Run by test_checkpoint.py: kill -9 one fit at each of its reads and file operations in turn."""

import itertools
import os
import signal
import sys
from pathlib import Path

import dask
import dask.array as da
import naive

from dkmeans import KMeans


def fit(folder, seed, on_read=lambda: None):
    def read(block):
        on_read()
        return block

    X = naive.blobs(k=8, spread=3)[0]
    lazy = da.from_array(X, chunks=(300, -1)).map_blocks(read, meta=X[:0])
    with dask.config.set({"dkmeans.cache": 0, "num_workers": 1}):
        return KMeans(
            4, init="random", max_iter=2, tol=0, checkpoint=folder, random_state=seed
        ).fit(lazy)


def fit_until_killed(folder, moment):
    moments = itertools.count()

    def count():
        if next(moments) == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def on_event(_, arguments):
        if any(isinstance(a, str | Path) and str(folder) in str(a) for a in arguments):
            count()

    sys.addaudithook(on_event)
    fit(folder, 0, count)


if __name__ == "__main__":
    root = Path(sys.argv[1])
    fit(root / "warm-up", 0)
    for moment in itertools.count():
        if not os.fork():
            fit_until_killed(root / str(moment), moment)
            os._exit(0)
        if (code := os.waitstatus_to_exitcode(os.wait()[1])) != -signal.SIGKILL:
            print(moment)
            sys.exit(code)
