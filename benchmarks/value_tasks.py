"""Prediction tasks whose true values come from rollouts. Defaults are fixed on `TUNING`, and never on `UNTOUCHED`.

A task's `step` changes a hidden state in place, and returns the reward and whether the episode ended.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numba import njit
from numpy.random import normal, random

QUERIES, ROLLOUTS = 400, 4000


@dataclass(frozen=True)
class Task:
    about: str
    start: Callable  # (n, rng) -> (n, h) hidden states
    step: Callable
    observe: Callable  # (hidden, rng) -> columns
    gamma: float
    rows: int
    length: int  # a trajectory is cut off after so many steps
    blur: float = 0.0  # the noise through which standard normal hidden states are seen, if they are not seen exactly

    def log(self, seed, rows=None):
        """Columns of the states, of the next states, and the rest."""
        rng, rows = np.random.default_rng(seed), rows or self.rows
        starts = self.start(rows // min(self.length, 4), rng)
        path, before, reward, ended, lane = _simulate(self.step, starts, rows, self.length, seed)
        seen = self.observe(path + self.blur * rng.normal(size=path.shape), rng)
        states, following = ({name: column[before + ahead] for name, column in seen.items()} for ahead in (0, 1))
        return states, following, {"reward": reward, "terminated": ended, "trajectory": lane}

    def truth(self):
        """States as a log holds them, their values, and the variance that the rollouts leave in those."""
        rng = np.random.default_rng(999)
        path, before, *_ = _simulate(self.step, self.start(100_000, rng), 400_000, self.length, 999)
        hidden = path[rng.choice(before, QUERIES)]
        hidden += self.blur * rng.normal(size=hidden.shape)
        trust = 1 / (1 + self.blur**2)
        values, variances = _roll_out(self.step, trust * hidden, np.sqrt(1 - trust), self.gamma, ROLLOUTS)
        return self.observe(hidden, rng), values, variances


@njit
def _simulate(step, starts, rows, length, seed):
    np.random.seed(seed)
    path, before = np.empty((rows + len(starts), starts.shape[1])), np.empty(rows, np.int64)
    reward, ended, lane = np.empty(rows), np.zeros(rows, np.bool_), np.empty(rows, np.int64)
    row = place = 0
    for number in range(len(starts)):
        state = starts[number].copy()
        for _ in range(min(length, rows - row)):
            path[place], before[row], lane[row] = state, place, number
            reward[row], ended[row] = step(state)
            row, place = row + 1, place + 1
            if ended[row - 1]:
                break
        path[place] = state
        place += 1
        if row == rows:
            break
    assert row == rows
    return path[:place], before, reward, ended, lane


@njit
def _roll_out(step, states, spread, gamma, rollouts):
    np.random.seed(0)
    returns, state = np.zeros((len(states), rollouts)), np.empty(states.shape[1])
    for query in range(len(states)):
        for rollout in range(rollouts):
            for place in range(len(state)):
                state[place] = states[query, place] + (spread * normal() if spread else 0.0)
            discount, ended = 1.0, False
            while not ended:
                reward, ended = step(state)
                returns[query, rollout] += discount * reward
                if discount > 0.1:
                    discount *= gamma
                else:  # from here the discount is a chance of stopping, which leaves the mean as it is
                    ended |= random() > gamma
    means = returns.sum(axis=1) / rollouts
    return means, ((returns**2).sum(axis=1) / rollouts - means**2) / rollouts


@njit
def _drift(value, keep):
    return keep * value + np.sqrt(1 - keep * keep) * normal()


@njit
def _chance(odds):
    return random() * (1 + np.exp(-odds)) < 1


def _zipf(count, labels, rng):
    weights = 1 / np.arange(5, labels + 5)
    return rng.choice(labels, count, p=weights / weights.sum())


def _named(prefix, numbers):
    return np.array([f"{prefix}{number}" for number in range(int(numbers.max()) + 1)], object)[numbers.astype(int)]


def _raw_units(signals, distractors, keep, rng):
    """The signals among other slow sensors, each with a scale and an offset of its own."""
    from scipy.signal import lfilter

    noise = rng.normal(size=(distractors, len(signals) + 200)) * np.sqrt(1 - keep**2)
    others = lfilter([1], [1, -keep], noise)[:, 200:] if len(signals) > QUERIES else noise[:, 200:] / noise.std()
    table, fixed = np.vstack([signals.T, others]), np.random.default_rng(5)
    scales, order = 10 ** fixed.uniform(-2, 4, len(table)), fixed.permutation(len(table))
    return {f"sensor_{k}": (table[order[k]] + fixed.uniform(-30, 30)) * scales[k] for k in range(len(table))}


# Members: tier, engagement, town, age (0 where it was not given), months, channel.
_TOWNS = np.random.default_rng(1).normal(0, 0.35, 1500)


def _members(count, rng):
    age = np.where(rng.random(count) < 0.2, 0, rng.integers(18, 80, count))
    columns = rng.choice(3, count, p=[0.5, 0.3, 0.2]), rng.normal(size=count), _zipf(count, len(_TOWNS), rng), age
    return np.column_stack([*columns, rng.integers(0, 24, count), rng.integers(0, 6, count)]).astype(float)


@njit
def _member_month(s):
    tier, use, age = s[0], s[1], s[3]
    paid = 8 + 5 * tier + 2 * tier * tier + (10 * np.exp(0.5 * normal()) if _chance(use - 1.5) else 0.0)
    restless = 0.6 if age == 0 else 0.8 * np.exp(-(age - 18) / 12)
    left = _chance(-4.2 - (0.5 + 0.3 * tier) * use + _TOWNS[int(s[2])] + restless + 0.9 * np.exp(-s[4] / 5))
    if random() < 0.04:
        s[0] = min(2, tier + 1) if use > 0.5 else max(0, tier - 1) if use < -0.5 else tier
    s[1], s[4] = _drift(use, 0.9), s[4] + 1
    return paid, left


def _member_columns(s, _):
    return {
        "tier": np.array(["basic", "plus", "family"], object)[s[:, 0].astype(int)],
        "minutes": np.round(300 * np.exp(s[:, 1])),
        "town": _named("town ", s[:, 2]),
        "age": np.where(s[:, 3] > 0, s[:, 3], np.nan),
        "months": s[:, 4],
        "channel": _named("channel ", s[:, 5]),
    }


@njit
def _tandem_event(s):
    """Three queues in a row. A full one blocks the one before it, and a job that is turned away costs 30."""
    cost, event = s[0] + 1.5 * s[1] + 2 * s[2], random()
    if event < 0.235:
        cost, s[0] = cost + 30 * (s[0] == 20), min(20, s[0] + 1)
    else:
        queue = min(2, int((event - 0.235) / 0.255))
        if s[queue] > 0 and (queue == 2 or s[queue + 1] < 12):
            s[queue] -= 1
            if queue < 2:
                s[queue + 1] += 1
    return -cost, False


@njit
def _plant_minute(s):
    reward = 2 * np.exp(-(s[0] ** 2)) + np.tanh(s[1]) * s[2] - 1.5 * (s[1] > 1) + normal()
    s[0], s[1], s[2] = _drift(s[0], 0.97), _drift(s[1], 0.95), _drift(s[2], 0.98)
    return reward, False


@njit
def _process_minute(s):
    reward = s[0] + 0.6 * s[1] ** 2 + np.sin(s[0] + s[2]) + 0.5 * normal()
    s[0], s[1], s[2] = _drift(s[0], 0.96), _drift(s[1], 0.96), _drift(s[2], 0.9)
    return reward, False


@njit
def mountain_car(s, action):
    """The equations of Gymnasium's MountainCar-v0."""
    s[1] = min(0.07, max(-0.07, s[1] + (action - 1) * 0.001 - 0.0025 * np.cos(3 * s[0])))
    s[0] = min(0.6, max(-1.2, s[0] + s[1]))
    s[1] = 0.0 if s[0] == -1.2 and s[1] < 0 else s[1]
    return -1.0, s[0] >= 0.5 and s[1] >= 0


