"""`demo` and `compare`."""

import shutil
import sys

import numpy as np
import pytest

from tdstream import sim
from tests.cli.helpers import TDSTREAM, finished


def test_the_demo_converges_and_leaves_nothing_behind(start, tmp_path):
    demo = start(*TDSTREAM, "demo", "--workers", 2, env={"TDSTREAM_URL": "", "TMPDIR": str(tmp_path)}, cwd=tmp_path)
    lines = [line.split() for line in finished(demo).splitlines()]
    for model, tolerance in (("LSTD", 0.01), ("TD", 0.04), ("true", 1e-4)):
        last = [line[line.index(model) + 1 :] for line in lines if model in line][-1]
        np.testing.assert_allclose(np.array(last[:5], float), sim.random_walk().values(), atol=tolerance)
    assert not list(tmp_path.iterdir())


def test_the_pendulum_demo_reaches_the_papers_figure_on_the_users_server(start, client):
    before = client.names()
    lines = [line.split() for line in finished(start(*TDSTREAM, "demo", "pendulum", "--workers", 1)).splitlines()]
    [steps] = [line[-1] for line in lines if line[:1] == ["1,000"]]
    assert int(steps.replace(",", "")) >= 2850
    assert client.names() == before


def test_a_stopped_demo_cleans_up(start, client):
    before = client.names()
    demo = start(*TDSTREAM, "demo")
    assert demo.stdout.readline().startswith("Started")
    demo.terminate()
    assert demo.wait(60) == 1
    assert client.names() == before


def test_compare_finds_lstd_ahead_and_draws(cli, tmp_path):
    walk, boyan, errors, times = cli("compare", "--runs", 5, "--out", tmp_path / "c.html", "--json")
    at_ten = {name: curve[walk["x"].index(10)] for name, curve in walk["curves"].items()}
    assert at_ten["LSTD λ=0.5"] < at_ten["TD λ=0.5, α=0.1"] < at_ten["TD λ=0.1, α=0.1"]
    assert all(curve[-1] < curve[0] / 4 for result in (walk, boyan) for curve in result["curves"].values())
    assert errors["x"] == times["x"]
    page = (tmp_path / "c.html").read_text("utf-8")
    assert "Five-state walk" in page and "<script src" not in page  # it opens offline


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_compare_draws_a_picture(cli, tmp_path):
    cli("compare", "--runs", 1, "--out", tmp_path / "c.png")
    picture = (tmp_path / "c.png").read_bytes()
    assert picture.startswith(b"\x89PNG") and len(picture) > 30_000  # a blank one is far smaller


def test_compare_checks_its_output_before_it_works(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "kaleido", None)
    refused = cli("compare", "--out", tmp_path / "c.png", status=1)
    assert "pip install kaleido" in refused.stderr and not refused.stdout
    assert "--out" in cli("compare", "--out", tmp_path / "missing" / "c.png", status=2).stderr
