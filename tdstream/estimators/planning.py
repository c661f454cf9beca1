"""Cautious value iteration, for states that move a little and predictably at each step, as a machine's do.

    A_a = regression of r + γV(s') − V(s) on the rows of action a
    V   = regression of max_a [V + A_a − caution × the standard error of A_a]

There an action changes the value by less than any features' own error, and LSPI follows that error. Regressing the
change in V, not V itself, keeps the error the same for every action. The caution keeps the policy where the data is,
as in Jin, Yang and Wang's pessimistic value iteration. Its values are too low, so they only choose the actions,
and give a second opinion on the policy's values.

An action that moves the state far, as a repair does, has no such small change, and r + γV(s') itself is regressed.
The max leaves out an action where the behaviour never takes it.
"""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.data.schema import Schema
from tdstream.estimators.actions import one_hot
from tdstream.estimators.design.bumps import spread_out
from tdstream.estimators.design.columns import inputs_of
from tdstream.estimators.estimate import Policy
from tdstream.features.automatic import Automatic, Basis

CAUTIONS = 1.5, 1.0, 2.0, 0.5  # a stream's successive policies take them in turn, and their returns decide

_MOST_INPUTS, _FEWEST_ROWS, _MOST_ROWS, _FIRST_ROWS, _PROBES = 32, 500, 200_000, 15_000, 4000
_BUMPS, _WIDTH = 384, 2.0
_POWER, _FLOOR = 0.3, 0.003  # of the gradients' outer product
_ACTION_RIDGE, _VALUE_RIDGE, _MOVE_RIDGE, _REWARD_RIDGES = 1.0, 0.03, 0.1, 0.1 * 4.0 ** np.arange(8)
_HORIZONS, _FEWEST_STEPS, _MOST_STEPS = 3, 20, 600
_LITTLE, _UNEXPLAINED = 0.5, 0.25  # of the variance of an input, and of its change in a step
_FAR = 1.0  # the mean square of a step, beside the input's variance
_JOLTS = 0.1  # of the steps
_BLOCK_ROWS = 4096


class Motions(NamedTuple):
    state: Floats
    action: Array
    reward: Floats
    next_state: Floats
    discount: Floats  # 0 at a termination
    weight: Floats
    is_open: Array  # (n, A) the actions that may be chosen in `state`

    def take(self, rows: Array | slice) -> Motions:
        return Motions(*(column[rows] for column in self))


class Motion(Enum):
    OTHER = auto()
    PREDICTABLE = auto()
    PREDICTABLE_BUT_FOR_JOLTS = auto()  # as when a car hits a wall


def plan(moves: Motions, schema: Schema, columns: list[str], caution: float) -> Policy | Motion:
    """A policy if the states move a little and predictably; otherwise, how they do move.

    While nothing tells the actions apart, the policy heads for the states least like those seen, and is "uninformed".
    """
    random, actions = np.random.default_rng(0), schema.actions or 1
    moves = moves.take(random.permutation(np.flatnonzero(moves.weight))[:_MOST_ROWS])
    if np.count_nonzero(moves.discount) < _FEWEST_ROWS or not np.bincount(moves.action, minlength=actions).all():
        return Motion.OTHER
    inputs = inputs_of(moves.state, schema.named.label_places if schema.named else [], [], actions)
    if not 0 < inputs.numeric <= len(inputs) <= _MOST_INPUTS:
        return Motion.OTHER
    ahead = np.where(moves.discount[:, None] > 0, moves.next_state, moves.state)
    weight = moves.weight / moves.weight.mean()
    moves = moves._replace(state=inputs(moves.state), next_state=inputs(ahead), weight=weight)
    first, probes = moves.take(slice(_FIRST_ROWS)), moves.state[: 2 * _PROBES]
    basis = _bumps(probes, np.eye(len(inputs)), random)
    motion = _motion(first.take(np.flatnonzero(first.discount)[:_PROBES]), basis, inputs.numeric)
    if motion is not Motion.PREDICTABLE:
        return motion
    is_uninformed = bool(moves.discount.all() and not np.ptp(moves.reward))
    if is_uninformed:
        distance = np.square(moves.next_state - moves.state.mean(axis=0)).sum(axis=1)
        weights = _action_values(moves._replace(reward=distance), basis, actions, 0)
    else:
        some = first if len(first.reward) == len(moves.reward) else _with_endings(moves)
        basis = _bumps(probes, _metric(basis, _action_values(some, basis, actions, caution), probes[:1000]), random)
        weights = _action_values(moves, basis, actions, caution)
    doubts = {"shares": [0.0] * len(columns)}
    features = Automatic(columns, inputs.arguments, basis.arguments, [], [], {}, doubts)
    facts = {"caution": caution, "outcome": "uninformed" if is_uninformed else "planned"}
    gamma, visited = float(moves.discount.max()), np.ones(weights.size, bool)
    return Policy(features, schema, weights.reshape(-1, 1), visited, "lspi", gamma, len(moves.reward), facts)


