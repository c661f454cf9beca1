"""Least-squares policy iteration, LSPI: LSTDQ and greedy improvement in turn, on the same samples.

    θ = LSTDQ(π)        π(s) = argmax_a φ(s, a)·θ

Lagoudakis and Parr (2003), "Least-squares policy iteration".
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.data.schema import Schema, schema_of
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError, NoValueError, SpecError
from tdstream.estimators.actions import ActionValues, one_hot
from tdstream.estimators.design.families import AUTO, family_of
from tdstream.estimators.design.sample import Sample
from tdstream.estimators.estimate import Policy
from tdstream.estimators.lstdq import Samples, add_following, add_taken
from tdstream.estimators.model import Model
from tdstream.estimators.options import MOST_ACTIONS, Options
from tdstream.estimators.planning import CAUTIONS, Motion, Motions, plan
from tdstream.features import Features
from tdstream.features.arguments import whole
from tdstream.features.automatic import Automatic
from tdstream.features.base import Rows
from tdstream.jit import kernel
from tdstream.numerics import memory
from tdstream.numerics.chunk import Chunk
from tdstream.numerics.steps import Steps
from tdstream.numerics.sums import Sums

if TYPE_CHECKING:
    from tdstream.numerics.fixed_point import FixedPoint

_UNDECIDED = -1
_TIE = 1e-9  # a smaller gain, beside the values, is rounding, and would flip ties for ever
_SAMPLE_BYTES = 2e9
_COMPARED_STATES = 1000
_PRODUCT_ROWS = 4096
_LONG_RUN, _LAST_ITERATIONS = 20, 3
_VALUE_ITERATIONS, _SETTLED = 1000, 1e-6
_EXPLORING = (
    "nothing was learned, since every reward is the same and no episode has ended: the greedy actions head for states "
    "unlike those seen"
)
_UNCHECKED = (
    "the intervals are unbounded: the states move so little that policy iteration may have followed the features' own "
    "error, and a few of their moves are too abrupt to plan with. Judge the policy by a trial"
)


def lspi(
    batch: Transitions,
    features: Features | str,
    actions: int | Sequence[str],
    gamma: float,
    *,
    start: Policy | None = None,
    **options: Any,
) -> Policy:
    """The best policy that these samples and features give, improved from `start` or from a uniformly random one.

        policy = lspi(samples, Tabular(4), actions=2, gamma=0.9)
        policy.greedy([0, 1, 2, 3])

    The options are `ridge`, `intervals` and `iterations`. `policy.outcome` says how the iteration ended.
    `features` may be "auto", and `actions` a list of names.
    """
    names = tuple(actions) if isinstance(actions, list | tuple) else None
    actions = whole("actions", len(names) if names else actions, most=MOST_ACTIONS)
    if features == AUTO:
        options["schema"] = schema = replace(schema_of(batch), actions=actions, action_names=names)
        features = start.features if start else _automatic(batch, schema, gamma)
    elif names and isinstance(features, Features):
        options["schema"] = replace(features.schema(actions), action_names=names)
    features = cast(Features, features)  # the model refuses anything else
    model = LSPI(features, actions, gamma, **options)
    if start is not None and (start.features.describe(), start.actions) != (features.describe(), actions):
        raise SpecError("start: that policy has other features or actions")
    if isinstance(batch, Transitions):
        what = f"policy iteration on {len(batch):,} samples of {features.count:,} features"
        memory.require(len(batch) * _sample_bytes(features), what)
    model.learn_many(batch)
    return model.estimate(start)


def _automatic(batch: Transitions, schema: Schema, gamma: float) -> Features:
    from tdstream.estimators.design.choices import choose

    return family_of(choose(Sample.of(schema, batch), {"kind": AUTO}, Options(gamma).gamma, 0.0, LSPI, True)[0], schema)


def sample_limit(features: Features) -> int:
    """How many samples policy iteration uses by default, where there are more."""
    return int(_SAMPLE_BYTES // _sample_bytes(features))


def _sample_bytes(features: Features) -> int:
    return 2 * (12 * features.active if features.active else 8 * features.count) + 100


def _next_caution(start: Policy | None) -> float:
    last = start.plan.diagnostics["caution"] if start and start.plan else None
    return CAUTIONS[(CAUTIONS.index(last) + 1) % len(CAUTIONS) if last in CAUTIONS else 0]


class LSPI(Model):
    """Keeps each sample's features. A change of policy redoes only the rows whose next action it changes."""

    algorithm = "lspi"
    takes = ("ridge", "iterations", "intervals", "samples", "autoresets")
    keeps = Sums
    learns_actions = needs_all_samples = True
    uses_ratios = False
    _samples: tuple[Samples, ...] = ()
    _moves: tuple[tuple[Array, ...], ...] = ()  # the first columns of `Motions`; kept only with the automatic features

    def __init__(
        self, features: Features, actions: int, gamma: float, *, schema: Schema | None = None, **options: Any
    ) -> None:
        self._start(features, schema, actions, options | {"gamma": gamma})

    def _check(self, batch: Transitions, schema: Schema | None = None) -> Transitions:
        if (signals := (schema or self.schema).signals or 1) > 1:
            raise InputError(f"policy iteration maximises one reward, not {signals}", column="reward")
        return super()._check(batch, schema)

    def _update(self, chunk: Chunk, steps: Steps) -> None:
        self._samples = (*self._samples, add_taken(self._state, self.features.count, chunk, steps))
        if isinstance(self.features, Automatic):
            states, action = (chunk.states.copy(), chunk.next_states.copy()), self._samples[-1].action
            moves = (states[0], action, chunk.rewards[:, 0].copy(), states[1], steps.discount, steps.gain)
            self._moves = (*self._moves, moves)

    def estimate(self, start: Policy | None = None) -> Policy:
        if not self._sums().mass.any():
            raise InputError("there are no samples to improve a policy on")
        planned: Policy | Motion = Motion.OTHER
        if isinstance(self.features, Automatic) and self.options.ridge != 0:
            mass = self._sums().mass.sum(axis=0)
            known = self._action_values(np.zeros((len(mass), 1)), mass > 0)
            pairs = zip(self._moves, self._samples, strict=True)
            parts = [Motions._make((*own, known.tried(samples.phi))) for own, samples in pairs]
            moves = Motions(*map(np.concatenate, zip(*parts, strict=True)))
            planned = plan(moves, self.schema, self.features.columns, _next_caution(start))
            if isinstance(planned, Policy):
                return self._evaluated(planned, parts, known)
        evaluation = _Evaluation(self._sums().copy(), self._samples)
        first = start.weights if start else self._solved(self._random_policy()).weights.T
        outcome, iterations, solution = self._iterate(evaluation, first, self.options.iterations)
        settled = None
        if outcome == "cycling" or (outcome == "cap" and iterations >= _LONG_RUN):
            settled = self._value_iteration(solution.visited)
            ending, more, solution = self._iterate(evaluation, settled, _LAST_ITERATIONS)
            outcome, iterations, settled = (
                (ending, iterations + more, None) if ending == "converged" else (outcome, iterations, settled)
            )
        if settled is not None:
            evaluation.improve(self._action_values(settled, solution.visited))
            solution = self._solved(evaluation.sums)
        fields: dict[str, Any] = solution.fields() | ({} if settled is None else {"weights": settled})
        notes = []
        if self._are_all_alike(self._action_values(fields["weights"], solution.visited)):
            outcome, cause = "uninformed", "" if self._totals[0].terminations else ", and no episode has ended"
            notes = [
                f"nothing was learned, so the greedy actions are arbitrary: all actions have the same value{cause}"
            ]
        if planned is Motion.PREDICTABLE_BUT_FOR_JOLTS:
            fields["support"] = replace(fields["support"], slack=np.full(1, np.inf))
            notes.append(_UNCHECKED)
        if fields["jackknife"] and fields["jackknife"].is_known:
            fields["cross_fit"] = self._cross_fit(evaluation, solution.visited)
        about = {"outcome": outcome, "iterations": iterations, "terminations": int(self._totals[0].terminations)}
        return Policy(**self._described(fields, **about, **({"notes": notes} if notes else {})))

    def _evaluated(self, planned: Policy, parts: list[Motions], known: ActionValues) -> Policy:
        """With LSTDQ's values of that policy."""
        sums, states = self._sums().copy(), np.concatenate([moves.state for moves in parts])
        for samples, moves in zip(self._samples, parts, strict=True):
            if len(live := np.flatnonzero(samples.pull)):
                q = np.zeros(moves.is_open.shape)
                q[live] = planned.q(moves.next_state[live])
                add_following(sums, samples, live, known.best_tried(samples.next_phi, q)[live], 1.0)
        notes = {"notes": [_EXPLORING]} if planned.outcome == "uninformed" else {}
        policy = Policy(plan=planned, **self._described(self._solved(sums).fields(), outcome=planned.outcome, **notes))
        # The two opinions may agree in a state by chance, so their usual gap is allowed everywhere.
        gaps = policy.terms(states[:: 1 + len(states) // _COMPARED_STATES]).optimism
        assert policy.support and gaps is not None
        slack = np.sqrt(np.square(gaps).mean(axis=0)) + (0 if policy.support.slack is None else policy.support.slack)
        return policy.replace(support=dataclasses.replace(policy.support, slack=slack))

    def _iterate(self, evaluation: _Evaluation, weights: Floats, most: int) -> tuple[str, int, FixedPoint]:
        """Policy iteration, from the greedy policy of `weights`."""
        visited = self._sums().mass.sum(axis=0) > 0
        evaluation.improve(self._action_values(weights, visited))
        tried = {evaluation.fingerprint()}
        while True:
            solution = self._solved(evaluation.sums)
            if len(tried) >= most:
                return "cap", len(tried), solution
            if not evaluation.improve(self._action_values(solution.weights.T, solution.has_value)):
                return "converged", len(tried), solution
            if (fingerprint := evaluation.fingerprint()) in tried:
                return "cycling", len(tried), self._solved(evaluation.sums)
            tried.add(fingerprint)

    def _value_iteration(self, visited: Array) -> Floats:
        """Regress r + γ max Q' on φ, again and again. Its steps are small, so it settles where LSPI's overshoot.

        Before any next action is added, A is the Gram matrix, so one factorisation serves every step.
        """
        regression, (low, high) = self._solved(), self._background().bounds[:, 0]
        weights = regression.weights.T
        for _ in range(_VALUE_ITERATIONS):
            values, later = self._action_values(weights, visited), np.zeros(len(weights))
            for samples in self._samples:
                best = _next_values(values, samples).max(axis=1)
                best = np.clip(np.where(np.isfinite(best), best, np.median(best)), low, high)
                taken = (
                    -samples.pull[:, None]
                    * one_hot(samples.action, self.schema.actions or 1)
                    * np.nan_to_num(best, neginf=0)[:, None]
                )
                later += np.concatenate([samples.phi.total(column, samples.size) for column in taken.T])
            before, weights = weights, (regression.weights + regression.respond(later[None])).T
            if np.abs(weights - before).max() <= _SETTLED * np.abs(weights).max():
                break
        return np.ascontiguousarray(weights)

    def _cross_fit(self, evaluation: _Evaluation, visited: Array) -> Floats | None:
        """The best of noisy action values is too high. Let each half of the data choose, and the other half judge."""
        masses = evaluation.sums.mass.sum(axis=1).cumsum()
        middle = 1 + int(np.abs(masses[:-1] - masses[-1] / 2).argmin())
        halves = slice(middle), slice(middle, None)
        try:
            choosers, judges = [self._solved(evaluation.sums, half).weights[0] for half in halves], []
            for chooser, other in zip(choosers, halves[::-1], strict=True):
                evaluation.improve(self._action_values(chooser[:, None], visited))
                judges.append(self._solved(evaluation.sums, other).weights[0])
        except NoValueError:
            return None
        return np.stack([choosers, judges], axis=1)

    def _are_all_alike(self, values: ActionValues) -> bool:
        first = self._samples[0].phi.take(np.arange(min(100, self._samples[0].phi.length)))  # they mostly settle it
        for phi in first, *(samples.phi for samples in self._samples):
            q = values.of(phi)[:, :, 0]
            if (
                np.fmax.reduce(q, axis=1) - np.fmin.reduce(q, axis=1) > _SETTLED * np.fmax.reduce(abs(q), axis=1)
            ).any():
                return False
        return self.schema.actions != 1

    def _action_values(self, weights: Floats, visited: Array) -> ActionValues:
        return ActionValues(weights, visited, self.schema.actions or 1, self.features.required)

    def _random_policy(self) -> Sums:
        """The random policy reaches an ending if any policy does, so its values exist even with no discount."""
        sums, size, actions = self._sums().copy(), self.features.count, self.schema.actions or 1
        for samples in self._samples:
            live = np.flatnonzero(samples.pull)
            for action in range(1 if sums.dense else actions):
                add_following(sums, samples, live, np.full(len(live), action), 1 / actions)
        if sums.dense:  # every action's block of columns gains the same
            gained = sums.table[:, :size] - self._state.table[:, :size]
            sums.table[:, size : actions * size] += np.tile(gained, (1, actions - 1, 1))
        return sums


class _Evaluation:
    """LSTDQ's sums for a policy, which is held as the action that follows each sample."""

    def __init__(self, sums: Sums, samples: tuple[Samples, ...]) -> None:
        self.sums, self._samples = sums, samples
        self._choices = [np.full(len(each.action), _UNDECIDED) for each in samples]

    def improve(self, values: ActionValues) -> bool:
        """Make every next action greedy. Returns whether any changed."""
        moved = False
        for samples, choices in zip(self._samples, self._choices, strict=True):
            rows, better = _better_actions(_next_values(values, samples), choices, samples.pull)
            if len(rows):
                undone = rows[choices[rows] != _UNDECIDED]
                signs = np.repeat([-1.0, 1.0], [len(undone), len(rows)])
                add_following(self.sums, samples, np.r_[undone, rows], np.r_[choices[undone], better], signs)
                choices[rows], moved = better, True
        return moved

    def fingerprint(self) -> bytes:
        digest = hashlib.sha1(usedforsecurity=False)
        for choices in self._choices:
            digest.update(choices.astype(np.int16).data)
        return digest.digest()


def _next_values(values: ActionValues, samples: Samples) -> Floats:
    """(n, A). One long, thin product would wake BLAS's threads, which then spin and slow all that follows."""
    phi, size = samples.next_phi, _PRODUCT_ROWS
    blocks = (Rows(*(part[start : start + size] for part in phi)) for start in range(0, phi.length, size))
    return np.concatenate([values.of(block, -np.inf)[:, :, 0] for block in blocks])


@kernel
def _better_actions(q: Floats, choices: Array, pull: Floats) -> tuple[Array, Array]:
    """The rows that bootstrap and whose best action beats their present one, and those actions."""
    rows, actions, found = np.empty(len(q), np.int64), np.empty(len(q), np.int64), 0
    for row in range(len(q)):
        best, top = 0, q[row, 0]
        for action in range(1, q.shape[1]):
            best, top = (action if q[row, action] > top else best), max(top, q[row, action])
        gains = choices[row] == _UNDECIDED or top - q[row, choices[row]] > _TIE * abs(top)
        rows[found], actions[found] = row, best
        found += gains & (pull[row] != 0)
    return rows[:found], actions[:found]
