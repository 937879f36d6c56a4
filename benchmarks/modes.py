"""KModes and KPrototypes beside the `kmodes` package, each with its defaults.

    python benchmarks/modes.py [FILE.csv] [-k 2 8] [--drop label] [--init Huang]
    python benchmarks/modes.py [FILE.csv] --mixed [--categorical Channel Region]
    python benchmarks/modes.py --rows 5_000_000 --alone

Without a file, the table is generated from the seed. With --mixed, the numeric columns are
standardised first. Both costs are recomputed from the returned centres, with one gamma.
"""

import argparse

import numpy as np
import pandas as pd
from timing import timed

from dkmeans import KModes, KPrototypes


def generated(n_rows: int, n_numeric: int, seed: int) -> pd.DataFrame:
    """Twelve groups. In each of 16 text columns, a row has its group's value or else a random one."""
    rng = np.random.default_rng(seed)
    groups, columns = rng.choice(12, n_rows, p=rng.dirichlet(np.full(12, 4.0))), {}
    for column in range(16):
        words = pd.Series([f"value {number}" for number in range(rng.integers(2, 20))]).array
        typical, noise = (rng.integers(len(words), size=size) for size in (12, n_rows))
        columns[f"c{column}"] = words.take(
            np.where(rng.random(n_rows) < 0.5, typical[groups], noise)
        )
    for column in range(n_numeric):
        columns[f"x{column}"] = rng.normal(size=12)[groups] + rng.normal(size=n_rows)
    return pd.DataFrame(columns)


def cost(table: pd.DataFrame, centers: np.ndarray, categorical: np.ndarray, gamma: float) -> float:
    words, numbers = (
        table.loc[:, categorical].to_numpy(),
        table.loc[:, ~categorical].to_numpy(float),
    )
    each = [
        gamma * (words != center[categorical]).sum(axis=1)
        + ((numbers - center[~categorical].astype(float)) ** 2).sum(axis=1)
        for center in centers
    ]
    return float(np.min(each, axis=0).sum())


def run_peer(
    table: pd.DataFrame, k: int, categorical: np.ndarray, init: str, seed: int
) -> np.ndarray:
    from kmodes import kmodes, kprototypes

    if categorical.all():
        return kmodes.KModes(k, init=init, random_state=seed).fit(table).cluster_centroids_
    places = np.flatnonzero(categorical).tolist()
    model = kprototypes.KPrototypes(k, init=init, random_state=seed).fit(table, categorical=places)
    # The peer lists the numeric columns first.
    return model.cluster_centroids_[:, np.argsort(np.argsort(categorical, kind="stable"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("file", nargs="?")
    parser.add_argument("-k", type=int, nargs="+", default=[12])
    parser.add_argument("--drop", nargs="+", default=[], help="columns to leave out")
    parser.add_argument("--mixed", action="store_true", help="KPrototypes, not KModes")
    parser.add_argument(
        "--categorical", nargs="+", default=[], help="numeric columns that are codes"
    )
    parser.add_argument("--init", default="Cao", help="the peer's; Huang restarts ten times")
    parser.add_argument("--rows", type=int, default=20_000, help="of the generated table")
    parser.add_argument("--alone", action="store_true", help="leave the peer out")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    table = pd.read_csv(args.file) if args.file else generated(args.rows, 4 * args.mixed, args.seed)
    table = table.drop(columns=args.drop)
    numeric = table.select_dtypes("number").columns.drop(args.categorical) if args.mixed else []
    for name in numeric:
        table[name] = (table[name] - table[name].mean()) / table[name].std()
    categorical = ~table.columns.isin(numeric)
    model = KPrototypes(2, categorical=categorical) if args.mixed else KModes(2)
    model.fit(table[:1000])  # Load the compiled kernels.
    if not args.alone:
        import kmodes.kprototypes  # noqa: F401
    for k in args.k:
        model.set_params(n_clusters=k, random_state=args.seed)
        seconds, gamma = timed(model.fit, table).seconds, getattr(model, "gamma_", 1.0)
        line = f"{table.shape} k={k}: {seconds:.3f} s, {model.n_iter_} passes"
        if not args.alone:
            peer, centers = timed(run_peer, table, k, categorical, args.init, args.seed)
            ours, theirs = (
                cost(table, c, categorical, gamma) for c in (model.cluster_centers_, centers)
            )
            line += (
                f"; kmodes {peer:.3f} s, {peer / seconds:.1f}x; cost {ours:.1f} and {theirs:.1f}"
            )
        print(line, flush=True)


if __name__ == "__main__":
    main()
