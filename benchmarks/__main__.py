"""python -m benchmarks [MODULE...] [--wide]: prints tdstream beside its baselines, as a Markdown table."""

import argparse
import os
import platform
from importlib import import_module

from benchmarks.harness import Row

MODULES = ("estimators", "service", "files", "web", "commands", "simulators")


def figure(rate: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if rate >= 0.9995 * size:
            return f"{rate / size:.3g}{suffix}"
    return f"{rate:.3g}"


def line(row: Row) -> str:
    verdict = "" if row.target is None else f"{row.target:.3g}× {'met' if row.ratio >= row.target else 'missed'}"
    cells = (
        row.job,
        f"{figure(row.ours)} {row.unit}",
        f"{figure(row.baseline)}, {row.against}",
        f"{figure(row.ratio)}×",
    )
    return f"| {' | '.join(cells)} | {verdict} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", default=MODULES, metavar="MODULE", help=", ".join(MODULES))
    parser.add_argument("--wide", action="store_true", help="time every other path, not the headline jobs")
    arguments = parser.parse_args()
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
    print("| Job | tdstream | Baseline | Ratio | Target |\n|---|---|---|---|---|")
    for name in arguments.modules:
        module = import_module(f"benchmarks.{name}")
        for row in module.wide() if arguments.wide else module.run():
            print(line(row), flush=True)


if __name__ == "__main__":
    main()
