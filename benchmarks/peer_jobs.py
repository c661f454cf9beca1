"""Each peer's side of a comparison. It runs in that peer's environment, and prints its best time."""

import os
import sys

import numpy as np

from benchmarks.harness import best_seconds

FROZEN_STEPS = 1024


def alberta(data):
    """An update on every step with an automatic step size, in its own single precision, all under one `jit`."""
    import jax
    from alberta_framework import TDIDBD, TDLinearLearner

    path, rewards = (jax.numpy.asarray(data[name], "float32") for name in ("path", "rewards"))
    learner = TDLinearLearner(TDIDBD(initial_step_size=1e-5, trace_decay=float(data["lam"])))
    gamma, first = jax.numpy.float32(data["gamma"]), learner.init(path.shape[1])

    @jax.jit
    def learn(steps):
        return jax.lax.scan(lambda state, step: (learner.update(state, *step, gamma).state, None), first, steps)[0]

    steps = path[:-1], rewards, path[1:]
    return lambda: learn(steps).weights.block_until_ready()


def rlax(data):
    """The forward view on runs of 1,024 steps, with the weights frozen in each, all under one `jit`."""
    import jax
    import rlax

    jax.config.update("jax_enable_x64", True)
    path, gamma, lam = jax.numpy.asarray(data["path"]), float(data["gamma"]), float(data["lam"])
    rewards = jax.numpy.asarray(data["rewards"]).reshape(-1, FROZEN_STEPS)
    discounts = jax.numpy.full(FROZEN_STEPS, gamma)

    @jax.jit
    def learn(runs, following, rewards):
        def update(weights, run):
            states, last, run_rewards = run
            values = states @ weights
            next_values = jax.numpy.append(values[1:], last @ weights)
            errors = rlax.td_lambda(values, run_rewards, discounts, next_values, lam)
            return weights + 1e-6 * errors @ states, None

        return jax.lax.scan(update, jax.numpy.zeros(runs.shape[2]), (runs, following, rewards))[0]

    runs, following = path[:-1].reshape(len(rewards), FROZEN_STEPS, -1), path[FROZEN_STEPS::FROZEN_STEPS]
    return lambda: learn(runs, following, rewards).block_until_ready()


def swifttd(data):
    import swifttd

    steps = list(zip(data["path"][1:].tolist(), data["rewards"].tolist(), strict=True))
    size, gamma, lam = int(data["size"]), float(data["gamma"]), float(data["lam"])

    def learn():
        learner = swifttd.SwiftTDBinaryFeatures(size, lam, 1e-2, gamma, 1e-5, 0.1, 0.999, 1e-3, 1e-10)
        for features, reward in steps:
            learner.step(features, reward)

    return learn


def pyfixedreps(data):
    from PyFixedReps import TileCoder, TileCoderConfig

    states = data["states"]
    coder = TileCoder(TileCoderConfig(tiles=int(data["tiles"]), tilings=int(data["tilings"]), dims=states.shape[1]))
    return lambda: [coder.get_indices(state) for state in states]


if __name__ == "__main__":
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    job = {"alberta": alberta, "rlax": rlax, "swifttd": swifttd, "pyfixedreps": pyfixedreps}[sys.argv[1]]
    print(best_seconds(job(np.load(sys.argv[2]))))
