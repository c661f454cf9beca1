"""python -m benchmarks [MODULE...] [--wide] [--threads N]: prints tdstream beside its baselines."""

import argparse
import os
import platform
from importlib import import_module

from threadpoolctl import threadpool_limits

from benchmarks.harness import Row

MODULES = ("waiting", "estimators", "service", "files", "web", "commands", "simulators")


def figure(rate: float, unit: str = "") -> str:
    """Whole runs read better as times, and peaks of memory as sizes."""
    if unit == "runs/s":
        size, name = next(each for each in ((1, "s"), (1e-3, "ms"), (0, "µs")) if 1 / rate >= each[0])
        return f"{1 / rate / (size or 1e-6):.3g} {name}"
    if unit == "runs/GB":
        return f"{1000 / rate:.3g} MB"
    size, suffix = next(each for each in ((1e9, "G"), (1e6, "M"), (1e3, "k"), (0, "")) if rate >= 0.9995 * each[0])
    return f"{rate / (size or 1):.3g}{suffix} {unit}".strip()


def line(row: Row) -> str:
    verdict = "" if row.target is None else f"{row.target:.3g}× {'met' if row.ratio >= row.target else 'missed'}"
    cells = (
        row.job,
        figure(row.ours, row.unit),
        f"{figure(row.baseline, row.unit).removesuffix(' ' + row.unit)}, {row.against}",
        f"{figure(row.ratio)}×",
    )
    return f"| {' | '.join(cells)} | {verdict} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modules", nargs="*", default=MODULES, metavar="MODULE", help=", ".join(MODULES))
    parser.add_argument("--wide", action="store_true", help="time every other path, not the headline jobs")
    parser.add_argument("--threads", type=int, help="of BLAS, for us and the baselines; by default its own choice")
    arguments = parser.parse_args()
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
    print("| Job | tdstream | Baseline | Ratio | Target |\n|---|---|---|---|---|")
    for name in arguments.modules:
        module = import_module(f"benchmarks.{name}")
        with threadpool_limits(arguments.threads):
            for row in module.wide() if arguments.wide else module.run():
                print(line(row), flush=True)


if __name__ == "__main__":
    main()
