"""The `compare` command."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from tdstream.cli import options, output

if TYPE_CHECKING:
    from tdstream.sim.experiments import Experiment

BLUE, ORANGE, GREEN = "#0072b2", "#d55e00", "#009e73"  # distinct to colour-blind readers too


@click.command()
@click.option("--out", default="compare.png", type=click.Path(dir_okay=False, path_type=Path), help="The picture.")
@click.option("--runs", default=50, type=click.IntRange(1), metavar="N", help="Runs to average.")
@click.option("--seed", default=0, type=click.IntRange(0), metavar="N", help="Of the episodes.")
@options.json_option
def compare(out: Path, runs: int, seed: int, as_json: bool) -> None:
    """Compare TD and LSTD on the classic problems.

    Prints tables and draws a PNG: error against episodes on the random walk and on Boyan's chain, and error and time
    against the number of states. It needs no server.
    """
    if out.suffix.lower() not in (".png", ".svg", ".pdf") or not out.parent.is_dir():
        raise click.BadParameter("expected a .png, .svg or .pdf file in a folder that exists", param_hint="--out")
    from tdstream.sim import experiments

    with output.progress("Comparing", runs) as advance:
        results = experiments.compare(runs, seed, lambda: advance(1))
    if as_json:
        output.print_json(results)
    else:
        for result in results:
            click.echo(f"{result.title}: {result.y_label}")
            columns = ([f"{figure:.4f}" for figure in curve] for curve in result.curves.values())
            output.print_table([result.x_label, *result.curves], zip(result.x, *columns, strict=True), text_columns=0)
            click.echo()
    _draw(results, runs, out)
    output.note(f"Drew {out}.")


def _draw(results: Sequence[Experiment], runs: int, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import LogLocator

    figure = Figure(figsize=(10, 7.2), layout="constrained")
    figure.suptitle(f"LSTD and TD on the same episodes, over {runs} runs", fontweight="bold")
    for axes, result in zip(figure.subplots(2, 2).flat, results, strict=True):
        for name, curve in result.curves.items():
            colour = BLUE if name.startswith("LSTD") else GREEN if "default" in name else ORANGE
            style = "--" if "λ=0.1" in name else ":" if "dense" in name else "-"
            axes.loglog(result.x, curve, style, color=colour, marker=".", label=name)
        axes.set(title=result.title, xlabel=result.x_label, ylabel=result.y_label)
        axes.set_xticks(result.x, map(str, result.x))
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.legend(frameon=False, loc="lower left" if result.x_label == "episodes" else "upper left")
    figure.savefig(path, dpi=110)
