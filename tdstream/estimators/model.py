"""What every estimator shares: checking input, following lanes, and checkpoints."""

from __future__ import annotations

import copy
import dataclasses
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from tdstream.data.archive import Arrays, section, within
from tdstream.data.numbers import LARGEST, Array, check_range
from tdstream.data.packer import RowPacker
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions, by_name
from tdstream.errors import FormatError, InputError, SpecError, TdstreamError
from tdstream.estimators.changes import Changes
from tdstream.estimators.estimate import Estimate
from tdstream.estimators.extent import Extent
from tdstream.estimators.kernels.steps import PROGRESS, Rules, Steps
from tdstream.estimators.lanes import Lanes
from tdstream.estimators.layout import lane_limit
from tdstream.estimators.piece import Piece
from tdstream.estimators.returns import HeldOut
from tdstream.estimators.settings import MOST_SIGNALS, Settings
from tdstream.features import Features, Identity

CHECKPOINT_VERSION = 1
_BUFFERED_ROWS = 1024
_TRUSTED_BYTES = 1 << 20
_COUNTS = ("transitions", "episodes", "cuts", "evicted", "clipped")


class Model(ABC):
    """One thread at a time may use a model. Without a `shape`, the first rewards decide how many signals there are."""

    algorithm: str

    def __init__(
        self, features: Features, settings: Settings, schema: Schema | None, actions: int | None = None
    ) -> None:
        if not isinstance(features, Features):
            raise SpecError(f"features: expected a family from tdstream.features, such as Tabular(5); got {features!r}")
        self.features, self.settings = features, settings
        self._signals_known = schema is not None
        self._progress = np.zeros(1, PROGRESS)
        self._lanes = Lanes(lane_limit(features, settings))
        self._extent = Extent(features)
        self._changes = Changes()
        self._set_schema(schema or Schema(features.states, None if features.states else features.state_size, actions))

    def _set_schema(self, schema: Schema) -> None:
        self.schema = schema
        self._allocate()
        self._packer = RowPacker(schema, self.features.largest, self._check)
        self._buffer: list[bytes] = []

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.features}, gamma={self.settings.gamma}, {self.transitions:,} transitions)"

    @property
    def transitions(self) -> int:
        return int(self._progress["transitions"][0]) + len(self._buffer)

    @property
    def counts(self) -> dict[str, int]:
        self._settle()
        return {name: int(self._progress[name][0]) for name in _COUNTS} | {"lanes": len(self._lanes)}

    @property
    def stopped(self) -> str | None:
        """Why the model learns no more, if it does not."""
        return None

    def learn_many(self, batch: Transitions) -> None:
        """Learn all the rows; or, if any is bad, none."""
        self._learn_buffered()
        if self._worth_trusting(batch) and self._learn_trusting(batch):
            return
        schema = self.schema if self._signals_known else self._schema_for(batch)
        checked = self._check(batch, schema)
        if not len(checked):
            return
        pieces = self._pieces(checked)
        if schema != self.schema:
            self._set_schema(schema)
        self._signals_known = True
        self._learn_pieces(pieces)

    def learn_one(
        self, state: Any, reward: Any, next_state: Any, terminated: Any = False, *more: Any, **named: Any
    ) -> None:
        """Check and copy one row. Rows are learned in runs, and always before the model is read."""
        named = by_name(more, named)
        if self._can_wait(named.get("ratio")):
            self._buffer.append(self._packer.pack(state, reward, next_state, terminated, (), named))
            if len(self._buffer) >= _BUFFERED_ROWS:
                self._learn_buffered()
        else:
            self.learn_many(Transitions.of_row(state, reward, next_state, terminated, named))

    def end_traces(self) -> None:
        """Let no later row continue an earlier one."""
        self._settle()
        self._lanes.close_idlest(len(self._lanes))

    @abstractmethod
    def estimate(self) -> Estimate: ...

    def held_out(self, estimate: Estimate | None = None) -> HeldOut | None:
        """The error of `estimate` (by default a new one) on returns that it did not learn from, if that is known."""
        return None

    def __add__(self, other: Self) -> Self:
        raise SpecError(f"{self.algorithm} models do not add: only least-squares statistics are sums")

    def copy(self) -> Self:
        """An independent model with what has been learned so far, and no open traces."""
        self._settle()
        twin = copy.copy(self)
        twin._progress, twin._extent = self._progress.copy(), self._extent.copy()
        twin._lanes, twin._changes = Lanes(lane_limit(self.features, self.settings)), Changes()
        twin._packer, twin._buffer = RowPacker(self.schema, self.features.largest, twin._check), []
        return twin

    def __deepcopy__(self, _memo: Any) -> Self:
        twin = self.copy()
        twin._lanes = self._lanes.copy()
        return twin

    def checkpoint(self, full: bool = True) -> Arrays:
        """Everything, or what changed since the last `checkpoint` or `restore`."""
        self._settle()
        progress = {name: self._progress[name][0].item() for name in PROGRESS.names or ()}
        header = {"format": CHECKPOINT_VERSION, "full": full, "model": self._identity(), "progress": progress}
        return (
            {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
            | self._changes.collect(self._arrays(), full)
            | within("lanes", self._lanes.checkpoint(full))
        )

    def restore(self, arrays: Arrays) -> None:
        """Apply a full checkpoint, or the delta that came next."""
        header = json.loads(arrays["header"].tobytes())
        if header["format"] > CHECKPOINT_VERSION:
            raise FormatError(f"the checkpoint has format {header['format']}, which a later release wrote: upgrade")
        if not self._signals_known:
            self._set_schema(dataclasses.replace(self.schema, signals=header["model"]["signals"]))
        if header["model"] != self._identity():
            raise FormatError(f"the checkpoint is of another model: {header['model']}, not {self._identity()}")
        self._signals_known = True
        if header["full"]:
            self._buffer = []
            self._lanes = Lanes(lane_limit(self.features, self.settings))
        for name, value in header["progress"].items():
            self._progress[name] = value
        self._changes.apply(self._arrays(), arrays, header["full"])
        self._lanes.restore(section(arrays, "lanes"))
        self._restore_more(arrays, header["full"])

    def _identity(self) -> dict[str, Any]:
        """What must match for statistics to be restored or added."""
        settings = {name: getattr(self.settings, name) for name in ("gamma", "lam", "half_life", "update")}
        return {
            "algorithm": self.algorithm,
            "features": self.features.count,
            "signals": self.schema.signals,
            **settings,
        }

    def _schema_for(self, batch: Transitions) -> Schema:
        rewards: Array = getattr(batch, "reward", np.empty(0))
        if rewards.ndim == 2 and not 0 < rewards.shape[1] <= MOST_SIGNALS:
            raise InputError(f"expected 1 to {MOST_SIGNALS} signals, got {rewards.shape[1]}", column="reward")
        return dataclasses.replace(self.schema, signals=rewards.shape[1] if rewards.ndim == 2 else None)

    def _check(self, batch: Transitions, schema: Schema | None = None, trusting: bool = False) -> Transitions:
        return (schema or self.schema).check(batch, self.features.check, trusting=trusting)

    def _worth_trusting(self, batch: Transitions) -> bool:
        """Wide ready-made features take as long to check as to learn, and far longer than this model takes to copy."""
        if not (isinstance(self.features, Identity) and isinstance(batch, Transitions) and batch.ratio is None):
            return False
        if self.features.count < 8 or batch.state.nbytes < _TRUSTED_BYTES:
            return False
        own_bytes = sum(array.nbytes for array in self._arrays().values()) + 8 * len(self._lanes) * self.features.count
        return batch.state.nbytes > 4 * own_bytes

    def _learn_trusting(self, batch: Transitions) -> bool:
        """Learn first, and let the sums of squares show whether the states were sound. If in doubt, go back."""
        before = copy.deepcopy(self)
        before._changes, before._buffer = self._changes, self._buffer
        try:
            if not self._signals_known:
                self._set_schema(self._schema_for(batch))
            self._signals_known = True
            for piece in self._pieces(self._check(batch, trusting=True)):
                check_range(piece.tail_states, "next_state", -LARGEST, LARGEST)
                with np.errstate(all="ignore"):
                    self._learn_pieces([piece])
            if self._largest_square() <= LARGEST**2:
                return True
        except TdstreamError:
            pass  # the careful way will meet it again, and name it
        self.__dict__ = before.__dict__
        return False

    def _can_wait(self, ratio: float | None) -> bool:
        """Whether a row that passes the buffer's check is sure to be learned."""
        return self._signals_known and not self._fallible

    @property
    def _fallible(self) -> bool:
        return self.features.fallible

    def _settle(self) -> None:
        """Bring the model up to date before it is read."""
        self._learn_buffered()

    def _learn_buffered(self) -> None:
        if len(self._buffer):
            rows, self._buffer = self._buffer, []
            self._learn_pieces(self._pieces(self._check(self._packer.unpack(rows))))

    def _pieces(self, batch: Transitions) -> Iterable[Piece]:
        size = self._piece_rows(batch)
        pieces = (self._piece(batch[start : start + size], start) for start in range(0, len(batch), size))
        # The user's code can fail on any row, so it runs on all of them before the first is learned.
        return list(pieces) if self._fallible else pieces

    def _piece(self, batch: Transitions, offset: int) -> Piece:
        return Piece(batch, self.features, offset)

    def _learn_pieces(self, pieces: Iterable[Piece]) -> None:
        for piece in pieces:
            self._before_piece()
            self._progress["clipped"] += self._extent.observe(piece.states, int(self._progress["transitions"][0]))
            with self._lanes.stepping(piece, self._progress, self._rules) as steps:
                self._learn_piece(piece, steps)

    def _facts(self, diagnostics: dict[str, Any]) -> dict[str, Any]:
        """The fields of an estimate that do not depend on the algorithm."""
        tally, counts = self._progress[0], self.counts
        del counts["lanes"]
        if tally["off_policy"]:
            effective = tally["ratio_sum"] ** 2 / max(tally["ratio_square_sum"], 1e-300)
            diagnostics = diagnostics | {"effective_samples": float(effective)}
        return {
            "features": self.features,
            "schema": self.schema,
            "algorithm": self.algorithm,
            "gamma": self.settings.gamma,
            "transitions": counts.pop("transitions"),
            "state_range": self._extent.range,
            "diagnostics": {"features": self.features.count, "lambda": self.settings.lam} | diagnostics | counts,
        }

    def _arrays(self) -> dict[str, Array]:
        """The live, fixed-size arrays that a checkpoint holds."""
        return {"extent": self._extent.limits}

    def _restore_more(self, arrays: Arrays, full: bool) -> None:  # noqa: B027
        """Restore what is neither a fixed-size array nor a lane."""

    def _before_piece(self) -> None:  # noqa: B027
        """Called while no lane is in the middle of a piece."""

    @property
    @abstractmethod
    def _rules(self) -> Rules: ...

    @abstractmethod
    def _piece_rows(self, batch: Transitions) -> int: ...

    @abstractmethod
    def _largest_square(self) -> float:
        """At least the square of any feature that was learned; NaN if one was."""

    @abstractmethod
    def _allocate(self) -> None:
        """Make empty statistics for `self.shape`."""

    @abstractmethod
    def _learn_piece(self, piece: Piece, steps: Steps) -> None: ...
