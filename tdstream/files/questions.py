"""Accounts for every column and every reward. Where a log may not be read as it was meant, reading stops and asks."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tdstream.data.arrow.numbers import Numbers, flags
from tdstream.data.arrow.text import as_numpy, is_blank, plain
from tdstream.data.numbers import Array
from tdstream.errors import InputError
from tdstream.files.buffers import as_float64, empty
from tdstream.files.cells.clock import find_clock, time_of_day_or_nan
from tdstream.files.roles import ENDINGS, Header, Roles
from tdstream.files.rows import NamedArrays, join, repeats, run_ends, successors, take
from tdstream.files.sources.table import FILE_COLUMN, CellChunk, Cells, Table, loose
from tdstream.mapping import ColumnMapping

# What a column may mean, by its loose name.
_NUMBERED = r"s?(id|idx|index|no|nr|num|number|name|key)?s?"
_ENDING = re.compile(
    r"(.*/)?(is|episode|ep|timelimit)?(done|terminal|terminated?|termination|term|truncated?|truncation|trunc|timeout"
    r"|absorbing|last|laststep|end|ended|endofepisode|finished|gameover|over)s?(flag)?"
)
_TIME_LIMIT = re.compile("trunc|timeout")
_GOING_ON = re.compile(r"(mask|notdone|notterminal|nonterminal|continue|discount)s?")
_START = re.compile(r"(is|episode|ep)?(first|firststep|start|reset|newepisode)s?")
_EPISODE = re.compile(rf"(episode|ep|eps|traj|trajectory|rollout|env){_NUMBERED}")
_RUN = re.compile(rf"(run|seed|env|worker){_NUMBERED}")
_SUBJECT = re.compile(
    rf"(trial|game|match|session|user|customer|client|visitor|member|account|patient|subject|case|device|line){_NUMBERED}|id"
)
_STEP = re.compile(rf"t|(time|episode)?step{_NUMBERED}")
_CLOCK = re.compile(r"(event|order|transaction|log|created?)?(date|time|datetime|timestamp|timeofday|ts|at)(utc)?")
_PERIOD = re.compile(rf".*(date|period|day|week|month|quarter|year|yyyymm|yyyymmdd){_NUMBERED}")
_LEAVING = re.compile(r"(is|has)?(churn|churned|left|lost|cancell?ed|closed|died|dead|death|converted)")
_NEXT_STATE = ("next{}", "{}next", "new{}", "{}new", "{}'", "{}prime", "{}tp1", "{}after")
ARRIVALS = {"from": "to", "start": "end", "current": "next", "old": "new", "prev": "next", "before": "after"}

_LEAST_DATE, _HOUR = 1e7, 3.6e9  # as a number such as 20240131; in microseconds
_ORDERING = ("row", "trajectory", "time", "terminated", "last")
_MOST_UNNAMED = 32  # other columns are looked into, to see whether they are flags
_TELLING_LAST_ROWS = 10  # a flag at so many ends of trajectories, and at no start, is no coincidence


def may_be_next(state: str) -> list[str]:
    """The loose names that the next state may have, for a state's column of this loose name."""
    arrivals = [state.replace(old, new, 1) for old, new in ARRIVALS.items() if old in state]
    return [pattern.format(state) for pattern in _NEXT_STATE] + arrivals


def may_order_rows(name: str) -> bool:
    return _is_singular(name, _CLOCK, _STEP) or loose(name) == "ts"


def may_be_period(name: str) -> bool:
    return may_order_rows(name) or _is_singular(name, _PERIOD)


def may_tell_trajectories(name: str) -> bool:
    return _is_singular(name, _EPISODE, _RUN, _SUBJECT)


def _is_singular(name: str, *patterns: re.Pattern[str]) -> bool:
    """A plural, such as steps or sessions, is a count."""
    return not loose(name).endswith("s") and any(pattern.fullmatch(loose(name)) for pattern in patterns)


