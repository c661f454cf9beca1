"""The page, in real Chromium."""

import re
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from tdstream import Transitions, load_spec
from tests.service.helpers import drain, eventually, key, learning, raw, write
from tests.web.helpers import TABULAR, answer, database, ending, post, scrape, served, with_database

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
QUIET += ["--disable-component-update", "--disable-sync"]
PLOT = "document.querySelector('#values .js-plotly-plot')"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET)


@pytest.fixture
def page(browser):
    """Fails the test if a script fails, or the page asks any other host for anything."""
    page, faults = browser.new_page(), []
    page.set_default_timeout(60_000)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
    page.on("request", lambda sent: re.match(r"http://127\.0\.0\.1:|data:|blob:", sent.url) or faults.append(sent.url))
    yield page
    page.close()
    assert not faults


def until_plotted(page, condition):
    """Waits for a condition on `last`, the main plot's last trace, and returns that trace."""
    return eventually(lambda: page.evaluate(f"(last => last && ({condition}) && last)({PLOT}?.data.at(-1))"))


def query(page, text):
    page.get_by_label("State", exact=True).fill(text)
    page.get_by_role("button", name="Query").click()


def test_the_page_follows_workers_and_answers_a_query(page, client, name):
    model = TABULAR | {"gamma": 1.0}
    client.create({"name": name, "states": 5, "publish_seconds": 0.2, "models": {"lstd": model}})
    command = [sys.executable, "-m", "tdstream", "simulate", name, "walk", "--rate", "20000", "--url", client.url]
    with learning(client, name), served(client, name) as http:
        page.goto(str(http.base_url))
        expect(page.locator("#values")).to_contain_text("No transitions yet")
        workers = [subprocess.Popen([*command, "--seed", str(seed)]) for seed in range(2)]
        try:
            expect(page.locator("#tiles")).to_contain_text(re.compile(r"Writers\s*2"))
            learned = page.locator("#tiles strong").first
            expect(learned).not_to_have_text(learned.inner_text())
            until_plotted(page, "last.y.every((value, state) => Math.abs(value - (state + 1) / 6) < 0.02)")
            query(page, "2")
            expect(page.locator("#answer td").nth(1)).to_have_text(re.compile(r"^0\.(49|5$|50)"))
            expect(page.locator("#convergence")).to_contain_text("Median change")
            expect(page.locator("#pulse")).to_have_text("live")
        finally:
            for worker in workers:
                worker.terminate()
                worker.wait()
    expect(page.locator("#pulse")).to_have_text("offline")


def test_a_stale_model_is_marked_wherever_it_shows(page, client, name):
    with with_database(client, name), learning(client, name), served(client, name) as http:
        post(http, name, 1, **ending(0, 1))
        answer(http, name, [0], "mine", fresh=True)
        page.goto(str(http.base_url))
        expect(page.locator("#pulse")).to_have_text("live")
        query(page, "0")
        database.is_away = True
        post(http, name, 2, **ending(1, 5))
        expect(page.locator("#pulse")).to_have_text("stale", timeout=30_000)
        for part in ("#notice", "#models tr:has-text('mine')", "#answer tr:has-text('mine')"):
            expect(page.locator(part)).to_contain_text("the database is away")
        expect(page.locator("#values-note")).to_contain_text("mine is stale")
        expect(page.locator("#answer tr:has-text('lstd')")).not_to_contain_text("stale")
        database.is_away = False
        expect(page.locator("#pulse")).to_have_text("live")


