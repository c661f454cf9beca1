"""A simulator's machine, built as the manual says. It needs a package index."""

import json
import os
import re
import shutil
import subprocess
import sys
import tomllib

import numpy as np

from tdstream import Transitions
from tests.cli.helpers import ROOT
from tests.service.helpers import learning

REQUIREMENTS = ROOT / "workers" / "requirements.txt"
TILES = {"kind": "tiles", "low": [0, 0], "high": [1, 1], "tilings": 4, "tiles": 2}
MODELS = {"lstd": {"gamma": 0.5, "features": TILES}, "lspi": {"algorithm": "lspi", "gamma": 0.5, "features": TILES}}
WORKER = """
import json, sys
import tdstream

stream = tdstream.connect().open(sys.argv[1])
with stream.writer() as writer, stream.follow("lspi") as policy:
    for step in range(200):
        writer.append([step / 200, 0.5], step % 3, None, terminated=True, action=int(policy([[0.5, 0.5]])[0]))
estimate, states = stream.estimate("lstd", fresh=True, timeout=200), [[0.2, 0.5], [0.8, 0.5]]
print(json.dumps([each.tolist() for each in (estimate.value(states), *estimate.interval(states))]))
"""


def test_its_requirements_are_the_projects_own():
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    assert set(re.findall(r"(?m)^\w.*", REQUIREMENTS.read_text("utf-8"))) < set(declared)


def test_a_small_environment_writes_and_queries(tmp_path, client, name):
    environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"} | {
        "TDSTREAM_URL": client.url
    }

    def run(*command, status=0):
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done

    source, venv = tmp_path / "source", tmp_path / "venv"
    shutil.copytree(ROOT / "tdstream", source / "tdstream", ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    run(sys.executable, "-m", "venv", venv)
    run(venv / "bin/pip", "install", "-r", REQUIREMENTS)
    run(venv / "bin/pip", "install", "--no-deps", source)
    assert sum(path.lstat().st_blocks * 512 for path in venv.rglob("*")) < 150e6

    stream, states = (
        client.create({"name": name, "state_size": 2, "actions": 3, "models": MODELS}),
        [[0.2, 0.5], [0.8, 0.5]],
    )
    stream.push("start", [Transitions(states, [1, 1], states, [True, True], action=[0, 1])])
    with learning(client, name):
        stream.estimate("lspi", fresh=True, timeout=200)
        answered = json.loads(run(venv / "bin/python", "-c", WORKER, name).stdout)
    estimate = stream.estimate("lstd")
    assert estimate.transitions == 202
    np.testing.assert_allclose(answered, [estimate.value(states), *estimate.interval(states)])

    tdstream = venv / "bin/tdstream"
    assert json.loads(run(tdstream, "value", name, "0.2,0.5", "--json").stdout)["values"] == answered[0][:1]
    assert "Sent 50" in run(tdstream, "simulate", name, "pendulum", "--transitions", "50").stdout
    assert "202 transitions" in run(tdstream, "status", name).stdout
    assert "simulate" in run(tdstream, "--help").stdout
    assert "install tdstream in full" in run(tdstream, "learn", name, "--burst", status=1).stderr