class UnusedColumns:
    """Watches the columns with no role that could have one. It asks only if the rows show that this matters."""

    def __init__(self, table: Table, header: Header, roles: Roles, columns: ColumnMapping, traces: bool) -> None:
        self._roles, self._columns = roles, columns
        self._chained = "next_state" not in roles or bool(columns.time_unit)
        explained = {name for names in roles.values() for name in names}
        explained |= {name for role in columns.switched_off() for name in header.known(role)}
        unused = [name for name, times in Counter(header.names).items() if name not in explained and times == 1]
        self._ask_about_next_states(unused)
        meanings = {name: self._meaning(name, table, traces) for name in unused}
        unnamed = [name for name in unused if not meanings[name]][: _MOST_UNNAMED * self._may_hide_endings()]
        meanings |= dict.fromkeys(unnamed, "flag")
        self._watched: dict[str, str | None] = {}
        self._clocks: dict[str, _UnusedClock] = {}
        for name, cells in _first_cells(table, roles, [name for name in unused if meanings[name]]):
            if meanings[name] == "clock":
                with suppress(InputError, pa.ArrowException):
                    self._clocks[name], self._watched[name] = _UnusedClock(cells), "clock"
            elif _fits(meanings[name], cells) or name == FILE_COLUMN:
                self._watched[name] = meanings[name]
        self._last_rows = dict.fromkeys(self._watched, 0)
        self._previous: tuple[NamedArrays, dict[str, Cells]] | None = None

    @property
    def names(self) -> list[str]:
        return list(self._watched)

    def _ask_about_next_states(self, unused: list[str]) -> None:
        columns, states = self._columns, list(dict.fromkeys(map(loose, self._roles.get("state", ()))))
        if "next_state" in self._roles or columns.next_state is False or columns.silence or not states:
            return
        spelled = {loose(name): name for name in unused}
        guesses = [[pattern.format(state) for state in states] for pattern in _NEXT_STATE]
        guesses += [[state.replace(old, new, 1) for state in states] for old, new in ARRIVALS.items()]
        guesses += [[f"{state}2" for state in states]] if states in (["s"], ["obs"], ["state"]) else []
        for place, guess in enumerate(guesses):
            found = [spelled[name] for name in guess if name in spelled]
            if len(found) == len(states) or (found and place < 2):
                listed = ", ".join(f'"{name}"' for name in found) + (", ..." if len(found) < len(states) else "")
                rest = " (a column that no step changes is its own next state)" * (len(found) < len(states))
                raise InputError(
                    f"it may hold the next state: add next_state = [{listed}] to [columns]{rest}, or next_state ="
                    " false to take that from the next row",
                    column=found[0],
                )

    def _meaning(self, name: str, table: Table, traces: bool) -> str | None:
        key, columns = loose(name), self._columns
        if columns.terminated is not False and columns.done is not False:
            if _ENDING.fullmatch(key):
                return "ending"
            if _GOING_ON.fullmatch(key):
                return "going on"
        if not (self._chained or traces):  # each row then stands alone
            return None
        if _START.fullmatch(key) and "start" not in self._roles and columns.start is None:
            return "start"
        if _STEP.fullmatch(key) and "time" not in self._roles and columns.time is None:
            return "step"
        if _CLOCK.fullmatch(key) and columns.time is not False:
            return "clock"
        if columns.trajectory is not None:
            return None
        if "trajectory" in self._roles:
            return "label" if _RUN.fullmatch(key) else None
        is_file = name == FILE_COLUMN and not table.one_data_set and "time" not in self._roles
        is_subject = is_file or _SUBJECT.fullmatch(key) or _RUN.fullmatch(key)
        return "label" if _EPISODE.fullmatch(key) or (self._chained and is_subject) else None

    def _may_hide_endings(self) -> bool:
        columns = self._columns
        said = columns.terminated is False or columns.time_limit or columns.last_row or columns.silence
        return "trajectory" in self._roles and not said and not {"terminated", "done"} & self._roles.keys()

    def check(self, chunk: CellChunk, rows: NamedArrays) -> None:
        """Takes the chunks of one pass, in the order of the file."""
        cells = {name: plain(chunk.cells[name]) for name in self._watched}
        for name, meaning in list(self._watched.items()):
            if meaning in ("ending", "going on"):
                self._check_ending(name, cells.pop(name), rows)
        if not cells:
            return
        rows = {
            role: rows[role]
            for role in ("row", "trajectory", "terminated", "truncated", "start", "time")
            if role in rows
        }
        latest = take(rows, np.array([-1])), {name: column[-1:] for name, column in cells.items()}
        self._check_pairs(rows, cells)
        if self._previous and all(self._previous[1][name].type == cells[name].type for name in cells):
            seam = {name: pa.concat_arrays([self._previous[1][name], column[:1]]) for name, column in cells.items()}
            self._check_pairs(join([self._previous[0], take(rows, np.array([0]))]), seam)
        self._previous = latest

    def _check_ending(self, name: str, cells: Cells, rows: NamedArrays) -> None:
        if (raised := self._read(name, cells)) is None:
            return
        if _TIME_LIMIT.search(loose(name)) and "terminated" in self._roles and "truncated" not in self._roles:
            (flag,) = self._roles["terminated"]
            cure = f'in place of terminated, give [columns] done = "{flag}" and truncated = "{name}"'
            _ask(raised & rows["terminated"], rows["row"], name, "may mark a time limit on a terminated row", cure)
        if self._watched[name] == "going on":
            raised = ~raised & as_numpy(cells.is_valid())
            cure = "give the log a flag that is true at them, and name it as terminated in [columns]"
        elif ENDINGS.isdisjoint(self._roles):
            cure = f'add terminated = "{name}" or truncated = "{name}" to [columns]'
        else:
            cure = f'add done = "{name}" to [columns] if it marks endings of both kinds'
        _ask(raised & ~(rows["terminated"] | rows["truncated"]), rows["row"], name, "may mark endings", cure)

    def _check_pairs(self, rows: NamedArrays, cells: dict[str, Cells]) -> None:
        """Looks at each row with the next of its trajectory, where no flag parts them."""
        earlier, later, in_one_lane = _pairs(rows["trajectory"])
        joined = ~(rows["terminated"] | rows["truncated"])[earlier] & in_one_lane
        if "start" in rows:
            joined &= ~rows["start"][later]
        for name, column in cells.items():
            meaning = self._watched.get(name)
            if meaning == "label":
                codes = as_numpy(pc.dictionary_encode(column, null_encoding="encode").indices)
                labels = ", ".join(f'"{label}"' for label in [name, *self._roles.get("trajectory", ())])
                problem = "changes after this row, and may tell trajectories apart"
                cure = f"add trajectory = [{labels}] to [columns]"
                _ask(joined & (codes[earlier] != codes[later]), rows["row"][earlier], name, problem, cure)
            elif not meaning or (values := self._read(name, column)) is None:
                continue
            elif meaning == "step":
                cure = f'add time = "{name}" to [columns], with time_order = "restarts" if it counts within episodes'
                back = joined & (values[later] < values[earlier])
                _ask(back, rows["row"][earlier], name, "goes back after this row", cure)
            elif meaning == "clock":
                tied = rows["time"][later] == rows["time"][earlier] if "time" in rows else True
                self._clocks[name].note(values[later] - values[earlier], joined & tied, rows["row"][later])
            elif meaning == "start":
                cure = f'add start = "{name}" to [columns]'
                _ask(joined & values[later], rows["row"][later], name, "may mark episodes' starts", cure)
            else:
                gaps = rows["time"][later] - rows["time"][earlier] if "time" in rows else np.ones(1)
                self._note_flag(name, values[earlier], values[later], joined & (gaps > 0), joined & (gaps < 0))

    def _note_flag(self, name: str, first: Array, second: Array, forward: Array, back: Array) -> None:
        """A flag that is raised before a later row of its trajectory is no ending."""
        if (first & forward).any() or (second & back).any():
            del self._watched[name]
        self._last_rows[name] += int(np.count_nonzero(second & forward) + np.count_nonzero(first & back))

    def _read(self, name: str, cells: Cells) -> Array | None:
        """None, and no more watching, if the cells are not of the kind that the name suggests."""
        try:
            if name in self._clocks:
                return self._clocks[name].read(cells)
            return _values(self._watched[name], cells)
        except (InputError, pa.ArrowException):
            del self._watched[name]
            return None

    def finish(self) -> None:
        for name, meaning in self._watched.items():
            if meaning == "flag" and self._last_rows[name] >= (
                1 if _LEAVING.fullmatch(loose(name)) else _TELLING_LAST_ROWS
            ):
                raise InputError(
                    f'it is set only on the last rows of trajectories, and may end them: add terminated = "{name}" to'
                    f' [columns], or ignore = ["{name}"]',
                    column=name,
                )

    def checking_order(self, chunks: Iterable[NamedArrays], reverses_ties: bool) -> Iterator[NamedArrays]:
        """Passes on the ordered rows, and then asks if their endings or an unused clock speak against that order."""
        flagged = "trajectory" in self._roles and not {"terminated", "done"}.isdisjoint(self._roles)
        watching = self._chained and flagged and not self._columns.time_order
        opening = None  # a terminated row that others follow, so long as all such are their trajectories' first
        waiting: list[NamedArrays] = []
        for chunk in chunks:
            lanes = chunk["trajectory"]
            if watching and "last" in chunk and np.any(chunk["terminated"][1:] & (lanes[1:] == lanes[:-1])):
                watching = False  # the usual log shows it by neighbours alone
            if watching and "last" in chunk:
                rows = join([*waiting, {role: chunk[role] for role in _ORDERING if role in chunk}])
                following = successors(rows["trajectory"])
                ended, followed = rows["terminated"], following >= 0
                waiting = [take(rows, np.flatnonzero(~followed & ~rows["last"]))]
                watching = not np.any(followed & ended.take(following))
                tied = rows["time"].take(following) == rows["time"] if "time" in rows else True
                if opening is None and (found := followed & ended & tied).any():
                    opening = int(rows["row"][found.argmax()])
            yield chunk
        for name in self._clocks:
            self._check_clock(name, reverses_ties)
        if watching and opening is not None:
            raise InputError(
                "only the first rows of trajectories are terminated, as if the newest came first: add time_order ="
                ' "newest_first" to [columns], or time_order = "sort" if the oldest do',
                row=opening,
            )

    def _check_clock(self, name: str, reverses_ties: bool) -> None:
        clock, (time, *_) = self._clocks[name], self._roles.get("time", [""])
        along, against = clock.moves[::-1] if reverses_ties else clock.moves
        if time:
            wrong = against > 0
        elif clock.is_time_of_day:  # it goes back every midnight
            wrong = against > 0 and not any(other.moves[reverses_ties] for other in self._clocks.values())
        else:  # a local clock goes back an hour in autumn
            wrong = against > along / 20 or (clock.goes_far_back and not reverses_ties)
        if wrong:
            named = f'["{time}", "{name}"]' if time and clock.is_time_of_day else f'"{name}"'
            raise InputError(
                f'by this column, the rows are not in order: add time = {named} to [columns], or ignore = ["{name}"]',
                row=clock.examples[not reverses_ties],
                column=name,
            )


