"""A state's columns as inputs of about unit size, with nothing missing: the first step of the automatic features."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tdstream.data.labels import Vocabulary, cell_codes
from tdstream.data.numbers import Array, Floats
from tdstream.features.boxes import Box, degree


class Inputs:
    """In order: one for each of `numbers`, a flag for each of `gaps`, the flags of `labels`, `effects`, and `patches`.

    `numbers` holds lists. The number at `place` is clipped to `low` and `high`, or is `fill` if it is missing. Where
    `soft` is above 0, log(x − low + soft) is taken. Then `mean` is taken off, and it is divided by `scale`. The design
    saw it from `least` to `most`. Before all that, one with a `loop` is moved back by whole loops if it is above
    `high`, or with a negative loop, below `low`; and one with a `period` becomes its phase, which is 0 at `start`.

    `gaps` are the places where the design saw missing numbers, and each of
    `placeholders` is a place and a number that stands for a missing one there.

    A label column has a `place`, and the `labels` that the design saw. The first few have a flag each, whose means are
    `shares`; an unknown label gets those means. Steps led to its `dead_ends`, and none started there.

    An effect has a value for each of the `cells` in the cross of its `places`, and is 0 elsewhere. If it `matters`, a
    cell that it does not know counts as an unknown label. A patch is 1 in a box of the inputs before the effects.
    """

    def __init__(
        self,
        numbers: dict[str, list[float]],
        gaps: list[int],
        labels: list[dict[str, Any]],
        effects: list[dict[str, Any]],
        placeholders: list[tuple[int, float]],
        patches: Sequence[Any] = (),
    ) -> None:
        self.arguments: dict[str, Any] = {"numbers": numbers, "gaps": gaps, "labels": labels, "effects": effects}
        self.arguments |= {"placeholders": placeholders, "patches": [list(map(list, box)) for box in patches]}
        self.patches: list[Box] = [tuple(map(tuple, box)) for box in patches]
        self.labels, self._gaps = labels, np.array(gaps, int)
        self._numbers = {key: np.array(values, int if key == "place" else float) for key, values in numbers.items()}
        self._numbers = dict.fromkeys(("loop", "period"), 0 * self._numbers["soft"]) | self._numbers
        self._logged, self._looped, self.phases = (
            np.flatnonzero(self._numbers[key]) for key in ("soft", "loop", "period")
        )
        self.is_plain = (self._numbers["soft"] == 0) & (self._numbers["period"] == 0)  # each place has one such
        self._vocabularies = [(column["place"], Vocabulary.of(column["labels"])) for column in labels]
        self._dead_ends = [(c["place"], Vocabulary.of(c["dead_ends"])) for c in labels if c.get("dead_ends")]
        self._flags = [np.vstack([np.eye(len(c["shares"]) + 1, len(c["shares"])), c["shares"]]) for c in labels]
        self._effects = [(Vocabulary(np.array(e["cells"], float)), np.append(e["values"], 0)) for e in effects]
        self.effects, self._placeholders = effects, placeholders
        flagged = [column["place"] for column in labels for _ in column["shares"]]
        self.owners = np.array([*numbers["place"], *gaps, *flagged, *(effect["places"][0] for effect in effects)], int)
        self.numeric, self.first_effect = len(numbers["place"]), len(self.owners) - len(effects)
        self.owners = np.append(self.owners, self.owners[[box[0][0] for box in self.patches]])

    def with_effects(self, effects: list[dict[str, Any]]) -> Inputs:
        return self._with(effects=self.effects + effects)

    def with_patches(self, patches: list[Box]) -> Inputs:
        return self._with(patches=self.patches + patches)

    def _with(self, **changes: Any) -> Inputs:
        return Inputs(**self.arguments | changes)

    @property
    def crossed(self) -> list[int]:
        """The places that effects and patches depend on."""
        sides = (int(self.owners[each]) for box in self.patches for each, *_ in box)
        return [*(place for effect in self.effects for place in effect["places"]), *sides]

    @property
    def number_places(self) -> list[int]:
        return sorted(set(self.arguments["numbers"]["place"]))

    def __len__(self) -> int:
        return len(self.owners)

    def __call__(self, states: Floats) -> Floats:
        x = self.numbers(states := self.with_gaps(states))
        parts = [x, np.isnan(states[:, self._gaps])] if len(self._gaps) else [x]
        for column, flags in enumerate(self._flags):
            parts.append(flags.take(np.minimum(self.ranks(states, column), flags.shape[1]), axis=0))
        for effect, (cells, values) in zip(self.effects, self._effects, strict=True):
            parts.append(values[cells.places(cell_codes(states[:, effect["places"]])), None])
        x = np.hstack(parts) if len(parts) > 1 else x
        return np.column_stack([x, *(degree(x, box) for box in self.patches)]) if self.patches else x

    def numbers(self, states: Floats) -> Floats:
        """The first inputs, of states `with_gaps`."""
        numbers, logged = self._numbers, self._logged
        x = states.take(numbers["place"], axis=1)
        for each in self._looped:
            loop = numbers["loop"][each]
            x[:, each] -= loop * np.ceil((x[:, each] - numbers["high" if loop > 0 else "low"][each]) / loop).clip(0)
        for each in self.phases:
            x[:, each] = (x[:, each] - numbers["start"][each]) % numbers["period"][each]
        np.clip(x, numbers["low"], numbers["high"], out=x)
        if (is_missing := np.isnan(x)).any():
            x = np.where(is_missing, numbers["fill"], x)
        if len(logged):
            x[:, logged] = np.log(x[:, logged] - numbers["low"][logged] + numbers["soft"][logged])
        x -= numbers["mean"]
        x /= numbers["scale"]
        return x

    def ranks(self, states: Floats, column: int) -> Array:
        """In one of `labels`: each label's place among those that the design saw, or −1."""
        place, known = self._vocabularies[column]
        found = known.places(states[:, place])
        return np.where(found == len(known), -1, found)

    def by_share(self, shares: Floats) -> Array:
        """Those before the effects, with those of the places that matter most first."""
        return np.argsort(-shares[self.owners[: self.first_effect]], kind="stable")

    def names(self, columns: list[str]) -> list[str]:
        numbers = zip(self._numbers["place"], self._numbers["soft"], strict=True)
        names = [f"log {columns[place]}" if soft else columns[place] for place, soft in numbers]
        for each in self.phases:
            names[each] = f"phase of {names[each]} mod {self._numbers['period'][each]:.5g}"
        names += [f"{columns[place]} missing" for place in self._gaps]
        for column in self.labels:
            name, flagged = columns[column["place"]], column["labels"][: len(column["shares"])]
            names += [f"{name}={'(missing)' if label is None else label}" for label in flagged]
        crosses = (" and ".join(columns[place] for place in effect["places"]) for effect in self.effects)
        names += [f"effect {number} of {cross}" for number, cross in enumerate(crosses)]
        return names + [f"[{', '.join(self._in_words(side, names, columns) for side in box)}]" for box in self.patches]

    def _in_words(self, side: Sequence[Any], names: list[str], columns: list[str]) -> str:
        each, at, above, width = *side[:3], side[3:]
        if each >= self.numeric:
            return names[each] if above else f"not {names[each]}"
        own = {key: values[each] for key, values in self._numbers.items()}
        places = np.array([at, *(at - far if above else at + far for far in width)]) * own["scale"] + own["mean"]
        places = np.exp(places) + own["low"] - own["soft"] if own["soft"] else places
        name = names[each] if own["period"] else columns[own["place"]]
        return f"{name} {'>' if above else '≤'} " + " fading to ".join(f"{place:.5g}" for place in places)

    def with_gaps(self, states: Floats) -> Floats:
        states = states.copy() if self._placeholders else states
        for place, number in self._placeholders:
            states[states[:, place] == number, place] = np.nan
        return states

    def have_new_labels(self, states: Floats) -> Array:
        ranks = [self.ranks(states, column) for column in range(len(self.labels))]
        return np.asarray((np.reshape(ranks, (len(ranks), len(states))) < 0).any(axis=0))

    def are_past_the_end(self, states: Floats) -> Array:
        """Of a number that is clipped just where the design's rows ended, since steps went on beyond them."""
        low, high, least, most = (self._numbers[key] for key in ("low", "high", "least", "most"))
        values = self.with_gaps(states).take(self._numbers["place"], axis=1)
        is_past = ((values > high) & (high == most)) | ((values < low) & (low == least))
        return np.asarray(is_past[:, self.is_plain].any(axis=1))

    def strangeness(self, states: Floats) -> Floats:
        """For each place, how many standard deviations it may lie from anything that the design saw.

        That is infinite for a dead end, a number that was never missing, and one further out than the range is wide.
        """
        numbers, strange, states = self._numbers, np.zeros(states.shape), self.with_gaps(states)
        plain = {key: values[self.is_plain] for key, values in numbers.items()}
        values = states.take(plain["place"], axis=1)
        beyond, width = np.maximum(plain["least"] - values, values - plain["most"]), plain["most"] - plain["least"]
        beyond = np.where(beyond > np.maximum(width, plain["scale"]), np.inf, beyond.clip(0) / plain["scale"])
        if_missing = np.where(np.isin(plain["place"], self._gaps), 0, np.inf)
        strange[:, plain["place"]] = np.where(np.isnan(values), if_missing, beyond)
        for place, vocabulary in self._vocabularies:
            strange[:, place] = vocabulary.places(states[:, place]) == len(vocabulary)
        for place, dead_ends in self._dead_ends:
            strange[dead_ends.places(states[:, place]) < len(dead_ends), place] = np.inf
        for effect, (cells, _) in zip(self.effects, self._effects, strict=True):
            if effect["matters"]:
                places = effect["places"]
                strange[:, places] = np.maximum(
                    strange[:, places], (cells.places(cell_codes(states[:, places])) == len(cells))[:, None]
                )
        return strange
