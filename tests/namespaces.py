"""Run by test_remote.py, as the first process of new network and process namespaces.

This process has the bridge, the S3 server and the driver. The scheduler and each worker have a
network of their own, and the workers cannot see the driver's folder.
"""

import subprocess
import sys
import time
from pathlib import Path

import naive
import numpy as np
import pytest
import s3
from numpy.testing import assert_allclose, assert_array_equal

from dkmeans import KMeans, connect, read
from dkmeans.engine import cache

HERE, SCHEDULER = "10.99.0.1", "tcp://10.99.0.2:8786"


def shell(script):
    subprocess.run(["sh", "-ec", script], check=True)


def start_machine(number, command, hidden):
    """Run a Dask command at 10.99.0.<number>, with an empty folder over `hidden`."""
    script = f"""
        echo ready && read go
        mount -t tmpfs none "$0"
        ip link set lo up
        ip address add 10.99.0.{number}/24 dev eth{number}
        ip link set eth{number} up
        exec "$1" -m dask {command} --host 10.99.0.{number} --no-dashboard
    """
    machine = subprocess.Popen(
        ["unshare", "--net", "--mount", "sh", "-ec", script, hidden, sys.executable],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    machine.stdout.readline()
    shell(f"""
        ip link add name port{number} type veth peer name eth{number} netns {machine.pid}
        ip link set port{number} master hub up
    """)
    machine.stdin.write(b"go\n")
    machine.stdin.flush()
    return machine


def main(folder):
    shell(f"""
        ip link set lo up
        ip link add name hub type bridge
        ip address add {HERE}/24 dev hub
        ip link set hub up
    """)
    X = naive.blobs(200_000, k=8, spread=3)[0]
    expected = KMeans(5, random_state=0).fit(X)
    np.save(folder / "rows.npy", X)
    with s3.serve(HERE) as endpoint:
        start_machine(2, "scheduler --port 8786", folder)
        workers = [
            start_machine(n, f"worker {SCHEDULER} --nthreads 1 --no-nanny", folder) for n in (3, 4)
        ]
        bucket = s3.new_bucket(endpoint)
        for number, rows in enumerate(np.split(X, 10)):
            with bucket.fs.open(f"{bucket.url}/part-{number}.npy", "wb") as file:
                np.save(file, rows)
        source = read(f"{bucket.url}/*.npy", storage_options=bucket.options)

        with connect(SCHEDULER) as client:
            client.wait_for_workers(2, timeout=60)
            model = KMeans(5, random_state=0).fit(source)
            assert_allclose(model.cluster_centers_, expected.cluster_centers_)
            assert_array_equal(model.predict(source).compute(), expected.labels_)
            assert all(
                client.run(lambda dask_worker: dask_worker.state.executed_count > 2).values()
            )
            assert not any(client.run(cache.used).values())

            with pytest.raises(
                FileNotFoundError, match=r"worker at tcp://10\.99\.0\.[34].*rows\.npy"
            ):
                KMeans(5).fit(folder / "rows.npy")

            workers[0].kill()
            while len(client.nthreads()) > 1:
                time.sleep(0.05)
            model.fit(source)
            assert_allclose(model.cluster_centers_, expected.cluster_centers_)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
