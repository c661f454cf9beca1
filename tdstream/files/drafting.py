"""Drafts a spec from a log. It infers the state and the actions, and asks for the reward and the endings."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from tdstream.data.schema import Schema
from tdstream.draft_text import DraftedSpec, as_name, auto_model, given
from tdstream.errors import InputError
from tdstream.estimators.design.families import kind_of
from tdstream.estimators.options import MOST_ACTIONS
from tdstream.files.export import ORIGINS
from tdstream.files.kinds import MOST_LISTED, ColumnKinds
from tdstream.files.questions import ARRIVALS, may_be_next, may_order_rows, may_tell_trajectories
from tdstream.files.roles import (
    EXPORT_MARK,
    NEXT_SPELLINGS,
    Header,
    Roles,
    found_roles,
    request_for,
)
from tdstream.files.sources import open_table
from tdstream.files.sources.table import FILE_COLUMN, Table, loose
from tdstream.files.staging import paths_of
from tdstream.mapping import ColumnMapping
from tdstream.spec import load_spec
from tdstream.state_table import named_state

_UNUSABLE = {"empty": "empty", "time": "times", "text": "neither numbers nor labels"}
_PART = re.compile(r"(.+)(_0|\[0\])")
_LATER = "what comes after the step"
_MEANINGS = {
    "duration": "the length of each step, so that gamma is per unit of it",
    "ratio": "the importance ratio of each step's action",
}
_STATES = ("state", "next_state")


def spec_for(
    log: Any,
    *,
    gamma: float,
    state: str | Sequence[str] | Mapping[str, Any] | None = None,
    name: str | None = None,
    features: Any = None,
    lam: float | None = None,
    control: bool = False,
    **keys: Any,
) -> DraftedSpec:
    """A spec for this log, as `tdstream.spec_for` describes it."""
    listed = [state] if isinstance(state, str) else None if state is None else list(state)
    columns = load_spec({"name": "log", "states": 1, "columns": keys | {"state": listed}}).columns
    rewards = columns.named().get("reward", [])
    shape = Schema(signals=len(rewards) if rewards[1:] else None)
    request = request_for(columns, shape)  # it owns the table's temporary files
    request.takes_any_header = True
    table = open_table(log, request)
    features = {"kind": features} if isinstance(features, str) else features
    with table.naming_files():
        draft = _Draft(table, columns, shape, state if isinstance(state, Mapping) else {})
        draft.ask_for_what_is_open()
        draft.infer_state(wants_labels=isinstance(features, dict) and kind_of(features) == "tabular")
        actions = draft.actions()
        if control and not actions:
            raise InputError(f'a policy needs actions: give action="...". The log has {draft.header}')
        content: dict[str, Any] = {
            "name": name or _name_of(log),
            "actions": actions,
            "rewards": rewards if rewards[1:] else None,
        }
        model = auto_model(gamma, features, lam, control)
        content |= {"state": draft.state, "models": {"auto": model}, "columns": draft.keys()}
    return DraftedSpec.of(content, draft.left_out, draft.possible_labels())


def _name_of(log: Any) -> str:
    return next((as_name(path.name.partition(".")[0]) for path in paths_of(log)), "") or "log"


class _Draft:
    def __init__(self, table: Table, columns: ColumnMapping, shape: Schema, said: Mapping[str, Any]) -> None:
        self.header, self._columns, self._said = Header(table.names, columns), columns, said
        self.state: dict[str, Any] = {}
        self.left_out: dict[str, str] = {}
        self._sources: dict[str, list[str]] = {}  # the log's columns for each of the state's fields
        self._later: dict[str, str] = {}  # the column that may hold another's next value
        self._roles = roles = found_roles(self.header, columns, shape)
        taken = {name for role, names in roles.items() if role != "state" for name in names}
        taken |= {EXPORT_MARK, *ORIGINS, FILE_COLUMN if table.files else ""}
        self._free = [name for name in dict.fromkeys(self.header.names) if name not in taken]
        names = [*self._free, *roles.get("state", ()), *roles.get("action", ())]
        if not names:
            raise InputError(f"no column is left for the state; the log has {self.header}")
        self._kinds = ColumnKinds(table, columns, list(dict.fromkeys(names)), roles.get("trajectory", []))

    def ask_for_what_is_open(self) -> None:
        columns, kinds, questions = self._columns, self._kinds, []
        others = [name for name in self._free if name not in (self._roles["state"] if columns.state else ())]
        if "reward" not in self._roles and not isinstance(columns.reward, float):
            numbers = [name for name in others if kinds.is_flag(name) or self._is_quantity(name)]
            questions.append(
                f'Which column is the reward? Give reward="...", or reward=1 to count steps{_candidates(numbers)}'
            )
        is_said = columns.terminated is False or columns.last_row or columns.time_limit or columns.silence
        if not (is_said or {"terminated", "done"} & self._roles.keys()):
            flags = list(filter(kinds.is_flag, others))
            if flags or {"trajectory", "start"} & self._roles.keys():
                questions.append(
                    'Where do trajectories end for good? Give terminated="..." for a flag, last_row="terminated" if'
                    f" each ends with its last row, or terminated=False if the log merely stops{_candidates(flags)}"
                )
        if len(columns.next_state or ()) > 1 and "state" not in self._roles:
            questions.append("Which columns are the state? Give state=[...], in the order of the next state's")
        for role in self._roles_in_doubt():
            name = self._roles[role][0]
            questions.append(
                f'Is {name} {_MEANINGS[role]}? Give {role}="{name}" if so, or {role}=False if it is an ordinary column'
            )
        if questions:
            raise InputError(". ".join(questions))

    def _roles_in_doubt(self) -> list[str]:
        """Those that change every value, and were taken by an everyday name from what might be part of the state."""
        state = self._roles.get("state", [])
        if EXPORT_MARK in self.header.names or (state and self._is_whole_state()):
            return []
        return [role for role in _MEANINGS if role in self._roles and role not in self._columns.named()]

    def _is_quantity(self, name: str) -> bool:
        try:
            return bool(self._kinds.kind(name) == "number")
        except InputError:  # a fault in it can wait until it is known to be needed
            return True

    def infer_state(self, wants_labels: bool) -> None:
        """With `wants_labels`, as for a table, whole numbers are labels."""
        self._sources = self._named_sources() if self._columns.state else self._inferred_sources()
        if not self._sources:
            raise InputError(f"no column can be the state: list some with state=[...]. The log has {self.header}")
        for field, names in self._sources.items():
            kind = self._said.get(field) or ({"size": len(names)} if names[1:] else self._usable_kind(names[0]))
            is_whole = (
                wants_labels and kind == "number" and not self._said.get(field) and self._kinds.is_whole(names[0])
            )
            self.state[field] = "label" if is_whole else kind
        named, roles = named_state(self.state), self._state_roles()
        if "next_state" not in roles:
            self._ask_about_the_future()
        following = set(roles.get("next_state", ()))
        self.left_out = {name: why for name, why in self.left_out.items() if name not in following}
        labels = {
            field: [roles[role][named.places[field].start] for role in _STATES if role in roles]
            for field, kind in self.state.items()
            if kind == "label" and not self._said.get(field)
        }
        listed = self._kinds.few_labels(labels, MOST_LISTED, self._roles.get("terminated", []))
        self.state |= {field: few for field, few in listed.items() if few}

    def possible_labels(self) -> list[str]:
        """The fields that were inferred to be numbers, and may yet be codes."""
        numbers = [field for field, kind in self.state.items() if kind == "number" and not self._said.get(field)]
        return [field for field in numbers if self._kinds.may_be_code(self._sources[field][0])]

    def _usable_kind(self, name: str) -> Any:
        if name in self._roles.get("trajectory", ()) and len(self._roles["trajectory"]) == 1:
            raise InputError("it tells trajectories apart, so it cannot be in the state too", column=name)
        if isinstance(kind := self._kinds.kind(name), str) and kind in _UNUSABLE:
            raise InputError(f"its cells are {_UNUSABLE[kind]}, so it cannot be in the state", column=name)
        if kind == "label" and (what := self._kinds.tells_apart(name)):
            raise InputError(
                f"it has a label for each {what}, so it looks like an id; take it out of state", column=name
            )
        return kind

    def _named_sources(self) -> dict[str, list[str]]:
        """The name of an object stands for all that it holds."""
        sources: dict[str, list[str]] = {}
        for wanted in self._columns.state:
            found = self.header.find(wanted)
            is_object = loose(found[0]).startswith(loose(wanted) + "/")
            sources |= {name.partition("/")[2]: [name] for name in found} if is_object else {wanted: found}
        return sources

    def _is_whole_state(self) -> bool:
        """Whether the columns with a state's usual names are all of it."""
        known = self._roles.get("state", [])
        has_parts = len(known) > 1 or any("/" in name or isinstance(self._kinds.kind(name), dict) for name in known)
        return bool(has_parts or (known and "next_state" in self._roles))

    def _inferred_sources(self) -> dict[str, list[str]]:
        known, is_whole_state = self._roles.get("state", []), self._is_whole_state()
        if is_whole_state:
            self.left_out = dict.fromkeys((name for name in self._free if name not in known), "no part of the state")
        else:
            self.left_out = {name: why for name in self._free if (why := self._unfit(name))}
            self._leave_out_the_future()
        kept = dict.fromkeys(name for name in self._free if name not in self.left_out)
        sources: dict[str, list[str]] = {}
        for name in list(kept):
            parts = self.header.find(first[1]) if (first := _PART.fullmatch(name)) else []
            if first and parts[1:] and all(part in kept and self._kinds.kind(part) == "number" for part in parts):
                sources[first[1]] = parts
                for part in parts:
                    del kept[part]
            elif name in kept:
                sources[name] = [name]
        return {
            field.partition("/")[2] if is_whole_state and "/" in field else field: v for field, v in sources.items()
        }

    def _leave_out_the_future(self) -> None:
        spelled = {loose(name): name for name in self._free}
        for name in (name for name in self._free if name not in self.left_out):
            guesses = [*(loose(pattern.format(name)) for pattern in NEXT_SPELLINGS), *may_be_next(loose(name))]
            for later in filter(None, map(spelled.get, guesses)):
                self._later.setdefault(name, later)
        self.left_out |= dict.fromkeys(self._later.values(), _LATER)

    def _ask_about_the_future(self) -> None:
        """Only some of the state's columns have a next one, or its name does not make sure of it."""
        if self._later and self._columns.next_state is None:
            listed = ", ".join(f'"{self._later.get(names[0], field)}"' for field, names in self._sources.items())
            state = ", ".join(f'"{field}"' for field in self._sources)
            raise InputError(
                f"it may be part of the next state: give state=[{state}] and next_state=[{listed}] if the other columns"
                " stay as they are in a step, or next_state=False to take the next row",
                column=next(iter(self._later.values())),
            )

    def _unfit(self, name: str) -> str | None:
        """Why the column is no part of the state."""
        kinds = self._kinds
        if kinds.is_named_as_id(name):
            return "ids"
        if may_order_rows(name):
            return "times"
        if isinstance(kind := kinds.kind(name), dict) or kind in _UNUSABLE:
            return None if isinstance(kind, dict) else _UNUSABLE[kind]
        is_chained = not {"trajectory", "next_state"} & self._roles.keys()
        if may_tell_trajectories(name) and (is_chained or kinds.distinct(name) > MOST_LISTED):
            return "ids"
        return "ids" if (kinds.tells_apart(name) if kind == "label" else kinds.counts_rows(name)) else None

    def _state_keys(self) -> dict[str, Any]:
        """The keys that find the state's columns where their names alone might not."""
        firsts = {field: field if names[1:] else names[0] for field, names in self._sources.items()}
        is_plain = all(loose(field) == loose(name) for field, name in firsts.items())
        return {"state": None if is_plain else list(firsts.values())}

    def _state_roles(self) -> Roles:
        named = named_state(self.state)
        columns = self._columns.model_copy(update=self._state_keys())
        roles = found_roles(self.header, columns, Schema(state_size=len(named.names), named=named))
        for old, new in ARRIVALS.items() if "next_state" not in roles and columns.next_state is None else ():
            reached = [loose(field).replace(old, new, 1) for field in self._sources]
            if (found := self.header.find_state(named, reached)) and set(found).isdisjoint(roles["state"]):
                return roles | {"next_state": found}
        return roles

    def actions(self) -> int | list[str] | None:
        if "action" not in self._roles:
            return None
        name, *more = self._roles["action"]
        is_choice = not more and (self._kinds.kind(name) == "label" or self._kinds.is_whole(name))
        names = self._kinds.few_labels({name: [name]}, MOST_ACTIONS, []).get(name) if is_choice else None
        if not names:
            if self._columns.action:
                raise InputError(f"expected one of at most {MOST_ACTIONS:,} choices in each row", column=name)
            self.left_out |= dict.fromkeys(self._roles.pop("action"), "actions that are no discrete choices")
            return None
        is_numbered = all(map(str.isdecimal, names)) and int(names[-1]) < min(2 * len(names) + 1, MOST_ACTIONS)
        return int(names[-1]) + 1 if is_numbered else names

    def keys(self) -> dict[str, Any]:
        """The `[columns]` table: what was given, and every other role that was found."""
        said = self._columns.model_dump(mode="json", exclude_none=True) | self._state_keys()
        named = {name for role in said.keys() & self._roles.keys() - {"state"} for name in self._roles[role]}
        found = {role: names for role, names in self._roles.items() if role not in _STATES and named.isdisjoint(names)}
        if following := self._state_roles().get("next_state"):
            found["next_state"] = self._by_field(following)
        keys = given(found | said)
        is_one = {
            key for key, names in keys.items() if key in self._roles and isinstance(names, list) and not names[1:]
        }
        return {key: value[0] if key in is_one else value for key, value in keys.items()}

    def _by_field(self, by_place: list[str]) -> list[str]:
        """A name for each field, where a vector's is what its parts share."""
        names = []
        for part in named_state(self.state).places.values():
            first = by_place[part.start]
            if len(set(by_place[part])) > 1:
                if not (stem := _PART.fullmatch(first)):
                    return by_place
                first = stem[1]
            names.append(first)
        return names


def _candidates(names: list[str]) -> str:
    return f"; the candidates are {', '.join(names[:20])}{', ...' * (len(names) > 20)}" if names else ""
