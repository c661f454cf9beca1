"""A page that was fetched early is the page that would have been read."""

import pytest

from tdstream.errors import UnavailableError
from tdstream.service.learner.read_ahead import ReadAhead
from tdstream.store.log import END, NO_MODEL, Log, Position
from tests.service.helpers import failing, meddled, spec, walk, write


def three_entries(client, name):
    write(stream := client.create(spec(name)), walk(0), walk(1), walk(2))
    return Log(stream.plan.shards[0])


def test_pages_that_are_fetched_early_follow_on_from_each_other(client, name):
    log, seen, position = three_entries(client, name), [], Position()
    ahead, newest = ReadAhead(log), log.look().newest
    while position < newest:
        ahead.begin(position)
        seen += ahead.wait(position, 1)[0]
        position = Position.parse(seen[-1][0])
    assert seen == [entry for page in log.pages(Position(), newest) for entry in page]


def test_a_page_for_another_position_is_dropped_and_its_requests_are_kept(client, name):
    log = three_entries(client, name)
    ahead, asked = ReadAhead(log), log.ask(NO_MODEL)
    ahead.begin(Position())
    entries, [request] = ahead.wait(END, 1)
    assert (entries, request.through) == ([], (asked,))


def test_a_failed_fetch_is_raised_once_and_skips_nothing(client, name):
    server, flaky = meddled(client)
    log = three_entries(flaky, name)
    server.after, ahead = failing("XREAD", UnavailableError("lost reply")), ReadAhead(log)
    ahead.begin(Position())
    with pytest.raises(UnavailableError, match="lost reply"):
        ahead.wait(Position(), 1)
    assert Position.parse(ahead.wait(Position(), 1)[0][0][0]) == log.first_after(Position())
