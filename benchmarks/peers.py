"""Runs other libraries, each in its own environment, on arrays that we hand over in a file."""

import json
import subprocess
import tempfile
import venv
from pathlib import Path

import numpy as np

ENVIRONMENTS = Path(__file__).parent.parent / ".peers"
# The arguments of each `pip install`. swifttd comes as source that only an older build tool accepts.
INSTALLS = {
    "rlax": [["rlax"]],
    "pyfixedreps": [["PyFixedReps-andnp"]],
    "swifttd": [["numpy", "pybind11", "scikit-build-core[pyproject]<0.8"], ["--no-build-isolation", "swifttd"]],
}


def peer_seconds(peer: str, **arrays) -> float:
    """The peer's best time for its job in peer_jobs.py, on one core. The first call installs it from PyPI."""
    python = _python_with(peer)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "data.npz"
        np.savez(data, **arrays)
        command = [python, "-m", "benchmarks.peer_jobs", peer, data]
        finished = subprocess.run(command, cwd=ENVIRONMENTS.parent, check=True, stdout=subprocess.PIPE, text=True)
    return json.loads(finished.stdout.splitlines()[-1])


def _python_with(peer: str) -> Path:
    home = ENVIRONMENTS / peer
    python, ready = home / "bin" / "python", home / "ready"
    if not ready.exists():
        venv.create(home, with_pip=True, clear=True)
        for arguments in INSTALLS[peer]:
            subprocess.run([python, "-m", "pip", "install", "--quiet", *arguments], check=True)
        ready.touch()
    return python
