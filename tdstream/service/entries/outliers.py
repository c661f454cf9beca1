"""Which writers or periods have rewards that are out of line with the others'."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tdstream.service.entries.census import FEWEST_ROWS, Census, Tally

DEVIATIONS = 6
SMALLEST_EFFECT = 0.05  # of the rewards' own spread: rows are not independent, so their mean's error is understated


def signals_of(census: Census) -> list[str]:
    return [suffix for role, _, suffix in census.columns if role == "reward"]


def writers_of(censuses: Sequence[Census]) -> tuple[dict[str, Tally], dict[str, str]]:
    """Each writer's tally over the shards, and what is wrong with those that are out of line."""
    writers = merged((name, tally) for census in censuses for name, tally in census.writers.items())
    return writers, out_of_line(writers, signals_of(censuses[0]), 2)


def merged(tallies: Iterator[tuple[Any, Tally]]) -> dict[Any, Tally]:
    found: dict[Any, Tally] = {}
    for key, tally in tallies:
        found.setdefault(key, Tally(tally.first, tally.last)).add(tally)
    return found


def moments(tally: Tally) -> tuple[Any, Any, Any]:
    """The mean, mean size and standard deviation of each signal."""
    mean, size, squares = np.reshape(tally.rewards, (-1, 5)).T[:3]
    return mean, size, np.sqrt(squares / max(1, tally.weighed))


def out_of_line(tallies: dict[Any, Tally], signals: Sequence[str], fewest: int) -> dict[Any, str]:
    """Those whose mean reward, or mean size of reward, is far from the median's, in either kind of figures."""
    sturdy = {key: replace(tally.sturdy or tally, first=tally.first) for key, tally in tallies.items()}
    return _far_from_median(sturdy, signals, fewest) | _far_from_median(tallies, signals, fewest)


def _far_from_median(tallies: dict[Any, Tally], signals: Sequence[str], fewest: int) -> dict[Any, str]:
    """Of two, the one that came first is the standard, unless it has far fewer rows."""
    judged = {key: tally for key, tally in tallies.items() if tally.weighed >= FEWEST_ROWS}
    if len(judged) < fewest:
        return {}
    means, sizes, spreads = np.array(list(map(moments, judged.values()))).swapaxes(0, 1)
    counts = np.array([[tally.weighed] for tally in judged.values()])
    elder = int(np.argmin([tally.first for tally in judged.values()]))
    usual = slice(None) if len(judged) > 2 else [elder if 4 * counts[elder, 0] > counts.max() else 1 - elder]
    spread = np.median(spreads[usual], axis=0)
    noise = np.hypot(np.maximum(spreads, spread) / np.sqrt(counts), spread / np.sqrt(np.median(counts[usual])))
    # Taking any k rows out and leaving n moves a mean by at most √(k/n) deviations. By chance, √k varies by a half.
    huge, doubted = np.array([(tally.huge, tally.doubted) for tally in judged.values()]).T[..., None]
    doubts = (np.sqrt(huge + doubted) + DEVIATIONS / 2 * (huge + doubted > 0)) / np.sqrt(counts - doubted)
    leeway = np.maximum(spreads, spread) * (doubts + doubts[usual].max())
    found = {}
    for what, figures in (("size", sizes), ("value", means)):
        middle = np.median(figures[usual], axis=0)
        scatter = 1.4826 * np.median(abs(figures[usual] - middle), axis=0)  # a standard deviation that ignores outliers
        scale = np.maximum(noise, np.maximum(np.maximum(scatter, SMALLEST_EFFECT * spread), 1e-3 * abs(middle)))
        for place, signal in np.argwhere(abs(figures - middle) > DEVIATIONS * scale + leeway):
            found[list(judged)[place]] = (
                f"has {'a mean' if what == 'value' else 'a mean size of'} reward{signals[signal]} of "
                f"{figures[place, signal]:.4g}, where the others have about {middle[signal]:.4g}"
            )
    return found
