"""Learn value functions from live experience.

Names load on first use, so that a producer or a query never pays for Numba or SciPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tdstream.core.estimate import Estimate as Estimate
    from tdstream.core.estimate import Policy as Policy
    from tdstream.core.estimate import load as load
    from tdstream.core.lspi import lspi as lspi
    from tdstream.core.lstd import LSTD as LSTD
    from tdstream.core.lstdq import LSTDQ as LSTDQ
    from tdstream.core.td import TD as TD
    from tdstream.core.transitions import Transitions as Transitions
    from tdstream.errors import TdstreamError as TdstreamError
    from tdstream.features.code import allow as allow
    from tdstream.files import fit as fit
    from tdstream.files import push as push
    from tdstream.files import read as read
    from tdstream.service.client import connect as connect
    from tdstream.service.learner import Learner as Learner
    from tdstream.spec import load_spec as load_spec

_HOMES = {
    "Estimate": "core.estimate",
    "LSTD": "core.lstd",
    "LSTDQ": "core.lstdq",
    "Learner": "service.learner",
    "Policy": "core.estimate",
    "TD": "core.td",
    "TdstreamError": "errors",
    "Transitions": "core.transitions",
    "allow": "features.code",
    "connect": "service.client",
    "fit": "files",
    "load": "core.estimate",
    "load_spec": "spec",
    "lspi": "core.lspi",
    "push": "files",
    "read": "files",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tdstream' has no attribute {name!r}")
    return getattr(import_module(f"tdstream.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
