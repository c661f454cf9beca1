import os
import shutil
import uuid

import pytest

import tdstream
from tdstream.jit.tiers import tiers
from tdstream.store.local import LocalServer

tiers.compile_from_now()  # small inputs would not reach the compiled kernels


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps the tests, and the processes that they start, away from the user's own data and server."""
    home = tmp_path_factory.mktemp("home")
    os.environ["TDSTREAM_HOME"] = str(home)
    os.environ.pop("TDSTREAM_URL", None)
    yield home
    shutil.rmtree(home, ignore_errors=True)  # which also stops a private server


@pytest.fixture(scope="session")
def server_url(tmp_path_factory):
    with LocalServer(tmp_path_factory.mktemp("server")) as server:
        yield server.url


@pytest.fixture
def client(server_url):
    with tdstream.connect(server_url) as client:
        yield client


@pytest.fixture
def name():
    return f"s{uuid.uuid4().hex[:10]}"
