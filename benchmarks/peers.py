"""Runs other libraries, each in its own environment, on arrays that we hand over in a file."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from uv import find_uv_bin

ENVIRONMENTS = Path(__file__).parent.parent / ".peers"
# The arguments of each `pip install`. swifttd comes as source that only an older build tool accepts.
INSTALLS = {
    "alberta": [["alberta-framework"]],
    "rlax": [["rlax"]],
    "pyfixedreps": [["PyFixedReps-andnp"]],
    "swifttd": [["numpy", "pybind11", "scikit-build-core[pyproject]<0.8"], ["--no-build-isolation", "swifttd"]],
}
PYTHONS = {"alberta": ">=3.13"}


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
        uv, version = find_uv_bin(), PYTHONS.get(peer, sys.executable)
        subprocess.run([uv, "venv", "--quiet", "--clear", "--no-project", "--python", version, home], check=True)
        for arguments in INSTALLS[peer]:
            subprocess.run([uv, "pip", "install", "--quiet", "--python", python, *arguments], check=True)
        ready.touch()
    return python
