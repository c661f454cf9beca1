"""Made-up logs of the kinds that the page must show well. Each gives a spec, states and rewards."""

import numpy as np

TABULAR = {"gamma": 0.9, "features": {"kind": "tabular"}}
AWKWARD = ["<b>bold</b> & <img src=x onerror=alert(1)>", "=SUM(A1:A9)", "$x^2$ %{y}", '</script><u>"quoted", too</u>']
MEMBERS_SPEC = """name = "members"
state = { tier = "label", town = "label", minutes = "number", age = "number" }
columns = { terminated = "ended" }
models.auto = { gamma = 0.9 }
models.table = { gamma = 0.9, features = { kind = "tabular", columns = ["tier", "town"] } }
"""


def members(rows):
    """Labels, numbers and gaps. Nobody in Bodø has a family plan, and one reading is wild."""
    rng = np.random.default_rng(0)
    tier = rng.choice(["basic", "plus", "family"], rows, p=[0.5, 0.35, 0.15])
    town = np.where(tier == "family", "Oslo", rng.choice(["Oslo", "Bergen", "Bodø"], rows, p=[0.6, 0.39, 0.01]))
    minutes, age = rng.gamma(4, 70, rows).round(1), rng.integers(18, 80, rows).astype(float)
    worth = 40 * (tier == "plus") + 65 * (tier == "family") + 120 * np.tanh(minutes / 300) + 0.2 * age
    minutes[0], age[rng.random(rows) < 0.1] = 90_000, np.nan
    state = {"tier": ["basic", "plus", "family"], "town": "label", "minutes": "number", "age": "number"}
    table = {"gamma": 0.9, "features": {"kind": "tabular", "columns": ["tier", "town"]}}
    spec = {"name": "members", "state": state, "models": {"auto": {"gamma": 0.9}, "table": table}}
    return spec, {"tier": tier, "town": town, "minutes": minutes, "age": age}, worth + rng.normal(0, 40, rows)


def pages(rows):
    """Forty long labels, of which the last few are rare and one never comes."""
    rng = np.random.default_rng(0)
    steps = ["landing", "search results", "basket", "delivery options", "payment details", "confirmation"]
    places = ["mobile app", "desktop site", "tablet", "partner portal", "in-store kiosk", "call centre"]
    labels = [*AWKWARD, *(f"checkout / returning customer / {place} / {step}" for place in places for step in steps)]
    shares = np.append(0.84 ** np.arange(39), 0)
    state = rng.choice(40, rows, p=shares / shares.sum())
    models = {"lstd": TABULAR, "td": TABULAR | {"algorithm": "td"}}
    spec = {"name": "pages", "states": labels, "models": models}
    return spec, {"state": np.array(labels)[state]}, 12_340 + 3 * np.sin(state) + rng.normal(0, 4, rows)


def doses(rows, seed=0):
    """Huge and tiny numbers, gaps that matter, and two rewards with different causes."""
    rng = np.random.default_rng(seed)
    tier, stamp = rng.choice(["basic", "plus"], rows), rng.uniform(0, 1000, rows).round()
    dose, minutes = rng.uniform(1, 5, rows), np.where(rng.random(rows) < 0.15, np.nan, rng.uniform(0, 600, rows))
    revenue = 1e6 + 100 * (tier == "plus") + 0.3 * stamp + np.nan_to_num(0.1 * minutes, nan=-200)
    state = {"tier": ["basic", "plus"], "stamp": "number", "dose": "number", "minutes": "number"}
    table = {"gamma": 0.9, "features": {"kind": "tabular", "columns": ["tier"]}}
    spec = {"name": "doses", "state": state, "rewards": ["revenue", "risk"]}
    states = {"tier": tier, "stamp": 1.7e9 + stamp, "dose": 1e-9 * dose, "minutes": minutes}
    rewards = np.column_stack([rng.normal(revenue, 20), 1e-7 * rng.normal(dose)])
    return spec | {"models": {"auto": {"gamma": 0.9}, "table": table}}, states, rewards


def members_log(rows):
    """The columns that `MEMBERS_SPEC` reads. Each row is an episode of its own."""
    _, states, rewards = members(rows)
    return states | {"reward": rewards, "ended": np.ones(rows, bool)}