@njit
def _swing(s):
    return mountain_car(s, int(3 * random()) if random() < 0.4 else 2 * int(s[1] >= 0))


@njit
def cart_pole(s, action):
    """The equations of Gymnasium's CartPole-v1."""
    cos, sin = np.cos(s[2]), np.sin(s[2])
    push = (20 * action - 10 + 0.05 * s[3] ** 2 * sin) / 1.1
    turn = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    s[0], s[1] = s[0] + 0.02 * s[1], s[1] + 0.02 * (push - 0.05 * turn * cos / 1.1)
    s[2], s[3] = s[2] + 0.02 * s[3], s[3] + 0.02 * turn
    return 1.0, abs(s[0]) > 2.4 or abs(s[2]) > np.radians(12)


@njit
def _balance(s):
    return cart_pole(s, int(2 * random()) if random() < 0.6 else int(s[2] + 0.3 * s[3] > 0))


# Credit cards: product, use of the limit, months overdue, income (0 where unknown), branch, limit.
_BRANCHES = np.random.default_rng(2).normal(0, 0.3, 300)


def _cards(count, rng):
    income = np.where(rng.random(count) < 0.3, 0, np.round(np.exp(rng.normal(10.6, 0.6, count)), -2))
    columns = rng.integers(0, 4, count), rng.beta(1.5, 3, count), np.zeros(count), income
    limit = np.round(np.exp(rng.normal(8, 0.5, count)), -2)
    return np.column_stack([*columns, _zipf(count, len(_BRANCHES), rng), limit])


