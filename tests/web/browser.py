"""Real Chromium, for the page's tests and pictures."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
_QUIET = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
_QUIET += ["--disable-component-update", "--disable-sync", "--no-proxy-server"]
# A name that is not `localhost`, so that the browser treats a loopback server as it would one on plain HTTP elsewhere.
PROXY_HOST = "proxy.test"

expect.set_options(timeout=60_000)


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        names = f"--host-resolver-rules=MAP {PROXY_HOST} 127.0.0.1"
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*_QUIET, names])


def settle(page, selector):
    """Waits until `selector` shows, and no part of the page waits for an answer."""
    expect(page.locator(selector).first).to_be_visible()
    expect(page.locator("[aria-busy=true]:not([hidden] *)")).to_have_count(0)
