"""Loads a log into a stream: nothing unless all of it is good, and nothing twice.

All the editions of a log are one bulk load, which has the first edition's rows, then the rest of the second's, and so
on. A push puts its rows in that order. The load then checks those that it has, and takes the others.
"""

from __future__ import annotations

import os
import shutil
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, NamedTuple, Protocol

from tdstream.data.digests import added
from tdstream.data.numbers import Array
from tdstream.errors import ConflictError, InputError
from tdstream.files.overlap import MOST_MEMBERS, Edition, LogNote, Members
from tdstream.files.reader import OnProgress, ReadSummary
from tdstream.files.rows import as_transitions
from tdstream.files.staging import (
    StagedLog,
    claimed_starts,
    first_rows,
    format_1_keys,
    paths_of,
    staged,
)
from tdstream.spec import Spec, load_spec

MOST_NOTES = 1000
_ROOM_FOR_MEMBERS = 4 * MOST_MEMBERS  # in all of a stream's notes
_NAME_BYTES = 128  # of the first file's name, by which `status` and `forget` know the load
_ATTEMPTS = 20  # each is undone only by another push's progress
Overlap = Literal["new", "grown"]


class Destination(Protocol):
    """A stream. Its ledger is a `tdstream.service.producer.bulk.PushLedger`."""

    @property
    def spec(self) -> Spec: ...

    def push_ledger(self) -> Any: ...


@dataclass(frozen=True)
class Push:
    """`skipped` transitions were already in the stream, from an earlier push of the same log."""

    summary: ReadSummary
    sent: int
    skipped: int


def push(
    stream: Destination,
    source: Any,
    spec: Any = None,
    *,
    overlap: Overlap | None = None,
    progress: OnProgress | None = None,
) -> Push:
    """Send the transitions of a log that the stream does not have yet.

    `spec` supplies `[columns]` in place of the stream's own. Where the log may overlap an earlier one and that cannot
    be settled, nothing is sent and ConflictError asks for `overlap`: its rows are all "new", or that log has "grown".
    """
    if overlap not in (None, "new", "grown"):
        raise InputError(f'overlap is "new" or "grown", got {overlap!r:.60}')
    own = stream.spec if spec is None else stream.spec.model_copy(update={"columns": load_spec(spec).columns})

    def half(share: float) -> None:
        if progress:
            progress(share / 2)

    with staged(source, own, half) as log:
        sent, doubt = _adopt_format_1(stream, log, source, own)
        name = "".join(path.name for path in paths_of(source)[:1]).encode(errors="replace")[:_NAME_BYTES]
        sent += _send(stream, log, name.decode(errors="ignore") or None, overlap, doubt, half)
        return Push(log.summary, sent, log.spool.length - sent)


class _Sequel(NamedTuple):
    """How a log goes on from a load: the editions that come first, and which of the log's rows make up each."""

    key: str
    editions: list[Edition]
    chosen: list[list[Array]]


def _send(
    stream: Destination,
    log: StagedLog,
    name: str | None,
    overlap: Overlap | None,
    doubt: str | None,
    progress: OnProgress,
) -> int:
    for _ in range(_ATTEMPTS):
        ledger = stream.push_ledger()
        if (sequel := _sequel(log, ledger, overlap, doubt)) is None:
            return 0
        if _store(ledger, sequel.key, log.marked.note.after(sequel.editions)):
            try:
                return int(ledger.push(sequel.key, log.batches(sequel.chosen, progress), name).sent)
            except ConflictError:
                if stream.push_ledger().tally(sequel.key) == ledger.tally(sequel.key):
                    raise
    raise ConflictError("other pushes keep changing this stream's record of its logs: run this one again")


