"""One real use of every dependency. `make floors` runs it with the lowest version of each that we allow."""

import io
import sys

import gymnasium
import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from click.testing import CliRunner

import tdstream
from tdstream import sim
from tdstream.cli import output
from tdstream.cli.main import main
from tdstream.sim import experiments
from tests.service.helpers import LSTD, assert_learned, drain, spec, sums, walk, write
from tests.web.helpers import answer, ask, ending, post, scrape, served

# State 0 pays 1 and leads to state 1, which pays 2 and ends.
ROWS = {"state": [0, 1], "reward": [1.0, 2.0], "next_state": [1, 0], "terminated": [False, True]}
VALUES = [1 + LSTD["gamma"] * 2, 2]


def test_checkpoints_estimates_and_backups_are_read_back(client, name, tmp_path):
    stream = client.create(spec(name))
    for seed in (0, 1):  # the second learner starts from the first one's checkpoint
        write(stream, walk(seed))
        drain(client, name)
    assert_learned(stream, walk(0), walk(1))
    stream.estimate().save(tmp_path / "estimate.npz")
    loaded = tdstream.load(tmp_path / "estimate.npz")
    np.testing.assert_allclose(loaded.coefficients, np.linalg.solve(*sums(walk(0), walk(1))))
    assert np.isfinite(loaded.interval([0])).all()
    stream.backup(tmp_path / "backup.zip")
    assert_learned(client.restore(tmp_path / "backup.zip", f"{name}-copy"), walk(0), walk(1))


def test_http_learns_answers_and_refuses(client, name):
    client.create(spec(name))
    with served(client, name) as http:
        assert post(http, name, **ending(0, 3)).status_code == 200
        drain(client, name)
        assert answer(http, name, [0], level=0.9)["values"] == [pytest.approx(3)]
        assert ask(http, name, [0], frehs=True).json() == {"detail": "frehs: unknown key"}
        assert http.post(f"/streams/{name}/transitions", content=b"{").status_code == 400
        for path in ("/openapi.json", "/readyz", "/static/plotly.min.js", f"/streams/{name}/status"):
            assert http.get(path).status_code == 200, path
        counted = scrape(http)
    assert counted["tdstream_transitions_total", name] == 1
    assert counted["tdstream_http_request_seconds_count", "200", "values"] == 1


def write_csv(path):
    text = "state;reward;next_state;terminated;région\n0;1;1;0;Liège\n1;2;0;1;Besançon\n"
    path.write_text(text, "cp1252")


def write_hdf5(path):
    names = ("observations", "rewards", "next_observations", "terminals")
    with h5py.File(path, "w") as file:
        file.update(dict(zip(names, ROWS.values(), strict=True)))


def write_xlsx(path):
    with xlsxwriter.Workbook(path) as book:
        sheet = book.add_worksheet()
        for index, (column, cells) in enumerate(ROWS.items()):
            sheet.write_column(0, index, [column, *cells])


WRITERS = {
    "csv": write_csv,
    "hdf5": write_hdf5,
    "xlsx": write_xlsx,
    "parquet": lambda path: pq.write_table(pa.table(ROWS), path),
}


@pytest.mark.parametrize("suffix", WRITERS)
def test_a_file_is_fitted(tmp_path, suffix):
    WRITERS[suffix](path := tmp_path / f"log.{suffix}")
    np.testing.assert_allclose(tdstream.fit(spec("log"), path)["lstd"].value([0, 1]), VALUES)


def test_a_log_is_sorted_by_time(tmp_path):
    pq.write_table(pa.table(ROWS | {"at": [1, 2]}).take([1, 0]), tmp_path / "log.parquet")
    fitted = tdstream.fit(spec("log", columns={"time": "at"}), tmp_path / "log.parquet")
    np.testing.assert_allclose(fitted["lstd"].value([0, 1]), VALUES)


def test_a_vector_environment_loses_no_row_to_its_neighbour():
    env, _ = (
        gymnasium.make_vec("FrozenLake-v1", 2, "sync", vector_kwargs={"autoreset_mode": mode})
        for mode in ("SameStep", "NextStep")
    )
    batch = next(sim.gym_source(env, seed=0, steps=100))
    assert len(batch) == 200 and batch.terminated.any()


def test_compare_draws(tmp_path, monkeypatch):
    """It is the drawing that depends on Plotly's version, and the experiments would first have to compile TD."""
    result = experiments.Experiment("Five-state walk", "episodes", "error", [1, 10], {"LSTD": [0.5, 0.1]})
    monkeypatch.setattr(experiments, "compare", lambda *_: [result] * 4)
    result = CliRunner().invoke(main, ["compare", "--runs", "1", "--out", str(tmp_path / "compare.html")])
    assert result.exit_code == 0, result.output
    assert "Five-state walk" in (tmp_path / "compare.html").read_text("utf-8")


def test_a_terminal_gets_a_progress_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", screen := Terminal())
    with output.progress("Sending", 2) as advance:
        advance(1)
    assert "Sending" in screen.getvalue()
