"""Prometheus metrics: the streams' status, read at each scrape, and this process's requests."""

import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tdstream.errors import FormatError, NotFoundError, SpecError, TdstreamError
from tdstream.service.admin.status import StreamStatus
from tdstream.service.client import Client


class Measure(NamedTuple):
    """A name that ends in _total is a counter, unless it `may_fall`. `read` may give None, for no sample."""

    name: str
    help: str
    read: Callable[[Any], float | None]
    may_fall: bool = False


_OF_STREAM = [
    Measure("transitions_total", "Transitions learned, each once.", lambda s: s.transitions),
    Measure("duplicates_total", "Resent entries that were dropped.", lambda s: s.duplicates),
    Measure("lost_entries_total", "Entries removed before they were learned.", lambda s: s.lost_entries),
    Measure("missing_batches_total", "Batch numbers that have not come.", lambda s: s.missing_batches, may_fall=True),
    Measure("stray_entries", "Entries under a shard number that the stream lacks.", lambda s: s.stray_entries),
    Measure("rollbacks_total", "Times the server lost acknowledged writes.", lambda s: s.rollbacks),
    Measure("set_aside_total", "Malformed entries.", lambda s: s.set_aside),
    Measure("cuts_total", "Traces cut because a state did not follow on.", lambda s: s.cuts),
    Measure("writers", "Numbered writers heard from in the last minute.", lambda s: s.writers),
    Measure("learners", "Live learners, standbys included.", lambda s: len(s.learners)),
    Measure("retained_transitions", "Learned transitions still in the log.", lambda s: s.retained),
    Measure("retention_gave_way", "1 while memory limits what is retained.", lambda s: s.retention_gave_way),
    Measure("suspects", "Writers, periods and rows that are out of line.", lambda s: len(s.suspects)),
    Measure("backlog_limit_bytes", "The backlog at which writers wait.", lambda s: s.backlog_limit_bytes),
]
_OF_SHARD = [
    Measure("owned", "1 while a learner holds the shard.", lambda s: s.owner is not None),
    Measure("lag_entries", "Entries that no checkpoint covers yet.", lambda s: s.lag_entries),
    Measure("lag_seconds", "The age of the oldest such entry.", lambda s: s.lag_seconds),
    Measure("backlog_bytes", "The size of those entries.", lambda s: s.backlog_bytes),
    Measure("checkpoints_total", "Checkpoints committed.", lambda s: s.checkpoints),
    Measure("checkpoint_bytes", "The stored checkpoint's size.", lambda s: s.checkpoint_bytes),
]
_OF_MODEL = [
    Measure("model_healthy", "0 while the model is stale.", lambda m: not m.stale),
    Measure("model_stale", "1 if it has stopped, is failing, or is not advancing while rows wait.", lambda m: m.stale),
    Measure("model_waiting", "Rows that are kept for this model, which is behind.", lambda m: m.waiting),
    Measure("model_missed", "Rows that left the log before this model read them.", lambda m: m.missed),
    Measure("model_transitions", "Transitions that the model has learned.", lambda m: m.transitions),
    Measure("model_skipped_total", "Rows that this model alone refused.", lambda m: m.skipped),
    Measure("estimate_version", "The latest estimate's version.", lambda m: m.version),
    Measure("estimate_age_seconds", "Time since it was published.", lambda m: m.age),
    Measure("model_rebuilding", "1 until its successor has caught up.", lambda m: m.rebuilding is not None),
]
_OF_SENDER = [
    Measure("writer_rows", "Rows that came under this name.", lambda w: w.rows),
    Measure("writer_out_of_line", "1 if its rewards are out of line with the others'.", lambda w: w.out_of_line),
]
_OF_WATCHED = [
    Measure("value", "The value of a state that the spec watches.", itemgetter("value")),
    Measure("value_low", "The low end of its 95% interval.", itemgetter("low")),
    Measure("value_high", "The high end of its 95% interval.", itemgetter("high")),
]
_LATENCY_BUCKETS = (0.0002, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10)


class StatusCollector(Collector):
    """Of the named streams, which must exist, and perhaps of all the others that the server has."""

    def __init__(self, client: Client, names: Sequence[str], and_others: bool) -> None:
        self._client = client
        self._names = names
        self._and_others = and_others

    def collect(self) -> Iterator[Metric]:
        try:
            streams = list(self._statuses())
            is_up = {stream.name for stream in streams}.issuperset(self._names)
        except TdstreamError:
            streams, is_up = [], False
        yield GaugeMetricFamily("tdstream_up", "0 if the server is away, or this process's stream is gone.", is_up)
        shards = [([stream.name, str(shard.shard)], shard) for stream in streams for shard in stream.shards]
        models = [([stream.name, model.name], model) for stream in streams for model in stream.models]
        yield from _families(_OF_STREAM, ["stream"], [([stream.name], stream) for stream in streams])
        yield from _families(_OF_SHARD, ["stream", "shard"], shards)
        yield from _families(_OF_MODEL, ["stream", "model"], models)
        senders = [([stream.name, each.name], each) for stream in streams for each in stream.senders]
        watched = [
            ([*key, each["name"], each["signal"] or ""], each) for key, model in models for each in model.watched
        ]
        yield from _families(_OF_SENDER, ["stream", "writer"], senders)
        yield from _families(_OF_WATCHED, ["stream", "model", "state", "signal"], watched)

    def _statuses(self) -> Iterator[StreamStatus]:
        for name in self._client.names() if self._and_others else self._names:
            with suppress(NotFoundError, FormatError, SpecError):  # one unreadable stream must not hide the others
                yield self._client.open(name).status()


def _families(
    measures: Iterable[Measure], labels: list[str], subjects: list[tuple[list[str], Any]]
) -> Iterator[Metric]:
    for measure in measures:
        kind = CounterMetricFamily if measure.name.endswith("_total") and not measure.may_fall else GaugeMetricFamily
        family = kind(f"tdstream_{measure.name}", measure.help, labels=labels)
        for label_values, subject in subjects:
            if (value := measure.read(subject)) is not None:
                family.add_metric(label_values, value)
        yield family


class RequestTimer:
    """Middleware that counts and times requests. Labels name the route, so that callers cannot invent new ones."""

    def __init__(self, app: ASGIApp, registry: CollectorRegistry) -> None:
        self._app = app
        seconds = Histogram(
            "tdstream_http_request_seconds",
            "Time to the start of each reply.",
            ["route", "code"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self._series = cache(seconds.labels)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = time.perf_counter()

        def observe(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                route = scope["route"].name if "route" in scope else "none"
                self._series(route, message["status"]).observe(time.perf_counter() - start)
            return send(message)

        await self._app(scope, receive, observe)


def metrics_router(
    registry: CollectorRegistry, client: Client, names: Sequence[str], and_others: bool = False
) -> APIRouter:
    """The /metrics route, for the named streams and perhaps all others."""
    registry.register(StatusCollector(client, names, and_others))
    router = APIRouter()

    @router.get("/metrics", response_class=PlainTextResponse)
    def metrics() -> Response:
        """In Prometheus's text format."""
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return router
