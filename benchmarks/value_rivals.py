"""What a user of scikit-learn would do with the same raw columns. Each rival returns a function that gives values."""

import warnings

import numpy as np
import pandas as pd
from numba import njit
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, OrdinalEncoder, StandardScaler

ROUNDS, LAMBDA = 10, 0.8
_NUMBERS, _LABELS = make_column_selector(dtype_include="number"), make_column_selector(dtype_exclude="number")


@njit
def _returns(reward, discount, goes_on, next_values, lam):
    returns = reward + discount * next_values
    for row in range(len(reward) - 2, -1, -1):
        if goes_on[row]:
            returns[row] += discount[row] * lam * (returns[row + 1] - next_values[row])
    return returns


class _Log:
    def __init__(self, states, following, rest, gamma, encoder):
        self.encode = lambda columns: encoder.transform(pd.DataFrame(columns))
        self.x, self.next_x = encoder.fit_transform(pd.DataFrame(states)), self.encode(following)
        self._reward, self._discount = rest["reward"], gamma * ~rest["terminated"]
        self._goes_on = np.append(np.diff(rest["trajectory"]) == 0, False)
        self.typical = np.full(len(self.x), self._reward.sum() / (1 - self._discount).sum())

    def returns(self, next_values, lam):
        return _returns(self._reward, self._discount, self._goes_on, next_values.astype(float), lam)


def _trees(log, gamma, rounds, lam):
    labels = OrdinalEncoder(max_categories=250, handle_unknown="use_encoded_value", unknown_value=np.nan)
    data = _Log(*log, gamma, make_column_transformer((labels, _LABELS), ("passthrough", _NUMBERS)))
    are_labels = np.arange(data.x.shape[1]) < sum(column.dtype == object for column in log[0].values())
    trees = HistGradientBoostingRegressor(categorical_features=are_labels, random_state=0)
    trees.fit(data.x, data.returns(data.typical, 1.0))  # a trajectory that was cut off goes on as a typical one
    for _ in range(rounds - 1):
        trees.fit(data.x, data.returns(trees.predict(data.next_x), lam))
    return lambda columns: trees.predict(data.encode(columns))


def trees_on_returns(log, gamma):
    return _trees(log, gamma, 1, 1.0)


def iterated_trees(log, gamma):
    return _trees(log, gamma, ROUNDS, LAMBDA)


def iterated_network(log, gamma):
    numbers = make_pipeline(SimpleImputer(strategy="median", add_indicator=True), StandardScaler())
    labels = OneHotEncoder(max_categories=50, handle_unknown="infrequent_if_exist", sparse_output=False)
    data = _Log(*log, gamma, make_column_transformer((labels, _LABELS), (numbers, _NUMBERS)))
    targets = data.returns(data.typical, 1.0)
    mean, scale, x = targets.mean(), targets.std(), data.x.astype(np.float32)
    network = MLPRegressor(hidden_layer_sizes=(64, 64), random_state=0)
    for done in range(ROUNDS):
        for _ in range(int(np.clip(200_000 // len(x), 1, 20))):
            with warnings.catch_warnings(action="ignore"):
                network.partial_fit(x, ((targets - mean) / scale).astype(np.float32))
        if done == ROUNDS - 3:  # smaller steps at the end leave less noise in the weights
            network._optimizer.learning_rate_init /= 5
        targets = data.returns(mean + scale * network.predict(data.next_x), LAMBDA)
    return lambda columns: mean + scale * network.predict(data.encode(columns))


RIVALS = {"trees on returns": trees_on_returns, "iterated trees": iterated_trees, "iterated network": iterated_network}
