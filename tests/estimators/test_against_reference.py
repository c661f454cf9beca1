"""However rows are batched, interleaved or interrupted by a restart, every estimator equals the slow reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from threadpoolctl import threadpool_info, threadpool_limits

from tdstream import LSTD, LSTDQ, TD
from tdstream.data.archive import pack, unpack
from tdstream.features import Identity
from tdstream.numerics import sums
from tests import reference
from tests.estimators.samples import FAMILIES, SMALL, dense, experience, learned, split

pytestmark = pytest.mark.usefixtures("small_samples")
quick = settings(max_examples=8, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32)


def with_restarts(build, batches):
    """Learn each batch in a new model, restored from a full checkpoint and every delta since."""
    saved = []
    for batch in batches:
        model = build()
        for checkpoint in saved:
            model.restore(unpack(checkpoint))
        model.learn_many(batch)
        if len(batch):
            saved.append(pack(model.checkpoint(full=not saved)))
    return model


def assert_sums(model, expected):
    a = dense(model.A)
    used = (a != 0) | (expected[0] != 0)
    np.testing.assert_allclose(a[used], expected[0][used], rtol=1e-10, atol=1e-10)
    np.testing.assert_allclose(model.b, expected[1], rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("family", SMALL)
@quick
@given(
    seed=seeds,
    gamma=st.sampled_from([0.9, 1.0, 0.0]),
    lam=st.sampled_from([0.6, 0.0, 1.0]),
    half_life=st.sampled_from([None, 15]),
    columns=st.fixed_dictionaries(
        {"signals": st.sampled_from([None, 3]), "durations": st.booleans(), "ratios": st.booleans()}
    ),
    lanes=st.sampled_from([3, 1, 30]),
)
def test_lstd(family, seed, gamma, lam, half_life, columns, lanes):
    features, draw = FAMILIES[family]
    batch = experience(draw, seed, lanes=lanes, **columns)
    model = with_restarts(lambda: LSTD(features, gamma, lam, half_life=half_life), split(batch, seed, 4))
    assert_sums(model, reference.lstd(features, batch, gamma, lam, half_life))
    assert model.transitions == len(batch)


@pytest.mark.parametrize("family", sorted(set(FAMILIES) - set(SMALL)))
@pytest.mark.parametrize(("lam", "half_life"), [(0, None), (0.8, 9), (1, None)])
def test_lstd_with_a_sparse_matrix(family, lam, half_life):
    features, draw = FAMILIES[family]
    batch = experience(draw, 5, rows=40, signals=2, ratios=bool(half_life))
    model = with_restarts(lambda: LSTD(features, 0.9, lam, half_life=half_life), split(batch, 1, 3))
    assert_sums(model, reference.lstd(features, batch, 0.9, lam, half_life))


@pytest.mark.parametrize("family", ["tabular", "identity", "tiles"])
def test_lstd_across_pieces_blocks_and_rescalings(family):
    features, draw = FAMILIES[family]
    batch = experience(draw, 3, rows=2500, lanes=2).replace(terminated=False, truncated=False)
    for half_life in (None, 2):
        model = learned(LSTD(features, 0.95, 0.9, half_life=half_life), batch)
        assert_sums(model, reference.lstd(features, batch, 0.95, 0.9, half_life))


@pytest.mark.parametrize("family", FAMILIES)
@quick
@given(
    seed=seeds,
    lam=st.sampled_from([0.6, 0.0, 1.0]),
    variant=st.sampled_from(["step", "episode", "true_online", "corrected"]),
    step_decay=st.sampled_from([None, 5]),
    lanes=st.sampled_from([3, 1]),
)
def test_td(family, seed, lam, variant, step_decay, lanes):
    features, draw = FAMILIES[family]
    corrected = variant == "corrected"
    batch = experience(draw, seed, lanes=lanes, signals=2, durations=True, ratios=corrected)
    options = {"step": 0.01, "update": "step" if corrected else variant, "step_decay": step_decay}
    weights = with_restarts(lambda: TD(features, 0.9, lam, **options), split(batch, seed, 4)).estimate().coefficients
    for signal in range(2):
        alone = batch.replace(reward=batch.reward[:, signal])
        expected = reference.td(features, alone, 0.9, lam, corrected=corrected, **options)
        np.testing.assert_allclose(weights[:, signal], expected, atol=1e-10)


@pytest.mark.parametrize("family", ["tiles", "identity"])
def test_td_on_one_long_trace(family):
    features, draw = FAMILIES[family]
    batch = experience(draw, 0, rows=1500, lanes=1).replace(terminated=False, truncated=False)
    batch = batch.replace(next_state=np.roll(batch.state, -1, axis=0))
    weights = learned(TD(features, 0.9, 0.8, step=0.01), batch).estimate().coefficients
    np.testing.assert_allclose(weights, reference.td(features, batch, 0.9, 0.8, 0.01), atol=1e-10)


@pytest.mark.parametrize("family", [*SMALL, "sparse weighted large"])
def test_lstdq(family):
    features, draw = FAMILIES[family]
    batch = experience(draw, 7, rows=12 if "large" in family else 150, signals=2, durations=True, actions=2)

    def policy(states):
        lean = np.clip(np.sin(5 * states.reshape(len(states), -1)[:, 0]) + 0.5, 0, 1)
        return np.column_stack([lean, 1 - lean])

    model = with_restarts(lambda: LSTDQ(features, 2, 0.9, policy), split(batch, 2, 3))
    assert_sums(model, reference.lstdq(features, batch, 2, 0.9, lambda state: policy(np.array([state]))[0]))


@pytest.mark.parametrize("family", ["tabular", "polynomial", "sparse", "function", "tabular large"])
@pytest.mark.parametrize("build", [LSTD, TD])
def test_rows_one_at_a_time_give_what_a_batch_gives(family, build):
    features, draw = FAMILIES[family]
    batch = experience(draw, 11, rows=1300 if family != "function" else 400, durations=True, cuts=False)
    model = build(features, 0.9, 0.5)
    for row in range(len(batch)):
        model.learn_one(**{name: column[row] for name, column in batch.columns().items()})
    whole = learned(build(features, 0.9, 0.5), batch)
    one, other = model.estimate(), whole.estimate()
    assert model.counts == whole.counts
    np.testing.assert_allclose(one.value(batch.state), other.value(batch.state), atol=1e-8)
    np.testing.assert_allclose(one.interval(batch.state), other.interval(batch.state), atol=1e-7)
    if build is LSTD:
        assert model.held_out().as_dict() == pytest.approx(whole.held_out().as_dict())


@pytest.mark.parametrize("family", ["tabular", "rbf", "tabular large"])
def test_shards_add_up_to_one_model(family):
    features, draw = FAMILIES[family]
    batch = experience(draw, 4, rows=600, lanes=4, cuts=False)
    parts = [learned(LSTD(features, 0.9, 0.7), batch[batch.trajectory % 3 == shard]) for shard in range(3)]
    total = LSTD(features, 0.9, 0.7) + parts[0] + parts[1] + parts[2]
    whole = learned(LSTD(features, 0.9, 0.7), batch)
    assert_sums(total, (dense(whole.A), whole.b))
    assert total.transitions == 600 > parts[0].transitions
    assert total.held_out().samples == whole.held_out().samples


@pytest.mark.parametrize("lam", [0, 0.8])
def test_threads_that_share_a_product_give_the_references_sums(lam, monkeypatch):
    monkeypatch.setattr(sums, "_LEAST_SPLIT_WORK", 0)
    features, batch = Identity(125), experience(lambda rng: rng.normal(size=125), 0, rows=700)
    with threadpool_limits(3):
        model = learned(LSTD(features, 0.9, lam), *split(batch, 0, 3))
        assert {library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"} == {3}
    assert len(model._state._blocks) == 3
    assert_sums(model, reference.lstd(features, batch, 0.9, lam))
