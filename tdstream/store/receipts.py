"""The numbers that named writers have used on a shard, kept on the server so that a sender is answered at once.

The learner decides what counts, by the rule in `service.entries.numbering`. This is that rule, ahead of the log.
"""

import hashlib
from itertools import chain
from typing import Literal

from tdstream.store.log import Fields
from tdstream.store.shard import Shard

MOST_WRITERS = 10_000  # as many as a server takes connections by default
MOST_RECEIPTS = 100_000
BUCKET_DIGITS, BUCKET_SIZE = 3, 4000  # 4,096 buckets of retired names, in which a name takes 15 to 33 characters
_PAGE = 1000

Verdict = Literal["new", "resend", "refused", "unprepared"]


class Receipts:
    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    def add(self, fields: Fields, digest: int, call: str) -> Verdict:
        """Adds the entry unless it is refused. A repeat with the same `call` is a retry, and gets the same verdict."""
        batch = hashed(fields[b"writer"]), fields[b"sequence"].zfill(19), f"{digest:08x}", call
        kinds, words = ("transitions", "receipts", "receipt_order", "names"), chain.from_iterable(fields.items())
        limits = MOST_RECEIPTS, MOST_WRITERS, BUCKET_DIGITS, BUCKET_SIZE
        verdict: Verdict = self._shard.run("numbered", kinds, *batch, *limits, *words).decode()
        return verdict

    def has(self, writer: bytes, sequence: int, digest: int) -> bool:
        """Whether `add` would take that batch for a resend."""
        name, number = hashed(writer), f"{sequence:019}"
        receipt, contested = self._shard.server.call(
            "HMGET", self._shard.key("receipts"), f"{name}:{number}", f"{name}:contested"
        )
        return (receipt or b"").startswith(b"%08x" % digest) and number.encode() > (contested or b"")

    def prepare(self, used: dict[bytes, int]) -> None:
        """Must come once before any `add`. Each name's numbers up to the one given are refused."""
        words = chain.from_iterable((hashed(name), f"{number:019}") for name, number in used.items())
        self._shard.run("numbered_before", ("receipts", "names"), *words)

    def saved(self) -> dict[str, str]:
        return {field: value.decode() for field, value in self._shard.scan("receipts").items()}

    def restore(self, saved: dict[str, str]) -> None:
        """The order of arrival is not saved, so the lowest numbers will be forgotten first."""
        call, key = self._shard.server.call, self._shard.key
        fields = sorted(saved, key=lambda field: field.partition(":")[2])
        for page in (fields[start : start + _PAGE] for start in range(0, len(fields), _PAGE)):
            call("HSET", key("receipts"), *chain.from_iterable((field, saved[field]) for field in page))
            if names := [field.removesuffix(":highest") for field in page if field.endswith(":highest")]:
                call("ZADD", key("names"), *chain.from_iterable(("0", name) for name in names))
            if batches := [field for field in page if field[-1].isdigit()]:
                call("RPUSH", key("receipt_order"), *batches)


def hashed(name: bytes) -> str:
    return hashlib.blake2b(name, digest_size=8).hexdigest()
