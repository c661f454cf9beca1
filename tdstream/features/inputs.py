"""A state's columns as inputs of about unit size, with nothing missing: the first step of the automatic features."""

from __future__ import annotations

from typing import Any

import numpy as np

from tdstream.data.labels import Vocabulary
from tdstream.data.numbers import Array, Floats


class Inputs:
    """In order: one for each of `numbers`, a flag for each of `gaps`, and those of each of `labels`.

    `numbers` holds lists. The number at `place` is clipped to `low` and `high`, or is `fill` if it is missing. Where
    `soft` is above 0, log(x − low + soft) is taken. Then `mean` is taken off, and it is divided by `scale`. The design
    saw it from `least` to `most`. `gaps` are the places where the design saw missing numbers.

    A label column has a `place`, and the `labels` that the design saw. The first few have a flag each, whose means are
    `shares`. The others may have `effects`, which make one more input. An unknown label gets the means.
    """

    def __init__(self, numbers: dict[str, list[float]], gaps: list[int], labels: list[dict[str, Any]]) -> None:
        self.arguments: dict[str, Any] = {"numbers": numbers, "gaps": gaps, "labels": labels}
        self._numbers = {key: np.array(values, int if key == "place" else float) for key, values in numbers.items()}
        self._logged, self._gaps = np.flatnonzero(self._numbers["soft"]), np.array(gaps, int)
        self._labels = [(column["place"], Vocabulary.of(column["labels"]), *_tables(column)) for column in labels]
        widths = [flags.shape[1] + (effects is not None) for *_, flags, effects in self._labels]
        self.owners = np.r_[self._numbers["place"], self._gaps, np.repeat([c["place"] for c in labels], widths)].astype(
            int
        )
        self.numeric = len(self._numbers["place"])

    def __len__(self) -> int:
        return len(self.owners)

    def __call__(self, states: Floats) -> Floats:
        numbers, logged = self._numbers, self._logged
        x = np.clip(states.take(numbers["place"], axis=1), numbers["low"], numbers["high"])
        if (is_missing := np.isnan(x)).any():
            x = np.where(is_missing, numbers["fill"], x)
        if len(logged):
            x[:, logged] = np.log(x[:, logged] - numbers["low"][logged] + numbers["soft"][logged])
        x -= numbers["mean"]
        x /= numbers["scale"]
        parts = [x, np.isnan(states[:, self._gaps])] if len(self._gaps) else [x]
        for place, vocabulary, flags, effects in self._labels:
            found = vocabulary.places(states[:, place])
            parts.append(flags[np.where(found == len(vocabulary), -1, np.minimum(found, flags.shape[1]))])
            parts += [] if effects is None else [effects[found, None]]
        return np.hstack(parts) if len(parts) > 1 else x

    def names(self, columns: list[str]) -> list[str]:
        numbers = zip(self._numbers["place"], self._numbers["soft"], strict=True)
        names = [f"log {columns[place]}" if soft else columns[place] for place, soft in numbers]
        names += [f"{columns[place]} missing" for place in self._gaps]
        for column in self.arguments["labels"]:
            name, flagged = columns[column["place"]], column["labels"][: len(column["shares"])]
            names += [f"{name}={'(missing)' if label is None else label}" for label in flagged]
            names += [f"{name} (other labels)"] * bool(column["effects"])
        return names

    def strangeness(self, states: Floats) -> Floats:
        """For each place, how many standard deviations it may lie from anything that the design saw."""
        numbers, strange = self._numbers, np.zeros(states.shape)
        plain = {key: values[numbers["soft"] == 0] for key, values in numbers.items()}
        values = states.take(plain["place"], axis=1)
        beyond = np.maximum(plain["least"] - values, values - plain["most"]).clip(0) / plain["scale"]
        strange[:, plain["place"]] = np.where(np.isnan(values), ~np.isin(plain["place"], self._gaps), beyond)
        for place, vocabulary, *_ in self._labels:
            strange[:, place] = vocabulary.places(states[:, place]) == len(vocabulary)
        return strange


def _tables(column: dict[str, Any]) -> tuple[Floats, Array | None]:
    """The flags of each flagged label, of the others, and of an unknown one; and the effect of every label."""
    count = len(column["shares"])
    flags = np.vstack([np.eye(count + 1, count), column["shares"]])
    return flags, np.r_[np.zeros(count), column["effects"], 0] if column["effects"] else None
