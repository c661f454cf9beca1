"""What the page needs of a stream beyond its estimates: where its data is, and how its models compare."""

import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from tdstream.data.numbers import Floats
from tdstream.errors import TdstreamError, UnavailableError
from tdstream.estimators.estimate import Estimate
from tdstream.service.stream import Stream
from tdstream.web.background import Latest
from tdstream.web.views.space import Space, StateSample, normal_state, place_names
from tdstream.web.views.verdict import comparison, never_ranked

if TYPE_CHECKING:
    from tdstream.estimators.model import Model

_PROBES = 128
_READINGS = 3  # a checkpoint may fall between the reading of one model and the next


class Surveyed(NamedTuple):
    space: Space
    stamp: int  # changes when the axes do
    probed: Space  # an earlier one, so that estimates of all ages are measured on the same states

    def probes(self, estimate: Estimate) -> Floats:
        states = self.probed.sample_for(estimate, _PROBES)
        return states if len(states) else normal_state(self.space.schema, self.space.typical_cells)


class Survey:
    def __init__(self, stream: Stream, estimates: Callable[[], dict[str, Estimate | None]]) -> None:
        self._stream, self._spec, self._estimates = stream, stream.spec, estimates
        self.names = place_names(self._spec.schema, self._spec.columns.state)
        self.space = Latest(self._surveyed)
        self.comparison = Latest(self._compared)

    def _surveyed(self) -> Surveyed | None:
        estimates = {name: each for name, each in self._estimates().items() if each and each.transitions}
        if not estimates:
            return None
        earlier = self.space.result.space if self.space.result else None
        sample = earlier.sample if earlier else StateSample(self._spec.schema).states
        with suppress(UnavailableError):  # the estimates still answer while the server is away
            sample = self._sample(estimates)
        space = Space.of(self._spec.schema, self.names, sample, list(estimates.values()), earlier)
        probed = self.space.result.probed if self.space.result else space
        is_like = np.array_equal(probed.typical, space.typical, equal_nan=True) and 2 * len(probed.sample) > len(sample)
        return Surveyed(space, zlib.crc32(repr(space.described()).encode()), probed if is_like else space)

    def _sample(self, estimates: dict[str, Estimate]) -> Floats:
        """The smallest model's own sample. Models of actions keep none, but their streams retain rows."""
        sampling = [name for name in estimates if not self._spec.models[name].estimator.learns_actions]
        for name in sorted(sampling, key=lambda name: estimates[name].features.count):
            with suppress(TdstreamError):
                if len(states := self._stream.statistics(name).sampled_states()):
                    return states
        sample = StateSample(self._spec.schema)
        for batch in self._stream.retained():
            sample.add(batch)
        return sample.states

    def _compared(self) -> list[str]:
        """The same models as `tdstream rank` compares."""
        from tdstream.estimators.ranking import rank
        from tdstream.numerics.sums import Sums

        kinds = {name: model.estimator for name, model in self._spec.models.items()}
        apart = {name: "It has no estimate." for name, estimate in self._estimates().items() if not estimate}
        apart |= {name: _NO_SUMS for name, kind in kinds.items() if kind.keeps is not Sums}
        names = [name for name in kinds if name not in apart | never_ranked(self._spec)]
        models: dict[str, Model] = {}
        for _ in range(_READINGS * (len(names) > 1)):
            for name in (name for name in names if name not in apart):
                try:
                    models[name] = self._stream.statistics(name)
                except UnavailableError:
                    raise
                except TdstreamError as error:
                    apart[name] = f"It cannot be read here: {error}."
            if len({model.transitions for model in models.values()}) < 2:
                break
        return comparison(self._spec, rank(models), {name: each.transitions for name, each in models.items()}, apart)


_NO_SUMS = "On a stream, only least-squares models are ranked. TD's held-out error is on later rows than theirs."
