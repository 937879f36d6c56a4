import dask
import numpy as np
import pytest
from distributed import Client, LocalCluster


@pytest.fixture(autouse=True)
def seeded():
    """`random_state=None` draws from NumPy's global generator."""
    np.random.seed(0)


@pytest.fixture(scope="session", autouse=True)
def patient_clusters():
    """A busy machine is no lost connection. Dask's profiler would add to the memory that tests trace."""
    settings = {
        "distributed.comm.timeouts.connect": "120s",
        "distributed.comm.timeouts.tcp": "120s",
        "distributed.worker.profile.enabled": False,
    }
    with dask.config.set(settings):
        yield


@pytest.fixture(scope="session")
def cluster():
    """Two worker processes on loopback, shared by the tests that leave them running."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=2, **options) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        yield client


@pytest.fixture
def no_cache():
    """Make every pass read its input again."""
    with dask.config.set({"dkmeans.cache": 0}):
        yield
