"""A shard's log of entries, and the requests for fresh estimates that travel beside it."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from itertools import chain, groupby
from operator import iadd, itemgetter
from typing import Any, NamedTuple, Self

from tdstream.store.server import Argument
from tdstream.store.shard import Shard

PAGE_BYTES = 4 * 2**20
MOST_PAGE_ENTRIES = 1024
MOST_REQUESTS = 256
MOST_SCRIPT_WORDS = 4000  # Lua can pass about 8,000 values to one command
NO_MODEL = ""  # a request that names no model asks for a checkpoint
SETTLE = "designs"  # in place of a model: asks for any redesign that the rows call for, without delay

Fields = dict[bytes, bytes]
Words = list[bytes]  # field names and values, in turn
Entry = Sequence[Any]  # its id, then its Words


class Position(NamedTuple):
    """An entry's id. Positions order as their entries do."""

    milliseconds: int = 0
    number: int = 0

    @classmethod
    def parse(cls, text: bytes | str) -> Self:
        milliseconds, _, number = (text if isinstance(text, str) else text.decode()).partition("-")
        return cls(int(milliseconds), int(number))

    def __str__(self) -> str:
        return f"{self.milliseconds}-{self.number}"

    @property
    def next(self) -> "Position":
        return Position(self.milliseconds, self.number + 1)


END = Position(2**63)  # after every entry


class View(NamedTuple):
    """A shard at one moment."""

    length: int
    added: int  # entries ever added, trimmed ones included
    newest: Position
    token: str
    commit: str
    owner: str | None  # None when the lease is free
    backlog_bytes: int
    now: float  # the server's clock
    remade: int  # when the log was last found to have been deleted, in milliseconds; 0 if never
    pin: int  # when the latest pin ends or ended, in milliseconds


class LogEnd(NamedTuple):
    """How far a log has come."""

    added: int
    newest: Position
    pushes: dict[str, str]


class FreshRequest(NamedTuple):
    """Someone waits for a model's estimate to reach `through`: a position for this shard, then each later one."""

    model_id: str
    through: tuple[Position, ...]