class _UnusedClock:
    """A column of dates or times of day. `moves` counts the links over which it goes forward, and back."""

    def __init__(self, first: Cells) -> None:
        first = first.filter(~is_blank(first))
        if not len(first):
            raise InputError("no times")
        self.is_time_of_day = bool(np.isfinite(time_of_day_or_nan(first[:100])).all())
        self.read = time_of_day_or_nan
        if not self.is_time_of_day:
            clock = find_clock(first, (), ColumnMapping(), ".")
            if not clock.is_dated and clock(first).min() < _LEAST_DATE:
                raise InputError("a quantity, such as the time that is left")
            self.read = clock.or_nan
        self.moves, self.examples, self.goes_far_back = [0, 0], [0, 0], False

    def note(self, gaps: Array, linked: Array, row_numbers: Array) -> None:
        for way, moved in enumerate([linked & (gaps > 0), linked & (gaps < 0)]):
            if not self.moves[way] and moved.any():
                self.examples[way] = int(row_numbers[moved.argmax()])
            self.moves[way] += int(np.count_nonzero(moved))
        self.goes_far_back |= bool(np.any(linked & (gaps < -_HOUR)))


def _pairs(lanes: Array) -> tuple[slice, Array | slice, Array]:
    """Rows, the next in their lanes, and which of these pairs are real. Where lanes come whole, all are neighbours."""
    if (ends := run_ends(lanes)) is None or repeats(lanes.take(ends)):
        return slice(None), (following := successors(lanes)), following >= 0
    goes_on = np.ones(len(lanes), bool)
    goes_on[ends] = False
    return slice(0, -1), slice(1, None), goes_on[:-1]


