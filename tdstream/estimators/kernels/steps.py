"""Joins a batch to the lanes that earlier batches left open, and works out each row's factors."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.estimators.kernels.jit import GOLDEN, kernel, leaf, part, unsigned
from tdstream.estimators.kernels.links import Links

LANE = np.dtype(
    [
        ("label", "<i8"),
        ("expected", "<u8"),  # fingerprint of the last next_state
        ("used", "<i8"),  # the clock at its last row
        ("block", "<i8"),  # rows that it may still give to its group
        ("origin", "<i8"),  # the origin of the weights in its trace
        ("reach", "<f8"),  # the product of importance ratios in its trace, at most
        ("group", "u1"),
        ("open", "?"),
        ("changed", "?"),
    ],
    align=True,
)
PROGRESS = np.dtype(
    [
        *[(count, "<i8") for count in ("transitions", "episodes", "terminations", "cuts", "evicted", "clipped")],
        ("origin", "<i8"),  # the clock at which a row weighs 1; later rows weigh more, instead of old ones less
        ("turn", "<i8"),  # the group that new episodes join
        ("turn_ends", "<i8"),
        ("off_policy", "<i8"),  # rows whose ratio was not 1
        ("ratio_sum", "<f8"),
        ("ratio_square_sum", "<f8"),
    ]
)
_GREATEST_REACH = 1e30  # a trace is cut here, well before it could overflow the sums


class Steps(NamedTuple):
    """With c the trace carried into a row: z = keep·c + gain·φ, and discount·z is carried on."""

    slots: Array  # (L,) where each lane keeps its trace
    discount: Floats
    keep: Floats
    gain: Floats
    group: Array


class Rules(NamedTuple):
    gamma: float
    lam: float
    half_life: float  # infinite for no forgetting
    groups: int


@kernel
def claim_slots(lanes: Array, slot_of: Any, progress: Any, links: Links, states: Floats, cursor: int) -> Array:
    """Find or open each lane of the batch. `lanes` must have room; free slots are sought from `cursor` on."""
    slots = np.empty(len(links.first), np.uint32)
    for index, label in enumerate(links.labels):
        row = links.first[index]
        if label in slot_of:
            slots[index] = slot_of[label]
            links.starts[row] = lanes[slots[index]].expected != _fingerprint(states, row)
            progress[0].cuts += links.starts[row]
            continue
        while lanes[cursor].open:
            cursor = (cursor + 1) % len(lanes)
        slots[index] = slot_of[label] = cursor
        lanes[cursor].label, lanes[cursor].open, links.starts[row] = label, True, True
    return slots


@kernel
def advance(
    lanes: Array,
    progress: Any,
    rules: Rules,
    links: Links,
    slots: Array,
    ended: Array,
    durations: Floats,
    ratios: Floats,
) -> Steps:
    """`ended` marks terminations. `durations` and `ratios` are empty if they are all 1."""
    count, tally = len(ended), progress[0]
    discount, keep, gain = np.empty(count), np.full(count, rules.lam), np.ones(count)
    episodes = terminations = 0
    for row in range(count):
        discount[row] = 0.0 if ended[row] else rules.gamma
        episodes += links.ends[row]
        terminations += ended[row]
    for row in range(len(durations)):
        discount[row] = 0.0 if ended[row] else rules.gamma ** durations[row]
    steps = Steps(slots, discount, keep, gain, np.zeros(count, np.uint8))
    if len(ratios):
        _weigh_by_ratios(lanes, tally, links, steps, ratios)
    else:
        tally.ratio_sum += count
        tally.ratio_square_sum += count
    for row in range(count):
        keep[row] = 0.0 if links.starts[row] else keep[row]
    if rules.half_life < np.inf:
        _weigh_by_age(lanes, tally, rules, links, steps)
    if rules.groups > 1:
        _assign_groups(lanes, tally, rules, links, steps)
    tally.transitions += count
    tally.episodes += episodes
    tally.terminations += terminations
    tally.cuts += links.cuts
    return steps


@leaf
def _weigh_by_ratios(lanes: Array, tally: Any, links: Links, steps: Steps, ratios: Floats) -> None:
    for row in range(len(ratios)):
        lane, ratio = lanes[steps.slots[links.lane[row]]], ratios[row]
        carried = 0.0 if links.starts[row] else steps.keep[row] * lane.reach
        if carried > _GREATEST_REACH:
            links.starts[row], carried = True, 0.0
            tally.cuts += 1
        lane.reach = steps.discount[row] * ratio * max(carried, 1.0)
        steps.keep[row] *= ratio
        steps.gain[row] = ratio
        tally.off_policy += ratio != 1
        tally.ratio_sum += ratio
        tally.ratio_square_sum += ratio * ratio


@leaf
def _weigh_by_age(lanes: Array, tally: Any, rules: Rules, links: Links, steps: Steps) -> None:
    weight, growth = 2.0 ** ((tally.transitions - tally.origin) / rules.half_life), 2.0 ** (1 / rules.half_life)
    for row in range(len(steps.gain)):
        weight *= growth
        steps.gain[row] *= weight
    for index in range(len(steps.slots)):
        lane = lanes[steps.slots[index]]
        steps.keep[links.first[index]] *= 2.0 ** ((lane.origin - tally.origin) / rules.half_life)
        lane.origin = tally.origin


@leaf
def _assign_groups(lanes: Array, tally: Any, rules: Rules, links: Links, steps: Steps) -> None:
    """Groups take turns to receive new episodes; a very long episode is dealt out in blocks.

    Turns and blocks lengthen as data grows, which keeps neighbours together and the groups about equal.
    """
    row, count = 0, len(steps.group)
    while row < count:
        number = links.lane[row]
        lane = lanes[steps.slots[number]]
        if links.starts[row] or lane.block <= 0:
            clock = tally.transitions + row
            memory = int(min(clock, 8 * rules.half_life, 2.0**26))
            if clock >= tally.turn_ends:
                tally.turn, tally.turn_ends = (tally.turn + 1) % rules.groups, clock + min(memory // 256, 65_536)
            lane.group, lane.block = tally.turn, max(memory // 64, int(min(256, rules.half_life / 4)))
        end, limit = row + 1, min(count, row + max(1, lane.block))
        while end < limit and links.lane[unsigned(end)] == number and not links.starts[unsigned(end)]:
            end += 1
        groups, group = steps.group[row:end], lane.group
        for place in range(len(groups)):
            groups[place] = group
        lane.block -= end - row
        row = end


@kernel
def release_slots(
    lanes: Array, slot_of: Any, traces: Any, clock: int, links: Links, slots: Array, ends: Floats
) -> None:
    """Close the lanes whose last row ended an episode, and note what the others expect next (`ends` is next_state)."""
    for index, slot in enumerate(slots):
        lane, row = lanes[slot], links.last[index]
        lane.used, lane.changed = clock - len(links.lane) + row, True
        if links.ends[row]:
            close_slot(lanes, slot_of, traces, slot)
        else:
            lane.expected = _fingerprint(ends, row)


@part
def close_slot(lanes: Array, slot_of: Any, traces: Any, slot: int) -> None:
    lane = lanes[slot]
    if lane.open:
        del slot_of[lane.label]
    lane.open, lane.changed, lane.reach = False, True, 0.0
    if len(traces[slot]):
        traces[slot] = np.empty(0)


@leaf
def _fingerprint(states: Floats, row: int) -> np.uint64:
    mark = np.uint64(0)
    for place in range(states.shape[1]):
        bits = np.float64(states[row, place]).view(np.uint64)
        bits = bits if bits << np.uint64(1) else np.uint64(0)  # -0.0 equals 0.0
        mark = (mark ^ bits) * GOLDEN
        mark ^= mark >> np.uint64(32)
        mark *= GOLDEN
    return mark
