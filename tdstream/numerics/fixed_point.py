"""From the sums to weights: what stands in for features with no data, the default ridge, and the jackknife.

Let c be the weights that give every state the value 1, and τ the value of a typical state. A feature with no data gets
the weight c τ, and the default ridge pulls towards c τ and not towards 0. A constant added to every value then changes
nothing else. τ is the mean of the solution, which is linear in τ, so one more right-hand side settles it.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from tdstream.data.numbers import Array, Floats
from tdstream.errors import NoValueError
from tdstream.numerics.groups import FEWEST_GROUPS
from tdstream.numerics.jackknife import FEWEST_SUPPORT, Jackknife
from tdstream.numerics.layout import DENSE_UP_TO
from tdstream.numerics.observed import Background
from tdstream.numerics.solve import NO_VALUE, System
from tdstream.numerics.sums import Sums
from tdstream.numerics.support import MOSTLY, Support, limits_of
from tdstream.numerics.traps import never_seen_to_end, sort_out

_RIDGE, _RIDGE_OF_MANY_TILES, _MANY = 0.1, 1.0, 2048  # many tiles are thinly visited, and are solved iteratively
_FEWEST_ROWS = 150  # with fewer, an outcome of one row in fifty may well not have come up
_PROBES, _SWAYS = 8, 32
_STILL, _SELDOM = 1.5, 0.3  # features change at most so many times as fast as values fade, which is this slow
_UNSHRUNK = 2.5  # the ridge shrinks the very weights that show how far it may pull
_OUTSIDE_THE_DATA = 5e5  # a state has no value once a millionth of its squared length lies where no data does
_SIGNIFICANT = 4.0
_UNSEEN_EVENTS = 3.7  # so many might have been expected, and none come up, one time in forty
_SURELY_ABSORBING = 1000  # visits


@dataclass(frozen=True)
class Setting:
    """What the solve needs to know beside the sums. Each array has a number for each weight."""

    background: Background
    ridge: float | None
    unit: float  # what the newest row weighs
    half_life: float | None
    block: int  # features for each action
    gamma: float
    lam: float


class FixedPoint:
    """The weights that solve A θ = b, for all groups or `among` some. Vectors are rows."""

    def __init__(self, sums: Sums, setting: Setting, among: slice = slice(None)) -> None:
        self._sums, self._setting = sums, setting
        self.background = background = setting.background
        self._b, self._mass = sums.b[among].sum(axis=0), sums.mass[among].sum(axis=0)
        blocks = len(self._mass) // setting.block
        self.visited = has_data(self._mass, setting)
        matrix, self._by_group = sums.matrices(among)
        self._row_weight = setting.unit * background.mean_weight
        self._known, self._endings = self._sort_out(matrix)
        self._constant = np.zeros(len(self._mass))
        if background.constant is not None and setting.ridge != 0:
            self._constant = np.tile(background.constant, blocks)
        self._shrinks = setting.ridge is None and background.wants_ridge
        self._ridge = np.full(len(self._mass), (setting.ridge or 0) * setting.unit)
        if self._shrinks:
            self._default_ridge = _RIDGE_OF_MANY_TILES if background.is_partition and setting.block > _MANY else _RIDGE
            self._ridge += self._default_ridge * setting.unit * min(1, background.mean_weight)
            if not background.is_partition:  # the constant is a feature of its own, and the ridge settles the others
                self._ridge[self._constant != 0] = 0
                self._known = self.visited.reshape(blocks, -1).any(axis=1).repeat(setting.block)
        self._unknown = ~self._known & ~self._endings
        self.has_value = (self.visited & ~self._unknown) | self._endings
        # One unit of value on the features with no data, which is how they would add to b.
        missing = self._unknown * (self._constant if self._constant.any() else background.feature_share)
        leak: Any = -(matrix @ missing) * self._known if missing.any() else missing
        start, overall = np.zeros(len(self._b)), np.zeros(len(self._mass))
        if self._shrinks or (missing.any() and not background.is_partition):
            overall = matrix @ (self._constant * ~self._endings)
            if (total := self._constant @ overall) > 1e-9 * self._mass @ self._constant**2:
                start = self._b @ self._constant / total  # the best constant value
        # Where the ridge allows it, the solve is for what that constant leaves, so that its tolerance applies to that.
        centred = self._b - np.outer(start, overall) if self._shrinks else self._b
        kind = background.is_table, background.is_undiscounted, self._shrinks
        is_spare = not (background.is_partition or self._shrinks)  # only the others' intervals look at A again
        self._matrix: Any = None if is_spare else matrix
        self._system = System(matrix, centred, self._mass, self._known, self._ridge, *kind, overwrite=is_spare)
        self._unseen = self._follows = self._system.solve_exactly(leak[None])[0] + missing
        if self._shrinks:  # `_follows` is how the weights move with τ
            self._follows = self._unseen + self._system.solve_exactly((self._ridge * self._constant)[None])[0]
        # With no discount, what the ridge holds back never fades, so a value can rest on it as on no data at all.
        self._unseen = self._follows if background.is_undiscounted else self._unseen
        self._follows = self._follows if self._constant.any() else np.zeros(len(self._mass))
        self._mean, self._own_share = self._mean_of_weights()
        rest = self._system.weights @ self._mean + start * (not self._shrinks)
        self._typical = rest + start * self._shrinks
        self.weights = self._system.weights + np.outer(rest, self._follows)
        if self._shrinks:
            self.weights += np.outer(start, self._constant * ~self._endings)

    def respond(self, vectors: Floats) -> Floats:
        """How the weights move when each row of `vectors` is added to b, to a few digits."""
        moves = self._system.solve(vectors)
        return moves + np.outer(moves @ self._mean, self._follows) if self._follows.any() else moves

    def fields(self) -> dict[str, Any]:
        """Those of an estimate."""
        diagnostics = self._system.diagnostics() | {"visited": int(np.count_nonzero(self.visited))}
        trapped = self.visited & self._unknown
        if self._shrinks:
            diagnostics["ridge"] = self._default_ridge
        if trapped.any():
            diagnostics["trapped"] = int(np.count_nonzero(trapped))
        return {
            "weights": np.ascontiguousarray(self.weights.T),
            "visited": self.has_value,
            "jackknife": self._jackknife() if len(self._sums.table) > 1 else None,
            "support": self._support(trapped, diagnostics["rank"]),
            "diagnostics": diagnostics,
        }

    def _sort_out(self, matrix: Any) -> tuple[Array, Array]:
        background, known, endings = self.background, self.visited, np.zeros(len(self.visited), bool)
        if background.is_undiscounted and background.is_table:
            known, endings = sort_out(matrix, self._b, self._mass, self.visited, self._row_weight)
            if not (known.any() or endings.any()) and self._b.any():
                raise NoValueError(NO_VALUE)
        elif background.is_endless and self._b.any():
            raise NoValueError(NO_VALUE)
        return known, endings

    def _mean_of_weights(self) -> tuple[Floats, float]:
        """The vector whose product with the solution for τ = 0 is τ, and how much of τ does not rest on itself."""
        counts = self._known * (1.0 if self._shrinks else self._mass)
        whole = counts @ self._constant
        if not (self.background.is_partition and whole):
            return np.zeros(len(counts)), 1.0
        own = float(whole - counts @ self._follows)
        return (counts / own, float(own / whole)) if own > 1e-9 * whole else (np.zeros(len(counts)), 1.0)

    @cached_property
    def _stays(self) -> Floats:
        """As `Jackknife.stays`. Features that overlap share a row's effect between them."""
        background = self.background
        if background.is_table:
            return np.asarray(1 / self._system.diagonal().clip(1e-12, 1))
        return np.full(len(self._mass), np.sqrt(background.feature_share) if background.is_partition else 1)

    def _jackknife(self) -> Jackknife:
        """Leaving out group g moves the weights by d, where A d = A_g (θ + d) − b_g.

        A group is a small part of A, so iterating that equation with A's own factors soon settles.
        """
        b, mass, background = self._sums.b, self._sums.mass * self.visited, self.background
        shifts = np.zeros(b.shape)
        if background.rows < _FEWEST_ROWS or np.count_nonzero(mass.any(axis=1)) < FEWEST_GROUPS:
            return Jackknife.unknown(shifts.transpose(2, 0, 1), mass.sum(axis=0) / self._row_weight)
        for _ in range(4 if b.shape[2] <= 256 else 1 if self._system.is_iterative else 2):
            pull = self._by_group(self.weights + shifts) - b
            shifts = self.respond(pull.reshape(-1, b.shape[2])).reshape(b.shape)
        visits = mass / self._row_weight
        shifts = np.ascontiguousarray(shifts.transpose(2, 0, 1))
        rows = min(background.rows, (self._setting.half_life or np.inf) / np.log(2))
        leverage = np.array([background.horizon, background.horizon**2]) / rows
        may_end = not background.has_endings and background.latest_block is None
        known = Jackknife.of(
            shifts, visits, self._stays, background.extremes, leverage, may_end, background.latest_block
        )
        return replace(known, sway=self._sway(rows))

    def _sway(self, rows: float) -> Floats | None:
        """As `Jackknife.sway`. Where states hardly change before they end, each rests on the endings seen near it.

        A is then nearly symmetric, and one row moves its own value by φᵀA⁻¹φ times the length of its trace.
        """
        background, kept = self.background, np.flatnonzero(self._known)
        is_local = (background.is_partition or self._shrinks) and not background.is_table
        if not (is_local and background.has_endings and self._constant.any() and 0 < len(kept) <= DENSE_UP_TO):
            return None
        leaving = self._constant @ (self._matrix @ self._constant) / (rows * self._row_weight)
        if not self._matrix.diagonal().sum() / self._mass.sum() < _STILL * leaving < _SELDOM:
            return None
        matrix = self._matrix[kept][:, kept]
        matrix = (matrix if isinstance(matrix, np.ndarray) else matrix.toarray()) + np.diag(self._ridge[kept])
        sizes, axes = np.linalg.eigh(matrix + matrix.T)
        scales = np.sqrt(2 * self._row_weight * leaving * background.horizon / sizes.clip(1e-9 * sizes.max()))
        sway, mixed = np.zeros((len(self._mass), _SWAYS)), np.random.default_rng(0).normal(size=(len(kept), _SWAYS))
        sway[kept] = axes * scales @ (axes.T @ mixed) / np.sqrt(_SWAYS)
        return sway

    def _support(self, trapped: Array, rank: int | None) -> Support:
        background, has_intervals = self.background, len(self._sums.table) > 1
        doubts: dict[str, Any] = {"unseen": self._unseen, "untaken": self._untaken(), "trapped": trapped}
        if background.is_table and background.has_endings and has_intervals:
            doubts |= self._doubts_about_endings(trapped)
        if self._shrinks and has_intervals:
            doubts["pull"] = self.respond(self._ridge * (self.weights - np.outer(self._typical, self._constant))).T
        if self._shrinks and not background.is_partition:
            shrunk = (self._ridge > 0) & self._known
            random = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, len(shrunk)))
            doubts["probes"], doubts["probe_norms"] = self._system.solve(self._ridge * random).T, 1.0 * shrunk
            doubts["probe_scale"] = _UNSHRUNK * np.sqrt(np.square(self.weights) @ shrunk / max(1, shrunk.sum()))
        elif rank is not None and rank < np.count_nonzero(self._known):
            doubts["probes"], scale = self._system.null_vectors(_PROBES)
            doubts["probe_norms"] = scale**2 / _OUTSIDE_THE_DATA
        present = {name: doubt for name, doubt in doubts.items() if doubt.any()}
        limits = limits_of(background.bounds, self._shrinks)
        tolerated = np.array(np.inf if self._setting.ridge == 0 else MOSTLY)
        room = self._room() if has_intervals else np.zeros(limits.shape)
        return Support(tolerated, background.bounds, limits, room, **present)

    def _doubts_about_endings(self, trapped: Array) -> dict[str, Floats]:
        """In a log that has endings, what a value leads to may have been seen too little to show how it ends."""
        background = self.background
        ended, bounds = self._sums.ended | ~self.visited, background.bounds[:, :, None]
        # Large ratios, or an emphasis, make few rows look like many.
        emphasis = max(1.0, self._mass @ self._constant**2 / (self._row_weight * background.rows))
        rows = self._mass / (self._setting.unit * background.telling_weight * emphasis)
        visits = never_seen_to_end(self._matrix, rows, self.visited, ended)
        # With no discount, any chance of a way out changes everything.
        closed = self._constant * (trapped | (self._endings & (visits < _SURELY_ABSORBING)))
        exits = np.divide(_UNSEEN_EVENTS * self._traced(), visits, out=np.zeros(len(visits)), where=visits > 0)
        reaching, odds = self._system.solve(np.stack([-(self._matrix @ closed), exits * self._constant]))
        exits /= 1 + abs(odds) / max(self._constant.max(), 1e-300)
        moves = exits * abs(np.where(np.isfinite(bounds), bounds, 0) * self._constant - self.weights)
        # The jackknife measures the error of many rare states together, but not that of a few.
        groups = np.count_nonzero(self._sums.mass, axis=0) * self._known
        for seen in (groups, self._groups_with_way_out() * (groups >= FEWEST_SUPPORT)):
            if (rare := (seen > 0) & (seen < FEWEST_SUPPORT)) @ seen < FEWEST_GROUPS:
                moves += rare * _UNSEEN_EVENTS / seen.clip(1) * self._mass / self._stays * abs(self.weights)
        falls, rises = (self._system.solve(side).T for side in moves)
        return {"closed": closed + reaching, "falls": falls, "rises": rises}

    def _traced(self) -> Floats:
        """Σ z of a table's states that never end. An ending would reach back along the trace."""
        gamma, lam = self._setting.gamma, self._setting.lam
        if not (lam and gamma < 1):
            return np.asarray(self._mass)
        return np.asarray(
            np.clip(self._matrix @ np.ones(len(self._mass)) / (1 - gamma), self._mass, self._mass / (1 - gamma * lam))
        )

    def _groups_with_way_out(self) -> Floats:
        """With no discount, a state of many visits may yet rest on the one or two episodes that left it, or that ended.

        This is how many groups those are in, in effect. A⁻¹ A_g c is group g's share of each state's endings.
        """
        if not (self.background.is_undiscounted and self._constant.any()):
            return np.zeros(len(self._mass))
        ones = np.broadcast_to(self._constant * self._known, self._sums.b.shape)
        endings = self._system.solve(self._by_group(np.ascontiguousarray(ones))[:, 0])
        return np.asarray(np.minimum(_in_effect(endings), _in_effect(self._sums.diagonals())) * self._known)

    def _untaken(self) -> Floats:
        """Ratios average 1 in a state where the log has every action that the policy takes."""
        shortfall, variance = self._sums.shortfall
        is_partition = self.background.is_partition
        if variance.any():
            lacking = (shortfall if is_partition else abs(shortfall)) > _SIGNIFICANT * np.sqrt(variance)
            if lacking.any():
                return np.asarray(self._system.solve((shortfall * (lacking | (not is_partition)))[None])[0])
        return np.zeros(0)

    def _room(self) -> Floats:
        """A state with no data may lie three standard deviations from the rest. In a table it may be an ending, too."""
        background, mass = self.background, self._mass * self._known
        deviations = np.square(self.weights - np.outer(self._typical, self._constant)) @ mass
        if background.is_partition and self._constant.any():
            variance = deviations / max(np.square(self._constant) @ mass, 1e-300)
        else:
            variance = deviations / background.feature_share / max(background.rows * self._setting.unit, 1e-300)
        reach = 3 * np.sqrt(variance) / self._own_share
        low, high = np.clip([self._typical - reach, self._typical + reach], *background.bounds)
        if background.is_table or not background.is_partition:
            low, high = np.minimum(low, 0), np.maximum(high, 0)
        return np.maximum([self._typical - low, high - self._typical], 0)


def _in_effect(parts: Floats) -> Floats:
    """Over how many rows each column's sum is spread."""
    squares = np.square(parts).sum(axis=0)
    return np.asarray(np.square(parts.sum(axis=0)) / np.where(squares > 0, squares, np.inf))


def has_data(mass: Floats, setting: Setting) -> Array:
    # Only where features have no units does a small Σ φ² show that a feature is long forgotten.
    is_forgettable = setting.half_life is not None and setting.background.is_partition
    return np.asarray(mass > (2.0**-40 * setting.unit * setting.background.mean_weight if is_forgettable else 1e-250))