def _ask(where: Array, row_numbers: Array, name: str, problem: str, cure: str) -> None:
    if where.any():
        row = int(row_numbers[where.argmax()])
        raise InputError(f'it {problem}: {cure}, or ignore = ["{name}"]', row=row, column=name)


def _first_cells(table: Table, roles: Roles, names: list[str]) -> Iterator[tuple[str, Cells]]:
    """The first chunk of each column that has a row for each of the log's, and can be read."""
    try:
        chunk = table.head([*next(iter(roles.values()), [])[:1], *names]) if names else None
    except InputError:
        for name in names if len(names) > 1 else ():
            yield from _first_cells(table, roles, [name])
    else:
        yield from ((name, plain(chunk.cells[name])) for name in names if chunk)


def _values(meaning: str | None, cells: Cells) -> Array:
    if meaning == "going on" and cells.type != pa.bool_():
        with suppress(InputError):
            discounts = Numbers()(cells)  # gamma, where the episode goes on
            cells = pa.array(np.where((discounts >= 0.9) & (discounts < 1), 1, discounts))
    return Numbers()(cells) if meaning == "step" else flags(cells)


def _fits(meaning: str | None, cells: Cells) -> bool:
    if pa.types.is_nested(cells.type):
        return False
    if meaning == "label":  # one that never repeats only numbers the rows
        return bool(pc.count_distinct(cells).as_py() < len(cells))
    with suppress(InputError, pa.ArrowException):
        _values(meaning, cells[:1000])
        return True
    return False