class Log:
    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.page_bytes = PAGE_BYTES
        self._call = shard.server.call
        self._key = shard.key("transitions")
        self._page_entries = 1
        self._last_request = b"0-0"

    def look(self) -> View:
        length, added, newest, token, commit, owner, backlog, now, *rest = self.shard.run("look", ("transitions",))
        token, commit, owner = (token or b"").decode(), (commit or b"").decode(), owner and owner.decode()
        return View(length, added, Position.parse(newest), token, commit, owner, backlog, now / 1000, *rest)

    def reserve(self, size: int, cap: int) -> Position | None:
        """Counts bytes into the backlog and returns the newest position; None while the backlog is over the cap."""
        newest = self.shard.run("reserve", ("transitions",), size, cap)
        return Position.parse(newest) if newest else None

    def add(self, fields: Fields) -> Position | None:
        """None when the log is gone."""
        added = self._call("XADD", self._key, "NOMKSTREAM", "*", *_flat(fields))
        return Position.parse(added) if added else None

    def hold(self, seconds: int) -> tuple[bool, LogEnd]:
        """Keeps entries and old checkpoints in place for a while. Also says whether they were already held."""
        held, added, newest, pushes = self.shard.run("hold", ("transitions", "pushes"), seconds * 1000)
        loads = {key.decode(): value.decode() for key, value in zip(pushes[::2], pushes[1::2], strict=True)}
        return bool(held), LogEnd(added, Position.parse(newest), loads)

    def pin(self, seconds: int) -> None:
        """For that long, no commit lets go of an entry. After that none does until its learner has the latest plan."""
        self.shard.run("pin", (), seconds * 1000)

    def refill(self, entries: Sequence[Entry]) -> None:
        """Adds entries under their own ids to a log on the side, since plain producers may be writing to this one."""
        for is_wide, alike in groupby(entries, lambda entry: len(entry[1]) > MOST_SCRIPT_WORDS):
            if is_wide:
                for at, words in alike:
                    self._call("XADD", self.shard.key("refill"), at, *words)
            else:
                arguments = chain.from_iterable((at, len(words), *words) for at, words in list(alike))
                self.shard.run("refill", ("refill",), *arguments)

    def finish_refill(self, end: LogEnd) -> None:
        """Makes the refilled log this one, with the counters of its original. What was here goes on its end."""
        kinds, moved = ("refill", "transitions"), "0-0"
        self.shard.run("extend", ("refill",), str(end.newest), end.added)
        while moved := self.shard.run("refill_end", kinds, moved, MOST_SCRIPT_WORDS):
            pass
        for key, value in end.pushes.items():
            self._call("HSET", self.shard.key("pushes"), key, value)

    def ask(self, model_id: str, later_shards: Sequence[Position] = ()) -> Position:
        """Leaves a request that reaches the newest position, which it returns."""
        others = "".join(f" {position}" for position in later_shards)
        return Position.parse(self.shard.run("ask", ("transitions", "requests"), model_id, others, MOST_REQUESTS))

    def wait(self, after: Position, seconds: float) -> tuple[list[Entry], list[FreshRequest]]:
        """The next page of entries and of requests, as soon as there is either."""
        requests_key = self.shard.key("requests")
        options = ("COUNT", self._page_entries, "BLOCK", max(1, int(seconds * 1000)))
        reply = self._call("XREAD", *options, "STREAMS", self._key, requests_key, str(after), self._last_request)
        found = {key.decode(): entries for key, entries in reply or ()}
        if requests := found.get(requests_key, []):
            self._last_request = requests[-1][0]
        return self._sized(found.get(self._key, [])), [_request(fields_of(words)) for _, words in requests]

    def pages(self, after: Position, through: Position) -> Iterator[list[Entry]]:
        while after < through:
            page = self._call("XRANGE", self._key, f"({after}", str(through), "COUNT", self._page_entries)
            if page:
                yield self._sized(page)
                after = Position.parse(page[-1][0])
            elif self.is_empty(after, through):
                return

    def is_empty(self, after: Position, through: Position) -> bool:
        """A read that finds nothing does not show this: after a failover, it may have gone to a replica that lags."""
        first = self.first_after(after)
        return first is None or first > through

    def first_after(self, position: Position) -> Position | None:
        first = self.shard.run("first", ("transitions",), str(position))
        return Position.parse(first) if first else None

    def align(self, token: str, view: View, position: Position, added: int) -> bool:
        """Sets the log's counters. False if it has changed since `view`."""
        newest = str(max(view.newest, position))
        return bool(self.shard.run("align", ("transitions",), token, newest, added, str(view.newest)))

    def _sized(self, page: list[Entry]) -> list[Entry]:
        """Redis counts a page in entries, so steer that count by the sizes just seen."""
        if page:
            sample = page[:: 1 + len(page) // 64]
            fitting = self.page_bytes * len(sample) // size_of(sample)
            self._page_entries = max(1, min(fitting, 4 * len(page), MOST_PAGE_ENTRIES))
        return page


def size_of(entries: Sequence[Entry]) -> int:
    """The bytes of the entries' field names and values, which is about what they take on the server."""
    return max(1, sum(map(len, all_words(map(itemgetter(1), entries)))))


def all_words(entries: Iterable[Words]) -> Words:
    return reduce(iadd, entries, [])  # in half the time of a chain


def fields_of(words: Words) -> Fields:
    pairs = iter(words)
    return dict(zip(pairs, pairs))  # noqa: B905 (strict would double the cost)


def _flat(fields: Fields) -> Iterator[Argument]:
    return chain.from_iterable(fields.items())


def _request(fields: Fields) -> FreshRequest:
    return FreshRequest(fields[b"model"].decode(), tuple(map(Position.parse, fields[b"through"].split())))
