"""The `demo` command."""

from __future__ import annotations

import signal
from collections.abc import Iterator, Sequence
from typing import Any

import click
import numpy as np

from tdstream import sim
from tdstream.cli import options, output
from tdstream.cli.processes import TemporaryService, temporary_service
from tdstream.estimators.estimate import Policy

PATIENCE_SECONDS = 300  # the first run compiles the learner's kernels
TABULAR = {"gamma": 1.0, "lambda": 0.5, "features": {"kind": "tabular"}}
RBF = {"kind": "rbf", "centers": sim.Pendulum.centers.tolist(), "width": 1.0}
SPECS: dict[str, dict[str, Any]] = {
    "walk": {"states": 5, "models": {name: TABULAR | {"algorithm": name} for name in ("lstd", "td")}},
    "pendulum": {
        "state_size": 2,
        "actions": sim.Pendulum.actions,
        "models": {"lspi": {"algorithm": "lspi", "gamma": sim.Pendulum.gamma, "features": RBF}},
    },
}
EPISODES = {"walk": (10, 100, 1000, 10_000, 100_000), "pendulum": (10, 100, 1000)}


@click.command()
@click.argument("problem", type=click.Choice(list(SPECS)), default="walk")
@click.option("--workers", default=3, type=click.IntRange(1, 10), metavar="N", help="Worker processes.")
@click.option("--seed", default=0, type=click.IntRange(0), metavar="N", help="Of the workers' episodes.")
@options.server_options
def demo(problem: str, workers: int, seed: int, url: str | None, cluster: bool) -> None:
    """Run a server, a learner and workers, and show the results.

    walk shows LSTD and TD converging on the true values. pendulum learns to balance from random episodes.
    """
    for name in {"SIGTERM", "SIGHUP"} & set(signal.Signals.__members__):  # so that they clean up, as Ctrl-C does
        signal.signal(signal.Signals[name], signal.default_int_handler)
    output.log_to_stderr()
    with temporary_service(SPECS[problem] | {"name": f"demo-{problem}"}, url, cluster) as service:
        click.echo(
            f"Started {'' if url else 'a server and '}a learner. {workers} worker processes feed it in rounds.\n"
        )
        show = _show_walk if problem == "walk" else _show_pendulum
        show(service, _rounds(service, problem, workers, seed))
    click.echo("\nStopped every process and removed the demo's data.")


def _rounds(service: TemporaryService, problem: str, workers: int, seed: int) -> Iterator[int]:
    """Has the workers send more and more episodes, and yields the total once the learner has covered them."""
    rng, sent = np.random.default_rng(seed), 0
    for total in EPISODES[problem]:
        shares = [len(range(sent + worker, total, workers)) for worker in range(workers)]
        with output.progress(f"Learning from {total:,} episodes (a first run also compiles)"):
            service.simulate([[problem, f"--episodes={share}", f"--seed={rng.integers(2**62)}"] for share in shares])
            service.await_learner()
            for model in service.stream.model_names:
                service.stream.estimate(model, fresh=True, timeout=PATIENCE_SECONDS)
        sent = total
        yield total


def _show_walk(service: TemporaryService, rounds: Iterator[int]) -> None:
    truth = sim.random_walk().values()

    def line(episodes: str, transitions: str, model: str, values: Sequence[str], error: str) -> str:
        return f"{episodes:>8}  {transitions:>11}  {model:<5}{''.join(f'{each:>9}' for each in values)}  {error:>9}"

    click.echo("A random walk over five states, from C. Leaving on the right pays 1. What is each state worth?\n")
    click.secho(line("episodes", "transitions", "model", "ABCDE", "RMS error"), bold=True)
    for episodes in rounds:
        for model in service.stream.model_names:
            estimate = service.stream.estimate(model)
            values = estimate.value(range(5))
            error = np.sqrt(np.nanmean((values - truth) ** 2))
            counts = (f"{episodes:,}", f"{estimate.transitions:,}") if model == "lstd" else ("", "")
            click.echo(line(*counts, model.upper(), _decimals(values), f"{error:.4f}"))
    click.secho(line("", "", "true", _decimals(truth), "").rstrip(), bold=True)
    low, high = service.stream.estimate("lstd").interval([2])
    click.echo(f"\nLSTD's 95% interval for C is {low[0]:.4f} to {high[0]:.4f}.")


def _decimals(values: Any) -> list[str]:
    return ["no data" if np.isnan(value) else f"{value:.4f}" for value in values]


def _show_pendulum(service: TemporaryService, rounds: Iterator[int]) -> None:
    pendulum, line = sim.Pendulum(), "{:>8}  {:>7}  {:<26}  {:>14}".format
    click.echo("An inverted pendulum is pushed at random until it falls. LSPI learns to balance it from those falls.")
    click.echo("Each policy then gets 100 new episodes of at most 3,000 steps.\n")
    click.secho(line("episodes", "samples", "policy", "steps balanced"), bold=True)
    click.echo(line(0, 0, "random", f"{pendulum.steps_balanced(None, seed=0):,.0f}"))
    for episodes in rounds:
        policy = service.stream.estimate()
        assert isinstance(policy, Policy)
        steps = pendulum.steps_balanced(policy.greedy, seed=0)
        how = f"{policy.outcome}, {policy.iterations} iterations"
        click.echo(line(f"{episodes:,}", f"{policy.transitions:,}", how, f"{steps:,.0f}"))
