"""Which of a file's columns play which role."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count, takewhile

from tdstream.data.schema import Schema
from tdstream.errors import InputError
from tdstream.files.sources.table import Request, fold
from tdstream.mapping import ROLES, ColumnMapping

Roles = dict[str, list[str]]  # the file's own names for each role's columns

EXPORT_MARK = "tdstream_format"  # this column of an exported file holds EXPORT_VERSION
EXPORT_VERSION = 1

# What Gymnasium, D4RL, Minari and Stable Baselines call a role, beside its own name.
_ALIASES = {
    "state": ("states", "observation", "observations", "obs"),
    "next_state": ("next_states", "next_observation", "next_observations", "next_obs"),
    "reward": ("rewards",),
    "action": ("actions",),
    "trajectory": ("episode", "episode_id"),
    "terminated": ("terminals", "terminations", "terminal"),
    "truncated": ("timeouts", "truncations"),
}
KNOWN_NAMES = {role: (role, *_ALIASES.get(role, ())) for role in ROLES} | {"start": ("episode_starts", "episode_start")}
# Times and numbers have everyday names, which may well mean something else. These take their roles in a log that needs
# no [columns] at all. Any other, such as a weight, must be named.
_TAKEN_IN_PLAIN_LOGS = ("time", "duration", "ratio")
# Set at time limits as well as at terminations, so the user must say which it is.
_DONE_NAMES = ("done", "dones")


def request_for(columns: ColumnMapping, schema: Schema) -> Request:
    named = [name for names in columns.named().values() for name in names] + list(schema.signal_names or ())
    known = {name + part for names in KNOWN_NAMES.values() for name in names for part in ("", "_0")}
    return Request(columns, named, frozenset(known | {EXPORT_MARK}))


def assign_roles(names: list[str], columns: ColumnMapping, schema: Schema) -> Roles:
    """The file's own spelling of each role's columns. Roles that it lacks are left out."""
    header = _Header(names)
    roles = {role: header.require(wanted, role) for role, wanted in columns.named().items()}
    taken = {name for found in roles.values() for name in found}
    for role in _open_roles(columns, EXPORT_MARK in names):
        found = _guess(role, header, roles, schema)
        if found and (taken.isdisjoint(found) or role == "reward"):  # a sensor is often both state and signal
            roles[role] = found
    if not schema.actions:
        roles.pop("action", None)
    needed = {"state": not columns.state_by_count, "reward": True, "action": schema.actions}
    if missing := next((role for role in needed if needed[role] and role not in roles), None):
        raise InputError(f'no column holds the {missing}: add {missing} = "..." to [columns]. The file has {header}')
    _check_widths(roles, schema)
    _check_done_flag(roles, header)
    return roles


def state_roles(names: list[str], columns: ColumnMapping) -> Roles:
    """For a file that only lists states."""
    header = _Header(names)
    if found := header.known("state") or header.find_all(columns.state or []):
        return {"state": found}
    raise InputError(f"expected a column named state, or state_0, state_1 and so on; the file has {header}")


def _open_roles(columns: ColumnMapping, exported: bool) -> list[str]:
    """The roles that a column may take by its name alone."""
    given = columns.named()
    everyday = {role for role, kind in ROLES.items() if kind in ("time", "number") and not exported}
    closed = {*given, *(everyday if given else everyday.difference(_TAKEN_IN_PLAIN_LOGS))}
    if columns.silence or columns.state_by_count:
        closed.add("next_state")
    if columns.state_by_count:
        closed.add("state")
    return [role for role in ROLES if role not in closed]


def _guess(role: str, header: "_Header", roles: Roles, schema: Schema) -> list[str]:
    if role == "reward":
        return header.find_all(schema.signal_names or []) or header.known(role)
    if role == "next_state":
        state = roles.get("state", [])
        follows_another = header.known("state") not in ([], state)
        return header.find_all([f"next_{name.strip()}" for name in state]) or (
            [] if follows_another else header.known(role)
        )
    return header.known(role)


def _check_widths(roles: Roles, schema: Schema) -> None:
    widths = {"state": schema.width, "next_state": schema.width, "reward": schema.signals or 1}
    for role in roles:
        if role != "trajectory" and len(roles[role]) not in (1, width := widths.get(role, 1)):
            raise InputError(f"[columns] {role} comes to {len(roles[role])} columns, but the spec calls for {width}")


def _check_done_flag(roles: Roles, header: "_Header") -> None:
    used = {name for found in roles.values() for name in found}
    for name in (name for word in _DONE_NAMES for name in header.find(word)):
        if name not in used and not {"terminated", "truncated"} & set(roles):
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

    def known(self, role: str) -> list[str]:
        return next(filter(None, map(self.find, KNOWN_NAMES[role])), [])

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
