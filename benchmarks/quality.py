"""How often the default fit finds every true cluster, and its cost on Spambase.

    python benchmarks/quality.py DATA_FOLDER

The folder holds franti/NAME.data.gz and NAME.labels.gz (Fränti and Sieranoja's sets), and
uci/spambase.csv.gz.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.spatial.distance import cdist

from dkmeans import KMeans

#: Final costs in the k-means|| paper (Bahmani et al., 2012), by k.
PUBLISHED = {20: 234e5, 50: 66e5, 100: 24e5}


def centroid_index(found: np.ndarray, true: np.ndarray) -> int:
    """How many centres on either side are nearest to none on the other."""
    distances = cdist(found, true)
    return max(len(true) - len(set(distances.argmin(axis))) for axis in (0, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=100)
    options = parser.parse_args()
    for file in sorted(options.folder.glob("franti/*.data.gz")):
        X, labels = np.loadtxt(file), np.loadtxt(str(file).replace(".data.", ".labels."))
        true = pd.DataFrame(X).groupby(labels).mean().to_numpy()
        fits = (KMeans(len(true), random_state=seed).fit(X) for seed in range(options.seeds))
        hits = sum(centroid_index(fit.cluster_centers_, true) == 0 for fit in fits)
        print(f"{file.name.split('.')[0]:10} every cluster found in {hits} of {options.seeds} fits")
    X = pd.read_csv(options.folder / "uci/spambase.csv.gz").to_numpy()
    for k, published in PUBLISHED.items():
        for init in ("k-means||", "auto"):
            cost = np.median(
                [KMeans(k, init=init, random_state=s).fit(X).inertia_ for s in range(11)]
            )
            print(
                f"spambase   k={k:<4}{init:10} {cost:.4g}, {cost / published:.3f}x the published cost"
            )


if __name__ == "__main__":
    main()
