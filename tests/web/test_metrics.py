import httpx

from tdstream.web.app import serving_metrics
from tests.web.helpers import ask, scrape


def test_metrics_report_streams_models_and_requests(site):
    before = scrape(site.http).get(("tdstream_http_request_seconds_count", "422", "values"), 0)
    ask(site.http, "table", [99])
    samples = scrape(site.http)
    assert all(name.startswith("tdstream_") for name, *_ in samples)
    assert samples["tdstream_up",] == 1
    assert samples["tdstream_transitions_total", "cube"] == 600
    assert samples["tdstream_lag_entries", "0", "table"] == 0
    assert samples["tdstream_estimate_version", "td", "table"] == site.client.open("table").version("td")
    assert samples["tdstream_http_request_seconds_count", "422", "values"] == before + 1


def test_a_bare_learners_port_serves_its_own_stream_and_nothing_else(site):
    with (
        serving_metrics(site.client, ["cube"], 0, token="s3cret") as url,
        httpx.Client(base_url=url, trust_env=False) as http,
    ):
        assert http.get("/metrics").status_code == 401
        http.headers["Authorization"] = "Bearer s3cret"
        assert [key for key in scrape(http) if key[0] == "tdstream_transitions_total"] == [
            ("tdstream_transitions_total", "cube")
        ]
        assert http.get("/streams").status_code == 404
