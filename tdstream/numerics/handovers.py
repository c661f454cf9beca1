"""Notices trajectories that come in pieces, from several writers or in models that are added, as with a monthly log.

Each writer's lanes are its own, so a later piece looks like a new episode, and its first state like a start.
A sample of the trajectories' labels is followed: each place keeps the one with the least hash, so shards agree on it.
Its pieces are matched only when they are counted, and so may come in any order and on any shard.
"""

from __future__ import annotations

import numpy as np

from tdstream.data.archive import Arrays, within
from tdstream.data.numbers import Array, Floats, read_only
from tdstream.jit import kernel
from tdstream.jit.primitives import record_type
from tdstream.numerics.chunk import Chunk
from tdstream.numerics.hashing import scrambled
from tdstream.numerics.lanes import fingerprint
from tdstream.numerics.layout import DEFAULT_LANES
from tdstream.numerics.links import Links

_PLACES, _PIECES = 256, 8
_PIECE = record_type(
    writer="<u8",  # 0 once nothing can go on with it
    first="<u8",  # the fingerprint of its first state
    last="<u8",  # and of the state at which it was left; 0 if it terminated
    turn="u1",  # counts the label's pieces on its shard; 0 for no piece
    resumed="<u4",  # how often a later chunk went on from where it was truncated
    is_truncated="?",
    is_endless="?",  # it has a label of the user's, and no ending so far
)
_ONE, _PLACE_BITS = np.uint64(1), np.uint64(8)
_NO_SALTS = np.zeros(0, np.int64)


class Handovers:
    def __init__(self) -> None:
        self._ranks = np.zeros(_PLACES, np.uint64)  # of the label's hash among those of its place; 0 for none
        self._pieces = np.zeros((_PLACES, _PIECES), _PIECE)

    def count(self, unfinished: int) -> int:
        """About how many pieces go on from another, where `unfinished` episodes have no ending."""
        sampled = float(np.where(self._ranks > 0, self._ranks / 2.0**64, 1).mean())
        # A push truncates the trajectories where its log stops, if there are too many to stay open.
        resumed = self._pieces["resumed"].sum() if _PLACES / sampled > DEFAULT_LANES / 2 else 0
        # The second factor counts the pieces that found no room, too.
        factor = max(1 / sampled, unfinished / max(1, int(np.count_nonzero(self._pieces["last"]))))
        return int(self._matched() * factor + resumed / sampled)

    def _matched(self) -> int:
        if not len(pieces := self._pieces[self._pieces["turn"][:, 1] > 0]):
            return 0
        early, late = pieces[:, :, None], pieces[:, None]
        # With no ending it may lead anywhere, since a file without next states loses the step from its last row.
        leads = ((early["last"] == late["first"]) | early["is_endless"]) & (late["turn"] > 0)
        leads &= ~np.eye(_PIECES, dtype=bool)
        most = np.count_nonzero(pieces["turn"], axis=1) - 1
        return int(np.minimum.reduce([leads.any(axis=1).sum(axis=1), leads.any(axis=2).sum(axis=1), most]).sum())

    def arrays(self) -> Arrays:
        return within("handovers", {"ranks": self._ranks, "pieces": self._pieces})

    def observe(self, chunk: Chunk, salts: Array | None) -> None:
        """`salts` are what was added to the label of each row of the batch, to make the lane its writer's own."""
        salts = read_only(_NO_SALTS if salts is None else salts[chunk.offset :])
        rows = chunk.states, chunk.next_states, chunk.terminated, salts, chunk.links
        _follow(self._ranks, self._pieces, *rows, bool(chunk.links.ends.any()))

    def end_pieces(self) -> None:
        self._pieces["writer"] = 0

    def merge(self, other: Handovers) -> None:
        """Each shard's earliest pieces are kept, since those are the likeliest to be neighbours."""
        ranks = np.column_stack([self._ranks, other._ranks])
        self._ranks[:] = (ranks - _ONE).min(axis=1) + _ONE  # 0 wraps around, to come last
        pieces = np.concatenate([self._pieces, other._pieces], axis=1, dtype=_PIECE)
        pieces[(ranks != self._ranks[:, None]).repeat(_PIECES, axis=1)] = 0
        order = np.argsort(pieces["turn"] - np.uint8(1), axis=1, kind="stable")
        self._pieces[:] = np.take_along_axis(pieces, order[:, :_PIECES], axis=1)
        self.end_pieces()


@kernel
def _follow(
    ranks: Array, pieces: Array, states: Floats, next_states: Floats, terminated: Array, salts: Array, links: Links,
    has_endings: bool,
) -> None:  # fmt: skip
    for lane in range(len(links.labels)):
        first, last = links.first[lane], links.last[lane]
        salt = np.uint64(salts[first] if len(salts) else 0)
        label = np.uint64(links.labels[lane]) - salt
        mark = scrambled(scrambled(label + _ONE))
        place, rank, writer = mark >> np.uint64(56), mark << _PLACE_BITS | _ONE, salt << _ONE | _ONE
        if ranks[place] == 0 or rank < ranks[place]:
            ranks[place] = rank
            for turn in range(_PIECES):
                piece = pieces[place, turn]
                piece.writer, piece.first, piece.last, piece.turn, piece.resumed = 0, 0, 0, 0, 0
                piece.is_truncated, piece.is_endless = False, False
        for turn in range(_PIECES if rank == ranks[place] else 0):
            piece = pieces[place, turn]
            if piece.turn == 0:
                piece.writer, piece.turn, piece.is_endless = writer, turn + 1, label != 0
                piece.first = fingerprint(states, first) | _ONE
            if piece.writer == writer:
                if piece.is_truncated and piece.last == fingerprint(states, first) | _ONE:
                    piece.resumed += 1
                piece.is_truncated = links.ends[last] and not terminated[last]
                piece.last = np.uint64(0) if terminated[last] else fingerprint(next_states, last) | _ONE
                row = first
                while has_endings and piece.is_endless and row >= 0:
                    piece.is_endless, row = not links.ends[row], links.after[row]
                break
