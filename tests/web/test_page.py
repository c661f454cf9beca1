"""The page, in real Chromium. TDSTREAM_CLICKS asks for more clicks on each kind of plot."""

import csv
import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import urlencode

import httpx
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from playwright.sync_api import expect

import tdstream
from tdstream import Transitions, load_spec
from tdstream.cli.main import main
from tdstream.store.local import LocalServer
from tdstream.store.returns import Returns
from tests.service.helpers import drain, eventually, free_ports, key, learning, raw, write
from tests.web import scenes
from tests.web.browser import CHROMIUM, PROXY_HOST, chromium, settle
from tests.web.helpers import TABULAR, answer, database, ending, post, scrape, served, with_database

CLICKS = int(os.environ.get("TDSTREAM_CLICKS", "3"))
NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin") or "nginx"
LINE = {"gamma": 0.5, "features": {"kind": "polynomial", "degree": 1}}
PLOT = "#values .js-plotly-plot"
OWN = rf"http://(127\.0\.0\.1|{PROXY_HOST}):|data:|blob:|file:"

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="there is no chromium on PATH")


@pytest.fixture(scope="module")
def tab():
    """One for all the tests, since Plotly is slow to load."""
    with chromium() as browser:
        page, faults = browser.new_page(viewport={"width": 1280, "height": 1700}), []
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda message: "Content Security Policy" in message.text and faults.append(message.text))
        page.on("request", lambda sent: re.match(OWN, sent.url) or faults.append(sent.url))
        yield page, faults


@pytest.fixture
def page(tab):
    """Fails the test if a script fails, or the page asks any other host for anything."""
    page, faults = tab
    yield page
    found, faults[:] = faults[:], []
    assert not found


def learned(client, spec, batch):
    stream = client.create(spec)
    write(stream, batch)
    drain(client, stream.name)
    return stream


@pytest.fixture(scope="module")
def show(tmp_path_factory):
    """A server with a stream of each scene, and no learner."""
    rng = np.random.default_rng(0)
    with LocalServer(tmp_path_factory.mktemp("show")) as server, tdstream.connect(server.url) as client:
        spec, states, rewards = scenes.members(900)
        batch = Transitions(states, rewards, None, True)
        learned(client, load_spec(spec).designed("auto", batch), batch)
        spec, states, rewards = scenes.doses(900)
        batch = Transitions(states, rewards, None, True)
        spec["models"]["table"] = {"gamma": 0.9, "features": {"kind": "identity", "columns": ["dose"]}}
        learned(client, load_spec(spec).designed("auto", batch), batch)
        spec, states, rewards = scenes.pages(900)
        learned(client, spec, Transitions(states["state"], rewards, None, True))

        states, actions = rng.uniform([101_300, 0], [101_380, 1], (1200, 2)), rng.integers(2, size=1200)
        rewards = states[:, 0] - 89_000 + 20 * actions * (states[:, 1] - 0.5) + rng.normal(0, 10, 1200)
        spec = {"name": "boiler", "state_size": 2, "actions": ["wait", "<i>vent</i>"]}
        spec |= {
            "columns": {"state": ["pressure", "valve"]},
            "models": {"lstd": LINE, "best": LINE | {"algorithm": "lspi"}},
        }
        learned(client, spec, Transitions(states, rewards, None, True, action=actions))
        with served(client, "members") as http:
            yield SimpleNamespace(client=client, http=http, url=f"{http.base_url}/")


def visit(page, url, stream, ready="main", **view):
    page.goto(f"{url}#{(view := urlencode({'stream': stream, **view}))}")
    expect(page.locator("#tabs [aria-current]")).to_have_attribute("href", re.compile(re.escape(view)))
    settle(page, ready)


def field(page, name):
    return page.locator("#query").get_by_label(name, exact=True)


def query(page, **texts):
    for name, text in texts.items():
        field(page, name).fill(text)
    page.get_by_role("button", name="Query").click()


def traces(page, plot=PLOT):
    return page.locator(plot).first.evaluate("plot => plot.data")


