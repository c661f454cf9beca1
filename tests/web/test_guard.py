from functools import partialmethod

import fastapi
import pytest

from tdstream.errors import ServiceError
from tdstream.web.guard import check_exposure
from tests.service.helpers import eventually
from tests.web.helpers import ask, ending, post, served

LINK = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "document"}


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://elsewhere.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
        LINK,
        {"Origin": "https://elsewhere.example", "Tdstream-Page": "1"},
        {"Host": "rebound.example", "Origin": "http://rebound.example", "Sec-Fetch-Site": "same-origin"},
        {"Host": "127.0.0.1.rebound.example"},
        {"Host": "localhost.rebound.example:80"},
    ],
)
def test_another_site_can_neither_read_nor_write(site, headers):
    batch = {"writer": "page", "sequence": 1, **ending(0, 1)}
    replies = [
        site.http.get("/streams/table/status", headers=headers),
        site.http.post("/streams/empty/transitions", json=batch, headers=headers),
        site.http.options("/streams", headers=headers | {"Access-Control-Request-Method": "GET"}),
    ]
    assert [reply.status_code for reply in replies] == [403] * 3
    assert not any("access-control-allow-origin" in reply.headers for reply in replies)
    assert site.client.open("empty").status().lag_entries == 0


def test_behind_a_proxy_only_the_pages_own_questions_pass(site):
    """There the `Host` no longer matches the page's `Origin`. A preflight for the header must fail."""
    proxied, own = {"Origin": "http://proxy.example"}, {"Tdstream-Page": "1"}
    route, question = "/streams/table/page", {"view": "quality"}
    eventually(lambda: site.http.get(route).json()["surveyed"] is not None)
    assert site.http.post(route, json=question, headers=proxied | own).status_code == 200
    assert site.http.get("/static/main.js", headers=proxied).status_code == 200
    for headers in (proxied, proxied | own | {"Sec-Fetch-Site": "cross-site"}, own | {"Host": "rebound.example"}):
        assert site.http.post(route, json=question, headers=headers).status_code == 403
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "tdstream-page"}
    assert site.http.options(route, headers=proxied | preflight).status_code == 403


@pytest.mark.parametrize("host", ["localhost:9", "LOCALHOST", "127.0.0.1:9", "[::1]:9", "[::1]"])
def test_our_own_page_may_ask_by_any_loopback_name(site, host):
    assert site.http.get("/streams", headers={"Host": host, "Origin": f"http://{host}"}).status_code == 200


def test_a_link_from_elsewhere_opens_the_page_but_a_frame_does_not(site):
    page = site.http.get("/", headers=LINK)
    assert page.status_code == 200
    assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
    assert site.http.get("/", headers=LINK | {"Sec-Fetch-Dest": "iframe"}).status_code == 403


@pytest.mark.parametrize("path", ["/static/..%2fguard.py", "/static/guard.py", "/static/%00", "/docs"])
def test_only_the_pages_own_files_are_served(site, path):
    assert site.http.get(path).status_code == 404


def test_a_token_guards_all_that_holds_data(site):
    with served(site.client, "table", token="s3cret") as http:
        for path in ["/streams", "/streams/table/status", "/streams/table/page", "/metrics"]:
            for given in ["", "Bearer", "Bearer s3cre", "Basic s3cret", "s3cret"]:
                assert http.get(path, headers={"Authorization": given}).status_code == 401
            assert http.get(path, headers={"Authorization": "Bearer s3cret", "Host": "box.example"}).status_code == 200
        assert ask(http, "table", [0]).status_code == 401
        for path in ["/", "/static/main.js", "/healthz", "/readyz", "/openapi.json"]:
            assert http.get(path).status_code == 200


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "box.example"])
@pytest.mark.parametrize("token", [None, ""])
def test_any_address_but_loopback_needs_a_token(host, token):
    with pytest.raises(ServiceError, match="needs a token"):
        check_exposure(host, token)
    check_exposure(host, "s3cret")


def test_a_fastapi_dependency_runs_on_routes_with_a_body(site, monkeypatch):
    def refuse(request: fastapi.Request):
        raise fastapi.HTTPException(402, f"no {request.method}")

    monkeypatch.setattr(
        fastapi.FastAPI, "__init__", partialmethod(fastapi.FastAPI.__init__, dependencies=[fastapi.Depends(refuse)])
    )
    with served(site.client, "table") as http:
        for reply in (ask(http, "table", [0]), post(http, "empty", **ending(0, 1))):
            assert (reply.status_code, reply.json()["detail"]) == (402, "no POST")
