"""The estimators beside their baselines, through the public API with default settings."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from scipy.signal import lfilter

from benchmarks.harness import Row, best_seconds
from benchmarks.inputs import GAMMA, LAMBDA, along, dense_path, sticky_indices, wandering_path
from benchmarks.peers import peer_seconds
from benchmarks.variety import wide as wide
from tdstream import LSTD, TD, lspi, sim
from tdstream.features import RBF, Identity, Sparse, Tiles

ROWS = "transitions/s"


def run() -> Iterator[Row]:
    for job in (dense_lstd, tiled_lstd, dense_td, sparse_td, tile_coding, solving, policy_iteration):
        yield from job()


def learning_rate(new_model, batch, repeats=5) -> float:
    return len(batch) / best_seconds(lambda: new_model().learn_many(batch), repeats)


def dense_lstd() -> Iterator[Row]:
    batch = along(dense_path(2**20, 16))
    baseline = len(batch) / best_seconds(lambda: scipy_lstd(batch))
    ours = learning_rate(partial(LSTD, Identity(16), GAMMA, LAMBDA), batch)
    yield Row("Dense LSTD(λ), K=16", ours, baseline, ROWS, "SciPy lfilter + product", 2)
    for size, rows in ((128, 2**18), (1024, 2**14)):
        batch = along(dense_path(rows, size))
        left, right = batch.state, batch.next_state.copy()
        baseline = rows / best_seconds(lambda: left.T @ right)  # noqa: B023
        ours = learning_rate(partial(LSTD, Identity(size), GAMMA, LAMBDA), batch)
        yield Row(f"Dense LSTD(λ), K={size}", ours, baseline, ROWS, "bare gemm", 0.9)


def scipy_lstd(batch, block=2048):
    """In blocks that stay in cache, which is its fastest form."""
    size = batch.state.shape[1]
    a, b, carried = np.zeros((size, size)), np.zeros(size), np.zeros((1, size))
    for start in range(0, len(batch), block):
        rows = slice(start, start + block)
        traces, carried = lfilter([1], [1, -GAMMA * LAMBDA], batch.state[rows], axis=0, zi=carried)
        a += traces.T @ (batch.state[rows] - GAMMA * batch.next_state[rows])
        b += batch.reward[rows] @ traces
    return a, b


def tiled_lstd() -> Iterator[Row]:
    tiles, path = Tiles([0, 0], [1, 1], tilings=8, tiles=11), wandering_path(2**19, 2)
    for lam, target in ((0.0, 200), (LAMBDA, 25)):
        baseline = learning_rate(partial(LSTD, Identity(len(tiles)), GAMMA, lam), along(tiles(path[:8193])), 3)
        ours = learning_rate(partial(LSTD, tiles, GAMMA, lam), along(path), 3)
        yield Row(f"Tile-coded LSTD, K=968, 8 active, λ={lam:g}", ours, baseline, ROWS, "the same, dense", target)


def dense_td() -> Iterator[Row]:
    for size, rows in ((16, 2**20), (128, 2**18), (1024, 2**15)):
        path = dense_path(rows, size)
        batch = along(path)
        job = {"path": path, "rewards": batch.reward, "gamma": GAMMA, "lam": LAMBDA}
        ours, name = learning_rate(partial(TD, Identity(size), GAMMA, LAMBDA), batch), f"Dense TD(λ), K={size}"
        yield Row(name, ours, rows / peer_seconds("alberta", **job), ROWS, "alberta-framework", 2)
        yield Row(name, ours, rows / peer_seconds("rlax", **job), ROWS, "rlax, which freezes its weights")


def sparse_td() -> Iterator[Row]:
    path = sticky_indices(2**18, 16, 65_536, kept=0.9)
    batch = along(path)
    baseline = len(batch) / peer_seconds(
        "swifttd", path=path, rewards=batch.reward, size=65_536, gamma=GAMMA, lam=LAMBDA
    )
    ours = learning_rate(partial(TD, Sparse(65_536, 16), GAMMA, LAMBDA), batch)
    yield Row("Sparse TD(λ), 16 active of 65,536", ours, baseline, ROWS, "swifttd", 10)


def tile_coding() -> Iterator[Row]:
    states, tiles = np.random.default_rng(0).random((100_000, 4)), Tiles([0] * 4, [1] * 4, tilings=16, tiles=8)
    baseline = len(states) / peer_seconds("pyfixedreps", states=states, tilings=16, tiles=8)
    ours = len(states) / best_seconds(lambda: tiles.indices(states))
    yield Row("Tile coding, 4 dimensions, 16 tilings", ours, baseline, "states/s", "PyFixedReps", 50)


def solving() -> Iterator[Row]:
    for size in (1024, 2048):
        for repeated, kind in ((0, "full rank"), (size // 32, "rank-deficient")):
            path = dense_path(8 * size, size)
            path[:, :repeated] = path[:, size - repeated :]
            model = LSTD(Identity(size), GAMMA, LAMBDA)
            model.learn_many(along(path))
            a, b = model.A, model.b
            baseline = 1 / best_seconds(lambda: np.linalg.pinv(a) @ b, 1)  # noqa: B023
            ours = 1 / best_seconds(model.estimate)
            yield Row(f"Solve with intervals, K={size}, {kind}", ours, baseline, "runs/s", "numpy pinv", 10)


def policy_iteration() -> Iterator[Row]:
    pendulum = sim.Pendulum()
    batch, features = pendulum.episodes(7000, 0)[:50_000], RBF(pendulum.centers, 1.0)
    baseline = 1 / best_seconds(lambda: numpy_lspi(batch, features.centers, 3, pendulum.gamma))
    ours = 1 / best_seconds(lambda: lspi(batch, features, 3, pendulum.gamma))
    yield Row(f"LSPI, {len(batch):,} pendulum samples", ours, baseline, "runs/s", "NumPy that rebuilds A", 3)


def numpy_lspi(batch, centers, actions, gamma):
    def gaussians(states):
        distances = np.square(states).sum(axis=1)[:, None] - 2 * states @ centers.T + np.square(centers).sum(axis=1)
        return np.column_stack([np.ones(len(states)), np.exp(-distances / 2)])

    def in_blocks(features, chosen):
        blocks = np.zeros((len(features), actions, features.shape[1]))
        blocks[np.arange(len(features)), chosen] = features
        return blocks.reshape(len(features), -1)

    taken, following = in_blocks(gaussians(batch.state), batch.action), gaussians(batch.next_state)
    following[batch.terminated] = 0
    b, chosen = batch.reward @ taken, np.zeros(len(batch), int)
    for _ in range(100):
        weights = np.linalg.solve(taken.T @ (taken - gamma * in_blocks(following, chosen)), b)
        before, chosen = chosen, (following @ weights.reshape(actions, -1).T).argmax(axis=1)
        if np.array_equal(before, chosen):
            break
    return weights