def cli(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


# The page's answers are the CLI's

_POINTS = """plot => {
    const { xaxis, yaxis } = plot._fullLayout, box = plot.getBoundingClientRect(), probe = plot.data.at(-1);
    const pixel = (x, y) => [box.x + xaxis._offset + xaxis.l2p(x), box.y + yaxis._offset + yaxis.l2p(y)];
    const middle = (edges, at) => (edges[at] + edges[at + 1]) / 2;
    if (!probe.z) {
        const along = plot.layout.hovermode === "x" ? "y" : "x";
        const values = plot.data.filter(({ name }) => name).map((trace) => trace[along]);
        const inside = middle(plot.layout[`${along}axis`].range, 0);
        const place = (at) => along === "y" ? pixel(probe.x[at], inside) : pixel(inside, probe.y[at]);
        return probe.hovertext.map((text, at) => [place(at), text, values.map((each) => each[at])]);
    }
    return probe.hovertext.flatMap((texts, row) => texts.map((text, column) =>
        [pixel(middle(probe.x, column), middle(probe.y, row)), text, [plot.data[0].z[row][column]]]));
}"""
_ANSWER = """() => document.querySelector("#answer[aria-busy=false] table") && {
    state: [...document.querySelectorAll("#fields :is(input, select)")].map((input) => [input.ariaLabel, input.value]),
    rows: [...document.querySelectorAll("#answer tbody tr")].map((row) => [
        row.querySelector(".model, .action").textContent,
        ...[...row.querySelectorAll("data")].map((cell) => [cell.value, cell.textContent]),
    ]),
}"""


def clicked(page, plot):
    """Clicks some points with the mouse. Yields each one's tooltip and plotted numbers, and the page's answer."""
    points, start = plot.evaluate(_POINTS), page.evaluate("scrollY")
    for at in np.resize(np.random.default_rng(0).permutation(len(points)), CLICKS):
        (x, y), tooltip, plotted = points[at]
        page.locator("#query").dispatch_event("input")  # which takes the last answer away
        # A row for each of many labels runs below the window.
        scrolled = page.evaluate("y => (scrollTo(0, y + 50 - innerHeight), scrollY)", y + start)
        page.mouse.click(x, y + start - scrolled)
        shown = page.wait_for_function(_ANSWER).json_value()
        yield SimpleNamespace(tooltip=_plain(tooltip), plotted=plotted, state=dict(shown["state"]), rows=shown["rows"])
    page.evaluate("scrollTo(0, 0)")


def _plain(tooltip):
    """Without its markup, spaces and digit grouping."""
    text = re.sub(r"&#(\d+);", lambda found: chr(int(found[1])), re.sub("<.*?>", "", tooltip))
    return re.sub(r" |(?<=\d),(?=\d)", "", text)


def close_to(number):
    return None if number is None else pytest.approx(number, rel=1e-9)


def assert_shows(cells, value, low, high):
    """The numbers are the CLI's, and the digits shown are right to a tenth of the interval's width."""
    (held, text), (bounds, interval) = cells
    assert (float(held) if held else None) == close_to(value)
    if value is None or low is None:
        assert (text == "no value") if value is None else interval in ("too little data", "no intervals")
        return
    assert list(map(float, bounds.split())) == pytest.approx([low, high], rel=1e-9)
    shown = [float(part.replace(",", "")) for part in (text, *interval.split(" to "))]
    assert shown == pytest.approx([value, low, high], abs=(high - low) / 10)


def assert_answers_match(clicks, model, *source):
    is_named = "minutes" in clicks[0].state
    words = [
        [f"{name}={text}" for name, text in click.state.items()] if is_named else [",".join(click.state.values())]
        for click in clicks
    ]
    printed = json.loads(cli("value", *source, "--json", "--", *np.ravel(words)))
    assert len(printed["values"]) == len(clicks) == CLICKS
    for at, click in enumerate(clicks):
        row = [name for name, *_ in click.rows].index(model)
        assert_shows(click.rows[row][1:], *(printed[key][at] for key in ("values", "low", "high")))
        for action, q in enumerate(printed["q"][at] if "q" in printed else ()):
            name, (held, _), _ = click.rows[row + 1 + action]
            assert name == printed["actions"][action] + " ✓" * (action == printed["greedy"][at])
            assert float(held) == pytest.approx(q, rel=1e-9)
    return printed


def plotted_by_the_cli(printed, at, layer):
    if layer == "margin":
        return printed["low"][at] and (printed["high"][at] - printed["low"][at]) / 2
    return printed["q"][at][0] if layer == "q" else printed["values" if layer == "value" else layer][at]


@pytest.mark.parametrize(
    ("stream", "model", "view"),
    [
        pytest.param("boiler", "lstd", {"x": "pressure", "y": "valve"}, id="map"),
        pytest.param("boiler", "best", {"x": "valve", "y": "pressure", "show": "greedy"}, id="greedy map"),
        pytest.param("boiler", "best", {"x": "pressure", "show": "q"}, id="action values"),
        pytest.param("boiler", "best", {"x": "valve", "show": "greedy"}, id="greedy curve"),
        pytest.param("pages", "lstd", {}, id="labels"),
        pytest.param("members", "auto", {"x": "minutes", "at.age": ""}, id="curve"),
        pytest.param("members", "auto", {"x": "age", "show": "margin"}, id="margin"),
        pytest.param("members", "table", {"x": "town", "y": "tier"}, id="map of labels"),
        pytest.param("members", "auto", {"tab": "drivers"}, id="drivers"),
    ],
)
def test_a_click_asks_about_the_state_under_it_and_gets_the_clis_answer(page, show, stream, model, view):
    plot = "#drivers figure:has-text('minutes') .js-plotly-plot" if "tab" in view else PLOT
    visit(page, show.url, stream, f"{plot} .main-svg", model=model, **view)
    clicks = list(clicked(page, page.locator(plot).first))
    printed = assert_answers_match(clicks, model, stream, "--model", model, "--url", show.client.url)
    for at, click in enumerate(clicks):
        for name in {view.get("x", "minutes" if "tab" in view else "state"), view.get("y")} - {None}:
            assert _plain(f"{name}:") + click.state[name].replace(" ", "") in click.tooltip
        assert close_to(plotted_by_the_cli(printed, at, view.get("show", "value"))) in click.plotted


@pytest.mark.parametrize(
    ("numbers", "shown"),
    [
        ([12342.8, 12341.9, 12343.6], ["12,342.8", "12,341.9 to 12,343.6"]),
        ([1.7e9 + 0.25, 1.7e9 + 0.25 - 30, 1.7e9 + 40], ["1,700,000,000", "1,699,999,970 to 1,700,000,040"]),
        ([4.2013e15, 4.2011e15, 4.2016e15], ["4.2013e+15", "4.2011e+15 to 4.2016e+15"]),
        ([-3.00012e-7, -3.00021e-7, -3.00004e-7], ["-3.00012e-7", "-3.00021e-7 to -3.00004e-7"]),
        ([0.47, -300, 500], ["0.47", "-300 to 500"]),
        ([0, -0.012, 0.013], ["0.0000", "-0.0120 to 0.0130"]),
        ([2.5, 2.5 - 1e-10, 2.5 + 1e-10], ["2.5", "2.5 to 2.5"]),
        ([101345.26, None, None], ["101,345.26", "too little data"]),
    ],
)
def test_digits_follow_the_intervals_width(page, show, numbers, shown):
    page.goto(f"{show.url}#stream=pages")
    series = {key: [number] for key, number in zip(("values", "low", "high"), numbers, strict=True)}
    assert page.evaluate("async series => (await import('./static/format.js')).estimated(series, 0)", series) == shown


def test_too_little_data_is_marked_wherever_it_shows(page, show):
    estimate = show.client.open("pages").estimate()
    values, (low, _) = estimate.value(list(estimate.labels)), estimate.interval(list(estimate.labels))
    thin = np.flatnonzero(np.isinf(low) & ~np.isnan(values))
    assert 0 < len(thin) < 30
    visit(page, show.url, "pages", f"{PLOT} .main-svg", model="lstd", state=json.dumps([estimate.labels[thin[0]]]))
    marks = {trace.get("name"): [at for at, x in enumerate(trace["x"]) if x is not None] for trace in traces(page)}
    assert (marks["too little data"], marks["lstd"]) == (thin.tolist(), np.flatnonzero(np.isfinite(low)).tolist())
    for part in ("#values-key", "#answer tr:has-text('lstd')"):
        expect(page.locator(part)).to_contain_text("too little data")
    expect(page.locator("#answer tr:has-text('td'):not(:has-text('lstd'))")).not_to_contain_text(" to ")

    visit(page, show.url, "members", "#values-key:has-text('too little')", model="table", x="town", y="tier")
    table = show.client.open("members").estimate("table")
    cells = [
        [{"town": town, "tier": tier, "minutes": 0, "age": 0} for town in ("Bergen", "Bodø", "Oslo")]
        for tier in ("basic", "plus", "family")
    ]
    struck = [(np.isinf(table.interval(row)[0]) & ~np.isnan(table.value(row))).tolist() for row in cells]
    assert traces(page)[-1]["z"] == struck
    assert np.any(struck)


def test_no_median_margin_is_drawn_while_most_states_have_no_interval(page, show, name):
    states = np.append(np.zeros(100, int), np.arange(1, 201))
    batch = Transitions(states, np.random.default_rng(0).normal(size=300), None, True)
    learned(show.client, {"name": name, "states": 201, "models": {"lstd": TABULAR}}, batch)
    shares = "#convergence figure:has-text('States with an interval') .js-plotly-plot"
    visit(page, show.url, name, shares, tab="history")
    assert traces(page, shares)[0]["y"] == [pytest.approx(1 / 3, abs=0.1)]
    expect(page.locator("#convergence")).not_to_contain_text("Median 95% margin")


# What is old, or absent, says so


def test_the_page_follows_workers_and_a_stopped_server_answers_nothing_new(page, client, name):
    client.create({"name": name, "states": 5, "publish_seconds": 0.2, "models": {"lstd": TABULAR | {"gamma": 1.0}}})
    command = [sys.executable, "-m", "tdstream", "simulate", name, "walk", "--rate", "20000", "--url", client.url]
    with learning(client, name), served(client, name) as http:
        page.goto(str(http.base_url))
        expect(page.locator("#values")).to_contain_text("No transitions yet")
        with subprocess.Popen(command) as worker:
            try:
                expect(page.locator("#tile-writers strong")).to_have_text("1")
                expect(page.locator("#tile-intake strong")).to_have_text(re.compile(r"K/s"))
                settle(page, f"{PLOT} .main-svg")
                eventually(lambda: traces(page)[-1]["y"] == pytest.approx(np.arange(1, 6) / 6, abs=0.02))
                query(page, state="2")
                expect(page.locator("#answer data").first).to_have_text(re.compile(r"^0\.(49|50)"))
                expect(page.locator("#pulse")).to_have_text("live")
            finally:
                worker.terminate()
    expect(page.locator("#pulse")).to_have_text("offline")
    expect(page.locator("#tile-intake strong")).to_have_text("unknown")
    expect(page.locator("#answer")).to_contain_text("stale: tdstream does not answer")
    query(page, state="4")
    expect(page.locator("#answer")).to_have_text("tdstream does not answer.")
    page.get_by_label("Across to").fill("2")
    page.keyboard.press("Enter")
    expect(page.locator("#values")).to_have_text("tdstream does not answer.")


def test_a_diverged_or_stalled_model_is_marked_wherever_it_shows(page, show, name):
    client, http = show.client, show.http
    with with_database(client, name) as stream, learning(client, name):
        stream.add_model("wild", TABULAR | {"algorithm": "td", "step": 2.05})
        post(http, name, 1, **ending(0, 1))
        for model in ("mine", "wild"):
            answer(http, name, [0], model, fresh=True)
        visit(page, show.url, name, f"{PLOT} .main-svg", state="[0]")
        expect(page.locator("#pulse")).to_have_text("live")
        database.is_away = True
        post(http, name, 2, **ending(1, 5))
        for part in ("#notice", "#answer tr:has-text('mine')"):
            expect(page.locator(part)).to_contain_text("the database is away")
        database.is_away = False
        expect(page.locator("#pulse")).to_have_text("live")

        write(stream, Transitions(np.zeros(2000, int), np.ones(2000), None, True))
        expect(page.locator("#answer tr:has-text('wild')")).to_contain_text("stale: TD diverged")
        expect(page.locator("#pulse")).to_have_text("stale")
        expect(page.locator("#values-key")).to_contain_text("wild is stale")
        expect(page.locator("#answer tr:has-text('lstd')").first).not_to_contain_text("stale")
        page.get_by_role("link", name="Models").click()
        expect(page.locator("#models tr:has-text('wild')")).to_contain_text("diverged")
        page.goto(f"{show.url}#stream=pages")


def test_intake_is_true_with_no_learner_and_unknown_with_no_redis(page, tmp_path):
    with LocalServer(tmp_path) as server, tdstream.connect(server.url) as client, served(client) as http:
        stream = client.create({"name": "walk", "states": 3, "models": {"lstd": TABULAR}})
        visit(page, http.base_url, "walk")
        expect(page.locator("#tile-intake")).to_contain_text("nothing is arriving")
        with stream.writer() as writer:

            def is_seen():
                writer.append(0, 1.0, 1)
                writer.flush()
                return "not being learned" in page.locator("#tile-intake").inner_text()

            eventually(is_seen)
        expect(page.locator("#tile-intake strong")).not_to_have_text("0/s")
        expect(page.locator("#values")).to_contain_text("no learner is running. Start one with “tdstream learn walk”")
        server.kill()
        for tile in ("intake", "backlog", "writers"):
            expect(page.locator(f"#tile-{tile} strong")).to_have_text("unknown")
        expect(page.locator("#pulse")).to_have_text("stale")
        page.goto(f"{http.base_url}/#stream=other")  # which may well exist
        expect(page.locator("#pulse")).to_have_text("offline")


def test_what_the_address_names_is_shown_or_said_to_be_absent(page, show, name):
    page.goto(f"{show.url}#stream=pagess")
    expect(page.locator("#notice")).to_contain_text("There is no stream “pagess”")
    expect(page.locator("main")).to_be_hidden()
    for wrong in (
        "model=autoo",
        "y=minuets",
        "at.age=old",
        "tab=tabel",
        "signal=cost",
        "range.aeg=0,1",
        "range.town=0,1",
    ):
        page.goto(f"{show.url}#stream=members&x=tier&{wrong}")
        setting, _, given = wrong.partition("=")
        expect(page.locator("#notice")).to_contain_text(f"“{setting[6:] if setting.startswith('range.') else given}”")
        expect(page.locator("main")).to_be_hidden()
    page.locator("#notice a").click()
    settle(page, f"{PLOT} .main-svg")

    show.client.create({"name": name, "states": 3})
    visit(page, show.url, name)
    query(page, state="1")
    expect(page.locator("#answer")).to_contain_text("This stream has no models")
    expect(page.locator("#pulse")).not_to_have_text("offline")
    show.client.delete(name)
    expect(page.locator("#notice")).to_contain_text(f"There is no stream “{name}”")
    expect(page.locator("main")).to_be_hidden()


def test_the_page_takes_its_token_from_a_form_or_the_address(page, show):
    with served(show.client, "pages", token="a+b&c=/") as http:
        page.goto(str(http.base_url))
        for token, text in [("wrong", "refused"), ("“a+b&c=/”", "this one has ““” in it")]:
            page.get_by_label("Token").fill(token)
            page.get_by_role("button", name="Open").click()
            expect(page.locator("#notice")).to_contain_text(text)
            expect(page.locator("#pulse")).to_have_text("locked")
        page.get_by_label("Token").fill("a+b&c=/")
        page.keyboard.press("Enter")
        settle(page, "#answer table")
        page.evaluate("sessionStorage.clear()")
        expect(page.locator("#pulse")).to_have_text("locked")
        page.goto(f"{http.base_url}/#token=a+b&c=/&stream=boiler")
        expect(page.locator("#answer")).to_contain_text("best")
        assert "token" not in page.url


# The questions


def test_axes_start_where_the_data_is_and_the_view_survives_a_reload(page, show):
    visit(page, show.url, "members", f"{PLOT} .main-svg")
    page.get_by_label("Across", exact=True).select_option("minutes")
    expect(page.locator("#values .xtitle")).to_have_text("minutes")
    assert 500 < traces(page)[-1]["x"][-1] < 1000  # and not the 90,000 of one row
    expect(page.locator("#held").get_by_label("town")).to_have_value("Oslo")

    page.locator("#held").get_by_label("age", exact=True).fill("33.5")
    page.keyboard.press("Enter")
    page.locator("#held").get_by_label("tier").select_option("plus")
    page.get_by_label("Model").select_option("auto")
    query(page, minutes="1,234")
    expect(page.locator("#answer")).to_contain_text("minutes: expected a number")
    query(page, minutes="300", age="", town="Tromsø")
    expect(page.locator("#answer")).to_contain_text("rests on no data")
    expect(page).to_have_url(re.compile("Troms"))
    page.reload()
    settle(page, f"{PLOT} .main-svg")
    expect(field(page, "town")).to_have_value("Tromsø")
    drawn, auto = traces(page)[-1], show.client.open("members").estimate("auto")
    assert drawn["y"] == pytest.approx(auto.value({"tier": "plus", "town": "Oslo", "minutes": drawn["x"], "age": 33.5}))

    page.get_by_role("link", name="Drivers").click()
    expect(page.locator("#drivers figcaption").nth(1)).to_contain_text(re.compile("2. (minutes|tier)"))
    page.get_by_role("link", name="Models").click()
    ranked = cli("rank", "members", "--url", show.client.url).strip()
    expect(page.locator("#comparison")).to_have_text(ranked)
    expect(page.locator("#quality > div").first).to_contain_text("The median 95% margin is")


def test_the_table_sorts_searches_and_downloads_labels_as_text(page, show):
    estimate = show.client.open("pages").estimate()
    labels = list(estimate.labels)
    visit(page, show.url, "pages", f"{PLOT} .main-svg")
    expect(page.locator("#values .ytick").first).to_have_text(scenes.AWKWARD[0])
    assert page.locator("#values .ytick").all_text_contents()[1:4] == scenes.AWKWARD[1:]
    assert page.locator("#values .nsewdrag").bounding_box()["height"] > 40 * 20

    page.get_by_role("link", name="Table").click()
    page.locator("#table th a", has_text="Value").click()
    by_value = [labels[at] for at in np.argsort(-estimate.value(labels), kind="stable")]
    expect(page.locator("#table td:first-child")).to_have_text(by_value)
    expect(page.locator("main :is(b, u, img)")).to_have_count(0)
    with page.expect_download() as download:
        page.get_by_role("button", name="Download CSV").click()
    with open(download.value.path(), encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["state"] for row in rows] == [f"'{label}" if label[0] == "=" else label for label in by_value]
    visits = pd.Series(scenes.pages(900)[1]["state"]).value_counts()
    assert [int(row["visits"]) for row in rows] == [visits.get(label, 0) for label in by_value]
    low = estimate.interval(by_value)[0]
    for column, numbers in (("value", estimate.value(by_value)), ("low", np.where(np.isinf(low), np.nan, low))):
        np.testing.assert_array_equal([float(row[column] or "nan") for row in rows], numbers)

    page.get_by_label("Search").fill("TABLET basket")
    expect(page.locator("#table td:first-child")).to_have_text(["checkout / returning customer / tablet / basket"])
    page.locator("#table td button").click()
    expect(field(page, "state")).to_have_value(label := "checkout / returning customer / tablet / basket")
    expect(page.locator("#answer data").first).to_have_attribute("value", str(estimate.value([label])[0]))
    expect(page.locator("#answer .asked")).to_have_text(f"state: {label}")


def test_models_and_drivers_tell_of_the_chosen_reward_and_of_gaps(page, show):
    for reward, first, is_worse in (("revenue", "stamp", True), ("risk", "dose", False)):
        visit(page, show.url, "doses", f"#drivers figcaption:has-text('1. {first}')", tab="drivers", signal=reward)
        captions = page.locator("#drivers figcaption").all_text_contents()
        page.get_by_role("link", name="Models").click()
        expect(page.locator("#quality th").nth(1)).to_have_text(f"Effect on the value, {reward}")
        effects = [re.sub(r"\d\. |moves it by ", "", text).replace("no effect", "0") for text in captions]
        expect(page.locator("#quality tbody tr")).to_have_text(effects)
        expect(page.locator("#models thead")).to_contain_text(f"Held-out error, {reward}")
        assert ("worse than a constant" in page.locator("#models tr:has-text('identity')").inner_text()) == is_worse
    expect(page.locator("#comparison")).to_contain_text("table (for revenue)")

    minutes = "#drivers figure:has-text('minutes') .js-plotly-plot"
    visit(page, show.url, "doses", "#drivers figcaption:has-text('1. stamp')", tab="drivers")
    expect(page.locator("#drivers .xtick", has_text="(missing)")).to_have_count(1)
    ticks = page.locator("#drivers figure:has-text('stamp') .xtick").all_text_contents()
    assert len(ticks) > 1 and all(re.fullmatch(r"1,700,00\d,\d{3}", tick) for tick in ticks)
    pixel, _, plotted = page.locator(minutes).evaluate(_POINTS)[-1]
    page.mouse.click(*pixel)
    expect(field(page, "minutes")).to_have_value("")
    state = {name: text or None for name, text in page.wait_for_function(_ANSWER).json_value()["state"]}
    state |= {name: float(state[name]) for name in ("stamp", "dose")}
    assert close_to(show.client.open("doses").estimate("auto").value([state])[0, 0]) in plotted


_STEPS = """(plot, name) => {
    const { x, y } = plot.data.find((trace) => trace.name === name);
    return x.flatMap((from, at) => at % 2 ? [] : [[+from / 1000, +x[at + 1] / 1000, y[at], y[at + 1]]]);
}"""


def test_the_history_shows_what_changed_and_who_did_it(page, show, name, monkeypatch):
    spec = {"name": name, "states": 2, "actions": 2, "watch": {"start": 0}}
    models = {"lstd": TABULAR, "best": TABULAR | {"algorithm": "lspi"}}
    stream = show.client.create(spec | {"models": models})
    rng, past = np.random.default_rng(0), []
    for writer, mean in (("sim-1", 1), ("sim-2", 1), ("<b>sim-7</b>", 50)):
        with stream.writer(name=writer) as sending:
            rewards = rng.normal(mean, 0.5, 400)
            sending.extend(Transitions(rng.integers(2, size=400), rewards, None, True, action=np.arange(400) % 2))
        drain(show.client, name)
        past.append(stream.estimate("lstd").value([1])[0])
    returns = Returns(stream.plan.shards[0], stream.plan.record.models["best"].id)
    for version, earned in ((1, [9, 10, 11]), (2, [19, 20, 21]), (3, [50])):
        returns.add(version, earned)
    returns.replace_best(0, 2, stream.estimate("best").replace(version=2).to_bytes())

    visit(page, show.url, name, state="[1]")
    page.get_by_role("link", name="See who sent them").click()
    settle(page, "#past .main-svg")
    steps = page.locator("#past .js-plotly-plot").evaluate(_STEPS, "lstd")
    assert [step[2:] for step in steps] == [[value, value] for value in past]
    for start, end, value, _ in steps:
        assert [stream.estimate(at=moment).value([1])[0] for moment in (start + 0.002, end - 0.002)] == [value] * 2
    expect(page.locator("#intake")).to_contain_text("Transitions learned a second")
    expect(page.locator("#writers tr:has-text('<b>sim-7</b>')")).to_contain_text(re.compile(r"out of line400.*50\.0"))
    expect(page.locator("#suspects code").first).to_have_text(stream.status().suspects[0].command)
    expect(page.locator("#returns figcaption")).to_contain_text("version 2: 20.0 (17.5 to 22.5), from 3 episodes")
    expect(page.locator("#returns figcaption")).to_contain_text("Version 3 has a higher mean, but a version needs 10")
    for command in ("status", "best"):
        result = CliRunner().invoke(main, [command, name, "--url", show.client.url])
        assert "needs 10 greedy episodes to become the best, and it has 1" in result.output
    marks = {trace.get("name"): trace["y"] for trace in traces(page, "#returns .js-plotly-plot")}
    assert (marks["best"], marks["too little data"]) == ([10, 20, None], [None, None, 50])
    expect(page.locator("#watched data").first).to_have_attribute("value", str(stream.estimate().value([0])[0]))

    stream.forget("<b>sim-7</b>")
    expect(page.locator("#incidents")).to_contain_text("forgot 400 rows")
    expect(page.locator("#notice")).to_contain_text("Being rebuilt")
    drain(show.client, name)
    expect(page.locator("#answer data").first).to_have_text(re.compile(r"^(1\.0|0\.9)"))
    expect(page.locator("main b")).to_have_count(0)

    for change in ({"gamma": 0.2}, {"gamma": 0.2, "features": {"kind": "polynomial", "degree": 1}}):
        show.client.update(spec | {"models": models | {"lstd": TABULAR | change}})
        drain(show.client, name)
    marks = page.locator("#past-marks li:not(:has-text('best'))")
    expect(marks).to_contain_text(["forgot 400 rows", "lstd: rebuilt", "lstd: γ 0.5 → 0.2", "lstd: new features"])
    lines = page.locator("#past .js-plotly-plot").evaluate("plot => plot.layout.shapes.map(({ x0 }) => +x0 / 1000)")
    assert lines[-1] == pytest.approx(stream.past("lstd")[-1].published, abs=0.002)

    for module in ("web.intake", "service.admin.status"):
        monkeypatch.setattr(f"tdstream.{module}.ACTIVE_SECONDS", 0)
    with learning(show.client, name):
        expect(page.locator("#writers [data-title='Recent rate']")).to_have_text(["idle", "idle"])
        expect(page.locator("#tile-writers strong")).to_have_text("0")

    points = [{"time": 1e9 + at, "held_out": error} for at, error in enumerate([None, 4, None, 9])]
    page.route("**/history?*", lambda route: route.fulfill(json={"intake": [], "models": {"lstd": points}}))
    try:
        expect(page.locator("#convergence figcaption")).to_have_text(["Held-out error"])
        dots, line = traces(page, "#convergence .js-plotly-plot")
        assert (dots["y"], line["y"]) == ([None, 4, None, 9], [None, None, 4, 4, None, None, 9, 9])
    finally:
        page.unroute("**/history?*")


def test_an_average_reward_model_shows_its_gain(page, show, name):
    model = {"algorithm": "average", "features": {"kind": "tabular"}}
    rng = np.random.default_rng(0)
    path = rng.integers(3, size=3001)
    batch = Transitions(path[:-1], rng.normal(path[:-1]), path[1:])
    estimate = learned(show.client, {"name": name, "states": 3, "models": {"rate": model}}, batch).estimate()
    visit(page, show.url, name, "#values-key:has-text('relative values')")
    _, (label, *cells) = page.wait_for_function(_ANSWER).json_value()["rows"]
    assert label == "gain per unit of time"
    assert_shows(cells, estimate.gain, *estimate.gain_interval())


def test_signals_codes_and_a_million_states(page, site, show, name):
    url = f"{site.http.base_url}/"
    visit(page, url, "plans", f"{PLOT} .main-svg")
    page.get_by_label("Reward").select_option("<i>sales</i>")
    expect(page.locator("#values .xtitle")).to_have_text("Value, <i>sales</i>")
    assert traces(page)[-1]["x"][0] == site.client.open("plans").estimate().value(["trial"])[0, 1]
    field(page, "state").select_option("unseen")
    query(page)
    expect(page.locator("#answer")).to_contain_text("it has no data")
    page.get_by_label("Stream").select_option("coded")
    expect(page.locator("#values .ytick")).to_have_text(["30", "10", "20", "70", "50"])
    assert traces(page)[-1]["x"][1] == site.client.open("coded").estimate().value([10])[0]

    stream = show.client.create({"name": name, "states": 10**6, "models": {"td": TABULAR | {"algorithm": "td"}}})
    write(stream, Transitions([0, 10**6 - 1], [1, 1], [0, 0], terminated=True))
    markup = "<img src=x onerror=alert(1)>"
    raw(show.client).xadd(key(name), {"state": markup, "reward": 0, "next_state": 0})
    drain(show.client, name)
    visit(page, show.url, name, "#values-key:has-text('evenly spaced')")
    page.locator(PLOT).evaluate("plot => { Plotly.relayout(plot, {'xaxis.range[0]': -0.5, 'xaxis.range[1]': 9.2}) }")
    eventually(lambda: traces(page)[-1]["x"] == list(range(10)))
    page.get_by_role("link", name="Table").click()
    expect(page.locator("#table td:first-child")).to_have_text(["0", "999,999"])
    page.get_by_role("link", name="History").click()
    expect(page.locator("#incidents")).to_contain_text(markup)
    expect(page.locator("#incidents img")).to_have_count(0)


def test_the_keyboard_reaches_a_plots_states(page, show):
    visit(page, show.url, "boiler", f"{PLOT} .main-svg", x="pressure", y="valve", state="[101340,0.5]")
    page.get_by_label("Against to").focus()
    for press in ("Tab", "ArrowRight", "ArrowRight", "ArrowDown"):
        page.keyboard.press(press)
    expect(field(page, "pressure")).to_have_value("101344")
    expect(field(page, "valve")).to_have_value("0.48")
    expect(page.locator("#spoken")).to_contain_text("lstd")


_CUT = """() => [...document.querySelectorAll("input.number, #table .whole")].filter((node) => {
    const boxes = node.getClientRects();
    return boxes.length > 1 || boxes[0]?.right > 360 || node.scrollWidth > node.clientWidth;
}).map((node) => node.value ?? node.textContent)"""


def test_on_a_phone_nothing_spills_and_a_tap_queries(page, show):
    phone = page.context.browser.new_page(viewport={"width": 360, "height": 740}, has_touch=True, is_mobile=True)
    for view in ("table", "drivers", "models", "history", "values"):
        visit(phone, show.url, "pages", tab=view)
        assert phone.evaluate("document.documentElement.scrollWidth") <= 360
    settle(phone, f"{PLOT} .main-svg")
    phone.touchscreen.tap(*phone.locator(PLOT).evaluate(_POINTS)[1][0])
    expect(field(phone, "state")).to_have_value(scenes.AWKWARD[1])
    for view, ready in (("values", "#holders input"), ("drivers", "#drivers .main-svg"), ("table", "#table data")):
        visit(phone, show.url, "doses", ready, tab=view, x="stamp", **{"at.dose": "3.17812e-9"})
        assert phone.evaluate(_CUT) == []
    phone.close()


def test_a_report_opens_offline_and_agrees_with_the_saved_estimate(page, tmp_path):
    log = scenes.members_log(900)
    log["town"] = np.where(log["town"] == "Bergen", scenes.AWKWARD[3], log["town"])
    pd.DataFrame(log).to_csv(tmp_path / "log.csv", index=False)
    wild = '{ algorithm = "td", gamma = 0.9, step = 50.0, features = { kind = "tabular", columns = ["tier"] } }'
    (tmp_path / "spec.toml").write_text(f"{scenes.MEMBERS_SPEC}models.wild = {wild}")
    report, saved = tmp_path / "out.html", tmp_path / "auto.npz"
    arguments = ["fit", tmp_path / "spec.toml", tmp_path / "log.csv", "--report", report, "--out", saved]
    assert "wild: TD diverged" in CliRunner().invoke(main, list(map(str, arguments))).stderr
    assert str(tmp_path) not in report.read_text()

    page.context.set_offline(True)
    try:
        visit(page, report.as_uri(), "members", f"{PLOT} .main-svg", x="minutes", y="tier", model="auto")
        assert_answers_match(list(clicked(page, page.locator(PLOT).first)), "auto", saved)
        query(page, minutes="123.456")
        expect(page.locator("#answer")).to_contain_text("A report holds only the states in its plots and tables")
        page.get_by_role("link", name="Table").click()
        page.get_by_label("Model").select_option("table")
        expect(page.locator("#table")).to_contain_text(scenes.AWKWARD[3])
        page.get_by_role("link", name="Drivers").click()
        expect(page.locator("#drivers figure")).to_have_count(4)
        page.get_by_role("link", name="Models").click()
        expect(page.locator("#comparison")).to_contain_text("auto is likely the most accurate")
        expect(page.locator("#models tr:has-text('wild')")).to_contain_text("TD diverged")
        expect(page.locator("main u")).to_have_count(0)
        for fixed, given in (("at.tier", "basic"), ("range.minutes", "0,100")):
            page.goto(f"{report.as_uri()}#x=minutes&{fixed}={given}")
            expect(page.locator("#notice")).to_contain_text(f"“{fixed}”, but a report's plots are fixed")
            expect(page.locator("main")).to_be_hidden()
    finally:
        page.context.set_offline(False)


# Other sites, and proxies

_ATTEMPTS = """async (url) => {
    const body = JSON.stringify({writer: "other", sequence: 1, state: [0], reward: [1], next_state: [1]});
    await fetch(`${url}/streams/empty/transitions`, {method: "POST", mode: "no-cors", body}).catch(() => {});
    const read = (path, options) => fetch(`${url}/${path}`, options).then((reply) => reply.text(), () => "blocked");
    const question = {method: "POST", headers: {"Tdstream-Page": "1"}, body: '{"view": "quality"}'};
    return [await read("streams"), await read("streams/table/page", question)];
}"""


def assert_another_origin_is_refused(page, site, http, url, folder):
    refused = ("tdstream_http_request_seconds_count", "403", "none")
    before = scrape(http).get(refused, 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{other.server_port}")
        assert page.evaluate(_ATTEMPTS, url) == ["blocked"] * 2
        other.shutdown()
    assert scrape(http)[refused] == before + 3
    assert site.client.open("empty").status().lag_entries == 0


def test_a_page_from_another_origin_can_neither_read_nor_write(page, site, tmp_path):
    assert_another_origin_is_refused(page, site, site.http, str(site.http.base_url), tmp_path)


@contextmanager
def nginx(folder, locations):
    [port] = free_ports(1)
    paths = "".join(f"{kind}_temp_path {kind};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    (folder / "nginx.conf").write_text(
        "daemon off; master_process off; pid nginx.pid; events {}"
        f"http {{ access_log off; {paths} server {{ listen 127.0.0.1:{port}; {locations} }} }}"
    )
    with subprocess.Popen([NGINX, "-p", folder, "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            eventually(lambda: (folder / "nginx.pid").exists() or process.poll() is not None)
            yield port
        finally:
            process.terminate()


def test_the_page_works_behind_nginx_under_a_prefix(page, site, tmp_path):
    """nginx takes `/cut` off by itself, and passes `/a/whole` on."""
    [inner] = free_ports(1)
    locations = f"location /cut/ {{ proxy_pass http://127.0.0.1:{inner}/; }}"
    locations += f"location /a/whole {{ proxy_pass http://127.0.0.1:{inner}; }}"
    value = site.client.open("table").estimate().value([1])[0]
    with nginx(tmp_path, locations) as port:
        with served(site.client, "table", prefix="/a/whole", port=inner) as http:
            assert_another_origin_is_refused(page, site, http, f"http://{PROXY_HOST}:{port}/cut", tmp_path)
            for prefix in ("cut/", "a/whole"):
                page.goto(f"http://{PROXY_HOST}:{port}/{prefix}")
                settle(page, f"{PLOT} .main-svg")
                assert not page.evaluate("isSecureContext")
                query(page, state="1")
                expect(page.locator("#answer data").first).to_have_attribute("value", repr(float(value)))
            # To a browser, a site that has pointed its own name at the proxy is this very origin.
            writing = (
                "body => fetch('streams/empty/transitions', {method: 'POST', headers: {'Tdstream-Page': '1'}, body})"
            )
            body = json.dumps({"writer": "rebound", "sequence": 1, **ending(0, 1)})
            assert page.evaluate(f"async body => (await ({writing})(body)).status", body) == 403
            assert httpx.get(f"http://127.0.0.1:{port}/a/whole/readyz", trust_env=False).status_code == 200
        expect(page.locator("#notice")).to_contain_text("tdstream does not answer (HTTP 502)")
