"""Cluster a Zarr store that is larger than the memory of all workers together.

The workers first fill the store with seeded blobs, in a temporary folder inside --folder. On several
machines, that must be storage which they share.
"""

import argparse
import tempfile
import time
from pathlib import Path

import dask.array as da
import numpy as np
from dask.utils import format_bytes, parse_bytes

import dkmeans

CONFIGS = Path(__file__).parents[1] / "cluster_configs"
CENTERS = np.random.default_rng(0).uniform(-10, 10, (20, 32)).astype(np.float32)


def blobs(n_rows: int) -> da.Array:
    def around_centers(noise: np.ndarray, block_id: tuple[int, int]) -> np.ndarray:
        return noise + np.random.default_rng(block_id).choice(CENTERS, len(noise))

    shape, chunks = (n_rows, CENTERS.shape[1]), (100_000, -1)
    noise = da.random.default_rng(0).standard_normal(shape, chunks=chunks, dtype=np.float32)
    return noise.map_blocks(around_centers, meta=noise)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cluster", default=str(CONFIGS / "small-workers.yaml"))
    parser.add_argument("--size", type=parse_bytes, help="by default, twice the workers' memory")
    parser.add_argument("--folder", default=".")
    args = parser.parse_args()

    with (
        dkmeans.connect(args.cluster) as client,
        tempfile.TemporaryDirectory(dir=Path(args.folder).resolve()) as folder,
    ):
        client.wait_for_workers(1)
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        memory = sum(worker["memory_limit"] for worker in workers)
        rows, store = blobs((args.size or 2 * memory) // CENTERS[0].nbytes), f"{folder}/blobs.zarr"
        print(f"Store: {format_bytes(rows.nbytes)}. Workers' memory: {format_bytes(memory)}.")
        rows.to_zarr(store)

        start = time.perf_counter()
        model = dkmeans.KMeans(len(CENTERS), random_state=0).fit(store)
        print(
            f"Clustered {model.cluster_sizes_.sum():,} rows in {time.perf_counter() - start:.1f} s."
        )
        n_labels = dkmeans.write_labels(model, store, f"{folder}/labels.zarr")
        print(f"Wrote {n_labels:,} labels.")

    found = (model.transform(CENTERS).min(axis=1) < 0.5).sum()
    print(f"Found {found} of the {len(CENTERS)} true centres.")


if __name__ == "__main__":  # Each worker process imports this file.
    main()
