"""What the page can ask. An answer has a part that all models share, and a part from each model."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from tdstream.data.labels import LONGEST_LABEL
from tdstream.data.numbers import LARGEST, Floats
from tdstream.data.schema import Schema
from tdstream.errors import InputError, NoValueError
from tdstream.estimators.estimate import Estimate
from tdstream.web.views import plots
from tdstream.web.views.answers import Fields, answers, figure, gain
from tdstream.web.views.listing import listing
from tdstream.web.views.space import Cell, Space, normal_state
from tdstream.web.views.verdict import sufficiency

Number = Annotated[float, Field(ge=-LARGEST, le=LARGEST)]
Given = Annotated[str, Field(max_length=LONGEST_LABEL)] | Number | None
Index = Annotated[int, Field(ge=0)]


def check_signal(schema: Schema, signal: int) -> None:
    if signal >= (signals := schema.signals or 1):
        raise InputError(f"signal: expected 0 to {signals - 1}")


class Prepared(NamedTuple):
    shared: Fields
    of_model: Callable[[Estimate], Fields]


class _Question(BaseModel):
    model_config = ConfigDict(extra="forbid")

    signal: Index = 0
    model: str | None = None  # by default, all

    def prepared(self, space: Space) -> Prepared:
        check_signal(space.schema, self.signal)
        return self._prepared(space)

    def _prepared(self, space: Space) -> Prepared:
        raise NotImplementedError


class _Holding(_Question):
    held: dict[Index, Given] = {}  # by place, where the state is to differ from the typical one

    def _held(self, space: Space, *places: int) -> tuple[list[Cell], Floats]:
        if max([0, *places, *self.held]) >= len(space.axes):
            raise InputError(f"these states have {len(space.axes)} axes to plot")
        cells = [self.held.get(place, typical) for place, typical in enumerate(space.typical_cells)]
        return cells, normal_state(space.schema, cells)


class OneState(_Question):
    view: Literal["state"] = "state"
    state: list[Given]

    def _prepared(self, space: Space) -> Prepared:
        return Prepared({}, partial(answers, states=normal_state(space.schema, self.state), signal=self.signal))


class Slice(_Holding):
    view: Literal["slice"] = "slice"
    places: list[Index] = Field(min_length=1, max_length=2)
    ranges: dict[Index, tuple[Number, Number]] = {}  # by place, instead of the axis's own

    def _prepared(self, space: Space) -> Prepared:
        cells, held = self._held(space, *self.places)
        if any(low >= high for low, high in self.ranges.values()):
            raise InputError("an axis must run from a lower number to a higher one")
        points = plots.grid(space, self.places, [self.ranges.get(place) for place in self.places])
        for place in (place for place, along in zip(self.places, points, strict=True) if not along):
            raise InputError(f"{space.axes[place].name} has no values to plot here; choose another axis or range")
        states = plots.states_on(space, self.places, points, held)
        return Prepared({"held": cells, "points": points}, partial(answers, states=states, signal=self.signal))


class Drivers(_Holding):
    view: Literal["drivers"] = "drivers"

    def _prepared(self, space: Space) -> Prepared:
        cells, held = self._held(space)
        return Prepared({"held": cells}, lambda estimate: {"curves": plots.drivers(space, estimate, held, self.signal)})


class Listing(_Holding):
    view: Literal["table"] = "table"

    def _prepared(self, space: Space) -> Prepared:
        return Prepared({"held": self._held(space)[0]}, partial(listing, space, signal=self.signal))


class Quality(_Question):
    view: Literal["quality"] = "quality"

    def _prepared(self, space: Space) -> Prepared:
        return Prepared({}, partial(self._of_model, space))

    def _of_model(self, space: Space, estimate: Estimate) -> Fields:
        found = sufficiency(space, estimate, self.signal) | {"design": estimate.design} | gain(estimate, self.signal)
        if space.axes and estimate.design and estimate.design["kind"] != "table":
            found["effects"] = plots.effects(space, estimate, self.signal)  # the design's shares pool the rewards
        if "gain" not in found:
            with suppress(NoValueError):  # it has seen no episode start
                found["start"] = figure(estimate, estimate.start_value(), self.signal)
        return found


Question = Annotated[OneState | Slice | Drivers | Listing | Quality, Field(discriminator="view")]
