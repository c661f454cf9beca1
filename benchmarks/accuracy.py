"""python -m benchmarks.accuracy [TASK...] [--scale]: the automatic model against true values, beside its rivals.

It needs the `bench` extra. Everything runs on one thread, and times are CPU seconds once kernels are compiled.
"""

import argparse
import time
import tracemalloc

import numpy as np
from threadpoolctl import threadpool_limits

import tdstream
from benchmarks.value_tasks import TUNING, UNTOUCHED
from tdstream.features import Identity

TASKS = TUNING | UNTOUCHED


def spec_of(log, gamma):
    state = {name: "label" if column.dtype == object else "number" for name, column in log[0].items()}
    return tdstream.load_spec({"name": "task", "state": state, "models": {"auto": {"gamma": gamma}}})


def automatic(log, gamma):
    states, following, rest = log
    columns = states | {f"next_{name}": column for name, column in following.items()} | rest
    return tdstream.fit(spec_of(log, gamma), columns)["auto"]


def timed(work, *arguments):
    start = time.process_time()
    return work(*arguments), time.process_time() - start


def compare(name, seed):
    """Prints a row, and returns our error over the best rival's. A value that is withheld counts as the mean."""
    from benchmarks.value_rivals import RIVALS

    task = TASKS[name]
    log, (states, truth, noise) = task.log(seed), task.truth()

    def error(values):
        return np.sqrt(np.mean(np.square(np.where(np.isnan(values), np.nanmean(values), values) - truth) - noise))

    estimate, seconds = timed(automatic, log, task.gamma)
    rivals = {rival: timed(learn, log, task.gamma) for rival, learn in RIVALS.items()}
    errors = [error(estimate.value(states)), *(error(value(states)) for value, _ in rivals.values())]
    low, high = estimate.interval(states)
    is_finite, trees = np.isfinite(high - low), rivals["iterated trees"][1]
    cells = [
        f"{name}: {task.about}",
        *(f"{each:.3g}" for each in errors),
        f"**{errors[0] / min(errors[1:]):.2f}**",
        f"{np.mean(((low <= truth) & (truth <= high))[is_finite]):.0%}"
        + f" of {is_finite.mean():.0%}" * bool(is_finite.mean() < 0.995),
        f"{np.median(high - low) / 2 / errors[0]:.1f}",
        f"{seconds:.1f} s, {seconds / trees:.2f}×",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)
    return errors[0] / min(errors[1:])


def scale(name):
    """Time and memory at ten times the rows, and the rate after the design beside that on ready-made features."""
    task, figures = TASKS[name], []
    for rows in (100_000, 1_000_000, 10_000_000)[: 3 if name == "tandem" else 2]:
        log = task.log(0, rows)
        estimate, seconds = timed(automatic, log, task.gamma)
        tracemalloc.start()
        automatic(log, task.gamma)
        figures.append(f"{rows:,} rows {seconds:.1f} s, {tracemalloc.get_traced_memory()[1] / 1e6:.0f} MB")
        tracemalloc.stop()
        if rows == 100_000:
            figures.insert(0, f"{share_of_dense_rate(estimate, log):.0%} of the dense rate")
    print(f"{name}: {'; '.join(figures)}", flush=True)


def share_of_dense_rate(estimate, log):
    features, batch = estimate.features, tdstream.Transitions(state=log[0], next_state=log[1], **log[2])
    batch = estimate.schema.check(batch[:50_000])
    ready = batch.replace(state=features.rows(batch.state).values, next_state=features.rows(batch.next_state).values)
    ours = tdstream.LSTD(features, estimate.gamma, estimate.design["lambda"], schema=estimate.schema)
    dense = tdstream.LSTD(Identity(features.count), estimate.gamma, estimate.design["lambda"])
    seconds = [(timed(dense.learn_many, ready)[1], timed(ours.learn_many, batch)[1]) for _ in range(6)]
    return np.divide(*np.min(seconds, axis=0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seed", type=int, default=7)
    parser.add_argument("--scale", action="store_true", help="time larger logs, with no rivals")
    arguments = parser.parse_args()
    automatic(TASKS["blurred"].log(0, 3000), 0.9)  # loads the kernels
    if arguments.scale:
        with threadpool_limits(1):
            return list(map(scale, arguments.tasks))
    from benchmarks.value_rivals import RIVALS

    print(f"| Task | tdstream | {' | '.join(RIVALS)} | Over the best | Covered | Margin / error | Time / trees' |")
    print("|---" * 9 + "|")
    with threadpool_limits(1):
        ratios = {name: compare(name, arguments.seed) for name in arguments.tasks}
    for title, tasks in (("tuning", TUNING), ("untouched", UNTOUCHED), ("all", TASKS)):
        if logs := [np.log(ratio) for name, ratio in ratios.items() if name in tasks]:
            print(f"Geometric mean, {title}: {np.exp(np.mean(logs)):.2f}")
    return None


if __name__ == "__main__":
    main()
