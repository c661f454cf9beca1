"""Which of a file's columns play which role."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import count, takewhile

from tdstream.data.named import Field, NamedState
from tdstream.data.schema import Schema
from tdstream.data.words import fold
from tdstream.errors import InputError
from tdstream.files.sources.table import TableRequest, loose, natural_order
from tdstream.mapping import ROLES, ColumnMapping

# The file's own names for each role's columns. A named state has one for each of its places, so a list column repeats.
Roles = dict[str, list[str]]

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
NEXT_SPELLINGS = ("next_{}", "{}_next", "{}'", "{}_prime", "{}_tp1", "next/{}")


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
        self._parts = defaultdict[str, list[str]](list)
        for key, (name, *_) in self._spellings.items():
            for slash in re.finditer("/", key):
                self._parts[key[: slash.start()]].append(name)

    def __str__(self) -> str:
        return (", ".join(self.names[:30]) or "no columns") + (", ..." if len(self.names) > 30 else "")

    def find(self, wanted: str) -> list[str]:
        """The column of that name, or else its parts: name_0, name_1 and so on, or name/a, name/b in sorted order."""
        if found := self._one(wanted):
            return [found]
        return self._numbered(wanted, 0) or sorted(self._parts.get(loose(wanted), ()), key=natural_order)

    def find_field(self, field: Field, wanted: str) -> list[str]:
        """A column for each of the field's places, or nothing. A vector's parts may also count from 1."""
        found = self.find(wanted) or (self._numbered(wanted, 1) if field.size else [])
        if len(found) not in (0, 1, field.width):
            problem = f"it comes to {len(found)} columns, but [state] calls for {field.width}"
            raise InputError(problem, column=wanted)
        return found * field.width if len(found) == 1 else found

    def find_state(self, named: NamedState, wanted: Sequence[str]) -> list[str]:
        """Nothing, unless there is a name for each field or for each place, and every one is there."""
        if len(wanted) == len(named.fields):
            found = [name for parts in takewhile(bool, map(self.find_field, named.fields, wanted)) for name in parts]
        else:
            found = self.find_all(wanted)
        return found if len(found) == len(named.names) else []

    def _numbered(self, wanted: str, first: int) -> list[str]:
        return list(takewhile(bool, (self._one(f"{wanted}_{part}") for part in count(first))))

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
    roles = found_roles(header, columns, schema)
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
    return roles


def found_roles(header: Header, columns: ColumnMapping, schema: Schema) -> Roles:
    """Those that `[columns]` gives or the columns' names show, whether or not they are enough."""
    given, roles = columns.named(), Roles()
    if schema.named and not columns.state_by_count:
        roles["state"] = _named_state(header, schema.named, given.pop("state", None), "state")
        if "next_state" in given:
            roles["next_state"] = _named_state(header, schema.named, given.pop("next_state"), "next_state")
    roles |= {role: header.require(wanted, role) for role, wanted in given.items()}
    taken = {name for found in roles.values() for name in found}
    for role in _open_roles(columns, exported=EXPORT_MARK in header.names):
        found = [] if role in roles else _guess(role, header, roles, schema)
        if found and (taken.isdisjoint(found) or role == "reward"):  # a sensor is often both state and signal
            roles[role] = found
    _settle_endings(roles, header, columns)
    return roles


def _spellings(named: NamedState, patterns: Iterable[str]) -> list[list[str]]:
    return [[pattern.replace("{}", name) for name in named.places] for pattern in patterns]


def _first_state(header: Header, named: NamedState, spellings: Iterable[Sequence[str]]) -> list[str]:
    return next(filter(None, (header.find_state(named, wanted) for wanted in spellings)), [])


def _named_state(header: Header, named: NamedState, given: list[str] | None, role: str) -> list[str]:
    """By the fields' own names, or else by the `given` ones: those of columns, or that of an object with the fields."""
    if given:
        if found := _first_state(header, named, [*_spellings(named, [given[0] + "/{}"] * (len(given) == 1)), given]):
            return found
        found = header.require(given, role)
        raise InputError(
            f"[columns] {role} comes to {len(found)} columns, but [state] has {len(named.fields)}: name one for each"
            f" of {', '.join(list(named.places)[:12])}, in that order"
        )
    nested, prefixed = ([f"{name}{joint}{{}}" for name in KNOWN_NAMES[role]] for joint in "/_")
    spellings = _spellings(named, [*nested, "{}", *prefixed])
    if found := _first_state(header, named, spellings):
        owners = dict(zip(found, named.owners, strict=True))
        for name, field in zip(found, named.owners, strict=True):
            if owners[name] is not field:
                raise InputError(f"it could be either {field.name} or {owners[name].name} of [state]", column=name)
        return found
    lacking = [
        [name for field, name in zip(named.fields, wanted, strict=True) if not header.find_field(field, name)]
        for wanted in (spellings[len(nested)], *spellings)
    ]
    raise InputError(
        "[state] has it, but the log does not. If it has another name there, list the state's columns in the order of"
        f" [state], with state = [...] in [columns]. The file has {header}",
        column=min(lacking, key=len)[0],
    )


def _named_next_state(header: Header, named: NamedState, state: list[str]) -> list[str]:
    known = KNOWN_NAMES["next_state"]
    spellings = _spellings(named, [name + "/{}" for name in known])
    spellings += [[pattern.format(name) for name in state] for pattern in NEXT_SPELLINGS]
    spellings += _spellings(named, [*NEXT_SPELLINGS, *(name + "_{}" for name in known)])
    stands_alone = len(named.fields) == 1 and header.known("state") in ([], list(dict.fromkeys(state)))
    return _first_state(header, named, spellings + _spellings(named, known if stands_alone else ()))


def state_roles(header: Header, columns: ColumnMapping, schema: Schema) -> Roles:
    """For a file of states to value, which may be the log itself."""
    if schema.named:
        given = columns.state if header.find_all(columns.state or []) else None
        return {"state": _named_state(header, schema.named, given, "state")}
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
    if role == "next_state" and schema.named:
        return _named_next_state(header, schema.named, roles["state"])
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
