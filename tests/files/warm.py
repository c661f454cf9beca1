"""Importing this loads the libraries and the usual kernels, so that processes forked afterwards need not."""

import duckdb  # noqa: F401
import pandas  # noqa: F401

from tdstream import LSTD, Learner, Transitions, connect, fit  # noqa: F401
from tdstream.features import Tabular

(_model := LSTD(Tabular(1), gamma=0.5)).learn_many(Transitions([0], [1], [0]))
_model.estimate()
