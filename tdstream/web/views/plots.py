"""Values along one or two axes, with the rest of the state held; and which axes matter most."""

from collections.abc import Sequence

import numpy as np

from tdstream.data.numbers import Floats
from tdstream.estimators.estimate import Estimate
from tdstream.web.views.answers import MOST_ACTIONS, ROUNDING, Fields, answers, of_signal
from tdstream.web.views.space import MOST_WHOLE_STATES, Cell, Space

MOST_DRIVERS = 24
_CURVE_POINTS, _MAP_SIDE, _DRIVER_POINTS = 301, 61, 61
_MOST_NUMBERS = 120_000  # in a grid, so that wide states and many actions get a coarser one
_SHUFFLED_ROWS, _SHUFFLED_NUMBERS = 512, 20_000_000
_OTHER_STATES = 6

Range = Sequence[float] | None


def grid(space: Space, places: Sequence[int], ranges: Sequence[Range]) -> list[list[Cell]]:
    """The points along each of one or two axes."""
    schema = space.schema
    size = max(schema.width, min(schema.actions or 1, MOST_ACTIONS) * (schema.signals or 1))
    affordable = max(25, _MOST_NUMBERS // size)
    if schema.states:
        affordable = min(affordable, MOST_WHOLE_STATES)
        ranges = [each and np.clip(each, 0, schema.states - 1).tolist() for each in ranges]
    else:
        affordable = min(affordable, _CURVE_POINTS) if len(places) == 1 else min(int(affordable**0.5), _MAP_SIDE)
    return [space.axes[place].points(affordable, each) for place, each in zip(places, ranges, strict=False)]


def states_on(space: Space, places: Sequence[int], points: Sequence[list[Cell]], held: Floats) -> Floats:
    """For each `held` state, the whole grid, with the first axis fastest."""
    columns = np.meshgrid(*(space.numbers(place, cells) for place, cells in zip(places, points, strict=True)))
    states = held.repeat(columns[0].size, axis=0)
    for place, column in zip(places, columns, strict=True):
        states[:, place] = np.tile(column.ravel(), len(held))
    return states


def effects(space: Space, estimate: Estimate, signal: int) -> Floats:
    """For each axis, the mean change in a state's value when it takes that part from another. NaN if unknown."""
    width = len(space.axes)
    states = _within_axes(space, space.sample_for(estimate, np.clip(_SHUFFLED_NUMBERS // width**2, 8, _SHUFFLED_ROWS)))
    if len(states) < 2:
        return np.full(width, np.nan)
    before, found = of_signal(estimate, estimate.value(states), signal), np.zeros(width)
    for place in estimate.features.places or range(width):
        shuffled = states.copy()
        shuffled[:, place] = np.roll(states[:, place], 1)
        changes = abs(of_signal(estimate, estimate.value(shuffled), signal) - before)
        found[place] = np.nan if np.isnan(changes).all() else np.nanmean(changes)
    return np.where(found <= ROUNDING * np.nanmax(abs(before), initial=0), 0, found)


def drivers(space: Space, estimate: Estimate, held: Floats, signal: int) -> list[Fields]:
    """A curve through `held` for each axis, by falling effect. `others` pass through some sampled states instead.

    A number that has gaps in the data ends with a point for a missing one.
    """
    gaps = np.isnan(space.sample_for(estimate, len(space.sample))).sum(axis=0)
    sizes, curves = effects(space, estimate, signal), []
    others = _within_axes(space, space.sample_for(estimate, _OTHER_STATES * (len(space.axes) > 1)))
    for place in np.argsort(-sizes, kind="stable")[:MOST_DRIVERS].tolist():
        if points := space.axes[place].points(_DRIVER_POINTS):
            if gaps[place] and space.axes[place].labels is None:
                points.append(None)
            curve = answers(estimate, states_on(space, [place], [points], held), signal)
            beside = estimate.value(states_on(space, [place], [points], others))
            lines = of_signal(estimate, beside, signal).reshape(len(others), len(points))
            curves.append({"place": place, "effect": sizes[place], "points": points, "others": lines, **curve})
    return curves


def _within_axes(space: Space, states: Floats) -> Floats:
    """So that one wild reading does not pass for an effect."""
    low, high = np.array([(axis.low, axis.high) for axis in space.axes], float).T
    return np.where(states < low, low, np.where(states > high, high, states))