def _store(ledger: Any, key: str, note: LogNote) -> bool:
    """The oldest notes make room: they lose their members first, and later leave only their span."""
    notes = {other: LogNote.parse(text) for other, text in ledger.notes.items()}
    others = sorted(notes.keys() - {key}, key=lambda other: -notes[other].revision)
    kept, dropped = others[: MOST_NOTES - 1], others[MOST_NOTES - 1 :]
    spans = [notes[other].span for other in dropped] + [each.forgotten for each in notes.values() if each.forgotten]
    forgotten = (min(first for first, _ in spans), max(last for _, last in spans)) if spans else None
    if not ledger.note(key, str(replace(note, revision=ledger.revision, forgotten=forgotten)), dropped):
        return False
    room = _ROOM_FOR_MEMBERS - len(note.members)
    for other in kept:
        room -= (size := len(notes[other].members))
        if size and room < 0 and not ledger.note(other, str(replace(notes[other], members=Members())), []):
            break  # another push has stored a note, and makes room in its turn
    return True


def _sequel(log: StagedLog, ledger: Any, overlap: Overlap | None, doubt: str | None) -> _Sequel | None:
    """None if the stream has all of the log."""
    marked, own = log.marked, log.marked.edition
    notes = {key: LogNote.parse(text) for key, text in ledger.notes.items()}
    same = [
        key
        for key, note in notes.items()
        for edition in note.editions
        if (edition.rows, edition.total) == (own.rows, own.total)
        and (note.is_distinctive or edition.in_order == own.in_order or overlap == "grown")
    ]
    if any(ledger.tally(key).rows >= own.rows for key in same):
        return None
    for key in same:
        if ledger.tally(key).rows > max((e.rows for e in notes[key].editions if e.rows < own.rows), default=0):
            if sequel := _going_on(log, key, notes[key], ledger.tally(key), trusting=True)[0]:
                return sequel
            raise ConflictError(
                "a push of these rows in another order was interrupted, and nothing was sent now: run that push again,"
                " with the file as it was then"
            )
    fresh = _Sequel(f"{own.total:x}" + ("" if marked.note.is_distinctive else f"-{own.in_order:x}"), [], [])
    if overlap == "new" or (ledger.tally(fresh.key).rows and fresh.key not in notes):  # its own note was dropped
        return fresh
    marked.look_for(list(notes.values()))
    sequels, doubts = list[_Sequel](), list[str]()
    for key, note in sorted(notes.items(), key=lambda item: -ledger.tally(item[0]).rows):
        tally, sequel, matches = ledger.tally(key), None, False
        if tally.rows and marked.shares_a_mark(note):
            sequel, matches = _going_on(log, key, note, tally, trusting=overlap == "grown")
        if sequel and not sequels:
            sequels.append(sequel)
        elif not tally.rows and marked.shares_a_mark(note) and marked.find(note.editions[-1]):
            fresh = fresh._replace(key=key)  # it failed, or is only starting: under one key, no row is sent by both
        elif matches or marked.may_overlap(note):
            doubts.append(_doubt(tally.rows, matches and not sequel, marked.is_relabelled(note)))
    if any(note.forgotten and marked.note.meets(note.forgotten) for note in notes.values()):
        doubts.append(f"it may share rows with a log from before the last {MOST_NOTES:,}, which are all that are known")
    doubts += [doubt] if doubt and not sequels else []
    if lengths := ledger.unnoted_loads():
        doubts.append(_doubt_of_format_1(lengths))
    if doubts and not (sequels and overlap == "grown"):
        answer, what = ("grown", "the rows that it has gained") if sequels else ("new", "all of its rows")
        raise ConflictError(
            f"nothing was sent, because {doubts[0]}. If {what} are new, push with --overlap {answer} (in Python,"
            f' overlap="{answer}")'
        )
    if not sequels and overlap == "grown":
        raise ConflictError("this log holds no earlier push whole and unchanged, so nothing was sent")
    return sequels[0] if sequels else fresh


