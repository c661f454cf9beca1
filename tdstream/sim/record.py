"""A Gymnasium wrapper that writes every real step of the user's own loop to a stream."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import ExitStack
from itertools import count
from typing import Any, Literal, Self

import numpy as np
from gymnasium.vector import VectorEnv

from tdstream.data.transitions import Transitions
from tdstream.errors import InputError, SpecError
from tdstream.sim.policies import Array
from tdstream.sim.steps import RawStep, SingleSteps, Steps, VectorSteps

log = logging.getLogger(__name__)

# Wrappers that share a writer take their lanes from here, far from any that the user would number.
_new_lanes = count(2**40)


class Record(Steps):
    """Wraps a single or vector environment, and writes each real step to `stream`, which may also be a writer.

        env = tdstream.sim.Record(gymnasium.make("CartPole-v1"), stream)

    `ratio(observation, action)` gives the target policy's probability over the behaviour's, for a batch of each if the
    environment is a vector one. `policy` is the follower that chooses the actions, which is then told how they fare.
    `name` names the writer. Closing the environment delivers the last rows, and so does the end of the program.
    A row that the stream refuses is left out, and raises InputError from a later `step` or from `close`.
    """

    def __new__(cls, env: Any, *_arguments: Any, **_options: Any) -> Any:
        return object.__new__(VectorRecord if isinstance(env, VectorEnv) else SingleRecord)

    def __init__(
        self,
        env: Any,
        stream: Any,
        *,
        name: str | None = None,
        policy: Any = None,
        ratio: Callable[[Any, Any], Any] | None = None,
    ) -> None:
        self._owns_writer = hasattr(stream, "writer")
        if not (self._owns_writer or hasattr(stream, "outbox")):
            raise SpecError(f"expected a stream, as client.open(name) gives, or its writer; got {stream!r:.60}")
        if name and not self._owns_writer:
            raise SpecError("name: this writer is open already, so name it in stream.writer(name=...)")
        super().__init__(env, policy, self._put_first)
        self.writer = stream.writer(name=name) if self._owns_writer else stream
        self._ratio_of, self._build = ratio, self._accepted
        self._amended: dict[int, RawStep] = {}  # by the id of a step that waits to be sent, what to send in its place
        self._taken: RawStep = ()  # the last step that the writer's thread has begun on
        models = stream.spec.models.values()
        self._may_leave_lanes = all(model.options.update != "episode" for model in models)  # or its updates are lost
        if not self._owns_writer:
            self._renumber(np.ones(np.size(self._lanes), bool))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> Literal[False]:
        self.close()
        return False

    def close(self, **options: Any) -> None:
        with ExitStack() as stack:
            stack.callback(self.env.close, **options)
            self.writer.close() if self._owns_writer else self.writer.flush()
        self._raise_refusal()

    def _put_first(self, step: RawStep) -> None:
        """The first step is checked at once, so that the wrong stream is plain. The writer's thread does the others."""
        self._put = self.writer.outbox.put_raw
        if len(batch := self._accepted([step])):
            self.writer.extend(batch)
        self._raise_refusal()

    def _accepted(self, steps: list[RawStep]) -> Transitions:
        """A bad row takes no other with it."""
        self._taken = steps[-1]
        if self._amended:
            steps = [self._amended.pop(id(step), step) for step in steps]
        parts = [part for batch in self._sift(self.batch, steps) for part in self._sift(self.writer.check, batch)]
        return Transitions.concatenate(parts) if parts else Transitions([], [], [])

    def _sift(self, convert: Callable[[Any], Transitions], rows: Any) -> list[Transitions]:
        try:
            return [convert(rows)] if len(rows) else []
        except (InputError, ArithmeticError, TypeError, ValueError) as error:
            if half := len(rows) // 2:
                return self._sift(convert, rows[:half]) + self._sift(convert, rows[half:])
            problem, column = (error.problem, error.column) if isinstance(error, InputError) else (error, None)
            if not self._refusal:
                self._refusal = InputError(f"{problem}; that step was left out of the stream", column=column)
                log.error("%s", self._refusal)  # since the program may end before it is raised
            return []

    def _cut(self, lanes: Array, look_alike: Array) -> None:
        """Truncates the last step. If that has left, or the next would seem to resume it, a new lane starts."""
        super()._cut(lanes, look_alike)
        key = id(self._last)
        self._amended[key] = self.truncated(self._amended.get(key, self._last), lanes)
        if is_late := self._taken is self._last:  # asked second, so that no lock is needed
            self._amended.pop(key, None)
        self._renumber(lanes if is_late and self._may_leave_lanes else look_alike)

    def _renumber(self, lanes: Array) -> None:
        numbers = np.array(self._lanes, ndmin=1)
        numbers[lanes] = [next(_new_lanes) for _ in range(np.count_nonzero(lanes))]
        self._lanes = numbers if np.ndim(self._lanes) else numbers.item()


class SingleRecord(Record, SingleSteps):
    """What `Record` makes of a single environment."""


class VectorRecord(Record, VectorSteps):
    """What `Record` makes of a vector environment."""
