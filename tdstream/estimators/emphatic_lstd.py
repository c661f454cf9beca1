"""Emphatic LSTD(λ): LSTD in which each visit counts by its emphasis M, which makes it sound off-policy.

    F = ρ_prev γ F + i        M = λ i + (1 − λ) F        z = ρ (γλ z + M φ)        A += z (φ − γφ')ᵀ        b += z r

The interest i is the row's weight. Sutton, Mahmood and White (2016), "An emphatic approach to the problem of
off-policy temporal-difference learning".
"""

from __future__ import annotations

import numpy as np

from tdstream.data.numbers import Floats
from tdstream.estimators.lstd import LSTD
from tdstream.jit import kernel
from tdstream.numerics.chunk import Chunk
from tdstream.numerics.links import Links
from tdstream.numerics.steps import Steps

_GREATEST_FOLLOW_ON = 1e30  # a product of ratios is held here, well before it could overflow the sums


class EmphaticLSTD(LSTD):
    """Off-policy values that are accurate where the target policy goes, and not only where the behaviour went.

    model = EmphaticLSTD(features, gamma=0.9, lam=0.5)
    model.learn_many(batch.replace(ratio=target_probability / behaviour_probability))
    """

    algorithm = "emphatic_lstd"
    takes = ("lam", "ridge", "intervals", "lanes", "autoresets")
    lane_numbers = 1
    is_emphatic = True

    def _update(self, chunk: Chunk, steps: Steps) -> None:
        follow_on = self._lanes.carried
        super()._update(chunk, emphasised(follow_on, self.options.lam, chunk.column("ratio"), chunk.links, steps))


@kernel
def emphasised(follow_on: Floats, lam: float, ratios: Floats, links: Links, steps: Steps) -> Steps:
    """The steps with M in place of the interest. Each lane's last number in `follow_on` carries ρ γ F."""
    emphasis, gain = np.empty(len(steps.gain)), np.empty(len(steps.gain))
    for t in range(len(gain)):
        slot, interest, ratio = steps.slots[links.lane[t]], steps.interest[t], ratios[t] if len(ratios) else 1.0
        f = interest + (0.0 if links.starts[t] else follow_on[slot, -1])
        emphasis[t] = lam * interest + (1 - lam) * f
        gain[t] = ratio * emphasis[t]
        follow_on[slot, -1] = min(ratio * steps.discount[t] * f, _GREATEST_FOLLOW_ON)
    return Steps(steps.slots, steps.discount, steps.keep, emphasis, gain, steps.group)
