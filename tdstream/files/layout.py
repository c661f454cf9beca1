"""Which of a file's columns play which role."""

from collections import defaultdict
from itertools import count, takewhile

from tdstream.columns import Columns
from tdstream.core.shape import Shape
from tdstream.errors import InputError
from tdstream.files.sources.table import fold
from tdstream.files.usual import AMBIGUOUS, EVERYDAY, USUAL

Layout = dict[str, list[str]]


def named(columns: Columns) -> Layout:
    """The names that `[columns]` gives, by role."""
    given = {role: getattr(columns, role) for role in USUAL}
    return {role: [names] if isinstance(names, str) else names for role, names in given.items() if names}


def lay_out(names: list[str], columns: Columns, shape: Shape) -> Layout:
    """The file's own spelling of each role's columns. Roles that it lacks are left out."""
    header = _Header(names)
    layout = {role: header.require(wanted, role) for role, wanted in named(columns).items()}
    if "reward" not in layout and shape.signal_names and all(map(header.find, shape.signal_names)):
        layout["reward"] = header.require(list(shape.signal_names), "reward")
    taken = {name for found in layout.values() for name in found}
    for role in _open_roles(columns):
        found = next(filter(None, map(header.find, USUAL[role])), [])
        if found and role not in layout and taken.isdisjoint(found):
            layout[role] = found
    if not shape.actions:
        layout.pop("action", None)
    needed = {"state": not columns.state_by_count, "reward": True, "action": shape.actions}
    for role in (role for role in needed if needed[role] and role not in layout):
        raise InputError(f'no column holds the {role}: add {role} = "..." to [columns]. The file has {header}')
    _check_widths(layout, shape)
    _check_done_flag(layout, header)
    return layout


def lay_out_states(names: list[str], columns: Columns) -> Layout:
    """For a file that only lists states."""
    header = _Header(names)
    usual = next(filter(None, map(header.find, USUAL["state"])), None)
    return {"state": usual or header.require(columns.state or ["state"], "state")}


def _open_roles(columns: Columns) -> list[str]:
    """The roles that a column may take by its name alone."""
    closed = set(EVERYDAY) if named(columns) else set()
    if columns.silence or not set(map(fold, columns.state or ())) <= set(USUAL["state"]):
        closed.add("next_state")  # it would follow some other state than the one asked for
    if columns.state_by_count:
        closed |= {"state", "next_state"}
    return [role for role in USUAL if role not in closed]


def _check_widths(layout: Layout, shape: Shape) -> None:
    widths = {"state": shape.width, "next_state": shape.width, "reward": shape.signals or 1}
    for role in layout:
        if role != "trajectory" and len(layout[role]) not in (1, width := widths.get(role, 1)):
            raise InputError(f"[columns] {role} comes to {len(layout[role])} columns, but the spec calls for {width}")


def _check_done_flag(layout: Layout, header: "_Header") -> None:
    used = {name for found in layout.values() for name in found}
    for name in (name for word in AMBIGUOUS for name in header.find(word)):
        if name not in used and not {"terminated", "truncated"} & set(layout):
            raise InputError(
                f'it may mark terminations or time limits: add terminated = "{name}" to [columns], with time_limit if'
                f' it marks both, or truncated = "{name}"',
                column=name,
            )


class _Header:
    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._spellings = defaultdict[str, list[str]](list)
        for name in names:
            self._spellings[fold(name)].append(name)

    def __str__(self) -> str:
        names = [name for name in self._names if name]
        return (", ".join(names[:30]) or "no columns") + (", ..." if len(names) > 30 else "")

    def find(self, wanted: str) -> list[str]:
        """The column of that name, or else its numbered parts name_0, name_1 and so on."""
        if found := self._one(wanted):
            return [found]
        return list(takewhile(bool, (self._one(f"{wanted}_{part}") for part in count())))

    def require(self, wanted: list[str], role: str) -> list[str]:
        for name in wanted:
            if not self.find(name):
                raise InputError(f"[columns] {role} names {name!r}, but the file has only {self}")
        return [found for name in wanted for found in self.find(name)]

    def _one(self, wanted: str) -> str:
        spellings = self._spellings.get(fold(wanted), [""])
        if len(spellings) == 1:
            return spellings[0]
        if spellings.count(wanted) == 1 and len(wanted) == 1:  # x and X are often different quantities
            return wanted
        raise InputError(
            f"several columns have this name ({', '.join(map(repr, spellings))}): rename one", column=wanted
        )
