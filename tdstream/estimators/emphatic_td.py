"""Emphatic TD(λ): TD in which each visit counts by its emphasis M, so that it needs no correction off-policy.

    F = ρ_prev γ F + i        M = λ i + (1 − λ) F        z = ρ (γλ z + M φ)        w += α δ z

Sutton, Mahmood and White (2016), "An emphatic approach to the problem of off-policy temporal-difference learning".
"""

from __future__ import annotations

import numpy as np

from tdstream.estimators.emphatic_lstd import emphasised
from tdstream.estimators.td import TD, learn_td
from tdstream.numerics.chunk import Chunk
from tdstream.numerics.steps import Steps


class EmphaticTD(TD):
    """The values of `EmphaticLSTD`, learned a row at a time.

    model = EmphaticTD(features, gamma=0.9, lam=0.5)
    model.learn_many(batch.replace(ratio=target_probability / behaviour_probability))
    """

    algorithm = "emphatic_td"
    takes = ("lam", "step", "step_decay", "initial", "lanes", "autoresets")
    lane_numbers = 1

    def _update(self, chunk: Chunk, steps: Steps) -> None:
        emphatic = emphasised(self._lanes.carried, self.options.lam, chunk.column("ratio"), chunk.links, steps)
        self._learn_rows(learn_td, chunk, emphatic, range(len(chunk)))
        # Inexact features fit where the emphasis lies, so the audit's sample must weigh its rows by that too.
        chunk.batch = chunk.batch.replace(ratio=emphatic.gain / np.where(steps.interest > 0, steps.interest, 1))
