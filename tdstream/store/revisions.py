"""What a stream's record says has been undone or changed. Each such change takes the stream's next revision number."""

from typing import Any, NamedTuple, Self

from tdstream.store.log import Position


class Span(NamedTuple):
    """Where on one shard the forgotten rows may lie. Each end is included."""

    first: Position
    last: Position
    end: Position  # no later entry is forgotten; between `last` and here there can only be resent copies


class Forgetting(NamedTuple):
    """One `forget`. Every reader of the log passes over its rows."""

    revision: int
    time: float
    rows: int
    detail: str
    since: int  # this and `until` are in milliseconds, and only `since` is included
    until: int
    writer: str | None
    row: int | None  # the place in its entry, if it is one row
    outside: dict[str, Any] | None  # bounds, if it is only the rows outside them
    spans: list[Span | None]  # by shard

    @classmethod
    def from_json(cls, fields: list[Any]) -> Self:
        spans = [span and Span(*(Position(*end) for end in span)) for span in fields[-1]]
        return cls(*fields)._replace(spans=spans)

    def covers(self, first: int, last: int, writer: str | None) -> bool:
        """Whether it takes every row of that writer, or with None of anyone, from one millisecond through another."""
        is_whole = self.writer in (None, writer) and self.row is None and self.outside is None
        return is_whole and self.since <= first and last < self.until


class Revisions(NamedTuple):
    """Of one model. A variant of an earlier revision than `wanted` is out of date."""

    born: int = 0
    wanted: int = 0
    afresh: int = 0  # the successor to a variant from before this may keep neither its sums nor its design
    first_table: dict[str, Any] | None = None  # as the model was born, if its table has changed since