@njit
def _card_month(s):
    balance, strain = s[1] * s[5], 0.4 if s[3] == 0 else 0.7 * np.log(12 * s[5] / s[3])
    if s[2] == 3:
        return -0.4 * balance, True
    earned = (0.012 + 0.004 * s[0]) * balance + 5 * (s[0] == 3)
    s[2] = s[2] + 1 if _chance(-4 + 2 * s[1] + strain + _BRANCHES[int(s[4])] + 2.5 * (s[2] > 0)) else 0
    s[1] = min(1, max(0, s[1] + 0.05 * (0.35 - s[1]) + 0.07 * normal()))
    return earned, random() < (0.03 if s[1] < 0.1 else 0.004)


def _card_columns(s, _):
    return {
        "product": _named("card ", s[:, 0]),
        "balance": s[:, 1] * s[:, 5],
        "overdue": s[:, 2],
        "income": np.where(s[:, 3] > 0, s[:, 3], np.nan),
        "branch": _named("branch ", s[:, 4]),
        "limit": s[:, 5],
    }


@njit
def _attack(s):
    """A ball at x and y on a pitch of 105 by 68, under some pressure. About one row in 200 is a goal."""
    distance = np.hypot(105 - s[0], s[1] - 34)
    if _chance(2.5 - distance / 5):
        return 1.0 * _chance(-0.5 - distance / 9 - 0.5 * s[2]), True
    s[0], s[1] = min(105, max(0, s[0] + 5 + 11 * normal())), min(68, max(0, s[1] + 12 * normal()))
    lost, s[2] = _chance(-2.6 + s[0] / 90 + 0.5 * s[2]), _drift(s[2], 0.6)
    return 0.0, lost


@njit
def _turbine_hour(s):
    """Wind, heat, wear and load. Wear grows with heat and load, and a breakdown ends the run."""
    power = min(1.5, max(0.0, s[0] + 1)) ** 2 * (1 - 0.4 * s[2])
    broke = _chance(-8 + 5 * s[2] + 0.8 * max(0.0, s[1] + 0.5 * s[3]))
    s[2] = min(1.5, s[2] + 0.004 * random() * np.exp(0.6 * s[1] + 0.4 * s[3]))
    s[1] = 0.93 * s[1] + 0.06 * (power - 1) + 0.3 * normal()
    s[0], s[3] = _drift(s[0], 0.96), _drift(s[3], 0.9)
    return power - 30 * broke, broke


@njit
def _call_minute(s):
    """Calls in the system, agents on duty, and the demand."""
    waiting, event = max(0.0, s[0] - s[1]), random() * 12
    arriving, served = 2.6 * np.exp(0.3 * s[2]), 0.6 * min(s[0], s[1])
    s[0] += 1 if event < arriving else -1 if event < arriving + served + 0.15 * waiting else 0
    s[2] = _drift(s[2], 0.98)
    return -waiting - 0.3 * s[1], False


def _visitors(count, rng):
    return np.column_stack([np.zeros((count, 2)), rng.normal(size=count), rng.integers(0, 3, count), np.zeros(count)])


