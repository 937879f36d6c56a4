"""A real S3 server, moto's, for the tests. Import the fixtures `s3` and `s3_endpoint`."""

import logging
import uuid
from contextlib import contextmanager
from typing import Any, NamedTuple

import pytest

#: With these, no client looks for credentials anywhere else.
ENVIRONMENT = {
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}


class Bucket(NamedTuple):
    url: str
    options: dict[str, Any]  # storage_options
    fs: Any


@contextmanager
def serve(host="127.0.0.1"):
    """Run a server on a free port of `host`, and give its URL."""
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        server = ThreadedMotoServer(host, port=0, verbose=False)
        server.start()
        try:
            yield f"http://{host}:{server.get_host_and_port()[1]}"
        finally:
            server.stop()


def new_bucket(endpoint):
    import s3fs

    options = {"key": "testing", "secret": "testing", "endpoint_url": endpoint}
    options["client_kwargs"] = {"region_name": "us-east-1"}
    fs, name = s3fs.S3FileSystem(**options), f"bucket-{uuid.uuid4().hex}"
    fs.call_s3("create_bucket", Bucket=name)
    return Bucket(f"s3://{name}", options, fs)


@pytest.fixture(scope="module")
def s3_endpoint():
    with serve() as endpoint:
        yield endpoint


@pytest.fixture
def s3(s3_endpoint):
    """An empty bucket."""
    return new_bucket(s3_endpoint)
