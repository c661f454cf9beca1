"""The page as one file, with the answers to its questions inside it."""

import base64
import dataclasses
import re
import time
from collections.abc import Iterator, Sequence
from itertools import combinations, islice
from pathlib import Path

import numpy as np
import orjson

from tdstream.data.atomic import replacing
from tdstream.errors import TdstreamError
from tdstream.files.fitting import Fit
from tdstream.spec import Spec
from tdstream.web.page import FILES
from tdstream.web.replies import JsonReply
from tdstream.web.views import plots, questions
from tdstream.web.views.answers import Fields
from tdstream.web.views.facts import spec_facts
from tdstream.web.views.space import Space, StateSample, place_names
from tdstream.web.views.verdict import comparison

MOST_SIGNALS = 8
_MAPS = 6  # of pairs of axes, for all the reward signals together
_POLICY = "default-src 'none'; script-src 'unsafe-inline' data:; style-src 'unsafe-inline' data:; img-src data: blob:"
_MEDIA_TYPES = {".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}


class Report:
    """Give `sample.add` the batches of a fit, then `write` its result."""

    def __init__(self, spec: Spec) -> None:
        self._spec = spec
        self.sample = StateSample(spec.schema)

    def write(self, path: Path, fit: Fit, sources: Sequence[str]) -> None:
        spec = self._spec
        names = place_names(spec.schema, fit.columns.get("state"))
        space = Space.of(spec.schema, names, self.sample.states, list(fit.values()))
        rows = {name: estimate.transitions for name, estimate in fit.items()}
        apart = dict.fromkeys(fit.failures, "It has no estimate.")
        facts = spec_facts(spec)
        contents = {
            "overview": facts
            | {
                "names": names,
                "rewards": facts["rewards"] and facts["rewards"][:MOST_SIGNALS],
                "revision": 1,
                "surveyed": 1,
            }
            | {"fit": _fit_facts(spec, fit, sources)},
            "axes": {"axes": space.described()},
            "comparison": {"sentences": comparison(spec, fit.rankings, rows, apart)},
            "answers": [(asked.model_dump(), self._answer(fit, space, asked)) for asked in _questions(fit, space)],
        }
        with replacing(path) as draft:
            draft.write_text(_page(bytes(JsonReply(contents).body).decode()), encoding="utf-8")

    def _answer(self, fit: Fit, space: Space, asked: questions.Question) -> Fields:
        shared, of_model = asked.prepared(space)
        answers = []
        for name in [asked.model] if asked.model else self._spec.models:
            try:
                answers.append({"name": name} | of_model(fit[name]))
            except TdstreamError as error:
                answers.append({"name": name, "error": str(error)})
        return shared | {"models": answers}


def _fit_facts(spec: Spec, fit: Fit, sources: Sequence[str]) -> Fields:
    models: list[Fields] = []
    for name in spec.models:
        if name in fit.failures:
            models.append({"name": name, "health": "failed", "stale_reason": str(fit.failures[name])})
        else:
            facts = {fact: getattr(fit[name], fact) for fact in ("transitions", "diagnostics", "coverage")}
            models.append({"name": name, "health": "ok", "version": 1, "held_out": fit.held_out(name), **facts})
    return dataclasses.asdict(fit.summary) | {"sources": sources, "time": time.time(), "models": models}


def _questions(fit: Fit, space: Space) -> Iterator[questions.Question]:
    """A curve for each of the axes that matter most, and a map for each pair of the first few."""
    signals = min(space.schema.signals or 1, MOST_SIGNALS)
    for signal in range(signals):
        yield questions.Quality(signal=signal)
        if not space.axes:
            continue
        for model in fit:
            yield questions.Listing(signal=signal, model=model)
            yield questions.Drivers(signal=signal, model=model)
        ranked = np.argsort(-plots.effects(space, next(iter(fit.values())), signal), kind="stable").tolist()
        places = [place for place in ranked[: plots.MOST_DRIVERS] if space.axes[place].points(10)]
        pairs = sorted(combinations(places, 2), key=lambda pair: places.index(pair[1]))
        for chosen in (*([place] for place in places), *map(sorted, islice(pairs, max(1, _MAPS // signals)))):
            yield questions.Slice(signal=signal, places=chosen)


def _page(contents: str) -> str:
    """Each file becomes a data address. Modules find each other by name, through an import map."""
    modules = {name: _address(name) for name in FILES if name.endswith(".js") and name != "plotly.min.js"}
    inside = contents.replace("<", "\\u003c")  # so that no label can end the script
    head = (
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f'<script type="importmap">{orjson.dumps({"imports": modules}).decode()}</script>\n'
        f'<script type="application/json" id="report">{inside}</script>\n'
    )
    page = re.sub(r'"static/([\w.]+)"', lambda found: f'"{_address(found[1])}"', FILES["index.html"].read_text("utf-8"))
    return page.replace("<title>", f"{head}<title>", 1)


def _address(name: str) -> str:
    content = FILES[name].read_bytes().replace(b' from "./', b' from "')
    return f"data:{_MEDIA_TYPES[FILES[name].suffix]};charset=utf-8;base64,{base64.b64encode(content).decode()}"