@njit
def _page_view(s):
    """The page, the basket, the interest, the device and the pages seen. About one row in 300 is a sale."""
    if s[0] == 3 and _chance(-1 + 0.8 * s[2] - 0.6 * s[3] - s[1] / 150):
        return s[1], True
    if s[0] == 2 and _chance(-2 + 0.7 * s[2]):
        s[1] += np.round(25 * np.exp(0.6 * normal()))
    s[0] = 3 if s[1] > 0 and random() < 0.2 else 2 if _chance(0.5 * s[2] - 1.5 * (s[0] == 0)) else 1
    s[2], s[4] = _drift(s[2], 0.93), s[4] + 1
    return 0.0, _chance(-2 - 0.5 * s[2] + 0.2 * s[3] + 0.02 * s[4])


def _visit_columns(s, _):
    dwell = 20 * np.exp(0.8 * s[:, 2])
    return {
        "page": _named("page ", s[:, 0]),
        "basket": s[:, 1],
        "dwell": dwell,
        "device": _named("device ", s[:, 3]),
        "seen": s[:, 4],
    }


@njit
def _depot_week(s):
    """An order takes two weeks, and demand that cannot be met is lost."""
    demand = np.random.poisson(12 + 7 * np.sin(2 * np.pi * s[3] / 52))
    sold = min(s[0], demand)
    left = s[0] - sold + s[1]
    order = 70 - left - s[2] if left + s[2] < 30 else 0.0
    s[0], s[1], s[2], s[3] = left, s[2], order, (s[3] + 1) % 52
    return 5 * sold - 2 * order - 20 * (order > 0) - 0.2 * left - 4 * (demand - sold), False


def _normals(width):
    return lambda count, rng: rng.normal(size=(count, width))


def _uniform(low, high):
    return lambda count, rng: rng.uniform(low, high, (count, len(low)))


def _plain(*names):
    return lambda s, _: dict(zip(names, np.ascontiguousarray(s.T), strict=True))


TUNING = {
    "members": Task(
        "customers; labels, gaps, most still active", _members, _member_month, _member_columns, 0.97, 100_000, 14
    ),
    "tandem": Task(
        "three queues in a row",
        lambda n, rng: rng.integers(0, 8, (n, 3)).astype(float),
        _tandem_event,
        _plain("first", "second", "third"),
        0.98,
        100_000,
        5000,
    ),
    "plant": Task(
        "40 sensors in raw units, of which 3 matter",
        _normals(3),
        _plant_minute,
        lambda s, rng: _raw_units(s, 37, 0.9, rng),
        0.95,
        100_000,
        500,
    ),
    "blurred": Task(
        "noisy readings, not Markov", _normals(3), _process_minute, _plain("a", "b", "c"), 0.95, 100_000, 500, 0.7
    ),
    "mountain car": Task(
        "Gymnasium dynamics", _uniform([-0.6, 0], [-0.4, 0]), _swing, _plain("position", "velocity"), 0.99, 100_000, 200
    ),
    "attacks": Task(
        "rare rewards", _uniform([5, 0, -1], [70, 68, 1]), _attack, _plain("x", "y", "pressure"), 1.0, 100_000, 100
    ),
}
UNTOUCHED = {
    "cards": Task("customers; labels, gaps, rare large losses", _cards, _card_month, _card_columns, 0.98, 100_000, 18),
    "cart pole": Task(
        "Gymnasium dynamics",
        _uniform([-0.05] * 4, [0.05] * 4),
        _balance,
        _plain("x", "speed", "angle", "spin"),
        0.98,
        100_000,
        500,
    ),
    "visits": Task("rare rewards; labels", _visitors, _page_view, _visit_columns, 1.0, 100_000, 200),
    "depot": Task(
        "stock that is ordered ahead, with seasons",
        lambda n, rng: rng.integers(0, [60, 1, 1, 52], (n, 4)).astype(float),
        _depot_week,
        _plain("stock", "due", "ordered", "week"),
        0.95,
        100_000,
        260,
    ),
    "turbines": Task(
        "2,000,000 rows of 12 sensors, of which 4 matter",
        _uniform([-1, -1, 0, -1], [1, 1, 0.3, 1]),
        _turbine_hour,
        lambda s, rng: _raw_units(s, 8, 0.95, rng),
        0.98,
        2_000_000,
        1000,
    ),
    "calls": Task(
        "2,000 rows of a call centre's queue",
        lambda n, rng: np.column_stack([rng.integers(0, 10, n), rng.integers(3, 7, n), rng.normal(size=n)]),
        _call_minute,
        _plain("calls", "agents", "demand"),
        0.95,
        2000,
        50,
    ),
}
