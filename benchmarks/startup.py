"""Seconds for `dkmeans --help`, the first fit ever, and later fits of a small CSV file."""

import os
import subprocess
import sys
import tempfile
import time

from sklearn.datasets import load_wine

FIT = ["fit", "wine.csv", "-k", "3", "--json"]
#: What to run, how often, and the most seconds that it should take.
CASES = {
    "--help": (["--help"], 5, 0.3),
    "first fit, with compilation": (FIT, 1, 20),
    "later fit": (FIT, 3, 3),
}

with tempfile.TemporaryDirectory() as folder:
    load_wine(as_frame=True).data.to_csv(f"{folder}/wine.csv", index=False)
    # Both caches start empty: Numba's kernels, and Python's bytecode.
    caches = {"NUMBA_CACHE_DIR": f"{folder}/kernels", "PYTHONPYCACHEPREFIX": f"{folder}/bytecode"}
    environment = os.environ | caches | {"PYTHONDONTWRITEBYTECODE": ""}
    for name, (arguments, repeats, target) in CASES.items():
        times = []
        for _ in range(repeats):
            command, start = [sys.executable, "-m", "dkmeans", *arguments], time.perf_counter()
            subprocess.run(command, cwd=folder, env=environment, capture_output=True, check=True)
            times.append(time.perf_counter() - start)
        print(f"{name:<28} {sorted(times)[repeats // 2]:6.2f} s (target {target} s)")
