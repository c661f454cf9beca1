"""A bounded sample of all the rows that go by, in runs of successive steps, from which a model is designed."""

from __future__ import annotations

import numpy as np

from tdstream.data.digests import mixed
from tdstream.data.labels import MOST_LABELS
from tdstream.data.numbers import Array, as_table
from tdstream.data.schema import Schema
from tdstream.data.transitions import Transitions
from tdstream.errors import InputError

_MOST_ROWS, _MOST_NUMBERS = 120_000, 8_000_000
_SLACK = 1.25  # times the limit may be held between thinnings
_RUN = 512  # rows of one trajectory that are kept or left together


class Sample:
    """Each run gets a random rank, and the lowest ranks are kept. `low`, `high` and `labels` cover all rows."""

    def __init__(self, schema: Schema, limit: int | None = None) -> None:
        self.schema, self.seen = schema, 0
        self.limit = limit or min(_MOST_ROWS, max(2000, _MOST_NUMBERS // schema.width))
        self.low, self.high = np.full(schema.width, np.inf), np.full(schema.width, -np.inf)
        self.labels = {place: np.empty(0) for place in schema.named.label_places} if schema.named else {}
        self._parts: list[tuple[Transitions, Array]] = []
        self._held, self._cut, self._span = 0, np.uint64(2**64 - 1), 0

    @staticmethod
    def of(schema: Schema, batch: Transitions) -> Sample:
        sample = Sample(schema)
        sample.add(schema.check(batch))
        return sample

    @property
    def is_whole(self) -> bool:
        """Whether `batch` has every row that was added, in order."""
        return self.seen <= self.limit

    def add(self, batch: Transitions) -> None:
        """Takes checked rows. Raises InputError once a column has too many labels."""
        if not len(batch):
            return
        lanes = batch.filled("trajectory")
        self._span = self._span or _RUN * len(np.unique(lanes))
        runs = (self.seen + np.arange(len(batch))) // self._span
        ranks = mixed(mixed(lanes) + runs.astype(np.uint64))
        self._note(as_table(batch.state), as_table(batch.next_state[~batch.terminated]))
        self.seen += len(batch)
        self._keep(batch, ranks)
        if self._held > _SLACK * self.limit:
            self._thin()

    def batch(self) -> Transitions:
        self._thin()
        parts, ranks = zip(*self._parts, strict=True)
        self._parts = [(Transitions.concatenate(list(parts)), np.concatenate(ranks))]
        return self._parts[0][0]

    def _note(self, *tables: Array) -> None:
        for table in filter(len, tables):
            columns = np.ascontiguousarray(table.T)  # NumPy is slow along short rows
            self.low = np.fmin(self.low, np.fmin.reduce(columns, axis=1))
            self.high = np.fmax(self.high, np.fmax.reduce(columns, axis=1))
        for place, known in self.labels.items():
            self.labels[place] = np.unique(np.concatenate([known, *(table[:, place] for table in tables)]))
            if self.schema.named and len(self.labels[place]) > MOST_LABELS:
                problem = f"it has over {MOST_LABELS:,} labels; if it is an id, take it out of [state]"
                raise InputError(problem, column=self.schema.named.names[place])

    def _keep(self, batch: Transitions, ranks: Array) -> None:
        if len(kept := np.flatnonzero(ranks <= self._cut)):
            self._parts.append((batch[kept], ranks[kept]))
            self._held += len(kept)

    def _thin(self) -> None:
        """Part by part, so that the rows are never held twice."""
        if self._held > self.limit:
            ranks = np.concatenate([ranks for _, ranks in self._parts])
            is_kept = np.zeros(len(ranks), bool)
            is_kept[np.argsort(ranks, kind="stable")[: self.limit]] = True  # of the last run, its first rows
            self._held, self._cut, start = self.limit, ranks[is_kept].max(), 0
            for place, (part, ranks) in enumerate(self._parts):
                kept, start = np.flatnonzero(is_kept[start : start + len(part)]), start + len(part)
                self._parts[place] = part[kept], ranks[kept]
            self._parts = [each for each in self._parts if len(each[0])]
