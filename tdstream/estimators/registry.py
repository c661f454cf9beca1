"""The estimators, by the name that a spec's `algorithm` gives them."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from tdstream.data.archive import unpack
from tdstream.errors import FormatError
from tdstream.estimators.average import AverageLSTD
from tdstream.estimators.emphatic_lstd import EmphaticLSTD
from tdstream.estimators.emphatic_td import EmphaticTD
from tdstream.estimators.estimate import Estimate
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
        AverageLSTD,
    )
}


def load(path: str | os.PathLike[str]) -> Any:
    """Read the estimate or the model that its `save` wrote. No code is run or imported."""
    try:
        arrays = unpack(Path(path).read_bytes())
        if "definition" not in arrays:
            return Estimate.from_arrays(arrays)
        if (algorithm := algorithm_of(arrays)) not in ESTIMATORS:
            raise FormatError(f"the model is of {algorithm!r:.40}, which this release does not have: upgrade")
        return ESTIMATORS[algorithm].from_arrays(arrays)
    except FormatError as error:
        raise FormatError(f"{path}: {error}") from None
