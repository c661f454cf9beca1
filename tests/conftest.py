import gc
import os
import shutil
import tempfile
import uuid

import pytest

import tdstream
from tdstream.jit.tiers import tiers
from tdstream.store.local import LocalServer

tiers.compile_from_now()  # small inputs would not reach the compiled kernels

# Each process takes the next file when it is free, in the order of these prefixes and then of the alphabet.
FIRST_FILES = (
    "estimators/test_contract",  # it compiles the kernels, which share parts within one process
    *("install/test_worker", "service/test_exits", "service/test_private_server"),  # meanwhile, these need few
    *("service/test_connecting", "service/test_stalls", "service/test_commit", "files/test_push"),  # and these no TD
    # The long ones, so that all processes end together.
    *("cli/test_simulate", "web/", "cli/", "named/", "estimators/test_trust", "test_docs"),
    *("service/", "estimators/", ""),
)
ROOMY_BYTES = 2**31


def pytest_collection_modifyitems(items):
    items.sort(
        key=lambda item: [item.nodeid.removeprefix("tests/").startswith(each) for each in FIRST_FILES].index(True)
    )


def pytest_collection_finish():
    """Or the collector would go through every library's objects again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keeps the tests, and the processes that they start, away from the user's own data and server."""
    home = tmp_path_factory.mktemp("home")
    os.environ["TDSTREAM_HOME"] = str(home)
    os.environ.pop("TDSTREAM_URL", None)
    yield home
    shutil.rmtree(home, ignore_errors=True)  # which also stops a private server


@pytest.fixture(scope="module")
def server_url():
    """A new one for each file, since some code looks at every stream. It syncs every write, which is free in memory."""
    has_room = os.access("/dev/shm", os.W_OK) and shutil.disk_usage("/dev/shm").free > ROOMY_BYTES
    with tempfile.TemporaryDirectory(dir="/dev/shm" if has_room else None) as folder, LocalServer(folder) as server:
        yield server.url


@pytest.fixture
def client(server_url):
    with tdstream.connect(server_url) as client:
        yield client


@pytest.fixture
def name():
    return f"s{uuid.uuid4().hex[:10]}"
