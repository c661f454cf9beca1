"""Learn value functions from live experience.

Names load on first use, so that a producer or a query never pays for Numba or SciPy.
"""

import threading  # noqa: F401 (a writer can tell that the program is ending only if this was imported before then)
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any

with suppress(RuntimeError):  # redis-py needs this, and Python refuses to import it once the program has ended
    import concurrent.futures.thread  # noqa: F401

if TYPE_CHECKING:
    from tdstream.data.transitions import Transitions as Transitions
    from tdstream.drafts import spec_for as spec_for
    from tdstream.errors import TdstreamError as TdstreamError
    from tdstream.estimators.average import AverageLSTD as AverageLSTD
    from tdstream.estimators.difference import difference as difference
    from tdstream.estimators.emphatic_lstd import EmphaticLSTD as EmphaticLSTD
    from tdstream.estimators.emphatic_td import EmphaticTD as EmphaticTD
    from tdstream.estimators.estimate import Estimate as Estimate
    from tdstream.estimators.estimate import Policy as Policy
    from tdstream.estimators.lspi import lspi as lspi
    from tdstream.estimators.lstd import LSTD as LSTD
    from tdstream.estimators.lstdq import LSTDQ as LSTDQ
    from tdstream.estimators.ranking import rank as rank
    from tdstream.estimators.registry import load as load
    from tdstream.estimators.td import TD as TD
    from tdstream.features.code import allow as allow
    from tdstream.files import credit as credit
    from tdstream.files import fit as fit
    from tdstream.files import push as push
    from tdstream.files import read as read
    from tdstream.files import score as score
    from tdstream.service.client import connect as connect
    from tdstream.service.learner.learner import Learner as Learner
    from tdstream.spec import load_spec as load_spec

_HOMES = {
    "AverageLSTD": "estimators.average",
    "Estimate": "estimators.estimate",
    "LSTD": "estimators.lstd",
    "LSTDQ": "estimators.lstdq",
    "Learner": "service.learner.learner",
    "Policy": "estimators.estimate",
    "TD": "estimators.td",
    "TdstreamError": "errors",
    "Transitions": "data.transitions",
    "allow": "features.code",
    "connect": "service.client",
    "credit": "files",
    "difference": "estimators.difference",
    "fit": "files",
    "load": "estimators.registry",
    "load_spec": "spec",
    "lspi": "estimators.lspi",
    "push": "files",
    "rank": "estimators.ranking",
    "read": "files",
    "score": "files",
    "spec_for": "drafts",
}


def _estimators() -> dict[str, Any]:
    return {each.__name__: each for each in import_module("tdstream.estimators.registry").ESTIMATORS.values()}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"tdstream.{_HOMES[name]}"), name)
    if name.endswith("Error"):
        return getattr(import_module("tdstream.errors"), name)
    if name == "__all__":
        return __dir__()
    if name[:1].isupper() and name in (estimators := _estimators()):
        return estimators[name]
    raise AttributeError(f"module 'tdstream' has no attribute {name!r}")


def __dir__() -> list[str]:
    with suppress(ImportError):  # a worker lacks what the estimators need
        return sorted({*_HOMES, *_estimators()})
    return sorted(_HOMES)
