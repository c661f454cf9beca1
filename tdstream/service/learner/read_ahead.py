"""Fetches a shard's next page while the last is being learned, so that the learner does not wait for the server."""

import threading
from concurrent.futures import Future

from tdstream.store.log import Entry, FreshRequest, Log, Position

Page = tuple[list[Entry], list[FreshRequest]]


class ReadAhead:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._coming: tuple[Position, Future[Page]] | None = None

    def begin(self, after: Position) -> None:
        """Only for entries that are known to be there."""

        def fetch() -> None:
            try:
                page.set_result(self._log.wait(after, 0))
            except BaseException as error:
                page.set_exception(error)

        page = Future[Page]()
        threading.Thread(target=fetch, name="tdstream-fetch", daemon=True).start()
        self._coming = after, page

    def wait(self, after: Position, seconds: float) -> Page:
        """As `Log.wait`."""
        if not self._coming:
            return self._log.wait(after, seconds)
        (began_after, page), self._coming = self._coming, None
        entries, requests = page.result()
        return entries if began_after == after else [], requests