def test_slices_signals_and_actions(page, site):
    page.goto(f"{site.http.base_url}/#stream=cube")
    until_plotted(page, "last.type === 'heatmap'")
    page.locator("#slice input").fill("100")
    page.locator("#axis-x").select_option("state[1]")  # which swaps the axes
    estimate = site.client.open("cube").estimate()
    low, high = estimate.state_range
    corner = estimate.value([[low[0], high[1], high[2]]])[0]
    until_plotted(page, f"Math.abs(last.z[0].at(-1) - {corner}) < 1e-9")
    page.locator("#values .nsewdrag").click(force=True)
    expect(page.locator("#answer .model")).to_have_text("lstd")
    query(page, "1, 2")
    expect(page.locator("#answer")).to_contain_text("expected 3 values")

    page.get_by_label("Stream").select_option("plans")
    page.get_by_label("Reward signal").select_option("<i>sales</i>")
    until_plotted(page, f"last.y?.[0] === {site.client.open('plans').estimate().value(['trial'])[0, 1]}")
    expect(page.locator("#values .xtick").nth(1)).to_have_text("<b>paid</b>")
    query(page, "unseen")
    expect(page.locator("#answer")).to_contain_text("it has no data")

    page.get_by_label("Stream").select_option("coded")
    until_plotted(page, f"last.y?.[1] === {site.client.open('coded').estimate('td').value([10])[0]}")
    expect(page.locator("#values .xtick")).to_have_text(["30", "10", "20", "70", "50"])

    page.get_by_label("Stream").select_option("control")
    page.get_by_label("What to plot").select_option("Greedy action")
    greedy = site.client.open("control").estimate("lstdq").greedy(range(4)).tolist()
    assert until_plotted(page, "last.mode === 'markers' && last.name === 'lstdq'")["y"] == [*greedy, None]
    expect(page.locator("#notice")).to_contain_text("no learner is running")


def test_a_named_stream_shows_its_names_and_the_librarys_numbers(page, client, name):
    state = {"<u>tier</u>": ["<b>plus</b>", 7], "town": "label", "minutes": "number", "pair": {"size": 2}}
    models = {"table": TABULAR | {"features": {"kind": "tabular", "columns": ["<u>tier</u>"]}}, "auto": {"gamma": 0.5}}
    rng = np.random.default_rng(0)
    tiers, minutes = rng.choice(["<b>plus</b>", "7"], 600), rng.uniform(0, 600, 600)
    states = {"<u>tier</u>": tiers, "town": rng.choice(["Oslo", "Bodø"], 600), "minutes": minutes}
    states["pair"] = rng.random((600, 2))
    batch = Transitions(states, minutes / 20 + 5 * (tiers == "7") + rng.normal(size=600), None, True)
    stream = client.create(load_spec({"name": name, "state": state, "models": models}).designed("auto", batch))
    write(stream, batch)
    drain(client, name)
    auto, table = stream.estimate("auto"), stream.estimate("table")
    with served(client, name) as http:
        page.goto(str(http.base_url))
        expect(page.locator("#designs div:has-text('auto') td").first).to_have_text("minutes")
        cell = table.value(member := {"<u>tier</u>": "<b>plus</b>", "town": "Oslo", "minutes": 300, "pair": [1, None]})
        expect(page.locator("#designs tr:has-text('<u>tier</u>=<b>plus</b>')")).to_contain_text(f"{cell[0]:.5g}")
        expect(page.locator("#values .xtitle")).to_have_text("minutes")

        for column, text in (("town", "Oslo"), ("minutes", "300"), ("pair", "1, ")):
            page.locator("#query").get_by_label(column).fill(text)
        page.get_by_role("button", name="Query").click()
        expect(page.locator("#answer tr:has-text('auto')")).to_contain_text(f"{auto.value(member)[0]:.5g}")

        page.locator("#axis-x").select_option("<u>tier</u>")
        page.locator("#slice").get_by_label("town", exact=True).select_option("Bodø")
        for slider in page.locator("#slice input").all():
            slider.fill("100")
        expect(page.locator("#values .xtick")).to_have_text(["<b>plus</b>", "7"])
        expect(page.locator("#values .xtitle")).to_have_text("<u>tier</u>")
        corner = {"<u>tier</u>": "7", "town": "Bodø", "minutes": minutes.max(), "pair": states["pair"].max(axis=0)}
        drawn = until_plotted(page, f"Math.abs(last.y[1] - {auto.value(corner)[0]}) < 1e-9")
        bounds = drawn["y"][1] + np.array([-drawn["error_y"]["arrayminus"][1], drawn["error_y"]["array"][1]])
        assert bounds == pytest.approx(np.ravel(auto.interval(corner)))

        page.locator("#axis-y").select_option("town")
        assert sorted(until_plotted(page, "last.type === 'heatmap'")["y"]) == ["Bodø", "Oslo"]
        page.locator("#query").get_by_label("minutes").fill("many")
        page.get_by_role("button", name="Query").click()
        expect(page.locator("#answer")).to_contain_text("state.minutes: expected a number")
        expect(page.locator("main b, main u")).to_have_count(0)


