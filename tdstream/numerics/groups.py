"""Deals rows to the groups of the jackknife."""

from __future__ import annotations

from tdstream.data.numbers import Array
from tdstream.jit import kernel
from tdstream.numerics.links import Links, run_end
from tdstream.numerics.steps import Steps


@kernel
def assign_groups(
    lanes: Array, turn: Array, links: Links, steps: Steps, clock: int, groups: int, half_life: float
) -> None:
    """Groups take turns to receive new episodes; a very long episode is dealt out in blocks.

    `turn` holds the group whose turn it is, and when that ends. Turns and blocks lengthen as data grows.
    """
    row, count = 0, len(steps.group)
    while row < count:
        lane = lanes[steps.slots[links.lane[row]]]
        if links.starts[row] or lane.block <= 0:
            memory = int(min(clock + row, 8 * half_life, 2.0**26))
            if clock + row >= turn[1]:
                turn[0], turn[1] = (turn[0] + 1) % groups, clock + row + min(memory // 256, 65_536)
            lane.group, lane.block = turn[0], max(memory // 64, int(min(256, half_life / 4)))
        end = run_end(links, row, min(count, row + max(1, lane.block)))
        steps.group[row:end] = lane.group
        lane.block -= end - row
        row = end
