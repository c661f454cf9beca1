import numpy as np
import pytest
from numpy.testing import assert_allclose

from tdstream import Transitions, load_spec, lspi
from tdstream.errors import CapacityError, InputError, SpecError, UntrustedCodeError
from tdstream.features import Tabular
from tdstream.spec import Spec
from tests.estimators.samples import learned, rows

MODEL = {"algorithm": "lstd", "gamma": 0.9, "features": {"kind": "tabular"}}


def spec_with(top=None, **model):
    return {"name": "walk", "states": 3, "models": {"m": MODEL | model}} | (top or {})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (spec_with({"name": "a{b}"}), "name: a name is a letter or digit"),
        (spec_with({"state_size": 2}), "states, state_size: give exactly one"),
        (spec_with({"states": ["a", "a"]}), "states: expected one or more names, all different"),
        (spec_with({"states": ["1", "2", "3+"]}), "states: the label '1' would be confused with a state's number"),
        (spec_with({"terminal_states": [3]}), "terminal_states: 3 is outside 0 to 2"),
        (spec_with({"shard": 2}), "shard: unknown key"),
        (spec_with({"columns": {"rewards": "r"}}), "columns.rewards: unknown key"),
        (spec_with(lamda=0.5), "models.m.lamda: unknown key"),
        (spec_with(gamma="high"), "models.m.gamma: expected a number from 0 to 1"),
        (spec_with(**{"lambda": 1.5}), "models.m.lambda: expected a number from 0 to 1"),
        (spec_with(algorithm="sarsa"), "models.m.algorithm: expected one of lstd"),
        (spec_with(step=0.1), "models.m.step: it does not apply to lstd"),
        (spec_with({"shards": 2}, algorithm="td"), "models.m.algorithm: TD's weights do not add"),
        (spec_with(algorithm="lspi"), "models.m.algorithm: lspi needs `actions`"),
        (spec_with({"actions": 2}, algorithm="lstdq"), "models.m.policy: expected a table"),
        (spec_with({"actions": 2}, algorithm="lstdq", policy=[0, 1, 2]), "models.m.policy: state 2: 2 is outside"),
        (spec_with(features={"kind": "tile"}), "models.m.features.kind: expected one of"),
        (spec_with(features={"kind": "polynomial"}), "models.m.features.degree: missing"),
        (spec_with(features={"kind": "polynomial", "degre": 2}), "models.m.features.degre: unknown key"),
        (spec_with(features={"kind": "tabular", "states": 4}), "models.m.features.states: the stream has 3"),
        (spec_with(features={"kind": "rbf", "centers": [[0, 0]]}), "models.m.features: they take states of 2 numbers"),
    ],
)
def test_a_mistake_names_its_key(content, message):
    with pytest.raises(SpecError) as raised:
        load_spec(content)
    assert str(raised.value).startswith(message)


def test_file_errors_name_the_file(tmp_path):
    (tmp_path / "broken.toml").write_text('name = "walk"\nstates = = 3')
    with pytest.raises(SpecError, match=r"broken\.toml: not valid TOML.*line 2"):
        load_spec(tmp_path / "broken.toml")
    with pytest.raises(SpecError, match=r"absent\.toml: cannot read"):
        load_spec(tmp_path / "absent.toml")


def test_labels_and_signal_names_reach_the_estimate():
    spec = load_spec(spec_with({"states": ["trial", "paid"], "rewards": ["sales", "cost"]}))
    model = spec.build("m")
    model.learn_one("trial", [0, 1], "paid")
    model.learn_one("paid", [10, 1], "gone", terminated=True)
    estimate = model.estimate()
    assert_allclose(estimate.value(["trial", "paid"]), [[9, 1.9], [10, 1]])
    assert estimate.signals == ("sales", "cost")


def test_a_greedy_policy_file_is_taken_into_the_spec(tmp_path):
    batch = rows((0, 0, 1), (1, 1, "T"), (1, 5, "T"), action=[0, 0, 1])
    lspi(batch, Tabular(2), 2, 0.9).save(tmp_path / "best.npz")
    lines = 'name = "q"', "states = 2", "actions = 2", "[models.q]", 'algorithm = "lstdq"', "gamma = 0.5"
    text = "\r\n".join([*lines, 'features = { kind = "tabular" }', 'policy = { greedy = "best.npz" }'])
    (tmp_path / "q.toml").write_text(text, encoding="utf-8-sig")
    stored = load_spec(tmp_path / "q.toml").to_stored()
    assert stored == load_spec(tmp_path / "q.toml").to_stored()
    (tmp_path / "best.npz").unlink()
    assert_allclose(learned(Spec.from_stored(stored).build("q"), batch).estimate().value([0]), [2.5])


def test_only_the_users_own_spec_allows_code():
    content = spec_with(features={"kind": "function", "function": "numpy:square", "size": 1})
    stored = Spec.model_validate(content).to_stored()
    with pytest.raises(UntrustedCodeError, match="--allow numpy:square"):
        Spec.from_stored(stored).build("m").learn_one(2, 8, 0, terminated=True)
    assert_allclose(learned(load_spec(content).build("m"), rows((2, 8, "T"))).estimate().coefficients, [2])


def test_a_function_is_found_beside_its_spec(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path / "elsewhere")  # which has sys.path put back afterwards
    (tmp_path / "beside.py").write_text("def halve(states):\n    return states / 2\n")
    features = 'features = { kind = "function", function = "beside:halve", size = 1 }'
    (tmp_path / "s.toml").write_text(f'name = "s"\nstate_size = 1\n[models.m]\ngamma = 0.9\n{features}')
    assert_allclose(learned(load_spec(tmp_path / "s.toml").build("m"), rows((4, 6, "T"))).estimate().coefficients, [3])


def test_memory_is_checked_before_anything_is_built():
    content = spec_with({"states": None, "state_size": 40}, features={"kind": "polynomial", "degree": 5})
    with pytest.raises(CapacityError, match=r"models\.m: a model of 1,221,759 features needs"):
        load_spec(content).check_memory()


@pytest.mark.parametrize("states", [["1", "2", "3", "4"], [4, 3, 2, 1], [-2, 1, 2, 8]])
def test_labels_that_are_whole_numbers_stand_for_themselves(states):
    spec = load_spec(spec_with({"states": states}))
    model = learned(Spec.from_stored(spec.to_stored()).build("m"), rows((1, 0, 2), (2, 10, "T")))
    model.learn_one("1", 0, 2)
    model.learn_one(2, 30, None, terminated=True)
    assert_allclose(model.estimate().value([1, 2]), [18, 20])
    assert_allclose(model.estimate().value(["2"]), [20])
    with pytest.raises(InputError, match="0 is not one of the states"):
        model.learn_one(0, 1, 1)


def test_terminal_states_end_an_episode():
    model = load_spec(spec_with({"states": ["home", "cart", "exit"], "terminal_states": ["exit"]})).build("m")
    model.learn_many(Transitions(["home", "cart", "exit"], [1, 1, 0], ["cart", "exit", "exit"]))
    model.learn_one("home", 1, "exit")
    assert_allclose(model.estimate().value(["home", "cart", "exit"]), [1.45, 1, 0])
    with pytest.raises(InputError, match="its reward would be lost"):
        model.learn_one("exit", 50, "exit")


def test_a_spec_may_hold_numpy_arrays():
    features = {"kind": "interpolated", "knots": np.array([0.0, 2.0])}
    spec = load_spec(spec_with({"states": np.int64(3)}, gamma=np.float32(0.5), features=features))
    assert_allclose(Spec.from_stored(spec.to_stored()).features("m")([1]), [[0.5, 0.5]])