def _going_on(log: StagedLog, key: str, note: LogNote, tally: Any, trusting: bool) -> tuple[_Sequel | None, bool]:
    """How the log goes on from the load, if it has all the load's rows; and whether it has them, if only by chance."""
    whole = [edition for edition in note.editions if edition.rows <= tally.rows]
    begun = [edition for edition in note.editions if edition.rows > tally.rows][:1]
    found = [(edition, result) for edition in whole[-1:] + begun if (result := log.marked.find(edition))]
    chosen = [bits for _, (bits, _) in found]
    checksum = 0
    for rows in first_rows(log.arranged(["digest"], chosen), tally.rows):
        checksum = added(checksum, rows["digest"])
    # A digest has no time in it, so a whole edition has to be there with its marks.
    has_whole = not whole or any(edition is whole[-1] for edition, _ in found)
    if not has_whole or tally.rows > log.spool.length or tally.checksum not in (None, checksum):
        return None, False
    in_order = any(ordered for _, (_, ordered) in found)
    is_same_file = bool(note.source) and note.source == log.marked.note.source
    if trusting or note.is_distinctive or (in_order and (is_same_file or note.is_varied)):
        return _Sequel(key, whole + [edition for edition, _ in found if edition in begun], chosen), True
    return None, bool(found)


def _doubt(rows: int, may_have_grown: bool, is_relabelled: bool) -> str:
    if is_relabelled:
        return (
            f"it may share rows with an earlier push of {rows:,} transitions, which it repeats under other trajectory"
            " labels. Push just the rows that are new, or the whole log with the labels that it had then"
        )
    if may_have_grown:
        return (
            f"it holds the {rows:,} transitions of an earlier push, but they are so alike that this may be chance. If"
            " it is that log, push with --overlap grown"
        )
    return (
        f"it may share rows with an earlier push of {rows:,} transitions, and is not that log with more rows. Push"
        " just the rows that are new, or the whole log with the old rows unchanged"
    )


def _doubt_of_format_1(lengths: set[int]) -> str:
    shown = ", ".join(f"{rows:,}" for rows in sorted(lengths)[-3:]) + " and others" * (len(lengths) > 3)
    return (
        f"it may share rows with what release 0.1 pushed ({shown} transitions), which left no note to compare with."
        " Push each such log once more, exactly as it was: that sends nothing, and makes the note"
    )


def _adopt_format_1(stream: Destination, log: StagedLog, source: Any, spec: Spec) -> tuple[int, str | None]:
    """Gives a note to the load of format 1 that this log starts with, and finishes that load if it was interrupted.

    Returns the rows that this sent, and a doubt if there seems to be such a load but it cannot be found.
    """
    ledger, doubt = stream.push_ledger(), None
    if not ledger.unnoted_loads():
        return 0, None
    if (sent := _adopt(stream, log)) is not None:
        return sent, None
    if log.summary.endings_held_back:
        with suppress(InputError), staged(source, spec, every_ending=True) as whole:  # standard input is spent by now
            if (sent := _adopt(stream, whole)) is not None:
                return sent, None
    for path in filter(Path.is_file, paths_of(source)):
        for size in claimed_starts(path, ledger.files):
            doubt = f"release 0.1 began to push the first {size:,} bytes of {path.name}, and which arrived is unknown"
            with TemporaryDirectory(prefix="tdstream-") as folder, suppress(InputError):
                shutil.copyfile(path, earlier := Path(folder, path.name))
                os.truncate(earlier, size)
                with staged(earlier, spec, every_ending=True) as earlier_log:
                    if (sent := _adopt(stream, earlier_log)) is not None:
                        return sent, None
    return 0, doubt


def _adopt(stream: Destination, log: StagedLog) -> int | None:
    """None if no load of format 1 has this log's first rows."""
    ledger = stream.push_ledger()
    keys = format_1_keys(log.as_read, ledger.unnoted_loads())
    key, length = next(((key, length) for key, length in keys if ledger.tally(key).rows), (None, 0))
    if key is None:
        return None
    if key in ledger.notes:
        return 0
    sent = int(ledger.push(key, map(as_transitions, first_rows(log.as_read, length))).sent)
    note = log.marked.note if length == log.spool.length else log.marked_part(log.as_read, length).note
    while key not in (ledger := stream.push_ledger()).notes and not _store(ledger, key, note):
        pass
    return sent