def test_large_numbers_keep_the_digits_that_matter(page, client, name):
    """A click asks about the very state that was drawn, and a narrow interval is not rounded away."""
    model = {"gamma": 0.5, "features": {"kind": "polynomial", "degree": 1}}
    stream = client.create({"name": name, "state_size": 2, "models": {"lstd": model}})
    rng = np.random.default_rng(0)
    states = rng.uniform([101_300, 0], [101_380, 1], (600, 2))
    write(stream, Transitions(states, states[:, 0] - 89_000 + rng.normal(0, 10, 600), None, True))
    drain(client, name)
    with served(client, name) as http:
        page.goto(str(http.base_url))
        drawn = until_plotted(page, "last.type === 'heatmap'")
        page.locator("#values .nsewdrag").click(force=True)
        expect(page.locator("#answer .model")).to_have_text("lstd")
        x, y = map(float, page.get_by_label("State", exact=True).input_value().split(","))
        _, *cells = page.locator("#answer td").all_inner_texts()
    shown = [float(text.replace(",", "")) for text in (cells[0], *cells[1].split(" to "))]
    value = drawn["z"][drawn["y"].index(y)][drawn["x"].index(x)]
    assert shown == pytest.approx([value, *np.ravel(stream.estimate().interval([x, y]))], abs=0.051)


def test_a_million_states_are_sampled_and_entries_stay_text(page, client, name):
    stream = client.create({"name": name, "states": 10**6, "models": {"td": TABULAR | {"algorithm": "td"}}})
    write(stream, Transitions([0, 10**6 - 1], [1, 1], [0, 0], terminated=True))
    markup = "<img src=x onerror=alert(1)>"
    raw(client).xadd(key(name), {"state": markup, "reward": 0, "next_state": 0})
    drain(client, name)
    with served(client, name) as http:
        page.goto(str(http.base_url))
        assert len(until_plotted(page, "last.x.at(-1) === 999999")["x"]) < 2000
        page.evaluate(f"zoom => Plotly.relayout({PLOT}, zoom)", {"xaxis.range[0]": 0, "xaxis.range[1]": 9})
        assert until_plotted(page, "last.x.length === 10")["x"] == list(range(10))
        expect(page.locator("#incidents")).to_contain_text(markup)
        expect(page.locator("#incidents img")).to_have_count(0)


def test_the_page_takes_its_token_from_a_form_or_the_address(page, site):
    with served(site.client, "table", token="a+b/c=") as http:
        page.goto(str(http.base_url))
        for token, locator, text in [("wrong", "#notice", "refused"), ("a+b/c=", "#models", "LSTD")]:
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Open").click()
            expect(page.locator(locator)).to_contain_text(text)
        page.evaluate("sessionStorage.clear()")
        page.goto(f"{http.base_url}/#stream=cube&token=a+b/c=")
        expect(page.locator("#models")).to_contain_text("fourier")
        assert "token" not in page.url


def test_a_page_from_another_origin_can_neither_read_nor_write(page, site, tmp_path):
    attempts = """async (url) => {
        const body = JSON.stringify({writer: "other", sequence: 1, state: [0], reward: [1], next_state: [1]});
        await fetch(`${url}/streams/empty/transitions`, {method: "POST", mode: "no-cors", body}).catch(() => {});
        return fetch(`${url}/streams`).then((reply) => reply.text(), () => "blocked");
    }"""
    refused = ("tdstream_http_request_seconds_count", "403", "none")
    before = scrape(site.http).get(refused, 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}")
        assert page.evaluate(attempts, str(site.http.base_url)) == "blocked"
        other.shutdown()
    assert scrape(site.http)[refused] == before + 2
    assert site.client.open("empty").status().lag_entries == 0
