"""Logs in, results out, with no server.

`reader` runs these steps in turn: a source is opened as a table (`sources`), its columns get `roles` and are parsed
(`parser`, `cells`), and the rows are put in `order`, filled in with `silence` and linked into `episodes`.
"""

from tdstream.files import export
from tdstream.files.crediting import credit
from tdstream.files.drafting import spec_for
from tdstream.files.fitting import Fit, fit
from tdstream.files.pushing import push
from tdstream.files.reader import read, read_states
from tdstream.files.scoring import score

__all__ = ["Fit", "credit", "export", "fit", "push", "read", "read_states", "score", "spec_for"]