def _with_endings(moves: Motions) -> Motions:
    """The first rows, and more endings, which may be few and are all that some tasks reward."""
    is_kept = moves.discount == 0
    is_kept &= is_kept.cumsum() <= _FIRST_ROWS // 100
    is_kept[:_FIRST_ROWS] = True
    return moves.take(is_kept)


def _bumps(x: Floats, directions: Floats, random: np.random.Generator) -> Basis:
    projection = directions / (_WIDTH * np.sqrt(2 * (x @ directions).var(axis=0).sum()) or 1)
    centres = spread_out(x @ projection, min(_BUMPS, len(x) // 4), random)
    return Basis([], projected=np.arange(x.shape[1]), projection=projection, centres=centres)


def _metric(basis: Basis, weights: Floats, x: Floats) -> Floats:
    """Directions that are longer where the value changes faster."""
    values = [(basis(x + step) @ weights.T).max(axis=1) for step in 0.05 * np.eye(x.shape[1] + 1, x.shape[1])]
    gradients = np.array(values[:-1]) - values[-1]
    sizes, directions = np.linalg.eigh(gradients @ gradients.T)
    return np.asarray(directions * (sizes / (sizes.max() or 1) + _FLOOR) ** _POWER)


def _motion(moves: Motions, basis: Basis, numbers: int) -> Motion:
    """Whether most numbers change little in a step, by an amount that the state and the action tell."""
    x, change = moves.state[:, :numbers], (moves.next_state - moves.state)[:, :numbers]
    moving = change.var(axis=0) > 0
    if not moving.any() or np.median(change.var(axis=0)[moving] / x.var(axis=0)[moving].clip(1e-300)) > _LITTLE:
        return Motion.OTHER
    squares, penalty = [], _MOVE_RIDGE * _roughness(basis)
    for action in np.unique(moves.action):
        phi, wanted = basis(moves.state[moves.action == action]), change[moves.action == action]
        weights = np.linalg.solve(phi[::2].T @ phi[::2] + penalty, phi[::2].T @ wanted[::2])
        squares.append(np.square(wanted[1::2] - phi[1::2] @ weights))
    errors, change = np.concatenate(squares)[:, moving], change[:, moving]
    if np.median(errors.sum(axis=0) / (len(x) / 2) / change.var(axis=0)) < _UNEXPLAINED:
        return Motion.PREDICTABLE
    usual = np.square(np.ptp(np.quantile(change, [0.25, 0.75], axis=0), axis=0) / 2)
    is_mostly_told = np.quantile(errors, 1 - _JOLTS, axis=0) < _UNEXPLAINED * usual
    return Motion.PREDICTABLE_BUT_FOR_JOLTS if is_mostly_told.mean() > 0.5 else Motion.OTHER


def _jumps(moves: Motions, actions: int) -> Array:
    """Which actions move an input far that another action moves little."""
    taken, spread = one_hot(moves.action, actions), moves.state.var(axis=0)
    steps = taken.T @ np.square(moves.next_state - moves.state) / taken.sum(axis=0).clip(1)[:, None]
    return np.asarray(((steps > _FAR * spread) & (steps.min(axis=0) < _LITTLE * spread)).any(axis=1))


def _roughness(basis: Basis) -> Floats:
    """With the constant all but free."""
    roughness = basis.roughness()
    roughness[0, 0] = 1e-6
    return roughness


class _Advantage(NamedTuple):
    """One action's: A = reward + change @ V, in weights."""

    reward: Floats
    change: Floats
    inverse: Floats  # of the regression's matrix


def _advantage(moves: Motions, basis: Basis, roughness: Floats, jumps: bool) -> _Advantage:
    gram, change, reward = np.zeros_like(roughness), np.zeros_like(roughness), np.zeros(len(roughness))
    for start in range(0, len(moves.reward), _BLOCK_ROWS):
        block = moves.take(slice(start, start + _BLOCK_ROWS))
        root = np.sqrt(block.weight)
        phi, ahead = basis(block.state), basis(block.next_state)
        phi *= root[:, None]
        ahead *= (root * block.discount)[:, None]
        gram += phi.T @ phi
        change += phi.T @ ahead
        reward += phi.T @ (root * block.reward)
    inverse = np.asarray(np.linalg.inv(gram + _ACTION_RIDGE * roughness), float)
    change = inverse @ change - np.eye(len(gram)) if jumps else inverse @ (change - gram)
    return _Advantage(_smoothed(moves, gram, reward, roughness), change, inverse)


def _smoothed(moves: Motions, gram: Floats, sums: Floats, roughness: Floats) -> Floats:
    """The rewards' regression. They may be noisy where the moves are not, so cross-validation chooses their ridge."""
    squares, rows = moves.weight @ np.square(moves.reward), len(moves.reward)
    best, least = sums, np.inf
    for ridge in _REWARD_RIDGES:
        inverse = np.linalg.inv(gram + ridge * roughness)
        weights = inverse @ sums
        error = (squares - weights @ (2 * sums - gram @ weights)) / max(rows - (inverse * gram).sum(), 1e-9) ** 2
        if error >= least:
            break
        best, least = weights, float(error)
    return best


def _action_values(moves: Motions, basis: Basis, actions: int, caution: float) -> Floats:
    """(A, K) weights, averaged over the last quarter of the steps."""
    offset = moves.reward.mean() * moves.discount.all()  # where nothing ends, an offset must change no action
    scale = np.abs(moves.reward - offset).max() or 1
    moves = moves._replace(reward=(moves.reward - offset) / scale)
    roughness, jumps = _roughness(basis), _jumps(moves.take(slice(_FIRST_ROWS)), actions)
    parts = [_advantage(moves.take(moves.action == each), basis, roughness, jumps[each]) for each in range(actions)]
    reward, change = np.array([part.reward for part in parts]), np.array([part.change for part in parts])

    probes = moves.take(slice(_PROBES))
    phi, ahead = basis(probes.state), basis(probes.next_state) * probes.discount[:, None]
    errors = caution * np.sqrt([np.einsum("nk,nk->n", phi @ part.inverse, phi).clip(0) for part in parts])
    barred = np.where(probes.is_open.T, 0, np.inf)
    # In a basis where the regression is one product, single precision is enough, and twice as fast.
    root = np.linalg.cholesky(phi.T @ phi + _VALUE_RIDGE * roughness)
    unwhiten = np.linalg.inv(root).T
    white = np.ascontiguousarray((phi @ unwhiten).T, np.float32)

    horizon = 1 / max(1 - float(np.quantile(moves.discount, 0.9)), _HORIZONS / _MOST_STEPS)
    steps = max(_FEWEST_STEPS, round(_HORIZONS * horizon))
    low, high = horizon * min(moves.reward.min(), 0), horizon * max(moves.reward.max(), 0)
    values, total, noise = np.zeros(basis.count), np.zeros_like(reward), 0.0
    for step in range(steps):
        q = values + reward + change @ values
        at_probes = (q @ root).astype(np.float32) @ white
        if step % 10 == 0:
            noise = (probes.reward + ahead @ values - at_probes[probes.action, np.arange(len(phi))]).std()
        best = (at_probes - noise * errors - barred).max(axis=0).clip(low, high)
        values = unwhiten @ (white @ best.astype(np.float32))
        total += q * (step >= steps - steps // 4)
    total *= scale / (steps // 4)
    total[:, 0] += offset * horizon
    return total
