import socket
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
TDSTREAM = (sys.executable, "-m", "tdstream")


def finished(process):
    """The output of a process that must succeed."""
    output, errors = process.communicate(timeout=200)
    assert process.returncode == 0, errors
    return output


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
