"""The automatic step learns every reference problem with no tuning."""

import numpy as np
import pytest

from tdstream import TD, Transitions, sim
from tdstream.features import Fourier, Identity, Interpolated, Tabular, Tiles
from tests.estimators.samples import learned

PROBLEMS = {
    "walk": (sim.random_walk(5), Tabular(5)),
    "longer walk": (sim.random_walk(19), Tabular(19)),
    "boyan": (sim.boyan_chain(), Interpolated([12, 8, 4, 0])),
    "1000 states": (sim.long_walk(), Tabular(1000)),
    "1000 states, tiles": (sim.long_walk(), Tiles([0], [999], 8, 6)),
    "1000 states, cosines": (sim.long_walk(), Fourier([0], [999], 7)),
    "endless": (sim.endless_chain(), Tabular(sim.endless_chain().states)),
}


@pytest.mark.parametrize("name", PROBLEMS)
def test_the_automatic_step(name):
    problem, features = PROBLEMS[name]
    count = 2_000_000 if name == "1000 states" else 1_000_000  # with fewer, whole-episode updates still withhold values
    batch, truth, weights = problem.path(count, 0), problem.values(), problem.distribution()
    for update in ("step", "true_online") if name == "endless" else ("step", "true_online", "episode"):
        for lam in (0, 0.8):
            values = learned(TD(features, problem.gamma, lam, update=update), batch).estimate().value(range(len(truth)))
            error = np.sqrt(weights @ (values - truth) ** 2 / (weights @ truth**2))
            assert error < 0.12, (update, lam)


def test_the_automatic_step_has_no_units():
    batch, one_hot = sim.random_walk(5).path(5000, 0), np.eye(7, 5)
    values = []
    for unit in (1e-4, 1e4):
        scaled = batch.replace(state=unit * one_hot[batch.state], next_state=unit * one_hot[batch.next_state])
        values.append(learned(TD(Identity(5), 1.0, 0.5), scaled).estimate().value(unit * np.eye(5)))
    np.testing.assert_allclose(*values, atol=0.01)
    np.testing.assert_allclose(values[0], np.arange(1, 6) / 6, atol=0.1)


@pytest.mark.parametrize("update", ["step", "true_online", "episode"])
def test_the_automatic_step_waits_for_long_traces(update):
    batch = Transitions(np.zeros(500_000, int), 1.0, np.zeros(500_000, int), np.arange(500_000) % 200 == 199)
    value = learned(TD(Tabular(1), 1.0, 1.0, update=update), batch).estimate().value([0])
    np.testing.assert_allclose(value, [100.5], rtol=0.05)


@pytest.mark.parametrize("lanes", [1, 8, 64])
def test_true_online_on_interleaved_lanes(lanes):
    path = np.random.default_rng(0).integers(8, size=(64_000 // lanes + 1, lanes))
    batch = Transitions(path[:-1].ravel(), 1.0, path[1:].ravel(), trajectory=np.arange(64_000) % lanes)
    values = learned(TD(Tabular(8), 0.99, 0.9, update="true_online"), batch).estimate().value(range(8))
    np.testing.assert_allclose(values, 100, rtol=0.01)
