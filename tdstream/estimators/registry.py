"""The estimators, by the name that a spec's `algorithm` gives them."""

from __future__ import annotations

import os
from pathlib import Path

from tdstream.data.archive import unpack
from tdstream.errors import FormatError
from tdstream.estimators.emphatic_lstd import EmphaticLSTD
from tdstream.estimators.emphatic_td import EmphaticTD
from tdstream.estimators.lspi import LSPI
from tdstream.estimators.lstd import LSTD
from tdstream.estimators.lstdq import LSTDQ
from tdstream.estimators.model import Model, algorithm_of
from tdstream.estimators.td import TD

ESTIMATORS: dict[str, type[Model]] = {
    estimator.algorithm: estimator
    for estimator in (
        LSTD,
        TD,
        LSTDQ,
        LSPI,
        EmphaticLSTD,
        EmphaticTD,
    )
}


def load_model(path: str | os.PathLike[str]) -> Model:
    """Read a model that `save` wrote, to go on learning. No code is run or imported."""
    try:
        arrays = unpack(Path(path).read_bytes())
        if (algorithm := algorithm_of(arrays)) not in ESTIMATORS:
            raise FormatError(f"the model is of {algorithm!r:.40}, which this release does not have: upgrade")
        return ESTIMATORS[algorithm].from_arrays(arrays)
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
