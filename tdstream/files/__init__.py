"""Logs in, results out, with no server.

`reader` runs these steps in turn: a source is opened as a table (`sources`), its columns get `roles` and are parsed
(`parser`, `cells`), and the rows are put in `order`, filled in with `silence` and linked into `episodes`.
"""

from tdstream.files import export
from tdstream.files.drafting import spec_for
from tdstream.files.fitting import Fit, fit
from tdstream.files.pushing import push
from tdstream.files.reader import read, read_states

__all__ = ["Fit", "export", "fit", "push", "read", "read_states", "spec_for"]
