"""Clusters that are started as on other machines. Opt in with DKMEANS_REMOTE_TESTS=1, on Linux."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

import dask.array as da
import naive
import pytest
from configs import edited
from distributed.utils import LoopRunner, sync
from numpy.testing import assert_allclose

from dkmeans import KMeans, connect

pytestmark = pytest.mark.skipif(
    not os.environ.get("DKMEANS_REMOTE_TESTS"), reason="set DKMEANS_REMOTE_TESTS=1 to run"
)

LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def assert_fits():
    X = naive.blobs(80_000, k=8, spread=3)[0]
    model = KMeans(3, init=X[:3], max_iter=2, tol=0).fit(da.from_array(X, chunks=(10_000, -1)))
    assert_allclose(model.cluster_centers_, naive.lloyd(X, X[:3], 2))


def test_workers_in_their_own_networks_read_from_s3(tmp_path):
    isolate = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]
    script = Path(__file__).parents[1] / "namespaces.py"
    subprocess.run([*isolate, sys.executable, script, tmp_path], check=True, timeout=300)


def test_slurm_job_script_starts_a_worker(tmp_path, monkeypatch):
    """The script is run by bash here, not by SLURM."""
    monkeypatch.chdir(tmp_path)
    extra = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    path = edited(
        "slurm.yaml", tmp_path, n_workers=0, scheduler_options=LOOPBACK, worker_extra_args=extra
    )
    with connect(path) as client:
        job = subprocess.Popen(["bash", "-c", client.cluster.job_script()])
        try:
            client.wait_for_workers(1, timeout=60)
            assert_fits()
        finally:
            client.retire_workers(list(client.nthreads()))
            job.wait(60)


@pytest.fixture
def ssh_login(tmp_path):
    """Options for logging in to a new SSH server on loopback, which accepts one new key."""
    import asyncssh

    host_key, key = (asyncssh.generate_private_key("ssh-ed25519") for _ in range(2))
    key.write_private_key(tmp_path / "key")
    key.write_public_key(tmp_path / "key.pub")
    children = []

    async def run(session):
        child = await asyncio.create_subprocess_shell(
            f"exec {session.command}", stdout=subprocess.PIPE, stderr=subprocess.PIPE
        )
        children.append(child)
        await session.redirect(stdout=child.stdout, stderr=child.stderr)
        session.exit(await child.wait())

    async def listen():
        keys = {"server_host_keys": [host_key], "authorized_client_keys": str(tmp_path / "key.pub")}
        return await asyncssh.listen("127.0.0.1", 0, process_factory=run, encoding=None, **keys)

    async def close():
        server.close()
        for child in children:
            if child.returncode is None:
                child.kill()
            await child.wait()

    runner = LoopRunner()
    runner.start()
    server = sync(runner.loop, listen)
    port = server.get_port()
    (tmp_path / "hosts").write_bytes(f"[127.0.0.1]:{port} ".encode() + host_key.export_public_key())
    files = {"client_keys": [str(tmp_path / "key")], "known_hosts": str(tmp_path / "hosts")}
    yield {"port": port, "config": None, "agent_path": None, **files}
    sync(runner.loop, close)
    runner.stop()


def test_ssh(ssh_login, tmp_path):
    path = edited(
        "ssh.yaml",
        tmp_path,
        [["127.0.0.1"] * 3],
        connect_options=ssh_login,
        remote_python=sys.executable,
        scheduler_options={"port": 0, **LOOPBACK},
        worker_class="distributed.Worker",
        worker_options=LOOPBACK,
    )
    with connect(path) as client:
        client.wait_for_workers(2, timeout=60)
        assert_fits()
