"""Customer segmentation: standardise, choose k, profile, and label new rows.

The customers are made up, in four kinds that the script does not tell the model about. Give
--table to segment your own by their numeric columns.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.pipeline import make_pipeline

import dkmeans

#: Each kind's share, then its typical days since an order, orders a year, basket and discount.
KINDS = {
    "regulars": (0.4, 20, 14, 45, 0.05),
    "bargain hunters": (0.3, 45, 6, 25, 0.30),
    "lapsed": (0.2, 300, 2, 40, 0.08),
    "big spenders": (0.1, 30, 8, 260, 0.03),
}


def made_up_customers(n_rows: int, seed: int) -> pd.DataFrame:
    rng, kinds = np.random.default_rng(seed), np.array(list(KINDS.values()))
    typical = rng.choice(kinds[:, 1:], n_rows, p=kinds[:, 0])
    values = typical * rng.lognormal(0, 0.15, typical.shape)
    index = pd.Index([f"{seed}{number:06}" for number in range(n_rows)], name="customer")
    return pd.DataFrame(values, index, ["days_since_order", "orders", "basket", "discount"])


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=100_000)
parser.add_argument("--table", help="a CSV or Parquet file, folder or glob")
parser.add_argument("--out", type=Path, default=Path("out"))
args = parser.parse_args()
args.out.mkdir(parents=True, exist_ok=True)
customers = dkmeans.read(args.table) if args.table else made_up_customers(args.rows, seed=1)

# Unscaled, the column with the largest numbers would decide alone.
scaler = dkmeans.StandardScaler().fit(customers)
choice = dkmeans.choose_k(scaler.transform(customers), range(2, 9), random_state=0)
print(choice.reason)

model = make_pipeline(scaler, choice.best_model)
print(dkmeans.describe(model, customers).round(2).to_string())
dkmeans.report(model, customers, args.out / "segments.html", choice=choice, overwrite=True)
dkmeans.save(model, args.out / "segments.dkm")

# Next month, in another process: the file holds the scaling too.
if not args.table:
    new = made_up_customers(5, seed=2)
    segments = dkmeans.load(args.out / "segments.dkm").predict(new)
    print("\nNew customers:", new.assign(segment=segments).round(2).to_string(), sep="\n")
print(f"\nThe model and a report are in {args.out}.")
