"""Small jobs need no compiler, and a model that began interpreted goes on compiled."""

import subprocess
import sys

import numpy as np

from tdstream import LSTD, TD, sim
from tdstream.features import Tabular

SMALL_FIT = """
import sys, numpy as np, tdstream
rng = np.random.default_rng(0)
x = rng.random(600)
log = {"x": x, "next_x": x, "reward": 3 * x, "terminated": np.ones(600, bool)}
spec = {"name": "a", "state": {"x": "number"}, "models": {"auto": {"gamma": 0.9}}}
assert abs(tdstream.fit(spec, log)["auto"].value({"x": 0.5})[0] - 1.5) < 0.01
assert "numba" not in sys.modules
"""


def two_halves(between):
    """Traces are open, and a sparse A has entries, when `between` is called."""
    rows = sim.endless_chain(10).path(400, seed=0)
    models = [LSTD(Tabular(10), 0.9, 0.5), LSTD(Tabular(50_000), 0.9, 0.5), TD(Tabular(10), 0.9, 0.5, step=0.1)]
    for half, then in ((rows[:200], between), (rows[200:], lambda: None)):
        for model in models:
            model.learn_many(half)
        then()
    return np.array([model.estimate().value(range(10)) for model in models])


def run(script, *arguments):
    subprocess.run([sys.executable, "-W", "error", "-c", script, *arguments], check=True)


def test_a_small_fit_never_loads_the_compiler():
    run(SMALL_FIT)


def test_a_model_goes_on_across_the_change_to_compiled_kernels(tmp_path):
    run(
        """
import sys, time, numpy
from tdstream.jit.tiers import BUDGET, tiers
from tests.estimators.test_tiers import two_halves

def change():
    assert not tiers.is_compiled
    tiers.expect(BUDGET)
    assert not tiers.is_compiled  # the other thread has yet to compile
    while not tiers.is_compiled:
        time.sleep(0.05)
        tiers.expect(1)

tiers.work_ahead()
numpy.save(sys.argv[1], two_halves(change))
""",
        tmp_path / "values.npy",
    )
    np.testing.assert_allclose(np.load(tmp_path / "values.npy"), two_halves(lambda: None), rtol=1e-9)


def test_a_live_learner_with_little_to_do_uses_what_it_has_compiled(tmp_path):
    run(
        """
import sys, time, numpy
from tdstream.jit.tiers import tiers
from tdstream.numerics.returns import _observe
from tests.estimators.test_tiers import two_halves

def wait():
    while tiers._waiting or tiers._compiling.locked():
        time.sleep(0.05)
    _observe._function = None  # so that it cannot be interpreted

sys.modules["tdstream.jit.tiers"]._PAUSE_SECONDS = 0.1
tiers.work_ahead()
two_halves(lambda: None)
numpy.save(sys.argv[1], two_halves(wait))
assert not tiers.is_compiled
""",
        tmp_path / "values.npy",
    )
    np.testing.assert_allclose(np.load(tmp_path / "values.npy"), two_halves(lambda: None), rtol=1e-9)


def test_a_child_that_is_forked_during_a_compile_can_learn():
    run("""
import multiprocessing, time, warnings
from tdstream.jit.tiers import tiers

warnings.simplefilter("ignore", DeprecationWarning)
tiers.work_ahead()
tiers.prepare("slow", lambda: time.sleep(0.5))
while not tiers._compiling.locked():
    time.sleep(0.01)
child = multiprocessing.get_context("fork").Process(target=tiers.expect, args=[10**9], daemon=True)
child.start()
child.join(20)
assert child.exitcode == 0
""")
