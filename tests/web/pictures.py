"""Screenshots to look at: each scene light and dark, wide and narrow. `members-drivers-wide-light.png` is the manual's.

python -m tests.web.pictures FOLDER [PART_OF_A_NAME ...]
"""

import sys
import tempfile
from itertools import product
from pathlib import Path

import gymnasium
import pandas as pd
from click.testing import CliRunner

import tdstream
from tdstream import Transitions, sim
from tdstream.cli.main import main as cli
from tdstream.store.local import LocalServer
from tdstream.store.returns import Returns
from tests.service.helpers import drain, learning
from tests.web import scenes
from tests.web.browser import chromium, settle
from tests.web.helpers import served

SPECS = Path(__file__).parents[2] / "specs"
SIZES = {"wide": {"width": 1320, "height": 900}, "narrow": {"width": 390, "height": 800}}
PLOT = ".chart .main-svg:visible"
SHOTS = {
    "members": ("members", "", PLOT),
    "members-map": ("members", "x=minutes&y=town", PLOT),
    "members-table": ("members", "tab=table&model=table&sort=-value", "#table table"),
    "members-drivers": ("members", "tab=drivers", PLOT),
    "members-models": ("members", "tab=models", "#comparison p:not(.empty)"),
    "members-history": ("members", "tab=history", "#convergence .main-svg"),
    "doses": ("doses", "x=stamp", PLOT),
    "doses-map": ("doses", "x=stamp&y=dose", PLOT),
    "doses-table": ("doses", "tab=table", "#table table"),
    "doses-drivers": ("doses", "tab=drivers", PLOT),
    "doses-models": ("doses", "tab=models&signal=risk", "#comparison p:not(.empty)"),
    "doses-history": ("doses", "tab=history", "#convergence .main-svg"),
    "labels": ("pages", "", PLOT),
    "labels-table": ("pages", "tab=table", "#table table"),
    "cartpole": ("cartpole", "", PLOT),
    "cartpole-drivers": ("cartpole", "tab=drivers", PLOT),
    "policy": ("pendulum", "show=greedy&x=angle&y=speed", PLOT),
    "policy-actions": ("pendulum", "show=q&x=angle", PLOT),
    "policy-table": ("pendulum", "tab=table", "#table table"),
    "policy-history": ("pendulum", "tab=history", "#returns .main-svg"),
    "walk": ("long-walk", "", PLOT),
    "walk-models": ("long-walk", "tab=models", "#comparison p:not(.empty)"),
    "report": ("report", "", PLOT),
    "report-models": ("report", "tab=models", "#comparison p:not(.empty)"),
}


def experience(name):
    if name == "cartpole":
        source = sim.gym_source(gymnasium.make_vec("CartPole-v1", 16), seed=0)
        columns = {"state": ["position", "velocity", "angle", "angular velocity"]}
        spec = {"name": name, "state_size": 4, "columns": columns, "models": {"auto": {"gamma": 0.95}}}
        return spec, Transitions.concatenate(list(sim.first_transitions(source, 30_000)))
    if name == "pendulum":
        models = {"lspi": {"algorithm": "lspi", "gamma": 0.95}}
        spec = {"name": name, "state": {"angle": "number", "speed": "number"}, "actions": ["left", "none", "right"]}
        return spec | {"models": models}, sim.Pendulum().episodes(1000, seed=0)
    if name == "long-walk":
        return tdstream.load_spec(SPECS / "long-walk.toml"), sim.long_walk().episodes(1000, seed=0)
    spec, states, rewards = getattr(scenes, name)(6000)
    return spec, Transitions(states if "state" in spec else states["state"], rewards, None, True)


def follow(stream):
    """Tries the latest policy for a few episodes, as a follower would."""
    policy = stream.estimate()
    episodes = (sim.Pendulum().episodes(1, seed, policy=policy.greedy, time_limit=100) for seed in range(4))
    returns = Returns(stream.plan.shards[0], stream.plan.record.models["lspi"].id)
    returns.add(policy.version, [float(episode.reward.sum()) for episode in episodes])


def mishandle(client, stream, spec):
    """Bad rows come and are forgotten, and then a model is changed."""
    _, states, rewards = scenes.doses(300, seed=1)
    with stream.writer(name="rogue") as writer:
        writer.extend(Transitions(states, rewards * [1.001, 1], None, True))
    drain(client, stream.name)
    stream.forget("rogue")
    drain(client, stream.name)
    client.update(spec | {"models": spec["models"] | {"table": spec["models"]["table"] | {"gamma": 0.5}}})
    drain(client, stream.name)


def report(folder):
    pd.DataFrame(scenes.members_log(6000)).to_csv(folder / "members.csv", index=False)
    (folder / "members.toml").write_text(scenes.MEMBERS_SPEC)
    arguments = ["fit", folder / "members.toml", folder / "members.csv", "--report", folder / "report.html"]
    result = CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return (folder / "report.html").resolve().as_uri()


def shoot(browser, url, shots, folder):
    for size, theme in product(SIZES, ("light", "dark")):
        is_phone = size == "narrow"
        page = browser.new_page(viewport=SIZES[size], color_scheme=theme, has_touch=is_phone, is_mobile=is_phone)
        page.on("pageerror", lambda error: print(error.stack))
        for name, (stream, view, ready) in shots.items():
            page.goto(f"{url}#{'' if stream == 'report' else f'stream={stream}&'}{view}")
            page.wait_for_timeout(300)
            settle(page, ready)
            page.wait_for_timeout(500)
            page.screenshot(path=folder / f"{name}-{size}-{theme}.png", full_page=True)
        page.close()


def main(folder, *wanted):
    (folder := Path(folder)).mkdir(exist_ok=True)
    shots = {name: shot for name, shot in SHOTS.items() if not wanted or any(part in name for part in wanted)}
    with (
        tempfile.TemporaryDirectory() as home,
        LocalServer(Path(home)) as server,
        tdstream.connect(server.url) as client,
        served(client) as http,
        chromium() as browser,
    ):
        for name in dict.fromkeys(stream for stream, _, _ in shots.values()):
            own = {key: shot for key, shot in shots.items() if shot[0] == name}
            if name == "report":
                shoot(browser, report(folder), own, folder)
                continue
            spec, batch = experience(name)
            stream = client.create(spec)
            for start in range(0, len(batch), size := -(-len(batch) // 4)):
                with stream.writer(name=f"worker-{1 + start // size}") as writer:
                    writer.extend(batch[start : start + size])
                drain(client, name)
                if name == "pendulum":
                    follow(stream)
            if name == "doses":
                mishandle(client, stream, spec)
            with learning(client, name):
                shoot(browser, f"{http.base_url}/", own, folder)


if __name__ == "__main__":
    main(*sys.argv[1:])
