"""States that move as a machine's do, but too abruptly now and then to plan with."""

import numpy as np
import pytest

import tdstream
from tests.estimators.test_planning import GAMMA, STARTS, sliding


@pytest.mark.parametrize("slides", [True, False])
def test_policy_iteration_vouches_for_no_values_where_it_may_follow_the_features_error(slides):
    """States that only ever jump are no machine's, and keep their intervals."""
    rows, rng = sliding(), np.random.default_rng(1)
    jolts = (rng.random((2000, 1)) < 0.02) * rng.choice([-0.4, 0.4], (2000, 1))
    following = np.clip((rows.next_state if slides else rows.state) + jolts, -1, 1)
    policy = tdstream.lspi(rows.replace(next_state=following), "auto", actions=2, gamma=GAMMA)
    assert policy.plan is None and np.isfinite(policy.value(STARTS[:, None])).all()
    assert np.isinf(policy.interval(STARTS[:, None])).all() == slides
    assert any("too abrupt" in note for note in policy.notes) == slides
