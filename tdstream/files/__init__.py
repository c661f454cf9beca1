"""Logs in, results out, with no server.

A source is opened as a table (`sources`), its columns get roles (`layout`) and are parsed (`parser`, `cells`). The rows
are put in `order`, their `episodes` ended, `silence` filled in and successors linked. `log` runs these steps in turn.
"""

from tdstream.files import export
from tdstream.files.fitting import Fit, fit
from tdstream.files.log import read, read_states
from tdstream.files.pushing import push

__all__ = ["Fit", "export", "fit", "push", "read", "read_states"]
