"""Which of a file's columns play which role."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import count, takewhile

from tdstream.data.schema import Schema
from tdstream.errors import InputError
from tdstream.files.sources.table import TableRequest, fold, loose, natural_order
from tdstream.mapping import ROLES, ColumnMapping

Roles = dict[str, list[str]]  # the file's own names for each role's columns

EXPORT_MARK = "tdstream_format"  # this column of an exported file holds its format's version
EXPORT_VERSION = 2  # the latest; a file whose columns the first release knew is still written as 1

# What Gymnasium, D4RL, Minari, Stable-Baselines3, RLlib, d3rlpy and MushroomRL call a role, beside its own name.
_ALIASES = {
    "state": ("states", "observation", "observations", "obs"),
    "next_state": ("next_states", "next_observation", "next_observations", "next_obs", "new_obs"),
    "reward": ("rewards",),
    "action": ("actions",),
    "trajectory": ("episode", "episode_id", "eps_id", "trajectory_id"),
    "terminated": ("terminals", "terminations", "terminal", "terminateds", "absorbing"),
    "truncated": ("timeouts", "truncations", "truncateds", "timeout"),
    "done": ("dones", "episode_terminals"),
}
KNOWN_NAMES = {role: (role, *_ALIASES.get(role, ())) for role in ROLES} | {"start": ("episode_starts", "episode_start")}
ENDINGS = frozenset(("terminated", "truncated", "done"))
# Times and numbers have everyday names, which may well mean something else. These take their roles in a log that needs
# no [columns] at all. Any other, such as a weight, must be named.
_TAKEN_IN_PLAIN_LOGS = ("time", "duration", "ratio")


def request_for(columns: ColumnMapping, schema: Schema) -> TableRequest:
    return TableRequest(columns, schema, [EXPORT_MARK, *(name for names in KNOWN_NAMES.values() for name in names)])


class Header:
    """A table's column names, less those that `ignore` lists."""

    def __init__(self, names: list[str], columns: ColumnMapping) -> None:
        ignored = set(map(loose, columns.ignore or ()))
        self.names = [name for name in names if name and loose(name) not in ignored]
        self._spellings = defaultdict[str, list[str]](list)
        for name in self.names:
            self._spellings[loose(name)].append(name)

    def __str__(self) -> str:
        return (", ".join(self.names[:30]) or "no columns") + (", ..." if len(self.names) > 30 else "")

    def find(self, wanted: str) -> list[str]:
        """The column of that name, or else its parts: name_0, name_1 and so on, or name/a, name/b in sorted order."""
        if found := self._one(wanted):
            return [found]
        if numbered := list(takewhile(bool, (self._one(f"{wanted}_{part}") for part in count()))):
            return numbered
        prefix = loose(wanted) + "/"
        return sorted((names[0] for key, names in self._spellings.items() if key.startswith(prefix)), key=natural_order)

    def find_all(self, wanted: Sequence[str]) -> list[str]:
        """Nothing, unless every one is there."""
        found = list(takewhile(bool, map(self.find, wanted)))
        return [name for parts in found for name in parts] if len(found) == len(wanted) else []

    def known(self, role: str) -> list[str]:
        return next(filter(None, map(self.find, KNOWN_NAMES[role])), [])

    def require(self, wanted: list[str], role: str) -> list[str]:
        for name in wanted:
            if not self.find(name):
                raise InputError(f"[columns] {role} names {name!r}, but the file has only {self}")
        return self.find_all(wanted)

    def _one(self, wanted: str) -> str:
        alike = self._spellings.get(loose(wanted), [""])
        spellings = [name for name in alike if fold(name) == fold(wanted)] or alike
        if len(spellings) == 1:
            return spellings[0]
        if spellings.count(wanted) == 1 and len(wanted) == 1:  # x and X are often different quantities
            return wanted
        raise InputError(
            f"several columns have this name ({', '.join(map(repr, spellings))}): rename one", column=wanted
        )