class BlankNextStates:
    """Any part of a named state may be missing. But where only next states are wholly blank, they were never seen."""

    def __init__(self) -> None:
        self._example: int | None = None
        self._is_a_state = False

    def note(self, rows: NamedArrays) -> None:
        self._is_a_state = self._is_a_state or bool(len(_wholly_blank(rows["state"])))
        blank = _wholly_blank(rows["next_state"])
        blank = blank[~(rows["terminated"] | rows.get("gap", False))[blank]]
        if self._example is None and len(blank):
            self._example = int(rows["row"][blank[0]])

    def finish(self, roles: Roles) -> None:
        if self._example is not None and not self._is_a_state:
            raise InputError(
                "the whole next state is blank, but the row is not terminated: add to [columns] next_state = false to"
                ' take it from the next row, or blank = { state = "skip" } to leave out the steps with any blank in a'
                " state",
                row=self._example,
                column=roles["next_state"][0],
            )


def _wholly_blank(states: Array) -> Array:
    rows = np.flatnonzero(np.isnan(states[:, 0]))
    return np.asarray(rows[np.isnan(states[rows]).all(axis=1)])


class DroppedRewards:
    """A row with no successor gives no transition. That is harmless only if its reward is like those that are kept."""

    _LEAST_SHARE = 0.05

    def __init__(self) -> None:
        self._kept: Array = np.zeros((4, 1))
        self._dropped: Array = np.zeros((4, 1))
        self._example: int | None = None

    def note(self, kept: Array, dropped: Array, row_numbers: Array) -> None:
        self._kept = self._kept + _moments(kept)
        self._dropped = self._dropped + _moments(dropped := np.where(np.isfinite(dropped), dropped, 0))
        if self._example is None and dropped.any():
            self._example = int(row_numbers[np.argwhere(dropped)[0, 0]])

    def finish(self, roles: Roles, has_terminal_states: bool, columns: ColumnMapping) -> None:
        if self._example is None or not self._kept[0, 0]:
            return
        if not any(map(self._are_unlike, self._kept.T.tolist(), self._dropped.T.tolist())):
            return
        terminal = ". A state in terminal_states is worth 0, so its reward counts only if it is not listed there"
        terminal = terminal if has_terminal_states else ""
        flagged = "".join(f", truncated = false if {name} marks no real break" for name in roles.get("truncated", ()))
        cure = (
            f'Add to [columns] last_row = "terminated" if a trajectory ends with its last row{flagged}, or last_row ='
            f' "truncated" to leave them out{terminal}'
        )
        raise InputError(
            f"{int(self._dropped[0, 0]):,} rows such as this have no next state, so their rewards would be left out,"
            f" and those are unlike the rest. {cure_for_flagged_cuts(columns) or cure}",
            row=self._example,
            column=", ".join(roles.get("reward", ())) or None,
        )

    def _are_unlike(self, kept: list[float], dropped: list[float]) -> bool:
        """They hold a fair share of all reward, and differ from the kept ones by much and beyond chance."""
        (kept_rows, kept_sum, kept_squares, kept_size), (rows, total, squares, size) = kept, dropped
        if size <= self._LEAST_SHARE * (size + kept_size):
            return False
        if not kept_size:
            return True
        kept_mean, mean = kept_sum / kept_rows, total / rows
        kept_variance, variance = max(0, kept_squares / kept_rows - kept_mean**2), max(0, squares / rows - mean**2)
        gap, chance = abs(mean - kept_mean), math.sqrt((variance + kept_variance) / rows + kept_variance / kept_rows)
        by_much = gap > 2 * math.sqrt(kept_variance) or size / rows > 3 * kept_size / kept_rows
        return min(rows, kept_rows) > 1 and by_much and gap > 3 * chance + 1e-6 * abs(kept_mean)


def cure_for_flagged_cuts(columns: ColumnMapping) -> str:
    """Where the spec has already said what ends a trajectory, and else nothing."""
    if not (columns.silence or columns.last_row):
        return ""
    cure = "They are flagged as truncated: add truncated = false to [columns] if that marks no real break; or "
    if columns.silence:
        return cure + 'last_row = "truncated" to leave them out'
    return cure + "give the log columns for the next state; or leave their rewards blank if they are only observations"


def _moments(rewards: Array) -> Array:
    """For each signal: the count, the sum, the sum of squares and the sum of magnitudes."""
    table = as_float64(rewards).reshape(len(rewards), math.prod(rewards.shape[1:]))
    with np.errstate(all="ignore"):  # a bad reward is named by the check that follows
        sums = sizes = np.einsum("ij->j", table)
        if table.min(initial=0) < 0:
            sizes = np.einsum("ij->j", np.abs(table, out=empty(table.shape, np.float64)))
        return np.array([np.full(table.shape[1], len(table)), sums, np.einsum("ij,ij->j", table, table), sizes])
