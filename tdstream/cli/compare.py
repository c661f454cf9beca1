"""The `compare` command."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from tdstream.cli import options, output

if TYPE_CHECKING:
    from tdstream.sim.experiments import Experiment

BLUE, ORANGE, GREEN = "#0072b2", "#d55e00", "#009e73"  # distinct to colour-blind readers too
TICKS = [digit * 10.0**power for power in range(-4, 5) for digit in (1, 2, 5)]


@click.command()
@click.option("--out", default="compare.html", type=click.Path(dir_okay=False, path_type=Path), help="The charts.")
@click.option("--runs", default=50, type=click.IntRange(1), metavar="N", help="Runs to average.")
@click.option("--seed", default=0, type=click.IntRange(0), metavar="N", help="Of the episodes.")
@options.json_option
def compare(out: Path, runs: int, seed: int, as_json: bool) -> None:
    """Compare TD and LSTD on the classic problems.

    Prints tables and draws charts: error against episodes on the random walk and on Boyan's chain, and error and time
    against the number of states. It needs no server. An .html file opens offline; .png, .svg and .pdf need Kaleido.
    """
    is_picture = out.suffix.lower() in (".png", ".svg", ".pdf")
    if not (is_picture or out.suffix.lower() == ".html") or not out.parent.is_dir():
        raise click.BadParameter(
            "expected an .html, .png, .svg or .pdf file in a folder that exists", param_hint="--out"
        )
    if is_picture and not find_spec("kaleido"):
        raise click.ClickException("a picture needs Kaleido: pip install kaleido, or write an .html file")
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
    figure = _figure(results, runs)
    if is_picture:
        _save_picture(figure, out)
    else:
        figure.write_html(out, config={"displaylogo": False})
    output.note(f"Drew {out}.")


def _figure(results: Sequence[Experiment], runs: int) -> Any:
    from plotly.subplots import make_subplots

    titles = [result.title for result in results]
    figure = make_subplots(2, 2, subplot_titles=titles, horizontal_spacing=0.09, vertical_spacing=0.14)
    for index, result in enumerate(results):
        place, legend = {"row": 1 + index // 2, "col": 1 + index % 2}, f"legend{index + 2}"
        for name, curve in result.curves.items():
            colour = BLUE if name.startswith("LSTD") else GREEN if "default" in name else ORANGE
            dash = "dash" if "λ=0.1" in name else "dot" if "dense" in name else "solid"
            line = {"color": colour, "dash": dash}
            figure.add_scatter(x=result.x, y=curve, name=name, line=line, legend=legend, **place)
        figure.update_xaxes(type="log", title=result.x_label, tickvals=result.x, **place)
        figure.update_yaxes(type="log", title=result.y_label, tickvals=TICKS, **place)
        axes, at_top = (
            figure.get_subplot(**place),
            result.x_label != "episodes",
        )  # the corner that the curves leave free
        corner = {
            "x": axes.xaxis.domain[0] + 0.005,
            "y": axes.yaxis.domain[at_top],
            "yanchor": "top" if at_top else "bottom",
        }
        figure.update_layout({legend: corner | {"bgcolor": "rgba(0,0,0,0)"}})
    title = f"<b>LSTD and TD on the same episodes, over {runs} runs</b>"
    margin = {"l": 70, "r": 20, "t": 80, "b": 60}
    return figure.update_layout(
        title=title, title_x=0.5, template="simple_white", width=1100, height=790, margin=margin
    )


def _save_picture(figure: Any, path: Path) -> None:
    import kaleido
    from kaleido.errors import ChromeNotFoundError

    try:
        # MathJax would be fetched from another host.
        path.write_bytes(kaleido.calc_fig_sync(figure, {"format": path.suffix[1:].lower()}, kopts={"mathjax": False}))
    except ChromeNotFoundError:
        raise click.ClickException("a picture needs Chrome or Chromium: install one, or write an .html file") from None
