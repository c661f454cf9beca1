"""Which of a file's columns play which role."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count, takewhile

from tdstream.data.schema import Schema
from tdstream.errors import InputError
from tdstream.files.sources.table import fold
from tdstream.files.usual import AMBIGUOUS, EVERYDAY, USUAL
from tdstream.mapping import ColumnMapping

Layout = dict[str, list[str]]


def named(columns: ColumnMapping) -> Layout:
    """The names that `[columns]` gives, by role."""
    given = {role: getattr(columns, role) for role in USUAL}
    return {role: [names] if isinstance(names, str) else names for role, names in given.items() if names}


def lay_out(names: list[str], columns: ColumnMapping, schema: Schema) -> Layout:
    """The file's own spelling of each role's columns. Roles that it lacks are left out."""
    header = _Header(names)
    layout = {role: header.require(wanted, role) for role, wanted in named(columns).items()}
    taken = {name for found in layout.values() for name in found}
    for role in _open_roles(columns):
        found = _guess(role, header, layout, schema)
        if found and (taken.isdisjoint(found) or role == "reward"):  # a sensor is often both state and signal
            layout[role] = found
    if not schema.actions:
        layout.pop("action", None)
    needed = {"state": not columns.state_by_count, "reward": True, "action": schema.actions}
    if missing := next((role for role in needed if needed[role] and role not in layout), None):
        raise InputError(f'no column holds the {missing}: add {missing} = "..." to [columns]. The file has {header}')
    _check_widths(layout, schema)
    _check_done_flag(layout, header)
    return layout


def lay_out_states(names: list[str], columns: ColumnMapping) -> Layout:
    """For a file that only lists states."""
    header = _Header(names)
    if found := header.usual("state") or header.find_all(columns.state or []):
        return {"state": found}
    raise InputError(f"expected a column named state, or state_0, state_1 and so on; the file has {header}")


def _open_roles(columns: ColumnMapping) -> list[str]:
    """The roles that a column may take by its name alone."""
    given = named(columns)
    closed = {*given, *(EVERYDAY if given else ())}
    if columns.silence or columns.state_by_count:
        closed.add("next_state")
    if columns.state_by_count:
        closed.add("state")
    return [role for role in USUAL if role not in closed]


def _guess(role: str, header: "_Header", layout: Layout, schema: Schema) -> list[str]:
    if role == "reward":
        return header.find_all(schema.signal_names or []) or header.usual(role)
    if role == "next_state":
        state = layout.get("state", [])
        follows_another = header.usual("state") not in ([], state)
        return header.find_all([f"next_{name.strip()}" for name in state]) or (
            [] if follows_another else header.usual(role)
        )
    return header.usual(role)


def _check_widths(layout: Layout, schema: Schema) -> None:
    widths = {"state": schema.width, "next_state": schema.width, "reward": schema.signals or 1}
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

    def find_all(self, wanted: Sequence[str]) -> list[str]:
        """Nothing, unless every one is there."""
        found = [self.find(name) for name in wanted]
        return [name for parts in found for name in parts] if all(found) else []

    def usual(self, role: str) -> list[str]:
        return next(filter(None, map(self.find, USUAL[role])), [])

    def require(self, wanted: list[str], role: str) -> list[str]:
        for name in wanted:
            if not self.find(name):
                raise InputError(f"[columns] {role} names {name!r}, but the file has only {self}")
        return self.find_all(wanted)

    def _one(self, wanted: str) -> str:
        spellings = self._spellings.get(fold(wanted), [""])
        if len(spellings) == 1:
            return spellings[0]
        if spellings.count(wanted) == 1 and len(wanted) == 1:  # x and X are often different quantities
            return wanted
        raise InputError(
            f"several columns have this name ({', '.join(map(repr, spellings))}): rename one", column=wanted
        )
