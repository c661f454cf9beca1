"""What commands print: data on stdout; remarks, progress, logs and errors on stderr."""

import itertools
import logging
import math
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import click

from tdstream.errors import TdstreamError

_FEWEST_DIGITS = 6
_MOST_WHOLE_DIGITS = 12
_ROUNDING = 1e-9  # of its size: an interval narrower than this is only rounding


def print_json(data: Any) -> None:
    """Prints one line of JSON, from arrays and dataclasses too. NaN and infinity become null."""
    import orjson

    click.echo(orjson.dumps(data, default=lambda array: array.tolist(), option=orjson.OPT_NON_STR_KEYS))


def cell(value: Any) -> str:
    """A value as people read it. Control characters in text are spelled out, so that they cannot drive a terminal."""
    if isinstance(value, str):
        return value if value.isprintable() else repr(value)[1:-1]
    if isinstance(value, float):
        return "no data" if math.isnan(value) else f"{value:.6g}"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else cell(str(value))


def figure(value: float | None, low: float | None = None, high: float | None = None) -> str:
    """A number with six digits at least, all of its whole part, and enough to show two of an interval's width."""
    if value is None or not value or not math.isfinite(value):
        return cell(value)
    whole = _magnitude(value) + 1
    digits = max(_FEWEST_DIGITS, whole * (whole <= _MOST_WHOLE_DIGITS))
    if low is not None and high is not None and math.inf > high - low > _ROUNDING * abs(value):
        digits = max(digits, whole - _magnitude(high - low) + 1)
    return f"{value:.{digits}g}"


def figures(value: float | None, low: float | None, high: float | None) -> list[str]:
    """A value and its bounds, each as a `figure`."""
    return [figure(each, low, high) for each in (value, low, high)]


def _magnitude(number: float) -> int:
    return math.floor(math.log10(abs(number)))


def counted(count: int, one: str, many: str | None = None) -> str:
    """A count with its noun, such as "1 entry" or "2,000 entries"."""
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def span(seconds: float) -> str:
    """A length of time, in its most natural unit."""
    for unit, length in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(0, seconds):.1f} s"


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int = 1) -> str:
    """Aligned columns, the first `text_columns` to the left. Unlike rich's, it never cuts a cell to fit the screen."""
    cells = [cell(value) for row in itertools.chain([headers], rows) for value in row]
    columns = [cells[index :: len(headers)] for index in range(len(headers))]
    layout = "  ".join(
        f"{{:{'<' if index < text_columns else '>'}{max(map(len, column))}}}" for index, column in enumerate(columns)
    )
    heading, *body = map(str.rstrip, map(layout.format, *columns))
    return "\n".join([click.style(heading, bold=True), *body])


def print_table(headers: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int = 1) -> None:
    """Prints a `table`."""
    click.echo(table(headers, rows, text_columns))


def note(message: str) -> None:
    """A remark for the person, on stderr so that piped data stays clean."""
    click.echo(message, err=True)


@contextmanager
def progress(description: str, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """A bar on stderr, when that is a terminal. Yields `advance(amount)`."""
    if not sys.stderr.isatty():
        yield lambda _amount: None
        return
    from rich import progress as bars
    from rich.console import Console

    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(text_format_no_percentage="{task.fields[count]}"),
        bars.TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as display:
        task = display.add_task(description, total=total, count="")
        yield lambda amount: display.update(task, advance=amount, count=f"{display.tasks[0].completed + amount:,.0f}")


@contextmanager
def watch_count(description: str, count: Callable[[], int]) -> Iterator[None]:
    """A progress bar that polls `count`, for work that cannot call `advance`."""
    done = threading.Event()

    def follow(advance: Callable[[float], None]) -> None:
        shown = 0
        while not done.wait(0.2):
            previous, shown = shown, count()
            advance(shown - previous)

    with progress(description) as advance:
        threading.Thread(target=follow, args=[advance], daemon=True).start()
        try:
            yield
        finally:
            done.set()


class _CurrentStderr:
    """A progress bar replaces sys.stderr while it is shown, to keep log lines above itself."""

    def write(self, text: str) -> None:
        sys.stderr.write(text)


def log_to_stderr() -> None:
    """Shows tdstream's log, for commands that keep running."""
    logging.basicConfig(
        stream=_CurrentStderr(), format="%(asctime)s %(levelname)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S"
    )
    logging.getLogger("tdstream").setLevel(logging.INFO)


@contextmanager
def errors_as_lines() -> Iterator[None]:
    """Our own errors, the file system's and a missing library end the command with one line and status 1."""
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly, as `| head` expects
    except ModuleNotFoundError as error:  # as on a simulator's machine
        raise click.ClickException(
            f"this needs {error.name}; install tdstream in full, with `pip install .`"
        ) from error
    except (TdstreamError, OSError) as error:
        message = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and error.filename else str(error)
        raise click.ClickException(cell(" ".join(message.splitlines()))) from error