def assign_roles(header: Header, columns: ColumnMapping, schema: Schema) -> Roles:
    """Roles that no column has are left out."""
    roles = {role: header.require(wanted, role) for role, wanted in columns.named().items()}
    taken = {name for found in roles.values() for name in found}
    for role in _open_roles(columns, exported=EXPORT_MARK in header.names):
        found = _guess(role, header, roles, schema)
        if found and (taken.isdisjoint(found) or role == "reward"):  # a sensor is often both state and signal
            roles[role] = found
    if not schema.actions:
        roles.pop("action", None)
    if "state" not in roles and not columns.state_by_count:
        raise _lacking("state", header)
    if "reward" not in roles and not isinstance(columns.reward, float):
        raise _lacking("reward", header, ", or a constant such as reward = 1,")
    if "action" not in roles and schema.actions:
        raise _lacking("action", header)
    if not roles:
        raise _lacking("trajectory", header)
    for role, names in roles.items():
        most = 2 if role == "time" and isinstance(columns.time, list) else 1
        if len(names) > most and ROLES[role] not in ("state", "reward", "label"):
            raise InputError(f"[columns] {role} comes to {len(names)} columns, but the spec calls for {most}")
    _settle_endings(roles, header, columns)
    return roles


def state_roles(header: Header, columns: ColumnMapping) -> Roles:
    """For a file of states to value, which may be the log itself."""
    if found := header.find_all(columns.state or []) or header.known("state"):
        return {"state": found}
    raise InputError(
        "expected a column named state, or state_0, state_1 and so on, or those that [columns] names;"
        f" the file has {header}"
    )


def _lacking(role: str, header: Header, other_cure: str = "") -> InputError:
    return InputError(f'no column holds the {role}: add {role} = "..."{other_cure} to [columns]. The file has {header}')


def _open_roles(columns: ColumnMapping, exported: bool) -> list[str]:
    """The roles that a column may take by its name alone."""
    given = columns.named()
    everyday = {role for role, kind in ROLES.items() if kind in ("time", "number") and not exported}
    closed = {*given, *columns.switched_off(), *(everyday if given else everyday.difference(_TAKEN_IN_PLAIN_LOGS))}
    if columns.silence or columns.state_by_count:
        closed.add("next_state")
    if columns.state_by_count:
        closed.add("state")
    if not ENDINGS.isdisjoint(given):
        closed.add("done")
    return [role for role in ROLES if role not in closed]


def _guess(role: str, header: Header, roles: Roles, schema: Schema) -> list[str]:
    if role == "reward":
        return header.find_all(schema.signal_names or []) or header.known(role)
    if role == "next_state":
        state = [name.strip() for name in roles.get("state", [])]
        follows_another = header.known("state") not in ([], roles.get("state", []))
        return (
            header.find_all([f"next_{name}" for name in state])
            or header.find_all([f"{name}_next" for name in state])
            or ([] if follows_another else header.known(role))
        )
    if role == "trajectory" and header.known(role) == ["eps_id"]:  # in RLlib, an episode's agents share its id
        return ["eps_id", *header.find("agent_index")]
    if role == "done" and {"terminated", "truncated"} <= roles.keys():
        return []
    if role == "done" and roles.get("terminated") == ["absorbing"]:  # MushroomRL
        return header.find("last") or header.known(role)
    return header.known(role)


def _settle_endings(roles: Roles, header: Header, columns: ColumnMapping) -> None:
    """A done flag is set at every ending, so it takes a second flag or a time limit to tell which kind."""
    terminated = loose(roles.get("terminated", [""])[0])
    if terminated == "terminal" and "done" in roles and not columns.terminated and header.find("pscore"):
        roles["truncated"] = roles.pop("terminated")  # SCOPE-RL's word for the time limit
    elif terminated in KNOWN_NAMES["done"] and "truncated" in roles and not (columns.truncated or columns.done):
        roles["done"] = roles.pop("terminated")  # Stable-Baselines3 sets dones at its timeouts too
    if ENDINGS.intersection(roles) != {"done"}:
        return
    (name,) = roles.pop("done")
    if columns.terminated is False and not columns.time_limit:
        roles["truncated"] = [name]
    elif columns.time_limit or columns.truncated is False:
        roles["terminated"] = [name]
    else:
        raise InputError(
            f'it may mark terminations or time limits: add terminated = "{name}" to [columns], with time_limit if'
            f' it marks both, or truncated = "{name}"',
            column=name,
        )
