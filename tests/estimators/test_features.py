import itertools
import json
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from tdstream.features import RBF, Fourier, Interpolated, Polynomial, Sparse, Tiles, from_description
from tests.estimators.samples import FAMILIES

POINTS = np.random.default_rng(0).random((200, 3))


def test_interpolation_between_left_centre_and_right():
    assert_allclose(Interpolated([0, 3, 6])([1, 2]), [[2 / 3, 1 / 3, 0], [1 / 3, 2 / 3, 0]])


def test_interpolation_with_knots_in_any_order():
    knots, heights, states = np.array([0.7, 0.1, 0.9, 0.35, 0.2]), np.arange(5.0), POINTS[:, 0]
    assert_allclose(
        Interpolated(knots)(states) @ heights, np.interp(states, np.sort(knots), heights[np.argsort(knots)])
    )


def test_polynomial_has_every_monomial_once():
    powers = [each for each in itertools.product(range(4), repeat=3) if sum(each) <= 3]
    expected = np.prod(POINTS[:, None] ** np.array(powers), axis=2)
    assert_allclose(np.sort(Polynomial(3, 3)(POINTS)), np.sort(expected))
    assert_allclose(Polynomial(2, 2)([[2, 3]]), [[1, 2, 3, 4, 6, 9]])


@pytest.mark.parametrize("width", [0.4, [0.2, 0.5, 3]])
def test_rbf(width):
    gaussians = np.exp(-np.square((POINTS[:, None] - POINTS[:7]) / width).sum(axis=2) / 2)
    assert_allclose(RBF(POINTS[:7], width)(POINTS), np.column_stack([np.ones(200), gaussians]))


def test_fourier():
    frequencies = np.array(list(itertools.product(range(6), repeat=3)))
    assert_allclose(Fourier([-1] * 3, [3] * 3, 5)(4 * POINTS - 1), np.cos(np.pi * POINTS @ frequencies.T), atol=1e-13)


def test_tiles_are_shifted_grids():
    tilings, tiles = 8, np.array([3, 5, 4])
    width = 1 / (tiles - 1 + 1 / tilings)
    expected = []
    for tiling in range(tilings):
        cells = np.floor(POINTS / width + (tiling * np.array([1, 3, 5]) % tilings) / tilings).astype(int)
        expected.append(tiling * tiles.prod() + np.ravel_multi_index(cells.T, tiles))
    assert_array_equal(Tiles([0] * 3, [1] * 3, tilings, tiles).indices(POINTS), np.column_stack(expected))


def test_hashed_tiles_collide_no_more_than_chance():
    grid = np.array(list(itertools.product(np.linspace(0, 1, 16), repeat=3)))
    plain, hashed = (Tiles([0] * 3, [1] * 3, 4, 32, size).indices(grid) for size in (None, 16_384))
    by_chance = 16_384 * (1 - np.exp(-len(np.unique(plain)) / 16_384))
    assert len(np.unique(hashed)) > 0.97 * by_chance
    assert 0 <= hashed.min() <= hashed.max() < 16_384


def test_sparse_packs_a_scipy_matrix():
    matrix, features = sparse.random_array((30, 50), density=0.05, rng=0), Sparse(50, 9, weighted=True)
    assert_allclose(features(features.pack(matrix)), matrix.toarray())


def test_a_process_without_numba_rebuilds_the_same_features():
    rng = np.random.default_rng(0)
    chosen = [FAMILIES[name] for name in FAMILIES if name != "function"]
    jobs = [(features.describe(), np.array([draw(rng) for _ in range(5)]).tolist()) for features, draw in chosen]
    script = (
        "import json, sys; from tdstream.features import from_description as build;"
        "print(json.dumps([build(described)(states).tolist() for described, states in json.load(sys.stdin)]));"
        "assert 'numba' not in sys.modules"
    )
    answer = subprocess.run(
        [sys.executable, "-c", script], input=json.dumps(jobs), capture_output=True, text=True, check=True
    )
    import numba  # noqa: F401  (with it loaded, this process runs the compiled loops)

    for (features, _), (described, states), theirs in zip(chosen, jobs, json.loads(answer.stdout), strict=True):
        assert_allclose(theirs, features(states), atol=1e-14)
        assert from_description(described).describe() == described
